"""Tiles of keys for the CPU search.

A tile is transposed, so that a vector holds one column of 16 events. Scoring then needs no sums
across lanes, suits any head width, and rounds the same way however candidates are grouped.
"""

import numpy as np
from numpy import ndarray

from torchrec_ext.ops.cpu import simd
from torchrec_ext.ops.cpu.jit import jit_helper, jit_kernel
from torchrec_ext.ops.cpu.simd import LANES

# The events that are scored together. A mask with one bit for each fits an int64.
TILE = 4 * LANES


@jit_kernel
def allocate_aligned(size: int) -> ndarray:
    """Uninitialized floats that start on a cache line, so that no vector straddles two."""
    storage = np.empty(size + LANES, np.float32)
    offset = -np.int64(storage.ctypes.data) % 64 // 4
    return storage[offset : offset + size]


@jit_kernel
def allocate_tile(width: int) -> ndarray:
    """A tile of zeros, with room for what `gather_tile` writes for ``width`` columns."""
    tile = allocate_aligned(-(-width // LANES) * LANES * TILE)
    tile[:] = 0
    return tile


@jit_helper
def gather_tile(
    table: ndarray,
    extra: ndarray,
    first_column: int,
    width: int,
    rows: ndarray,
    starts: ndarray,
    tile: ndarray,
) -> bool:
    """Fills ``tile[column, event]`` from the first `TILE` of ``rows``, and prefetches later ones.

    Rows from ``len(table)`` on are those of ``extra``. ``starts`` is scratch. Returns whether all
    the rows are in range.
    """
    stride, last = table.shape[1], len(rows) - 1
    for group in range(0, min(TILE, len(rows)), LANES):
        extra_lanes = 0
        for lane in range(LANES):
            row = rows[np.uint64(min(group + lane, last))]
            if not 0 <= row < len(table) + len(extra):
                return False
            extra_lanes |= (row >= len(table)) << lane
            starts[lane] = (row * stride if row < len(table) else 0) + first_column
        upcoming = rows[group + LANES : group + 2 * LANES]
        _prefetch_column(table, upcoming, first_column)
        for column in range(0, width if len(table) else 0, LANES):
            # One burst of all a row's prefetches would stall until the first had arrived.
            _prefetch_column(table, upcoming, first_column + min(column + LANES, width) - 1)
            offset = column * TILE + group
            simd.gather_transposed(table, starts, column, width - column, tile, offset, TILE)
        while extra_lanes:
            lane = simd.find_lowest_bit(extra_lanes)
            extra_lanes &= extra_lanes - 1
            key = extra[rows[min(group + lane, last)] - len(table)]
            for column in range(width):
                tile[column * TILE + group + lane] = key[first_column + column]
    return True


@jit_helper
def _prefetch_column(table: ndarray, rows: ndarray, column: int) -> None:
    for index in range(len(rows)):
        simd.prefetch(table, rows[index] * table.shape[1] + column)
