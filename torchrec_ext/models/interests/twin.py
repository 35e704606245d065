"""TWIN: search and attention over a lifelong history."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field

from torchrec_ext.models.interests.base import BuildContext, LookupEstimate, SearchConfig, Workload
from torchrec_ext.modules.defaults import TWINDefaults

if TYPE_CHECKING:
    from torchrec_ext.modules.sequence_layer import SequenceLayer


class TWINConfig(SearchConfig):
    """See `torchrec_ext.TWIN`. Its key table is named after the interest, with ``_keys`` added."""

    kind: Literal["twin"]
    keys: Literal["cached", "fresh"] = TWINDefaults.keys
    key_dtype: Literal["float16", "float32"] = TWINDefaults.key_dtype
    refresh_every: int = Field(TWINDefaults.refresh_every, ge=1, le=2**16)
    search_cluster_sizes: bool = True

    def build(self, context: BuildContext) -> SequenceLayer:
        import torch

        from torchrec_ext.modules.twin import TWINLayer

        return TWINLayer(
            **self.get_layer_options(context) | {"key_dtype": getattr(torch, self.key_dtype)},
            key_table_name=_get_key_table_name(context.name),
            search_backend=context.search_backend,
        )

    def estimate_lookups(self, name: str, workload: Workload) -> LookupEstimate:
        if self.keys == "fresh":
            return super().estimate_lookups(name, workload)
        events, rows = workload.events, workload.item_rows
        expired_keys = min(events, rows / self.refresh_every)
        item_lookups = min(events, self.top_k) + expired_keys + 1
        return LookupEstimate(item_lookups, {_get_key_table_name(name): min(events, rows)})

    def get_serving_config(self, bits: int) -> Self:
        # The trainer evaluates with float32 keys, and float16 selects slightly different events.
        return self.model_copy(update={"key_dtype": "float32" if bits == 32 else "float16"})


def _get_key_table_name(interest_name: str) -> str:
    return f"{interest_name}_keys"
