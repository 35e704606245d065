"""The order of events, for training and serving: by user, request time and display order."""

from dataclasses import dataclass

import numpy as np

from torchrec_ext.data.events import as_read_only, put, take
from torchrec_ext.data.timestamps import DAY, SECOND
from torchrec_ext.errors import UserError
from torchrec_ext.ops.cpu.jit import jit_kernel

# An ID that spans more is being reused. Its later rows would move far into the past.
MAX_REQUEST_DURATION = DAY


@dataclass(frozen=True)
class EventOrder:
    """The result of `sort_events`. Its arrays are ``[N]`` and in sorted order, unless noted.

    Attributes:
        rows: Each event's index in the input.
        user_offsets: ``[user_count + 1]``, the range of each user's events.
        times_ascending: All users' times in ascending order.
        time_ranks: The index of each event's time in ``times_ascending``.
    """

    rows: np.ndarray
    users: np.ndarray
    times: np.ndarray
    user_offsets: np.ndarray
    times_ascending: np.ndarray
    time_ranks: np.ndarray

    def break_ties(self, requests: np.ndarray | None, display_keys: np.ndarray) -> np.ndarray:
        """Sorts each user's simultaneous ``rows`` in place, and returns those groups' offsets.

        Both arguments are in input order.
        """
        offsets = find_run_offsets(self.users, self.times)
        major_keys = display_keys if requests is None else requests
        _sort_runs(self.rows, offsets, as_read_only(major_keys), as_read_only(display_keys))
        return offsets


def sort_events(users: np.ndarray, user_count: int, times: np.ndarray) -> EventOrder:
    """Sorts events stably by their int32 user codes, then by time."""
    by_time, times_ascending = sort_stably(times)
    users, ranks = take(users, by_time), np.empty_like(by_time)
    user_offsets = sort_codes(users, user_count, ranks)
    rows, times = take(by_time, ranks), take(times_ascending, ranks)
    return EventOrder(rows, users, times, user_offsets, times_ascending, ranks)


def compute_display_keys(
    items: np.ndarray, positions: np.ndarray | None, pages: np.ndarray | None
) -> np.ndarray:
    """Returns keys that sort a request's rows by page, position and 32-bit item code."""
    keys = items
    for numbers, shift in (positions, 32), (pages, 47):
        if numbers is not None:
            field = np.fmin(numbers.clip(min=0), 2**15 - 1).astype(np.int16)
            keys = np.left_shift(field, shift, dtype=np.int64) | keys
    return keys


def combine_keys(users: np.ndarray, keys: np.ndarray, factor: int = 3) -> np.ndarray:
    """Returns an int64 key for each pair, which is 0 if either part is.

    The default ``factor`` suits fingerprints. For dense codes, pass the number of keys.
    """
    combined = users.astype(np.int64)
    combined *= factor
    combined += keys
    combined[(users == 0) | (keys == 0)] = 0
    return combined


class RequestTimes:
    """The time of each request, which is that of its earliest row.

    Args:
        keys: Each row's `combine_keys` of user and request ID. A row with key 0 has no request.
    """

    def __init__(self, keys: np.ndarray, times: np.ndarray) -> None:
        # The entry for key 0 keeps the arrays non-empty.
        order, keys = sort_stably(np.append(keys, 0))
        starts = find_run_offsets(keys)[:-1]
        self.keys = keys[starts]
        self.times = np.minimum.reduceat(take(np.append(times, 0), order), starts)

    def align(self, keys: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Returns ``times``, with each lowered to its request's time if that is known."""
        order, sorted_keys = sort_stably(keys)
        indices = put(self.keys.searchsorted(sorted_keys).clip(max=len(self.keys) - 1), order)
        is_known = (take(self.keys, indices) == keys) & (keys != 0)
        aligned = np.minimum(times, take(self.times, indices), out=times.copy(), where=is_known)
        if (duration := (times - aligned).max(initial=0)) > MAX_REQUEST_DURATION:
            raise UserError(
                f"the rows of one request ID and user span {duration / (3600 * SECOND):,.1f} "
                "hours, and the limit is 24. Give each request its own ID, or unset data.request."
            )
        return aligned


def align_request_times(users: np.ndarray, requests: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Returns, for each row, the time of the earliest row with its user and request key."""
    keys = combine_keys(users, requests)
    return RequestTimes(keys, times).align(keys, times)


def get_index_type(row_count: int) -> type[np.signedinteger]:
    """Returns the smallest of int32 and int64 that can index ``row_count`` rows."""
    return np.int32 if row_count < 2**31 else np.int64


def find_run_offsets(*keys: np.ndarray) -> np.ndarray:
    """Returns the ``[runs + 1]`` offsets of the runs of consecutive rows with equal keys."""
    is_boundary = np.zeros(len(keys[0]) + 1, bool)
    is_boundary[[0, -1]] = True
    for key in keys:
        is_boundary[1:-1] |= key[1:] != key[:-1]
    return np.flatnonzero(is_boundary)


def sort_stably(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices that sort integer ``keys`` stably, and the sorted keys.

    NumPy sorts values several times as fast as it sorts indices, so each index is packed below as
    many of its key's leading bits as fit.
    """
    indices = np.arange(len(keys), dtype=get_index_type(len(keys)))
    if (keys[1:] >= keys[:-1]).all():
        return indices, keys
    index_bits, minimum = len(keys).bit_length(), int(keys.min())
    dropped_bits = max(0, (int(keys.max()) - minimum).bit_length() + index_bits - 63)
    packed = np.subtract(keys, minimum, dtype=np.int64)
    # The difference of two fingerprints needs all 64 bits.
    np.right_shift(unsigned := packed.view(np.uint64), np.uint64(dropped_bits), out=unsigned)
    packed <<= index_bits
    packed |= indices
    packed.sort()
    np.bitwise_and(packed, (1 << index_bits) - 1, out=indices, casting="unsafe")
    if not dropped_bits:
        packed >>= index_bits
        packed += minimum
        return indices, packed.astype(keys.dtype, copy=False)
    del packed, unsigned
    keys = take(keys, indices)
    if (keys[1:] < keys[:-1]).any():
        # The keys are nearly sorted, which is a merge sort's best case.
        order = np.argsort(keys, kind="stable")
        return take(indices, order), take(keys, order)
    return indices, keys


@jit_kernel
def sort_codes(codes: np.ndarray, code_count: int, indices: np.ndarray) -> np.ndarray:
    """Sorts ``codes`` in place by a counting sort, and returns their ``[code_count + 1]`` offsets.

    ``indices`` receives each code's original index.
    """
    offsets = np.zeros(code_count + 2, np.int64)
    for code in codes:
        offsets[code + 2] += 1
    offsets = offsets.cumsum()
    for index, code in enumerate(codes):
        indices[offsets[code + 1]] = index
        offsets[code + 1] += 1
    for code in range(code_count):
        codes[offsets[code] : offsets[code + 1]] = code
    return offsets[: code_count + 1]


@jit_kernel
def _sort_runs(rows: np.ndarray, offsets: np.ndarray, major: np.ndarray, minor: np.ndarray) -> None:
    """Sorts each run of ``rows`` in place by ``major[row]``, ``minor[row]`` and the row itself.

    Shell sort needs no memory, and suits the short runs that are typical.
    """
    for run in range(len(offsets) - 1):
        start, end = offsets[run], offsets[run + 1]
        gap = 1
        while gap < (end - start) // 9:
            gap = 3 * gap + 1
        while gap:
            for last in range(start + gap, end):
                row, index = rows[last], last
                key = (major[row], minor[row], row)
                while index - gap >= start:
                    other = rows[index - gap]
                    if (major[other], minor[other], other) < key:
                        break
                    rows[index] = other
                    index -= gap
                rows[index] = row
            gap //= 3
