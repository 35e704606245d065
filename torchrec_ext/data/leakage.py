"""Detects columns that contain the labels of the rows that they describe.

A column that only predicts a label leaves the label's sampling noise in place, however strong it
is. The screen therefore looks for missing noise, in three forms:

- The column determines the label, as a copy of it does.
- Some of its values occur only in positive rows, as those of a later outcome do.
- It determines each user's or item's number of positive rows more precisely than binomial noise
  permits, as a total or a mean over the log does, at any number of rows per user or item.

A column that only explains most of a label may be legitimate, so that evidence is inconclusive.
"""

import logging
from collections.abc import Mapping
from itertools import product
from threading import Lock

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchrec_ext.config.data import DataConfig
from torchrec_ext.data import parsing
from torchrec_ext.data.events import Level
from torchrec_ext.data.leakage_statistics import (
    LabelCounts,
    count_labels,
    estimate_noise_mean,
    find_determined_label,
    is_conclusive,
    is_underdispersed,
)
from torchrec_ext.data.reader import find_column
from torchrec_ext.errors import UserError

logger = logging.getLogger(__name__)

# A mean of a related outcome, such as a rating, is evident only where noise dominates.
_ROW_COUNT_LIMITS = (np.inf, 64)


class LeakageScreen:
    """Screens the columns of one log and its side tables. Several threads may share it.

    Args:
        labels: ``[rows]`` for each task.
        is_train: ``[rows]``, boolean.
        codes: ``[rows]`` for users and for items: each row's index in the side table's columns.
    """

    def __init__(
        self,
        labels: Mapping[str, np.ndarray],
        is_train: np.ndarray,
        codes: Mapping[Level, np.ndarray],
    ) -> None:
        self._labels, self._is_train, self._codes = labels, is_train, codes
        self._row_samples: dict[str, LabelCounts] = {}
        self._entity_screens: dict[Level, EntityScreen] = {}
        self._lock = Lock()

    def find_leakage(
        self, values: pa.Array | np.ndarray, index: np.ndarray | None = None, level: Level = "event"
    ) -> str | None:
        """Returns the evidence that a column contains a label, or ``None``. See `is_conclusive`.

        Args:
            values: A log column, or a side table's column if ``level`` is ``user`` or ``item``.
            index: For a dictionary-encoded log column, each row's index in ``values``.
        """
        if level != "event":
            return self._get_entity_screen(level).find_leakage(values)
        inconclusive_evidence = None
        for task in self._labels:
            sample = self._get_row_sample(task)
            keys = _to_sort_keys(values, sample.index if index is None else index[sample.index])
            if is_conclusive(evidence := find_determined_label(keys, sample, task)):
                return evidence
            inconclusive_evidence = inconclusive_evidence or evidence
        # A log may have a side table's column joined to it.
        for entity_level, codes in self._codes.items():
            if _is_constant_per_code(keys, codes[sample.index]):
                rows = np.zeros(codes.max() + 1, np.int64)
                rows[codes] = np.arange(len(codes)) if index is None else index
                if evidence := self.find_leakage(values.take(rows), level=entity_level):
                    return evidence
        return inconclusive_evidence

    def _get_row_sample(self, task: str) -> LabelCounts:
        with self._lock:
            if task not in self._row_samples:
                self._row_samples[task] = LabelCounts.sample_rows(
                    self._labels[task], self._is_train
                )
            return self._row_samples[task]

    def _get_entity_screen(self, level: Level) -> "EntityScreen":
        with self._lock:
            if level not in self._entity_screens:
                codes = self._codes[level]
                counts = {
                    task: count_labels(codes, labels, self._is_train, int(codes.max()) + 1)
                    for task, labels in self._labels.items()
                }
                self._entity_screens[level] = EntityScreen(level, counts)
            return self._entity_screens[level]


class EntityScreen:
    """Screens the columns of a user or item table, given `count_labels` for each task."""

    def __init__(self, level: Level, counts: Mapping[str, np.ndarray]) -> None:
        self._level = level
        counts = {task: _add_implicit_negatives(count) for task, count in counts.items()}
        # A total is most evident on the rows that it covers: the training rows or the whole log.
        self._samples = {
            task: [LabelCounts.sample_entities(part) for part in (count[:, 1], count.sum(axis=1))]
            for task, count in counts.items()
        }
        self._noise_means = {task: estimate_noise_mean(count) for task, count in counts.items()}

    def find_leakage(self, values: pa.Array | np.ndarray) -> str | None:
        """Returns the evidence that ``values``, one per entity, contain a label, or ``None``."""
        for task, (training, whole_log) in self._samples.items():
            keys = _to_sort_keys(values, training.index)
            scopes = (keys, training), (_to_sort_keys(values, whole_log.index), whole_log)
            if any(
                is_underdispersed(scope_keys, sample, self._noise_means[task], limit)
                for (scope_keys, sample), limit in product(scopes, _ROW_COUNT_LIMITS)
            ):
                return (
                    f"it matches each {self._level}'s {task!r} labels more closely than sampling "
                    "noise permits, as a total or a mean over this log does"
                )
            if is_conclusive(evidence := find_determined_label(keys, training, task)):
                return evidence
        return None


def _add_implicit_negatives(counts: np.ndarray) -> np.ndarray:
    """If every row is positive, counts all other entities' rows as an entity's negative rows."""
    negatives, positives = counts[..., 0], counts[..., 1]
    return counts if negatives.any() else np.stack([positives.sum(0) - positives, positives], -1)


def raise_if_leaking(leakage: Mapping[str, str], config: DataConfig) -> None:
    """Rejects the columns of ``leakage``, which maps to evidence, unless the config allows them.

    Inconclusive evidence is logged as a warning.
    """
    advice = (
        "Remove the feature or, for a column of the log, make it an outcome. If the values are "
        "known before each event, add the column to data.allow_leakage."
    )
    errors = []
    for name, evidence in leakage.items():
        if find_column(name, config.allow_leakage) is not None:
            continue
        if is_conclusive(evidence):
            errors.append(f"The column {name!r} leaks a label: {evidence}.")
        else:
            logger.warning("The column %r may leak a label: %s. %s", name, evidence, advice)
    if errors:
        raise UserError("\n".join([*errors, advice]))


def _to_sort_keys(values: pa.Array | np.ndarray, index: np.ndarray) -> np.ndarray:
    """Returns ``values[index]`` as finite numbers: their own if numeric, and codes otherwise."""
    if isinstance(values, np.ndarray):
        numbers = values[index].astype(np.float64)
    else:
        encoded = pc.dictionary_encode(parsing.to_strings(values.take(index)))
        codes = encoded.indices.to_numpy()
        try:
            numbers = parsing.to_numbers(encoded.dictionary)[codes]
        except UserError:
            numbers = codes.astype(np.float64)
    is_missing = np.isnan(numbers)
    return np.where(is_missing, numbers[~is_missing].min(initial=0) - 1, numbers)


def _is_constant_per_code(keys: np.ndarray, codes: np.ndarray) -> bool:
    order = np.argsort(codes)
    return not np.diff(keys[order])[np.diff(codes[order]) == 0].any()
