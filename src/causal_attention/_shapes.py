"""Whether q, k and v go together. The command asks too, before it loads any kernel."""

from ._arrays import FLOAT_BITS, Array, type_name

MAX_DIM = 1024


def check_arrays(q: Array, k: Array, v: Array) -> None:
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    rank = len(q_shape)
    if not 2 <= rank <= 4:
        raise ValueError(
            f"q has shape {tuple(q_shape)}; expected (tokens, dim), (heads, tokens, dim) "
            "or (batch, heads, tokens, dim)"
        )
    disagreement = _disagreement(q_shape, k_shape, v_shape)
    if disagreement:
        raise ValueError(
            f"{disagreement}: q is {tuple(q_shape)}, k is {tuple(k_shape)}"
            + ("" if v is k else f", v is {tuple(v_shape)}")
        )
    if k.dtype != q.dtype or v.dtype != q.dtype:
        check_no_wider(type_name(k), "k", q)
        check_no_wider(type_name(v), "v", q)


def check_no_wider(found: str, name: str, q: Array) -> None:
    q_type = type_name(q)
    if found != q_type and FLOAT_BITS[found] >= FLOAT_BITS[q_type]:
        raise TypeError(f"{name} is {found}; expected q's type, {q_type}, or a narrower one")


def _disagreement(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> str:
    rank = len(q)
    if len(k) != rank or len(v) != rank:
        return f"{'k' if len(k) != rank else 'v'} must have q's {rank} axes"
    if k[-1] != q[-1]:
        return f"k has dim {k[-1]}; expected q's dim, {q[-1]}"
    if not 1 <= q[-1] <= MAX_DIM:
        return f"q and k have dim {q[-1]}; expected 1 to {MAX_DIM}"
    if not 1 <= v[-1] <= MAX_DIM:
        return f"v has dim {v[-1]}; expected 1 to {MAX_DIM}"
    if v[-2] != k[-2]:
        return f"k has {k[-2]} keys but v has {v[-2]} values; expected one value per key"
    if rank >= 3:
        if v[-3] != k[-3]:
            return f"v has {v[-3]} heads; expected k's {k[-3]}"
        if k[-3] == 0:
            return "k has 0 KV heads; expected at least 1"
        if q[-3] % k[-3]:
            return f"q has {q[-3]} heads; expected a multiple of k's {k[-3]} KV heads"
    if rank == 4 and (k[0] != q[0] or v[0] != q[0]):
        return f"k and v must have q's batch size, {q[0]}"
    return ""
