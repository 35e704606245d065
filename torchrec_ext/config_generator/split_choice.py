"""Chooses the split of a sampled log."""

import numpy as np

from torchrec_ext.config.data import Split
from torchrec_ext.config_generator.sample import Sample
from torchrec_ext.data.splits import SPLITS, split_by_fractions
from torchrec_ext.errors import UserError

# Fractions of the log for validation, and again for the test.
_HOLDOUT_FRACTIONS = 0.1, 0.15, 0.2, 0.25, 0.3
# These are tried first, if they still hold out this many rows.
_SMALL_HOLDOUT_FRACTIONS, _MIN_HOLDOUT_ROWS = (0.01, 0.02, 0.05), 500_000


def choose_split(
    sample: Sample, times: np.ndarray, labels: dict[str, np.ndarray], has_times: bool
) -> Split:
    """Returns the smallest holdout that gives every split both classes of every task.

    Without ``has_times``, rows that are sorted by a label are split at random.
    """
    for values in () if has_times else labels.values():
        if np.count_nonzero(np.diff(values)) == 1 < min(values.sum(), (~values).sum()):
            return Split(by="random")
    min_fraction = _MIN_HOLDOUT_ROWS / sample.row_count
    small_fractions = [value for value in _SMALL_HOLDOUT_FRACTIONS if value >= min_fraction]
    for fraction in (*small_fractions, *_HOLDOUT_FRACTIONS):
        split = Split(validation=fraction, test=fraction)
        indices = split_by_fractions(split, np.empty(0), times, np.sort(times))
        missing_classes = [
            (name, task, value)
            for task, values in labels.items()
            for index, name in enumerate(SPLITS)
            for value in (1, 0)
            if value not in values[indices == index]
        ]
        if not missing_classes:
            return split
    if sample.fraction < 1:
        return Split()  # A rare label may occur in the rows outside the sample.
    name, task, value = missing_classes[0]
    raise UserError(
        f"no split by time gives the {name} split a row where {task!r} is {value}. "
        "Check the time and label columns, or set data.split.by to user or random."
    )
