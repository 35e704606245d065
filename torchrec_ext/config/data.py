"""The ``data`` section: which files to read, and the tasks, features and histories in them.

Everything here is declarative, so loading the config of an export executes no code or SQL.
"""

import re
from datetime import datetime
from pathlib import Path
from typing import Annotated, Literal, Self
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, Field, NonNegativeInt, model_validator

from torchrec_ext.config.base import Named, OneOrMore, Section, expand_shorthand
from torchrec_ext.config.conditions import ConditionField
from torchrec_ext.config.features import (
    ActiveDaysFeature,
    AggregateFeature,
    CategoricalFeature,
    ColumnFeature,
    EmbeddingDim,
    FeatureSections,
    is_discrete,
)
from torchrec_ext.config.histories import ClusteringConfig, HistoryConfig
from torchrec_ext.config.implicit import IMPLICIT_TASK, ImplicitConfig
from torchrec_ext.config.simulator import SimulatorConfig


def _validate_time_zone(name: str) -> str:
    if not re.fullmatch(r"UTC|[+-](0\d|1[0-4]):[0-5]\d", name):
        try:
            ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            raise ValueError(
                f"unknown time zone {name!r}; expected a name such as Asia/Shanghai, "
                "or an offset such as '+08:00'"
            ) from None
    return name


class Source(Section):
    """CSV or Parquet files. The options other than ``path`` and ``key`` are for CSV.

    Attributes:
        path: A file, a directory or a glob, relative to ``data.root``.
        key: A side table's ID column, if the log names it differently.
        columns: The column names of files with no header.
        skip: The number of lines above the header.
    """

    path: str
    key: str | None = None
    separator: str | None = None
    columns: tuple[str, ...] | None = None
    encoding: Literal["utf-8", "utf-16", "latin-1"] = "utf-8"
    quote: str = '"'
    skip: NonNegativeInt | None = None


SourceField = Annotated[Source, expand_shorthand("path")]


class Split(Section):
    """How rows are divided between training, validation and test.

    Attributes:
        by: ``time`` holds out the end of the log, and ``user`` the end of each user's events.
            ``none`` holds out nothing, for a final fit, and overrides the other settings.
        validation: Its fraction of the rows. Likewise ``test``.
        validation_from: With ``test_from``, thresholds that replace the fractions of a time split.
        column: The column that the thresholds apply to, if not the time.
    """

    by: Literal["time", "user", "random", "none"] = "time"
    validation: float = Field(0.1, gt=0, lt=1)
    test: float = Field(0.1, gt=0, lt=1)
    validation_from: int | float | datetime | None = None
    test_from: int | float | datetime | None = None
    column: str | None = None
    seed: NonNegativeInt = 0

    @model_validator(mode="after")
    def _validate(self) -> Self:
        thresholds = (self.validation_from, self.test_from)
        if self.validation + self.test >= 1:
            raise ValueError("validation and test leave no rows for training")
        if self.by == "none" or (thresholds == (None, None) and self.column is None):
            return self
        if None in thresholds or self.by != "time":
            raise ValueError("thresholds need validation_from, test_from and by: time")
        if isinstance(self.validation_from, datetime) != isinstance(self.test_from, datetime):
            raise ValueError("validation_from and test_from must be two dates or two numbers")
        return self


class NeighboursConfig(Section):
    """An item ``feature`` of the ``count`` nearest rows of the request, and of the ``target``."""

    feature: str
    count: int = Field(6, gt=0, le=1024)
    target: bool = True


class Bias(Section):
    """How a row was displayed. Only training reads it."""

    position: str | None = None
    page: str | None = None
    neighbours: NeighboursConfig | None = None
    dim: EmbeddingDim = 8


class DataConfig(Section):
    """An event log, optional user and item tables, and the features and tasks to derive.

    Attributes:
        dataset: Data to download or simulate when ``root`` isn't given.
        cache: The directory of prepared stores and downloads. By default, in the user's cache.
        time: Without it, the order of the rows is the order of time.
        time_format: ``seconds``, ``milliseconds``, ``microseconds``, ``nanoseconds``,
            ``year-first``, ``day-first``, ``month-first`` or a ``strptime`` format, if the time
            column is ambiguous.
        time_zone: The zone of times that have none: an IANA name, or an offset such as ``+08:00``.
        request: The column of request IDs. A request's time is that of its earliest row.
        max_candidates: Larger requests are batched in parts.
        keep: Rows that fail any of these conditions are dropped, and counted.
        allow_leakage: Columns that are accepted although they appear to contain a label.
        implicit: It replaces ``tasks`` if every row is a positive.
        weight: The column of each row's weight in the training loss.
    """

    dataset: Literal["movielens-1m", "kuairand-pure", "kuairand-1k", "simulator"] | None = None
    simulator: SimulatorConfig = SimulatorConfig()
    root: Path | None = None
    cache: Path | None = None
    events: SourceField
    users: SourceField | None = None
    items: SourceField | None = None
    user: str | None = None
    item: str | None = None
    time: str | None = None
    time_format: str | None = None
    time_zone: Annotated[str, AfterValidator(_validate_time_zone)] = "UTC"
    request: str | None = None
    max_candidates: int = Field(128, gt=0, lt=2**31)
    keep: OneOrMore[ConditionField] = ()
    allow_leakage: OneOrMore[str] = ()
    tasks: Named[ConditionField] = {}
    implicit: ImplicitConfig | None = None
    weight: str | None = None
    split: Split = Split()
    features: FeatureSections
    histories: Named[HistoryConfig] = {}
    bias: Bias | None = None

    @property
    def task_names(self) -> tuple[str, ...]:
        """The names of the model's outputs. With ``implicit`` there is one, which has no column."""
        return tuple(self.tasks) or (IMPLICIT_TASK,)

    @property
    def list_columns(self) -> list[str]:
        """The list columns that the histories read."""
        return list(dict.fromkeys(c for h in self.histories.values() for c in h.list_columns))

    @property
    def is_table(self) -> bool:
        """Whether each row holds all of its own inputs, so that none comes from earlier rows."""
        return None in (self.user, self.item, self.time) or bool(self.list_columns)

    def get_list_features(self, history: HistoryConfig) -> dict[str, str]:
        """Returns the column of each outcome, and of each item feature that has a list."""
        return {
            name: spec.column or name
            for side, name, spec in self.features.list_entries()
            if isinstance(spec, ColumnFeature)
            and (side == "outcome" or (side == "item" and is_discrete(spec)))
            and (side == "outcome" or (spec.column or name) in history.lists)
        }

    def list_cluster_groups(self, settings: ClusteringConfig) -> list[str]:
        """Returns ``settings.by`` or its default, without names that are no column's outcome."""
        task_columns = {task.column for task in self.tasks.values()}
        return [
            name
            for name, spec in self.features.outcome.items()
            if isinstance(spec, ColumnFeature) and not getattr(spec, "separator", None)
            if (
                (spec.column or name) in task_columns
                if settings.by is None
                else name in settings.by
            )
        ]

    @model_validator(mode="after")
    def _validate(self) -> Self:
        if not (self.tasks or self.implicit):
            raise ValueError(
                "tasks must have at least one entry; if every row is a positive, set implicit: {}"
            )
        if self.implicit and (self.tasks or self.bias):
            raise ValueError(
                "implicit takes no tasks and no bias: a sampled negative has no label column, and "
                "was never displayed"
            )
        for name in self.histories:
            if name == "target" or "." in name or "__" in name:
                raise ValueError(f"the history name {name!r} is 'target' or contains '.' or '__'")
        for _, name, spec in self.features.list_entries():
            needs_task = isinstance(spec, AggregateFeature) and spec.kind != "count"
            if needs_task and self.implicit:
                raise ValueError(f"{name}.kind must be count, because implicit has no labels")
            if needs_task and getattr(spec, "task", None) not in self.tasks:
                raise ValueError(f"{name}.task must be one of {', '.join(self.tasks)}")
        categorical = {
            name: spec
            for name, spec in self.features.item.items()
            if isinstance(spec, CategoricalFeature)
        }
        if self.histories and all(spec.separator for spec in categorical.values()):
            raise ValueError("histories need a single-valued item feature, such as the item's ID")
        for name, history in self.histories.items():
            if cluster := history.cluster:
                key = f"histories.{name}.cluster"
                if unknown := sorted(set(cluster.features) - set(categorical)):
                    raise ValueError(
                        f"{key}.features must be categorical item features; got {unknown}"
                    )
                if unknown := sorted(
                    set(cluster.by or ()) - set(self.list_cluster_groups(cluster))
                ):
                    raise ValueError(
                        f"{key}.by must be single-valued outcome columns; got {unknown}"
                    )
        if self.bias and self.bias.neighbours and self.bias.neighbours.feature not in categorical:
            raise ValueError("bias.neighbours.feature must name a categorical item feature")
        return self

    @model_validator(mode="after")
    def _validate_table(self) -> Self:
        for role in "user", "item":
            if getattr(self, role) is None and (
                getattr(self, f"{role}s") or getattr(self.features, role) or self.split.by == role
            ):
                raise ValueError(
                    f"data.{role} is not set, so there can be no data.{role}s, features.{role} "
                    f"or split by {role}. Put the row's features under features.context."
                )
        if self.time is None and self.split.test_from is not None and not self.split.column:
            raise ValueError("the split's thresholds need data.time or split.column")
        if not self.is_table:
            return self
        if self.implicit:
            raise ValueError(
                "implicit needs user, item and time columns, and no history with lists; "
                "otherwise give a task (init --label)"
            )
        derived = [name for name, history in self.histories.items() if not history.lists]
        for _, name, spec in self.features.list_entries():
            derived += [name] * isinstance(spec, AggregateFeature | ActiveDaysFeature)
        if derived:
            raise ValueError(
                f"{derived[0]!r} is computed from earlier rows, which needs data.user, data.item "
                "and data.time, and no history with lists"
            )
        for name, history in self.histories.items():
            key, columns = f"histories.{name}", self.get_list_features(history).values()
            if self.item not in history.lists:
                raise ValueError(f"{key}.lists needs an entry for the column that is data.item")
            if unknown := sorted(set(history.lists) - {*columns, self.item}):
                raise ValueError(
                    f"the keys of {key}.lists must be the columns of outcomes, or of categorical "
                    f"or bucketed item features; got {unknown}"
                )
            if history.times and self.time is None:
                raise ValueError(f"{key}.times needs data.time")
        listed = {column for history in self.histories.values() for column in history.lists}
        for name, spec in self.features.outcome.items():
            if isinstance(spec, ColumnFeature) and (spec.column or name) not in listed:
                raise ValueError(f"the outcome {name!r} is in no history's lists")
        return self
