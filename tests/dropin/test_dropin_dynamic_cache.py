"""Our transformers cache does what `DynamicCache` does, or refuses and stays as it was."""

import copy
import pickle
import random

import pytest
import torch
from dropin_models import CACHE, assert_close, decoder_twins, gradients, tiny_config, tokens, twins
from support import has, needs
from transformers import DynamicCache

from causal_attention.transformers import Cache

pytestmark = pytest.mark.filterwarnings("error:.*causal_attention")


def pairs(cache):
    return [(layer.keys, layer.values) for layer in cache.layers]


def filled(model, length, cache=None):
    cache = Cache(model.config) if cache is None else cache
    with torch.no_grad():
        model(tokens(1, length), **{CACHE: cache})
    return cache


class Both:
    """Each public method is an operation, done to our cache and to a `DynamicCache`."""

    def __init__(self, family, seed, path):
        self.models, self.random, self.path = decoder_twins(family), random.Random(seed), path
        config = self.models[1].config
        self.caches = [Cache(self.models[0].config), DynamicCache(config=config)]
        self.batch, self.generator = 2, torch.Generator().manual_seed(seed)

    def _each(self, action):
        return [action(cache) for cache in self.caches]

    def _length(self):
        return self.caches[1].get_seq_length()

    def _change_rows(self, name, argument, batch):
        if self._length():
            self._each(lambda cache: getattr(cache, name)(argument))
            self.batch = batch

    def _rows(self):
        return [self.random.randrange(self.batch) for _ in range(self.random.randint(1, 3))]

    def forward(self):
        count = self.random.choice([1, 1, 2, 7, 33])
        ids = tokens(self.batch, count, self.random.randrange(99))
        mask = torch.ones(self.batch, self._length() + count, dtype=torch.long)
        if self._length() > 2:
            mask[0, self.random.randrange(self._length())] = self.random.randrange(2)
        both = zip(self.models, self.caches, strict=True)
        assert_close(*(model(ids, mask, **{CACHE: cache}).logits for model, cache in both))

    forward_again = forward

    def update(self):
        new = torch.randn(
            2, self.batch, 2, self.random.choice([1, 3, 40]), 8, generator=self.generator
        )
        found = self._each(lambda cache: [cache.update(*new, layer) for layer in (0, 1)])
        if self.random.randrange(2):  # what was returned outlasts later changes
            self.crop(), self.forward()
        assert_close([[x.clone() for x in pair] for pair in found[0]], found[1])

    def crop(self):
        ours, theirs = self.caches
        count = self.random.choice([0, 1, 3, 9])
        for layer in theirs.layers:
            held = layer.keys.shape[2] if self._length() else 0
            lost = getattr(layer, "cumulative_length", held) - held
            if count >= held:
                return
            if lost and held - count < layer.sliding_window - 1:  # theirs would not notice
                with pytest.raises(ValueError, match="needs keys that"):
                    ours.crop(-count)
                return
        recording = [layer.record_past for layer in ours.layers]
        theirs.activate_past_recording()
        self._each(lambda cache: cache.crop(-count))
        for layer, was in zip(theirs.layers, recording, strict=True):
            layer.record_past = was

    def activate_past_recording(self):
        self._each(lambda cache: cache.activate_past_recording())

    def reorder_cache(self):
        rows = self._rows()
        self._change_rows("reorder_cache", torch.tensor(rows), len(rows))

    def batch_select_indices(self):
        rows = self._rows()
        given = self.random.choice([rows, torch.tensor(rows), torch.tensor(rows) - self.batch])
        self._change_rows("batch_select_indices", given, len(rows))

    def batch_repeat_interleave(self):
        if self.batch < 4:
            self._change_rows("batch_repeat_interleave", 2, 2 * self.batch)

    def reset(self):
        if not self.random.randrange(3):
            self._each(lambda cache: cache.reset())
            if self.random.randrange(2):
                self._each(lambda x: x.early_initialization(self.batch, 2, 8, torch.float32, "cpu"))

    def offload(self):
        self._each(lambda cache: (cache.offload(1), cache.layers[1].prefetch()))

    def write(self):
        if self._length():
            layer, name = self.random.randrange(2), self.random.choice(["keys", "values"])
            held = self._each(lambda cache: getattr(cache.layers[layer], name))
            self.random.choice([self._compare, self.crop])()
            for x in held:
                x.numpy()[:, :, -2:] = 0.5

    def evict(self):
        for layer in (x for cache in self.caches for x in cache.layers):
            if layer.get_seq_length() > 3:
                layer.keys, layer.values = layer.keys.flip(2), layer.values.flip(2)
                if layer.is_sliding:
                    layer.cumulative_length -= 2
                kept = layer.get_seq_length() - 2 * (not layer.is_sliding)
                layer.keys, layer.values = layer.keys[:, :, :kept], layer.values[:, :, :kept]

    def iterate(self):
        if self._length():
            assert_close(*self._each(list))
            assert_close(*self._each(lambda cache: pairs(DynamicCache(cache))))

    def copy(self):
        ours = self.caches[0]
        how = self.random.choice(["deepcopy", "pickle", "file"])
        if how == "file":
            ours.save(self.path)
            self.caches[0] = Cache.load(self.path, self.models[0].config)
            if ours.is_recording_past(0):
                self.caches[0].activate_past_recording()
        else:
            self.caches[0] = (
                copy.deepcopy(ours) if how == "deepcopy" else pickle.loads(pickle.dumps(ours))
            )

    def _compare(self):
        def answers(cache):
            found = [len(cache), cache.is_sliding, cache.is_croppable, cache.is_compileable]
            found += [cache.is_linear, cache.get_max_length(), cache.batch_size]
            for index, layer in enumerate(cache.layers):
                found += [cache.get_seq_length(index), cache.get_mask_sizes(3, index)]
                found += [cache.get_query_offset(index), getattr(layer, "sliding_window", None)]
                found += [layer.get_seq_length() and (layer.is_initialized, layer.device)]
            return found

        ours, theirs = self._each(answers)
        assert ours == theirs


@needs("transformers", "5.27")
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
@torch.no_grad()
def test_random_sequences_of_all_operations(family, seed, tmp_path):
    both = Both(family, seed, tmp_path / "cache")
    operations = [name for name in vars(Both) if not name.startswith("_")]
    for name in [*both.random.choices(operations, k=50), "forward", "iterate"]:
        getattr(both, name)()
        both._compare()


@pytest.mark.parametrize("window", [32, 7])
@pytest.mark.parametrize("form", ["none", "padded", "dense", "bias"])
@torch.no_grad()
def test_a_window_that_only_the_cache_applies(window, form):
    ours, eager = twins(tiny_config("llama", sliding_window=window))
    caches = Cache(ours.config), DynamicCache(config=eager.config)
    for count in (200, 1, 1, 5):
        end, mask = caches[1].get_seq_length() + count, None
        if form == "padded":
            mask = (torch.arange(end) % 5 != torch.tensor([[3], [9]])).long()
        elif form != "none" and count < 200:
            scores = torch.randn(2, 1, count, window - 1 + count)
            mask = scores if form == "bias" else torch.where(scores > -1, 0.0, -torch.inf)
        both = zip((ours, eager), caches, strict=True)
        assert_close(*(x(tokens(2, count), mask, **{CACHE: cache}).logits for x, cache in both))


@pytest.mark.parametrize("dtype", [None, "int8"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_is_kept_or_raises(dtype, mode):
    model = decoder_twins("llama")[0]
    cache = filled(model, 40, Cache(model.config, dtype=dtype))
    with mode():
        before = cache.read()
        assert_close(pairs(cache), before)
        assert torch.equal(cache.read(0)[0], before[0][0])  # looking rounds nothing again
        cache.layers[0].values[:, :, 3] = 0
        model(tokens(1, 1), **{CACHE: cache})
        assert not cache.read(0)[1][:, :, 3].any()

        k, _ = cache.update(*torch.ones(2, 1, 2, 1, 8), 0)
        with pytest.raises(TypeError, match=r"write to cache.layers\[i\].keys"):
            k[:, :, 0] = 0
        k[:, :, 0].zero_()
        with pytest.raises(RuntimeError, match="a write has not reached the cache"):
            cache.read()

        cache.layers[1].keys = cache.layers[1].keys[:, :, :5]
        with pytest.raises(ValueError, match="assigned to a layer do not fit: k has 5 keys"):
            cache.read(1)


@torch.no_grad()
def test_eviction_that_leaves_each_layer_a_length_of_its_own():
    ours, theirs = twins(tiny_config("llama"))
    theirs.set_attn_implementation("sdpa")
    logits = []
    for model, cache in ((ours, Cache(ours.config)), (theirs, DynamicCache())):
        for layer, kept in zip(filled(model, 40, cache).layers, (30, 10), strict=True):
            layer.keys, layer.values = layer.keys[:, :, -kept:], layer.values[:, :, -kept:]
        logits.append(
            model(tokens(1, 1), position_ids=torch.tensor([[40]]), **{CACHE: cache}).logits
        )
    assert_close(*logits)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_gradients_reach_a_learned_prefix_and_earlier_calls(family):
    ours, eager = decoder_twins(family)
    prefix, found = torch.randn(2, 2, 1, 2, 3, 8, requires_grad=True), []
    for model, cache in ((ours, Cache(ours.config)), (eager, DynamicCache(config=eager.config))):
        for layer in (0, 1):
            cache.update(*prefix[layer], layer)
        model(tokens(1, 4), **{CACHE: cache})
        cache.batch_repeat_interleave(2)
        loss = model(tokens(2, 2), **{CACHE: cache}).logits.square().mean()
        found.append([torch.autograd.grad(loss, prefix, retain_graph=True), gradients(model, loss)])
    assert_close(*found)
    assert Cache(ours.config).max_cache_len == (-1 if family == "llama" else 5)  # for PEFT


@pytest.mark.parametrize("padding", [0, 2])
@pytest.mark.parametrize("use", ["lookup", "assistant", "whole prompt", "longer cache"])
def test_a_prompt_that_generate_would_feed_twice(use, padding):
    ours, eager = decoder_twins("llama")
    ids, held = tokens(1, 5).repeat(1, 6), {"whole prompt": 20, "longer cache": 23}.get(use, 12)
    mask = (torch.arange(30) >= padding).long()[None]
    inputs = {"input_ids": ids[:, :20], "attention_mask": mask[:, :20], "max_new_tokens": 8}
    options = {"lookup": {"prompt_lookup_num_tokens": 3}, "assistant": {"assistant_model": eager}}
    cache, positions = Cache(ours.config), (mask.cumsum(1) - 1).clamp(0)
    with torch.no_grad():
        ours(ids[:, :held], mask[:, :held], positions[:, :held], **{CACHE: cache})
    try:
        found = ours.generate(**inputs, **options.get(use, {}), eos_token_id=99, **{CACHE: cache})
    except (ValueError, IndexError) as error:
        assert "feeding the prompt again" in str(error) or not has("transformers", "5.4")
        assert cache.get_seq_length() == held
        cache.crop(12 - held or 12 * (not has("transformers", "5.15")))
        found = ours.generate(**inputs, **{CACHE: cache})
    assert torch.equal(found, eager.generate(**inputs))


@needs("transformers", "5.15")
def test_a_refused_crop_changes_no_layer():
    kinds = ["full_attention", "sliding_attention"]
    model = twins(tiny_config("gemma2", sliding_window=20, layer_types=kinds))[0]
    cache = filled(model, 40)
    before = cache.read()
    with pytest.raises(ValueError, match="activate_past_recording"):
        cache.crop(-10)
    assert_close(cache.read(), before)


def interrupt(*_):
    raise KeyboardInterrupt


@torch.no_grad()
def test_an_interrupted_call_changes_no_layer():
    model = decoder_twins("gemma2")[0]
    cache, twin = filled(model, 40), filled(model, 40)
    hook = model.model.layers[1].register_forward_pre_hook(interrupt)
    with hook, pytest.raises(KeyboardInterrupt):
        model(tokens(1, 80), **{CACHE: cache})
    assert_close(*(model(tokens(1, 2), **{CACHE: x}).logits for x in (cache, twin)))


@needs("transformers", "5.27")
@torch.no_grad()
def test_a_recurrent_state_survives_refusals_and_is_not_used_once_torn():
    sizes = {"intermediate_size": 32, "num_key_value_heads": 2}
    model = twins(tiny_config("lfm2", **sizes, layer_types=["full_attention", "conv"]))[0]
    cache, twin = filled(model, 9), filled(model, 9)
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-2)
    with pytest.raises(IndexError):
        model(tokens(1, 1) + 1000, **{CACHE: cache})
    assert_close(*(model(tokens(1, 1), **{CACHE: x}).logits for x in (cache, twin)))

    with model.lm_head.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(tokens(1, 1), **{CACHE: cache})
    with pytest.raises(ValueError, match=r"Call reset\(\)"):
        model(tokens(1, 1), **{CACHE: cache})
    cache.reset()
    assert filled(model, 3, cache).get_seq_length() == 3
