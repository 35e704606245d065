"""Top-k selection for the CUDA search, without sorting.

An entry is an int64 with a score in its high half and a position in its low half, so entries are
distinct and the later position wins a tie. A buffer holds unordered entries in scratch memory.
A program's threads read what the others wrote there, hence the barriers.
"""

import triton
import triton.language as tl

# Less than every entry.
EMPTY = tl.constexpr(-(2**63) + 1)
_MAX_ENTRY = tl.constexpr(2**63 - 1)
_INFINITY_BITS = tl.constexpr(0x7F800000)
_RANK_BLOCK = tl.constexpr(8)


@triton.jit
def pack_entries(scores: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """Infinities become finite, NaN becomes the lowest float, and -0.0 equals 0.0."""
    bits = scores.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    finite = tl.minimum(magnitude, _INFINITY_BITS - 1)
    ordered = tl.where((bits < 0) | (magnitude > _INFINITY_BITS), -finite, finite)
    return ordered.to(tl.int64) << 32 | positions.to(tl.int64)


@triton.jit
def load_entries(buffer: tl.tensor, size: tl.tensor, index: tl.tensor) -> tl.tensor:
    """``buffer[index]``, or `EMPTY` from ``size`` on."""
    return tl.load(buffer + index, index < size, EMPTY)


@triton.jit
def append_entries(
    buffer: tl.tensor, size: tl.tensor, entries: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Appends ``entries[mask]``, and returns the new size."""
    counts = mask.to(tl.int32)
    tl.store(buffer + (size + tl.cumsum(counts, 0) - 1), entries, mask)
    return size + tl.sum(counts)


@triton.jit
def store_top_entries(
    buffer: tl.tensor,
    entries: tl.tensor,
    count: tl.tensor,
    MIN_COUNT: tl.constexpr,
    MAX_COUNT: tl.constexpr,
) -> tl.tuple:
    """Fills ``buffer`` with the best ``MIN_COUNT`` to ``MAX_COUNT`` of ``count`` entries.

    Returns:
        Their count, and a threshold that only they reach.
    """
    low, high = tl.full((), EMPTY + 1, tl.int64), tl.full((), _MAX_ENTRY, tl.int64)
    # Each bisection step moves a bound onto an entry, so gaps and ties take few steps.
    while count > MAX_COUNT:
        is_above = entries >= (low | high) - ((low ^ high) >> 1)
        above_count = tl.sum(is_above.to(tl.int32))
        if above_count >= MIN_COUNT:
            low, count = tl.min(tl.where(is_above, entries, _MAX_ENTRY)), above_count
        else:
            high = tl.max(tl.where(is_above, EMPTY, entries))
    tl.debug_barrier()
    append_entries(buffer, 0, entries, entries >= low)
    tl.debug_barrier()
    return count, low


@triton.jit
def rank_entries(buffer: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """The ``[BLOCK]`` entries of ``buffer``, and for each the number of greater ones."""
    tl.debug_barrier()
    entries = load_entries(buffer, size, tl.arange(0, BLOCK))
    counts = tl.zeros((_RANK_BLOCK, BLOCK), tl.int32)
    for first in range(0, size, _RANK_BLOCK):
        others = load_entries(buffer, size, first + tl.arange(0, _RANK_BLOCK))
        counts += (others[:, None] > entries[None, :]).to(tl.int32)
    return entries, tl.sum(counts, 0)
