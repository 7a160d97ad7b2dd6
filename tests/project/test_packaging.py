"""The two ways of installing, each used from outside the checkout."""

import subprocess
import sys
import venv
import zipfile

import pytest
from support import ROOT

pytestmark = pytest.mark.slow


def install_and_run(requirement, folder, *pip_options):
    venv.create(folder / "venv", with_pip=True)
    scripts = folder / "venv" / "bin"
    subprocess.run([scripts / "pip", "install", "--quiet", *pip_options, requirement], check=True)

    def command(*arguments):
        text = (ROOT / "examples" / "identity.txt").read_text()
        program = [scripts / "causal-attention", *arguments]
        return subprocess.check_output(program, input=text, text=True, cwd=folder)

    assert command() == "[1.0000 0.0000]\n[0.3302 0.6698]\n"
    return command("--version")


def test_a_wheel_built_from_the_sdist(tmp_path):
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {"py.typed", "LICENSE"} <= {name.rpartition("/")[2] for name in archive.namelist()}
    install_and_run(wheel, tmp_path)


def test_an_install_from_git_on_a_machine_without_openmp(tmp_path):
    no_openmp = "--config-settings=cmake.define.CMAKE_DISABLE_FIND_PACKAGE_OpenMP=ON"
    assert "1 thread" in install_and_run(f"git+{ROOT.as_uri()}", tmp_path, no_openmp)
    source = "import causal_attention as ca; [ca.attention([[1]], [[1]], [[1]]) for _ in range(2)]"
    used = subprocess.run(
        [tmp_path / "venv/bin/python", "-c", source], capture_output=True, text=True
    )
    assert used.stderr.count("RuntimeWarning: causal-attention was built without OpenMP") == 1
