"""Aggregate features: counts, sums, means and active days over strictly earlier events.

Training and serving build the same `CumulativeCounter`. Training queries it with the log's own
rows, and serving with candidates.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from torchrec_ext.config.data import DataConfig
from torchrec_ext.config.features import ActiveDaysFeature, AggregateFeature
from torchrec_ext.data.events import PREFETCH_DISTANCE, Events, as_read_only, take
from torchrec_ext.data.ordering import combine_keys, find_run_offsets, sort_stably
from torchrec_ext.data.timestamps import DAY, SECOND
from torchrec_ext.ops.cpu import simd
from torchrec_ext.ops.cpu.jit import jit_kernel

type AggregateSpecs = dict[str, AggregateFeature | ActiveDaysFeature]


class Grouping(NamedTuple):
    """The events that an aggregate counts for a row.

    Attributes:
        per_user: Whether they must have the row's user.
        column: The other column whose value they must share with the row, if any.
        daily: Whether only the first event of each UTC day counts.
    """

    per_user: bool
    column: str | None = None
    daily: bool = False


def get_grouping(
    config: DataConfig, side: str, spec: AggregateFeature | ActiveDaysFeature
) -> Grouping:
    """Returns the grouping of an aggregate in the section ``side``."""
    if isinstance(spec, ActiveDaysFeature):
        return Grouping(per_user=True, daily=True)
    by = spec.by or (side,)
    column = next((name for name in by if name != "user"), None)
    return Grouping("user" in by, config.item if column == "item" else column)


def group_aggregates(config: DataConfig) -> dict[Grouping, AggregateSpecs]:
    """Returns the aggregate features by grouping. Those of one grouping share a counter."""
    groups: dict[Grouping, AggregateSpecs] = {}
    for side, name, spec in config.features.list_entries():
        if isinstance(spec, AggregateFeature | ActiveDaysFeature):
            groups.setdefault(get_grouping(config, side, spec), {})[name] = spec
    return groups


def get_key_name(column: str) -> str:
    """Returns the name under which a grouping column's fingerprints are stored."""
    # No feature's name contains a period.
    return f"by.{column}"


def compute_group_keys(grouping: Grouping, users: np.ndarray, events: Events) -> np.ndarray:
    """Returns the `CumulativeCounter` key of each of ``events``, whose users are ``users``."""
    if grouping.column is None:
        return users
    column = events.columns[get_key_name(grouping.column)]
    keys = column.values if column.level == "event" else column.values[events.codes[column.level]]
    return combine_keys(users, keys) if grouping.per_user else keys


class CumulativeCounter:
    """Counts the events, and the positive labels, that have a key and precede a time.

    Args:
        keys: ``[N]``, int64, for events that are sorted by user and time. For a per-user
            ``grouping``, they include the user. Key 0 matches nothing.
        times: ``[N]``.
        labels: ``[N, tasks]``, boolean.

    Attributes:
        order: The counted events' indices, by key and time.
    """

    def __init__(
        self, grouping: Grouping, keys: np.ndarray, times: np.ndarray, labels: np.ndarray
    ) -> None:
        if grouping.per_user and not grouping.daily:
            self.order, keys = sort_stably(keys)
        else:
            rows = (
                find_run_offsets(keys, times // DAY)[:-1]
                if grouping.daily
                else sort_stably(times)[0]
            )
            order, keys = sort_stably(take(keys, rows))
            self.order = take(rows, order)
        self._offsets = find_run_offsets(keys)
        self._keys, self._times = keys[self._offsets[:-1]], take(times, self.order)
        self._positives = np.zeros((len(keys) + 1, labels.shape[1]), np.uint32)
        np.cumsum(labels.take(self.order, axis=0), axis=0, out=self._positives[1:])

    def count_before(
        self, keys: np.ndarray, times: np.ndarray, order: np.ndarray | None = None
    ) -> np.ndarray:
        """Returns ``[n, 1 + tasks]``: the number of events, then of each task's positive ones.

        ``order`` is a permutation of the queries. One that sorts their keys is the fastest.
        """
        counts = np.zeros((len(keys), 1 + self._positives.shape[1]), np.uint32)
        order = np.arange(len(keys), dtype=np.int32) if order is None else order
        queries = as_read_only(keys), as_read_only(times), order
        _count_before(self._keys, self._offsets, self._times, self._positives, *queries, counts)
        return counts


def compute_aggregates(
    specs: AggregateSpecs,
    rates: dict[str, float],
    times: np.ndarray,
    count_before: Callable[[np.ndarray], np.ndarray],
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the name and unscaled values of each feature of one grouping.

    Args:
        rates: Each task's training rate, in the order of the labels.
        times: The rows' request times.
        count_before: `CumulativeCounter.count_before` for the rows' keys.
    """
    latest_counts = count_before(times)
    for name, spec in specs.items():
        delay = round(getattr(spec, "delay", 0) * SECOND)
        counts = count_before(times - delay) if delay else latest_counts
        event_counts = counts[:, 0]
        if isinstance(spec, ActiveDaysFeature):
            window_starts = (times // DAY - spec.days + 1) * DAY
            yield name, event_counts - count_before(window_starts)[:, 0]
        elif spec.kind == "count":
            yield name, event_counts
        else:
            sums = counts[:, 1 + list(rates).index(str(spec.task))]
            if spec.kind == "sum":
                yield name, sums
            else:
                prior = spec.smoothing * rates[str(spec.task)]
                yield name, (sums + prior) / (event_counts + spec.smoothing)


@jit_kernel
def _count_before(
    keys: np.ndarray,
    offsets: np.ndarray,
    times: np.ndarray,
    positives: np.ndarray,
    query_keys: np.ndarray,
    query_times: np.ndarray,
    order: np.ndarray,
    counts: np.ndarray,
) -> None:
    group = 0
    for position in range(len(order) if len(keys) else 0):
        upcoming = np.int64(order[min(position + PREFETCH_DISTANCE, len(order) - 1)])
        simd.prefetch(query_keys, upcoming)
        simd.prefetch(query_times, upcoming)
        simd.prefetch(counts, upcoming * counts.shape[1])
        query = order[position]
        key = query_keys[query]
        if keys[group] != key:
            group = min(group + 1, len(keys) - 1)
        if keys[group] != key:
            group = min(np.searchsorted(keys, key), len(keys) - 1)
        if keys[group] != key or key == 0:
            continue
        start = offsets[group]
        event_count = np.searchsorted(times[start : offsets[group + 1]], query_times[query])
        counts[query, 0] = event_count
        for task in range(positives.shape[1]):
            counts[query, 1 + task] = positives[start + event_count, task] - positives[start, task]
