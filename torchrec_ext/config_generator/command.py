"""The ``init`` command: from the names of a log's files and columns to a config file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchrec_ext.artifacts import check_output_path, write_text
from torchrec_ext.config.implicit import ImplicitConfig
from torchrec_ext.config.loading import apply_overrides, parse_config
from torchrec_ext.config.run import Config
from torchrec_ext.config_generator.builder import ConfigBuilder, ModelName, NumberEncoding, Settings
from torchrec_ext.config_generator.headerless import name_columns, resolve_column
from torchrec_ext.config_generator.layout import format_comment, format_settings
from torchrec_ext.config_generator.profile import DatasetProfile, profile_dataset
from torchrec_ext.data.inputs import Inputs
from torchrec_ext.data.reader import Reader
from torchrec_ext.errors import UserError

# Overrides of these sections apply after `ConfigBuilder` has generated them.
_GENERATED_KEYS = "data.features", "data.histories", "data.bias", "model", "train", "sharding"


def init(
    events: Path,
    out: Path,
    *,
    user: str | None = None,
    item: str | None = None,
    time: str | None = None,
    labels: Sequence[str],
    request: str | None = None,
    context: Sequence[str] = (),
    histories: Sequence[str] = (),
    numbers: NumberEncoding = "buckets",
    users: Path | None = None,
    items: Path | None = None,
    model: ModelName | None = None,
    adaf2m2: bool = False,
    overrides: Sequence[str] = (),
    overwrite: bool = False,
) -> str:
    """Writes a config for the log to ``out``, and returns its text.

    Args:
        request: The column of request IDs. By default, it is detected from the data.
        context: The log's columns that are known when a row is scored. The others are outcomes.
            It defaults to all columns with ``histories``, or with at most one of ``user``,
            ``item`` and ``time``.
        histories: The columns that hold a list of earlier items' IDs in each row.
        numbers: The encoding of the context's numbers.
        model: By default TWIN, or AutoInt if there is no history.
        overrides: ``KEY=VALUE`` settings, which apply to reading the files and go into the config.
    """
    check_output_path(out, overwrite)
    data = _make_sources({"events": events, "users": users, "items": items})
    input_overrides = [text for text in overrides if not text.startswith(_GENERATED_KEYS)]
    roles = {"user": user, "item": item, "time": time, "request": request}
    roles = {role: column for role, column in roles.items() if column}
    if columns := name_columns(
        _open_log(data, input_overrides, out), labels, map(str, roles.values())
    ):
        data["events"]["columns"] = columns
        roles = {role: resolve_column(str(column)) for role, column in roles.items()}
        labels, context, histories = (
            [*map(resolve_column, c)] for c in (labels, context, histories)
        )
    data |= roles | {"features": {}}
    if labels or any(text.startswith("data.tasks") for text in overrides):
        data["tasks"] = {label: {"column": label} for label in labels}
    else:
        data["implicit"] = {"negatives": ImplicitConfig().negatives}
    data_config = parse_config(apply_overrides({"data": data}, input_overrides), out).data

    if data_config.is_table and not histories and model not in (None, "autoint"):
        raise UserError(f"--model {model} needs --user, --item and --time, or else --history.")
    if histories and model == "autoint":
        raise UserError(
            "--model autoint reads no history. Omit --history, or choose another model."
        )
    model = model or ("autoint" if data_config.is_table and not histories else "twin")

    profile = profile_dataset(data_config, context, histories)
    builder = ConfigBuilder(data_config, profile, model, adaf2m2, numbers)
    data["request"] = profile.request
    if "split" not in data_config.model_fields_set:
        fraction = profile.holdout_fraction
        data["split"] = {"by": profile.split_by, "validation": fraction, "test": fraction}
    settings = builder.settings | {"data": data | builder.settings["data"]}
    config = parse_config(apply_overrides(settings, overrides), out)
    Inputs(config.data).validate_aggregate_keys()

    text = _format_config(config, profile, builder, out)
    try:
        write_text(out, text, overwrite=overwrite)
    except OSError as error:
        raise UserError(f"Can't write {out}: {error.strerror}.") from None
    return text


def _make_sources(paths: dict[str, Path | None]) -> Settings:
    """Returns the deepest directory that contains all the paths or globs, and each one in it."""
    parts = {}
    for name, path in paths.items():
        if path is not None:
            path = path.expanduser().absolute()
            directory = next((parent for parent in path.parents if parent.is_dir()), path)
            parts[name] = directory.resolve(), path.relative_to(directory)
    root = os.path.commonpath([directory for directory, _ in parts.values()])
    return {"root": root} | {
        name: {"path": str((directory / suffix).relative_to(root))}
        for name, (directory, suffix) in parts.items()
    }


def _open_log(sources: Settings, overrides: Sequence[str], out: Path) -> Reader:
    """Opens the log before its columns have roles, with any overrides of its file settings."""
    data = {key: sources[key] for key in ("root", "events")}
    data |= {"tasks": {"label": "label"}, "features": {}}
    overrides = [text for text in overrides if text.startswith(("data.events", "data.root"))]
    config = parse_config(apply_overrides({"data": data}, overrides), out).data
    return Reader(config.events, config.root or Path())


def _format_config(
    config: Config, profile: DatasetProfile, builder: ConfigBuilder, out: Path
) -> str:
    settings = _normalize_kinds(
        config.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    )
    data = settings["data"]
    data["root"] = os.path.relpath(data["root"], out.resolve().parent)
    rates, event_count = profile.positive_rates, profile.events_per_user
    comments: dict[tuple[str, ...], str] = {
        **builder.comments,
        ("data", "root"): "relative to this file",
        ("data", "request"): "the rows of a request never enter each other's inputs",
        ("data", "implicit"): "there is no --label, so every row is a positive",
        ("data", "features", "dim"): "the default embedding dimension",
        ("data", "features", "context"): "known when a row is scored",
        ("data", "features", "outcome"): "visible only in the histories of later requests",
        ("data", "histories"): f"a row's user has {event_count:,.0f} events on average",
        ("train", "epochs"): "at most: training stops when the validation AUC stops improving",
        ("train", "validations_per_epoch"): "the best checkpoint is the one that is tested",
        **{("data", "tasks", task): f"{rate:.1%} positive" for task, rate in rates.items()},
    }
    lines = [
        f"From `torchrec-ext init`, for {profile.row_count:,} events over "
        f"{profile.day_count:,.1f} days.",
        "Counts, rates and active days are computed from strictly earlier requests.",
    ]
    if profile.is_table:
        del comments["data", "histories"]
        comments["data", "features", "outcome"] = "of the histories' events"
        lines = [
            f"From `torchrec-ext init`, for a table of {profile.row_count:,} rows.",
            "Remove any feature whose value isn't known before the row's label is.",
        ]
    if config.data.time is None and config.data.split.by == "time":
        comments["data", "split"] = "there is no time column, so the last rows are held out"
    lines += [
        *(["Omitted columns:"] if builder.omitted_columns else []),
        *(f"  {line}" for line in builder.omitted_columns),
    ]
    header = "".join(f"{format_comment(line)}\n" for line in lines)
    return header + format_settings(settings, comments)


def _normalize_kinds(settings: Any) -> Any:
    """Moves each ``kind`` to the front of its mapping, and drops the default one."""
    if not isinstance(settings, dict):
        return settings
    entries = sorted(settings.items(), key=lambda entry: entry[0] != "kind")
    return {
        key: _normalize_kinds(value)
        for key, value in entries
        if (key, value) != ("kind", "categorical")
    }
