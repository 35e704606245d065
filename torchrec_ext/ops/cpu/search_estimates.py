"""Estimates of one head's scores from 8-bit keys and queries, with a bound on their error.

Each int16 lane is one candidate, so a maximum or a count over events needs no shuffle.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from torchrec_ext.ops.cpu import simd
from torchrec_ext.ops.cpu import simd_int16 as int16
from torchrec_ext.ops.cpu.jit import jit_helper, jit_kernel
from torchrec_ext.ops.cpu.search_tiles import TILE, allocate_aligned, gather_tile

# The candidates that are estimated together, and the events that share a maximum.
CHUNK, GROUP = int16.LANES, simd.LANES
# Keys are stored unsigned, so two products reach 2 * 255 * 64, which fits int16.
_MAX_KEY, _KEY_OFFSET, _MAX_QUERY, _MAX_ESTIMATE = 127, 128, 64, 32_000
# Magnitudes between which float32 scores neither overflow nor lose precision.
_TINY, _HUGE = 1e-25, 1e25
_BUCKETS_PER_RESULT = 5


class HeadKeys(NamedTuple):
    """One head's ``[tile, column, event]`` keys of a history, and `quantize_keys`'s results."""

    tiles: ndarray
    quantized: ndarray
    steps: ndarray
    key_norm: float


@jit_kernel
def prepare_head(
    head: int, head_dim: int, start: int, length: int, sources: tuple[ndarray, ...]
) -> HeadKeys:
    """Gathers and quantizes ``length`` events. A row that is out of range gives a NaN norm.

    A bias is the first column, because the general kernel starts its sums from the bias.
    """
    keys, extra_keys, key_rows, bias, bias_rows = sources
    tile_count, bias_width = -(-length // TILE), int(len(bias_rows) > 0)
    column_count, end = bias_width + head_dim, start + length
    # `gather_tile` writes zeros past the columns that it reads, which the next tile overwrites.
    storage = allocate_aligned((tile_count * column_count + simd.LANES) * TILE)
    starts = np.empty(simd.LANES, np.int64)
    for first in range(start, end, TILE):
        tile = storage[(first - start) * column_count :]
        if first + TILE > end:
            tile[:] = 0
        rows, key_tile = key_rows[first:end], tile[bias_width * TILE :]
        if not (
            gather_tile(bias, bias[:0], head, 1, bias_rows[first:end], starts, tile)
            and gather_tile(keys, extra_keys, head * head_dim, head_dim, rows, starts, key_tile)
        ):
            tile[: column_count * TILE] = np.nan
    tiles = storage[: tile_count * column_count * TILE].reshape(tile_count, column_count, TILE)
    quantized = np.empty((tile_count, -(-column_count // 2), TILE), np.int32)
    steps = np.empty(column_count)
    return HeadKeys(tiles, quantized, steps, quantize_keys(tiles, quantized, steps))


@jit_helper
def get_group_offset(group: int, column_count: int) -> int:
    """Where a group's first column starts in ``[tile, column, event]``."""
    return group * GROUP // TILE * column_count * TILE + group * GROUP % TILE


@jit_kernel
def quantize_keys(tiles: ndarray, out: ndarray, steps: ndarray) -> float:
    """Rounds ``[tile, column, event]`` keys to multiples of their columns' ``steps``.

    An int32 of ``out`` has the bytes of two columns, twice.

    Returns:
        The largest norm of a rounded key, or NaN if a key is extreme or not finite.
    """
    tile_count, column_count, _ = tiles.shape
    # Magnitudes order like their bit patterns, in which NaN is the largest.
    magnitudes = np.full(column_count, _TINY, np.float32)
    bits, largest_bits = tiles.view(np.int32), magnitudes.view(np.int32)
    for tile in range(tile_count):
        for column in range(column_count):
            largest = largest_bits[column]
            for event in range(TILE):
                largest = max(largest, np.int32(bits[tile, column, event] & 0x7FFFFFFF))
            largest_bits[column] = largest
    for column in range(column_count):
        steps[column] = magnitudes[column] / _MAX_KEY
        if not steps[column] < _HUGE:
            return np.nan
    squared_norms, largest = np.empty(TILE, np.int32), 0
    for tile in range(tile_count):
        squared_norms[:], out[tile] = 0, 0
        for column in range(column_count):
            scale, factor = np.float32(1 / steps[column]), np.int32(0x10001 << column % 2 * 8)
            source, target = tiles[tile, column], out[tile, column // 2]
            for event in range(TILE):
                key = np.int32(np.rint(source[event] * scale))
                target[event] += (key + _KEY_OFFSET) * factor
                squared_norms[event] += key * key
        for squared_norm in squared_norms:
            largest = max(largest, squared_norm)
    return np.sqrt(largest)


@jit_helper
def quantize_query(
    query: ndarray, steps: ndarray, key_norm: float, member: int, out: ndarray
) -> tuple[float, float]:
    """Fills ``out[:, member]`` with the start of the sum, then the bytes of two columns per row.

    Returns:
        The score that a unit of the estimate represents, or NaN if the scores have an extreme
        size, and the most units by which an estimate can be wrong.
    """
    largest = total = squared_norm = 0.0
    for column, step in enumerate(steps):
        weight = abs(query[column] * step)
        largest, total, squared_norm = (
            max(largest, weight),
            total + weight,
            squared_norm + weight**2,
        )
    if not _TINY < total < _HUGE or np.isnan(key_norm):
        return np.nan, 0.0
    # By the Cauchy-Schwarz inequality, no estimate overflows, even after rounding.
    max_norm = _MAX_ESTIMATE / max(key_norm, 1) - np.sqrt(len(steps)) / 2
    unit, squared_error = max(largest / _MAX_QUERY, np.sqrt(squared_norm) / max_norm), 0.0
    out[:, member] = 0
    for column, step in enumerate(steps):
        exact = query[column] * step / unit
        rounded = int(np.rint(exact))
        out[0, member] -= _KEY_OFFSET * rounded
        out[1 + column // 2, member] |= (rounded & 0xFF) << column % 2 * 8
        squared_error += (exact - rounded) ** 2
    # A key is rounded by up to half a step. The excess covers float32's own rounding.
    return unit, np.sqrt(squared_error) * key_norm + 0.51 * total / unit + 1


@jit_helper
def compute_maxima(queries: ndarray, tiles: ndarray, maxima: ndarray) -> None:
    """Fills ``maxima[group, member]`` with the largest estimate among the group's events."""
    for group in range(len(maxima)):
        offset, maximum = get_group_offset(group, tiles.shape[1]), int16.splat(-_MAX_ESTIMATE)
        for event in range(offset, offset + GROUP, 4):
            a = b = c = d = int16.load(queries, 0)
            for row in range(tiles.shape[1]):
                query, index = int16.load(queries, (1 + row) * CHUNK), event + row * TILE
                a = int16.add_byte_products(int16.broadcast_pair(tiles, index), query, a)
                b = int16.add_byte_products(int16.broadcast_pair(tiles, index + 1), query, b)
                c = int16.add_byte_products(int16.broadcast_pair(tiles, index + 2), query, c)
                d = int16.add_byte_products(int16.broadcast_pair(tiles, index + 3), query, d)
            larger = int16.maximum(int16.maximum(a, b), int16.maximum(c, d))
            maximum = int16.maximum(maximum, larger)
            # With one store after the loop, LLVM defers the maxima and spills all the estimates.
            int16.store(maxima, group * CHUNK, maximum)


@jit_helper
def find_thresholds(maxima: ndarray, k: int, out: ndarray) -> None:
    """For each member, a high value that at least ``k`` of the ``maxima`` exceed.

    ``out`` has the shape of ``maxima``, and receives the values in its first row.
    """
    # Few of the k largest share a bucket, so the search needs only each bucket's maximum.
    bucket_count = min(_BUCKETS_PER_RESULT * k, len(maxima))
    for bucket in range(bucket_count):
        maximum = int16.load(maxima, bucket * CHUNK)
        for group in range(bucket + bucket_count, len(maxima), bucket_count):
            maximum = int16.maximum(maximum, int16.load(maxima, group * CHUNK))
        int16.store(out, bucket * CHUNK, maximum)
    zero, one, thresholds = int16.splat(0), int16.splat(1), int16.splat(-(2**15))
    for bit in range(15, 4, -1):
        pivots, counts = int16.add(thresholds, int16.splat(1 << bit)), zero
        for bucket in range(bucket_count):
            is_above = int16.select_gt(int16.load(out, bucket * CHUNK), pivots, one, zero)
            counts = int16.add(counts, is_above)
        thresholds = int16.select_gt(int16.splat(k), counts, thresholds, pivots)
    int16.store(out, 0, thresholds)


@jit_helper
def list_pairs(maxima: ndarray, pivots: ndarray, members: int, pairs: ndarray) -> int:
    """Lists ``group * CHUNK + member`` where a maximum exceeds its pivot. Returns their number.

    ``members`` has a bit for each member to include. ``pairs`` needs four spare entries.
    """
    count = 0
    for group in range(len(maxima)):
        bits = members & int16.compare_gt(int16.load(maxima, group * CHUNK), int16.load(pivots, 0))
        end = count + simd.count_bits(bits)
        # Writing more entries than there are makes the loop's length predictable.
        while count < end:
            for slot in range(4):
                pairs[np.uint64(count + slot)] = group * CHUNK + simd.find_lowest_bit(bits)
                bits &= bits - 1
            count += 4
        count = end
    return count
