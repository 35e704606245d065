"""The CPU search of a long history that many candidates share.

Estimates from 8-bit integers take a quarter of the time of float32 scores, and rule out most groups
of events. The other groups are scored in float32, so the selection is the same as without the
prefilter. A block that the prefilter doesn't suit is left to the general kernel.
"""

import numpy as np
from numba import prange
from numpy import ndarray

from torchrec_ext.ops.cpu import search_estimates as estimates
from torchrec_ext.ops.cpu import simd
from torchrec_ext.ops.cpu.jit import jit_helper, jit_kernel
from torchrec_ext.ops.cpu.search_estimates import (
    CHUNK,
    GROUP,
    HeadKeys,
    get_group_offset,
    prepare_head,
)
from torchrec_ext.ops.cpu.search_tiles import TILE, allocate_aligned
from torchrec_ext.ops.cpu.search_top_k import get_search_depth, merge_rankings, rank_collected
from torchrec_ext.ops.cpu.simd import LANES

IS_SUPPORTED = "+avx2" in (simd.get_x86_features() or ())
# Below these sizes, quantizing a history and rescoring cost more than they save.
_MIN_CANDIDATES, _MIN_LENGTH, _MIN_LENGTH_PER_RESULT = 64, 2048, 32
# A history per thread is held at 6 bytes per element, and its groups are counted in int16.
_MAX_ELEMENTS, _MAX_LENGTH = 1 << 23, 1 << 18
# The estimates of wider heads are too imprecise to rule out much.
_MAX_HEAD_DIM = 32
# If more than one event in this many remains, the general kernel is faster.
_MIN_REDUCTION = 4
# Few estimates are wrong by more than this fraction of their error bound.
_TYPICAL_ERROR = 0.25


def choose_blocks(blocks: ndarray, heads: int, head_dim: int, top_k: int) -> ndarray:
    """Those of the blocks of `torchrec_ext.ops.cpu.search` that are worth a prefilter."""
    if not IS_SUPPORTED or head_dim > _MAX_HEAD_DIM:
        return blocks[:0]
    min_length = max(_MIN_LENGTH, _MIN_LENGTH_PER_RESULT * top_k)
    max_length = min(_MAX_LENGTH, _MAX_ELEMENTS // (heads * head_dim))
    return _filter_blocks(blocks, min_length, max_length, _MIN_CANDIDATES)


@jit_kernel
def _filter_blocks(
    blocks: ndarray, min_length: int, max_length: int, min_candidates: int
) -> ndarray:
    lengths, sharing_counts = blocks[:, 1], blocks[:, 4]
    is_shared = sharing_counts >= min_candidates
    return blocks[is_shared & (lengths >= min_length) & (lengths <= max_length)]


@jit_kernel(parallel=True)
def search_blocks(
    thread_count: int,
    blocks: ndarray,
    queries: ndarray,
    keys: ndarray,
    extra_keys: ndarray,
    key_rows: ndarray,
    bias: ndarray,
    bias_rows: ndarray,
    selected: ndarray,
) -> ndarray:
    """Fills ``selected`` for the blocks that it can search, and flags their candidates.

    The threads together prepare as many histories as there are threads, and then search them.
    """
    (_, heads, head_dim), top_k = queries.shape, selected.shape[1]
    is_done, bounds = np.zeros(len(queries), np.bool_), _find_history_bounds(blocks)
    sources = keys, extra_keys, key_rows, bias, bias_rows
    for offset in range(0, len(bounds) - 1, thread_count):
        firsts = bounds[offset : offset + thread_count + 1]
        prepared = [prepare_head(0, head_dim, 0, 0, sources)] * ((len(firsts) - 1) * heads)
        for task in prange(len(prepared)):
            index = np.int64(task)
            history = blocks[firsts[index // heads]]
            prepared[index] = prepare_head(index % heads, head_dim, history[0], history[1], sources)
        depths = np.full(len(firsts) - 1, get_search_depth(top_k // heads, top_k))
        next_block = firsts[:1].copy()
        for _ in prange(thread_count):
            _claim_blocks(blocks, next_block, firsts, prepared, depths, queries, selected, is_done)
    return is_done


@jit_kernel
def _find_history_bounds(blocks: ndarray) -> ndarray:
    """The index of each history's first block, and the number of blocks."""
    firsts = [i for i in range(len(blocks)) if i == 0 or blocks[i, 0] != blocks[i - 1, 0]]
    firsts.append(len(blocks))
    return np.array(firsts)


@jit_kernel
def _claim_blocks(
    blocks: ndarray,
    next_block: ndarray,
    firsts: ndarray,
    prepared: list[HeadKeys],
    depths: ndarray,
    queries: ndarray,
    selected: ndarray,
    is_done: ndarray,
) -> None:
    """Searches blocks until none is left, so that a slow thread doesn't delay the others.

    ``depths`` has each history's latest result of `_search_block`, which affects only the speed.
    """
    heads = queries.shape[1]
    while True:
        index = simd.fetch_and_increment(next_block)
        if index >= firsts[-1]:
            return
        history = np.searchsorted(firsts, index, "right") - 1
        start, length, first, members, _ = blocks[index]
        depth = depths[history]
        if depth > 0:
            keys = prepared[history * heads : (history + 1) * heads]
            rows = slice(first, first + members)
            depth = _search_block(queries[rows], keys, start, length, depth, selected[rows])
            depths[history], is_done[rows] = depth, depth > 0


@jit_kernel
def _search_block(
    queries: ndarray, keys: list[HeadKeys], start: int, length: int, depth: int, selected: ndarray
) -> int:
    """Searches for up to `CHUNK` candidates, first to ``depth`` ranks of each head.

    Returns the depth to try first for the next block, or 0 if the scores are unsuitable.
    """
    (members, heads, head_dim), top_k = queries.shape, selected.shape[1]
    column_count, group_count = len(keys[0].steps), -(-length // GROUP)
    # A query is padded with a 1, by which the bias is multiplied.
    padded = np.ones((heads, CHUNK, column_count), np.float32)
    query_bytes = _allocate_int16(1 + keys[0].quantized.shape[1])
    units, errors = np.empty((heads, members)), np.empty((heads, members))
    maxima = _allocate_int16(heads * group_count).reshape(heads, group_count, CHUNK)
    for head, (_, quantized, steps, key_norm) in enumerate(keys):
        for member in range(members):
            for column, value in enumerate(queries[member, head], column_count - head_dim):
                padded[head, member, column] = value
            units[head, member], errors[head, member] = estimates.quantize_query(
                padded[head, member], steps, key_norm, member, query_bytes
            )
            if np.isnan(units[head, member]):
                return 0
        estimates.compute_maxima(query_bytes, quantized, maxima[head])

    pairs, lowest = np.empty(group_count * CHUNK + 4, np.uint32), np.empty(CHUNK, np.float32)
    values = np.empty((CHUNK, length // _MIN_REDUCTION + 2 * LANES), np.float32)
    positions, counts = np.empty(values.shape, np.int32), np.empty(CHUNK, np.int64)
    rankings, depths = np.empty((CHUNK, heads, top_k), np.int32), np.empty(CHUNK, np.int64)
    seen = np.zeros((2, length // 64 + 1), np.int64)
    # A depth below top_k has a margin, as `_choose_pairs` does, and one margin is enough.
    first_count = depth - depth // 6 if depth < top_k else top_k
    # A bit for each member that isn't finished. The second attempt finishes all.
    pending, depth_sum = (1 << members) - 1, 0
    for attempt_depth, count, slack in (depth, first_count, _TYPICAL_ERROR), (top_k, top_k, 1.0):
        if not pending:
            break
        depths[:] = attempt_depth
        for head in range(heads):
            bounds = units[head], errors[head], count, slack
            pair_count = _choose_pairs(maxima[head], *bounds, pending, pairs, lowest)
            arguments = padded[head], keys[head].tiles, pairs[:pair_count], lowest, length
            if not _collect_top(*arguments, values, positions, counts):
                return 0
            for member in range(members):
                depths[member] = min(depths[member], counts[member])
                ranking = rankings[member, head, :attempt_depth]
                rank_collected(values[member], positions[member], counts[member], ranking)
        for member in range(members):
            if pending >> member & 1:
                result = selected[member]
                next_depth = merge_rankings(rankings[member], depths[member], start, seen, result)
                pending ^= int(next_depth > 0) << member
                depth_sum += next_depth
    return depth_sum // members


@jit_kernel
def _allocate_int16(row_count: int) -> ndarray:
    return allocate_aligned(row_count * CHUNK // 2).view(np.int16).reshape(row_count, CHUNK)


@jit_kernel
def _choose_pairs(
    maxima: ndarray,
    units: ndarray,
    errors: ndarray,
    count: int,
    slack: float,
    members: int,
    pairs: ndarray,
    lowest: ndarray,
) -> int:
    """Sets each member's ``lowest`` score, and lists the groups in which a score may reach it.

    At least ``count`` scores do, unless an estimate exceeds its score by more than ``slack`` times
    its error bound. Returns the pairs' number.
    """
    buckets = _allocate_int16(len(maxima))
    estimates.find_thresholds(maxima, count, buckets)
    pivots = buckets[0]
    for member, unit in enumerate(units):
        threshold = pivots[member] - slack * errors[member]
        lowest[member] = threshold * unit
        pivots[member] = max(np.floor(threshold - errors[member]), -(2**15))
    return estimates.list_pairs(maxima, pivots, members, pairs)


@jit_kernel
def _collect_top(
    queries: ndarray,
    tiles: ndarray,
    pairs: ndarray,
    lowest: ndarray,
    length: int,
    values: ndarray,
    positions: ndarray,
    counts: ndarray,
) -> bool:
    """Scores ``pairs`` in float32, and lists each member's scores that reach its ``lowest``.

    Returns whether they fit in ``values``.
    """
    scores, counts[:] = allocate_aligned(TILE * GROUP), 0
    for first in range(0, len(pairs), TILE):
        batch = pairs[first : first + TILE]
        _score_pairs(queries, tiles, batch, scores)
        for index in range(len(batch)):
            group, member = batch[index] // np.uint32(CHUNK), batch[index] % np.uint32(CHUNK)
            events = simd.compare_ge(
                simd.load(scores, index * GROUP), simd.broadcast(lowest, member)
            )
            count = counts[member]
            if count + 2 * LANES > values.shape[1]:
                return False
            # Nearly every pair has one event or none, which then takes no unpredictable branch.
            while True:
                event = simd.find_lowest_bit(events | 1 << GROUP - 1)
                values[member, np.uint64(count)] = scores[np.uint64(index * GROUP + event)]
                positions[member, np.uint64(count)] = group * GROUP + event
                count += events != 0
                events &= events - 1
                if not events:
                    break
            counts[member] = count
    for member in range(CHUNK):
        while counts[member] and positions[member, counts[member] - 1] >= length:
            counts[member] -= 1
    return True


@jit_helper
def _score_pairs(queries: ndarray, tiles: ndarray, pairs: ndarray, out: ndarray) -> None:
    """Fills ``out[pair, event]``, rounded as in the general kernel. Four sums run at once."""
    width = queries.shape[1]
    for first in range(0, len(pairs), 4):
        a = b = c = d = simd.splat(0.0)
        qa, ka = _get_pair_offsets(pairs, first, width)
        qb, kb = _get_pair_offsets(pairs, first + 1, width)
        qc, kc = _get_pair_offsets(pairs, first + 2, width)
        qd, kd = _get_pair_offsets(pairs, first + 3, width)
        for column in range(width):
            offset = column * TILE
            a = simd.fma(simd.broadcast(queries, qa + column), simd.load(tiles, ka + offset), a)
            b = simd.fma(simd.broadcast(queries, qb + column), simd.load(tiles, kb + offset), b)
            c = simd.fma(simd.broadcast(queries, qc + column), simd.load(tiles, kc + offset), c)
            d = simd.fma(simd.broadcast(queries, qd + column), simd.load(tiles, kd + offset), d)
        for index, total in enumerate((a, b, c, d)):
            simd.store(out, (first + index) * GROUP, total)


@jit_helper
def _get_pair_offsets(pairs: ndarray, index: int, column_count: int) -> tuple[int, int]:
    """Where a pair's query and keys start. Past the last pair, it is repeated."""
    pair = np.int64(pairs[np.uint64(min(index, len(pairs) - 1))])
    return int(pair % CHUNK) * column_count, get_group_offset(pair // CHUNK, column_count)
