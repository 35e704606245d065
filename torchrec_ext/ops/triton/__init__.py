"""Triton kernels for CUDA. Importing this package doesn't load Triton; its modules do."""

import functools
import logging
from typing import Any

import torch
from torch import Tensor

from torchrec_ext.ops.dtypes import get_compute_dtype

logger = logging.getLogger(__name__)

_MIN_COMPUTE_CAPABILITY = 8, 0
_MAX_ATTENTION_WIDTH = 256
_INTERACTION_SHARED_BYTES = 160 * 1024


@torch.compiler.assume_constant_result
def supports_device(device: torch.device, shared_bytes: int = 0) -> bool:
    """Whether kernels that need ``shared_bytes`` of shared memory run on ``device``.

    They don't under `torch.export`, whose program must load without this package.
    """
    if device.type != "cuda" or torch.compiler.is_exporting() or not _probe_device(device):
        return False
    properties: Any = torch.cuda.get_device_properties(device)
    return shared_bytes <= properties.shared_memory_per_block_optin


def supports_attention(queries: Tensor) -> bool:
    """Whether the attention kernel takes ``queries``, whose last dimension is a head's width."""
    fits = queries.dtype != torch.float64 and queries.shape[-1] <= _MAX_ATTENTION_WIDTH
    return fits and supports_device(queries.device)


def supports_interaction(x: Tensor, head_dim: int) -> bool:
    """Whether a sample of ``[n, fields, dim]`` and a head's weights fit the interaction kernel."""
    max_head_dim = 32 if get_compute_dtype(x) == torch.float32 else 64
    fits = x.dtype != torch.float64 and max(x.shape[1:]) <= 64 and head_dim <= max_head_dim
    return fits and supports_device(x.device, _INTERACTION_SHARED_BYTES)


@functools.cache
def _probe_device(device: torch.device) -> bool:
    if torch.version.hip or torch.cuda.get_device_capability(device) < _MIN_COMPUTE_CAPABILITY:
        return False
    try:
        import triton

        # Builds Triton's driver module, which needs a C compiler and Python's headers.
        triton.runtime.driver.active.get_current_target()
    except Exception as error:
        logger.warning("Triton is unavailable, so slower PyTorch operators are used: %s", error)
        return False
    return True
