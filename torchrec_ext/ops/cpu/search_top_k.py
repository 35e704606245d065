"""Top-k selection for the CPU search. It uses vector comparisons, where a heap would branch."""

import numpy as np
from numpy import ndarray

from torchrec_ext.ops.cpu import simd
from torchrec_ext.ops.cpu.jit import jit_helper
from torchrec_ext.ops.cpu.search_tiles import TILE
from torchrec_ext.ops.cpu.simd import LANES

LOWEST, HIGHEST = np.finfo(np.float32).min, np.finfo(np.float32).max


@jit_helper
def rank_top(
    scores: ndarray,
    tile_maxima: ndarray,
    length: int,
    values: ndarray,
    positions: ndarray,
    ranking: ndarray,
) -> None:
    """Fills ``ranking`` with the positions of the best of ``length`` finite scores, best first.

    ``scores`` is padded with -inf to whole tiles. ``tile_maxima`` has the lane-wise maximum of each
    tile's vectors, so most of ``scores`` is never read. ``values`` and ``positions`` are scratch.
    """
    top_k, maxima_count = len(ranking), length // TILE * LANES
    groups = (5 * top_k // 2 // LANES + 1) * LANES
    if maxima_count >= groups:
        # At least k scores reach the k-th largest of the groups' maxima, and few more do.
        _compute_group_maxima(tile_maxima, maxima_count, groups, values)
        threshold = _find_kth_largest(values, groups, top_k)
    else:
        threshold = _find_kth_largest(scores, length, top_k)
    count = _collect_top(scores, tile_maxima, length, threshold, values, positions)
    rank_collected(values, positions, count, ranking)


@jit_helper
def rank_collected(values: ndarray, positions: ndarray, count: int, ranking: ndarray) -> None:
    """Fills ``ranking`` with the best of ``count`` ascending ``positions`` by their ``values``.

    ``values`` needs `LANES` spare entries.
    """
    top_k = len(ranking)
    # Ranking takes quadratic time, but a small surplus costs less to rank than to drop.
    if count > top_k + LANES:
        _keep_top(values, positions, count, top_k)
        count = top_k
    zero, one, ranking[:] = simd.splat(0.0), simd.splat(1.0), -1
    for first in range((count - 1) // LANES * LANES, -1, -LANES):
        vector, ranks = simd.load(values, first), zero
        for other in range(count):
            ranks = ranks + simd.select_ge(vector, simd.broadcast(values, other), zero, one)
        simd.store(values, count, ranks)
        # Tied values have one rank. The later ones come first, and take the first free slots.
        for lane in range(min(count - first, LANES) - 1, -1, -1):
            rank = int(values[np.uint64(count + lane)])
            while rank < top_k and ranking[np.uint64(rank)] >= 0:
                rank += 1
            if rank < top_k:
                ranking[np.uint64(rank)] = positions[np.uint64(first + lane)]


@jit_helper
def merge_rankings(
    rankings: ndarray, depth: int, start: int, seen: ndarray, selected: ndarray
) -> int:
    """Merges the heads' first ``depth`` ranks until ``selected`` is full.

    Heads that disagree fill it early, so most candidates need far fewer ranks than ``top_k``.
    Returns the depth to try first for the next candidate, or 0 if ``depth`` was too small.
    ``seen[0]`` is a bitmap of the events, which is left clear, and ``seen[1]`` is scratch.
    """
    (heads, top_k), bitmap, slots = rankings.shape, seen[0], seen[1]
    count = rank_count = 0
    while count < top_k and rank_count < depth:
        for head in range(heads):
            event = rankings[head, np.uint64(rank_count)]
            word, bit = np.uint64(event >> 6), event & 63
            is_new = ~bitmap[word] >> bit & 1 & (count < top_k)
            bitmap[word] |= is_new << bit
            count += is_new
        rank_count += 1
    # An event's slot is the number of bits before its own, so the result needs no sort.
    total = 0
    for index in range(len(bitmap)):
        slots[index] = total
        total += simd.count_bits(bitmap[index])
    for head in range(heads):
        for rank in range(rank_count):
            event = rankings[head, rank]
            word, mask = np.uint64(event >> 6), 1 << (event & 63)
            if bitmap[word] & mask:
                slot = slots[word] + simd.count_bits(bitmap[word] & mask - 1)
                selected[np.uint64(slot)] = start + event
    bitmap[:] = 0
    return get_search_depth(rank_count - 1, top_k) if count == top_k else 0


@jit_helper
def get_search_depth(expected_rank: int, top_k: int) -> int:
    """How many ranks to compute for each head, if the merge should end near ``expected_rank``."""
    return min(expected_rank + expected_rank // 4 + 3, top_k)


@jit_helper
def _compute_group_maxima(scores: ndarray, length: int, groups: int, maxima: ndarray) -> None:
    """Group ``g`` has every ``groups``-th score from ``g`` on, so a trend affects all groups."""
    for first in range(0, groups, LANES):
        maximum = simd.load(scores, first)
        for index in range(first + groups, length, groups):
            maximum = simd.maximum(maximum, simd.load(scores, index))
        simd.store(maxima, first, maximum)


@jit_helper
def _find_kth_largest(values: ndarray, count: int, k: int) -> float:
    """Bisects, moving each bound onto a value, so that ties end the search early."""
    lowest, highest = simd.splat(LOWEST), simd.splat(HIGHEST)
    minima, maxima = highest, lowest
    for index in range(0, count, LANES):
        vector = simd.load(values, index)
        minima = simd.minimum(minima, simd.select_ge(vector, lowest, vector, highest))
        maxima = simd.maximum(maxima, vector)
    low, high = simd.reduce_min(minima), simd.reduce_max(maxima)
    while low < high:
        middle = np.float32(0.5 * low + 0.5 * high)
        pivot = simd.splat(middle if middle > low else high)
        above_count, minima, maxima = 0, highest, lowest
        for index in range(0, count, LANES):
            vector = simd.load(values, index)
            above_count += simd.count_bits(simd.compare_ge(vector, pivot))
            minima = simd.minimum(minima, simd.select_ge(vector, pivot, vector, highest))
            maxima = simd.maximum(maxima, simd.select_ge(vector, pivot, lowest, vector))
        if above_count == k:
            return simd.reduce_min(minima)
        low = simd.reduce_min(minima) if above_count > k else low
        high = high if above_count > k else simd.reduce_max(maxima)
    return low


@jit_helper
def _collect_top(
    scores: ndarray,
    tile_maxima: ndarray,
    length: int,
    threshold: float,
    values: ndarray,
    positions: ndarray,
) -> int:
    """Copies out the scores that reach the threshold, in order. Returns their number."""
    pivot = simd.splat(threshold)
    # Listing the tiles with a match first keeps an unpredictable branch out of the long loop.
    list_end = length
    for tile in range(-(-length // TILE)):
        positions[list_end] = tile * TILE
        list_end += simd.compare_ge(simd.load(tile_maxima, tile * LANES), pivot) != 0
    count = 0
    for entry in range(length, list_end):
        index, bits = positions[entry], 0
        for lane in range(0, TILE, LANES):
            bits |= simd.compare_ge(simd.load(scores, index + lane), pivot) << lane
        while bits:
            position = index + simd.find_lowest_bit(bits)
            values[count], positions[count] = scores[position], position
            bits &= bits - 1
            count += 1
    return count


@jit_helper
def _keep_top(values: ndarray, positions: ndarray, count: int, top_k: int) -> None:
    """Moves the ``top_k`` best to the front, in order, dropping the earliest of tied values."""
    simd.store(values, count, simd.splat(-np.inf))
    threshold = _find_kth_largest(values, count, top_k)
    excess_count = -top_k
    for index in range(0, count, LANES):
        excess_count += simd.count_bits(
            simd.compare_ge(simd.load(values, index), simd.splat(threshold))
        )
    kept_count = 0
    for index in range(count):
        value = values[index]
        values[kept_count], positions[kept_count] = value, positions[index]
        dropped_tie = (value == threshold) & (excess_count > 0)
        excess_count -= dropped_tie
        kept_count += (value >= threshold) & (not dropped_tie)
