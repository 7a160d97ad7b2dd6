"""The steps as aligned text. This module needs rich."""

import os

import rich.table
from rich.console import Console
from rich.text import Text

from ..steps import MAX_SHOWN, Step, Table

_UNBOUNDED_WIDTH = 10_000  # rich would otherwise cut digits off to make a table fit


def as_text(summary: list[str], steps: list[Step], decimals: int, for_terminal: bool) -> str:
    """`for_terminal` uses the colours and the width of standard output, if that is a terminal."""
    terminal = Console(force_jupyter=False)
    room = terminal.width if for_terminal and terminal.is_terminal else _UNBOUNDED_WIDTH
    console = Console(
        width=_UNBOUNDED_WIDTH,
        color_system="auto" if for_terminal and not os.environ.get("NO_COLOR") else None,
        force_jupyter=False,
    )
    with console.capture() as capture:
        console.print(Text("\n".join(summary)))
        for step in steps:
            for columns in range(MAX_SHOWN, 1, -1):
                grid = _grid(step.table(decimals, columns))
                if console.measure(grid).maximum <= room:
                    break
            console.print()
            console.print(Text(step.heading, style="bold"))
            console.print(grid)
    return capture.get()


def _grid(table: Table) -> rich.table.Table:
    grid = rich.table.Table(box=None, header_style="cyan", padding=(0, 0, 0, 2))
    grid.add_column(style="cyan", justify="right")
    for label in table.columns:
        grid.add_column(Text(label), justify="right")
    for label, cells in table.rows:
        texts = [Text(cell.text, style="dim" if cell.is_hidden else "") for cell in cells]
        grid.add_row(Text(label), *texts)
    return grid
