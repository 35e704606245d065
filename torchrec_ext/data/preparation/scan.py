"""One pass over the log, which converts each column into a compact array on disk."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import chain
from pathlib import Path
from uuid import uuid4

import numpy as np
import pyarrow as pa

from torchrec_ext.config.features import NumericFeature
from torchrec_ext.data import parsing
from torchrec_ext.data.aggregates import group_aggregates
from torchrec_ext.data.bursts import raise_if_bursts_leak
from torchrec_ext.data.conditions import evaluate_condition, filter_rows
from torchrec_ext.data.dictionary import Dictionary, encode_distinct
from torchrec_ext.data.events import Level, take
from torchrec_ext.data.features import VERSION, Features, is_time_feature
from torchrec_ext.data.inputs import Inputs, get_source_column, list_row_features
from torchrec_ext.data.list_parsing import fingerprint_lists, parse_lists
from torchrec_ext.data.preparation.side_tables import join_side_table
from torchrec_ext.data.reader import add_error_context
from torchrec_ext.data.row_keys import ValueKeys, needs_value_keys
from torchrec_ext.data.timestamps import TimestampParser
from torchrec_ext.errors import UserError

type ArrayKey = tuple[str, ...]
type Converter = Callable[[pa.Array], np.ndarray]
# An array, the column that it is computed from, and the function that computes it.
type Conversion = tuple[ArrayKey, str, Converter]

_BURST_SAMPLE_ROWS = 2**16
# The column that numbers a table's rows while they are filtered. No file can have this name.
_ROW_INDEX = "\0row_index"


class Scan:
    """The kept rows of a log in input order, held on disk so that one array is loaded at a time.

    The arrays are ``("time",)``, ``("request",)``, ``("split",)``, ``("task", name)``,
    ``("history", name)``, ``("number", feature)``, and ``("text", column)`` for dictionary codes.
    A table also has ``("row_index",)``. With list columns it has ``("list_keys",)`` and, for each
    history, ``("list_lengths", name)`` and the events' ``("list_times", name)`` and `load_list`.

    Args:
        report: Receives the number of rows read so far.
        fitted: Features to encode the log with, instead of fitting new ones.
        features_version: The format version of the features to fit.
        grow_features: Whether ``fitted`` is a warm start's, whose vocabularies are to be extended.

    Attributes:
        features: ``fitted``, or features with no encoders yet.
        row_count: The number of rows kept.
        file_starts: The index among them of each file's first row.
        dropped_rows: The number of other rows, by reason.
    """

    def __init__(
        self,
        inputs: Inputs,
        directory: Path,
        report: Callable[[int], None],
        fitted: Features | None = None,
        features_version: int = VERSION,
        grow_features: bool = False,
    ) -> None:
        self.inputs, self.config, self._directory = inputs, inputs.config, directory
        self.version = fitted.version if fitted else features_version
        # Checks that postdate a trained model must not prevent rebuilding its store.
        self.is_strict = (fitted is None or grow_features) and self.version == VERSION
        self.grow_features = grow_features
        self.row_count, self.file_starts = 0, list[int]()
        self.dropped_rows: Counter[str] = Counter()
        self._files: dict[ArrayKey, tuple[Path, np.dtype]] = {}
        self._dictionaries = {column: Dictionary() for column in self._list_text_columns()}
        config = self.config
        self._list_dictionaries = {
            (name, column): Dictionary()
            for name, history in config.histories.items()
            for column in history.lists
        }
        self.features = fitted or Features(
            config, self._detect_time_parser(config.time), {}, {}, self.version
        )
        self._split_parser = self.features.time_parser
        if config.split.column and isinstance(config.split.test_from, datetime):
            self._split_parser = self._detect_time_parser(config.split.column)

        self._read_log(report)
        if not self.row_count:
            reason = (
                "no row passes data.keep" if self.dropped_rows["by data.keep"] else "it has no rows"
            )
            raise UserError(f"{inputs.readers['event'].path}: {reason}")
        if (
            self.is_strict
            and not config.is_table
            and (config.histories or group_aggregates(config))
        ):
            self._check_bursts()

    def __contains__(self, key: ArrayKey) -> bool:
        return key in self._files

    def load(self, *key: str) -> np.ndarray:
        """Maps one read-only ``[row_count]`` array."""
        path, dtype = self._files[key]
        return np.asarray(
            np.memmap(path, dtype, "r") if path.stat().st_size else np.empty(0, dtype)
        )

    def pop(self, *key: str) -> np.ndarray:
        """Like `load`, and deletes the file, whose disk space is freed with the array."""
        array = self.load(*key)
        self._files.pop(key)[0].unlink()
        return array

    def load_text(self, column: str) -> tuple[pa.Array, np.ndarray]:
        """Returns a column's distinct canonical values, and each row's code."""
        text = parsing.to_text(self._dictionaries[column].get_values(), self.version)
        values, codes = encode_distinct(text)
        return values, take(codes, self.load("text", column))

    def load_list(self, history: str, column: str) -> tuple[pa.Array, np.ndarray]:
        """Returns the distinct values of the list for ``column``, and each event's code."""
        values = self._list_dictionaries[history, column].get_values()
        return values, self.load("list", history, column)

    def load_entities(self, level: Level) -> tuple[pa.Array, np.ndarray, pa.Table | None]:
        """Returns all user or item IDs, each row's code, and the side table in code order."""
        column, table = getattr(self.config, level), None
        if column is None:
            # Every row has the same placeholder, because code 0 is a missing ID.
            return pa.array(["", "0"], pa.large_string()), np.ones(self.row_count, np.int32), None
        with add_error_context(self.inputs.readers["event"].path, column):
            self._validate_ids(self._dictionaries[column].get_values(), is_user=level == "user")
        if level in self.inputs.keys:
            log_ids = self._dictionaries[column].get_values()
            ids, codes, table = join_side_table(
                self.inputs, level, log_ids, self.version, self._validate_ids
            )
            codes = take(codes, self.load("text", column))
        else:
            ids, codes = self.load_text(column)
        if not codes.all():
            with add_error_context(self.inputs.readers["event"].path, column):
                raise parsing.build_missing_value_error(column)
        return ids, codes, table

    def _validate_ids(self, ids: pa.Array, is_user: bool = False) -> None:
        if not self.is_strict:
            return
        parsing.validate_ids(ids)
        if is_user:
            parsing.validate_user_ids(ids, str(self.config.user))

    def _check_bursts(self) -> None:
        """Checks all rows of a sample of users, because sorting the log again would be slow."""
        config, users = self.config, self.load("text", str(self.config.user))
        user_count = len(self._dictionaries[str(config.user)].get_values())
        is_sampled = np.zeros(user_count, bool)
        is_sampled[1 :: 1 + self.row_count // _BURST_SAMPLE_ROWS] = True
        rows = np.flatnonzero(take(is_sampled, users))
        requests = self.load("request")[rows] if config.request else None
        with add_error_context(self.inputs.readers["event"].path):
            raise_if_bursts_leak(config, users[rows], self.load("time")[rows], requests)

    def _list_text_columns(self) -> set[str]:
        columns = {*filter(None, (self.config.user, self.config.item))}
        columns |= self.inputs.duplicated_columns
        for side, name, spec in list_row_features(self.config):
            if self.inputs.levels.get(name) == "event" and not isinstance(spec, NumericFeature):
                columns.add(str(get_source_column(self.config, side, name, spec)))
        return columns

    def _detect_time_parser(self, column: str | None) -> TimestampParser:
        if column is None:
            return TimestampParser("nanoseconds")
        config, reader = self.config, self.inputs.readers["event"]
        chunks = (chunk[column] for _, chunk in reader.iterate_batches([column]))
        with add_error_context(reader.path, column):
            if column == config.time:
                return TimestampParser.from_config(config, chunks, self.version)
            return replace(TimestampParser.detect(chunks, self.version), time_zone=config.time_zone)

    def _read_log(self, report: Callable[[int], None]) -> None:
        """Converts the columns of one chunk concurrently, while the next chunk is read."""
        conversions = list(self._list_conversions())
        pending: Iterable[None] = ()
        row_index, first_row_indices = 0, dict[Path, int]()
        value_keys = needs_value_keys(self.config) and ValueKeys(self.features, self.inputs.levels)

        def append_values(value_keys: ValueKeys, chunk: pa.RecordBatch) -> None:
            self._append(("values",), value_keys.fingerprint(chunk))

        with ThreadPoolExecutor(min(len(conversions), os.cpu_count() or 1)) as pool:
            for file, chunk in self.inputs.readers["event"].iterate_batches(
                self.inputs.columns["event"]
            ):
                kept = self._filter_rows(file, chunk, row_index)
                self.file_starts += [] if file in first_row_indices else [self.row_count]
                first_row_index = first_row_indices.setdefault(file, row_index)
                row_index += len(chunk)
                list(pending)
                pending = pool.map(partial(self._append_chunk, file, kept), conversions)
                if self.config.list_columns:
                    self._append_lists(file, kept, first_row_index)
                if value_keys:
                    # The conversions' errors come first, because they name the column.
                    pending = chain(pending, pool.map(partial(append_values, value_keys), [kept]))
                self.row_count += len(kept)
                report(self.row_count)
            list(pending)

    def _filter_rows(self, file: Path, chunk: pa.RecordBatch, row_index: int) -> pa.RecordBatch:
        kept = nonblank = parsing.drop_blank_rows(chunk)
        if self.config.is_table:
            indices = row_index + np.flatnonzero(~parsing.find_blank_rows(chunk))
            kept = kept.append_column(_ROW_INDEX, pa.array(indices))
        kept = filter_rows(kept, self.config.keep, file, self.version)
        self.dropped_rows["as blank"] += len(chunk) - len(nonblank)
        self.dropped_rows["by data.keep"] += len(nonblank) - len(kept)
        return kept

    def _list_conversions(self) -> Iterator[Conversion]:
        config = self.config
        evaluate = partial(evaluate_condition, version=self.version)
        yield _require_values(("time",), config.time or _ROW_INDEX, self.features.time_parser.parse)
        if config.is_table:
            yield ("row_index",), _ROW_INDEX, np.asarray
        for column in self._dictionaries:
            yield ("text", column), column, partial(self._encode_text, column)
        if config.request:
            yield ("request",), config.request, self._fingerprint_requests
        if config.split.test_from is not None and config.split.by != "none":
            column = str(config.split.column or config.time)
            yield _require_values(("split",), column, self._apply_thresholds)
        for name, task in config.tasks.items():
            yield ("task", name), task.column, partial(evaluate, task, allow_empty=False)
        if config.weight:
            yield ("weight",), config.weight, _parse_weights
        for name, history in config.histories.items():
            if history.where:
                yield ("history", name), history.where.column, partial(evaluate, history.where)
        for _, name, spec in list_row_features(config):
            is_number = isinstance(spec, NumericFeature) and self.inputs.levels[name] == "event"
            if is_number and not is_time_feature(config, name, spec):
                convert = partial(self.features.parse_numbers, name)
                yield ("number", name), getattr(spec, "column", None) or name, convert

    def _encode_text(self, column: str, values: pa.Array) -> np.ndarray:
        # Text is validated and made canonical later, among the distinct values, where it is cheap.
        if column in (self.config.user, self.config.item) and not parsing.is_text(values.type):
            self._validate_ids(values)
        return self._dictionaries[column].add(parsing.to_strings(values, self.version))

    def _fingerprint_requests(self, values: pa.Array) -> np.ndarray:
        self._validate_ids(values)
        return parsing.to_keys(values, self.version)

    def _apply_thresholds(self, column: pa.Array) -> np.ndarray:
        """Returns each row's split, which is the number of thresholds that it has reached."""
        thresholds = [self.config.split.validation_from, self.config.split.test_from]
        if isinstance(thresholds[0], datetime):
            values = self._split_parser.parse(column)
            first, second = (self._split_parser.parse(pa.array([time]))[0] for time in thresholds)
        else:
            values, (first, second) = parsing.to_numbers(column), thresholds
            parsing.raise_if_invalid(column, np.isnan(values), "is not a number")
        return np.where(values >= second, np.uint8(2), values >= first)

    def _append_chunk(self, file: Path, chunk: pa.RecordBatch, conversion: Conversion) -> None:
        key, column, convert = conversion
        with add_error_context(file, column):
            self._append(key, convert(chunk[column]))

    def _append_lists(self, file: Path, chunk: pa.RecordBatch, first_row_index: int) -> None:
        config, parse_times = self.config, self.features.time_parser.parse
        row_numbers = chunk[_ROW_INDEX].to_numpy() - first_row_index + 1
        with add_error_context(file):
            for name, history in config.histories.items():
                lists = parse_lists(history, str(config.item), chunk, parse_times, row_numbers)
                self._append(("list_lengths", name), lists.lengths)
                self._append(("list_times", name), lists.times)
                for column, text in lists.values.items():
                    codes = self._list_dictionaries[name, column].add(text)
                    self._append(("list", name, column), codes)
            self._append(("list_keys",), fingerprint_lists([chunk[c] for c in config.list_columns]))

    def _append(self, key: ArrayKey, values: np.ndarray) -> None:
        path, _ = self._files.setdefault(key, (self._directory / uuid4().hex, values.dtype))
        with path.open("ab") as spill_file:
            spill_file.write(np.ascontiguousarray(values).data)


def _parse_weights(values: pa.Array) -> np.ndarray:
    weights = parsing.to_numbers(values)
    parsing.raise_if_invalid(values, ~(weights >= 0), "is not a weight; expected a number >= 0")
    return weights


def _require_values(key: ArrayKey, column: str, convert: Converter) -> Conversion:
    """Returns a conversion that reports a missing value as such, if ``convert`` fails."""

    def convert_or_raise(values: pa.Array) -> np.ndarray:
        try:
            return convert(values)
        except UserError:
            if parsing.is_empty(values).any():
                raise parsing.build_missing_value_error(column) from None
            raise

    return key, column, convert_or_raise
