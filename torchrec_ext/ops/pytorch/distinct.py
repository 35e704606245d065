"""Deduplication by sorting, and item hashes, on any device."""

import torch
import torch.nn.functional as F
from torch import Tensor

GOLDEN_RATIO = 0x9E3779B97F4A7C15 - 2**64
# Distinguishes item 3 with the bag [5] from item 5 with the bag [3].
BAG_SALT = 0x5851F42D4C957F2D


def find_distinct(codes: Tensor) -> tuple[Tensor, Tensor]:
    """See `torchrec_ext.ops.distinct.find_distinct`."""
    values, inverse = codes.unique(return_inverse=True)
    positions = torch.arange(len(codes), device=codes.device)
    first = torch.empty_like(values).scatter_reduce_(
        0, inverse, positions, "amin", include_self=False
    )
    # Counting the earlier first occurrences takes fewer kernel launches than sorting them.
    ranks = torch.zeros_like(codes).index_fill_(0, first, 1).cumsum(0)[first] - 1
    return torch.empty_like(first).scatter_(0, ranks, first), ranks[inverse]


def fold_hash(hashes: Tensor, ids: Tensor, offsets: Tensor | None) -> Tensor:
    """See `torchrec_ext.ops.distinct.fold_hash`."""
    if offsets is not None:
        ids = F.pad(scramble_bits(ids ^ BAG_SALT).cumsum(0), (1, 0))[offsets].diff()
    return scramble_bits(hashes) + ids


def scramble_bits(code: Tensor) -> Tensor:
    """A bijective 64-bit mixing function. Numba compiles it for scalars too."""
    code = (code + 1) * GOLDEN_RATIO
    code = (code ^ (code >> 32 & 0xFFFFFFFF)) * GOLDEN_RATIO
    return code ^ (code >> 32 & 0xFFFFFFFF)
