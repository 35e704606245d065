"""Encoded events as plain arrays, in memory or mapped from a store, and gathers from them."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from torchrec_ext.ops.cpu import simd
from torchrec_ext.ops.cpu.jit import jit_kernel

type Level = Literal["event", "user", "item"]
ENTITIES: tuple[Level, ...] = ("user", "item")

PREFETCH_DISTANCE = 48


@dataclass(frozen=True)
class Column:
    """One encoded feature, with an entry per event, per user or per item.

    Attributes:
        values: int32 IDs or float32 numbers.
        offsets: ``[entries + 1]``, int64, if an entry is a bag of IDs.
        extra_rows: For a vector feature, any vectors that its table lacks. The negative ID ``~k``
            denotes vector ``k``.
    """

    values: np.ndarray
    offsets: np.ndarray | None = None
    level: Level = "event"
    extra_rows: np.ndarray | None = None

    def get_lengths(self, index: np.ndarray) -> np.ndarray:
        """Returns the number of IDs in each of the entries ``index``."""
        if self.offsets is None:
            return np.ones(len(index), np.int64)
        return _get_bag_lengths(as_read_only(self.offsets), index)

    def gather(self, index: np.ndarray, out: np.ndarray) -> None:
        """Writes the IDs of the entries ``index`` end to end into ``out``."""
        if self.offsets is None:
            _gather(as_read_only(self.values), as_read_only(index), out)
        else:
            _gather_bags(as_read_only(self.values), as_read_only(self.offsets), index, out)

    def take(self, index: np.ndarray, level: Level = "event") -> "Column":
        """Returns the entries ``index`` as a new column."""
        if self.offsets is None:
            return Column(take(self.values, index), None, level, self.extra_rows)
        index = index.astype(np.int64, copy=False)
        offsets = to_offsets(self.get_lengths(index))
        values = np.empty(offsets[-1], self.values.dtype)
        self.gather(index, values)
        return Column(values, offsets, level)

    @staticmethod
    def concatenate(columns: list["Column"]) -> "Column":
        """Returns one column with the entries of all ``columns``."""
        lengths = [np.diff(column.offsets) for column in columns if column.offsets is not None]
        offsets = to_offsets(np.concatenate(lengths)) if lengths else None
        parts, extra_rows = [], list[np.ndarray]()
        for column in columns:
            values = column.values
            if column.extra_rows is not None:
                values = np.where(values < 0, values - sum(map(len, extra_rows)), values)
                extra_rows.append(column.extra_rows)
            parts.append(values)
        merged_rows = np.concatenate(extra_rows) if extra_rows else None
        return Column(np.concatenate(parts), offsets, extra_rows=merged_rows)


@dataclass(frozen=True)
class Events:
    """Past events and candidates, each a row.

    Attributes:
        times: ``[N]``, int64 nanoseconds.
        columns: The features, by name.
        codes: For the levels ``user`` and ``item``, if a column uses them, each row's int32 entry.
        labels: ``[N, tasks]``, if known.
    """

    times: np.ndarray
    columns: dict[str, Column]
    codes: dict[Level, np.ndarray] = field(default_factory=dict)
    labels: np.ndarray | None = None


class EventSubset:
    """A subset of the rows of ``events``, whose user and item codes are gathered only once."""

    def __init__(self, events: Events, rows: np.ndarray) -> None:
        self.events = events
        self._indices: dict[Level, np.ndarray] = {"event": rows}

    def __getitem__(self, feature: str) -> tuple[Column, np.ndarray]:
        """Returns the feature's column, and the rows' entries in it."""
        column = self.events.columns[feature]
        if column.level not in self._indices:
            rows = self._indices["event"]
            self._indices[column.level] = index = np.empty_like(rows)
            Column(self.events.codes[column.level]).gather(rows, index)
        return column, self._indices[column.level]


def take(values: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Returns ``values[index]``, without bounds checks."""
    out = np.empty(len(index), values.dtype)
    # Types of one size share a compiled kernel.
    bits = f"i{values.itemsize}"
    _gather(as_read_only(values).view(bits), as_read_only(index), out.view(bits))
    return out


def put(values: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Inverts ``take(..., index)``, where ``index`` is a permutation."""
    out = np.empty(len(values), values.dtype)
    bits = f"i{values.itemsize}"
    _scatter(as_read_only(values).view(bits), as_read_only(index), out.view(bits))
    return out


def to_offsets(lengths: np.ndarray) -> np.ndarray:
    """Converts lengths such as ``[2, 0, 3]`` to offsets such as ``[0, 2, 2, 5]``."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def as_read_only(array: np.ndarray) -> np.ndarray:
    """Returns a read-only view, so that mapped and in-memory arrays share one compiled kernel."""
    view = array.view(np.ndarray)
    view.flags.writeable = False
    return view


# The kernels index with unsigned integers, for which Numba emits no negative-index check.


@jit_kernel
def concat_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenates ``arange(start, start + length)``."""
    out = np.empty(lengths.sum(), np.int64)
    written = 0
    for segment in range(len(starts)):
        start = starts[segment]
        for step in range(lengths[segment]):
            out[np.uint64(written + step)] = start + step
        written += lengths[segment]
    return out


@jit_kernel
def _gather(values: np.ndarray, index: np.ndarray, out: np.ndarray) -> None:
    for position in range(len(index)):
        simd.prefetch(values, index[min(position + PREFETCH_DISTANCE, len(index) - 1)])
        out[position] = values[np.uint64(index[position])]


@jit_kernel
def _scatter(values: np.ndarray, index: np.ndarray, out: np.ndarray) -> None:
    for position in range(len(index)):
        out[np.uint64(index[position])] = values[position]


@jit_kernel
def _get_bag_lengths(offsets: np.ndarray, index: np.ndarray) -> np.ndarray:
    out = np.empty(len(index), np.int64)
    for position in range(len(index)):
        out[position] = (
            offsets[np.uint64(index[position] + 1)] - offsets[np.uint64(index[position])]
        )
    return out


@jit_kernel
def _gather_bags(
    values: np.ndarray, offsets: np.ndarray, index: np.ndarray, out: np.ndarray
) -> None:
    written = 0
    for entry in index:
        start = offsets[np.uint64(entry)]
        length = offsets[np.uint64(entry + 1)] - start
        if length <= 4 and start + 4 <= len(values) and written + 4 <= len(out):
            # A fixed-size copy avoids a mispredicted branch. The next bag overwrites the excess.
            for step in range(4):
                out[np.uint64(written + step)] = values[np.uint64(start + step)]
        else:
            for step in range(length):
                out[np.uint64(written + step)] = values[np.uint64(start + step)]
        written += length
