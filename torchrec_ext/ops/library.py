"""Registration of kernels as PyTorch operators, which `torch.compile` treats as opaque calls."""

from collections.abc import Callable
from typing import Any

import torch


def define_operator[Kernel: Callable[..., Any]](
    name: str, allocate_outputs: Callable[..., Any]
) -> Callable[[Kernel], Kernel]:
    """Registers an annotated function as ``torchrec_ext::name``, without a gradient.

    A call costs far less host time than one of a `torch.library.custom_op`.

    Args:
        name: The operator's name.
        allocate_outputs: Takes the function's arguments and returns uninitialized outputs.
    """

    def register(kernel: Kernel) -> Any:
        qualified_name = f"torchrec_ext::{name}"
        torch.library.define(qualified_name, torch.library.infer_schema(kernel, mutates_args=()))
        torch.library.impl(qualified_name, "default", kernel)
        torch.library.register_fake(qualified_name, allocate_outputs)
        return getattr(torch.ops.torchrec_ext, name).default

    return register
