"""Which raw columns a model reads, and how they become the columns that it was trained on."""

from collections.abc import Iterable
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchrec_ext.config.features import AggregateFeature, CategoricalFeature
from torchrec_ext.config.run import Config
from torchrec_ext.data import parsing
from torchrec_ext.data.aggregates import get_key_name, group_aggregates
from torchrec_ext.data.encoders import Categories
from torchrec_ext.data.events import Column, Level
from torchrec_ext.data.features import Features, is_time_feature
from torchrec_ext.data.reader import add_error_context
from torchrec_ext.data.timestamps import SECOND
from torchrec_ext.data.vectors import Vectors
from torchrec_ext.errors import UserError
from torchrec_ext.serving.entity_features import EntityFeatureStore, encode_values, get_sources
from torchrec_ext.serving.rows import Rows, count_rows, require_columns


class Encoding:
    """Encodes raw rows with the fitted features, and fills in the attributes that they omit.

    Attributes:
        sources: The raw column of each feature that reads one, and of each aggregate key.
        aggregates: The aggregate features, by grouping.
        vector_names: The vector features.
        candidate_names: The names in ``sources`` that are encoded for a candidate.
        list_columns: The list columns of the histories that the model reads.
    """

    def __init__(self, config: Config, features: Features, entities: EntityFeatureStore) -> None:
        self.config, self.features, self.entities = config, features, entities
        data = config.data
        self.sources, self.aggregates = get_sources(data), group_aggregates(data)
        self.candidate_names = [name for name in self.sources if name not in data.features.outcome]
        self.vector_names = [n for n, e in features.encoders.items() if isinstance(e, Vectors)]
        histories = (data.histories[name] for name in config.histories)
        self.list_columns = list(dict.fromkeys(c for h in histories for c in h.list_columns))
        self._time_features = {
            name
            for _, name, spec in data.features.list_entries()
            if is_time_feature(data, name, spec) and name not in entities.attributes
        }
        unshadowed = set(self.candidate_names) - set(entities.shadowed)
        self._reserved_columns = {data.time, *(self.sources[name] for name in unshadowed)}
        # For each multi-valued column, its separators in the config and in the encoder.
        self._separators = {
            self.sources[name]: (spec.separator, separator)
            for _, name, spec in data.features.list_entries()
            if isinstance(spec, CategoricalFeature)
            and (separator := cast(Categories, features.encoders[name]).separator)
        }

    def list_candidate_columns(self) -> list[str]:
        """Returns every column that is read if a candidate has it."""
        data = self.config.data
        columns = [data.user, data.item, data.time, data.request, *self.list_columns]
        columns += [self.sources[name] for name in self.candidate_names]
        columns += [name for specs in self.aggregates.values() for name in specs]
        return list(dict.fromkeys(filter(None, columns)))

    def list_required_columns(self, names: Iterable[str]) -> list[str]:
        """Returns the columns that rows must have for ``names`` to be encoded."""
        columns = (self.sources[name] for name in names if name not in self.entities.attributes)
        return list(dict.fromkeys(filter(None, [self.config.data.item, *columns])))

    def list_history_inputs(self, has_all_users: bool) -> tuple[list[str], list[str]]:
        """Returns the names to encode for a past event, and the tasks whose labels are counted.

        Args:
            has_all_users: Whether the events are all users', and so feed item aggregates too.
        """
        schema, names, tasks = self.features.build_schema({}), [], []
        if self.config.histories:
            names += [f.name for f in (*schema.items, *schema.cross) if f.name in self.sources]
        for grouping, specs in self.aggregates.items():
            if grouping.per_user or has_all_users:
                names += [get_key_name(grouping.column)] if grouping.column else []
                tasks += [
                    str(spec.task)
                    for spec in specs.values()
                    if isinstance(spec, AggregateFeature) and spec.kind != "count"
                ]
        return list(dict.fromkeys(names)), list(dict.fromkeys(tasks))

    def reads_user_events(self) -> bool:
        """Returns whether the model has a history, or an aggregate of the user's own events."""
        return bool(self.config.histories) or any(g.per_user for g in self.aggregates)

    def requires_history_times(self) -> bool:
        """Returns whether the model reads past events' times, beyond their order."""
        config = self.config
        return (
            bool(config.histories and self.features.get_recency_features())
            or any(config.data.histories[name].within is not None for name in config.histories)
            or any(interest.requires_time_gaps for interest in config.model.interests.values())
            or any(grouping.daily for grouping in self.aggregates)
        )

    def accepts_override(self, name: str, is_log: bool) -> bool:
        """Returns whether a row's value replaces the stored or computed one of a feature."""
        if name not in self.entities.shadowed:
            return True
        return not is_log and self.sources.get(name, name) not in self._reserved_columns

    def parse_times(self, rows: Rows) -> np.ndarray:
        """Returns each row's own time, in nanoseconds. With no time column, all follow training."""
        if (column := self.config.data.time) is None:
            return np.full(count_rows(rows), self.entities.until + 1)
        with add_error_context(f"column {column!r}"):
            return self.parse_time_values(rows[column])

    def parse_time_values(self, values: pa.Array) -> np.ndarray:
        """Returns the nanoseconds of times in the log's format."""
        parser = self.features.time_parser
        times = parser.parse(values, "use the format of the training log")
        if not self.config.data.time_format:
            # Seconds that are parsed as milliseconds would fall in 1970, before any history.
            is_too_small = parser.has_larger_unit(times, self.entities.until)
            reason = f"is too small for the log's unit, {parser.format}"
            parsing.raise_if_invalid(values, is_too_small, reason)
        return times

    def fingerprint_ids(self, rows: Rows, column: str | None) -> np.ndarray:
        """Validates a column of IDs, and returns their int64 keys. With no column, each is 1."""
        if column is None:
            return np.ones(count_rows(rows), np.int64)
        with add_error_context(f"column {column!r}"):
            # A version 1 model may have been trained on rounded IDs.
            parsing.validate_ids(rows[column], allow_rounded=self.features.version == 1)
            return parsing.to_keys(rows[column], self.features.version)

    def fingerprint_requests(self, rows: Rows) -> np.ndarray | None:
        """Returns the keys of the rows' request IDs, if they have any."""
        column = self.config.data.request
        return self.fingerprint_ids(rows, column) if column and column in rows else None

    def encode(
        self, rows: Rows, names: list[str], *, is_log: bool, times: np.ndarray | None = None
    ) -> dict[str, Column]:
        """Returns columns with an entry per row. A given attribute replaces the stored one.

        Args:
            is_log: Whether the rows have the log's schema. If the log has an unrelated column with
                an attribute's name, that column is then used only for unknown IDs.
            times: The rows' request times. Without them, the features of `encode_times` are
                omitted.
        """
        require_columns(rows, self.list_required_columns(names))
        entities, entries = self.entities, dict[Level, np.ndarray]()
        columns = {} if times is None else self.encode_times(times, names)
        for name in (name for name in names if name not in self._time_features):
            source = self.sources[name]
            values, stored = rows.get(source), entities.attributes.get(name)
            # Training encoded a missing log value as missing, and not as the latest value.
            if stored is None or (values is not None and name in entities.nullable):
                columns[name] = self.encode_column(name, values)
                continue
            if (level := stored.level) not in entries:
                ids = rows[getattr(self.config.data, level)]
                entries[level] = entities.find_entries(level, ids, self.features.version)
            columns[name] = stored.take(entries[level])
            is_given = np.zeros(len(entries[level]), bool)
            if values is not None and source != self.config.data.time:
                is_given = ~parsing.is_empty(values)
                if not self.accepts_override(name, is_log):
                    is_given &= entries[level] == 0
            if times is not None and name in entities.mutable:
                self._check_attribute_time(source, times[~is_given & (entries[level] != 0)])
            if values is not None and is_given.any():
                overrides = self.encode_column(name, values.filter(is_given))
                indices = np.arange(len(is_given))
                indices[is_given] = len(is_given) + np.arange(is_given.sum())
                columns[name] = Column.concatenate([columns[name], overrides]).take(indices)
        return columns

    def encode_times(self, times: np.ndarray, names: list[str]) -> dict[str, Column]:
        """Encodes those of ``names`` that are the request's time as a number."""
        names = [name for name in names if name in self._time_features]
        return {name: self.features.encoders[name].encode(times / SECOND) for name in names}

    def encode_column(self, name: str, values: pa.Array) -> Column:
        """Encodes the raw values of one of ``sources``."""
        source = self.sources[name]
        is_single_valued = name in self.features.encoders and name not in self.vector_names
        with add_error_context(f"column {source!r}"):
            if source in self._separators:
                values = self._to_training_bags(values, *self._separators[source])
            elif pa.types.is_nested(values.type) and is_single_valued:
                reason = "is a collection, and the feature is single-valued"
                parsing.raise_if_invalid(values, ~parsing.is_blank(values), reason)
            return encode_values(self.features, name, source, values)

    def _check_attribute_time(self, source: str, times: np.ndarray) -> None:
        if (times <= self.entities.until).any():
            raise UserError(
                f"{self.entities.describe_time_conflict()}, and only the last value of {source!r} "
                f"is stored. Pass a later time, or give {source!r}."
            )

    def _to_training_bags(self, values: pa.Array, separator: str | None, fitted: str) -> pa.Array:
        """Joins lists, or splits text, so that bags have the form that they had in training."""
        if separator is None:
            return values
        text = parsing.to_strings(values, self.features.version)
        if fitted != parsing.LIST_SEPARATOR:
            return pc.replace_substring(text, parsing.LIST_SEPARATOR, separator)
        return (
            text if parsing.is_list(values.type) else pc.replace_substring(text, separator, fitted)
        )
