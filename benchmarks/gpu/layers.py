"""The dense layers to check and time, at their papers' sizes and without randomness."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.gpu.workloads import draw_heavy_tailed_lengths
from torchrec_ext.modules.layers.adaf2m2 import AdaF2M2
from torchrec_ext.modules.layers.autoint import AutoIntNetwork
from torchrec_ext.modules.layers.bst import BSTTransformer
from torchrec_ext.modules.layers.dmt import DMTTransformer
from torchrec_ext.modules.layers.mlp import MLP
from torchrec_ext.modules.layers.mmoe import BiasNetwork, MMoE
from torchrec_ext.modules.layers.target_attention import TargetAttention
from torchrec_ext.ops.attention import attend
from torchrec_ext.ops.jagged import to_offsets
from torchrec_ext.ops.tokens import Tokens

Inputs = tuple[Tensor | Tokens, ...]


class Attend(nn.Module):
    """The operation alone."""

    def forward(self, target: Tensor, events: Tokens, offsets: Tensor) -> Tensor:
        return attend(target.unflatten(1, (4, -1)) / 8, events, offsets)


def draw_vectors(width: int, rows: int) -> Inputs:
    return (torch.randn(rows, width),)


def draw_events(rows: int, target_dim: int = 64) -> Inputs:
    """Targets, then 64 + 16 wide events and their offsets. The first history is empty."""
    lengths = [0, *draw_heavy_tailed_lengths(rows - 1, median=12, longest=50)]
    tables = torch.randn(1000, 64), torch.randn(20, 16)
    tokens = Tokens(tables, tuple(torch.randint(len(table), (sum(lengths),)) for table in tables))
    return torch.randn(rows, target_dim), tokens, to_offsets(torch.tensor(lengths))


def draw_requests(rows: int) -> Inputs:
    return *draw_events(rows), torch.arange(rows + 1)


def draw_timed_requests(rows: int) -> Inputs:
    target, tokens, *rest = draw_requests(rows)
    return target, tokens, torch.randint(10**7, tokens.rows[0].shape), *rest


def build_adaf2m2() -> nn.Module:
    # At a rate of 1, every device draws the same masks.
    fields = {"user": 64, "item": 64, "context": 32}
    return AdaF2M2(MLP(160, (256, 128), 1), fields, id_fields=["user", "item"], mask_rates=(1, 1))


build_bst = partial(BSTTransformer, 64, 16, dropout=0.0)
build_autoint = partial(AutoIntNetwork, 39, 16)

# Each layer, and its inputs for a number of rows.
LAYERS: dict[str, tuple[Callable[[], nn.Module], Callable[[int], Inputs]]] = {
    "attend": (Attend, partial(draw_events, target_dim=4 * 80)),
    "target-attention": (partial(TargetAttention, 64, (8, 8)), draw_events),
    "bst": (build_bst, draw_timed_requests),
    "bst-pooled": (partial(build_bst, readout="pooled"), draw_timed_requests),
    "dmt": (partial(DMTTransformer, 64, 16), draw_requests),
    "autoint": (build_autoint, partial(draw_vectors, 39 * 16)),
    "autoint-official": (
        partial(build_autoint, variant="official"),
        partial(draw_vectors, 39 * 16),
    ),
    "mmoe": (partial(MMoE, 256, tasks=2), partial(draw_vectors, 256)),
    "bias-network": (partial(BiasNetwork, 32), partial(draw_vectors, 32)),
    "adaf2m2": (build_adaf2m2, partial(draw_vectors, 160)),
}


def make_training_step(
    name: str,
    rows: int,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    autocast: torch.dtype | None = None,
) -> Callable[[], list[Tensor]]:
    """A function that returns a layer's outputs, then its inputs' and parameters' gradients.

    The weights and inputs are the same for every device and precision.
    """
    torch.manual_seed(0)
    build, draw = LAYERS[name]
    layer = build().to(device, dtype)
    leaves = list(layer.parameters())

    def move_to_device(value: Any) -> Any:
        if isinstance(value, Tokens):
            return Tokens(
                tuple(map(move_to_device, value.tables)), tuple(map(move_to_device, value.rows))
            )
        if not value.is_floating_point():
            return value.to(device)
        leaves.append(value.to(device, dtype).requires_grad_())
        return leaves[-1]

    inputs = [move_to_device(value) for value in draw(rows)]

    def forward() -> Tensor:
        with torch.autocast(device.type, autocast, enabled=autocast is not None):
            result = layer(*inputs)
        parts = result if isinstance(result, tuple) else [result]
        return torch.cat([part.flatten() for part in parts if isinstance(part, Tensor)])

    # Its own generator, because a layer on CPU draws from the default one.
    upstream = torch.randn(len(forward()), generator=torch.Generator().manual_seed(1)).to(device)

    def step() -> list[Tensor]:
        outputs = forward()
        return [outputs, *torch.autograd.grad(outputs, leaves, upstream.to(outputs.dtype))]

    return step
