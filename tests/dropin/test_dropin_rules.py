"""Mask rules give exact bounds where they can be solved, and otherwise a dense mask, loudly."""

import inspect
import operator
import re
import warnings

import pytest
import torch
from dropin_models import (
    assert_close,
    decoder_twins,
    kernel_calls,
    make_mask,
    runs_without_dense_masks,
    their_mask,
    tokens,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from support import needs
from transformers import masking_utils as rules

from causal_attention._masks import lower
from causal_attention.transformers._layer import attention_forward
from causal_attention.transformers._masks import mask_for_model

DENSE = "builds this model's mask in full"
ORDER = torch.tensor([0, 1, 1, 1, 2, 2])
IDS = torch.tensor([[0, 0, 0, 1, 1, 1]])


@st.composite
def built_in_rules(draw, length):
    def per_token(values):
        return torch.tensor([[draw(values) for _ in range(length)] for _ in range(2)])

    size = draw(st.integers(1, 6))
    plain = [
        rules.causal_mask_function,
        rules.sliding_window_causal_mask_function(size),
        rules.chunked_causal_mask_function(size, torch.tensor([0, 2])),
    ]
    if hasattr(rules, "sliding_window_bidirectional_overlay"):
        plain.append(rules.bidirectional_mask_function)
        plain.append(rules.sliding_window_bidirectional_mask_function(size))
    rule = draw(st.sampled_from(plain))
    blocks = (per_token(st.integers(0, 3)) == 0).cumsum(1)
    image_tokens = rules.packed_sequence_mask_function(blocks)
    if hasattr(rules, "blockwise_overlay"):
        image_tokens = rules.blockwise_overlay(blocks.where(blocks % 2 == 1, -1))
    if draw(st.booleans()):
        rule = rules.and_masks(rules.or_masks(rule, image_tokens), rules.sliding_window_overlay(3))
    documents = (per_token(st.integers(0, 4)) == 0).cumsum(1)
    is_packed = draw(st.booleans())
    if is_packed and hasattr(rules, "remap_positions_for_packed_sequence"):
        positions = torch.arange(length) - torch.searchsorted(documents, documents)
        rule = rules.remap_positions_for_packed_sequence(rule, positions)
    if draw(st.booleans()):
        rule = rules.or_masks(rule, image_tokens)
    if is_packed:
        rule = rules.and_masks(rule, rules.packed_sequence_mask_function(documents))
    return rule


@settings(max_examples=150)
@given(built_in_rules(12), st.integers(0, 11), st.integers(0, 5), st.integers(6, 12), st.booleans())
def test_built_in_rules_give_exact_bounds(rule, q_offset, kv_offset, mask_length, padded):
    padding = (torch.arange(2 * mask_length).view(2, -1) % 5 != 0) if padded else None
    arguments = (2, 12 - q_offset, 12 - kv_offset, q_offset, kv_offset, rule, padding)
    expected = their_mask(
        rules.sdpa_mask, *arguments[:4], kv_offset=kv_offset, mask_function=rule,
        attention_mask=padding,
    )  # fmt: skip
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(rules, "sdpa_mask")
        mask = make_mask(*arguments)
    assert lower(mask.mask, *mask.shape[2:]).tiles is None
    assert torch.equal(mask.visible(), expected)


def assert_attends_by(rule, keys=6, **keywords):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 2, keys, 8)
    visible = their_mask(rules.sdpa_mask, 1, keys, keys, mask_function=rule)
    mask = their_mask(mask_for_model, 1, keys, keys, mask_function=rule, **keywords)
    out, _ = attention_forward(None, q, k, v, mask, is_causal=True)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible)
    assert_close(out, expected.transpose(1, 2))


def factory(name):
    return getattr(rules, name, None) or pytest.skip(f"this transformers has no {name}")


def remapped(positions):
    remap = factory("remap_positions_for_packed_sequence")
    return remap(rules.sliding_window_causal_mask_function(2), torch.tensor([positions]))


OTHER_RULES = {
    "scattered documents, and a table that differs within one": lambda: rules.and_masks(
        rules.packed_sequence_mask_function(IDS.roll(1)),
        lambda batch, head, query, key: (key > query) & (ORDER[key] > ORDER[query]),
    ),
    "the user's": lambda: lambda batch, head, query, key: (query - key) % 2 == 0,
    "joined with the user's": lambda: rules.or_masks(
        rules.causal_mask_function, lambda batch, head, query, key: key == 4
    ),
    "scattered blocks": lambda: factory("blockwise_overlay")(torch.tensor([[0, 0, 1, 0, 1, 2]])),
    "scattered documents": lambda: rules.packed_sequence_mask_function(IDS.roll(1)),
    "remapped across documents": lambda: remapped([0, 1, 2, 0, 1, 2]),
    "remapped with a jump": lambda: rules.and_masks(
        remapped([0, 1, 5, 0, 2, 1]), rules.packed_sequence_mask_function(IDS)
    ),
    "a window that is no integer": lambda: rules.sliding_window_causal_mask_function(2.5),
    "a window in a tensor": lambda: rules.sliding_window_causal_mask_function(torch.tensor(2.5)),
    "a negative chunk": lambda: rules.chunked_causal_mask_function(-2, torch.tensor([0])),
}


@pytest.mark.parametrize("name", OTHER_RULES)
def test_other_rules_are_evaluated_densely_and_say_so(name):
    with pytest.warns(UserWarning, match=DENSE):
        assert_attends_by(OTHER_RULES[name]())


@needs("torch", "2.13")
def test_a_whole_graph_evaluates_other_rules_densely_and_says_so():
    rule, q = OTHER_RULES["joined with the user's"](), torch.randn(1, 1, 6, 4)

    def attend():
        return attention_forward(None, q, q, q, make_mask(1, 6, 6, mask_function=rule))[0]

    with pytest.warns(UserWarning, match=DENSE):
        compiled = torch.compile(attend, fullgraph=True, backend="eager")()
    with pytest.warns(UserWarning, match=DENSE):
        assert_close(compiled, attend())


TABLE = torch.tensor([[0, 0, 1, 1, 1, 4, 4, 5], [3, 1, 1, 3, -1, 0, 1, 2]])
_FIRST_TERMS = st.sampled_from(
    [
        lambda b, i, j: i,
        lambda b, i, j: j,
        lambda b, i, j: j - i,
        lambda b, i, j: TABLE[b, i],
        lambda b, i, j: TABLE[b, j],
        lambda b, i, j: TABLE[0][j],
    ]
)
_STEPS = [operator.add, operator.mul, operator.floordiv, operator.mod, lambda x, n: abs(x - n)]


@st.composite
def terms(draw):
    first = draw(_FIRST_TERMS)
    step, number = draw(st.sampled_from([None, *_STEPS])), draw(st.sampled_from([-2, -1, 1, 2, 3]))
    return first if step is None else lambda *indices: step(first(*indices), number)


def combined(operators, left, right):
    return st.builds(
        lambda f, x, y: lambda *indices: f(x(*indices), y(*indices)),
        st.sampled_from(operators), left, right,
    )  # fmt: skip


_COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt]
_LOGIC = [operator.and_, operator.or_, lambda x, y: ~(x & y), lambda x, y: x & ~y]
_RULES = st.recursive(
    combined(_COMPARISONS, terms(), terms()), lambda x: combined(_LOGIC, x, x), max_leaves=3
)


@settings(max_examples=400)
@given(_RULES, st.integers(0, 3), st.integers(0, 2))
def test_any_rule_keeps_its_meaning(sees, q_offset, kv_offset):
    queries, keys = torch.arange(q_offset, 8), torch.arange(kv_offset, 8)
    expected = sees(torch.arange(2)[:, None, None], queries[:, None], keys)
    with warnings.catch_warnings(action="ignore"):
        mask = make_mask(
            2, len(queries), len(keys), q_offset, kv_offset, lambda b, h, i, j: sees(b, i, j)
        )
    assert torch.equal(mask.visible()[:, 0], expected.expand(2, len(queries), len(keys)))


@pytest.fixture
def change(monkeypatch):
    """Edits one function of transformers, as a later release might."""

    def edit(name, *replacements):
        source = inspect.getsource(factory(name))
        for old, new in replacements:
            source, count = re.subn(old, new, source)
            assert count, old
        scope = dict(vars(rules))
        exec(source, scope)
        monkeypatch.setattr(rules, name, scope[name])

    return edit


WINDOW = "sliding_window_overlay"
CHANGES = {
    "a wider window": ("mistral", WINDOW, ("kv_idx > q_idx", "kv_idx >= q_idx")),
    "only late keys differ": (
        "mistral", WINDOW, ("return (kv_idx > .*)", r"return (\1) | (kv_idx == 11)"),
    ),
    "another captured value": (
        "mistral", WINDOW, ("    def inner", "    sliding_window += 2\n    def inner"),
    ),
    "another captured variable": (
        "mistral", WINDOW,
        ("    def inner", "    more = 2\n    def inner"), ("q_idx - sl", "q_idx - more - sl"),
    ),
    "swapped parameters": (
        "mistral", WINDOW, ("q_idx: int, kv_idx: int", "kv_idx: int, q_idx: int"),
    ),
    "another parameter": (
        "mistral", WINDOW, ("kv_idx: int", "kv_idx: int, sliding_window=2"),
    ),
    "causality": ("llama", "causal_mask_function", ("kv_idx <= q_idx", "kv_idx <= q_idx + 1")),
    "causality in a window": (
        "mistral", "causal_mask_function", ("kv_idx <= q_idx", "kv_idx <= q_idx + 1"),
    ),
    "a conjunction": ("mistral", "and_masks", ("in mask_functions:", "in mask_functions[1:]:")),
    "chunks": ("llama4_text", "chunked_overlay", (" == ", " <= ")),
}  # fmt: skip


@pytest.mark.filterwarnings(f"ignore:.*{DENSE}")
@pytest.mark.parametrize("name", CHANGES)
@torch.no_grad()
def test_a_changed_function_gives_the_numbers_of_eager_attention(name, change):
    family, *edit = CHANGES[name]
    ours, eager = decoder_twins(family)
    before = eager(tokens(2, 20)).logits
    change(*edit)
    expected = eager(tokens(2, 20)).logits
    assert not torch.allclose(before, expected, atol=1e-2)
    with kernel_calls() as plans:
        assert_close(ours(tokens(2, 20)).logits, expected)
    assert plans


REWORDINGS = {
    "mirrored": ("llama", "causal_mask_function", ("kv_idx <= q_idx", "q_idx >= kv_idx")),
    "negated": ("llama", "causal_mask_function", ("kv_idx <= q_idx", "~(kv_idx > q_idx)")),
    "by a function": (
        "mistral", "causal_mask_function", ("kv_idx <= q_idx", "torch.lt(kv_idx, q_idx + 1)"),
    ),
    "as a distance": ("mistral", WINDOW, ("kv_idx > q_idx - ", "q_idx - kv_idx < ")),
    "renamed": ("llama4_text", "chunked_overlay", ("chunk_size", "size"), ("inner_mask", "rule")),
    "in place": ("mistral", "and_masks", ("result = result &", "result &=")),
}  # fmt: skip


@pytest.mark.parametrize("name", REWORDINGS)
@torch.no_grad()
def test_a_reworded_function_keeps_its_bounds(name, change):
    family, *edit = REWORDINGS[name]
    ours, eager = decoder_twins(family)
    expected = eager(tokens(2, 20)).logits
    change(*edit)
    with runs_without_dense_masks():
        assert_close(ours(tokens(2, 20)).logits, expected)


def test_a_reworded_causal_rule_needs_no_array_at_any_length():
    mask = make_mask(1, 2**30, 2**30, mask_function=lambda b, h, i, j: i >= j)
    assert repr(mask.mask) == repr(make_mask(1, 2**30, 2**30).mask)


def test_a_new_keyword_for_masks_reaches_eager_attentions(monkeypatch):
    eager_mask = rules.eager_mask
    monkeypatch.setattr(
        rules, "eager_mask", lambda hidden_key, **rest: eager_mask(**rest).index_fill(
            3, hidden_key, -torch.inf
        )
    )  # fmt: skip
    with pytest.warns(UserWarning, match=f"{DENSE}.* unknown keyword hidden_key"):
        mask = their_mask(mask_for_model, 1, 4, 4, hidden_key=torch.tensor([1]))
    q, k, v = torch.randn(3, 1, 2, 4, 8)
    visible = torch.ones(4, 4, dtype=torch.bool).tril() & (torch.arange(4) != 1)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible)
    assert_close(attention_forward(None, q, k, v, mask)[0], expected.transpose(1, 2))


@pytest.mark.parametrize("window", [9, 3])
def test_queries_may_stand_anywhere_in_a_cache(window):
    positions, rule = torch.tensor([4, 1, 5]), rules.sliding_window_causal_mask_function(window)
    mask = mask_for_model(batch_size=1, cache_position=positions, kv_length=6, mask_function=rule)
    behind = positions[:, None] - torch.arange(6)
    assert torch.equal(mask.visible()[0, 0], (behind >= 0) & (behind < window))
