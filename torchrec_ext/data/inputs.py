"""The files of a config, and which of them each column is read from."""

import os
from pathlib import Path

import pyarrow as pa

from torchrec_ext.config.data import DataConfig
from torchrec_ext.config.features import (
    AggregateFeature,
    ColumnFeature,
    Feature,
    NumericFeature,
    VectorFeature,
)
from torchrec_ext.data.aggregates import get_grouping
from torchrec_ext.data.events import ENTITIES, Level
from torchrec_ext.data.parsing import extract_group
from torchrec_ext.data.public import locate
from torchrec_ext.data.reader import Reader, add_error_context, find_column
from torchrec_ext.errors import UserError

POSITION, PAGE = "bias_position", "bias_page"

_DISPLAY_BUCKETS = 256
_SEARCH_ORDER: dict[str, tuple[Level, ...]] = {"user": ("user", "event"), "item": ("item", "event")}
_DEFAULT_SEARCH_ORDER: tuple[Level, ...] = ("event", "item", "user")


def get_cache_directory(config: DataConfig) -> Path:
    """Returns the directory of stores and downloads."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return (config.cache or home / "torchrec-ext").expanduser()


def list_features(config: DataConfig) -> list[tuple[str, str, Feature]]:
    """Returns each feature's side, name and settings. Position and page have the side ``bias``."""
    entries = config.features.list_entries()
    if bias := config.bias:
        for name, column in ((POSITION, bias.position), (PAGE, bias.page)):
            if column:
                spec = NumericFeature(column=column, buckets=_DISPLAY_BUCKETS, dim=bias.dim)
                entries.append(("bias", name, spec))
    return entries


def list_row_features(config: DataConfig) -> list[tuple[str, str, Feature]]:
    """Returns `list_features` without the outcomes that only list columns provide."""
    return [
        entry for entry in list_features(config) if entry[0] != "outcome" or not config.is_table
    ]


def get_source_column(config: DataConfig, side: str, name: str, spec: Feature) -> str | None:
    """Returns the column that a feature reads or groups by, if any."""
    if isinstance(spec, AggregateFeature):
        return get_grouping(config, side, spec).column
    return spec.column or name if isinstance(spec, ColumnFeature) else None


class Inputs:
    """Finds a config's files and validates their headers, without a pass over the rows.

    Attributes:
        readers: The log, as the level ``event``, and any side tables.
        keys: The ID column of each side table.
        levels: For each feature that reads or groups by a column, the table of that column.
        columns: The columns to read at each level.
        duplicated_columns: Side-table columns of which every file of the log has a namesake.
    """

    def __init__(self, config: DataConfig) -> None:
        self.config = config
        if config.root is None and config.dataset:
            root = locate(config.dataset, config.simulator, get_cache_directory(config))
        else:
            root = (config.root or Path()).expanduser()
        log = Reader(config.events, root, has_long_rows=bool(config.list_columns))
        self.readers: dict[Level, Reader] = {"event": log}
        self.keys: dict[Level, str] = {}
        for level in ENTITIES:
            if source := getattr(config, f"{level}s"):
                specs = getattr(config.features, level).values()
                has_vectors = any(isinstance(spec, VectorFeature) for spec in specs)
                self.readers[level] = Reader(source, root, has_long_rows=has_vectors)
                self.keys[level] = source.key or getattr(config, level)

        self.levels: dict[str, Level] = {}
        self.columns: dict[Level, list[str]] = {"event": []}
        self.duplicated_columns: set[str] = set()
        for level, key in self.keys.items():
            self._add_column(level, key, f"data.{level}s.key")
        for setting, column in self._list_log_columns():
            self._add_column("event", column, f"data.{setting}")
        for side, name, spec in list_row_features(config):
            self._add_feature(side, name, spec)

    def list_column_names(self) -> list[str]:
        """Returns the names of all columns of all files, whether they are read or not."""
        return sorted({name for reader in self.readers.values() for name in reader.list_columns()})

    def validate_aggregate_keys(self) -> None:
        """Raises ``UserError`` if an aggregate's key isn't declared as known before the event."""
        config = self.config
        roles = config.user, config.item, config.time, config.request
        known_columns = [*filter(None, roles), *config.allow_leakage]
        for side, name, spec in list_features(config):
            if (
                isinstance(spec, ColumnFeature)
                and side != "outcome"
                and self.levels[name] == "event"
            ):
                known_columns.append(spec.column or name)
        for side, name, spec in list_features(config):
            if isinstance(spec, AggregateFeature) and self.levels.get(name) == "event":
                column = str(get_source_column(config, side, name, spec))
                if not find_column(column, known_columns):
                    raise UserError(
                        f"data.features.{side}.{name} is grouped by the log's column {column!r}, "
                        "which counts as an outcome because no user, item or context feature reads "
                        f"it. Group by another column or, if {column!r} is known before the event, "
                        "add it to data.features.context or data.allow_leakage."
                    )

    def _list_log_columns(self) -> list[tuple[str, str]]:
        config = self.config
        columns = [(key, getattr(config, key)) for key in ("user", "item", "time", "request")]
        columns += [("split.column", config.split.column), ("weight", config.weight)]
        columns += [("keep", condition.column) for condition in config.keep]
        columns += [(f"tasks.{name}", task.column) for name, task in config.tasks.items()]
        for name, history in config.histories.items():
            columns.append((f"histories.{name}.where", history.where and history.where.column))
            columns += [(f"histories.{name}", column) for column in history.list_columns]
        return [(setting, column) for setting, column in columns if column]

    def _add_feature(self, side: str, name: str, spec: Feature) -> None:
        config = self.config
        if (column := get_source_column(config, side, name, spec)) is None:
            return
        setting = "data.bias" if side == "bias" else f"data.features.{side}.{name}"
        order = _DEFAULT_SEARCH_ORDER
        if isinstance(spec, ColumnFeature):
            order = _SEARCH_ORDER.get(side, order)
            with add_error_context(setting):
                extract_group(spec, pa.array([""]))
        if column in (config.user, config.item) or side == "bias":
            order = ("event",)
        searched = [level for level in order if level in self.readers]
        level = next(
            (level for level in searched if self.readers[level].has_column(column)), searched[0]
        )
        labels = [task.column for task in config.tasks.values()]
        if level == "event" and side != "outcome" and find_column(column, labels):
            raise UserError(
                f"{setting} reads {column!r}, which gives a task its label. "
                "Move it to data.features.outcome, where only later requests see it."
            )
        self._add_column(level, column, setting)
        self.levels[name] = level
        log = self.readers["event"]
        if level != "event" and column != config.time and log.is_in_every_file(column):
            self._add_column("event", column, setting)
            self.duplicated_columns.add(column)

    def _add_column(self, level: Level, column: str, setting: str) -> None:
        with add_error_context(setting):
            self.readers[level].require_column(column)
        if column not in self.columns.setdefault(level, []):
            self.columns[level].append(column)
