"""Tables of metrics for the terminal."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from torchrec_ext.reporting import baseline, catalogue
from torchrec_ext.reporting.baseline import TaskMetrics

MAIN_METRICS = "auc", "gauc", "logloss", "calibration"


def create_console(is_quiet: bool = False) -> Console:
    """Returns a console that prints users' text as it is, and never as markup."""
    return Console(quiet=is_quiet, markup=False, highlight=False)


def print_evaluation(models: Sequence[Path], results: Sequence[TaskMetrics], as_json: bool) -> None:
    """Prints what `evaluate_models` returned."""
    console = create_console()
    if as_json:
        pairs = zip(models, results, strict=True)
        print(json.dumps([{"model": str(path), "tasks": tasks} for path, tasks in pairs], indent=2))
    elif len(models) == 1:
        console.print(build_metrics_table({"input": results[0]}))
    else:
        for task, metrics in results[0].items():
            console.print(f"{task}, on {metrics['rows']:,} held-out rows:")
            console.print(_build_comparison_table(models, [result[task] for result in results]))
        for caption, _ in catalogue.iterate_catalogue_tables({"input": results[0]}):
            console.print(f"{caption}.")


def build_metrics_table(splits: Mapping[str, TaskMetrics]) -> Group:
    """Builds a table of each split's and task's main metrics, and any baseline comparison."""
    table = Table("split", "task", *MAIN_METRICS, "rows", "positives", box=None)
    for split, tasks in splits.items():
        for task, metrics in tasks.items():
            values = ("-" if metrics[n] is None else f"{metrics[n]:.4f}" for n in MAIN_METRICS)
            counts = (f"{metrics[name]:,}" for name in ("rows", "positives"))
            table.add_row(split, Text(task), *values, *counts)
    parts: list[RenderableType] = [table]
    test = splits.get("test", {})
    if rows := baseline.build_comparison_rows(test):
        parts += _build_captioned_table(baseline.format_caption(test), baseline.HEADER, rows)
    for caption, rows in catalogue.iterate_catalogue_tables(splits):
        parts += _build_captioned_table(caption, catalogue.HEADER, rows)
    return Group(*parts, *map(Text, baseline.list_baseline_warnings(test)))


def _build_captioned_table(
    caption: str, header: list[str], rows: list[list[str]]
) -> list[RenderableType]:
    table = Table(*header, box=None)
    for row in rows:
        table.add_row(*map(Text, row))
    return [Text(f"\n{caption}."), table]


def _build_comparison_table(models: Sequence[Path], results: Sequence[Mapping[str, Any]]) -> Table:
    """``results`` has each model's metrics for one task."""
    table = Table("metric", "model", "value", "difference", "95% interval", "verdict", box=None)
    for column in table.columns:
        column.no_wrap, column.overflow = column.header != "model", "fold"
    for name in results[-1]["differences"]:
        for path, metrics in zip(models, results, strict=True):
            value = metrics[name] if name in metrics else metrics["catalogue"]["model"][name]
            values = [name, str(path), f"{value:.4f}"]
            if difference := metrics.get("differences", {}).get(name):
                interval = baseline.format_interval(difference["interval"], "+.4f")
                values += [f"{difference['value']:+.4f}", interval, difference["verdict"]]
            table.add_row(*map(Text, values))
    return table
