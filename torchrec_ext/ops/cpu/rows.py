"""A scatter of rows that prefetches. PyTorch's own waits for one cache miss after another."""

from numba import prange
from numpy import ndarray

from torchrec_ext.ops.cpu import simd
from torchrec_ext.ops.cpu.jit import jit_kernel

_PREFETCH_DISTANCE = 16


@jit_kernel(parallel=True)
def copy_rows(thread_count: int, table: ndarray, rows: ndarray, values: ndarray) -> None:
    """See `torchrec_ext.ops.rows.write_rows`."""
    count, width, cache_line = len(rows), table.shape[1], 64 // table.itemsize
    for thread in prange(thread_count):
        for index in range(count * thread // thread_count, count * (thread + 1) // thread_count):
            upcoming = rows[min(index + _PREFETCH_DISTANCE, count - 1)] * width
            for column in range(0, width, cache_line):
                simd.prefetch(table, upcoming + column)
            target, source = table[rows[index]], values[index]
            for column in range(width):
                target[column] = source[column]
