"""The user and item attributes and totals that a request can omit."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from safetensors import safe_open
from safetensors.numpy import save_file

from torchrec_ext.config.data import DataConfig
from torchrec_ext.config.features import AggregateFeature
from torchrec_ext.data.aggregates import get_key_name, group_aggregates
from torchrec_ext.data.dictionary import Dictionary
from torchrec_ext.data.events import ENTITIES, Column, Level
from torchrec_ext.data.features import Features, read_values, write_values
from torchrec_ext.data.inputs import get_source_column
from torchrec_ext.data.parsing import to_text
from torchrec_ext.data.store import Store

_FILE_NAME, _METADATA_KEY = "known.safetensors", "known"


def get_sources(config: DataConfig) -> dict[str, str]:
    """Returns the raw column of each feature that reads one, and of each aggregate key."""
    return {
        get_key_name(column) if isinstance(spec, AggregateFeature) else name: column
        for side, name, spec in config.features.list_entries()
        if (column := get_source_column(config, side, name, spec))
    }


def encode_values(features: Features, name: str, source: str, values: pa.Array) -> Column:
    """Encodes raw values for one of the entries of `get_sources`."""
    if name in features.encoders:
        return features.encode(name, values)
    return features.encode_keys(source, values)


@dataclass(frozen=True)
class Totals:
    """For ``keys``, ascending, ``[keys, 1 + tasks]`` counts of events and of positive labels."""

    keys: np.ndarray
    counts: np.ndarray

    def look_up(self, keys: np.ndarray) -> np.ndarray:
        """Returns each key's counts, which are zeros for an unknown key and for key 0."""
        indices = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        return self.counts[indices] * ((self.keys[indices] == keys) & (keys != 0))[:, None]


@dataclass(frozen=True)
class EntityFeatureStore:
    """Encoded attributes and aggregate totals as of the end of a log. It holds no events.

    Attributes:
        ids: The users and the items, as text. The first is ``""``, whose attributes are absent.
        attributes: Columns with an entry for each user or item, by the names of `get_sources`.
            For a column of the log, each entry is the latest value.
        totals: By grouping column, for the aggregates that count all users' events.
        until: The time of the log's last event.
        nullable: The attributes that are missing in some rows of the log.
        mutable: The attributes whose value for some ID changes within the log.
        shadowed: Attributes and aggregates that share a name with an unrelated column of the log.
        input_columns: The columns of the log and the side tables, if they were recorded.
        has_delayed_rows: Whether any row of the log is later than its request's first row.
    """

    ids: dict[Level, pa.Array]
    attributes: dict[str, Column]
    totals: dict[str, Totals]
    until: int
    nullable: list[str]
    mutable: list[str]
    shadowed: list[str]
    input_columns: list[str] | None
    has_delayed_rows: bool

    @classmethod
    def from_store(cls, store: Store) -> "EntityFeatureStore":
        """Summarizes a store."""
        config, events, sources = store.config, store.events, get_sources(store.config)
        source_levels = {
            sources[name]: level
            for level in ENTITIES
            for name in getattr(config.features, level)
            if name in sources and store.levels[name] == "event" and sources[name] != config.time
        }
        attributes, nullable, mutable = {}, [], []
        for name, source in sources.items():
            if source in (config.user, config.item) or name in config.features.outcome:
                continue
            if (column := events.columns[name]).level != "event":
                attributes[name] = column
            elif level := source_levels.get(source):
                absent = encode_values(store.features, name, source, pa.nulls(1))
                attributes[name] = latest = _take_latest(store, column, absent, level)
                nullable += [name] if absent.values[0] in column.values else []
                is_constant = np.array_equal(latest.take(events.codes[level]).values, column.values)
                mutable += [] if is_constant else [name]
        return cls(
            {
                level: to_text(store.get_raw_ids(level), store.features.version)
                for level in ENTITIES
            },
            attributes,
            {column: _compute_totals(store, column) for column in _list_total_columns(config)},
            int(store.logged_times.max()),
            nullable,
            mutable,
            store.shadowed,
            store.input_columns,
            not np.array_equal(store.logged_times, events.times),
        )

    def find_entries(self, level: Level, ids: pa.Array, version: int) -> np.ndarray:
        """Returns each raw ID's entry in the attributes, which is 0 for an unknown ID."""
        return self._dictionaries[level].find(to_text(ids, version)).clip(min=0)

    def describe_time_conflict(self) -> str:
        """Returns the start of the error for a request that is not after ``until``."""
        end = np.datetime_as_string(np.datetime64(self.until, "ns"), "ms", "UTC")
        return f"the request's time is inside the training log, which ends at {end}"

    def save(self, directory: Path, *, keep_item_ids: bool = False) -> None:
        """Writes a new directory. By default, the IDs of a level with no attributes are omitted."""
        directory.mkdir()
        levels = {name: column.level for name, column in self.attributes.items()}
        for level, ids in self.ids.items():
            is_kept = level in levels.values() or (level == "item" and keep_item_ids)
            write_values(directory / f"{level}s.arrow", ids if is_kept else ids[:1])
        arrays = {
            f"{field}.{name}": np.ascontiguousarray(array)
            for name, container in (*self.attributes.items(), *self.totals.items())
            for field, array in vars(container).items()
            if isinstance(array, np.ndarray)
        }
        metadata = {
            "levels": levels,
            "until": self.until,
            "gappy": self.nullable,
            "mutable": self.mutable,
            "shadowed": self.shadowed,
            "input_columns": self.input_columns,
            "has_delayed_rows": self.has_delayed_rows,
        }
        save_file(arrays, directory / _FILE_NAME, {_METADATA_KEY: json.dumps(metadata)})

    @classmethod
    def load(cls, directory: Path, config: DataConfig) -> "EntityFeatureStore":
        """Reads what `save` wrote."""
        ids = {level: read_values(directory / f"{level}s.arrow") for level in ENTITIES}
        with safe_open(directory / _FILE_NAME, "numpy") as file:
            metadata: dict[str, Any] = json.loads(file.metadata()[_METADATA_KEY])
            # The copies don't depend on the file, which may be replaced while it is served.
            arrays = {name: file.get_tensor(name).copy() for name in file.keys()}  # noqa: SIM118
        attributes = {}
        for name, level in metadata["levels"].items():
            offsets, extra_rows = arrays.get(f"offsets.{name}"), arrays.get(f"extra_rows.{name}")
            column = Column(arrays[f"values.{name}"], offsets, level, extra_rows)
            _validate_column(name, column, len(ids[level]))
            attributes[name] = column
        totals = {
            column: Totals(arrays[f"keys.{column}"], arrays[f"counts.{column}"])
            for column in _list_total_columns(config)
        }
        return cls(
            ids,
            attributes,
            totals,
            metadata["until"],
            metadata["gappy"],
            metadata.get("mutable", []),
            metadata["shadowed"],
            metadata.get("input_columns"),
            metadata.get("has_delayed_rows", False),
        )

    @cached_property
    def _dictionaries(self) -> dict[Level, Dictionary]:
        dictionaries = {level: Dictionary() for level in self.ids}
        for level, dictionary in dictionaries.items():
            dictionary.add(self.ids[level])
        return dictionaries


def _list_total_columns(config: DataConfig) -> list[str]:
    return [str(group.column) for group in group_aggregates(config) if not group.per_user]


def _take_latest(store: Store, column: Column, absent: Column, level: Level) -> Column:
    events, entry_count = store.events, len(store.get_raw_ids(level))
    codes, latest_times = events.codes[level], np.full(entry_count, np.iinfo(np.int64).min)
    np.maximum.at(latest_times, codes, events.times)
    latest_rows = np.flatnonzero(events.times == latest_times[codes])
    # Entry 0, and any ID with no event, takes the encoding of a missing value.
    indices = np.zeros(entry_count, np.int64)
    indices[codes[latest_rows]] = 1 + np.arange(len(latest_rows))
    return Column.concatenate([absent, column.take(latest_rows)]).take(indices, level)


def _compute_totals(store: Store, source: str) -> Totals:
    events = store.events
    column = events.columns[get_key_name(source)]
    keys, groups = np.unique(column.values, return_inverse=True)
    if column.level != "event":
        groups = groups[events.codes[column.level]]
    assert events.labels is not None
    subsets = groups, *(groups[labels] for labels in events.labels.T)
    return Totals(keys, np.stack([np.bincount(rows, minlength=len(keys)) for rows in subsets], 1))


def _validate_column(name: str, column: Column, entry_count: int) -> None:
    # The kernels that gather from a column don't check its bounds.
    offsets = np.arange(entry_count + 1) if column.offsets is None else column.offsets
    if (
        len(offsets) != entry_count + 1
        or (offsets[0], offsets[-1]) != (0, len(column.values))
        or (np.diff(offsets) < 0).any()
    ):
        raise ValueError(f"the attribute {name!r} doesn't match its {entry_count} {column.level}s")
