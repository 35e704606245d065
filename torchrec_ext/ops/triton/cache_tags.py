"""The key table's tag check in one kernel, which reads each event's tag and none of its key."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchrec_ext.ops.pytorch import cache_tags

_BLOCK = 512


@triton.jit(do_not_specialize=["event_count", "tick", "first_row"])
def _flag_expired(
    tags: tl.tensor,
    rows: tl.tensor,
    hashes: tl.tensor,
    is_expired: tl.tensor,
    row_count: tl.tensor,
    event_count: tl.tensor,
    tick: tl.tensor,
    first_row: tl.tensor,
    STRIDE: tl.constexpr,
    TAG_COLUMNS: tl.constexpr,
    PERIOD_BITS: tl.constexpr,
    PHASE_FACTOR: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    events = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(rows + events, events < event_count, -1)
    code = tl.load(hashes + events, events < event_count, 0)
    # The same tag as `cache_tags.make_tags` gives.
    period = (tick + (row * PHASE_FACTOR & (1 << PERIOD_BITS) - 1) >> PERIOD_BITS) + 1
    expected = period << 32 | (code ^ code >> 32) & 0xFFFFFFFF
    columns = tl.arange(0, TAG_COLUMNS)[None, :]
    row -= first_row
    is_row = (row >= 0) & (row < row_count)
    stored = tl.load(tags + row[:, None] * STRIDE + columns, is_row[:, None], 0.0)
    differs = stored != (expected[:, None] >> 8 * columns & 0xFF).to(tl.int32).to(tl.float32)
    tl.store(is_expired + events, tl.max(differs.to(tl.int32), 1) > 0, events < event_count)


def flag_expired(table: Tensor, rows: Tensor, hashes: Tensor, tick: int, first_row: int) -> Tensor:
    """See `torchrec_ext.ops.cache_tags.find_expired`. The table's columns must be contiguous."""
    is_expired = rows.new_empty(len(rows), dtype=torch.bool)
    with torch.cuda.device_of(rows):
        _flag_expired[(triton.cdiv(len(rows), _BLOCK),)](
            table[:, -cache_tags.TAG_COLUMNS :],
            *(rows.contiguous(), hashes.contiguous(), is_expired, len(table), len(rows)),
            *(tick, first_row),
            STRIDE=table.stride(0),
            TAG_COLUMNS=cache_tags.TAG_COLUMNS,
            PERIOD_BITS=cache_tags.PERIOD_BITS,
            PHASE_FACTOR=cache_tags.PHASE_FACTOR,
            BLOCK=_BLOCK,
        )
    return is_expired
