"""The `causal-attention` command.

A plain run should start almost as fast as NumPy does, so rich, matplotlib, safetensors and the
modules that use them are imported only where an option asks for them.
"""

from .command import main

__all__ = ["main"]
