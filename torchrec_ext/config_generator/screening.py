"""Applies the leakage screen to sampled columns, before there is a store."""

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchrec_ext.config.data import DataConfig
from torchrec_ext.config.implicit import IMPLICIT_TASK
from torchrec_ext.config_generator.columns import ColumnProfile
from torchrec_ext.config_generator.sample import Sample, iterate_kept_rows
from torchrec_ext.data import parsing
from torchrec_ext.data.conditions import evaluate_condition
from torchrec_ext.data.events import ENTITIES, Level
from torchrec_ext.data.inputs import Inputs
from torchrec_ext.data.leakage import EntityScreen, LeakageScreen
from torchrec_ext.data.leakage_statistics import count_labels
from torchrec_ext.data.reader import add_error_context, find_column
from torchrec_ext.data.timestamps import TimestampParser


def screen_context(
    data: DataConfig,
    sample: Sample,
    profiles: Mapping[str, ColumnProfile],
    labels: Mapping[str, np.ndarray],
    is_train: np.ndarray,
) -> dict[str, str]:
    """Returns the evidence of leakage for each of the log's columns in ``profiles`` that has it."""
    codes = {
        level: pc.dictionary_encode(sample.columns[getattr(data, level)]).indices.to_numpy()
        for level in ENTITIES
        if getattr(data, level)
    }
    screen = LeakageScreen(labels or {IMPLICIT_TASK: np.ones_like(is_train)}, is_train, codes)
    return _collect_evidence(screen, _parse_columns(data, sample, profiles))


def screen_side_table(
    inputs: Inputs,
    level: Level,
    sample: Sample,
    profiles: Mapping[str, ColumnProfile],
    time_parser: TimestampParser,
    train_end: int,
) -> dict[str, str]:
    """Returns the evidence of leakage for each column of a side table that has it.

    This reads the log again, because a sample of its rows has noise that would hide a total.
    """
    data, ids = inputs.config, sample.columns[inputs.keys[level]]
    if not (columns := _parse_columns(data, sample, profiles)):
        return {}
    counts = {task: np.zeros((len(ids), 2, 2), np.int64) for task in data.task_names}
    row_count = 0
    for file, chunk in iterate_kept_rows(
        inputs.readers["event"], inputs.columns["event"], data.keep
    ):
        codes = pc.index_in(parsing.to_text(chunk[getattr(data, level)]), ids)
        times, row_count = row_count + np.flatnonzero(codes.is_valid()), row_count + len(chunk)
        rows, codes = chunk.filter(codes.is_valid()), codes.drop_null().to_numpy()
        if data.time:
            with add_error_context(file, data.time):
                times = time_parser.parse(parsing.to_text(rows[data.time]))
        is_train = times <= train_end
        if data.implicit:
            counts[IMPLICIT_TASK] += count_labels(codes, np.ones_like(is_train), is_train, len(ids))
        for name, task in data.tasks.items():
            with add_error_context(file, task.column):
                labels = evaluate_condition(task, rows[task.column], allow_empty=False)
            counts[name] += count_labels(codes, labels, is_train, len(ids))
    return _collect_evidence(EntityScreen(level, counts), columns)


def _parse_columns(
    data: DataConfig, sample: Sample, profiles: Mapping[str, ColumnProfile]
) -> list[tuple[str, pa.Array | np.ndarray]]:
    """Returns the values of the columns that become features and aren't exempt from the screen."""
    columns = []
    for name, profile in profiles.items():
        if profile.kind not in (None, "vectors") and find_column(name, data.allow_leakage) is None:
            values = sample.columns[name]
            if profile.kind == "numbers":
                values = parsing.to_numbers(values, profile.settings.get("decimal", "."))
            columns.append((name, values))
    return columns


def _collect_evidence(
    screen: LeakageScreen | EntityScreen, columns: Iterable[tuple[str, pa.Array | np.ndarray]]
) -> dict[str, str]:
    return {name: evidence for name, values in columns if (evidence := screen.find_leakage(values))}
