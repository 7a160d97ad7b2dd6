"""The host's sorting of tiles, against dense masks."""

from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import causal_attention as ca
from causal_attention._masks import Bounds, lower
from causal_attention._plan import Options, make_plan

pytest.importorskip("triton")

from causal_attention._backends.triton import configs, tables

tilings = st.builds(
    tables.Tiling,
    st.integers(1, 5),
    st.integers(1, 5),
    st.integers(1, 3),
    st.booleans(),
    st.booleans(),
)


def check_sorting(bounds, visible, tiling):
    """Returns how many empty tiles would be visited."""
    _, queries, keys = visible.shape
    walks, listed = tables.sort_tiles(
        *tables.clip(bounds, queries, keys), bounds.kept, keys, tiling
    )
    visible = np.repeat(visible, tiling.group, axis=1)
    own, other = tiling.row_tile, tiling.key_tile
    if tiling.by_keys:
        visible, own, other = visible.swapaxes(1, 2), other, own
    assert walks.shape[1] == -(-visible.shape[1] // own)
    wasted = 0
    for batch, block in np.ndindex(walks.shape[:2]):
        begin, end, first, last = walks[batch, block]
        visited = [*range(begin, end), *listed[first:last]]
        assert len(set(visited)) == len(visited)
        assert begin == end or not tiling.all_partial
        for tile in range(-(-visible.shape[2] // other)):
            pairs = visible[batch, block * own :, tile * other :][:own, :other]
            assert pairs.all() or not begin <= tile < end
            assert tile in visited or not pairs.any()
            wasted += tile in visited and not pairs.any()
    return wasted


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.integers(0, 2**32), st.integers(1, 12), st.integers(1, 20), st.integers(0, 7), tilings)
def test_every_visible_pair_is_visited_once_and_full_tiles_are_full(
    seed, queries, keys, kept, tiling
):
    random = np.random.default_rng(seed)
    start = random.integers(-keys, keys // 2 + 1, (random.integers(1, 3), queries))
    stop = random.integers(keys // 2 - 1, 2 * keys, (1, queries))
    expiry = random.integers(0, 6 * queries, (2, keys))
    i, j = np.ogrid[:queries, :keys]
    visible = ((start[..., None] <= j) | (j < kept)) & (j < stop[..., None]) & (i < expiry[:, None])
    with mock.patch.object(tables, "_TILES_AT_ONCE", 16):
        check_sorting(Bounds(start, stop, stop, kept, expiry), visible, tiling)


@pytest.mark.parametrize("by_keys", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"documents": np.arange(200) // 37},
        {"valid": (np.arange(200) // 48) % 2 == 1},
        {"prefix": 20, "window": 30},
        {"chunk": 50},
    ],
    ids=["documents", "holes", "prefix and window", "chunk"],
)
def test_no_empty_tile_is_visited(options, by_keys):
    mask = ca.causal(**options)
    tiling = tables.Tiling(16, 8, 2, by_keys, False)
    assert check_sorting(lower(mask, 200, 200), mask.to_dense(200, 200), tiling) == 0


def test_tables_are_made_once_per_mask_and_lengths_and_go_with_it():
    mask = ca.causal(chunk=7)

    def tables_for(mask, tokens):
        q = torch.empty(1, 1, tokens, 8)
        plan = make_plan(q, q, q, Options(mask))
        config = configs.choose("forward", q, q, plan)
        return tables.on_device(q, tokens, plan, plan.bounds(), config, False)[0]

    assert tables_for(mask, 100) is tables_for(mask, 100)
    assert tables_for(mask, 90).limits.shape == (1, 90, 3)
    held = len(tables._uploads)
    del mask
    assert len(tables._uploads) < held
