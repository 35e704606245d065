"""A prepared log: memory-mapped arrays that hold each event once, sorted by user and time."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
from torchrec import KeyedJaggedTensor

from torchrec_ext.artifacts import read_versioned_json
from torchrec_ext.batch import TARGET, Schema
from torchrec_ext.config.data import DataConfig
from torchrec_ext.data.array_directory import ArrayDirectory
from torchrec_ext.data.assemble import build_sequence_kjt, get_sequence_parts
from torchrec_ext.data.clustered_histories import HistoryIndexer
from torchrec_ext.data.events import ENTITIES, Events, EventSubset, Level
from torchrec_ext.data.features import Features, read_values
from torchrec_ext.data.histories import HistoryIndex, ListHistoryIndex, search_sorted_ranges
from torchrec_ext.data.parsing import to_keys
from torchrec_ext.data.row_keys import compute_row_keys, needs_value_keys
from torchrec_ext.data.splits import SPLITS
from torchrec_ext.data.vectors import Vectors
from torchrec_ext.errors import UserError

VERSION = 3
INHERITED_KEYS = "inherited_keys"
ROW_INDEX = "row_index"

_SCHEMA_SAMPLE_SIZE = 2**17


class Store:
    """What ``prepare`` returns. Methods that take ``rows`` take the row numbers of ``Step.rows``.

    Attributes:
        path: The store's directory.
        features: The fitted features, which an export carries.
        notes: Messages about dropped rows, and about IDs that a side table lacks.
        leakage: For each column that appears to contain a label, the evidence.
        levels: For each feature that reads or groups by a column, the table of that column.
        shadowed: Side-table features and aggregates named like an unrelated column of the log.
        input_columns: The names of all columns of the log and the side tables.
        events: The encoded rows, whose times are their requests'.
        vectors: The frozen table of each vector feature.
        logged_times: Each row's own time.
        request_keys: Each row's request fingerprint, if ``data.request`` is set.
        weights: Each row's weight in the training loss, if ``data.weight`` is set.
        user_offsets: The range of each user's rows.
        inherited_keys: For a warm start, the sorted `get_row_keys` of all the rows that its
            ancestors trained on. Those rows are in no split, and the log may lack some.
    """

    def __init__(self, path: Path, config: DataConfig) -> None:
        self.path, self.config = path, config
        try:
            self._open()
        except (OSError, ValueError) as error:
            raise UserError(
                f"the store {path} is corrupt ({error}). Delete it, and it is prepared again."
            ) from None

    def _open(self) -> None:
        self._arrays = arrays = ArrayDirectory(self.path)
        manifest = read_versioned_json(self.path / "store.json", VERSION)
        self.notes: list[str] = manifest["notes"]
        self.leakage: dict[str, str] = manifest["leakage"]
        self.levels: dict[str, Level] = manifest["levels"]
        self.shadowed: list[str] = manifest["shadowed"]
        self.input_columns: list[str] = manifest["input_columns"]
        self.features = Features.load(self.path / "features", self.config)
        columns = arrays.load_columns(manifest["columns"])
        self.vectors = {
            name: arrays.load(f"{manifest['columns'][name]['file']}_table")
            for name, encoder in self.features.encoders.items()
            if isinstance(encoder, Vectors)
        }
        self._times, self._labels = arrays.load("times"), arrays.load("labels")
        self._users, self._items = arrays.load("users"), arrays.load("items")
        codes: dict[Level, np.ndarray] = {"user": self._users, "item": self._items}
        self.events = Events(self._times, columns, codes, self._labels)
        self.user_offsets, indexer = arrays.load("user_offsets"), HistoryIndexer(self.features)
        self.histories: dict[str, HistoryIndex] = {}
        for index, (name, spec) in enumerate(self.config.histories.items()):
            stem = f"history_{index}"
            if spec.lists:
                events = Events(
                    arrays.load(f"{stem}_times"),
                    columns | arrays.load_columns(manifest["list_columns"][index]),
                    {"item": arrays.load(f"{stem}_items")},
                )
                offsets = arrays.load(f"{stem}_offsets")
                self.histories[name] = ListHistoryIndex(spec, events, offsets)
            else:
                rows = arrays.load(stem) if spec.where else None
                self.histories[name] = indexer.build_index(
                    name, self.events, self.user_offsets, rows
                )
        if self.config.is_table:
            self._row_indices = arrays.load("row_indices")
        if self.config.list_columns:
            self._list_indices = arrays.load("list_indices")
        self._splits = {s: (arrays.load(f"{s}_rows"), arrays.load(f"{s}_offsets")) for s in SPLITS}
        self.inherited_keys = self._inherited_rows = np.zeros(0, np.int64)
        if INHERITED_KEYS in arrays:
            self.inherited_keys = arrays.load(INHERITED_KEYS)
            self._inherited_rows = arrays.load("inherited_rows")
        self._request_offsets = arrays.load("request_offsets")
        self._item_offsets = arrays.load("item_offsets")
        self._item_times = arrays.load("item_times")
        has_requests = self.config.request is not None
        self.logged_times = arrays.load("logged_times") if has_requests else self._times
        self.request_keys = arrays.load("request_keys") if has_requests else None
        self.weights = arrays.load("weights") if self.config.weight else None
        self._user_ids = read_values(self.path / "user_ids.arrow", memory_map=True)
        self._item_ids = read_values(self.path / "item_ids.arrow", memory_map=True)
        self._time_type = read_values(self.path / "time_type.arrow").type

    def __reduce__(self) -> tuple[type, tuple[Path, DataConfig]]:
        # Another process maps the files itself, rather than receive a copy of them.
        return Store, (self.path, self.config)

    @cached_property
    def schema(self) -> Schema:
        """The features of this store's batches. Mean history lengths are from an even sample."""
        rows, offsets = self.get_split("train")
        requests = len(offsets) - 1
        first_rows = rows[offsets[: -1 : 1 + requests // _SCHEMA_SAMPLE_SIZE]].astype(np.int64)
        lengths = {
            name: float(self.get_history_ranges(name, first_rows)[1].mean())
            for name in self.histories
        }
        return self.features.build_schema(lengths, len(rows) / requests)

    def get_split(self, split: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns a split's rows, ascending, and its requests' ``[requests + 1]`` offsets."""
        if split not in SPLITS:
            raise UserError(f"unknown split {split!r}; expected one of {', '.join(SPLITS)}")
        return self._splits[split]

    def get_row_count(self, split: str) -> int:
        """Returns the number of rows in a split."""
        return len(self.get_split(split)[0])

    def get_fitted_rows(self) -> np.ndarray:
        """Returns the training rows, ascending, with those that a warm start's ancestors had."""
        rows, inherited = self.get_split("train")[0], self._inherited_rows
        return np.sort(np.concatenate([inherited, rows]), kind="stable") if len(inherited) else rows

    def get_row_keys(self, rows: np.ndarray | slice) -> np.ndarray:
        """Returns the keys that identify ``rows`` in other logs too."""
        if needs_value_keys(self.config):
            return self._arrays.load("value_keys")[rows]
        users, items = (
            to_keys(self.get_raw_ids(level), self.features.version)[self.events.codes[level][rows]]
            for level in ENTITIES
        )
        return compute_row_keys(users, items, self.logged_times[rows])

    def get_history_ranges(self, history: str, rows: np.ndarray) -> np.ndarray:
        """Returns `HistoryIndex.get_ranges` for the requests of ``rows``."""
        index, times = self.histories[history], self._times[rows]
        if index.spec.lists:
            return index.get_ranges(first := self._list_indices[rows], first + 1, times)
        return index.get_ranges(self.user_offsets[self._users[rows]], rows, times)

    def get_labels(self, rows: np.ndarray) -> np.ndarray:
        """Returns the ``[rows, tasks]`` labels as float32."""
        return self._labels[rows].astype(np.float32)

    def get_user_codes(self, rows: np.ndarray) -> np.ndarray:
        """Returns a dense code for each row's user. Users outside the vocabulary stay distinct.

        Without ``data.user``, each request has its own.
        """
        if self.config.user is None:
            return self.get_request_codes(rows)
        return self._users[rows].astype(np.int64)

    def get_request_codes(self, rows: np.ndarray) -> np.ndarray:
        """Returns a dense code for each row's request, even if that is batched in parts."""
        return np.searchsorted(self._request_offsets, rows, side="right") - 1

    def get_request_bounds(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the first row of each row's request, and the row after its last."""
        requests = self.get_request_codes(rows)
        return self._request_offsets[requests], self._request_offsets[requests + 1]

    def count_earlier_events(
        self, rows: np.ndarray, items: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the number of strictly earlier events of each row's user, and of its item.

        ``items`` replaces the rows' own item codes.
        """

        def count_earlier(times: np.ndarray, offsets: np.ndarray, codes: np.ndarray) -> np.ndarray:
            first, last = offsets[codes], offsets[codes + 1]
            return search_sorted_ranges(times, first, last, self._times[rows]) - first

        items = self._items[rows] if items is None else items
        return (
            count_earlier(self._times, self.user_offsets, self._users[rows]),
            count_earlier(self._item_times, self._item_offsets, items),
        )

    def get_raw_rows(self, rows: np.ndarray) -> pa.Table:
        """Returns the user, item and time columns, with the input's names and values.

        A table has those that it has, after ``ROW_INDEX``, which counts the input's rows from 0.
        """
        config, parser = self.config, self.features.time_parser
        columns = {ROW_INDEX: self._row_indices[rows]} if config.is_table else {}
        for name, values in (
            (config.user, self._user_ids.take(self._users[rows])),
            (config.item, self._item_ids.take(self._items[rows])),
            (config.time, parser.to_array(self.logged_times[rows], self._time_type)),
        ):
            if name is not None:
                columns[name] = values
        return pa.table(columns)

    def get_raw_ids(self, level: Level) -> pa.Array:
        """Returns the raw ID of each code of ``events.codes[level]``. Code 0 has none."""
        return self._user_ids if level == "user" else self._item_ids

    def iterate_item_features(self, batch_size: int) -> Iterator[KeyedJaggedTensor]:
        """Yields the features of every known item, as the candidates of one request."""
        # Code 0 is the empty ID, which no item has.
        codes = np.arange(1, len(self._item_ids) if self.schema.items else 0, dtype=np.int32)
        for name in self.vectors:
            # A store that was rebuilt from a newer item table has vectors with no lasting ID.
            codes = codes[self.events.columns[name].values[codes] >= 0]
        columns = dict(self.events.columns)
        if names := [f.name for f in self.schema.items if columns[f.name].level == "event"]:
            # These may differ between an item's rows, so one of its rows represents it.
            rows = np.zeros(len(self._item_ids), np.int64)
            rows[self._items] = np.arange(len(self._items))
            columns |= {name: columns[name].take(rows, "item") for name in names}
        for start in range(0, len(codes), batch_size):
            items = codes[start : start + batch_size]
            events = Events(np.zeros(len(items), np.int64), columns, {"item": items})
            subset, lengths = EventSubset(events, np.arange(len(items))), np.array([len(items)])
            yield build_sequence_kjt(get_sequence_parts(TARGET, self.schema.items, subset, lengths))
