"""Assigns rows to the training, validation and test splits."""

import numpy as np

from torchrec_ext.config.data import Split
from torchrec_ext.data.events import as_read_only
from torchrec_ext.data.ordering import find_run_offsets, get_index_type
from torchrec_ext.ops.cpu.jit import jit_kernel

SPLITS = ("train", "validation", "test")
# In place of an index in `SPLITS`, this marks a row that an ancestor of a warm start trained on.
INHERITED = len(SPLITS)


def split_by_fractions(
    split: Split, users: np.ndarray, times: np.ndarray, sorted_times: np.ndarray
) -> np.ndarray:
    """Returns each row's index in ``SPLITS``, for rows that are sorted by user and time.

    A row's split follows from the fraction of the rows that are strictly earlier, in the whole log
    or among its user's, so simultaneous rows stay together.
    """
    if split.by == "none":
        return np.zeros(len(times), np.uint8)
    bounds = [1 - split.validation - split.test, 1 - split.test]
    counts = [int(_count_rows_below(bound, len(times))) for bound in bounds]
    if split.by == "random":
        sizes = np.diff([0, *counts, len(times)])
        return np.random.default_rng(split.seed).permutation(
            np.arange(3, dtype=np.uint8).repeat(sizes)
        )
    if split.by == "time":
        train_end, validation_end = (sorted_times[count - 1] for count in counts)
        return (times > train_end).astype(np.uint8) + (times > validation_end)

    offsets = find_run_offsets(users)
    sizes = np.diff(offsets)
    splits = np.zeros(len(times), np.uint8)
    for bound in bounds:
        splits += times > times[offsets[:-1] + _count_rows_below(bound, sizes) - 1].repeat(sizes)
    return splits


def split_new_rows(
    split: Split, users: np.ndarray, times: np.ndarray, is_new: np.ndarray
) -> np.ndarray:
    """Applies `split_by_fractions` to the rows of ``is_new``. The others are ``INHERITED``.

    Fractions of the whole log would hold out more of the latest days the longer it grows.
    """
    splits, times = np.full(len(is_new), INHERITED, np.uint8), times[is_new]
    splits[is_new] = split_by_fractions(split, users[is_new], times, np.sort(times))
    return splits


def _count_rows_below(fraction: float, rows: np.ndarray | int) -> np.ndarray:
    """Returns how many indices in ``range(rows)`` are below ``fraction * rows``."""
    return np.ceil(np.round(fraction * rows, 6)).astype(np.int64).clip(min=1)


def split_large_requests(
    mask: np.ndarray, request_offsets: np.ndarray, max_candidates: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows of ``mask`` and their requests' offsets, with large requests split.

    Args:
        mask: ``[rows]``, boolean.
        request_offsets: ``[requests + 1]``, the offsets of the requests among all rows.
    """
    rows = np.empty(np.count_nonzero(mask), get_index_type(len(mask)))
    offsets = np.empty(len(rows) + 1, rows.dtype)
    part_count = _split_requests(mask, as_read_only(request_offsets), max_candidates, rows, offsets)
    return rows, offsets[: part_count + 1]


@jit_kernel
def _split_requests(
    mask: np.ndarray,
    request_offsets: np.ndarray,
    max_candidates: int,
    rows: np.ndarray,
    offsets: np.ndarray,
) -> int:
    row_count = part_count = 0
    for request in range(len(request_offsets) - 1):
        capacity = 0
        for row in range(request_offsets[request], request_offsets[request + 1]):
            if mask[row]:
                if not capacity:
                    offsets[part_count], part_count, capacity = (
                        row_count,
                        part_count + 1,
                        max_candidates,
                    )
                rows[row_count], row_count, capacity = row, row_count + 1, capacity - 1
    offsets[part_count] = row_count
    return part_count
