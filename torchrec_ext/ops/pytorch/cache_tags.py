"""The format of a cache tag, and its check on any device."""

import torch
from torch import Tensor

TAG_COLUMNS = 8
PERIOD_BITS = 16
TICKS_PER_PERIOD = 1 << PERIOD_BITS
PHASE_FACTOR = 40503


def make_tags(rows: Tensor, hashes: Tensor, tick: int) -> Tensor:
    """The tags that are valid at ``tick``. No tag is 0, so an unwritten row never matches."""
    # Each row has its own phase, which spreads the expirations evenly over the steps.
    period = (tick + (rows * PHASE_FACTOR & TICKS_PER_PERIOD - 1) >> PERIOD_BITS) + 1
    return period << 32 | (hashes ^ hashes >> 32) & 0xFFFFFFFF


def encode_tags(tags: Tensor) -> Tensor:
    """``[n]`` tags as ``[n, TAG_COLUMNS]`` bytes."""
    return tags.contiguous().view(torch.uint8).view(-1, TAG_COLUMNS)


def read_tags(table: Tensor, indices: Tensor | None = None) -> Tensor:
    """The tags in the rows of ``table`` at ``indices``, or in all of its rows."""
    columns = table[:, -TAG_COLUMNS:]
    columns = columns if indices is None else columns.index_select(0, indices)
    return columns.flatten().to(torch.uint8).view(torch.int64)


def flag_expired(table: Tensor, rows: Tensor, hashes: Tensor, tick: int, first_row: int) -> Tensor:
    """See `torchrec_ext.ops.cache_tags.find_expired`."""
    return read_tags(table, rows - first_row) != make_tags(rows, hashes, tick)
