"""Short-term interest: target attention over the latest events."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from pydantic import PositiveInt

from torchrec_ext.models.interests.base import (
    BuildContext,
    LookupEstimate,
    TargetAttentionConfig,
    Workload,
)
from torchrec_ext.modules.defaults import TargetAttentionDefaults

if TYPE_CHECKING:
    from torchrec_ext.modules.sequence_layer import SequenceLayer


class RecentConfig(TargetAttentionConfig):
    """Target attention over the last ``length`` events."""

    kind: Literal["recent"]
    length: PositiveInt = TargetAttentionDefaults.recent_length

    def build(self, context: BuildContext) -> SequenceLayer:
        from torchrec_ext.modules.search_layers import RecentLayer

        return RecentLayer(**self.get_layer_options(context))

    def estimate_lookups(self, name: str, workload: Workload) -> LookupEstimate:
        return LookupEstimate(workload.count_latest_events(self.length), {})
