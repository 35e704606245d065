"""Sorts a scanned log, and writes its times and IDs."""

from concurrent.futures import Executor
from dataclasses import replace

import numpy as np
import pyarrow as pa

from torchrec_ext.data import ordering, parsing
from torchrec_ext.data.array_directory import ArrayDirectory
from torchrec_ext.data.events import ENTITIES, Level, put, take
from torchrec_ext.data.features import write_values
from torchrec_ext.data.inputs import PAGE, POSITION
from torchrec_ext.data.preparation.scan import Scan
from torchrec_ext.data.reader import add_error_context
from torchrec_ext.data.row_keys import compute_table_keys, needs_value_keys
from torchrec_ext.data.timestamps import UNITS
from torchrec_ext.errors import UserError


class SortedLog:
    """A scan's rows in the store's order.

    Rows are sorted by user and request time, so a history is a range of them. Simultaneous rows
    are sorted by request, page, position and item, so the order of the input has no effect.

    Attributes:
        ids: The canonical text of each user's and item's ID.
        codes: Each row's index in ``ids``.
        tables: The side tables, in the order of ``ids``.
        logged_times: Each row's own time, where ``order`` has its request's.
        value_keys: `compute_table_keys` in input order, if the config needs them.
        request_offsets: The range of rows of each request.
        notes: The messages of `Store.notes`, to which the later stages append.
    """

    def __init__(self, scan: Scan, arrays: ArrayDirectory, pool: Executor) -> None:
        self.scan, self._inputs, self._config = scan, scan.inputs, scan.config
        self._arrays, self._reader = arrays, scan.inputs.readers["event"]
        self.ids: dict[Level, pa.Array] = {}
        self.codes: dict[Level, np.ndarray] = {}
        self.tables: dict[Level, pa.Table] = {}
        self.notes = [
            f"{row_count:,} rows dropped {reason}"
            for reason, row_count in (+scan.dropped_rows).items()
        ]
        self.request_offsets = self._sort_events(pool)

    def pop(self, *key: str) -> np.ndarray:
        """Returns `Scan.pop` in sorted order."""
        return take(self.scan.pop(*key), self.order.rows)

    def load_values(self, name: str, source: str) -> tuple[pa.Array, np.ndarray, Level]:
        """Returns a column's values, each row's index into them, and what has one value each."""
        level = self._inputs.levels[name]
        if level != "event":
            return self.tables[level][source].combine_chunks(), self.codes[level], level
        for level in ENTITIES:
            if source == getattr(self._config, level):
                return self.ids[level], self.codes[level], level
        values, codes = self.scan.load_text(source)
        return values, take(codes, self.order.rows), "event"

    def reduce_to_items(self, codes: np.ndarray) -> np.ndarray:
        """Returns each item's code. Models project an item once, so it can't have two."""
        items = self.codes["item"]
        item_codes = np.zeros(len(self.ids["item"]), np.int32)
        item_codes[items] = codes
        if len(conflicts := items[item_codes[items] != codes]):
            raise UserError(
                f"the item {self.ids['item'][conflicts[0]].as_py()!r} has different values in "
                "different rows. Make this a context or outcome feature, or put it in data.items."
            )
        return item_codes

    def write_item_times(self) -> None:
        """Writes each item's event times, in which `Store.count_earlier_events` searches."""
        order = self.order
        items, ranks = put(self.codes["item"], order.time_ranks), np.empty_like(order.time_ranks)
        self._arrays.save("item_offsets", ordering.sort_codes(items, len(self.ids["item"]), ranks))
        self._arrays.save("item_times", take(order.times_ascending, ranks))

    def _sort_events(self, pool: Executor) -> np.ndarray:
        """Writes the sorted times, IDs and history filters, and returns the requests' offsets."""
        scan, config = self.scan, self._config
        items = pool.submit(self._load_entities, "item")
        self._load_entities("user")
        times = logged_times = scan.pop("time")
        self._write_time_type(logged_times)
        requests = scan.pop("request") if config.request else None
        if requests is not None:
            with add_error_context(self._reader.path, config.request):
                times = ordering.align_request_times(self.codes["user"], requests, times)
        order = ordering.sort_events(self.codes["user"], len(self.ids["user"]), times)
        items.result()
        positions, pages = (
            scan.load("number", name) if ("number", name) in scan else None
            for name in (POSITION, PAGE)
        )
        offsets = order.break_ties(
            requests, ordering.compute_display_keys(self.codes["item"], positions, pages)
        )
        self.order = order = replace(
            order,
            users=self._arrays.save("users", order.users),
            times=self._arrays.save("times", order.times),
        )
        self.codes["user"] = order.users
        self.codes["item"] = self._arrays.save("items", take(self.codes["item"], order.rows))
        self._arrays.save("user_offsets", order.user_offsets)
        self.logged_times = order.times
        if requests is not None:
            self.logged_times = self._arrays.save("logged_times", take(logged_times, order.rows))
            requests = self._arrays.save("request_keys", take(requests, order.rows))
            offsets = ordering.find_run_offsets(order.users, order.times, requests)
        elif config.user is None:
            offsets = np.arange(scan.row_count + 1)
        self.value_keys = None
        if needs_value_keys(config):
            self.value_keys = compute_table_keys(scan.pop("values"), scan.file_starts)
            self._arrays.save("value_keys", take(self.value_keys, order.rows))
        if config.is_table:
            self._arrays.save("row_indices", self.pop("row_index"))
        for index, (name, history) in enumerate(config.histories.items()):
            if history.where:
                self._arrays.save(f"history_{index}", np.flatnonzero(self.pop("history", name)))
        return self._arrays.save("request_offsets", offsets)

    def _load_entities(self, level: Level) -> None:
        self.ids[level], self.codes[level], table = self.scan.load_entities(level)
        data_type = self._get_column_type(getattr(self._config, level))
        ids = parsing.from_text(self.ids[level], data_type)
        write_values(self._arrays.path / f"{level}_ids.arrow", ids)
        if table is not None:
            self.tables[level] = table
            if missing_count := table[self._inputs.keys[level]].null_count - 1:
                self.notes.append(f"{missing_count:,} {level}s of the log aren't in data.{level}s")

    def _write_time_type(self, times: np.ndarray) -> None:
        parser, column = self.scan.features.time_parser, self._config.time
        extremes = np.array([times.min(), times.max()])
        is_detected = column and not self._config.time_format
        if is_detected and parser.has_larger_unit(extremes, extremes[1]).any():
            minimum, maximum = extremes // UNITS[parser.format]
            raise UserError(
                f"{self._reader.path}: column {column!r}: {minimum} and {maximum} appear to have "
                f"different units. Convert them, or set data.time_format to {parser.format}."
            )
        data_type = parser.get_output_type(self._get_column_type(column), times)
        write_values(self._arrays.path / "time_type.arrow", pa.array([], data_type))

    def _get_column_type(self, column: str | None) -> pa.DataType:
        return pa.int64() if column is None else self._reader.get_column_type(column)
