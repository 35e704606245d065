"""Detects the column that identifies requests, from the times of the rows that share a value."""

import re
from collections.abc import Iterable

import numpy as np
import pyarrow.compute as pc

from torchrec_ext.config_generator.sample import Sample
from torchrec_ext.data import parsing
from torchrec_ext.data.ordering import MAX_REQUEST_DURATION, find_run_offsets
from torchrec_ext.data.timestamps import SECOND

# A server logs a request's rows at once. A client logs them as the user scrolls.
_SERVER_DURATION, _CLIENT_DURATION, _MAX_DURATION = SECOND, 60 * SECOND, 600 * SECOND
_SLOW_CLIENT_DURATION = 300 * SECOND
_MIN_REQUEST_COUNT = 10
# Times alone don't distinguish a slow request from a session, so the name decides between them.
_REQUEST_NAME = re.compile(r"request|(?<![a-z])req(?![a-z])|reqid", re.IGNORECASE)
_SESSION_NAME = re.compile(r"session|visit", re.IGNORECASE)


def find_request_column(
    sample: Sample, candidates: Iterable[str], user_column: str, times: np.ndarray
) -> str | None:
    """Returns the candidate whose values group each user's rows into short intervals, if any."""
    users = pc.dictionary_encode(sample.columns[user_column]).indices.to_numpy()
    ranks = {}
    for column in candidates:
        if grouping := _measure_grouping(sample, column, users, times):
            group_count, duration = grouping
            # A page is coarser than its slots, and a request is finer than its session.
            ranks[column] = (0, group_count) if duration <= _SERVER_DURATION else (1, -group_count)
    return min(ranks, key=ranks.__getitem__, default=None)


def _measure_grouping(
    sample: Sample, column: str, users: np.ndarray, times: np.ndarray
) -> tuple[int, float] | None:
    """Returns the number of groups and their median duration, if they can be requests."""
    is_present = ~parsing.is_empty(sample.columns[column])
    if is_present.mean() < 0.9 and not _is_missing_by_request(sample, column, users, times):
        return None  # An order ID, for example, exists only for some outcomes.
    encoded = pc.dictionary_encode(sample.columns[column].filter(is_present))
    users, times = users[is_present], times[is_present]
    keys = encoded.indices.to_numpy().astype(np.int64) << 32 | users
    order = np.argsort(keys)
    starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
    durations = np.maximum.reduceat(times[order], starts) - np.minimum.reduceat(
        times[order], starts
    )
    durations = durations[np.diff(starts, append=len(keys)) > 1]

    # The sample has a row's partner with the probability `fraction`.
    paired_fraction = (1 - len(starts) / len(keys)) / sample.fraction
    if len(durations) < _MIN_REQUEST_COUNT or paired_fraction < 0.05:
        return None
    median = float(np.median(durations))
    if len(starts) - len(encoded.dictionary) <= 0.01 * len(durations):
        # Each value belongs to one user.
        limit = _CLIENT_DURATION if _SESSION_NAME.search(column) else _SLOW_CLIENT_DURATION
        is_short = median <= limit and np.quantile(durations, 0.99) <= 10 * limit
        is_request = is_short or (
            _REQUEST_NAME.search(column) and durations.max() <= MAX_REQUEST_DURATION
        )
    else:
        # Users share the values, as they do those of a per-user counter.
        is_request = (
            median <= _SERVER_DURATION
            and durations.max() <= _MAX_DURATION
            and len(starts) >= 2 * len(np.unique(users))
        )
    return (len(starts), median) if is_request else None


def _is_missing_by_request(
    sample: Sample, column: str, users: np.ndarray, times: np.ndarray
) -> bool:
    """Returns whether most rows have a value, and a group's rows rarely enclose one without."""
    order = np.lexsort((times, users))
    keys = parsing.to_keys(sample.columns[column])[order]
    users, is_present = users[order], keys != 0
    if is_present.mean() < 0.5:
        return False
    run_count = is_present[find_run_offsets(users, keys)[:-1]].sum()
    group_count = len(find_run_offsets(users[is_present], keys[is_present])) - 1
    return bool(run_count - group_count <= 0.02 * (is_present.sum() - group_count))
