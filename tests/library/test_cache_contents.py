"""What a cache holds: reading it, its size, its files, and its memory."""

import copy
import json
import os
import pickle
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import assert_same_bits, peak_growth, random_inputs, shared_files

from causal_attention import KVCache, PagedKVCache, attention, causal
from causal_attention._caches import records

DTYPES = [None, "bfloat16", "int8", "int4", ("int8", "int4")]


def filled(tokens=200, dims=(8, 7), **options):
    cache, (_, k, v) = KVCache(**options), random_inputs(0, 0, tokens, *dims, batch=2, heads=2)
    for begin in range(0, tokens, 25):
        cache.append(k[:, :, begin : begin + 25], v[:, :, begin : begin + 25])
    return cache


@pytest.mark.parametrize("dtype", [np.float64, np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("axes", [(), (0,), (0, 0)])
def test_read_returns_what_was_appended(dtype, axes):
    _, k, v = (x[axes] for x in random_inputs(0, 0, 70, 5, 3, dtype=dtype))
    cache = KVCache()
    cache.append(k, v)
    for found, given in zip(cache.read(), (k, v), strict=True):
        assert_same_bits(found, given)
    assert (len(cache), cache.nbytes) == (70, k.nbytes + v.nbytes)


@pytest.mark.parametrize(("dtype", "bits"), [("int8", 8), ("int4", 4), (("int8", "int4"), 6)])
@pytest.mark.parametrize("dim", [32, 80, 128])
def test_bits_for_each_element(dtype, bits, dim):
    found = filled(64, (dim, dim), dtype=dtype).nbytes * 8 / (2 * 4 * 64 * dim)
    assert found == bits + 0.25 + 20 / dim


def rounded_in_blocks_of_32(x, levels):
    """The rounding of llama.cpp's q8_0 (127 levels) and q4_0 (-8)."""
    blocks = x.reshape(*x.shape[:-1], -1, 32)
    peak = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1)
    scale = peak / levels
    integers = np.round(blocks / scale).clip(*((-8, 7) if levels == -8 else (-127, 127)))
    return (integers * scale.astype(np.float16)).reshape(x.shape)


@pytest.mark.parametrize(("dtype", "levels"), [("int8", 127), ("int4", -8)])
def test_real_keys_and_values_err_less_than_in_blocks_of_32(dtype, levels):
    ratios = []
    for case in shared_files("real"):
        if case.values[0] is None:
            pytest.skip("needs ../shared/data/real, which is not in the project")
        q, k, v = (np.load(case.values[0])[name] for name in "qkv")
        cache = KVCache(dtype=dtype)
        ours = cache.attend(q, k, v), *cache.read()
        rounded = [rounded_in_blocks_of_32(x, levels) for x in (k, v)]
        trios = zip(
            ours, (attention(q, *rounded), *rounded), (attention(q, k, v), k, v), strict=True
        )
        ratios.append(
            [np.linalg.norm(a - exact) / np.linalg.norm(b - exact) for a, b, exact in trios]
        )
    assert (np.prod(ratios, 0) < 1).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("window", [{}, {"window": 9}, {"window": 5, "keep_first": 35}])
@pytest.mark.parametrize("tokens", [0, 300])
def test_a_saved_pickled_or_copied_cache_goes_on_alike(tmp_path, dtype, window, tokens):
    cache = filled(tokens, dtype=dtype, **window)
    cache.save(tmp_path / "cache")
    twins = (
        KVCache.load(tmp_path / "cache"),
        pickle.loads(pickle.dumps(cache)),
        copy.deepcopy(cache),
    )
    inputs, size = random_inputs(1, 40, 40, 8, 7, batch=2, heads=2), cache.nbytes
    assert [(twin.nbytes, repr(twin)) for twin in twins] == [(size, repr(cache))] * 3
    results = []
    for each in (cache, *twins):
        each.truncate(max(tokens - 70, 0))
        results.append(each.attend(*inputs))
    for result in results[1:]:
        assert_same_bits(result, results[0])


def test_the_file_holds_the_documented_arrays(tmp_path):
    cache = filled(dtype=("int4", None))
    cache.save(tmp_path / "cache")
    arrays = load_file(tmp_path / "cache")
    assert_same_bits(arrays["0.v"], cache.read()[1])
    integers = np.stack([arrays["0.k"] << 4, arrays["0.k"]], -1).view(np.int8) >> 4
    rotated = (
        integers.reshape(2, 2, 200, 8)
        * arrays["0.k_scales"].view(ml_dtypes.bfloat16).astype(float)[..., None]
    )
    centres = arrays["0.k_centres"].view(ml_dtypes.bfloat16).repeat(32, 2)[:, :, :200]
    rotated += centres.astype(float) * arrays["0.k_centred"][..., None]
    column = np.arange(8)
    bit_count = np.vectorize(lambda x: int(x).bit_count())
    hadamard = (-1.0) ** bit_count(column & column[:, None]) / 8**0.5
    signs = (-1.0) ** bit_count(column & column >> 1)
    np.testing.assert_allclose(rotated @ hadamard * signs, cache.read()[0], atol=1e-6)


def rewritten(change):
    def rewrite(path):
        with safe_open(path, "np") as file:
            metadata = file.metadata()
        arrays, layers = load_file(path), json.loads(metadata["layers"])
        change(metadata, layers[0], arrays)
        save_file(arrays, path, metadata | {"layers": json.dumps(layers)})

    return rewrite


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda path: os.truncate(path, path.stat().st_size - 1), "cut short"),
        (lambda path: os.truncate(path, 0), "cut short"),
        (lambda path: path.write_bytes(pickle.dumps(filled())), "no safetensors file"),
        (lambda path: save_file({"weight": np.ones(3)}, path), "holds no cache"),
        (rewritten(lambda metadata, *_: metadata.update(version="3")), "from a newer release"),
        (rewritten(lambda _, layer, __: layer.update(length=10**12)), "damaged"),
        (rewritten(lambda _, layer, __: layer.update(dropped=-1)), "damaged"),
        (rewritten(lambda _, layer, __: layer["form"]["k"].update(element="int2")), "damaged"),
        (rewritten(lambda _, __, arrays: arrays.pop("0.v_scales")), "damaged"),
    ],
)
def test_a_bad_file_is_refused_by_name(tmp_path, spoil, words):
    filled(dtype="int8").save(path := tmp_path / "cache")
    spoil(path)
    with pytest.raises(ValueError, match=f"cache .*{words}"):
        KVCache.load(path)
    with pytest.raises(FileNotFoundError):
        KVCache.load(tmp_path / "absent")


@pytest.mark.parametrize("dtype", [None, ("int8", "int4")])
def test_damage_to_any_byte_is_refused(tmp_path, dtype):
    cache = KVCache(dtype=dtype)
    cache.append(*random_inputs(0, 0, 2, 2)[1:])
    cache.save(path := tmp_path / "cache")
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 3]) + whole[place + 1 :])
        with pytest.raises(ValueError, match=r"damaged|no cache|expected a file|newer release"):
            KVCache.load(path)


def test_the_checksums_are_as_documented_and_outlast_another_writer(tmp_path):
    cache = filled(dtype="int8")
    cache.save(path := tmp_path / "cache")
    rewritten(lambda *_: None)(path)
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    parts = load_file(path) | {name: metadata[name].encode() for name in ("layers", "model")}
    assert json.loads(metadata["checksums"]) == {
        n: f"{zlib.crc32(x):08x}" for n, x in parts.items()
    }
    assert_same_bits(KVCache.load(path).read()[0], cache.read()[0])
    path.write_bytes(path.read_bytes()[:-1024] + bytes(1024))
    with pytest.raises(ValueError, match="does not match its checksum"):
        KVCache.load(path)


@pytest.mark.parametrize("dtype", [None, ("int4", "int8")])
@pytest.mark.parametrize("window", [{}, {"window": 5, "keep_first": 35}, {"window": 70}])
@pytest.mark.parametrize("size", [1, 2000])
def test_the_size_of_the_pieces_changes_nothing(tmp_path, monkeypatch, dtype, window, size):
    cache = filled(300, dtype=dtype, **window)
    cache.save(tmp_path / "whole")
    monkeypatch.setattr(records, "_PIECE_BYTES", size)
    KVCache.load(tmp_path / "whole").save(tmp_path / "again")
    cache.save(tmp_path / "pieces")
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_saving_and_loading_hold_no_second_copy_and_say_when_memory_is_short(tmp_path):
    setup = f"""
    import numpy as np, causal_attention as ca, resource
    x, cache, path = np.ones((2, 32768, 128), "f4"), ca.KVCache(), {str(tmp_path / "cache")!r}
    cache.append(x, x)  # 64 MiB
    """
    assert peak_growth(setup, "cache.save(path)") < 16
    work = """
    assert len(ca.KVCache.load(path)) == 32768
    mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 2**25,) * 2)
    try:
        raise SystemExit(f"loaded {ca.KVCache.load(path)}")
    except MemoryError:
        cache.save(path)
    """
    assert peak_growth(setup, work) < 64 + 24


@pytest.mark.skipif(sys.platform == "win32", reason="has no named pipes")
def test_a_cache_can_be_saved_into_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with ThreadPoolExecutor(1) as thread:
        received = thread.submit((tmp_path / "pipe").read_bytes)
        filled().save(tmp_path / "pipe")
    filled().save(tmp_path / "file")
    assert received.result() == (tmp_path / "file").read_bytes()


def test_a_failed_save_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def fail(_):
        raise OSError("no space left")

    filled(25).save(tmp_path / "cache")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="no space"):
        filled(50).save(tmp_path / "cache")
    assert len(KVCache.load(tmp_path / "cache")) == 25
    assert os.listdir(tmp_path) == ["cache"]
    with pytest.raises(FileNotFoundError, match="absent/cache"):
        filled(25).save(tmp_path / "absent" / "cache")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_growing_never_holds_the_tokens_twice():
    setup = """
    import numpy as np, causal_attention as ca
    x, cache = np.ones((8, 100, 128), "f4"), ca.KVCache()
    """
    work = """
    while (room := len(cache) and cache._history.store.room) < 12000:
        cache.append(x, x)
    while cache._history.store.room == room:
        cache.append(x, x)
    assert 105 < cache.nbytes / 2**20 < 120 and (cache.attend(x[:, :1], x, x) == 1).all()
    """
    assert peak_growth(setup, work) < 1.5 * 105


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_truncating_gives_the_memory_back(dtype):
    cache, short = filled(5000, dtype=dtype), filled(5000, dtype=dtype).read()
    cache.truncate(10)
    assert cache._history.store.room < 128
    assert_same_bits(cache.read()[0], short[0][:, :, :10])


def test_a_pool_takes_back_the_pages_behind_a_window():
    q, k, v = random_inputs(0, 2000, 2000)
    mask = causal(window=40, keep_first=2)
    expected, pool = attention(q, k, v, mask=mask), PagedKVCache(12 * 32)
    ids = [pool.add()]
    for t in range(0, 2000, 5):
        if t == 500:
            ids.append(pool.fork(0))
        for each in ids:
            new = np.s_[:, :, t : t + 5]
            assert_same_bits(pool.attend(q[new], k[new], v[new], [each], mask=mask), expected[new])
        assert pool.free_tokens >= 12 * 32 - len(ids) * 4 * 32

    pool = pickle.loads(pickle.dumps(pool))
    with pytest.raises(ValueError, match="behind an earlier window"):
        pool.attend(q[new], k[new], v[new], [0])
    with pytest.raises(ValueError, match="n is 900, which needs keys"):
        pool.truncate(0, 900)
    pool.truncate(0, 1995)
    assert_same_bits(pool.attend(q[new], k[new], v[new], [0], mask=mask), expected[new])
    pool.free(0), pool.free(1)
    assert pool.free_tokens == 12 * 32
