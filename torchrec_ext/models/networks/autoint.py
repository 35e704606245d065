"""AutoInt: self-attention over the fields."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import PositiveInt

from torchrec_ext.models.field_types import DropoutRate, Widths
from torchrec_ext.models.networks.base import NetworkConfig
from torchrec_ext.modules.defaults import AutoIntDefaults

if TYPE_CHECKING:
    from torch import nn


class AutoIntConfig(NetworkConfig):
    """See `torchrec_ext.AutoInt`. Fields that aren't ``dim`` wide are projected to that width."""

    dim: PositiveInt = AutoIntDefaults.dim
    layers: PositiveInt = AutoIntDefaults.layers
    heads: PositiveInt = AutoIntDefaults.heads
    head_dim: PositiveInt = AutoIntDefaults.head_dim
    variant: Literal["paper", "official"] = AutoIntDefaults.variant
    mlp: Widths = ()
    attention_dropout: DropoutRate = 0.0
    embedding_dropout: DropoutRate = 0.0
    mlp_dropout: DropoutRate = 0.0

    def build(
        self, input_dims: list[int], output_dim: int, is_last: bool
    ) -> tuple[list[nn.Module], int]:
        from torchrec_ext.models.projection import FieldProjection
        from torchrec_ext.modules.layers.autoint import AutoIntNetwork

        network = AutoIntNetwork(
            len(input_dims), output_dim=output_dim if is_last else None, **self.model_dump()
        )
        return [FieldProjection(input_dims, self.dim), network], network.output_dim
