"""The sizes, head counts and weight layouts with which a solution could be meant to run."""

from collections.abc import Iterator

from ..checking.cases import Sizes
from .caller import Geometry, Target
from .signature import NoFormError

_FEATURES = 16  # of X: at least one for each token, and unlike every `dim` of the cases


def geometries_of(target: Target) -> Iterator[Geometry]:
    anatomy = target.anatomy
    if anatomy.projections:
        yield from _module_geometries(target)
        return
    heads = 2 if target.takes("heads") else anatomy.sizes.get("heads", 1)
    if not target.takes("x", "wq"):
        dim = anatomy.sizes.get("dim") or (anatomy.sizes.get("width", 0) // heads) or None
        dim = dim or anatomy.sizes.get("size")
        if anatomy.has_scale and dim is None:
            raise NoFormError("It holds a scale, but no attribute says for which `dim`.")
        yield Geometry(Sizes.of(dim, dim, anatomy.most_tokens), heads, heads)
        return
    is_told_heads = target.takes("heads") or "heads" in anatomy.sizes
    for is_transposed, as_layers in [(False, False), (True, False), (False, True)]:
        for is_interleaved in [False, True][: 1 + target.takes("wqkv")]:
            geometry = Geometry(Sizes(), 1, 1, _FEATURES, is_transposed, is_interleaved, as_layers)
            if heads == 1 and not target.takes("wo"):
                yield geometry
            for count in [heads] if is_told_heads else [1, 2, 4, 8]:
                yield squared(geometry, count)
    if target.takes("wq"):
        yield squared(Geometry(Sizes(), features=_FEATURES, is_stacked=True), 2)


def squared(geometry: Geometry, heads: int) -> Geometry:
    sizes = Sizes.of(_FEATURES // heads, _FEATURES // heads, None)
    return geometry._replace(sizes=sizes, heads=heads, kv_heads=heads, is_last_resort=True)


def _module_geometries(target: Target) -> Iterator[Geometry]:
    anatomy = target.anatomy
    has_matrices = not all(x.is_layer for x in anatomy.projections)
    is_fused = any(len(x.role) > 1 for x in anatomy.projections)
    for is_transposed in [False, True][: 1 + has_matrices]:
        features = anatomy.projections[0].widths(is_transposed)[0]
        widths = anatomy.widths(is_transposed)
        limits = [anatomy.most_tokens, features if has_matrices else None]
        tokens = min(filter(None, limits), default=None)
        for heads in _head_counts(target, widths["q"]):
            dim = widths["q"] // heads
            if not dim or widths["q"] % heads or widths["k"] % dim:
                continue
            kv_heads = widths["k"] // dim
            if not kv_heads or heads % kv_heads or widths["v"] % kv_heads:
                continue
            sizes = Sizes.of(dim, widths["v"] // kv_heads, tokens)
            for is_interleaved in [False, True][: 1 + (is_fused and heads > 1)]:
                yield Geometry(sizes, heads, kv_heads, features, is_transposed, is_interleaved)


def _head_counts(target: Target, width: int) -> list[int]:
    """What the module says of itself is binding: one that forgets to split its heads fails."""
    anatomy = target.anatomy
    if (copies := sum("q" in x.role for x in anatomy.projections)) > 1:
        return [copies]
    if heads := anatomy.sizes.get("heads"):
        return [heads]
    if (dim := anatomy.sizes.get("dim")) and width % dim == 0:
        return [width // dim]
    return [1, *(count for count in range(2, min(width // 2, 32) + 1) if width % count == 0)]
