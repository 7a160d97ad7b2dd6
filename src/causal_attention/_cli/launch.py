"""`--run`: starts one of llama.cpp's programs with our host preloaded, or finds a script."""

import ctypes
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .._llama_cpp import HOST, precision_number
from .._precision import set_precision
from .._usage import Tally, Usage
from .messages import CommandError, print_aside, report
from .script import UsersScript


def launch(argv: Sequence[str]) -> int | UsersScript:
    """Returns the program's exit status, as a shell gives it, or a script that is still to run."""
    split = argv.index("--run")
    _set_precision(argv[:split])
    if not argv[split + 1 :]:
        raise CommandError("--run needs a PROGRAM, such as train.py or llama-server (see --help)")
    name, *arguments = argv[split + 1 :]
    if name.lower().endswith(".py"):
        return UsersScript(name, arguments)
    program = _find(name)
    # Older releases of llama-bench, unlike the other programs, leave flash attention off.
    if Path(name).name == "llama-bench" and not {"-fa", "--flash-attn"} & set(arguments):
        arguments = ["-fa", "1", *arguments]

    from .relay import end_like, run_to_end  # Linux's alone

    with tempfile.TemporaryFile() as counts:  # with a name, it could be cleaned away
        counts.truncate(ctypes.sizeof(Tally))
        path = Path(f"/proc/{os.getpid()}/fd/{counts.fileno()}")
        seen = Usage(lambda: Tally.from_buffer_copy(path.read_bytes()).read())
        settings = {
            "CAUSAL_ATTENTION_RUN_TALLY": str(path),
            "CAUSAL_ATTENTION_RUN_PRECISION": str(precision_number(None)),
        }
        status = run_to_end(program, [name, *arguments], os.environ | _preloading() | settings)
        seen.close()

    print_aside(f"\n{seen}")
    if seen.passed_on and not seen.served:
        report("warning", "none of the program's attention ran on our kernel")
    return end_like(status)


def _set_precision(options: Sequence[str]) -> None:
    words = [word for option in options for word in option.split("=", 1)]
    if words and (len(words) != 2 or words[0] != "--precision"):
        raise CommandError(f"--run comes after {' '.join(options)}; expected only --precision NAME")
    try:
        set_precision(words[1] if words else "auto")
    except ValueError as error:
        raise CommandError(str(error).replace("name", "--precision", 1)) from None


def _find(name: str) -> str:
    if Path(name).name.startswith("python"):
        raise CommandError(f"--run is given {name}; expected the script itself: --run script.py")
    if sys.platform != "linux":
        raise CommandError("--run needs Linux; elsewhere, use causal_attention.llama_cpp.Llama")
    program = shutil.which(name)
    if program is None:
        raise CommandError(f"cannot find the program {name}, or it is not executable")
    try:
        linked = subprocess.run(["ldd", os.path.abspath(program)], capture_output=True).stdout
    except OSError as error:
        raise CommandError(f"cannot run ldd, to look into {name}: {error.strerror}") from None
    if b"libggml-base" not in linked:
        raise CommandError(
            f"cannot get into {name}, which does not load ggml as a shared library; expected one "
            "of llama.cpp's programs, built with -DBUILD_SHARED_LIBS=ON, and not a script around it"
        )
    return program


def _preloading() -> dict[str, str]:
    """By name and folder, since LD_PRELOAD would split a path at a space."""
    folder, name = os.path.split(HOST)
    if {":", ";"} & set(folder):
        raise CommandError(f"cannot preload from {folder}; expected a path with no : or ; in it")
    ours = {"LD_PRELOAD": name, "LD_LIBRARY_PATH": folder}
    return {key: ":".join(filter(None, [os.environ.get(key), ours[key]])) for key in ours}
