"""BST: a Transformer over the latest events and the candidate."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import PositiveInt

from torchrec_ext.models.field_types import DropoutRate
from torchrec_ext.models.interests.base import (
    BuildContext,
    InterestConfig,
    LookupEstimate,
    Workload,
)
from torchrec_ext.modules.defaults import BSTDefaults

if TYPE_CHECKING:
    from torchrec_ext.modules.sequence_layer import SequenceLayer


class BSTConfig(InterestConfig):
    """See `torchrec_ext.BST`."""

    requires_time_gaps: ClassVar[bool] = True

    kind: Literal["bst"]
    heads: PositiveInt = BSTDefaults.heads
    head_dim: PositiveInt | None = None
    length: PositiveInt = BSTDefaults.length
    blocks: PositiveInt = BSTDefaults.blocks
    readout: Literal["target", "pooled"] = BSTDefaults.readout
    position_dim: PositiveInt = BSTDefaults.position_dim
    ffn_dim: PositiveInt | None = None
    dropout: DropoutRate = BSTDefaults.dropout

    def build(self, context: BuildContext) -> SequenceLayer:
        from torchrec_ext.modules.bst import BSTLayer

        return BSTLayer(**self.get_layer_options(context))

    def estimate_lookups(self, name: str, workload: Workload) -> LookupEstimate:
        return LookupEstimate(workload.count_latest_events(self.length), {})
