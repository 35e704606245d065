"""Converts raw list columns into an `EventIndex`, as ``prepare`` converts them for a store."""

import numpy as np
import pyarrow as pa

from torchrec_ext.config.histories import HistoryConfig
from torchrec_ext.data.events import Events, to_offsets
from torchrec_ext.data.histories import HistoryIndex, ListHistoryIndex
from torchrec_ext.data.list_parsing import fingerprint_lists, parse_lists
from torchrec_ext.data.reader import add_error_context
from torchrec_ext.serving.encoding import Encoding
from torchrec_ext.serving.event_index import EventIndex
from torchrec_ext.serving.rows import ROW_NUMBER, Rows, count_rows, require_columns
from torchrec_ext.serving.uuid_case import UuidCase


class ListEncoder:
    """Indexes the histories of a model that was trained on a table. A plain table has none."""

    def __init__(self, encoding: Encoding) -> None:
        self._encoding, self._data = encoding, encoding.config.data
        self._uuid_case = UuidCase(encoding)
        self._item_features = [feature.name for feature in encoding.features.build_schema({}).items]

    def index_candidates(self, rows: Rows) -> tuple[np.ndarray, EventIndex]:
        """Indexes each distinct set of the candidates' lists, and returns their user keys too."""
        require_columns(rows, columns := self._encoding.list_columns)
        keys = fingerprint_lists([rows[column] for column in columns])
        _, first_rows, entries = np.unique(keys, return_index=True, return_inverse=True)
        numbers = np.asarray(rows[ROW_NUMBER])[first_rows] if ROW_NUMBER in rows else first_rows + 1
        lists = {column: rows[column].take(first_rows) for column in columns}
        return entries + 1, self.build_index(lists, numbers)

    def build_index(self, lists: Rows, row_numbers: np.ndarray | None = None) -> EventIndex:
        """Gives the row ``i`` the user key ``i + 1``. Without ``lists``, histories are empty."""
        lists = lists or dict.fromkeys(self._encoding.list_columns, pa.nulls(1))
        require_columns(lists, self._encoding.list_columns)
        offsets = np.arange(count_rows(lists) + 1)
        numbers = offsets[1:] if row_numbers is None else row_numbers
        histories = {
            name: self._index_history(self._data.histories[name], lists, numbers)
            for name in self._encoding.config.histories
        }
        no_times = np.zeros(0, np.int64)
        times = np.concatenate([no_times, *(h.times for h in histories.values() if h.spec.times)])
        events = Events(no_times, {})
        return EventIndex(events, offsets[1:], offsets, histories, times, None, has_all_users=False)

    def _index_history(
        self, spec: HistoryConfig, rows: Rows, row_numbers: np.ndarray
    ) -> HistoryIndex:
        encoding, item = self._encoding, str(self._data.item)
        lists = parse_lists(spec, item, rows, encoding.parse_time_values, row_numbers)
        values, columns = self._uuid_case.convert(lists.values), {}
        for name, source in self._data.get_list_features(spec).items():
            with add_error_context(f"column {spec.lists.get(source)!r}"):
                text = values.get(source, pa.nulls(len(lists.times)))
                columns[name] = encoding.features.encode(name, text)
        attributes = [name for name in self._item_features if name not in columns]
        columns |= encoding.encode({item: values[item]}, attributes, is_log=True)
        return ListHistoryIndex(spec, Events(lists.times, columns), to_offsets(lists.lengths))
