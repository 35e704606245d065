"""The sections that every run has. They come from its config, metrics and plan."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes

from torchrec_ext.config.data import DataConfig
from torchrec_ext.reporting import baseline, catalogue
from torchrec_ext.reporting.charts import REFERENCE_LINE_STYLE, render_chart
from torchrec_ext.reporting.page import Chart, ReportTable, Section, write_page

Json = dict[str, Any]

_METRICS = {
    "auc": "AUC",
    "gauc": "GAUC",
    "logloss": "log loss",
    "calibration": "calibration",
    "rows": "rows",
    "positives": "positives",
}
_SLICES = {"user_activity": "user", "item_popularity": "item"}


def write_report(
    path: Path,
    metrics_path: Path,
    plan_path: Path,
    data: DataConfig,
    explanations: Sequence[Section] = (),
) -> None:
    """Writes a finished run's report to ``path``, titled with the name of its directory."""
    metrics, plan = (json.loads(file.read_bytes()) for file in (metrics_path, plan_path))
    sections = [
        _build_results_section(metrics, data),
        *explanations,
        _build_learning_curve_section(metrics),
        _build_calibration_section(metrics),
        _build_slice_section(metrics),
        _build_hit_rate_section(metrics),
        _build_placement_section(plan),
    ]
    write_page(path, path.parent.resolve().name, sections)


def _build_results_section(metrics: Json, data: DataConfig) -> Section:
    if not metrics["test"]:
        table = ReportTable("Training", ["steps"], [[metrics["steps"]]])
        return Section("Results", "A final fit trains on every row, so it has no metrics.", [table])
    group = "user" if data.user else "request" if data.request else None
    names = {key: name for key, name in _METRICS.items() if group or key != "gauc"}
    rows = [
        [split.replace("_", " "), task, *map(result.get, names)]
        for split in ("validation", "test", "test_without_ids")
        for task, result in metrics.get(split, {}).items()
    ]
    text = f"The best checkpoint, from step {metrics['best_step']:,} of {metrics['steps']:,}."
    text += f" GAUC is the AUC within each {group}." if group else ""
    text += " Calibration is the mean score over the mean label."
    if data.implicit:
        text += f" Each logged row is a positive, with {data.implicit.negatives} sampled negatives."
    if data.dataset == "simulator":
        text += " The data is simulated."
    tables = [ReportTable("Metrics", ["split", "task", *names.values()], rows)]
    if comparison := baseline.build_comparison_rows(metrics["test"]):
        tables.append(
            ReportTable(baseline.format_caption(metrics["test"]), baseline.HEADER, comparison)
        )
    for caption, catalogue_rows in catalogue.iterate_catalogue_tables(metrics):
        tables.append(ReportTable(caption, catalogue.HEADER, catalogue_rows))
    return Section(
        "Results", " ".join([*baseline.list_baseline_warnings(metrics["test"]), text]), tables
    )


def _build_learning_curve_section(metrics: Json) -> Section:
    if not (validations := metrics["curves"]["validations"]):
        return Section("Learning curves", "", [])
    epochs = [validation["epoch"] for validation in validations]
    best_epoch = next(v["epoch"] for v in validations if v["step"] == metrics["best_step"])

    def render_curves(caption: str, y: str, lines: dict[str, list[float]]) -> Chart:
        def draw(axes: Axes) -> None:
            for label, values in lines.items():
                axes.plot(epochs, values, "o-", label=label if len(lines) > 1 else None)
            axes.axvline(best_epoch, **REFERENCE_LINE_STYLE)

        return render_chart(caption, "epoch", y, draw)

    charts = [render_curves("Training", "loss", {"loss": [v["train_loss"] for v in validations]})]
    for task in metrics["test"]:
        lines = {
            _METRICS[name]: [v["tasks"][task].get(name) for v in validations] for name in _METRICS
        }
        for y, names in ("AUC", ("AUC", "GAUC")), ("log loss", ("log loss",)):
            defined = {n: lines[n] for n in names if any(v is not None for v in lines[n])}
            charts.append(render_curves(f"Validation {y} of {task}", y, defined))
    return Section("Learning curves", "The dashed line marks the best checkpoint.", charts)


def _build_calibration_section(metrics: Json) -> Section:
    def render_reliability(task: str, curve: Json) -> Chart:
        def draw(axes: Axes) -> None:
            maximum = max(*curve["score"], *curve["label"])
            axes.plot([0, maximum], [0, maximum], **REFERENCE_LINE_STYLE)
            axes.plot(curve["score"], curve["label"], "o-")

        return render_chart(task, "mean score", "fraction of positive rows", draw)

    return Section(
        "Calibration",
        "Test rows in groups of equal size, by score. True probabilities lie on the dashed line.",
        [render_reliability(*entry) for entry in metrics["curves"]["calibration"].items()],
    )


def _build_slice_section(metrics: Json) -> Section:
    tables = [
        ReportTable(
            f"{task}, by {side}",
            ["earlier events", *_METRICS.values()],
            [
                [bucket, *map(result.get, _METRICS)]
                for bucket, result in results["slices"][key].items()
                if result["rows"]
            ],
        )
        for task, results in metrics["test"].items()
        for key, side in _SLICES.items()
        if key in results["slices"]
    ]
    text = "Test rows, by how many events their user or their item had before."
    return Section("Metrics by slice", text, tables)


def _build_hit_rate_section(metrics: Json) -> Section:
    def render_hit_rates(name: str, rates: list[list[float]]) -> Chart:
        def draw(axes: Axes) -> None:
            axes.plot(*zip(*rates, strict=True), "o-")
            axes.set_ylim(0, 1.05)

        return render_chart(
            f"{name}: mean {metrics['hit_rate'][name]:.3f}", "step", "hit rate", draw
        )

    return Section(
        "Hit rate",
        "The fraction of the attention's exact top events that the search found in training. "
        "For TWIN, misses come from stale or rounded keys in the key table.",
        [render_hit_rates(*entry) for entry in metrics["curves"]["hit_rates"].items()],
    )


def _build_placement_section(plan: Json) -> Section:
    rows: list[list[Any]] = [
        [
            name,
            *table["shape"],
            table["sharding_type"].replace("_", " "),
            table["compute_kernel"],
            ", ".join(map(str, table["ranks"])),
        ]
        for module in plan["modules"].values()
        for name, table in module["tables"].items()
    ]
    rows.sort(key=lambda row: -row[1] * row[2])
    header = ["table", "rows", "width", "sharding", "kernel", "ranks"]
    return Section(
        "Table placement",
        f"The sharding plan for {plan['world_size']} rank(s), largest table first.",
        [ReportTable("Embedding tables", header, rows)] if rows else [],
    )
