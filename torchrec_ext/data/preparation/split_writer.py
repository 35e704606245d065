"""Assigns a sorted log's rows to the splits, and writes them with their labels and weights."""

import numpy as np

from torchrec_ext.config.implicit import IMPLICIT_TASK
from torchrec_ext.data import ordering, parsing
from torchrec_ext.data.array_directory import ArrayDirectory
from torchrec_ext.data.events import ENTITIES, take
from torchrec_ext.data.preparation.sorted_log import SortedLog
from torchrec_ext.data.row_keys import compute_row_keys, is_member, match_table_rows
from torchrec_ext.data.splits import (
    INHERITED,
    SPLITS,
    split_by_fractions,
    split_large_requests,
    split_new_rows,
)
from torchrec_ext.data.store import INHERITED_KEYS
from torchrec_ext.errors import UserError


class SplitWriter:
    """Writes each split's rows and requests.

    Args:
        inherited_keys: For a warm start, the sorted keys of the rows that its ancestors trained on.

    Attributes:
        is_train: After `write`, the mask of the rows that features are fitted on.
        labels: Likewise, ``[rows, tasks]``, boolean.
    """

    def __init__(
        self, log: SortedLog, arrays: ArrayDirectory, inherited_keys: np.ndarray | None
    ) -> None:
        self._log, self._arrays, self._scan = log, arrays, log.scan
        self._config, self._features = log.scan.config, log.scan.features
        self._reader = log.scan.inputs.readers["event"]
        self._inherited_keys = inherited_keys

    def write(self) -> None:
        """Writes the files, and adds each task's training rate to the scan's features."""
        config, request_offsets = self._config, self._log.request_offsets
        splits = self._assign_splits(request_offsets)
        self.is_train = (splits == 0) | (splits == INHERITED)
        task_labels = [self._log.pop("task", task) for task in config.tasks]
        if config.implicit:
            task_labels, self._features.rates[IMPLICIT_TASK] = [np.ones(len(splits), bool)], 1.0
        self.labels = np.stack(task_labels, axis=1)
        self._arrays.save("labels", self.labels)
        if config.list_columns:
            # Rows are batched together only if they have the same histories.
            requests = np.arange(len(request_offsets) - 1).repeat(np.diff(request_offsets))
            request_offsets = ordering.find_run_offsets(requests, self._log.pop("list_keys"))
        for index, split in enumerate(SPLITS):
            mask = splits == index
            rows, offsets = split_large_requests(mask, request_offsets, config.max_candidates)
            self._arrays.save(f"{split}_rows", rows)
            self._arrays.save(f"{split}_offsets", offsets)
            if config.split.by == "none" and split != "train":
                continue
            if not len(rows):
                noun = "rows" if self._inherited_keys is None else "new rows"
                raise UserError(
                    f"{self._reader.path}: the {split} split has no {noun}; change data.split"
                )
            for labels, (task, condition) in zip(task_labels, config.tasks.items(), strict=False):
                rate = np.count_nonzero(labels & mask) / len(rows)
                self._features.rates.setdefault(task, rate)
                if rate in (0, 1):
                    raise UserError(
                        f"{self._reader.path}: column {condition.column!r}: all {len(rows):,} "
                        f"rows of the {split} split have the label {rate:.0f}; change "
                        f"data.tasks.{task} or data.split"
                    )
        if config.weight:
            self._write_weights()

    def _assign_splits(self, request_offsets: np.ndarray) -> np.ndarray:
        """Returns each row's index in ``SPLITS``, or ``INHERITED``."""
        config, order, is_new = self._config, self._log.order, self._find_new_rows()
        if ("split",) in self._scan:
            splits = self._log.pop("split")
            if config.request and self._scan.version > 1:
                # A request that straddles a threshold stays whole, in its earliest row's split.
                splits = np.minimum.reduceat(splits, request_offsets[:-1])
                splits = splits.repeat(np.diff(request_offsets))
            return splits if is_new is None else np.where(is_new, splits, np.uint8(INHERITED))
        if is_new is None:
            return split_by_fractions(config.split, order.users, order.times, order.times_ascending)
        return split_new_rows(config.split, order.users, order.times, is_new)

    def _find_new_rows(self) -> np.ndarray | None:
        """For a warm start, returns the mask of the rows that no ancestor trained on."""
        if self._inherited_keys is None:
            return None
        self._arrays.save(INHERITED_KEYS, self._inherited_keys)
        is_new = ~self._match_rows(self._inherited_keys)
        if not is_new.any():
            raise UserError(
                f"{self._reader.path}: all {len(is_new):,} rows have been trained on already, so a "
                "warm start has no new rows"
            )
        rows = self._arrays.save("inherited_rows", np.flatnonzero(~is_new))
        self._log.notes.append(
            f"{len(rows):,} rows have been trained on already, and are in no split"
        )
        if (missing_count := len(self._inherited_keys) - len(rows)) > 0:
            self._log.notes.append(
                f"{missing_count:,} rows that were trained on are no longer in the log, so they "
                "are in no history or aggregate"
            )
        return is_new

    def _match_rows(self, sorted_keys: np.ndarray) -> np.ndarray:
        log = self._log
        if log.value_keys is not None:
            return match_table_rows(log.value_keys, self._scan.file_starts, sorted_keys)[
                log.order.rows
            ]
        users, items = (
            take(parsing.to_keys(log.ids[level], self._scan.version), log.codes[level])
            for level in ENTITIES
        )
        return is_member(compute_row_keys(users, items, log.logged_times), sorted_keys)

    def _write_weights(self) -> None:
        """Writes the row weights, scaled so that their mean over the training rows is 1."""
        weights = self._log.pop("weight")
        if not 0 < (mean := weights.mean(where=self.is_train)) < np.inf:
            raise UserError(
                f"{self._reader.path}: column {self._config.weight!r}: the training rows' mean "
                f"weight is {mean}; expected a finite number above 0"
            )
        self._arrays.save("weights", (weights / mean).astype(np.float32))
