"""Attention of candidates over jagged sequences of tokens."""

import torch
from torch import Tensor

from torchrec_ext.ops import jagged, triton
from torchrec_ext.ops.pytorch import attention as reference
from torchrec_ext.ops.tokens import Tokens


def get_attention_backend(device: torch.device) -> str:
    """The kernels that eager attention uses on ``device``, for the dtypes and widths they take."""
    if triton.supports_device(device):
        return "triton"
    return "numba" if device.type == "cpu" else "torch"


def attend(
    queries: Tensor,
    tokens: Tokens,
    offsets: Tensor,
    candidate_offsets: Tensor | None = None,
    own_tokens: Tensor | None = None,
    *,
    scale: float = 1.0,
    max_length: int | None = None,
) -> Tensor:
    """Averages each candidate's tokens by ``softmax(scale * query · token)``, once per head.

    Tokens serve as both keys and values. Callers fold the key projection into the queries and
    apply the value projection to the result, so no token is ever projected.

    Args:
        queries: ``[C, heads, width]``.
        tokens: ``n`` vectors of that width. Those from ``offsets[-1]`` on are padding.
        offsets: ``[S + 1]``, the sequences of ``tokens``.
        candidate_offsets: ``[S + 1]``, from 0 to ``C``: the candidates that share each sequence.
            By default, each candidate has its own.
        own_tokens: ``[C, width]``, one more token that only its candidate attends to.
        scale: A factor on the scores.
        max_length: An upper bound on a sequence's length, without ``own_tokens``. Where no kernel
            applies, sequences are padded to it, and without it the device is read.

    Returns:
        ``[C, heads, width]``, with zeros for a candidate that has no tokens.
    """
    width = sum(table.shape[1] for table in tokens.tables)
    if queries.ndim != 3 or queries.shape[2] != width:
        raise ValueError(f"queries must be [C, heads, {width}]; got {list(queries.shape)}")
    candidate_count = queries.shape[0]
    offset_count = candidate_count + 1 if candidate_offsets is None else candidate_offsets.shape[0]
    if offsets.shape != (offset_count,):
        raise ValueError(f"offsets must be [{offset_count}]; got {list(offsets.shape)}")
    if own_tokens is not None and own_tokens.shape != (candidate_count, width):
        raise ValueError(
            f"own_tokens must be [{candidate_count}, {width}]; got {list(own_tokens.shape)}"
        )
    candidate_offsets = None if candidate_offsets is None else candidate_offsets.long()
    arguments = queries, tokens, offsets.long(), candidate_offsets, own_tokens, scale

    # The kernels are imported here, so that each device loads only its own compiler.
    if triton.supports_attention(queries):
        from torchrec_ext.ops.triton import attention as triton_kernel

        return triton_kernel.attend(*arguments)
    if jagged.is_host_readable(queries) and queries.dtype != torch.float64:
        from torchrec_ext.ops.cpu import attention as cpu_kernel

        return cpu_kernel.attend(*arguments)
    return reference.attend(*arguments, max_length)


def compute_attention_weights(queries: Tensor, tokens: Tokens, offsets: Tensor) -> Tensor:
    """The ``[offsets[-1], heads]`` weights that `attend` gives the tokens. Reads the device."""
    padded_rows = jagged.get_padded_rows(offsets, tokens.count, None)
    padded, is_token = jagged.gather_padded(tokens.to_dense(), padded_rows), padded_rows > 0
    return reference.compute_weights(queries, padded.to(queries.dtype), is_token).mT[is_token]
