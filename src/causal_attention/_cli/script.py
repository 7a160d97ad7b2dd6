"""`--run script.py`: runs it in this process as Python would, with `compat.activate()` on.

Nothing here imports NumPy or PyTorch: a script may set their variables first, or not need them.
"""

import atexit
import builtins
import contextlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
import types
from collections.abc import Sequence
from typing import Any

from .._usage import UNSERVED_BY_ACTIVATE, Usage, usage
from .messages import CommandError, print_aside, report

_INTERRUPTED = 130


class UsersScript:
    def __init__(self, name: str, arguments: Sequence[str]) -> None:
        self._argv, self._path = [name, *arguments], os.path.abspath(name)
        try:
            with open(name, "rb") as file:
                self._source = file.read()
        except OSError as error:
            raise CommandError(f"cannot read {name}: {error.strerror}") from None

    def run(self) -> int:
        """The table comes at exit, after the script's threads and its own exit handlers."""
        block = contextlib.ExitStack()
        atexit.register(_report, block, block.enter_context(usage()), os.getpid())
        sys.meta_path.insert(0, _AfterTorch())

        main = types.ModuleType("__main__")
        vars(main).update(__file__=self._path, __builtins__=builtins, __cached__=None)
        main.__loader__ = importlib.machinery.SourceFileLoader("__main__", self._path)
        self._ours, sys.modules["__main__"] = sys.modules["__main__"], main
        sys.argv[:] = self._argv
        if not sys.flags.safe_path:
            sys.path[0] = os.path.dirname(os.path.realpath(self._path))
        try:
            exec(compile(self._source, self._path, "exec", dont_inherit=True), vars(main))
        except SystemExit:
            raise
        except BaseException as error:
            theirs = error.__traceback__ and error.__traceback__.tb_next
            sys.excepthook(type(error), error.with_traceback(theirs), theirs)
            return _INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
        return 0


class _AfterTorch(importlib.abc.MetaPathFinder):
    """Activates as soon as PyTorch has been imported."""

    _is_looking = False

    def find_spec(self, name: str, *_: Any) -> Any:
        if name != "torch" or self._is_looking:
            return None
        self._is_looking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_activate(module: types.ModuleType) -> None:
                del spec.loader.exec_module
                load(module)
                try:
                    importlib.import_module("..compat._activation", __package__).activate()
                except ImportError as error:
                    report("warning", f"PyTorch keeps its own attention: {error}")

            spec.loader.exec_module = load_and_activate
        return spec


def _report(block: contextlib.ExitStack, seen: Usage, process: int) -> None:
    if os.getpid() != process:  # a forked child
        return
    block.close()
    with contextlib.suppress(Exception):  # so that the table comes last; Python reports a failure
        sys.stdout.flush()
    print_aside("\n\n".join([f"\n{seen}", *_advice(seen)]))


def _advice(seen: Usage) -> list[str]:
    def uses(theirs: str, ours: str) -> bool:
        return theirs in sys.modules and f"causal_attention.{ours}" not in sys.modules

    lines = {
        "A transformers model gains more, above all in generate, with this after loading it:\n"
        "  import causal_attention.transformers; causal_attention.transformers.enable(model)": uses(
            "transformers.modeling_utils", "transformers._layer"
        ),
        "llama-cpp-python runs on our kernel with this in place of its own Llama:\n"
        "  from causal_attention.llama_cpp import Llama": uses("llama_cpp", "llama_cpp"),
        "JAX runs on our kernel with this in place of jax.nn's:\n"
        "  from causal_attention.compat import dot_product_attention": (
            "jax" in sys.modules and "torch" not in sys.modules and not seen.served
        ),
        "Some of the calls that were passed on are served with this in place of PyTorch's:\n"
        "  from causal_attention.compat import scaled_dot_product_attention": any(
            reason in seen.passed_on for reason in UNSERVED_BY_ACTIVATE
        ),
        "No call reached PyTorch's fused attention. nn.MultiheadAttention uses that only with:\n"
        "  need_weights=False": "torch" in sys.modules and not (seen.served or seen.passed_on),
    }
    return [line for line, applies in lines.items() if applies]
