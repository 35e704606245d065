"""Deduplication with a hash table, and item hashes in one pass."""

import numpy as np
from numpy import ndarray

from torchrec_ext.ops.cpu import simd
from torchrec_ext.ops.cpu.jit import jit_helper, jit_kernel
from torchrec_ext.ops.pytorch.distinct import BAG_SALT, GOLDEN_RATIO, scramble_bits

_PREFETCH_DISTANCE = 16
# Up to this range of codes, a slot for each takes about as much memory as a hash table.
_MAX_SLOTS_PER_CODE = 8
_scramble = jit_helper(scramble_bits)


@jit_kernel
def fold_hash(hashes: ndarray, ids: ndarray, offsets: ndarray | None) -> ndarray:
    folded = np.empty_like(hashes)
    if offsets is None:
        for item in range(len(hashes)):
            folded[item] = _scramble(hashes[item]) + ids[item]
    else:
        sums = np.zeros(len(ids) + 1, np.int64)
        for index in range(len(ids)):
            sums[index + 1] = sums[index] + _scramble(ids[index] ^ BAG_SALT)
        for item in range(len(hashes)):
            bag = sums[offsets[item + 1]] - sums[offsets[item]]
            folded[item] = _scramble(hashes[item]) + bag
    return folded


@jit_kernel
def find_distinct(codes: ndarray) -> tuple[ndarray, ndarray]:
    first, inverse = np.empty(len(codes), np.int64), np.empty(len(codes), np.int64)
    # The union of the codes' bits is under twice the largest, or negative if any code is.
    union = 0
    for code in codes:
        union |= code
    if 0 <= union < _MAX_SLOTS_PER_CODE * len(codes):
        count = _index_directly(codes, np.zeros(union + 1, np.int32), first, inverse)
        return first[:count], inverse
    values = np.empty(len(codes), np.int64)
    # The table starts small and grows, so that it stays in cache when few codes are distinct.
    bits, count, position = min(int(np.log2(len(codes) + 1)) + 3, 16), 0, 0
    while position < len(codes):
        slots = np.zeros(1 << bits, np.int32)
        for index in range(count):
            slots[_find_slot(slots, bits, values, values[index])] = index + 1
        while position < len(codes) and count < len(slots) // 2:
            upcoming = codes[min(position + _PREFETCH_DISTANCE, len(codes) - 1)]
            simd.prefetch(slots, upcoming * GOLDEN_RATIO >> 64 - bits & len(slots) - 1)
            slot = _find_slot(slots, bits, values, codes[position])
            if slots[slot] == 0:
                values[count], first[count] = codes[position], position
                count += 1
                slots[slot] = count
            inverse[position] = slots[slot] - 1
            position += 1
        bits += 2
    return first[:count], inverse


@jit_helper
def _index_directly(codes: ndarray, slots: ndarray, first: ndarray, inverse: ndarray) -> int:
    """With a slot for each possible code, no hash or branch is needed. Returns the count."""
    count = 0
    for position in range(len(codes)):
        simd.prefetch(slots, codes[min(position + _PREFETCH_DISTANCE, len(codes) - 1)])
        code = np.uint64(codes[position])
        is_new, first[count] = int(slots[code] == 0), position
        count += is_new
        slots[code] += is_new * count
        inverse[position] = slots[code] - 1
    return count


@jit_helper
def _find_slot(slots: ndarray, bits: int, values: ndarray, code: int) -> int:
    """The slot that holds the code's index plus one, or else the empty slot where it belongs."""
    mask = len(slots) - 1
    slot = code * GOLDEN_RATIO >> 64 - bits & mask
    while slots[slot] and values[slots[slot] - 1] != code:
        slot = slot + 1 & mask
    return slot
