"""Finds each request's history among rows that are sorted by user and time."""

from dataclasses import dataclass, replace

import numpy as np

from torchrec_ext.config.histories import HistoryConfig
from torchrec_ext.data.assemble import Sequences
from torchrec_ext.data.events import Events, as_read_only, concat_ranges
from torchrec_ext.data.timestamps import SECOND
from torchrec_ext.ops.cpu.jit import jit_kernel


@dataclass
class HistoryIndex:
    """One history over some events.

    Attributes:
        times: ``[N]``, ascending for each user.
        filtered_rows: The rows that pass the history's ``where``, ascending, if it has one.
    """

    spec: HistoryConfig
    times: np.ndarray
    filtered_rows: np.ndarray | None = None

    def get_ranges(
        self, first: np.ndarray, last: np.ndarray, request_times: np.ndarray
    ) -> np.ndarray:
        """Returns ``[2, R]``: each history's start among the filtered rows, and its length.

        Each request's user has the rows from ``first`` up to ``last``. Only those that are
        strictly earlier than the request count.
        """
        end = search_sorted_ranges(self.times, first, last, request_times)
        if self.spec.within is not None:
            first = search_sorted_ranges(
                self.times, first, end, request_times - round(self.spec.within * SECOND)
            )
        if self.filtered_rows is not None:
            first, end = np.searchsorted(self.filtered_rows, (first, end))
        lengths = np.minimum(end - first, self.spec.max_length)
        return np.stack([end - lengths, lengths])

    def read(self, history_ranges: np.ndarray) -> Sequences:
        """Returns the rows of the histories that `get_ranges` found."""
        starts, lengths = np.ascontiguousarray(history_ranges)
        return Sequences(self.get_rows(concat_ranges(starts, lengths)), lengths)

    def get_rows(self, positions: np.ndarray) -> np.ndarray:
        """Converts positions among the filtered rows to rows."""
        return positions if self.filtered_rows is None else self.filtered_rows[positions]


class ListHistoryIndex(HistoryIndex):
    """A history from list columns. Where `HistoryIndex` takes ranges of events, it takes lists.

    Args:
        offsets: ``[lists + 1]``, the range of ``events`` of each list.
    """

    def __init__(self, spec: HistoryConfig, events: Events, offsets: np.ndarray) -> None:
        super().__init__(spec, events.times)
        self.events, self._offsets = events, offsets

    def get_ranges(
        self, first: np.ndarray, last: np.ndarray, request_times: np.ndarray
    ) -> np.ndarray:
        """See `HistoryIndex.get_ranges`. Each request has one list or none."""
        if not self.spec.times:
            request_times = np.zeros_like(request_times)
        return super().get_ranges(self._offsets[first], self._offsets[last], request_times)

    def read(self, history_ranges: np.ndarray) -> Sequences:
        """Returns the rows of ``events`` that `get_ranges` found."""
        history = super().read(history_ranges)
        return replace(history, events=self.events, has_relative_times=not self.spec.times)


def search_sorted_ranges(
    times: np.ndarray, first: np.ndarray, last: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """Returns the first row of each range whose time is at least its target, or ``last``."""
    return _bisect(as_read_only(times), first, last, targets)


@jit_kernel
def _bisect(
    times: np.ndarray, first: np.ndarray, last: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    out = np.empty(len(first), np.int64)
    for position in range(len(first)):
        low, high = first[position], last[position]
        while low < high:
            middle = (low + high) >> 1
            if times[middle] < targets[position]:
                low = middle + 1
            else:
                high = middle
        out[position] = low
    return out
