"""MMoE, DMT's multi-task head: shared experts, and a gate and a tower per task."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field, PositiveInt

from torchrec_ext.models.field_types import DropoutRate, Widths
from torchrec_ext.models.networks.base import NetworkConfig
from torchrec_ext.modules.defaults import MMoEDefaults

if TYPE_CHECKING:
    from torch import nn


class MMoEConfig(NetworkConfig):
    """See `torchrec_ext.MMoE`. It reads AutoInt's interactions, if any, or else the fields."""

    experts: PositiveInt = MMoEDefaults.experts
    expert_hidden: Widths = Field(MMoEDefaults.expert_hidden, min_length=1)
    tower_hidden: Widths = MMoEDefaults.tower_hidden
    dropout: DropoutRate = 0.0

    def build(
        self, input_dims: list[int], output_dim: int, is_last: bool
    ) -> tuple[list[nn.Module], int]:
        from torchrec_ext.modules.layers.mmoe import MMoE

        return [MMoE(sum(input_dims), output_dim, **self.model_dump())], output_dim
