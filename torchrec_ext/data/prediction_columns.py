"""The columns of a predictions file, as the trainer and ``predict`` write it."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa


def build_prediction_table(
    keys: Mapping[str, Any],
    tasks: Sequence[str],
    labels: Sequence[Any | None],
    scores: Sequence[Any],
    combined: Any,
) -> pa.Table:
    """Returns the key columns, each task's label and score, and with several tasks, ``score``.

    Args:
        keys: The columns that identify a row, by name.
        labels: For each task, an int8 array, or ``None`` if its labels aren't known.
        scores: For each task, an array of probabilities.
        combined: Their weighted mean.
    """
    columns = dict(keys)
    for task, task_labels, task_scores in zip(tasks, labels, scores, strict=True):
        if task_labels is not None:
            columns[f"label_{task}"] = task_labels
        columns[f"score_{task}"] = task_scores
    if len(tasks) > 1:
        columns["score"] = combined
    return pa.table(columns)
