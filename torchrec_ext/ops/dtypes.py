"""The dtype of a computation under autocast."""

import torch
from torch import Tensor


def get_compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix product of ``tensor`` would run, given autocast."""
    device_type = "cuda" if tensor.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type) and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(device_type)
    return tensor.dtype
