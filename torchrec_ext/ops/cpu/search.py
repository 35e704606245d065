"""The search on CPU.

A block of a request's candidates shares each tile of keys that is gathered.
"""

from functools import partial

import numpy as np
import torch
from numba import prange
from numpy import ndarray
from torch import Tensor

from torchrec_ext.ops.cpu import search_prefilter, simd
from torchrec_ext.ops.cpu.jit import (
    jit_helper,
    jit_kernel,
    partition_work,
    sync_thread_count,
    to_numpy,
)
from torchrec_ext.ops.cpu.search_estimates import CHUNK
from torchrec_ext.ops.cpu.search_tiles import TILE, allocate_aligned, allocate_tile, gather_tile
from torchrec_ext.ops.cpu.search_top_k import HIGHEST, LOWEST, merge_rankings, rank_top
from torchrec_ext.ops.cpu.simd import LANES

# A block's scores should stay in the core's caches, yet a block should share much gathering.
_BLOCK_SCORES = 1 << 19
_MIN_BLOCK, _MAX_BLOCK = 4, 32
# Approximate costs in units of scoring one event for one candidate, for balancing the threads.
_GATHER_COST, _SELECT_COST = 4, 2000


def search(
    queries: Tensor,
    keys: Tensor,
    key_rows: Tensor,
    history_offsets: Tensor,
    candidate_offsets: Tensor,
    top_k: int,
    bias: Tensor | None,
    bias_rows: Tensor | None,
    extra_keys: Tensor | None,
) -> Tensor:
    """See `torchrec_ext.ops.search.search`."""
    if not queries.is_cpu:
        raise ValueError(f"the numba search backend runs on CPU, not on {queries.device}")
    candidates, heads, head_dim = queries.shape
    if bias is None or bias_rows is None:
        bias, bias_rows = queries.new_empty(0, heads), key_rows[:0]
    offsets = to_numpy(history_offsets), to_numpy(candidate_offsets)
    selected = torch.empty((candidates, top_k), dtype=torch.int64)
    if extra_keys is None:
        extra_keys = queries.new_empty(0, 0)
    tensors = queries, keys, extra_keys, key_rows, bias, bias_rows, selected
    arrays = [to_numpy(tensor) for tensor in tensors]

    plan_blocks = partial(_plan_blocks, *offsets, len(key_rows), candidates, heads, top_k)
    chunks = search_prefilter.choose_blocks(plan_blocks(CHUNK)[0], heads, head_dim, top_k)
    if len(chunks):
        is_done = search_prefilter.search_blocks(sync_thread_count(), chunks, *arrays)
        if is_done.all():
            return selected
    blocks, costs = plan_blocks(_MIN_BLOCK)
    if len(chunks):
        is_pending = np.logical_or.reduceat(~is_done, blocks[:, 2])
        blocks, costs = blocks[is_pending], costs[is_pending]
    if len(blocks) and _search_blocks(
        partition_work(np.append(0, costs.cumsum())), blocks, *arrays
    ):
        raise ValueError("key_rows or bias_rows has an index that is out of range")
    return selected


@jit_kernel
def _plan_blocks(
    history_offsets: ndarray,
    candidate_offsets: ndarray,
    events: int,
    candidates: int,
    heads: int,
    top_k: int,
    min_size: int,
) -> tuple[ndarray, ndarray]:
    """Returns blocks and their costs.

    A block is its first event, its events, its first candidate, its candidates and its request's.
    """
    if candidate_offsets[0] != 0 or candidate_offsets[-1] != candidates:
        raise ValueError("candidate_offsets must be non-decreasing from 0 to the query count")
    for request in range(len(history_offsets) - 1):
        if not 0 <= history_offsets[request] <= history_offsets[request + 1] <= events:
            raise ValueError("history_offsets must be non-decreasing and within key_rows")
        if candidate_offsets[request] > candidate_offsets[request + 1]:
            raise ValueError("candidate_offsets must be non-decreasing")
    blocks = np.empty((candidates, 5), np.int64)
    costs = np.empty(candidates, np.int64)
    count = 0
    for request in range(len(history_offsets) - 1):
        start, end = history_offsets[request], candidate_offsets[request + 1]
        length = history_offsets[request + 1] - start
        size = min(max(_BLOCK_SCORES // (heads * length + 1), min_size), _MAX_BLOCK)
        for first in range(candidate_offsets[request], end, size):
            members = min(size, end - first)
            blocks[count, 0], blocks[count, 1] = start, length
            blocks[count, 2], blocks[count, 3] = first, members
            blocks[count, 4] = end - candidate_offsets[request]
            cost = length * (_GATHER_COST + members) + _SELECT_COST * members
            costs[count] = cost if length > top_k else members
            count += 1
    return blocks[:count], costs[:count]


@jit_kernel(parallel=True)
def _search_blocks(
    partitions: ndarray,
    blocks: ndarray,
    queries: ndarray,
    keys: ndarray,
    extra_keys: ndarray,
    key_rows: ndarray,
    bias: ndarray,
    bias_rows: ndarray,
    selected: ndarray,
) -> int:
    error_count = 0
    for thread in prange(len(partitions) - 1):
        thread_blocks = blocks[partitions[thread] : partitions[thread + 1]]
        error_count += _search_partition(
            thread_blocks, queries, keys, extra_keys, key_rows, bias, bias_rows, selected
        )
    return error_count


@jit_kernel
def _search_partition(
    blocks: ndarray,
    queries: ndarray,
    keys: ndarray,
    extra_keys: ndarray,
    key_rows: ndarray,
    bias: ndarray,
    bias_rows: ndarray,
    selected: ndarray,
) -> int:
    """One thread's blocks. Returns 1 if a row is out of range, and otherwise 0."""
    _, heads, head_dim = queries.shape
    top_k = selected.shape[1]
    longest = max_scores = 0
    for block in blocks:
        longest = max(longest, block[1])
        max_scores = max(max_scores, _get_score_stride(block[1]) * block[3] * heads)
    scores, tile_maxima = allocate_aligned(max_scores), allocate_aligned(max_scores // 4)
    width = heads * head_dim
    key_tile, bias_tile = allocate_tile(width), allocate_tile(heads)
    starts = np.empty(LANES, np.int64)
    values = np.empty(longest + 2 * LANES, np.float32)
    positions = np.empty(2 * longest + 2 * LANES, np.int32)
    rankings = np.empty((heads, top_k), np.int32)
    seen = np.zeros((2, longest // 64 + 1), np.int64)

    depth = top_k
    for block in blocks:
        start, length, first, members = block[0], block[1], block[2], block[3]
        if length <= top_k:
            for candidate in range(first, first + members):
                for slot in range(top_k):
                    selected[candidate, slot] = start + slot if slot < length else -1
            continue
        stride, end = _get_score_stride(length), start + length
        for offset in range(0, length, TILE):
            rows, row_biases = key_rows[start + offset : end], bias_rows[start + offset : end]
            if not gather_tile(keys, extra_keys, 0, width, rows, starts, key_tile):
                return 1
            if not gather_tile(bias, bias[:0], 0, heads, row_biases, starts, bias_tile):
                return 1
            _score_tile(
                queries, first, members, key_tile, bias_tile, scores, tile_maxima, offset, stride
            )
        for member in range(members):
            for attempt_depth in (depth, top_k):
                for head in range(heads):
                    row, ranking = (member * heads + head) * stride, rankings[head, :attempt_depth]
                    scores[row + length : row + stride] = -np.inf
                    rank_top(
                        scores[row:], tile_maxima[row // 4 :], length, values, positions, ranking
                    )
                result = selected[first + member]
                next_depth = merge_rankings(rankings, attempt_depth, start, seen, result)
                if next_depth:
                    depth = next_depth
                    break
    return 0


@jit_helper
def _get_score_stride(length: int) -> int:
    # An odd number of tiles keeps rows from falling into the same cache sets.
    return (-(-length // TILE) | 1) * TILE


@jit_helper
def _score_tile(
    queries: ndarray,
    first: int,
    members: int,
    key_tile: ndarray,
    bias_tile: ndarray,
    scores: ndarray,
    tile_maxima: ndarray,
    offset: int,
    stride: int,
) -> None:
    """Writes a tile's scores to ``scores[member, head, offset:]``, and their lane-wise maxima."""
    _, heads, head_dim = queries.shape
    lowest, highest = simd.splat(LOWEST), simd.splat(HIGHEST)
    for member in range(members):
        for head in range(heads):
            a = simd.load(bias_tile, head * TILE)
            b = simd.load(bias_tile, head * TILE + LANES)
            c = simd.load(bias_tile, head * TILE + 2 * LANES)
            d = simd.load(bias_tile, head * TILE + 3 * LANES)
            for column in range(head * head_dim, (head + 1) * head_dim):
                query = simd.broadcast(queries, (first + member) * heads * head_dim + column)
                a = simd.fma(query, simd.load(key_tile, column * TILE), a)
                b = simd.fma(query, simd.load(key_tile, column * TILE + LANES), b)
                c = simd.fma(query, simd.load(key_tile, column * TILE + 2 * LANES), c)
                d = simd.fma(query, simd.load(key_tile, column * TILE + 3 * LANES), d)
            out = (member * heads + head) * stride + offset
            # The selection requires finite scores.
            a = simd.minimum(simd.maximum(a, lowest), highest)
            b = simd.minimum(simd.maximum(b, lowest), highest)
            c = simd.minimum(simd.maximum(c, lowest), highest)
            d = simd.minimum(simd.maximum(d, lowest), highest)
            simd.store(scores, out, a)
            simd.store(scores, out + LANES, b)
            simd.store(scores, out + 2 * LANES, c)
            simd.store(scores, out + 3 * LANES, d)
            simd.store(tile_maxima, out // 4, simd.maximum(simd.maximum(a, b), simd.maximum(c, d)))
