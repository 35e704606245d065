"""Buckets of the time between an event and its request."""

import torch
from torch import Tensor

# The last bucket starts at 34 years.
TIME_GAP_BUCKETS = 32


def bucket_time_gaps(seconds: Tensor) -> Tensor:
    """Maps gaps to log2 buckets: 0 below one second, ``b`` from ``2**(b - 1)`` up to ``2**b``."""
    exponent = torch.frexp(seconds.float().clamp(min=0.5)).exponent
    return exponent.clamp(max=TIME_GAP_BUCKETS - 1).long()
