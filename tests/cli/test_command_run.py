"""`--run script.py`. tests/llama has llama.cpp's programs."""

import re
import subprocess
import sys
import textwrap

import pytest
from support import needs


def run(folder, source, *arguments, options=(), given=""):
    script = folder / "my script.py"
    script.write_text(textwrap.dedent(source))
    command = [sys.executable, "-m", "causal_attention", *options, "--run", script, *arguments]
    return subprocess.run(command, input=given, capture_output=True, text=True)


def test_a_script_runs_as_in_python_and_nothing_is_imported_for_it(tmp_path):
    (tmp_path / "beside.py").write_text("")
    source = """
        import atexit, pickle, sys, beside
        class Own: pass
        atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Own()))).__name__))
        print(__name__, sys.argv[1:], input(), {"torch", "numpy"} & set(sys.modules))
        sys.exit(7)
    """
    done = run(tmp_path, source, "--run", "--help", given="typed")
    assert (done.returncode, done.stdout) == (7, "__main__ ['--run', '--help'] typed set()\nOwn\n")
    assert re.fullmatch(r"\nattention .*\nserved +0 .*\npassed on +0\n", done.stderr)


@pytest.mark.parametrize(
    ("line", "status", "named"),
    [
        ("open('/no/such/file')", 1, "FileNotFoundError"),
        ("import signal; signal.raise_signal(signal.SIGINT)", 130, "KeyboardInterrupt"),
        ("1 +", 1, "SyntaxError"),
    ],
)
def test_the_table_follows_a_failure(line, status, named, tmp_path):
    done = run(tmp_path, line)
    assert done.returncode == status
    assert re.search(rf"my script.py.*{named}.*\nserved", done.stderr, re.DOTALL)
    assert "causal_attention" not in done.stderr


@needs("activate")
def test_pytorch_is_served_and_the_table_says_what_would_gain_more(tmp_path):
    (tmp_path / "llama_cpp.py").write_text("")
    source = """
        import importlib.util
        assert importlib.util.find_spec("torch")
        import llama_cpp, torch, causal_attention
        for x in torch.ones(1, 4, 256, 64), torch.ones(1, 1, 1, 1):
            torch.nn.functional.scaled_dot_product_attention(x, x, x)
        print(causal_attention.get_precision())
    """
    done = run(tmp_path, source, options=["--precision", "medium"])
    assert (done.returncode, done.stdout) == (0, "medium\n")
    assert re.search(r"served +1 .*too small to gain +1\n", done.stderr, re.DOTALL)
    assert re.findall(r"  from (\S+)", done.stderr) == ["causal_attention.llama_cpp"]


@needs("activate")
def test_an_empty_table_names_the_usual_cause(tmp_path):
    source = "import torch; x = torch.ones(300, 64); torch.nn.MultiheadAttention(64, 1)(x, x, x)"
    assert "need_weights=False" in run(tmp_path, source).stderr
