"""The dense layers have static shapes, so they run on meta tensors, compile and ignore padding."""

import pytest
import torch

from benchmarks.gpu.layers import LAYERS
from torchrec_ext.ops import jagged, triton
from torchrec_ext.ops.tokens import Tokens

SEQUENCE_LAYERS = {
    "target-attention": {"max_length": 50},
    "bst": {"max_length": 50},
    "bst-pooled": {"max_length": 50, "max_candidates": 1},
    "dmt": {},
}


def move_to_meta(value):
    if isinstance(value, Tokens):
        return Tokens(tuple(map(move_to_meta, value.tables)), tuple(map(move_to_meta, value.rows)))
    return value.to("meta").requires_grad_(value.is_floating_point())


@pytest.mark.parametrize("uses_triton", [False, True], ids=["pytorch", "triton"])
@pytest.mark.parametrize("name", [*SEQUENCE_LAYERS, "autoint-official"])
def test_layer_runs_on_meta_tensors_and_compiles_to_one_graph(monkeypatch, name, uses_triton):
    monkeypatch.setattr(triton, "supports_device", lambda *_: uses_triton)
    build_layer, draw_inputs = LAYERS[name]
    layer, inputs = build_layer().to("meta"), list(map(move_to_meta, draw_inputs(5)))
    options = SEQUENCE_LAYERS.get(name, {})
    output = layer(*inputs, **options)
    output.sum().backward()
    assert output.shape == (5, getattr(layer, "output_dim", 64))
    assert all(parameter.grad is not None for parameter in layer.parameters())
    compiled = torch.compile(layer.eval(), fullgraph=True, backend="eager")
    assert compiled(*inputs, **options).shape == output.shape


@pytest.mark.parametrize("is_static", [False, True], ids=["kernels", "static"])
@pytest.mark.parametrize("name", SEQUENCE_LAYERS)
def test_padding_changes_no_output_or_gradient(monkeypatch, name, is_static):
    build_layer, draw_inputs = LAYERS[name]
    layer, (target, tokens, *others) = build_layer(), draw_inputs(5)
    leaves = [table.requires_grad_() for table in tokens.tables] + list(layer.parameters())

    def run_layer(capacity):
        index = torch.arange(capacity) % tokens.count
        inputs = [x[index] if len(x) == tokens.count else x for x in others]
        output = layer(target, tokens.take(index), *inputs, **SEQUENCE_LAYERS[name])
        return output, *torch.autograd.grad(output.sin().sum(), leaves)

    expected = run_layer(tokens.count)
    monkeypatch.setattr(jagged, "is_host_readable", lambda _: not is_static)
    torch.testing.assert_close(run_layer(tokens.count + 7), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("bound", ["max_length", "max_candidates"])
def test_exceeded_bound_is_rejected(monkeypatch, bound):
    monkeypatch.setattr(jagged, "is_host_readable", lambda _: False)
    build_layer, draw_inputs = LAYERS["bst" if bound == "max_length" else "bst-pooled"]
    with pytest.raises(ValueError, match=bound):
        build_layer()(*draw_inputs(5), **{bound: 0})
