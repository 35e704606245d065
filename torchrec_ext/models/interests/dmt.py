"""DMT: an encoder-decoder Transformer for one kind of behaviour."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import PositiveInt

from torchrec_ext.models.field_types import DropoutRate
from torchrec_ext.models.interests.base import (
    BuildContext,
    InterestConfig,
    LookupEstimate,
    Workload,
)
from torchrec_ext.modules.defaults import DMTDefaults

if TYPE_CHECKING:
    from torchrec_ext.modules.sequence_layer import SequenceLayer


class DMTConfig(InterestConfig):
    """One behaviour's Transformer. See `torchrec_ext.DMT`. Its history sets the time window."""

    kind: Literal["dmt"]
    heads: PositiveInt = DMTDefaults.heads
    head_dim: PositiveInt | None = None
    length: PositiveInt = DMTDefaults.length
    positions: Literal["learned", "sinusoidal"] = DMTDefaults.positions
    ffn_dim: PositiveInt | None = None
    dropout: DropoutRate = DMTDefaults.dropout

    def build(self, context: BuildContext) -> SequenceLayer:
        from torchrec_ext.modules.dmt import DMTLayer

        return DMTLayer(**self.get_layer_options(context))

    def estimate_lookups(self, name: str, workload: Workload) -> LookupEstimate:
        return LookupEstimate(workload.count_latest_events(self.length), {})
