"""An install from source, used from outside the checkout. `make test-wheels` tries the wheels."""

import subprocess
import venv

import pytest
from support import ROOT


@pytest.mark.slow
def test_an_install_from_git(tmp_path):
    venv.create(tmp_path / "venv", with_pip=True)
    scripts = tmp_path / "venv" / "bin"
    subprocess.run([scripts / "pip", "install", "--quiet", f"git+{ROOT.as_uri()}"], check=True)
    command = [scripts / "causal-attention", ROOT / "examples" / "identity.txt"]
    printed = subprocess.check_output(command, text=True, cwd=tmp_path)
    assert printed == "[1.0000 0.0000]\n[0.3302 0.6698]\n"
    installed = {path.name for path in tmp_path.glob("venv/lib/*/*/causal_attention*/**/*")}
    assert {"py.typed", "LICENSE", "_kernel.abi3.so", "causal_attention.h"} <= installed
