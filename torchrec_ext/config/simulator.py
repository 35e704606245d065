"""Settings of the simulated short-video log."""

from typing import Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from torchrec_ext.config.base import Section

# The simulator generates the whole log in memory.
MAX_EVENT_COUNT, MAX_ITEM_COUNT = 10**9, 10**8


class SimulatorConfig(Section):
    """The size of the simulated log. Equal settings give equal rows.

    Attributes:
        users: The number of users.
        events_per_user: The approximate mean history length of a user present from the start.
        items: The number of items.
        topics: The number of topics, which determine long-term interests.
        categories: The number of categories, which are independent of topics.
        candidates: The maximum number of items in a request.
        days: The time that the log spans.
        seed: The seed of every random draw.
    """

    users: PositiveInt = 300
    events_per_user: PositiveInt = 800
    items: int = Field(4000, gt=0, le=MAX_ITEM_COUNT)
    topics: PositiveInt = 32
    categories: int = Field(6, gt=0, le=10_000)
    candidates: int = Field(8, gt=0, le=10_000)
    days: int = Field(60, gt=0, le=10_000)
    seed: NonNegativeInt = 0

    @model_validator(mode="after")
    def _validate_sizes(self) -> Self:
        if self.items < self.topics:
            raise ValueError(f"items ({self.items}) must be at least topics ({self.topics})")
        if self.users * self.events_per_user > MAX_EVENT_COUNT:
            raise ValueError(f"users * events_per_user must be at most {MAX_EVENT_COUNT:,}")
        return self
