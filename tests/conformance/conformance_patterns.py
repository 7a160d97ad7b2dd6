"""Every mask pattern, beside a predicate that says the same without the library.

A pattern takes the number of keys and grids of batch row b, query i, position p and key j. There
are two batch rows.
"""

from typing import Any, NamedTuple

import numpy as np

from causal_attention import Mask, causal


class Case(NamedTuple):
    mask: Mask
    visible: Any
    offset: Any = None


def plain(n, b, i, p, j):
    return Case(causal(), j <= p)


def top_left(n, b, i, p, j):
    return Case(causal(offset=0), j <= i, 0)


def negative_offset(n, b, i, p, j):
    return Case(causal(offset=-70), j <= i - 70, -70)


def offset_past_the_keys(n, b, i, p, j):
    return Case(
        causal(offset=n - 5, window=n // 2), (i + n - 5 - n // 2 < j) & (j <= i + n - 5), n - 5
    )


def offset_per_row(n, b, i, p, j):
    offset = np.array([-3, 66])
    return Case(causal(offset=offset), j <= i + offset[b], offset)


def narrow_window(n, b, i, p, j):
    return Case(causal(window=3), (p - 3 < j) & (j <= p))


def wide_window(n, b, i, p, j):
    window = 3 * n // 4
    return Case(causal(window=window), (p - window < j) & (j <= p))


def kept_first(n, b, i, p, j):
    return Case(causal(window=9, keep_first=4), ((p - 9 < j) | (j < 4)) & (j <= p))


def kept_past_a_tile(n, b, i, p, j):
    return Case(causal(window=9, keep_first=67), ((p - 9 < j) | (j < 67)) & (j <= p))


def chunks(n, b, i, p, j):
    return Case(causal(chunk=48), (j // 48 == p // 48) & (j <= p))


def chunks_after_padding(n, b, i, p, j):
    first = np.array([0, 21])
    mask = causal(chunk=64, valid=np.arange(n) >= first[:, None])
    same_chunk = (j - first[b]) // 64 == (p - first[b]) // 64
    return Case(mask, same_chunk & (first[b] <= j) & (j <= p))


def prefix(n, b, i, p, j):
    length = np.array([5, n // 2])
    return Case(causal(prefix=length), (j <= p) | (j < length[b]))


def prefix_and_window(n, b, i, p, j):
    length = np.array([5, 65])
    return Case(causal(prefix=length, window=20), ((p - 20 < j) & (j <= p)) | (j < length[b]))


def _document_ids(n):
    return np.stack(
        [np.searchsorted(ends, np.arange(n), "right") for ends in ([1, 64, 65], [n - 9])]
    )


def documents(n, b, i, p, j):
    ids = _document_ids(n)
    return Case(causal(documents=ids), (ids[b, j] == ids[b, p]) & (j <= p))


def documents_and_window(n, b, i, p, j):
    ids = _document_ids(n)
    return Case(
        causal(documents=ids, window=30), (ids[b, j] == ids[b, p]) & (p - 30 < j) & (j <= p)
    )


def left_padding(n, b, i, p, j):
    first = np.array([1, 70])
    return Case(causal(valid=np.arange(n) >= first[:, None]), (first[b] <= j) & (j <= p))


def right_padding(n, b, i, p, j):
    length = np.array([n - 1, 64])
    return Case(causal(valid=np.arange(n) < length[:, None]), (j < length[b]) & (j <= p))


def holes(n, b, i, p, j):
    valid = np.ones((2, n), bool)
    valid[0, 3::41] = valid[1, 32:97] = False
    return Case(causal(valid=valid), valid[b, j] & (j <= p))


def kept_first_with_padding(n, b, i, p, j):
    mask = causal(window=11, keep_first=35, valid=np.arange(n) != 33)
    return Case(mask, ((p - 11 < j) | (j < 35)) & (j != 33) & (j <= p))


def kept_first_of_each_document(n, b, i, p, j):
    key, padding = np.arange(n), np.array([0, 8])
    valid = key % 75 >= padding[:, None]
    mask = causal(window=6, keep_first=4, documents=key // 75, valid=valid)
    lasts = (p - 6 < j) | (j % 75 < padding[b] + 4)
    return Case(mask, lasts & valid[b, j] & (j // 75 == p // 75) & (j <= p))


def kept_first_within_documents(n, b, i, p, j):
    mask = causal(window=9, keep_first=4) & causal(documents=np.arange(n) // 75)
    return Case(mask, ((p - 9 < j) | (j < 4)) & (j // 75 == p // 75) & (j <= p))


def full(n, b, i, p, j):
    return Case(Mask.from_bounds(0, n), j >= 0)


def zigzag_shard(n, b, i, p, j):
    at = np.where(i < i.size // 2, i // 2, p)
    return Case(Mask.from_bounds(0, at.ravel() + 1), j <= at)


def scattered_intervals(n, b, i, p, j):
    start, stop = np.random.default_rng(0).integers(0, n + 1, (2, 2, i.size))
    return Case(Mask.from_bounds(start, stop), (start[b, i] <= j) & (j < stop[b, i]))


def evicted_keys(n, b, i, p, j):
    expiry = np.random.default_rng(1).integers(0, i.size + 9, (2, n))
    return Case(Mask.from_bounds(0, p.ravel() + 1, expiry), (j <= p) & (i < expiry[b, j]))


def one_prompt_many_answers(n, b, i, p, j):
    prompt, answer = n // 3, 25
    key, first_query = np.arange(n), n - i.size
    answer_end = prompt + ((key - prompt) // answer + 1) * answer
    expiry = np.where(key < prompt, n, np.maximum(answer_end - first_query, 0))
    same_answer = (j - prompt) // answer == (p - prompt) // answer
    return Case(Mask.from_bounds(0, p.ravel() + 1, expiry), ((j < prompt) | same_answer) & (j <= p))


def dilated(n, b, i, p, j):
    shift = n - i.size
    rule = Mask.from_function(lambda b, h, i, j: (i + shift - j) % (b + 2) == 0, i.size, n, batch=2)
    return Case(causal() & rule, (j <= p) & ((p - j) % (b + 2) == 0))


def checkerboard(n, b, i, p, j):
    visible = (i // 128 + j // 128) % 2 == 0
    return Case(Mask.from_dense(visible[0]), visible)


PATTERNS = [
    plain, top_left, negative_offset, offset_past_the_keys, offset_per_row, narrow_window,
    wide_window, kept_first, kept_past_a_tile, chunks, chunks_after_padding, prefix,
    prefix_and_window, documents, documents_and_window, left_padding, right_padding, holes,
    kept_first_with_padding, kept_first_of_each_document, kept_first_within_documents, full,
    zigzag_shard, scattered_intervals, evicted_keys, one_prompt_many_answers, dilated, checkerboard,
]  # fmt: skip


def build(pattern, queries, keys):
    b, i, j = np.ogrid[:2, :queries, :keys]
    case = pattern(keys, b, i, i + keys - queries, j)
    return case._replace(visible=np.broadcast_to(case.visible, (2, queries, keys)))
