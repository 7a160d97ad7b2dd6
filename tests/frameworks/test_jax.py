import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from support import TYPES, assert_same_bits, kernel_gradients, python_output, random_inputs

from causal_attention import KVCache, Mask, attention, causal, merge, weights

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
    with jax.enable_x64(dtype == np.float64):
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

    with jax.enable_x64():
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


def test_a_mask_can_be_an_argument_before_any_call():
    source = """
    import jax, causal_attention as ca
    x = jax.numpy.ones((3, 2))
    print(jax.jit(ca.attention)(x, x, x, mask=ca.causal(valid=[0, 1, 1])).sum())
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
    with pytest.raises(ValueError, match="bias needs a gradient"):
        jax.grad(lambda bias: attention(q, k, v, bias=bias).sum())(jnp.zeros((6, 6)))
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(lambda q: attention(q, k, v), (q,), (q,))
    with pytest.raises(ValueError, match="JVP"):
        jax.grad(lambda q: jax.grad(lambda q: attention(q, k, v).sum())(q).sum())(q)
    with pytest.raises(TypeError, match="scale is traced"):
        jax.jit(lambda scale: attention(q, k, v, scale=scale))(1.0)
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
