"""The entries of ``data.histories``."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from torchrec_ext.config.base import Named, OneOrMore, Section
from torchrec_ext.config.conditions import ConditionField

DEFAULT_HISTORY_LENGTH, MAX_HISTORY_LENGTH = 100_000, 1_000_000


class ClusteringConfig(Section):
    """TWIN-V2's compression of a history's older events.

    Attributes:
        block_size: The number of a user's consecutive events that are clustered together.
        max_cluster_size: A larger set of events is split, unless their features are identical.
        recent: At least this many of the latest events stay unclustered.
        features: The item features that define similarity. By default, all but vectors.
        by: The outcomes that a cluster's events share. By default, those that read a task's column.
    """

    block_size: int = Field(4096, ge=2, lt=2**16)
    max_cluster_size: PositiveInt = 20
    recent: NonNegativeInt = 200
    features: OneOrMore[str] = ()
    by: OneOrMore[str] | None = None


class HistoryConfig(Section):
    """A user's last events before a request: those that pass ``where``, ``within`` some seconds.

    They are the log's earlier rows or, with ``lists``, the elements of each row's list columns.

    Attributes:
        lists: For the item's column, and any of an item feature or an outcome, the list column.
        order: The order of the lists' elements.
        times: A list of the events' times, in the format of ``data.time``.
        gaps: Alternatively, a list of the times from the events to the request, in ``gap_unit``.
        separator: The delimiter of lists that are text without brackets.
        padding: The item ID that fills lists to a fixed length.
    """

    max_length: int = Field(DEFAULT_HISTORY_LENGTH, gt=0, le=MAX_HISTORY_LENGTH)
    where: ConditionField | None = None
    within: NonNegativeFloat | None = Field(None, le=3e9)
    cluster: ClusteringConfig | None = None
    lists: Named[str] = {}
    order: Literal["oldest_first", "newest_first"] | None = None
    times: str | None = None
    gaps: str | None = None
    gap_unit: Literal["milliseconds", "seconds", "minutes", "hours", "days"] = "seconds"
    separator: str = Field(",", min_length=1)
    padding: int | str | None = None

    @property
    def list_columns(self) -> list[str]:
        """The list columns that the history reads."""
        return list(dict.fromkeys(filter(None, [*self.lists.values(), self.times, self.gaps])))

    @model_validator(mode="after")
    def _validate(self) -> Self:
        if not self.lists:
            if self.order or self.list_columns or self.padding is not None:
                raise ValueError("order, times, gaps and padding apply only with lists")
        elif self.order is None:
            raise ValueError("lists need an order: oldest_first or newest_first")
        elif self.where or self.cluster:
            raise ValueError("where and cluster don't apply to lists")
        elif self.times and self.gaps:
            raise ValueError("times and gaps are alternatives; set one")
        elif self.within is not None and not (self.times or self.gaps):
            raise ValueError("within needs times or gaps")
        return self
