"""A file of labelled rows, as both the rows to score and the events of their histories."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from torchrec_ext.data.conditions import evaluate_condition
from torchrec_ext.data.events import ENTITIES, EventSubset
from torchrec_ext.data.parsing import to_keys
from torchrec_ext.data.reader import Reader, add_error_context
from torchrec_ext.data.row_keys import (
    ValueKeys,
    compute_row_keys,
    compute_table_keys,
    is_member,
    match_table_rows,
    needs_value_keys,
)
from torchrec_ext.data.store import Store
from torchrec_ext.errors import UserError
from torchrec_ext.serving.encoding import Encoding
from torchrec_ext.serving.event_index import EventIndex
from torchrec_ext.serving.history import EncodedEvents, HistoryEncoder
from torchrec_ext.serving.input_files import read_chunks, require_file_columns
from torchrec_ext.serving.list_histories import ListEncoder
from torchrec_ext.serving.rows import Rows, filter_rows
from torchrec_ext.serving.uuid_case import UuidCase


class LabelledInput:
    """Reads the rows that pass ``data.keep``. The constructor makes one pass, to identify them.

    Args:
        store: A run's store, whose rows these are to be matched with.

    Attributes:
        positions: Each row's index among all rows of the files, which no model's settings affect.
        times: Each row's own time.
    """

    def __init__(self, encoding: Encoding, reader: Reader, store: Store | None) -> None:
        self._encoding, self._reader, self._uuid_case = encoding, reader, UuidCase(encoding)
        self._data = data = encoding.config.data
        # A table's rows hold their own histories.
        self._encoder = None if data.is_table else HistoryEncoder(encoding, has_all_users=True)
        value_keys = store and needs_value_keys(data) and ValueKeys(store.features, store.levels)
        required = [*filter(None, (data.user, data.time)), *encoding.list_columns]
        required += [condition.column for condition in data.tasks.values()]
        required += encoding.list_required_columns(encoding.candidate_names)
        required += self._encoder.required_columns if self._encoder else []
        required += value_keys.columns if value_keys else []
        require_file_columns(reader, list(dict.fromkeys(required)))
        self._columns = [*required, *encoding.list_candidate_columns()]
        self._columns += self._encoder.columns if self._encoder else [c.column for c in data.keep]

        self._events, parts = list[EncodedEvents](), []
        first_positions: dict[Path, int] = {}
        for file, rows, positions in self.read_rows():
            first_positions.setdefault(file, positions[0])
            with add_error_context(file):
                self._events += [self._encoder.encode(rows)] if self._encoder else []
                keys = value_keys.fingerprint(rows) if value_keys else self._compute_keys(rows)
                parts.append((positions, keys, encoding.parse_times(rows)))
        if not parts:
            raise UserError(f"{reader.path} has no rows that pass data.keep.")
        self.positions, self._keys, self.times = map(np.concatenate, zip(*parts, strict=True))
        self._file_starts = self.positions.searchsorted([*first_positions.values()]).tolist()

    def match_rows(self, sorted_keys: np.ndarray) -> np.ndarray:
        """Returns the mask of the rows that are among a store's `Store.get_row_keys`."""
        if not needs_value_keys(self._data):
            return is_member(self._keys, sorted_keys)
        keys = compute_table_keys(self._keys, self._file_starts)
        return match_table_rows(keys, self._file_starts, sorted_keys)

    def read_rows(
        self, selected_positions: np.ndarray | None = None
    ) -> Iterator[tuple[Path, Rows, np.ndarray]]:
        """Yields each non-empty chunk's file, its rows and their ``positions``.

        ``selected_positions`` replaces ``data.keep``, so it may come from another model.
        """
        return self._read_rows(self._reader, self._columns, selected_positions)

    def get_item_keys(self) -> np.ndarray:
        """Returns each row's item fingerprint. A table has none."""
        return np.concatenate([chunk.items for chunk in self._events])

    def build_index(self, earlier: Store | Reader | None) -> EventIndex:
        """Indexes these rows together with ``earlier`` events. A row that both have counts once."""
        if self._encoder is None:
            return ListEncoder(self._encoding).build_index({})
        sorted_keys, chunks = np.sort(self._keys), list(self._events)
        if isinstance(earlier, Store):
            is_missing = ~is_member(earlier.get_row_keys(slice(None)), sorted_keys)
            chunks.append(self._take_stored_events(earlier, np.flatnonzero(is_missing)))
        elif earlier is not None and earlier is not self._reader:
            require_file_columns(earlier, self._encoder.required_columns)
            for file, rows, _ in self._read_rows(earlier, self._encoder.columns):
                with add_error_context(file):
                    is_missing = ~is_member(self._compute_keys(rows), sorted_keys)
                    chunks.append(self._encoder.encode(filter_rows(rows, is_missing)))
        with add_error_context(self._reader.path):
            return self._encoder.build_index(chunks)

    def _read_rows(
        self, reader: Reader, columns: Iterable[str], selected_positions: np.ndarray | None = None
    ) -> Iterator[tuple[Path, Rows, np.ndarray]]:
        start, version = 0, self._encoding.features.version
        for file, rows, is_nonblank in read_chunks(reader, dict.fromkeys(columns)):
            positions, start = start + np.flatnonzero(is_nonblank), start + len(is_nonblank)
            if selected_positions is not None:
                mask = is_member(positions, selected_positions)
                rows, positions = filter_rows(rows, mask), positions[mask]
            for condition in self._data.keep if selected_positions is None else ():
                if condition.column in rows:
                    with add_error_context(file, condition.column):
                        mask = evaluate_condition(
                            condition, rows[condition.column], version=version
                        )
                    rows, positions = filter_rows(rows, mask), positions[mask]
            if len(positions):
                with add_error_context(file):
                    rows = self._uuid_case.convert(rows)
                yield file, rows, positions

    def _compute_keys(self, rows: Rows) -> np.ndarray:
        encoding, data = self._encoding, self._data
        users, items = (encoding.fingerprint_ids(rows, c) for c in (data.user, data.item))
        return compute_row_keys(users, items, encoding.parse_times(rows))

    def _take_stored_events(self, store: Store, rows: np.ndarray) -> EncodedEvents:
        """Returns a store's rows as `HistoryEncoder.encode` would from their raw values."""
        users, items = (
            to_keys(store.get_raw_ids(level), store.features.version)[
                store.events.codes[level][rows]
            ]
            for level in ENTITIES
        )
        filters = [store.histories[name].filtered_rows for name in self._encoding.config.histories]
        masks = [is_member(rows, filtered) for filtered in filters if filtered is not None]
        selection, columns = EventSubset(store.events, rows), {}
        for name in self._events[0].columns:
            column, entries = selection[name]
            columns[name] = column.take(entries)
        return EncodedEvents(
            users=users,
            items=items,
            times=store.logged_times[rows],
            request_keys=np.zeros_like(rows)
            if store.request_keys is None
            else store.request_keys[rows],
            # Simultaneous rows are in display order already.
            display_keys=rows,
            labels=store.get_labels(rows).astype(bool),
            filter_masks=np.array(masks, bool).reshape(len(masks), len(rows)).T,
            columns=columns,
        )
