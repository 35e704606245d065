"""Profiles a config's files: their sizes, their columns' kinds, the request column and a split."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from torchrec_ext.config.data import DataConfig
from torchrec_ext.config_generator.columns import (
    ColumnProfile,
    is_row_id,
    is_time_column,
    prefer_categories,
    profile_ids,
)
from torchrec_ext.config_generator.lists import ListProfile, ListProfiler
from torchrec_ext.config_generator.requests import find_request_column
from torchrec_ext.config_generator.sample import Sample
from torchrec_ext.config_generator.screening import screen_context, screen_side_table
from torchrec_ext.config_generator.split_choice import choose_split
from torchrec_ext.config_generator.table_profile import ColumnProfiles, profile_table
from torchrec_ext.data import parsing
from torchrec_ext.data.bursts import raise_if_bursts_leak
from torchrec_ext.data.conditions import evaluate_condition
from torchrec_ext.data.events import Level
from torchrec_ext.data.inputs import Inputs
from torchrec_ext.data.leakage import raise_if_leaking
from torchrec_ext.data.leakage_statistics import is_conclusive
from torchrec_ext.data.reader import Reader, add_error_context, find_column
from torchrec_ext.data.timestamps import DAY, TimestampParser
from torchrec_ext.errors import UserError


@dataclass(frozen=True)
class DatasetProfile:
    """Statistics of the files. All but ``row_count`` are estimates if the log is large.

    Attributes:
        columns: For each table, the profiles of its columns other than IDs and time.
        context: The log's columns that are known when a row is scored.
        request: The column of request IDs, as given or detected.
        events_per_user: The mean over rows, so that it is weighted toward active users.
        holdout_fraction: The fraction of the log for validation, and again for the test.
        is_table: See `DataConfig.is_table`.
        histories: Those that are list columns.
    """

    row_count: int
    users: ColumnProfile | None
    items: ColumnProfile | None
    columns: dict[Level, ColumnProfiles]
    context: list[str]
    request: str | None
    events_per_user: float
    day_count: float
    holdout_fraction: float
    split_by: str
    positive_rates: dict[str, float]
    is_table: bool
    histories: list[ListProfile]


def profile_dataset(
    data: DataConfig, context: Collection[str], id_lists: Sequence[str] = ()
) -> DatasetProfile:
    """Profiles the files, and rejects what training would, as far as a sample shows it.

    Args:
        context: With ``id_lists``, or with at most one of a user, an item and a time column, it
            defaults to every column that has no other use.
        id_lists: The columns that hold a history of item IDs in each row.
    """
    inputs, is_table = Inputs(data), data.is_table or bool(id_lists)
    log, required, lists = inputs.readers["event"], inputs.columns["event"], None
    if id_lists:
        log = inputs.readers["event"] = Reader(data.events, data.root or Path(), has_long_rows=True)
        lists = ListProfiler(data, log, id_lists)
    id_columns = [column for column in (data.user, data.item, data.request) if column]
    sample, profiles = profile_table(
        log, required, id_columns, data.keep, context, lists.get_columns() if lists else ()
    )
    for column in filter(None, (data.user, data.item, data.time)):
        profiles.pop(column, None)
        with add_error_context(log.path, column):
            if parsing.is_empty(sample.columns[column]).any():
                raise parsing.build_missing_value_error(column)
    if data.user:
        with add_error_context(log.path, data.user):
            parsing.validate_user_ids(sample.columns[data.user], data.user)
    if data.user and data.item and not id_lists and "time" not in data.model_fields_set:
        _raise_if_time_is_omitted(log, profiles)
    context = [_resolve_context_column(data, name, profiles) for name in context]

    time_parser, times = _read_times(data, log, sample)
    labels = {}
    for name, task in data.tasks.items():
        with add_error_context(log.path, task.column):
            values = sample.columns[task.column]
            labels[name] = evaluate_condition(task, values, allow_empty=False)
    split = data.split
    if "split" not in data.model_fields_set:
        with add_error_context(log.path):
            split = choose_split(sample, times, labels, has_times=data.time is not None)

    request = data.request
    if "request" not in data.model_fields_set and data.user and data.time:
        candidates = [name for name in sample.columns if name not in required]
        # Of equivalent columns, the first is chosen, so one that would be a feature goes last.
        candidates.sort(key=lambda name: profiles[name].kind == "numbers" or name in context)
        request = find_request_column(sample, candidates, data.user, times)
    if not is_table:
        with add_error_context(log.path):
            users = parsing.to_keys(sample.columns[str(data.user)])
            requests = parsing.to_keys(sample.columns[request]) if request else None
            raise_if_bursts_leak(data, users, times, requests, sample.fraction)

    # Training screens the exact split. The earliest rows approximate any other kind.
    train_end = int(np.quantile(times, 1 - split.validation - split.test, method="lower"))
    if split.by == "random" and data.time is None:
        train_end = int(times[-1])  # The rows may be sorted by label.
    screen = partial(screen_context, data, sample, labels=labels, is_train=times <= train_end)
    raise_if_leaking(screen({name: profiles[name] for name in context}), data)
    if is_table:
        reserved = [request, data.weight, split.column, *(t.column for t in data.tasks.values())]
        others = {n: p for n, p in profiles.items() if n not in (*reserved, *context)}
        others |= _find_unusable_columns(sample, others, screen(others))
        profiles = {name: profiles[name] for name in context} | others
        # With two of these roles, the file is probably a log, whose other columns may be outcomes.
        if id_lists or sum(map(bool, (data.user, data.item, data.time))) < 2:
            context = context or list(others)

    columns: dict[Level, ColumnProfiles] = {"event": profiles}
    attributes = _list_attributes(sample, data.item, profiles)
    for level, key in inputs.keys.items():
        table, columns[level] = profile_table(inputs.readers[level], [key], [key])
        del columns[level][key]
        leakage = screen_side_table(inputs, level, table, columns[level], time_parser, train_end)
        for name, evidence in leakage.items():
            columns[level][name] = ColumnProfile(None, f"leaks a label: {evidence}")
        if level == "item":
            attributes |= _list_attributes(table, key, columns[level])
    if lists:
        lists.assign_lists(attributes, time_parser)
        # Benchmarks number their categories, and give the columns names such as `cate`.
        for name in {name for history in lists.profiles for name in history.settings["lists"]}:
            owner = next((c for c in (columns.get("item", {}), profiles) if name in c), {})
            if name in attributes:
                owner[name] = prefer_categories(owner[name], attributes[name][1])

    return DatasetProfile(
        row_count=sample.row_count,
        users=profile_ids(sample, data.user) if data.user else None,
        items=profile_ids(sample, data.item) if data.item else None,
        columns=columns,
        context=context,
        request=request,
        events_per_user=sample.estimate_group_size(data.user) if data.user else 1,
        day_count=float(np.ptp(times) / DAY),
        holdout_fraction=split.test,
        split_by=split.by,
        positive_rates={name: float(values.mean()) for name, values in labels.items()},
        is_table=is_table,
        histories=lists.profiles if lists else [],
    )


def _raise_if_time_is_omitted(log: Reader, profiles: ColumnProfiles) -> None:
    if columns := [name for name, profile in profiles.items() if is_time_column(name, profile)]:
        raise UserError(
            f"--user and --item are given without --time, but {log.path} appears to have times in "
            f"{', '.join(map(repr, columns))}. Pass the event's time column as --time. To read the "
            "file as a plain table, with no histories or aggregates, add data.time=null."
        )


def _read_times(
    data: DataConfig, log: Reader, sample: Sample
) -> tuple[TimestampParser, np.ndarray]:
    """Returns the sample's times. Without a time column, they are the rows' approximate indices."""
    if (column := data.time) is None:
        indices = np.arange(round(sample.fraction * sample.row_count)) / sample.fraction
        return TimestampParser("nanoseconds"), indices.astype(np.int64)
    with add_error_context(log.path, column):
        chunks = (chunk[column] for _, chunk in log.iterate_batches([column]))
        parser = TimestampParser.from_config(data, chunks)
        return parser, parser.parse(sample.columns[column])


def _find_unusable_columns(
    sample: Sample, profiles: ColumnProfiles, leakage: dict[str, str]
) -> ColumnProfiles:
    """Returns a profile that omits each of a table's columns that is a row ID or leaks a label."""
    unusable = {
        name: ColumnProfile(None, f"leaks a label: {evidence}")
        for name, evidence in leakage.items()
        if is_conclusive(evidence)
    }
    for name, profile in profiles.items():
        if profile.kind in ("numbers", "ids") and is_row_id(sample, name):
            unusable[name] = ColumnProfile(None, "a row ID or a counter")
    return unusable


def _list_attributes(
    sample: Sample, id_column: str | None, profiles: ColumnProfiles
) -> dict[str, tuple[pa.Array, pa.Array]]:
    """Returns the item IDs and the values of each column that a history could have a list of."""
    return {
        name: (sample.columns[id_column], sample.columns[name])
        for name, profile in profiles.items()
        if id_column and profile.kind not in (None, "vectors")
    }


def _resolve_context_column(data: DataConfig, name: str, profiles: ColumnProfiles) -> str:
    if find_column(name, [task.column for task in data.tasks.values()]):
        raise UserError(f"--context {name} is a label, so it isn't known before the event.")
    if (column := find_column(name, profiles)) is None:
        names = ", ".join(profiles)
        raise UserError(f"--context {name} is not among the log's other columns: {names}.")
    if (profile := profiles[column]).is_invalid:
        raise UserError(f"{data.events.path}: column {column!r} contains {profile.description}.")
    return column
