"""Index arithmetic for jagged tensors, which are flat values and ``[n + 1]`` offsets.

So that no shape depends on device data, a jagged tensor may have a host-known capacity above
``offsets[-1]``. The rows from ``offsets[-1]`` on are padding. They must be finite. Every operation
ignores them and gives them a zero gradient.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchrec_ext.ops.validation import assert_on_device


def is_host_readable(tensor: Tensor) -> bool:
    """Whether reading ``tensor`` is free, which it is only in eager mode on CPU.

    Tests patch this function to run the static-shape path on CPU.
    """
    return tensor.is_cpu and not torch.compiler.is_compiling()


def get_capacity(offsets: Tensor, bound: int) -> int:
    """The rows to allocate: ``offsets[-1]`` if reading it is free, or else its upper ``bound``."""
    if not is_host_readable(offsets):
        return bound
    total = int(offsets[-1])
    if total > bound:
        raise ValueError(f"offsets end at {total}, which exceeds the bound {bound}")
    return total


def to_offsets(lengths: Tensor) -> Tensor:
    """``[2, 0, 3]`` gives ``[0, 2, 2, 5]``."""
    return F.pad(lengths.cumsum(0), (1, 0))


def get_segment_ids(offsets: Tensor, capacity: int | None = None) -> Tensor:
    """``[0, 2, 2, 5]`` gives ``[0, 0, 2, 2, 2]``.

    With a ``capacity``, the device isn't read, and padding is assigned to the last segment.
    """
    if capacity is None or (is_host_readable(offsets) and offsets[-1] == capacity):
        return torch.repeat_interleave(offsets.diff())
    slots = torch.arange(capacity, device=offsets.device)
    return torch.searchsorted(offsets[1:], slots, right=True).clamp(max=offsets.shape[0] - 2)


def concat_ranges(
    starts: Tensor, lengths: Tensor, bound: int | None = None
) -> tuple[Tensor, Tensor]:
    """Concatenates ``arange(start, start + length)``. Returns the indices and their offsets.

    With an upper ``bound`` on ``lengths.sum()``, the device isn't read, and the result has the
    size that `get_capacity` gives. Its padding repeats the indices, or is 0 if there are none.
    """
    offsets = to_offsets(lengths)
    capacity = None if bound is None else get_capacity(offsets, bound)
    shifts = starts - offsets[:-1]
    if capacity is None or is_host_readable(offsets):
        shifts = shifts.index_select(0, torch.repeat_interleave(lengths))
        return shifts + torch.arange(shifts.shape[0], device=shifts.device), offsets
    # Cycling through the indices spreads the padding's gradient writes over many rows.
    slots = torch.arange(capacity, device=offsets.device) % offsets[-1].clamp(min=1)
    segments = torch.searchsorted(offsets[1:], slots, right=True)
    return slots + F.pad(shifts, (0, 1)).index_select(0, segments), offsets


def take_last(offsets: Tensor, count: int, value_count: int | None = None) -> tuple[Tensor, Tensor]:
    """The indices of each segment's last ``count`` values, and their offsets.

    With ``value_count``, the size of the values, the result is padded as in `concat_ranges`.
    """
    lengths = offsets.diff().clamp(max=count)
    bound = None if value_count is None else min(_round_up(value_count), lengths.shape[0] * count)
    return concat_ranges(offsets[1:] - lengths, lengths, bound)


def _round_up(size: int) -> int:
    """Adds under an eighth, so that similar batches have equal shapes and share a CUDA graph."""
    if torch.compiler.is_compiling():
        return size
    step = 1 << max(size.bit_length() - 4, 0)
    return -(-size // step) * step


def take(offsets: Tensor, segments: Tensor, bound: int | None = None) -> tuple[Tensor, Tensor]:
    """The indices of the values of ``segments``, which may repeat, as in `concat_ranges`."""
    starts, lengths = offsets.index_select(0, segments), offsets.diff().index_select(0, segments)
    return concat_ranges(starts, lengths, bound)


def get_padded_rows(offsets: Tensor, value_count: int, max_length: int | None) -> Tensor:
    """``[n, max_length]``: each segment's indices plus 1, followed by zeros.

    `gather_padded` takes the result. Without ``max_length``, the device is read.
    """
    lengths = offsets.diff()
    longest = F.pad(lengths, (0, 1)).max()
    assert_on_device(
        (offsets[0] == 0) & (lengths >= 0).all() & (offsets[-1] <= value_count),
        "offsets must be non-decreasing from 0 to at most the row count",
    )
    if max_length is not None:
        assert_on_device(longest <= max_length, "a sequence is longer than max_length")
    width: Any = longest.item() if max_length is None or is_host_readable(offsets) else max_length
    # Reductions reject a size of 0, and tracing cannot branch on whether an unknown size is 1.
    slots = torch.arange(1, max(width, 2) + 1, device=offsets.device)
    return torch.where(slots <= lengths[:, None], offsets[:-1, None] + slots, 0)


def gather_padded(values: Tensor, padded_rows: Tensor) -> Tensor:
    """``[n, max_length, width]`` rows of ``values``, with zeros where ``padded_rows`` is 0."""
    return F.embedding(padded_rows, F.pad(values, (0, 0, 1, 0)), padding_idx=0)
