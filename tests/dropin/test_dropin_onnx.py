"""`torch.onnx.export` gives standard operators, which ONNX Runtime runs on new input."""

import itertools
import os

import pytest
import torch
import transformers
from dropin_models import assert_close, tiny_config, tokens, twins
from support import needs

import causal_attention as ca
from causal_attention import compat

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
pytestmark = pytest.mark.filterwarnings("ignore")
DIVIDES_INTEGERS = needs("torch", "2.8")  # an older exporter gives them to Floor, which is invalid


class Wrapped(torch.nn.Module):
    def __init__(self, function, model=None):
        super().__init__()
        self.function, self.model = function, model

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(module, example, axes, path, **options):
    import onnx.inliner
    import onnxruntime

    shapes = (tuple(dict.fromkeys(x, torch.export.Dim.DYNAMIC) for x in axes),)
    names = [f"input_{index}" for index in range(len(example))]
    options = options or {"dynamo": True, "dynamic_shapes": shapes}
    torch.onnx.export(module.eval(), example, path, input_names=names, verbose=False, **options)
    model = onnx.inliner.inline_local_functions(onnx.load(path))  # older exporters leave some
    assert {node.domain for node in model.graph.node} == {""}
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def run(*inputs):
        given = {x.name: inputs[names.index(x.name)].numpy() for x in session.get_inputs()}
        return [torch.tensor(x) for x in session.run(None, given)]

    return run


@DIVIDES_INTEGERS
def test_a_mask_of_tiles_is_exported(tmp_path):
    mask = ca.Mask.from_dense(torch.rand(2, 140, 140) < 0.5)
    module = Wrapped(lambda x: ca.attention(x, x, x, mask=mask))
    first, second = torch.randn(2, 1, 2, 140, 4)
    run = exported(module, (first,), [()], tmp_path / "model.onnx")
    assert_close(run(second)[0], module(second))


def one_call(q, k, v, valid, documents, n):
    mask = ca.causal(valid=valid, documents=documents, offset=-n[0], window=4, keep_first=1)
    return ca.attention(q, k, v, mask=mask, return_lse=True, **score_options(q, k))


def score_options(q, k):
    bias = k[:, :1, :, 0][:, :, None]
    return {"softcap": 2.0, "alibi": q[:, :, 0, 0], "sinks": q[0, :, 0, 1], "bias": bias}


def every_option(q, k, v, valid, documents, n):
    key = torch.arange(k.shape[2])
    masks = [
        None,
        ca.causal(valid=valid, documents=documents, offset=-n[0]),
        ca.causal(window=3, keep_first=1, prefix=n),
        ca.causal(chunk=3, valid=valid),
        ca.bidirectional(window=(2, 1), documents=documents),
        ca.Mask.from_bounds(n[0], key[2:], expiry=key % 5),
        ca.causal(valid=valid) & ca.Mask.from_dense(q[..., :1] + k[:, :1, None, :, 0] > 0),
    ]
    edges = [torch.stack([n[0] * 0, n[0], n[0] + more]) for more in (2, 4)]
    packed = [x[0].transpose(0, 1) for x in (q, k, v)]
    return [
        *(ca.attention(q, k, v, mask=mask) for mask in masks),
        *ca.attention(q, k, v, mask=masks[1], return_lse=True),
        *ca.attention(q, k, v, scale=0.3, return_lse=True, **score_options(q, k)),
        ca.weights(q, k),
        compat.scaled_dot_product_attention(q, k, v, valid[:, None, None], enable_gqa=True),
        compat.flash_attn_varlen_func(*packed, *edges, 99, 99, causal=True, window_size=(2, 0)),
    ]


def arguments(batch, keys, padding):
    torch.manual_seed(keys)
    key, row = torch.arange(keys), torch.arange(batch)
    return (
        torch.randn(batch, 4, keys - 2, 8),
        *torch.randn(2, batch, 2, keys, 8),
        key >= row[:, None] * padding,
        key // 3 % 2 * padding,
        row + 1 + padding // 2,
    )


@DIVIDES_INTEGERS
@pytest.mark.parametrize("function", [one_call, pytest.param(every_option, marks=pytest.mark.slow)])
def test_it_follows_new_masks_and_lengths(function, tmp_path):
    axes = [(0, 2)] * 3 + [(0, 1), (0,), (0,)]
    run = exported(Wrapped(function), arguments(2, 7, 0), axes, tmp_path / "model.onnx")
    for given in (arguments(2, 7, 0), arguments(3, 12, 4)):
        assert_close(run(*given), function(*given))


def test_nan_and_inf_show_only_where_they_are_visible(tmp_path):
    def function(q, k, v, valid):
        hiding = torch.where(valid, 0.0, -torch.inf)[:, None, None]
        return [
            *ca.attention(q, k, v, mask=ca.causal(valid=valid), return_lse=True),
            ca.attention(q, k, v, bias=hiding, softcap=2.0),
            ca.weights(q, k, mask=ca.causal(valid=valid)),
        ]

    run = exported(Wrapped(function), arguments(2, 7, 0)[:4], [()] * 4, tmp_path / "model.onnx")
    for special, spoilt, key in itertools.product([torch.nan, torch.inf], (1, 2), (0, 4)):
        given = arguments(2, 7, 2)[:4]
        given[spoilt][1, 0, key, 3] = special  # key 0 is padding, and key 4 is some queries' future
        found = run(*given)
        assert key or not any(x.isnan().any() for x in found)
        torch.testing.assert_close(found, function(*given), equal_nan=True)


def test_the_older_exporter(tmp_path):
    def function(q, k, v, valid, *_):
        return ca.attention(q, k, v, mask=ca.causal(valid=valid, window=4))

    axes = {f"input_{index}": [0, 2 if index < 3 else 1] for index in range(4)}
    options = {"dynamo": False, "dynamic_axes": axes}
    run = exported(Wrapped(function), arguments(2, 7, 0), [], tmp_path / "model.onnx", **options)
    assert_close(run(*arguments(3, 12, 4))[0], function(*arguments(3, 12, 4)))


@pytest.mark.slow
@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("family", ["bert", "gemma2"])
def test_a_model_follows_new_padding_and_lengths(family, masked, tmp_path):
    ours, eager = twins(tiny_config(family, intermediate_size=32), transformers.AutoModel)

    def function(ids, valid, model=ours):
        return model(ids, valid if masked else None, use_cache=False).last_hidden_state

    example = tokens(2, 8), torch.ones(2, 8, dtype=torch.long)
    run = exported(Wrapped(function, ours), example, [(0, 1)] * 2, tmp_path / "model.onnx")
    ids, valid = tokens(3, 13), torch.arange(13) >= torch.tensor([[0], [4], [1]])
    assert_close(run(ids, valid.long())[0][valid], function(ids, valid.long(), eager)[valid])


def test_dropout_is_the_runtimes_own(tmp_path):
    module = Wrapped(lambda q: ca.attention(q, q, q, dropout=0.5))
    (out,) = exported(module, (torch.ones(64, 1, 1),), [()], tmp_path / "model.onnx")(
        torch.ones(64, 1, 1)
    )
    assert out.unique().tolist() == [0, 2]
