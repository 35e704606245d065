"""Checks of tensor values that never wait for a device."""

import torch
from torch import Tensor


def assert_on_device(condition: Tensor, message: str) -> None:
    """Checks a scalar ``condition``: a `ValueError` on CPU, and elsewhere a device assertion."""
    if condition.is_cpu and not torch.compiler.is_compiling():
        if not condition:
            raise ValueError(message)
    else:
        torch._assert_async(condition, message)


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Whether `torch.export` is tracing. PyTorch 2.11's own is also true under `torch.compile`."""
    return torch.compiler.is_exporting()
