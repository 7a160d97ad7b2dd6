"""The `causal-attention` command.

A plain run should start almost as fast as NumPy does, so rich, matplotlib, safetensors and the
modules that use them are imported only where an option asks for them.
"""

TYPE_CHECKING = False  # nothing is imported until `main` can answer for Ctrl-C
if TYPE_CHECKING:
    from collections.abc import Sequence

__all__ = ["main"]

_INTERRUPTED = 130  # as a shell reports SIGINT


def main(argv: "Sequence[str] | None" = None) -> int:
    """Runs the command on `argv`, by default the process's own, and returns the exit status."""
    try:
        from .process import run_to_status

        return run_to_status(argv)
    except KeyboardInterrupt:
        return _INTERRUPTED
