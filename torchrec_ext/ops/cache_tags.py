"""Tags that record a cached key's item, and the refresh period in which it was computed.

A tag is an int64: the period above 32 bits of the item's hash. It is stored as eight bytes in a
row's last eight columns, which every floating-point format of 16 bits or more holds exactly.
"""

import torch
from torch import Tensor

from torchrec_ext.ops import triton
from torchrec_ext.ops.pytorch import cache_tags as reference
from torchrec_ext.ops.pytorch.cache_tags import (
    TAG_COLUMNS,
    TICKS_PER_PERIOD,
    encode_tags,
    make_tags,
    read_tags,
)

__all__ = [
    "TAG_COLUMNS",
    "TICKS_PER_PERIOD",
    "encode_tags",
    "find_expired",
    "is_same_period",
    "make_tags",
    "read_tags",
]


def is_same_period(tags: Tensor, others: Tensor) -> Tensor:
    """Where two tags are of one refresh period, whichever items they belong to."""
    return tags >> 32 == others >> 32


def find_expired(
    table: Tensor, rows: Tensor, hashes: Tensor, tick: int, first_row: int = 0
) -> Tensor:
    """The positions, ascending, of the items whose row lacks their valid tag.

    It reads the device for their count.

    Args:
        table: The rows from ``first_row`` on, which must include all of ``rows``.
        rows: ``[n]``, each item's row.
        hashes: ``[n]``, each item's hash.
        tick: The current time, of which a refresh period has `TICKS_PER_PERIOD`.
    """
    if triton.supports_device(table.device):
        from torchrec_ext.ops.triton.cache_tags import flag_expired

        return flag_expired(table, rows, hashes, tick, first_row).nonzero().flatten()
    if not table.is_cpu:
        return reference.flag_expired(table, rows, hashes, tick, first_row).nonzero().flatten()
    from torchrec_ext.ops.cpu import cache_tags, jit

    arrays = map(jit.to_numpy, (table, rows, hashes))
    is_expired = cache_tags.flag_expired(jit.sync_thread_count(), *arrays, tick, first_row)
    return torch.from_numpy(is_expired.nonzero()[0])
