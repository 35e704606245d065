"""The check of cache tags on CPU, which prefetches the rows."""

import numpy as np
from numba import prange
from numpy import ndarray

from torchrec_ext.ops.cpu import simd
from torchrec_ext.ops.cpu.jit import jit_helper, jit_kernel
from torchrec_ext.ops.pytorch.cache_tags import make_tags

_PREFETCH_DISTANCE = 48
_make_tag = jit_helper(make_tags)


@jit_kernel(parallel=True)
def flag_expired(
    thread_count: int, table: ndarray, rows: ndarray, hashes: ndarray, tick: int, first_row: int
) -> ndarray:
    """See `torchrec_ext.ops.cache_tags.find_expired`. ``table`` must be at least 16 wide."""
    count, width = len(rows), table.shape[1]
    is_expired = np.empty(count, np.bool_)
    for thread in prange(thread_count):
        for index in range(count * thread // thread_count, count * (thread + 1) // thread_count):
            upcoming = rows[min(index + _PREFETCH_DISTANCE, count - 1)] - first_row
            simd.prefetch(table, (upcoming + 1) * width - 1)
            row_end = (rows[index] - first_row + 1) * width
            stored = simd.pack_bytes(simd.load(table, row_end - simd.LANES))
            is_expired[index] = stored != _make_tag(rows[index], hashes[index], tick)
    return is_expired
