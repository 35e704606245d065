"""Every dense layer in 16 bits, and through `torch.export`."""

import pytest
import torch
from torch import nn

from benchmarks.gpu.layers import LAYERS
from tests.modules.layers.test_no_device_reads import SEQUENCE_LAYERS
from torchrec_ext.ops import triton
from torchrec_ext.ops.search import search
from torchrec_ext.ops.tokens import Tokens

DYNAMIC = {0: torch.export.Dim.DYNAMIC}


class FlatInputs(nn.Module):
    """Takes a layer's tokens as one tensor."""

    def __init__(self, name):
        super().__init__()
        self.layer, self.name = LAYERS[name][0](), name

    def draw_inputs(self, count):
        inputs = LAYERS[self.name][1](count)
        return tuple(value.to_dense() if isinstance(value, Tokens) else value for value in inputs)

    def forward(self, inputs):
        if self.name not in SEQUENCE_LAYERS:
            return self.layer(*inputs)
        target, events, *others = inputs
        return self.layer(target, Tokens.from_dense(events), *others, **SEQUENCE_LAYERS[self.name])


class Search(nn.Module):
    def draw_inputs(self, count):
        history_offsets = torch.arange(count + 1) ** 3
        keys, rows = torch.randn(9, 8), torch.randint(9, (count**3,))
        return (
            torch.randn(2 * count, 2, 4),
            keys,
            rows,
            history_offsets,
            2 * torch.arange(count + 1),
        )

    def forward(self, inputs):
        return search(*inputs, top_k=5)


@pytest.mark.parametrize("name", [*SEQUENCE_LAYERS, "autoint-official", "mmoe", "search"])
def test_export_gives_standard_operators_and_a_dynamic_batch(name):
    module = (Search() if name == "search" else FlatInputs(name)).eval()
    inputs = module.draw_inputs(5)
    program = torch.export.export(module, (inputs,), dynamic_shapes=((DYNAMIC,) * len(inputs),))
    assert "torchrec_ext" not in {
        getattr(node.target, "namespace", "") for node in program.graph.nodes
    }
    exported = program.module()
    for count in 2, 9:
        inputs = module.draw_inputs(count)
        torch.testing.assert_close(exported(inputs), module(inputs), rtol=1e-3, atol=1e-4)


def test_export_avoids_the_triton_kernels(monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)
    monkeypatch.setattr(triton, "_probe_device", lambda _: True)
    assert not triton.supports_device(torch.device("cuda"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", [*SEQUENCE_LAYERS, "autoint-official", "mmoe", "bias-network"])
def test_16_bit_layer_matches_float32(name, dtype):
    module = FlatInputs(name)
    inputs = module.draw_inputs(5)
    expected = module(inputs)
    actual = module.to(dtype)([x.to(dtype) if x.is_floating_point() else x for x in inputs])
    assert actual.dtype == dtype
    assert (actual - expected).norm() < 0.05 * expected.norm()
    actual.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())
    for submodule in module.modules():
        if hasattr(submodule, "reset_parameters"):
            submodule.reset_parameters()
