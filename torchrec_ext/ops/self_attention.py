"""Multi-head self-attention within jagged sequences."""

import torch
from torch import Tensor

from torchrec_ext.ops import jagged, triton
from torchrec_ext.ops.pytorch import self_attention as reference


def self_attend(
    qkv: Tensor, offsets: Tensor, scale: float | None = None, *, max_length: int | None = None
) -> Tensor:
    """``softmax(scale * Q Kᵀ) V`` for each head, within each sequence, in both directions.

    Args:
        qkv: ``[n, 3, heads, head_dim]``, each token's query, key and value. Rows from
            ``offsets[-1]`` on are padding.
        offsets: ``[sequences + 1]``, non-decreasing from 0 to at most ``n``.
        scale: By default ``1 / sqrt(head_dim)``.
        max_length: An upper bound on a sequence's length. Where no kernel applies, sequences are
            padded to it, and without it the device is read.

    Returns:
        ``[n, heads, head_dim]``, with zeros in the padding.
    """
    if qkv.ndim != 4 or qkv.shape[1] != 3:
        raise ValueError(f"qkv must be [tokens, 3, heads, head_dim]; got {list(qkv.shape)}")
    if offsets.ndim != 1 or offsets.shape[0] == 0:
        raise ValueError(f"offsets must be [sequences + 1]; got {list(offsets.shape)}")
    arguments = qkv, offsets.long(), qkv.shape[3] ** -0.5 if scale is None else scale

    # The kernels are imported here, so that each device loads only its own compiler.
    if triton.supports_attention(qkv):
        from torchrec_ext.ops.triton import attention as triton_kernel

        return triton_kernel.self_attend(*arguments)
    if jagged.is_host_readable(qkv) and qkv.dtype != torch.float64:
        from torchrec_ext.ops.cpu import self_attention as cpu_kernel

        return cpu_kernel.self_attend(*arguments)
    return reference.self_attend(*arguments, max_length)
