"""Converts raw past events into an `EventIndex`, as ``prepare`` converts a log into a store."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from torchrec_ext.config.conditions import Condition
from torchrec_ext.data import ordering
from torchrec_ext.data.clustered_histories import HistoryIndexer
from torchrec_ext.data.conditions import evaluate_condition
from torchrec_ext.data.events import Column, Events
from torchrec_ext.data.parsing import MissingValueError, to_numbers
from torchrec_ext.data.reader import add_error_context
from torchrec_ext.data.timestamps import TIME_LIMIT
from torchrec_ext.errors import UserError
from torchrec_ext.serving.encoding import Encoding
from torchrec_ext.serving.event_index import EventIndex
from torchrec_ext.serving.rows import Rows, count_rows, filter_rows, require_columns

# The key of the only user of an index that doesn't have all users.
SINGLE_USER_KEY = 1


class EncodedEvents(NamedTuple):
    """A chunk of events in input order. ``filter_masks`` has a column for each history filter."""

    users: np.ndarray
    items: np.ndarray
    times: np.ndarray
    request_keys: np.ndarray
    display_keys: np.ndarray
    labels: np.ndarray
    filter_masks: np.ndarray
    columns: dict[str, Column]


class HistoryEncoder:
    """Encodes the events of one user or, with ``has_all_users``, a whole log.

    Attributes:
        required_columns: The columns that the events must have.
        columns: Those, and the columns that are read if they are present.
    """

    def __init__(self, encoding: Encoding, has_all_users: bool) -> None:
        self._encoding, self._has_all_users = encoding, has_all_users
        self._data = data = encoding.config.data
        self._names, self._tasks = encoding.list_history_inputs(has_all_users)
        self._histories = {name: data.histories[name] for name in encoding.config.histories}
        self._indexer = HistoryIndexer(encoding.features)
        self._filters = {name: h.where for name, h in self._histories.items() if h.where}
        self._display_columns = (data.bias.position, data.bias.page) if data.bias else (None, None)
        conditions = *self._filters.values(), *(data.tasks[task] for task in self._tasks)
        required = [data.user] if has_all_users else []
        required += [data.time] if has_all_users or encoding.requires_history_times() else []
        required += encoding.list_required_columns(self._names)
        required += [condition.column for condition in conditions]
        if data.request and encoding.entities.has_delayed_rows:
            # The times alone don't show which events belong to the request being scored.
            required += [data.time, data.request]
        optional = [data.user, data.time, data.request, *self._display_columns]
        optional += map(encoding.sources.get, self._names)
        optional += [condition.column for condition in data.keep]
        self.required_columns = list(dict.fromkeys(filter(None, required)))
        self.columns = list(dict.fromkeys(filter(None, required + optional)))

    def encode(self, rows: Rows) -> EncodedEvents:
        """Encodes the events that pass ``data.keep``."""
        data, encoding = self._data, self._encoding
        require_columns(rows, self.required_columns)
        for condition in data.keep:
            if condition.column in rows:
                rows = filter_rows(rows, self._evaluate_condition(condition, rows))
        row_count = count_rows(rows)
        # Events that have only an order precede any request.
        times = np.arange(row_count) - TIME_LIMIT
        if row_count and data.time in rows:
            times = encoding.parse_times(rows)
        labels = np.zeros((row_count, len(data.task_names)), bool)
        for index, (task, condition) in enumerate(data.tasks.items()):
            if task in self._tasks or condition.column in self.required_columns:
                labels[:, index] = self._evaluate_condition(condition, rows, allow_empty=False)
        filter_masks = np.zeros((row_count, len(self._filters)), bool)
        for index, condition in enumerate(self._filters.values()):
            filter_masks[:, index] = self._evaluate_condition(condition, rows)
        users = np.full(row_count, SINGLE_USER_KEY)
        if self._has_all_users:
            users = encoding.fingerprint_ids(rows, data.user)
        request_keys = encoding.fingerprint_requests(rows) if data.time in rows else None
        items = encoding.fingerprint_ids(rows, data.item)
        return EncodedEvents(
            users,
            items,
            times,
            np.zeros(row_count, np.int64) if request_keys is None else request_keys,
            self._compute_display_keys(rows, items),
            labels,
            filter_masks,
            encoding.encode(rows, self._names, is_log=True),
        )

    def build_index(self, chunks: Iterable[EncodedEvents]) -> EventIndex:
        """Sorts the events of any number of chunks."""
        chunks = list(chunks) or [self.encode(dict.fromkeys(self.columns, pa.nulls(0)))]
        *arrays, column_chunks = zip(*chunks, strict=True)
        users, items, logged_times, request_keys, display_keys, labels, filter_masks = map(
            np.concatenate, arrays
        )
        times, has_requests = logged_times, request_keys.any()
        if has_requests:
            with add_error_context(f"column {self._data.request!r}"):
                times = ordering.align_request_times(users, request_keys, times)
        user_codes: np.ndarray
        user_keys, user_codes = np.array([SINGLE_USER_KEY]), np.zeros(len(users), np.int32)
        if self._has_all_users:
            user_keys, user_codes = np.unique(users.view(np.uint64), return_inverse=True)
        order = ordering.sort_events(user_codes.astype(np.int32), len(user_keys), times)
        order.break_ties(request_keys, display_keys)
        rows = order.rows
        columns = {
            name: Column.concatenate([chunk[name] for chunk in column_chunks]).take(rows)
            for name in column_chunks[0]
        }
        columns |= self._encoding.encode_times(order.times, self._names)
        filtered = dict(zip(self._filters, map(np.flatnonzero, filter_masks[rows].T), strict=True))
        events = Events(order.times, columns, labels=labels.take(rows, axis=0))
        histories = {
            name: self._indexer.build_index(name, events, order.user_offsets, filtered.get(name))
            for name in self._histories
        }
        return EventIndex(
            events,
            user_keys.view(np.int64),
            order.user_offsets,
            histories,
            logged_times[rows],
            request_keys[rows] if has_requests else None,
            self._has_all_users,
            items[rows] if self._has_all_users and self._data.implicit else None,
        )

    def _compute_display_keys(self, rows: Rows, item_keys: np.ndarray) -> np.ndarray:
        """Orders simultaneous events. If the position column is absent, the input order is kept."""
        # Items' codes in the store ascend with their unsigned fingerprints.
        items = item_keys >> 32 & (2**32 - 1)
        if self._display_columns[0] and self._display_columns[0] not in rows:
            return np.zeros_like(items)
        numbers = []
        for column in self._display_columns:
            with add_error_context(f"column {column!r}"):
                numbers.append(to_numbers(rows[column]) if column in rows else None)
        return ordering.compute_display_keys(items, *numbers)

    def _evaluate_condition(
        self, condition: Condition, rows: Rows, allow_empty: bool = True
    ) -> np.ndarray:
        values, version = rows[condition.column], self._encoding.features.version
        with add_error_context(f"column {condition.column!r}"):
            try:
                return evaluate_condition(
                    condition, values, allow_empty=allow_empty, version=version
                )
            except MissingValueError:
                raise UserError(
                    "an event has no label. Give it one, or omit the event until it is known."
                ) from None
