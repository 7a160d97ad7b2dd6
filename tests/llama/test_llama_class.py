"""`Llama` against llama.cpp's own attention."""

import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from llama_support import LAYERS, WORDS
from support import peak_growth

import causal_attention

pytestmark = pytest.mark.llama_cpp

TOKENS = np.random.default_rng(0).integers(3, len(WORDS), 420).tolist()
TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q5_0": 6, "q8_0": 8, "bf16": 30}
STEPS = 12
CALLS = LAYERS * (2 + STEPS)


def theirs(path, k="f16", v="f16", **options):
    import llama_cpp

    return llama_cpp.Llama(path, **settings(k, v) | options)


def ours(path, k="f16", v="f16", **options):
    return causal_attention.llama_cpp.Llama(path, **settings(k, v) | options)


def exact(path, **options):
    """With flash attention on, llama.cpp would round this cache to float16."""
    return theirs(path, "f32", "f32", flash_attn=False, **options)


def settings(k, v):
    sizes = {"n_ctx": 512, "n_batch": 256, "n_threads": 2, "n_threads_batch": 2}
    return {"type_k": TYPES[k], "type_v": TYPES[v], "logits_all": True, "verbose": False, **sizes}


def logits(model):
    """Of a prompt in two batches, and then of single tokens."""
    model.reset()
    model.eval(TOKENS[:-STEPS])
    for token in TOKENS[-STEPS:]:
        model.eval([token])
    return model.scores[: len(TOKENS)].copy()


def error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("precision", [None, "highest"])
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "mpt", "gpt-oss"])
def test_each_kind_of_attention_is_served_and_right(model_file, architecture, precision):
    path = model_file(architecture)
    with causal_attention.usage() as seen:
        found = logits(ours(path, precision=precision))
    assert (seen.served, seen.passed_on) == (CALLS, {})
    assert error(found, logits(exact(path))) < 1e-3


@pytest.mark.parametrize(
    ("k", "v"),
    [
        *((name, name) for name in ("f32", "f16", "bf16", "q8_0", "q4_0")),
        ("q8_0", "f16"),
        ("bf16", "q4_0"),
    ],
)
def test_logits_are_as_near_to_a_float32_caches_as_llama_cpps_own(model_file, k, v):
    path = model_file()
    expected = logits(exact(path))
    with causal_attention.usage() as seen:
        found, high = (logits(ours(path, k, v, precision=name)) for name in ("highest", "high"))
    assert (seen.served, seen.passed_on) == (2 * CALLS, {})
    own = logits(theirs(path, k, v, flash_attn=True))
    # Both errors are mostly the cache's rounding, which differs by chance after the first layer.
    assert error(found, expected) <= 1.03 * error(own, expected)
    # The 16-bit products add less than the cache's own rounding does.
    assert error(high, found) <= error(found, expected)


def test_an_encoder_embeds_several_texts_in_a_batch(model_file):
    texts = ["a short one", "one that is a good deal longer " * 2, "x"]
    options = {"embedding": True, "logits_all": False}
    with causal_attention.usage() as seen:
        found = ours(model_file("bert"), **options).embed(texts)
    assert seen.served >= LAYERS and not seen.passed_on
    assert (
        error(np.array(found), np.array(exact(model_file("bert"), **options).embed(texts))) < 1e-3
    )


def logits_in_parallel(model, sequences, is_unified, steps=90):
    """Sequences that take turns in the cache, as in a server. Some join late."""
    import llama_cpp
    from llama_cpp._internals import LlamaContext

    params = type(model.context_params).from_buffer_copy(model.context_params)
    params.n_seq_max, params.kv_unified, params.n_ctx = sequences, is_unified, 2048
    context = LlamaContext(model=model._model, params=params, verbose=False)
    batch, lengths, found = llama_cpp.llama_batch_init(256, 0, 1), [0] * sequences, []
    for step in range(steps):
        batch.n_tokens = 0
        for sequence in range(min(sequences, step + 2)):
            for _ in range(1 if lengths[sequence] else 5 + sequence):
                i = batch.n_tokens
                batch.token[i], batch.pos[i] = TOKENS[7 * sequence + step + i], lengths[sequence]
                batch.n_seq_id[i], batch.seq_id[i][0], batch.logits[i] = 1, sequence, True
                batch.n_tokens += 1
                lengths[sequence] += 1
        assert llama_cpp.llama_decode(context.ctx, batch) == 0
        found += [context.get_logits_ith(i)[: len(WORDS)] for i in range(batch.n_tokens)]
    llama_cpp.llama_batch_free(batch)
    context.close()
    return np.array(found)


# Two sequences' rows are read in place, and twelve's are gathered.
@pytest.mark.parametrize(("sequences", "is_unified"), [(2, True), (12, True), (3, False)])
@pytest.mark.parametrize("architecture", ["llama", "gemma2", "mpt"])
def test_sequences_in_one_batch_see_only_their_own(model_file, architecture, sequences, is_unified):
    path = model_file(architecture)
    with causal_attention.usage() as seen:
        found = logits_in_parallel(ours(path), sequences, is_unified)
    assert seen.served and not seen.passed_on
    assert error(found, logits_in_parallel(exact(path), sequences, is_unified)) < 1e-3


def test_sequences_that_share_a_prompt_do_not_each_copy_it(model_file):
    setup = f"""
    import llama_cpp
    from llama_cpp._internals import LlamaContext
    from causal_attention.llama_cpp import Llama

    model = Llama({str(model_file())!r}, n_ctx=256, verbose=False)
    params = type(model.context_params).from_buffer_copy(model.context_params)
    params.n_seq_max, params.kv_unified, params.n_ctx, params.n_batch = 64, True, 8192, 1024
    context = LlamaContext(model=model._model, params=params, verbose=False)
    batch = llama_cpp.llama_batch_init(1024, 0, 1)

    def decode(places):
        batch.n_tokens = len(places)
        for i, (sequence, position) in enumerate(places):
            batch.token[i], batch.pos[i], batch.logits[i] = 5, position, True
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
        assert llama_cpp.llama_decode(context.ctx, batch) == 0

    decode([(0, position) for position in range(1024)])
    for sequence in range(1, 64):
        llama_cpp.llama_memory_seq_cp(llama_cpp.llama_get_memory(context.ctx), 0, sequence, -1, -1)
    """
    steps = "for step in range(100): decode([(x, 1024 + step) for x in range(64)])"
    assert peak_growth(setup, steps) < 12  # the copies would take 20


def test_a_node_that_we_do_not_serve_stays_llama_cpps_and_is_counted(model_file):
    with causal_attention.usage() as seen:
        found = logits(ours(model_file(), "q5_0", "f16"))
    assert (seen.served, seen.passed_on) == (0, {"a cache of type q5_0": CALLS})
    np.testing.assert_array_equal(found, logits(theirs(model_file(), "q5_0", flash_attn=True)))


def test_other_models_are_left_alone(model_file):
    other = theirs(model_file(), flash_attn=True)
    before = logits(other)
    assert not np.array_equal(logits(ours(model_file())), before)
    with causal_attention.usage() as seen:
        np.testing.assert_array_equal(logits(other), before)
    assert (seen.served, seen.passed_on) == (0, {})


def test_models_run_at_once_and_on_any_count_of_threads(model_file):
    models = [ours(model_file(), n_threads=count, n_threads_batch=count) for count in (1, 2, 3)]
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(logits, models)
    for found in others:
        assert error(found, first) < 1e-5


def test_the_precision_is_high_unless_chosen_and_survives_a_pickle(model_file):
    default, high, highest = (ours(model_file(), precision=x) for x in (None, "high", "highest"))
    np.testing.assert_array_equal(logits(default), logits(high))
    np.testing.assert_array_equal(logits(pickle.loads(pickle.dumps(highest))), logits(highest))
    causal_attention.set_precision("highest")
    np.testing.assert_array_equal(logits(ours(model_file())), logits(highest))
    with pytest.raises(ValueError, match="precision is 'low'"):
        ours(model_file(), precision="low")


def test_it_stands_in_for_llama_cpp_pythons_class(model_file):
    import llama_cpp

    assert inspect.signature(causal_attention.llama_cpp.Llama) == inspect.signature(llama_cpp.Llama)
    answers = [
        make(model_file())("Once upon a time", max_tokens=12, temperature=0)["choices"][0]["text"]
        for make in (ours, exact)
    ]
    assert answers[0] == answers[1]
