"""What `bounds.lower` means, spelled densely in PyTorch operators that ONNX has too."""

from typing import Any

from .mask import Mask
from .pattern import OPEN, Pattern
from .tiles import TILE

_NEVER = 2**31 - 1


def dense_in_graph(mask: Mask, q: Any, k: Any) -> tuple[Any, Any]:
    """(visible, key minus the query's position), each (batch or 1, heads or 1, queries, keys).

    It reads no tensor's values and compares no size, so the graph serves other ones.
    """
    import torch

    parts = mask._pattern.parts()
    found = [_from_bounds(part, q, k) for part in parts]
    visible, ahead = (x[:, None] for x in found[0])
    for other, _ in found[1:]:
        visible = visible & other[:, None]
    for part in parts:
        if part.dense is not None:
            visible = visible & torch.as_tensor(part.dense, device=q.device)
        if part.tiles is not None:
            tiles, bits = (torch.as_tensor(x, device=q.device) for x in (part.tiles, part.bits))
            query, key = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
            kinds = tiles[:, :, query // TILE][..., key // TILE]
            byte = bits.long()[kinds, query[:, None] % TILE, key % TILE // 8]
            values = torch.tensor([2**bit for bit in range(8)], device=q.device)
            visible = visible & (byte // values[key % 8] % 2 == 1)
    return visible, ahead


def _from_bounds(pattern: Pattern, q: Any, k: Any) -> tuple[Any, Any]:
    """The same with no axis of heads, for all of one pattern but its tiles."""
    import torch

    def per_key(value: Any) -> Any:
        return torch.as_tensor(value, device=q.device).reshape(-1, 1, keys)

    def per_query(value: Any) -> Any:
        value = torch.as_tensor(value, device=q.device)
        return torch.atleast_2d(value)[..., None] if value.ndim else value

    def per_row(value: Any) -> Any:
        return value if not hasattr(value, "ndim") else per_query(value).reshape(-1, 1, 1)

    queries, keys = q.shape[2], k.shape[2]
    query = torch.arange(queries, device=q.device)[None, :, None]
    key = torch.arange(keys, device=q.device)[None, None]
    position = query + per_row(keys - queries if pattern.offset is None else pattern.offset)
    if pattern.positions is not None:
        position = per_query(pattern.positions)
    own = torch.ones_like(key, dtype=torch.bool)  # the real keys of its row, sequence or document
    if pattern.query_edges is not None:
        token = query + queries * torch.arange(q.shape[0], device=q.device)[:, None, None]
        first, end, aligned = _own_sequence(pattern, token, (token - query) // queries * keys)
        position = aligned if pattern.aligned else position
        own = (key >= first) & (key < end)
    ahead = key - position
    if pattern.documents is not None:
        ids = per_key(pattern.documents).long()
        runs = (ids != torch.cat([ids[..., :1], ids[..., :-1]], -1)).long().cumsum(-1)
        own = own & (runs == (runs * (ahead == 0)).sum(-1, keepdim=True)) & (position >= 0)
    if pattern.valid is not None:
        own = own & per_key(pattern.valid).bool()

    def from_origin(index: Any) -> Any:
        return index - own.int().argmax(-1, keepdim=True)

    # As in `Bounds`: the first keys outlast the limits below, but not those above.
    below, above = [], []
    if pattern.start is not None:
        below.append(key >= per_query(pattern.start))
        above.append(key < per_query(pattern.stop))
    else:
        below += [ahead > -min(pattern.window, _NEVER)] if pattern.window else []
        above += [ahead <= min(pattern.ahead, _NEVER)] if pattern.ahead != OPEN else []
    if pattern.chunk:
        below.append(key >= position - from_origin(position) % pattern.chunk)
    if pattern.keep_first:
        below = [limit | (from_origin(key) < pattern.keep_first) for limit in below]

    visible = torch.ones_like(ahead, dtype=torch.bool)
    for limit in below + above:
        visible = visible & limit
    if pattern.prefix is not None:
        visible = visible | (from_origin(key) < per_row(pattern.prefix))
    if pattern.expiry is not None:
        visible = visible & (query < per_key(pattern.expiry))
    return visible & own, ahead


def _own_sequence(pattern: Pattern, token: Any, row_start: Any) -> tuple[Any, Any, Any]:
    """As `sequences.locate_queries`. A query past the last sequence gets no keys."""
    import torch

    for_q, for_k = (
        torch.as_tensor(x, device=token.device).long()
        for x in (pattern.query_edges, pattern.key_edges)
    )
    owns = (for_q[:-1] <= token) & (token < for_q[1:])
    first, end, query_end = (
        (owns * x).sum(-1, keepdim=True) for x in (for_k[:-1], for_k[1:], for_q[1:])
    )
    return first - row_start, end - row_start, end - row_start - (query_end - token)
