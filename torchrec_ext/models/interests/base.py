"""The interface between an interest's settings and the rest of the package."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

from pydantic import Field, PositiveInt

from torchrec_ext.config.base import Section
from torchrec_ext.config.data import DataConfig
from torchrec_ext.modules.defaults import TargetAttentionDefaults, TWINDefaults

if TYPE_CHECKING:
    from torchrec_ext.modules.sequence_layer import SequenceLayer


@dataclass(frozen=True)
class BuildContext:
    """The inputs of `InterestConfig.build` besides the interest's own settings.

    Attributes:
        name: The interest's key in ``model.interests``.
        item_dims: The width of each item feature by name, in the order of the item vector.
        cross_dims: The width of each cross feature.
        history_feature: A feature of the history that the interest reads.
        search_backend: The value of ``model.search_backend``.
    """

    name: str
    item_dims: dict[str, int]
    cross_dims: list[int]
    history_feature: str
    search_backend: str | None


class Workload(NamedTuple):
    """Mean sizes on one rank, for `InterestConfig.estimate_lookups`.

    Attributes:
        events: History events per candidate.
        item_rows: Rows of the largest single-valued item table, over the batch's candidates.
        candidates_per_request: The number of candidates that share a history.
    """

    events: float
    item_rows: float
    candidates_per_request: float

    def count_latest_events(self, length: int) -> float:
        """Returns the events per candidate among the last ``length`` of each history."""
        return min(self.events, length / self.candidates_per_request)


class LookupEstimate(NamedTuple):
    """Mean IDs per candidate in each item table, and in the interest's own tables by name."""

    items: float
    own_tables: dict[str, float]


class InterestConfig(Section):
    """An interest over the ``history`` of that name, which is optional if there is only one.

    A subclass declares a literal ``kind`` and its options, and implements the abstract methods.
    """

    # Whether the layer reads the events' ages, so that a scorer needs their timestamps.
    requires_time_gaps: ClassVar[bool] = False

    history: str | None = None

    @abstractmethod
    def build(self, context: BuildContext) -> SequenceLayer:
        """Builds the layer."""

    @abstractmethod
    def estimate_lookups(self, name: str, workload: Workload) -> LookupEstimate:
        """Estimates the lookups of the interest called ``name``, for the sharding planner."""

    def check_features(self, data: DataConfig, key: str) -> None:
        """Raises ``ValueError`` if ``data`` lacks a feature that the interest at ``key`` needs."""

    def get_serving_config(self, bits: int) -> Self:
        """Returns the settings for an export whose tables have ``bits`` bits per value."""
        return self

    def get_layer_options(self, context: BuildContext) -> dict[str, Any]:
        """Returns the keyword arguments of the layer."""
        return self.model_dump(exclude={"kind"}) | {
            "item_dim": sum(context.item_dims.values()),
            "cross_dims": context.cross_dims,
            "history": context.history_feature,
        }


class TargetAttentionConfig(InterestConfig):
    """An interest that applies target attention to the events that it selects."""

    heads: PositiveInt = TargetAttentionDefaults.heads
    head_dim: PositiveInt | None = None


class SearchConfig(TargetAttentionConfig):
    """Target attention over the ``top_k`` results of a search."""

    top_k: int = Field(TWINDefaults.top_k, ge=1, le=1024)

    def estimate_lookups(self, name: str, workload: Workload) -> LookupEstimate:
        # The search embeds the history and the target, and the attention embeds its results.
        return LookupEstimate(workload.events + 1 + min(workload.events, self.top_k), {})
