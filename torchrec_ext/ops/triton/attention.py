"""Target attention and self-attention as operators over the one jagged attention kernel."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchrec_ext.ops.dtypes import get_compute_dtype
from torchrec_ext.ops.library import define_operator
from torchrec_ext.ops.tokens import Tokens
from torchrec_ext.ops.triton.attention_kernels import attend_backward, attend_forward
from torchrec_ext.ops.triton.tiles import get_dot_precision, pad_width

# With fewer programs than this, long segments are split so that they fill the GPU.
_MIN_PROGRAMS = 1024


def attend(
    queries: Tensor,
    tokens: Tokens,
    offsets: Tensor,
    candidate_offsets: Tensor | None,
    own_tokens: Tensor | None,
    scale: float,
) -> Tensor:
    """See `torchrec_ext.ops.attention.attend`.

    To the kernel, this is one head as wide as a token, with a query row for each candidate and
    attention head.
    """
    queries = queries.to(get_compute_dtype(queries))
    if own_tokens is not None:
        own_tokens = own_tokens[:, None].expand_as(queries)
    tensors = queries, tokens.to_dense(), own_tokens, offsets, candidate_offsets
    contiguous = (None if tensor is None else tensor.contiguous() for tensor in tensors)
    return _Attend.apply(*contiguous, scale)


def self_attend(qkv: Tensor, offsets: Tensor, scale: float) -> Tensor:
    """See `torchrec_ext.ops.self_attention.self_attend`."""
    qkv = qkv.to(get_compute_dtype(qkv))
    return _SelfAttend.apply(qkv.contiguous(), offsets.contiguous(), scale)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        queries: Tensor,
        tokens: Tensor,
        own: Tensor | None,
        offsets: Tensor,
        candidate_offsets: Tensor | None,
        scale: float,
    ) -> Tensor:
        inputs = queries, tokens, own, offsets, candidate_offsets
        output, log_sums = _attend_forward(*inputs, scale)
        ctx.save_for_backward(*inputs, output, log_sums)
        ctx.scale = scale
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        grad_queries, grad_tokens, *grad_own = _attend_backward(grad, ctx.scale, *ctx.saved_tensors)
        return grad_queries, grad_tokens, grad_own[0] if grad_own else None, None, None, None


class _SelfAttend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, offsets: Tensor, scale: float) -> Tensor:
        output, log_sums = _self_attend_forward(qkv, offsets, scale)
        ctx.save_for_backward(qkv, offsets, output, log_sums)
        ctx.scale = scale
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _self_attend_backward(grad, ctx.scale, *ctx.saved_tensors), None, None


def _allocate_outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """The output, and each softmax's log denominator."""
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)


def _allocate_gradients(
    queries: Tensor, tokens: Tensor, own: Tensor | None, *_: Any
) -> list[Tensor]:
    return [torch.empty_like(tensor) for tensor in (queries, tokens, own) if tensor is not None]


@define_operator("triton_attend", _allocate_outputs)
def _attend_forward(
    queries: Tensor,
    tokens: Tensor,
    own: Tensor | None,
    offsets: Tensor,
    candidate_offsets: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    outputs = _allocate_outputs(queries)
    inputs = queries, tokens, None, own
    _launch_kernel(attend_forward, inputs, outputs, candidate_offsets, offsets, scale)
    return outputs


@define_operator("triton_attend_backward", lambda grad, scale, *saved: _allocate_gradients(*saved))
def _attend_backward(
    grad: Tensor,
    scale: float,
    queries: Tensor,
    tokens: Tensor,
    own: Tensor | None,
    offsets: Tensor,
    candidate_offsets: Tensor | None,
    output: Tensor,
    log_sums: Tensor,
) -> list[Tensor]:
    grads = _allocate_gradients(queries, tokens, own)
    inputs = queries, tokens, None, own, output, log_sums, grad.contiguous()
    outputs = *grads[:2], None, None if own is None else grads[2]
    _launch_kernel(attend_backward, inputs, outputs, candidate_offsets, offsets, scale)
    return grads


@define_operator("triton_self_attend", lambda qkv, *_: _allocate_outputs(qkv[:, 0]))
def _self_attend_forward(qkv: Tensor, offsets: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    query, key, value = qkv.unbind(1)
    outputs = _allocate_outputs(query)
    _launch_kernel(attend_forward, (query, key, value, None), outputs, offsets, offsets, scale)
    return outputs


@define_operator("triton_self_attend_backward", lambda grad, scale, qkv, *_: torch.empty_like(qkv))
def _self_attend_backward(
    grad: Tensor, scale: float, qkv: Tensor, offsets: Tensor, output: Tensor, log_sums: Tensor
) -> Tensor:
    grad_qkv = torch.empty_like(qkv)
    inputs = *qkv.unbind(1), None, output, log_sums, grad.contiguous()
    _launch_kernel(attend_backward, inputs, (*grad_qkv.unbind(1), None), offsets, offsets, scale)
    return grad_qkv


class _Tiling(NamedTuple):
    query_rows: int
    key_rows: int
    warps: int


def _choose_tiling(query: Tensor, mean_length: float, is_self_attention: bool) -> _Tiling:
    """The tilings that were fastest on an H200, forward and backward together."""
    width, is_16_bit = pad_width(query.shape[-1]), query.element_size() == 2
    if not is_self_attention and width <= 64:
        return _Tiling(16, 32, 2)
    if is_self_attention and width <= 64:
        if is_16_bit and mean_length >= 32:
            return _Tiling(64, 64, 4) if width == 64 else _Tiling(32, 32, 2)
        return _Tiling(16, 16, 1)
    return _Tiling(16, 16, 2 if is_16_bit and not is_self_attention else 4)


def _launch_kernel(
    kernel: Any,
    inputs: tuple[Any, ...],
    outputs: tuple[Tensor | None, ...],
    query_offsets: Tensor | None,
    key_offsets: Tensor,
    scale: float,
) -> None:
    """``inputs`` are the kernel's leading arguments, starting with query, key and value."""
    query, key, is_self_attention = inputs[0], inputs[1], inputs[2] is not None
    (query_count, query_heads, dim), key_count = query.shape, key.shape[0]
    query_rows, heads = (1, query_heads) if is_self_attention else (query_heads, 1)
    programs = (key_offsets.shape[0] - 1) * heads
    if programs == 0:
        for output in outputs:
            if output is not None:
                output.zero_()
        return
    tiling = _choose_tiling(query, key_count * heads / programs, is_self_attention)
    tile_count = max(query_count * query_rows // tiling.query_rows, key_count // tiling.key_rows)
    splits = max(1, min(_MIN_PROGRAMS, tile_count * heads) // programs)
    with torch.cuda.device_of(query):
        kernel[programs, splits](
            *inputs,
            *outputs,
            query_offsets,
            key_offsets,
            query_count,
            key_count,
            scale,
            QUERY_ROWS=query_rows,
            STRIDE=3 * heads * dim if is_self_attention else dim,
            HEADS=heads,
            DIM=dim,
            BLOCK_D=pad_width(dim),
            BLOCK_M=tiling.query_rows,
            BLOCK_N=tiling.key_rows,
            PRECISION=get_dot_precision(query.dtype),
            num_warps=tiling.warps,
            num_stages=1,
            # Enables the assertion on offsets, without Triton's integer overflow checks.
            debug=True,
            sanitize_overflow=False,
        )
