"""A mask as HTML, for notebooks."""

import html

import numpy as np

_MOST_CELLS = 32  # on a side; a larger mask is drawn in blocks
_MOST_GRIDS = 8
_UNITS = ("batch row", "head")
_CELL = "padding:0;width:1.4em;height:1.4em;text-align:center;font-size:11px;color:#2171b5"
_ALL, _SOME, _NONE = "\N{BLACK SQUARE}", "\N{WHITE SQUARE}", "\N{MIDDLE DOT}"


def mask_html(title: str, visible: np.ndarray) -> str:
    """A grid for each batch row of `visible`, booleans (batch, queries, keys), or for each head.

    Signs as well as shades mark the cells, since some viewers strip every style.
    """
    names = [
        ", ".join(
            f"{unit} {x}"
            for unit, x, count in zip(_UNITS, at, visible.shape, strict=False)
            if count > 1
        )
        for at in np.ndindex(visible.shape[:-2])
    ]
    unit = "batch rows" if visible.ndim == 3 else "grids"
    batch, (queries, keys) = len(names), visible.shape[-2:]
    visible = visible.reshape(batch, queries, keys)
    block = tuple(max(-(-count // _MOST_CELLS), 1) for count in (queries, keys))
    legend = f"{queries:,} queries down, {keys:,} keys across. {_ALL} visible, {_NONE} hidden"
    if block != (1, 1):
        legend += f", {_SOME} both. Each cell is {block[0]:,} x {block[1]:,} pairs"
    if batch > _MOST_GRIDS:
        legend += f". The first {_MOST_GRIDS} of {batch:,} {unit}"
    grids = [
        _grid(pairs, block, names[row])
        for row, pairs in enumerate(visible[:_MOST_GRIDS] if visible.size else ())
    ]
    return f"<div><code>{html.escape(title)}</code><p>{legend}.</p>{''.join(grids)}</div>"


def _grid(visible: np.ndarray, block: tuple[int, ...], caption: str) -> str:
    def cell(pairs: np.ndarray) -> str:
        share = pairs.mean()
        sign = _ALL if share == 1 else _SOME if share else _NONE
        shade = f"rgba(66,146,198,{0.15 + 0.55 * share:.2f})" if share else "rgba(128,128,128,0.1)"
        return f'<td style="{_CELL};background:{shade}">{sign}</td>'

    height, width = block
    rows = (
        "".join(
            cell(visible[query : query + height, key : key + width])
            for key in range(0, visible.shape[1], width)
        )
        for query in range(0, len(visible), height)
    )
    return (
        '<table style="display:inline-table;margin:0 1em 1em 0;border-collapse:separate;'
        f'border-spacing:1px">{caption and f"<caption>{caption}</caption>"}'
        f"{''.join(f'<tr>{row}</tr>' for row in rows)}</table>"
    )
