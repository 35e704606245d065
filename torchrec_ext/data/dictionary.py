"""Dense codes for text values.

A value is identified by a 64-bit fingerprint that is the same on every machine and in every run.
Arrow's own lookups rebuild their hash table at each call, which is too slow for a stream of chunks
or a served request.
"""

import numpy as np
import pyarrow as pa

from torchrec_ext.data.events import PREFETCH_DISTANCE
from torchrec_ext.ops.cpu import simd
from torchrec_ext.ops.cpu.jit import jit_kernel

MISSING = -1

_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_EMPTY = pa.array([""], pa.large_string())


@jit_kernel(inline="always")
def mix_bits(bits: np.uint64) -> np.uint64:
    """SplitMix64's finaliser, a bijection in which every input bit affects every output bit."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def compute_fingerprints(text: pa.LargeStringArray) -> np.ndarray:
    """Returns a uint64 for each value, and 0 for ``""``. Stored IDs depend on this function."""
    _, offsets, data = text.buffers()
    byte_offsets = np.frombuffer(offsets, np.int64)[text.offset : text.offset + len(text) + 1]
    data_bytes = np.frombuffer(data or b"", np.uint8)
    # Arrow's buffers may be writable or not, and Numba would compile each case.
    byte_offsets.flags.writeable = data_bytes.flags.writeable = False
    return _compute_fingerprints(byte_offsets, data_bytes)


def encode_distinct(text: pa.LargeStringArray) -> tuple[pa.LargeStringArray, np.ndarray]:
    """Returns the distinct values, and each input value's int32 code.

    ``""`` is always code 0. The others are sorted by fingerprint, so the input's order has no
    effect, and popular values are spread evenly over a table's shards.
    """
    text = pa.concat_arrays([_EMPTY, text])
    keys, codes = np.unique(compute_fingerprints(text), return_inverse=True)
    value_indices = np.empty(len(keys), np.int64)
    value_indices[codes] = np.arange(len(text))
    return text.take(value_indices), codes[1:].astype(np.int32)


@jit_kernel
def count_codes(codes: np.ndarray, mask: np.ndarray, size: int) -> np.ndarray:
    """Returns ``np.bincount(codes[mask], minlength=size)``, without copying the codes."""
    counts = np.zeros(size, np.int64)
    for row, code in enumerate(codes):
        counts[code] += mask[row]
    return counts


class Dictionary:
    """Numbers values in the order in which they are added, after ``""``, which is 0."""

    def __init__(self) -> None:
        self._parts = [_EMPTY]
        self._size = 1
        # Open addressing. A slot is a fingerprint and its code, and 0 marks a free one.
        self._slots = np.zeros((2, 2), np.uint64)

    def get_values(self) -> pa.LargeStringArray:
        """Returns the value of each code."""
        return pa.concat_arrays(self._parts)

    def add(self, text: pa.LargeStringArray) -> np.ndarray:
        """Inserts the new values, and returns each value's int32 code."""
        min_slot_count = 3 * (self._size + len(text)) // 2
        if min_slot_count > len(self._slots):
            self._slots = np.zeros((1 << min_slot_count.bit_length(), 2), np.uint64)
            _probe(self._slots, compute_fingerprints(self.get_values()), 1, True)
        codes, new = _probe(self._slots, compute_fingerprints(text), self._size, True)
        self._parts.append(text.take(new))
        self._size += len(new)
        return codes

    def find(self, text: pa.LargeStringArray) -> np.ndarray:
        """Returns each value's int32 code, or ``MISSING``. It is thread-safe."""
        return _probe(self._slots, compute_fingerprints(text), self._size, False)[0]


@jit_kernel
def _compute_fingerprints(byte_offsets: np.ndarray, data_bytes: np.ndarray) -> np.ndarray:
    out = np.empty(len(byte_offsets) - 1, np.uint64)
    for index in range(len(out)):
        start, end = byte_offsets[index], byte_offsets[index + 1]
        state = np.uint64(end - start) * _GOLDEN_RATIO
        for first in range(start, end, 8):
            word, size = np.uint64(0), min(8, end - first)
            if first + 8 <= len(data_bytes):
                # A fixed count compiles to one load, with no branch on the value's length.
                for step in range(8):
                    word = (word << np.uint64(8)) | np.uint64(data_bytes[np.uint64(first + step)])
                word >>= np.uint64(64 - 8 * size)
            else:
                for step in range(size):
                    word = (word << np.uint64(8)) | np.uint64(data_bytes[np.uint64(first + step)])
            state = mix_bits(state ^ word)
        out[index] = state
    return out


@jit_kernel
def _probe(
    slots: np.ndarray, keys: np.ndarray, size: int, insert: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each key's code, and the indices of the keys that were inserted."""
    codes = np.empty(len(keys), np.int32)
    new = np.empty(len(keys), np.int64)
    added = 0
    mask = np.uint64(len(slots) - 1)
    for position in range(len(keys)):
        upcoming = keys[min(position + PREFETCH_DISTANCE, len(keys) - 1)]
        simd.prefetch(slots, 2 * np.int64(upcoming & mask))
        key = keys[position]
        slot = key & mask
        while slots[slot, 0] != key and slots[slot, 0] != 0:
            slot = (slot + np.uint64(1)) & mask
        if slots[slot, 0] == key:
            codes[position] = slots[slot, 1]
        elif insert:
            slots[slot, 0] = key
            slots[slot, 1] = codes[position] = size + added
            new[added] = position
            added += 1
        else:
            codes[position] = MISSING
    return codes, new[:added]
