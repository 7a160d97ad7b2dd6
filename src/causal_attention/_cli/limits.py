"""Sizes past which the command refuses. docs/command.md states each of them."""

MAX_TEXT_BYTES = 2**28
MAX_NUMBERS = 2**28  # in Q, K and V together, and again in the output: 2 GiB of float64
MAX_DECIMALS = 17

MAX_PLOT_TOKENS = 2048  # more cells than a picture has pixels
MAX_PLOT_MAPS = 64
MAX_PLOT_WEIGHTS = 2**25
