"""Self-attention on CPU, one head of one sequence at a time.

A vector holds one column of `LANES` tokens, so no sum crosses lanes and any head width works. The
backward pass recomputes the weights, so memory is linear in the length. Each sequence belongs to
one thread, so results don't depend on the thread count.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from numpy import ndarray
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchrec_ext.ops.cpu import simd
from torchrec_ext.ops.cpu.jit import check_offsets, jit_helper, jit_kernel, partition_work, to_numpy
from torchrec_ext.ops.cpu.simd import LANES


def self_attend(qkv: Tensor, offsets: Tensor, scale: float) -> Tensor:
    """See `torchrec_ext.ops.self_attention.self_attend`."""
    check_offsets("offsets", to_numpy(offsets), len(qkv), is_padded=True)
    return _SelfAttend.apply(qkv.float().contiguous(), offsets, scale).to(qkv.dtype)


class _SelfAttend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, offsets: Tensor, scale: float) -> Tensor:
        output = qkv.new_empty(len(qkv), *qkv.shape[2:])
        output[offsets[-1] :] = 0
        log_sums = qkv.new_empty(output.shape[:2])
        _run_forward(*_plan_work(qkv, offsets), scale, *map(to_numpy, (qkv, output, log_sums)))
        ctx.save_for_backward(qkv, offsets, output, log_sums)
        ctx.scale = scale
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        qkv, offsets, output, log_sums = ctx.saved_tensors
        grad_qkv = torch.empty_like(qkv)
        grad_qkv[offsets[-1] :] = 0
        arrays = map(to_numpy, (qkv, output, log_sums, grad, grad_qkv))
        _run_backward(*_plan_work(qkv, offsets), ctx.scale, *arrays)
        return grad_qkv, None, None


def _plan_work(qkv: Tensor, offsets: Tensor) -> tuple[ndarray, ndarray, ndarray]:
    """Each thread's range of sequences, their offsets, and each thread's scratch memory."""
    bounds = to_numpy(offsets)
    lengths = np.diff(bounds, prepend=0)
    partitions = partition_work((lengths * (lengths + 2 * LANES)).cumsum())
    head_dim = qkv.shape[3]
    shape = (
        len(partitions) - 1,
        4 + -(-head_dim // LANES),
        max(lengths.max(), head_dim) + LANES,
        LANES,
    )
    return partitions, bounds, to_numpy(qkv.new_zeros(shape))


@jit_kernel(parallel=True)
def _run_forward(
    partitions: ndarray,
    offsets: ndarray,
    scratch: ndarray,
    scale: float,
    qkv: ndarray,
    output: ndarray,
    log_sums: ndarray,
) -> None:
    for thread in prange(len(partitions) - 1):
        for sequence in range(partitions[thread], partitions[thread + 1]):
            rows = slice(offsets[sequence], offsets[sequence + 1])
            for head in range(qkv.shape[2]):
                results = output[rows, head], log_sums[rows, head]
                _attend_head(scratch[thread], scale, qkv[rows, :, head], *results)


@jit_kernel(parallel=True)
def _run_backward(
    partitions: ndarray,
    offsets: ndarray,
    scratch: ndarray,
    scale: float,
    qkv: ndarray,
    output: ndarray,
    log_sums: ndarray,
    grad: ndarray,
    grad_qkv: ndarray,
) -> None:
    for thread in prange(len(partitions) - 1):
        for sequence in range(partitions[thread], partitions[thread + 1]):
            rows = slice(offsets[sequence], offsets[sequence + 1])
            for head in range(qkv.shape[2]):
                saved = qkv[rows, :, head], output[rows, head], log_sums[rows, head]
                grads = grad[rows, head], grad_qkv[rows, :, head]
                _backpropagate_head(scratch[thread], scale, *saved, *grads)


@jit_helper
def _attend_head(
    scratch: ndarray, scale: float, qkv: ndarray, output: ndarray, log_sums: ndarray
) -> None:
    """Fills ``[length, head_dim]`` ``output``, and each query's log denominator."""
    q, k, v = qkv[:, 0], qkv[:, 1], qkv[:, 2]
    columns, weights, totals = scratch[0], scratch[1], scratch[2]
    for first in range(0, len(q), LANES):
        block = slice(first, first + LANES)
        _compute_dots(k, q[block], scale, columns, weights)
        maxima, sums = simd.splat(-np.inf), simd.splat(0.0)
        for index in range(0, len(k) * LANES, LANES):
            maxima = simd.maximum(maxima, simd.load(weights, index))
        for index in range(0, len(k) * LANES, LANES):
            weight = simd.exp(simd.load(weights, index) - maxima)
            simd.store(weights, index, weight)
            sums = sums + weight
        _sum_rows(v, weights, simd.splat(1.0) / sums, columns, output[block])
        simd.store(totals, 0, maxima)
        simd.store(totals, LANES, sums)
        for lane in range(len(q[block])):
            log_sums[first + lane] = totals[0, lane] + np.log(totals[1, lane])


@jit_helper
def _backpropagate_head(
    scratch: ndarray,
    scale: float,
    qkv: ndarray,
    output: ndarray,
    log_sums: ndarray,
    grad: ndarray,
    grad_qkv: ndarray,
) -> None:
    """Takes `LANES` keys at a time, and accumulates the queries' gradient in ``scratch``."""
    q, k, v = qkv[:, 0], qkv[:, 1], qkv[:, 2]
    length, head_dim = q.shape
    columns, weights, grad_scores = scratch[0], scratch[1], scratch[2]
    # Each query's weighted mean of its weights' gradients, and its gradient by LANES columns.
    means, grad_q = scratch[3, :, 0], scratch[4:]
    for query in range(length):
        means[query] = 0
        for column in range(head_dim):
            means[query] += grad[query, column] * output[query, column]
        for part in grad_q:
            simd.store(part, query * LANES, simd.splat(0.0))

    for first in range(0, length, LANES):
        block, count = slice(first, first + LANES), min(LANES, length - first)
        _compute_dots(q, k[block], scale, columns, weights)
        _compute_dots(grad, v[block], 1.0, columns, grad_scores)
        for query in range(length):
            weight = simd.exp(simd.load(weights, query * LANES) - simd.splat(log_sums[query]))
            centered = simd.load(grad_scores, query * LANES) - simd.splat(means[query])
            simd.store(weights, query * LANES, weight)
            simd.store(grad_scores, query * LANES, weight * centered)
        _sum_rows(q, grad_scores, simd.splat(scale), columns, grad_qkv[block, 1])
        _sum_rows(grad, weights, simd.splat(1.0), columns, grad_qkv[block, 2])
        for index, part in enumerate(grad_q):
            for key in range(count):
                vector = simd.load_first(k[first + key], index * LANES, head_dim - index * LANES)
                simd.store(columns, key * LANES, vector)
            _combine_vectors(grad_scores[:length, :count], columns, simd.splat(scale), weights)
            for start in range(0, length * LANES, LANES):
                simd.store(part, start, simd.load(part, start) + simd.load(weights, start))

    for query in range(length):
        for column in range(head_dim):
            grad_qkv[query, 0, column] = grad_q[column // LANES, query, column % LANES]


@jit_helper
def _compute_dots(
    rows: ndarray, block: ndarray, scale: float, columns: ndarray, dots: ndarray
) -> None:
    """``dots[row, lane] = scale * rows[row] · block[lane]``. ``columns`` is scratch memory."""
    # Unused lanes repeat the last token, so that they never compute on slow subnormal numbers.
    for lane in range(LANES):
        token = block[min(lane, len(block) - 1)]
        for column in range(len(token)):
            columns[column, lane] = token[column]
    _combine_vectors(rows, columns, simd.splat(scale), dots)


@jit_helper
def _sum_rows(
    rows: ndarray, weights: ndarray, factors: Any, columns: ndarray, block: ndarray
) -> None:
    """``block[lane] = factors[lane] * Σ weights[row, lane] * rows[row]``."""
    _combine_vectors(rows.T, weights, factors, columns)
    for lane in range(len(block)):
        for column in range(block.shape[1]):
            block[lane, column] = columns[column, lane]


@jit_helper
def _combine_vectors(
    coefficients: ndarray, vectors: ndarray, factors: Any, result: ndarray
) -> None:
    """``result[i] = factors * Σ coefficients[i, j] * vectors[j]``, for four ``i`` at a time."""
    last = len(coefficients) - 1
    for first in range(0, last + 1, 4):
        w, x = coefficients[first], coefficients[min(first + 1, last)]
        y, z = coefficients[min(first + 2, last)], coefficients[min(first + 3, last)]
        a = b = c = d = simd.splat(0.0)
        for index in range(len(w)):
            vector = simd.load(vectors, index * LANES)
            a = simd.fma(simd.splat(w[index]), vector, a)
            b = simd.fma(simd.splat(x[index]), vector, b)
            c = simd.fma(simd.splat(y[index]), vector, c)
            d = simd.fma(simd.splat(z[index]), vector, d)
        simd.store(result, first * LANES, a * factors)
        simd.store(result, (first + 1) * LANES, b * factors)
        simd.store(result, (first + 2) * LANES, c * factors)
        simd.store(result, (first + 3) * LANES, d * factors)
