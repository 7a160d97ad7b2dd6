"""The header and the library that the package ships, with a C compiler."""

import ctypes
import os
import re
import shutil
import subprocess
import sys

import c_library
import pytest
from support import ROOT

from causal_attention import get_include, get_library

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler"
)


def output_of(source, folder):
    program, strict = folder / "program", ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    linking = [get_library(), f"-Wl,-rpath,{os.path.dirname(get_library())}"]
    subprocess.run(
        ["cc", *strict, "-I", get_include(), source, *linking, "-o", program], check=True
    )
    return subprocess.check_output([program], env={}, text=True)


def test_the_example_prints_the_exercises_rows(tmp_path):
    printed = output_of(ROOT / "examples/attention.c", tmp_path)
    assert printed == "[1.0000 0.0000]\n[0.3302 0.6698]\n"


def test_calls_may_take_turns_as_fibers(tmp_path):
    assert output_of(ROOT / "tests/project/fibers.c", tmp_path) == "0 1.000\n" * 2


def test_no_field_of_the_header_has_moved(tmp_path):
    """The ctypes structs stand for a program that was built with an earlier release."""
    checks = [
        f'printf("%d\\n", offsetof(ca_{name.lower()}, {field}) == {getattr(struct, field).offset});'
        for name in ("Array", "Call", "Gradients", "Threads")
        for struct in [getattr(c_library, name)]
        for field, _ in struct._fields_
    ]
    checks.append(f'printf("%d\\n", sizeof(ca_team) == {ctypes.sizeof(c_library.Team)});')
    source = tmp_path / "offsets.c"
    includes = "#include <causal_attention.h>\n#include <stdio.h>\n"
    source.write_text(f"{includes}int main(void) {{ {' '.join(checks)} return 0; }}\n")
    assert output_of(source, tmp_path).split() == ["1"] * len(checks)


def test_the_library_exports_its_header_and_needs_no_python():
    declared = re.findall(
        r"^CA_API .*?(ca_\w+)\(", (ROOT / "include/causal_attention.h").read_text(), re.M
    )
    symbols = subprocess.check_output(["nm", "--dynamic", get_library()], text=True)
    assert sorted(re.findall(r"^\w+ \w (\w+)", symbols, re.M)) == sorted(declared)
    assert len(declared) <= 16
    assert " Py" not in symbols
