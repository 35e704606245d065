"""Deduplication of IDs, and of whole items by a hash of their IDs."""

import torch
from torch import Tensor

from torchrec_ext.ops import jagged
from torchrec_ext.ops.pytorch import distinct as reference


def find_distinct(codes: Tensor) -> tuple[Tensor, Tensor]:
    """Finds the distinct values of an int64 vector. It reads the device for their count.

    Returns:
        The position at which each first occurs, ascending, and each code's index among those.
    """
    if not jagged.is_host_readable(codes):
        return reference.find_distinct(codes)
    from torchrec_ext.ops.cpu import distinct, jit

    first, inverse = distinct.find_distinct(jit.to_numpy(codes))
    return torch.from_numpy(first), torch.from_numpy(inverse)


def fold_hash(hashes: Tensor | None, ids: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Mixes one more feature into each item's 64-bit hash.

    Args:
        hashes: ``[n]``, or None for the first feature.
        ids: One ID per item, or the values of a bag per item.
        offsets: ``[n + 1]``, the bags. The order within a bag doesn't matter.
    """
    if hashes is None:
        if offsets is None:
            return ids
        hashes = offsets.new_zeros(offsets.shape[0] - 1)
    if not jagged.is_host_readable(ids):
        return reference.fold_hash(hashes, ids, offsets)
    from torchrec_ext.ops.cpu import distinct, jit

    bags = None if offsets is None else jit.to_numpy(offsets)
    return torch.from_numpy(distinct.fold_hash(jit.to_numpy(hashes), jit.to_numpy(ids), bags))
