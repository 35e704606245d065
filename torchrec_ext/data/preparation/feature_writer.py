"""Fits each feature on the training rows, screens it for leakage, and writes its column."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from torchrec_ext.config.features import (
    CategoricalFeature,
    ColumnFeature,
    NumericFeature,
    VectorFeature,
)
from torchrec_ext.data import aggregates, ordering, parsing
from torchrec_ext.data.array_directory import ArrayDirectory, ColumnEntry
from torchrec_ext.data.dictionary import count_codes, encode_distinct
from torchrec_ext.data.encoders import Buckets, Categories, Scaler
from torchrec_ext.data.events import Column, Level, as_read_only, take
from torchrec_ext.data.features import Encoder, is_time_feature
from torchrec_ext.data.inputs import list_features, list_row_features
from torchrec_ext.data.leakage import LeakageScreen
from torchrec_ext.data.preparation.list_histories import (
    ScannedHistory,
    add_list_counts,
    load_training_numbers,
)
from torchrec_ext.data.preparation.sorted_log import SortedLog
from torchrec_ext.data.reader import add_error_context
from torchrec_ext.data.timestamps import SECOND
from torchrec_ext.data.vector_parsing import parse_vectors
from torchrec_ext.data.vectors import Vectors

_OUTCOME_BUCKETS = 16


class FeatureWriter:
    """Adds encoders to the scan's features, and writes the encoded columns.

    Args:
        labels: ``[rows, tasks]``, boolean.
        is_train: The mask of the rows to fit on.
        report: Receives progress messages.

    Attributes:
        columns: After `write`, the manifest's entry for each column.
        list_columns: Likewise, for each history from lists.
        leakage: For each column that appears to contain a label, the evidence.
    """

    def __init__(
        self,
        log: SortedLog,
        arrays: ArrayDirectory,
        labels: np.ndarray,
        is_train: np.ndarray,
        report: Callable[[str], None],
    ) -> None:
        self._log, self._arrays, self._scan = log, arrays, log.scan
        self._config, self._features = log.scan.config, log.scan.features
        self._reader = log.scan.inputs.readers["event"]
        self._inputs, self._report = log.scan.inputs, report
        self._labels, self._is_train, config = labels, is_train, self._config
        self.columns: dict[str, ColumnEntry] = {}
        self.list_columns: list[dict[str, ColumnEntry]] = []
        self.leakage: dict[str, str] = {}
        keys = (grouping.column for grouping in aggregates.group_aggregates(config))
        self._column_names = [name for _, name, _ in list_features(config)]
        self._column_names += map(aggregates.get_key_name, filter(None, keys))
        self._screen = LeakageScreen(
            dict(zip(config.task_names, labels.T, strict=True)), is_train, log.codes
        )
        self._lists = [
            ScannedHistory(log.scan, name, log.order, is_train)
            for name, history in config.histories.items()
            if history.lists
        ]

    def write(self, pool: Executor) -> None:
        """Writes all features, several at a time."""
        tasks = [
            pool.submit(self._write_feature, side, name, spec)
            for side, name, spec in list_row_features(self._config)
            if isinstance(spec, ColumnFeature)
        ]
        tasks += [
            pool.submit(self._write_aggregates, *group)
            for group in aggregates.group_aggregates(self._config).items()
        ]
        for task in tasks:
            task.result()
        self._write_aggregate_keys()
        if self._lists:
            self._write_list_histories()

    def _write_feature(self, side: str, name: str, spec: ColumnFeature) -> None:
        self._report(f"encoding {name}")
        reader = self._inputs.readers[self._inputs.levels[name]]
        with add_error_context(reader.path, spec.column or name):
            if isinstance(spec, CategoricalFeature):
                is_list = parsing.is_list(reader.get_column_type(spec.column or name))
                column = self._encode_categorical(side, name, spec, is_list)
            elif isinstance(spec, VectorFeature):
                column = self._encode_vectors(name, spec)
            else:
                assert isinstance(spec, NumericFeature)
                column = self._encode_numeric(side, name, spec)
        self._write_column(name, column)

    def _encode_categorical(
        self, side: str, name: str, spec: CategoricalFeature, is_list: bool
    ) -> Column:
        source, version = spec.column or name, self._scan.version
        values, indices, level = self._log.load_values(name, source)
        values = parsing.extract_group(spec, values, version)
        self._screen_column(side, source, values, indices, level)

        def count_values() -> tuple[pa.Array, np.ndarray]:
            counts = count_codes(as_read_only(indices), self._is_train, len(values))
            return self._add_list_counts(name, spec, values, counts)

        column = self._get_encoder(
            name,
            lambda: Categories.fit(spec, *count_values(), is_list, version),
            lambda fitted: fitted.grow(spec, *count_values()),
        ).encode(values)
        if level != "event":
            return replace(column, level=level)
        if side == "item" and not self._is_in_all_lists(name):
            return column.take(self._log.reduce_to_items(indices), "item")
        return column.take(indices)

    def _encode_vectors(self, name: str, spec: VectorFeature) -> Column:
        """Writes the feature's table, and returns each item's row in it."""
        values, indices, level = self._log.load_values(name, spec.column or name)
        if level == "event":
            values = values.take(self._log.reduce_to_items(indices))
        fitted = self._features.encoders.get(name)
        length = fitted.length if isinstance(fitted, Vectors) else spec.length
        values = parsing.extract_group(spec, values, self._scan.version)
        vectors = parse_vectors(values, length, self._log.ids["item"])
        counts = count_codes(as_read_only(self._log.codes["item"]), self._is_train, len(values))
        encoder = self._get_encoder(
            name,
            lambda: Vectors.fit(vectors, counts > 0),
            lambda fitted: fitted.replace_catalogue(vectors),
        )
        column = encoder.encode_parsed(vectors)
        self._arrays.save(
            f"{self._get_file_stem(name)}_table", encoder.build_table(vectors, column)
        )
        if missing_count := np.count_nonzero(~vectors.is_present[1:]):
            self._log.notes.append(
                f"{missing_count:,} items have no {name}, and get the mean vector"
            )
        return replace(column, level="item")

    def _encode_numeric(self, side: str, name: str, spec: NumericFeature) -> Column:
        level, source = self._inputs.levels[name], spec.column or name
        if level != "event":
            values = self._log.tables[level][source].combine_chunks()
            numbers = self._features.parse_numbers(name, values)
        elif is_time_feature(self._config, name, spec):
            numbers = self._log.order.times / SECOND
        else:
            numbers = self._log.pop("number", name)
        self._screen_column(side, source, numbers, None, level)

        def fit_encoder() -> Buckets | Scaler:
            if spec.boundaries is not None:
                return Buckets.from_boundaries(spec.boundaries, self._scan.version)
            rows = self._is_train if level == "event" else self._log.codes[level][self._is_train]
            if spec.buckets or side == "outcome":
                return Buckets.fit(numbers[rows], spec.buckets or _OUTCOME_BUCKETS)
            return Scaler.fit(numbers[rows], spec.scale)

        encoder = self._get_encoder(name, fit_encoder)
        column = encoder.encode(numbers)
        is_attribute = side == "item" and level == "event" and not self._is_in_all_lists(name)
        if is_attribute and isinstance(encoder, Buckets):
            return Column(self._log.reduce_to_items(column.values), level="item")
        return replace(column, level=level)

    def _write_list_histories(self) -> None:
        config = self._config
        for name, spec in config.features.outcome.items():
            if isinstance(spec, ColumnFeature):
                with add_error_context(self._reader.path, spec.column or name):
                    self._fit_list_outcome(name, spec)
        self._arrays.save("list_indices", self._log.order.rows)
        for index, history in enumerate(self._lists):
            stem, id_list = f"history_{index}", history.spec.lists[str(config.item)]
            self._report(f"encoding {id_list}")
            self._arrays.save(f"{stem}_offsets", history.offsets)
            self._arrays.save(f"{stem}_times", history.times)
            codes = self._arrays.save(
                f"{stem}_items", history.find_item_codes(self._log.ids["item"])
            )
            if evidence := history.find_leakage(self._labels, self._log.codes["item"], codes):
                self.leakage[id_list] = evidence
            if late_count := len(history.times) - history.lengths.sum():
                self._log.notes.append(
                    f"{late_count:,} events of {id_list} dropped for not preceding their request"
                )
            with add_error_context(self._reader.path):
                columns = {
                    name: self._arrays.save_column(f"{stem}_{self._get_file_stem(name)}", column)
                    for name, column in history.encode_features()
                }
            self.list_columns.append(columns)

    def _fit_list_outcome(self, name: str, spec: ColumnFeature) -> None:
        if isinstance(spec, CategoricalFeature):
            # One row keeps the counts' sum positive if every list is empty.
            values, counts = self._add_list_counts(name, spec, pa.array([""]), np.ones(1))
            self._get_encoder(
                name,
                lambda: Categories.fit(spec, values, counts, is_list=False),
                lambda fitted: fitted.grow(spec, values, counts),
            )
            return
        assert isinstance(spec, NumericFeature)

        def fit_buckets() -> Buckets:
            if spec.boundaries is not None:
                return Buckets.from_boundaries(spec.boundaries)
            numbers = load_training_numbers(self._lists, self._scan, name, spec)
            return Buckets.fit(numbers, spec.buckets or _OUTCOME_BUCKETS)

        self._get_encoder(name, fit_buckets)

    def _add_list_counts(
        self, name: str, spec: CategoricalFeature, values: pa.Array, counts: np.ndarray
    ) -> tuple[pa.Array, np.ndarray]:
        if not (histories := self._find_lists(name)):
            return values, counts
        return add_list_counts(histories, spec.column or name, spec, values, counts)

    def _find_lists(self, name: str) -> list[ScannedHistory]:
        """Returns the histories whose events have their own values of a feature."""
        return [h for h in self._lists if name in self._config.get_list_features(h.spec)]

    def _is_in_all_lists(self, name: str) -> bool:
        """Returns whether no event reads an item feature by ID, so that it may vary by row."""
        return 0 < len(self._find_lists(name)) == len(self._lists)

    def _write_aggregates(
        self, grouping: aggregates.Grouping, specs: aggregates.AggregateSpecs
    ) -> None:
        self._report(f"encoding {', '.join(specs)}")
        times, keys = self._log.order.times, self._log.codes["user"]
        if grouping.column:
            values, indices, level = self._log.load_values(next(iter(specs)), grouping.column)
            self._screen_column("context", grouping.column, values, indices, level)
            if level != "event":
                codes = encode_distinct(parsing.to_text(values, self._scan.version))[1]
                indices = take(codes, indices)
            key_count = len(values) + 1
            keys = ordering.combine_keys(keys, indices, key_count) if grouping.per_user else indices
        keys = keys.astype(np.int64, copy=False)
        counter = aggregates.CumulativeCounter(grouping, keys, times, self._labels)
        order = None if grouping.daily else counter.order
        for name, numbers in aggregates.compute_aggregates(
            specs, self._features.rates, times, lambda ends: counter.count_before(keys, ends, order)
        ):
            scale = "log" if specs[name].kind in ("count", "sum") else "zscore"
            scaler = self._get_encoder(name, lambda: Scaler.fit(numbers[self._is_train], scale))  # noqa: B023
            self._write_column(name, scaler.encode(numbers))

    def _write_aggregate_keys(self) -> None:
        """Writes the grouping columns' fingerprints, by which serving matches its candidates."""
        groups = aggregates.group_aggregates(self._config)
        names = {grouping.column: next(iter(specs)) for grouping, specs in groups.items()}
        for source, name in names.items():
            if source:
                values, indices, level = self._log.load_values(name, source)
                if self._scan.is_strict:
                    distinct_text = encode_distinct(parsing.to_text(values))[0]
                    normalization = parsing.choose_normalization(distinct_text)
                    self._features.key_normalizations[source] = normalization
                keys = self._features.encode_keys(source, values)
                column = keys.take(indices) if level == "event" else replace(keys, level=level)
                self._write_column(aggregates.get_key_name(source), column)

    def _screen_column(
        self, side: str, source: str, values: Any, indices: np.ndarray | None, level: Level
    ) -> None:
        is_id = source in (self._config.user, self._config.item)
        if side in ("outcome", "bias") or is_id:
            return
        if reason := self._screen.find_leakage(values, indices, level):
            self.leakage[source] = reason

    def _get_encoder[T: Encoder](
        self, name: str, fit: Callable[[], T], grow: Callable[[T], T] | None = None
    ) -> T:
        """Returns the feature's encoder, which is fitted unless the scan came with one."""
        encoders: dict[str, Any] = self._features.encoders
        if name not in encoders:
            encoders[name] = fit()
        elif grow and self._scan.grow_features:
            encoders[name] = grow(encoders[name])
        return encoders[name]

    def _write_column(self, name: str, column: Column) -> None:
        self.columns[name] = self._arrays.save_column(self._get_file_stem(name), column)

    def _get_file_stem(self, name: str) -> str:
        return f"column_{self._column_names.index(name)}"
