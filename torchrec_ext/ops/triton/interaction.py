"""AutoInt's interacting layer in one kernel, which writes no projection or attention map.

The backward kernel repeats the forward pass and writes the projections' gradients. Two matrix
products then give those of the input and the weight.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchrec_ext.ops.dtypes import get_compute_dtype
from torchrec_ext.ops.library import define_operator
from torchrec_ext.ops.triton.tiles import get_dot_precision, load_tile, pad_width, store_tile


@triton.jit
def _load_projection(
    weight: tl.tensor,
    bias: tl.tensor,
    first_row: tl.tensor,
    DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> tl.tuple:
    """One head's ``[BLOCK_D, BLOCK_H]`` weight, and its bias or zeros."""
    matrix = load_tile(weight, first_row, first_row + HEAD_DIM, DIM, DIM, BLOCK_H, BLOCK_D)
    shift = tl.zeros((1, BLOCK_H), tl.float32)
    if bias is not None:
        shift = load_tile(bias + first_row, 0, 1, 0, HEAD_DIM, 1, BLOCK_H).to(tl.float32)
    return tl.trans(matrix), shift


@triton.jit
def _apply_relu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _project(
    x: tl.tensor, projection: tl.tuple, HAS_BIAS: tl.constexpr, PRECISION: tl.constexpr
) -> tl.tensor:
    y = tl.dot(x, projection[0], input_precision=PRECISION)
    if HAS_BIAS:
        y = _apply_relu(y + projection[1])
    return y.to(x.dtype)


@triton.jit(do_not_specialize=["sample_count"])
def _interact(
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    dropout_mask: tl.tensor,
    grad_output: tl.tensor,
    result: tl.tensor,
    sample_count: tl.tensor,
    scale: tl.tensor,
    FIELDS: tl.constexpr,
    DIM: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_F: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_H: tl.constexpr,
    SAMPLES: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Fills ``result`` with the output or, given ``grad_output``, the projections' gradients.

    A program runs one head on ``SAMPLES`` samples.
    """
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    HAS_BIAS: tl.constexpr = bias is not None
    head, first = tl.program_id(0) % HEADS, tl.program_id(0).to(tl.int64) // HEADS * SAMPLES
    column = head * HEAD_DIM
    dtype = inputs.dtype.element_ty
    Wq = _load_projection(weight, bias, column, DIM, HEAD_DIM, BLOCK_D, BLOCK_H)
    Wk = _load_projection(weight, bias, column + WIDTH, DIM, HEAD_DIM, BLOCK_D, BLOCK_H)
    Wv = _load_projection(weight, bias, column + 2 * WIDTH, DIM, HEAD_DIM, BLOCK_D, BLOCK_H)
    Wr = _load_projection(weight, bias, column + 3 * WIDTH, DIM, HEAD_DIM, BLOCK_D, BLOCK_H)
    for sample in range(first, tl.minimum(first + SAMPLES, sample_count)):
        start, end = sample * FIELDS, (sample + 1) * FIELDS
        x = load_tile(inputs, start, end, DIM, DIM, BLOCK_F, BLOCK_D)
        q, k = _project(x, Wq, HAS_BIAS, PRECISION), _project(x, Wk, HAS_BIAS, PRECISION)
        v, r = _project(x, Wv, HAS_BIAS, PRECISION), _project(x, Wr, HAS_BIAS, PRECISION)
        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * scale
        scores = tl.where(tl.arange(0, BLOCK_F)[None, :] < FIELDS, scores, -float("inf"))
        weights = tl.exp(scores - tl.max(scores, 1)[:, None])
        weights *= 1 / tl.sum(weights, 1)[:, None]
        kept = weights
        if dropout_mask is not None:
            row = (sample * HEADS + head) * FIELDS
            factors = load_tile(dropout_mask, row, row + FIELDS, FIELDS, FIELDS, BLOCK_F, BLOCK_F)
            kept *= factors
        kept = kept.to(dtype)
        y = tl.dot(kept, v, r.to(tl.float32), PRECISION)
        if grad_output is None:
            store_tile(result + column, start, end, WIDTH, HEAD_DIM, _apply_relu(y))
        else:
            grad_r = load_tile(grad_output + column, start, end, WIDTH, HEAD_DIM, BLOCK_F, BLOCK_H)
            grad_r = tl.where(y > 0, grad_r, 0.0).to(dtype)
            grad_weights = tl.dot(grad_r, tl.trans(v), input_precision=PRECISION)
            if dropout_mask is not None:
                grad_weights *= factors
            grad_weights -= tl.sum(weights * grad_weights, 1)[:, None]
            grad_scores = (weights * grad_weights * scale).to(dtype)
            grads = (
                tl.dot(grad_scores, k, input_precision=PRECISION),
                tl.dot(tl.trans(grad_scores), q, input_precision=PRECISION),
                tl.dot(tl.trans(kept), grad_r, input_precision=PRECISION),
                grad_r,
            )
            projections = q, k, v, r
            for index in tl.static_range(4):
                grad = grads[index].to(dtype)
                if HAS_BIAS:
                    grad = tl.where(projections[index] > 0, grad, 0.0).to(dtype)
                store_tile(result + column + index * WIDTH, start, end, 4 * WIDTH, HEAD_DIM, grad)


def _allocate_result(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dropout_mask: Tensor | None,
    grad: Tensor | None,
    *_: Any,
) -> Tensor:
    return x.new_empty(*x.shape[:2], weight.shape[0] // (4 if grad is None else 1))


@define_operator("triton_interact", _allocate_result)
def _launch_kernel(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dropout_mask: Tensor | None,
    grad: Tensor | None,
    heads: int,
    scale: float,
) -> Tensor:
    result = _allocate_result(x, weight, bias, dropout_mask, grad)
    (sample_count, fields, dim), head_dim = x.shape, len(weight) // (4 * heads)
    # The fastest settings on an H200. Float32 leaves no shared memory for more stages.
    samples, stages = (4, 1) if x.dtype == torch.float32 else (8, 3)
    with torch.cuda.device_of(x):
        _interact[(triton.cdiv(sample_count, samples) * heads,)](
            *(x, weight, bias, dropout_mask, grad, result, sample_count, scale),
            FIELDS=fields,
            DIM=dim,
            HEADS=heads,
            HEAD_DIM=head_dim,
            BLOCK_F=pad_width(fields),
            BLOCK_D=pad_width(dim),
            BLOCK_H=pad_width(head_dim),
            SAMPLES=samples,
            PRECISION=get_dot_precision(x.dtype),
            num_stages=stages,
        )
    return result


class _Interact(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dropout_mask: Tensor | None,
        heads: int,
        scale: float,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias, dropout_mask)
        ctx.options = heads, scale
        return _launch_kernel(x, weight, bias, dropout_mask, None, heads, scale)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, bias, dropout_mask = ctx.saved_tensors
        grad = _launch_kernel(x, weight, bias, dropout_mask, grad.contiguous(), *ctx.options)
        grad = grad.flatten(0, 1)
        grad_bias = None if bias is None else grad.sum(0, dtype=bias.dtype)
        return (grad @ weight).view_as(x), grad.T @ x.flatten(0, 1), grad_bias, None, None, None


def interact(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    heads: int,
    scale: float,
    dropout_mask: Tensor | None,
) -> Tensor:
    """See `torchrec_ext.ops.interaction.interact`."""
    dtype = get_compute_dtype(x)
    tensors = x.to(dtype), weight.to(dtype), bias, dropout_mask
    contiguous = (None if tensor is None else tensor.contiguous() for tensor in tensors)
    return _Interact.apply(*contiguous, heads, scale)
