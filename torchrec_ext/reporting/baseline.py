"""The comparison of a run with its baseline, as text for both the console and the report."""

from collections.abc import Mapping
from typing import Any

type TaskMetrics = Mapping[str, Mapping[str, Any]]

HEADER = ["task", "metric", "model", "95% interval", "baseline", "model - baseline"]


def format_caption(tasks: TaskMetrics) -> str:
    """Returns the title of the comparison, which says what the baseline is."""
    if any(metrics.get("baseline", {}).get("is_constant") for metrics in tasks.values()):
        return "Test rows against a baseline: the training rate, for every row"
    return "Test rows against a baseline: each item's smoothed training rate"


def build_comparison_rows(tasks: TaskMetrics) -> list[list[str]]:
    """Returns rows under `HEADER`. A run of release 0.1.0 has none."""
    return [
        [
            task,
            name,
            f"{metrics[name]:.4f}",
            format_interval(metrics["intervals"][name], ".4f"),
            f"{metrics['baseline'][name]:.4f}",
            format_interval(gain, "+.4f"),
        ]
        for task, metrics in tasks.items()
        if "baseline" in metrics
        for name, gain in metrics["baseline"]["gain_intervals"].items()
        if metrics[name] is not None
    ]


def list_baseline_warnings(tasks: TaskMetrics) -> list[str]:
    """Returns a sentence for each task on which the model isn't significantly better."""
    return [
        f"The model does not beat the baseline on {task}: the 95% interval of its gain in "
        f"{metrics['baseline']['metric'].upper()} is not above 0."
        for task, metrics in tasks.items()
        if "baseline" in metrics and not metrics["baseline"]["is_beaten"]
    ]


def format_interval(interval: list[float] | None, number_format: str) -> str:
    """Returns an interval as text, or a dash if it is undefined."""
    return " to ".join(format(bound, number_format) for bound in interval) if interval else "-"
