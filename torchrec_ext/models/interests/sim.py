"""SIM's two searches, which are TWIN's baselines."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from torchrec_ext.config.data import DataConfig
from torchrec_ext.config.features import CategoricalFeature
from torchrec_ext.models.interests.base import BuildContext, LookupEstimate, SearchConfig, Workload

if TYPE_CHECKING:
    from torchrec_ext.modules.sequence_layer import SequenceLayer


class SimSoftConfig(SearchConfig):
    """SIM-soft, which ranks events by the inner product of item embeddings."""

    kind: Literal["sim_soft"]

    def build(self, context: BuildContext) -> SequenceLayer:
        from torchrec_ext.modules.search_layers import SimSoftLayer

        return SimSoftLayer(
            **self.get_layer_options(context), search_backend=context.search_backend
        )


class SimHardConfig(SearchConfig):
    """SIM-hard, which matches events on the single-valued item feature ``category``."""

    kind: Literal["sim_hard"]
    category: str

    def build(self, context: BuildContext) -> SequenceLayer:
        from torchrec_ext.modules.search_layers import SimHardLayer

        options = self.get_layer_options(context)
        category_index = list(context.item_dims).index(options.pop("category"))
        return SimHardLayer(**options, category_index=category_index)

    def estimate_lookups(self, name: str, workload: Workload) -> LookupEstimate:
        # The search compares IDs, so only its results are embedded.
        return LookupEstimate(min(workload.events, self.top_k), {})

    def check_features(self, data: DataConfig, key: str) -> None:
        category = data.features.item.get(self.category)
        if not isinstance(category, CategoricalFeature) or category.separator:
            raise ValueError(f"{key}.category must be a single-valued item feature")
