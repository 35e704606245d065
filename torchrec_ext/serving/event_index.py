"""Earlier events, from a store or from raw rows, indexed for histories and aggregates."""

import time
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa

from torchrec_ext.data.aggregates import (
    CumulativeCounter,
    Grouping,
    compute_group_keys,
)
from torchrec_ext.data.events import Events
from torchrec_ext.data.histories import HistoryIndex
from torchrec_ext.data.ordering import RequestTimes, combine_keys
from torchrec_ext.data.parsing import to_keys
from torchrec_ext.data.store import Store
from torchrec_ext.data.timestamps import SECOND, TIME_LIMIT
from torchrec_ext.errors import UserError

_MAX_CLOCK_SKEW = 60 * SECOND


@dataclass(frozen=True)
class EventIndex:
    """Events in the store's order: by user, then by request time.

    Attributes:
        users: The users' int64 keys, ascending as unsigned integers.
        offsets: ``[users + 1]``, the range of each user's events.
        logged_times: Each event's own time, which may be later than its request's.
        request_keys: Each event's request fingerprint, if the events have request IDs.
        has_all_users: Whether these are all users' events, so that items can be counted too.
        item_keys: Each event's item fingerprint, if the events are a whole implicit-feedback log.
    """

    events: Events
    users: np.ndarray
    offsets: np.ndarray
    histories: dict[str, HistoryIndex]
    logged_times: np.ndarray
    request_keys: np.ndarray | None
    has_all_users: bool
    item_keys: np.ndarray | None = None
    _counters: dict[Grouping, CumulativeCounter] = field(default_factory=dict)

    @classmethod
    def from_store(cls, store: Store) -> "EventIndex":
        """Indexes a store's events without copying them."""
        users = to_keys(store.get_raw_ids("user"), store.features.version)
        arrays = store.user_offsets, store.histories, store.logged_times, store.request_keys
        return cls(store.events, users, *arrays, has_all_users=True)

    def get_user_ranges(self, users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the index of each user's first event, and the index after the last."""
        indexed, users = self.users.view(np.uint64), users.view(np.uint64)
        first, last = indexed.searchsorted(users), indexed.searchsorted(users, "right")
        return self.offsets[first], self.offsets[np.where(users == 0, first, last)]

    def get_counter(self, grouping: Grouping) -> CumulativeCounter:
        """Returns the counter of these events, which is built on first use."""
        if grouping not in self._counters:
            events = self.events
            assert events.labels is not None
            keys = compute_group_keys(grouping, self._expand_users(), events)
            counter = CumulativeCounter(grouping, keys, events.times, events.labels)
            self._counters[grouping] = counter
        return self._counters[grouping]

    def align_request_times(
        self, users: np.ndarray, request_keys: np.ndarray | None, times: np.ndarray
    ) -> np.ndarray:
        """Returns ``times``, with the request's time for each row of an indexed request.

        Without ``request_keys``, a row belongs to the request of an event with its user and time.
        """
        if self.request_keys is None:
            return times
        if request_keys is None:
            return self._times_by_logged_time.align(combine_keys(users, times), times)
        return self._times_by_request.align(combine_keys(users, request_keys), times)

    def get_current_time(self) -> pa.Array:
        """Returns the default time of a request, which follows every event, as one timestamp."""
        now, latest = time.time_ns(), int(self.logged_times.max(initial=-TIME_LIMIT))
        if latest > now + _MAX_CLOCK_SKEW:
            raise UserError(
                f"the time defaults to now, but the latest event is "
                f"{(latest - now) / (3600 * SECOND):,.1f} hours in the future. If the log's times "
                "are local, train with data.time_zone. Otherwise pass the request's time."
            )
        return pa.array([max(now, latest + 1)], pa.timestamp("ns", "UTC"))

    def _expand_users(self) -> np.ndarray:
        return self.users.repeat(np.diff(self.offsets))

    @cached_property
    def _times_by_request(self) -> RequestTimes:
        assert self.request_keys is not None
        keys = combine_keys(self._expand_users(), self.request_keys)
        return RequestTimes(keys, self.events.times)

    @cached_property
    def _times_by_logged_time(self) -> RequestTimes:
        keys = combine_keys(self._expand_users(), self.logged_times)
        return RequestTimes(keys, self.events.times)
