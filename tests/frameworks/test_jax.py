import pickle
import signal
import subprocess
import sys
import unittest

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from support import TYPES, assert_same_bits, jax_x64, kernel_gradients, python_output, random_inputs

from causal_attention import KVCache, Mask, attention, causal, merge, weights
from causal_attention._frameworks.jax import ffi

DOCUMENTS = np.array([[0, 0, 0, 1, 1, 2], [0, 1, 1, 1, 1, 1]])


def inputs(dtype=np.float32):
    return random_inputs(0, 6, 6, 4, batch=2, group=2, dtype=dtype)


def on_jax(arrays):
    return [jnp.asarray(x) for x in arrays]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_results_and_gradients_are_the_kernels(dtype, wrap):
    q, k, v = inputs(dtype)
    options = {"mask": causal(documents=DOCUMENTS), "dropout": 0.2, "seed": 2**40 + 1}
    with jax_x64(dtype == np.float64):
        out, pullback = jax.vjp(wrap(lambda *x: attention(*x, **options)), *on_jax((q, k, v)))
        gradients = pullback(jnp.asarray(q))
    assert isinstance(out, jax.Array)
    assert_same_bits(out, attention(q, k, v, **options))
    for ours, expected in zip(gradients, kernel_gradients(q, k, v, q, **options), strict=True):
        assert_same_bits(ours, expected.astype(dtype))


def test_gradients_of_sinks_lse_weights_and_merge_match_finite_differences():
    def call(q, k, v, sinks):
        near = attention(q, k, v, mask=causal(window=2), sinks=sinks, softcap=2, return_lse=True)
        far = attention(q, k, v, mask=causal(offset=-2), alibi=[0.1, 0.2], return_lse=True)
        return merge([near, far]), weights(q, k, bias=np.eye(6))

    with jax_x64():
        check_grads(jax.jit(call), on_jax([*inputs(np.float64), [0.5, -1.0]]), 1, modes=["rev"])


def test_masks_from_traced_arrays_and_as_arguments():
    q, k, v = inputs()
    valid, offset = DOCUMENTS != 2, np.array([0, -1])
    mask = causal(documents=DOCUMENTS, valid=valid, offset=offset, window=3)
    expected = attention(q, k, v, mask=mask)

    @jax.jit
    def inside(q, k, v, documents, valid, offset):
        mask = causal(documents=documents, valid=valid, offset=offset, window=3)
        return attention(q, k, v, mask=mask)

    assert_same_bits(inside(q, k, v, DOCUMENTS, valid, offset), expected)
    assert_same_bits(jax.vmap(inside)(q, k, v, DOCUMENTS, valid, offset), expected)
    assert_same_bits(jax.jit(attention)(q, k, v, mask=mask), expected)
    full = jax.jit(lambda stop: attention(*on_jax((q, k, v)), mask=Mask.from_bounds(0, stop)))(6)
    assert_same_bits(full, attention(q, k, v, mask=causal(offset=6)))


@pytest.mark.parametrize(
    "mask",
    ["ca.causal(valid=[0, 1, 1])", f"pickle.loads({pickle.dumps(causal(valid=[0, 1, 1]))})"],
    ids=["built", "unpickled"],
)
def test_a_mask_can_be_an_argument_before_any_call(mask):
    source = f"""
    import jax, pickle, causal_attention as ca
    x = jax.numpy.ones((3, 2))
    print(jax.jit(ca.attention)(x, x, x, mask={mask}).sum())
    """
    assert python_output(source) == "4.0"


def test_vmap_of_grad():
    q, k, v = on_jax(inputs())
    gradient = jax.grad(lambda *x: attention(*x).sum(), (0, 1, 2))
    for mapped, whole in zip(jax.vmap(gradient)(q, k, v), gradient(q, k, v), strict=True):
        assert_same_bits(mapped, whole)


def test_dropout_takes_a_traced_seed_or_a_key_and_never_guesses():
    q, k, v = on_jax(inputs())
    call = jax.jit(lambda seed: attention(q, k, v, dropout=0.5, seed=seed))
    assert_same_bits(call(7), attention(*inputs(), dropout=0.5, seed=7))
    assert_same_bits(call(jax.random.key(1)), call(jax.random.PRNGKey(1)))
    assert (call(jax.random.key(1)) != call(jax.random.key(2))).any()
    with pytest.raises(ValueError, match="seed is None"):
        call(None)


def test_what_is_unsupported_raises():
    q, k, v = on_jax(inputs())
    with pytest.raises(ValueError, match="alibi needs a gradient"):
        jax.grad(lambda alibi: attention(q, k, v, alibi=alibi).sum())(jnp.zeros(2))
    with pytest.raises(TypeError, match="softcap is traced"):
        jax.jit(lambda softcap: attention(q, k, v, softcap=softcap))(1.0)
    with pytest.raises(ValueError, match="scale needs a gradient"):
        jax.grad(lambda scale: attention(q, k, v, scale=scale).sum())(1.0)
    with pytest.raises(ValueError, match="stop reaches 7"):
        attention(q, k, v, mask=Mask.from_bounds(0, 7))


def test_a_scale_written_with_jax_numpy_is_read():
    q, k, v = on_jax(inputs())
    assert_same_bits(attention(q, k, v, scale=1 / jnp.sqrt(4)), attention(q, k, v))


def test_empty_sequences():
    q, k, v = on_jax(inputs())
    assert attention(q[:, :, :0], k, v).shape == (2, 2, 0, 4)
    assert not attention(q, k[:, :, :0], v[:, :, :0]).any()


def test_a_cache_takes_concrete_arrays_only():
    q, k, v = on_jax(inputs())
    out = KVCache().attend(q, k, v)
    assert isinstance(out, jax.Array)
    assert_same_bits(out, attention(q, k, v))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(KVCache().attend)(q, k, v)


def test_gradients_of_a_bias_match_finite_differences():
    def call(q, k, v, bias):
        return attention(q, k, v, bias=bias, softcap=2, return_lse=True)

    with jax_x64():
        check_grads(call, on_jax([*inputs(np.float64), np.eye(6)]), 1, modes=["rev"])


@pytest.mark.parametrize("through", [jax.device_put, lambda x: jax.tree.map(np.int32, x)])
def test_a_mask_that_jax_has_converted_serves_numpy(through):
    mask = through(Mask.from_bounds([0] * 6, np.arange(6) + 1))
    assert_same_bits(attention(*inputs(), mask=mask), attention(*inputs()))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize(
    "pattern",
    [{"offset": [2**32]}, {"offset": 2**32, "window": 2**32 + 1}, {"prefix": [2**32 + 1, 0]}],
)
def test_integers_past_32_bits_do_not_wrap(pattern, wrap):
    found = wrap(attention)(*on_jax(inputs()), mask=causal(**pattern))
    assert_same_bits(found, attention(*inputs(), mask=causal(**pattern)))


def test_a_wide_bias_stays_finite():
    bias = np.full(6, np.finfo(np.float64).min)
    q, k, v = on_jax(inputs())
    np.testing.assert_allclose(attention(q, k, v, bias=bias), attention(0 * q, k, v), atol=1e-6)


def test_new_numbers_compile_nothing():
    q, k, v = on_jax(inputs())

    def call(n):
        options = {"mask": causal(window=n, offset=-n), "scale": n / 7, "softcap": n, "seed": n}
        assert_same_bits(*(attention(*x, dropout=1 / n, **options) for x in ((q, k, v), inputs())))

    call(2)
    with jax.log_compiles():
        with unittest.TestCase().assertNoLogs("jax"):
            call(3)
        with unittest.TestCase().assertLogs("jax"):
            attention(q[..., :5, :], k, v)


def test_scan_and_a_traced_scale():
    q, k, v = on_jax(inputs())

    def step(q, given):
        return attention(q, k, v, mask=causal(documents=given[0]), scale=given[1]), None

    def looped(q):
        return step(step(q, (DOCUMENTS[0], 0.5))[0], (DOCUMENTS[1], 2.0))[0].sum()

    def scanned(q):
        return jax.lax.scan(step, q, (DOCUMENTS, jnp.array([0.5, 2.0])))[0].sum()

    assert_same_bits(jax.grad(scanned)(q), jax.grad(looped)(q))


def test_sharded_arrays_forward_and_backward():
    source = """
    import jax, numpy as np, causal_attention as ca
    jax.config.update("jax_num_cpu_devices", 2)
    from jax.sharding import NamedSharding, PartitionSpec as P
    if has_types := hasattr(jax, "set_mesh"):
        kinds = jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto
        meshes = [jax.make_mesh((2,), ("x",), (kind,)) for kind in kinds]
        shard_map = jax.shard_map
    else:
        import functools, jax.experimental.shard_map as older
        shard_map = functools.partial(older.shard_map, check_rep=False)
        meshes = [jax.make_mesh((2,), ("x",))]
    random = np.random.default_rng(0)
    arrays = *random.standard_normal((3, 2, 2, 6, 4), "f4"), np.float32([0, 1])
    valid = np.arange(6) >= [[0], [2]]

    def call(q, k, v, sinks, valid):
        return ca.attention(q, k, v, sinks=sinks, mask=ca.causal(valid=valid))

    def results(function, *arguments):
        loss = lambda *x: (function(*x) ** 2).sum()
        return function(*arguments), *jax.grad(loss, (0, 1, 2, 3))(*arguments)

    expected = results(call, *map(jax.numpy.asarray, arrays), valid)
    by_batch, by_head = [P("x")] * 3 + [P(), P("x")], [P(None, "x")] * 3 + [P("x"), P()]
    for mesh in meshes:
        for specs in (by_batch, by_head):
            placed = jax.device_put([*arrays, valid], [NamedSharding(mesh, x) for x in specs])
            mapped = shard_map(call, mesh=mesh, in_specs=tuple(specs), out_specs=specs[0])
            for index, function in enumerate((mapped, jax.jit(mapped), call, jax.jit(call))):
                with jax.set_mesh(mesh) if has_types else mesh:
                    found = results(function, *placed)
                for ours, whole in zip(found, expected):
                    np.testing.assert_allclose(ours, whole, atol=1e-5)
                if (has_types and mesh.explicit_axes) or index < 2:  # or else XLA chooses
                    assert found[0].sharding.is_equivalent_to(placed[0].sharding, 4)

    grid = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 1)), ("x", "y"))
    inner = shard_map(call, mesh=grid, in_specs=(P(),) * 5, out_specs=P())
    by_row = jax.vmap(inner, (0, 0, 0, None, 0), spmd_axis_name="x")
    for ours, whole in zip(results(jax.jit(by_row), *arrays, valid), expected):
        np.testing.assert_allclose(ours, whole, atol=1e-5)

    from causal_attention.compat import dot_product_attention
    x, lengths = arrays[0].swapaxes(1, 2), np.int32([0, 4])
    drop_in = jax.jit(lambda x: dot_product_attention(x, x, x, key_value_seq_lengths=lengths))
    with jax.set_mesh(meshes[0]) if has_types else meshes[0]:
        found = drop_in(jax.device_put(x, NamedSharding(meshes[0], P(None, None, "x"))))
    np.testing.assert_allclose(found, drop_in(x), atol=1e-5)
    """
    python_output(source)


STEPS = """
import os, signal, threading, jax, causal_attention as ca
signal.signal(signal.SIGINT, signal.default_int_handler)
step = jax.jit(jax.grad(lambda x: ca.attention(x, x, x).sum()))
x = step(jax.numpy.ones((4, 1024, 32))).block_until_ready()
"""


def run_steps(rest):
    command = [sys.executable, "-c", STEPS + rest]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_a_script_that_ends_without_waiting_exits():
    ended = run_steps("for _ in range(10): x = step(x)")
    assert ended.returncode == 0, ended.stderr


def test_ctrl_c_ends_a_loop_of_steps():
    interrupt = "threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()"
    ended = run_steps(f"{interrupt}\nwhile True: x = step(x)")
    assert ended.returncode == -signal.SIGINT, ended.stderr
    assert ended.stderr.endswith("KeyboardInterrupt\n")


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_a_compiled_program_follows_set_num_threads():
    source = """
    import os, jax, causal_attention as ca
    ca.set_num_threads(1)
    x, call, counts = jax.numpy.ones((16, 1024, 32)), jax.jit(ca.attention), []
    for threads in (1, 1, 5):
        ca.set_num_threads(threads)
        call(x, x, x).block_until_ready()
        counts.append(len(os.listdir("/proc/self/task")))
    print(counts[2] - counts[1])
    """
    assert python_output(source) == "4"


def test_a_build_without_xlas_header_refuses_by_name(monkeypatch):
    monkeypatch.setattr(ffi, "_host", None)
    with pytest.raises(ImportError, match="a build of causal-attention that had jaxlib"):
        attention(*[jnp.ones((3, 11))] * 3)


def test_a_call_as_release_0_2_made_it_is_refused():
    q = jnp.ones((1, 1, 3, 2))
    call = jax.ffi.ffi_call(ffi.TARGET, jax.ShapeDtypeStruct(q.shape, q.dtype))
    with pytest.raises(Exception, match="from another release of causal-attention; export it anew"):
        call(q, q, q, call='["forward", ["out"], ["q", "k", "v"], {}]').block_until_ready()


def test_an_exported_program_may_have_symbolic_lengths():
    def call(q, valid):
        return attention(q, q, q, mask=causal(valid=valid, window=2, keep_first=1))

    shape = jax.export.symbolic_shape("batch, 2, tokens, 4")
    types = jax.ShapeDtypeStruct(shape, np.float32), jax.ShapeDtypeStruct(shape[::2], bool)
    allowed = [jax.export.DisabledSafetyCheck.custom_call("causal_attention")]
    program = jax.export.export(jax.jit(call), disabled_checks=allowed)(*types)
    q, valid = inputs()[0], DOCUMENTS == 1
    assert_same_bits(program.call(q, valid), call(q, valid))


def test_an_exported_program_runs_in_a_fresh_process(tmp_path):
    def gradient(q, valid):
        return jax.grad(lambda q: attention(q, q, q, mask=causal(valid=valid)).sum())(q)

    q, valid = np.random.default_rng(0).random((2, 9, 4), np.float32), np.arange(9) != 2
    allowed = [jax.export.DisabledSafetyCheck.custom_call("causal_attention")]
    exported = jax.export.export(jax.jit(gradient), disabled_checks=allowed)(q, valid | True)
    (tmp_path / "program").write_bytes(exported.serialize())
    np.savez(tmp_path / "case", q=q, valid=valid, expected=gradient(q, valid))
    code = """if True:
        import jax.export, numpy as np, causal_attention.compat
        program, case = jax.export.deserialize(open("program", "rb").read()), np.load("case.npz")
        np.testing.assert_array_equal(program.call(case["q"], case["valid"]), case["expected"])
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_the_persistent_cache_serves_a_second_process(tmp_path):
    code = """if True:
        import jax, causal_attention as ca
        jax.config.update("jax_compilation_cache_dir", "cache")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        q, events = jax.numpy.ones((5, 4)), []
        jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
        out = jax.jit(lambda q: ca.attention(q, q, q).sum())(q)
        print(out, "/jax/compilation_cache/cache_hits" in events)
    """
    for expected in ("20.0 False\n", "20.0 True\n"):
        found = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
        assert found == expected
