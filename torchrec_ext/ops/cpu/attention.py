"""Target attention on CPU, as three sparse products and a softmax.

A candidate's weights are a ``[heads, length]`` block at ``heads * offsets[candidate]``. Every sum
has a fixed order, so results don't depend on the thread count.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numba import prange
from numpy import ndarray
from torch import Tensor
from torch.autograd.function import once_differentiable

from torchrec_ext.ops.cpu import simd
from torchrec_ext.ops.cpu.jit import (
    check_offsets,
    jit_helper,
    jit_kernel,
    partition_work,
    sync_thread_count,
    to_numpy,
)
from torchrec_ext.ops.cpu.simd import LANES
from torchrec_ext.ops.sequences import expand_sequences
from torchrec_ext.ops.tokens import Tokens

_PREFETCH_DISTANCE = 6


def attend(
    queries: Tensor,
    tokens: Tokens,
    offsets: Tensor,
    candidate_offsets: Tensor | None,
    own_tokens: Tensor | None,
    scale: float,
) -> Tensor:
    """See `torchrec_ext.ops.attention.attend`."""
    check_offsets("offsets", to_numpy(offsets), tokens.count, is_padded=True)
    if candidate_offsets is not None:
        check_offsets("candidate_offsets", to_numpy(candidate_offsets), len(queries))
    tokens, offsets = expand_sequences(tokens, offsets, candidate_offsets, len(queries), own_tokens)
    rows, tables = tokens.get_indices(), (table.float() for table in tokens.tables)
    for table, index in zip(tokens.tables, map(to_numpy, rows), strict=True):
        if len(index) != tokens.count or (
            len(index) and not 0 <= index.min() <= index.max() < len(table)
        ):
            raise ValueError(f"tokens.rows must be {tokens.count} indices in [0, {len(table)})")
    scaled = queries.float() if scale == 1 else queries.float() * scale
    if not torch.is_grad_enabled():
        pooled, _ = _run_products(scaled, offsets, list(tables), rows, scaled.new_empty(0))
        return pooled.to(queries.dtype)
    return _Attend.apply(scaled.contiguous(), offsets, rows, *tables).to(queries.dtype)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, offsets: Tensor, rows: list[Tensor], *tables: Tensor
    ) -> Tensor:
        pooled, weights = _run_products(queries, offsets, tables, rows, queries.new_empty(0))
        ctx.save_for_backward(weights, queries, offsets, *tables, *rows)
        return pooled

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        weights, queries, offsets, *saved = ctx.saved_tensors
        tables, rows = saved[: len(saved) // 2], saved[len(saved) // 2 :]
        grad = grad.contiguous()
        grad_queries, grad_scores = _run_products(grad, offsets, tables, rows, weights)
        factors = [to_numpy(part) for part in (offsets, grad_scores, queries, weights, grad)]
        grad_tables, start = [table.new_zeros(table.shape) for table in tables], 0
        for table, index in zip(map(to_numpy, grad_tables), map(to_numpy, rows), strict=True):
            _scatter_gradients(sync_thread_count(), *factors, table, index, start)
            start += table.shape[1]
        return grad_queries, None, None, *grad_tables


def _run_products(
    vectors: Tensor,
    offsets: Tensor,
    tables: Sequence[Tensor],
    rows: Sequence[Tensor],
    weights: Tensor,
) -> tuple[Tensor, Tensor]:
    """Returns the ``pooled`` and ``factors`` of `_multiply_tokens`."""
    bounds = to_numpy(offsets)
    results = vectors.new_empty(vectors.shape), vectors.new_empty(vectors.shape[1] * bounds[-1])
    tokens = tuple(map(to_numpy, tables)), tuple(to_numpy(index.long()) for index in rows)
    arrays = map(to_numpy, (vectors, weights, *results))
    _multiply_tokens(partition_work(bounds), bounds, *tokens, *arrays)
    return results


@jit_kernel(parallel=True)
def _multiply_tokens(
    partitions: ndarray,
    offsets: ndarray,
    tables: tuple[ndarray, ...],
    rows: tuple[ndarray, ...],
    vectors: ndarray,
    weights: ndarray,
    pooled: ndarray,
    factors: ndarray,
) -> None:
    """``pooled[c, h] = Σ factors[c, h, t] * token[t]``, where ``factors = f(vectors · tokens)``.

    With empty ``weights``, ``f`` is the softmax. Otherwise it is the backward pass of the softmax
    that gave ``weights``. A candidate's tokens stay in the cache between the two products.
    """
    heads = vectors.shape[1]
    for thread in prange(len(partitions) - 1):
        for candidate in range(partitions[thread], partitions[thread + 1]):
            first, end = offsets[candidate], offsets[candidate + 1]
            block, start = factors[first * heads : end * heads], 0
            block[:] = 0
            for part in range(len(tables)):
                _add_dots(vectors[candidate], tables[part], rows[part][first:end], start, block)
                start += tables[part].shape[1]
            for index in range(first * heads, end * heads, max(end - first, 1)):
                if len(weights):
                    _backpropagate_softmax(weights, factors, index, index + end - first)
                else:
                    _apply_softmax(factors, index, index + end - first)
            for part in range(len(tables) - 1, -1, -1):
                start -= tables[part].shape[1]
                _pool_tokens(block, tables[part], rows[part][first:end], start, pooled[candidate])


@jit_helper
def _get_four_heads(first: int, heads: int) -> tuple[int, int, int, int]:
    """Four heads share each load. Past the last head, it is repeated."""
    return first, min(first + 1, heads - 1), min(first + 2, heads - 1), min(first + 3, heads - 1)


@jit_helper
def _add_dots(vectors: ndarray, table: ndarray, rows: ndarray, start: int, out: ndarray) -> None:
    """``out[h, t] += vectors[h] · token[t]``, over this table's columns."""
    (heads, stride), width, length = vectors.shape, table.shape[1], len(rows)
    for head in range(0, heads, 4):
        h0, h1, h2, h3 = _get_four_heads(head, heads)
        for token in range(length):
            a = b = c = d = simd.splat(0.0)
            row, upcoming = rows[token], rows[min(token + _PREFETCH_DISTANCE, length - 1)]
            for column in range(0, width, LANES):
                simd.prefetch(table, upcoming * width + column)
                remaining, index = width - column, start + column
                value = simd.load_first(table, row * width + column, remaining)
                a = simd.fma(value, simd.load_first(vectors, h0 * stride + index, remaining), a)
                b = simd.fma(value, simd.load_first(vectors, h1 * stride + index, remaining), b)
                c = simd.fma(value, simd.load_first(vectors, h2 * stride + index, remaining), c)
                d = simd.fma(value, simd.load_first(vectors, h3 * stride + index, remaining), d)
            out[h0 * length + token] += simd.reduce_sum(a)
            if h1 > h0:
                out[h1 * length + token] += simd.reduce_sum(b)
            if h2 > h1:
                out[h2 * length + token] += simd.reduce_sum(c)
            if h3 > h2:
                out[h3 * length + token] += simd.reduce_sum(d)


@jit_helper
def _pool_tokens(weights: ndarray, table: ndarray, rows: ndarray, start: int, out: ndarray) -> None:
    """``out[h] = Σ weights[h, t] * token[t]``, in this table's columns."""
    (heads, stride), width, length = out.shape, table.shape[1], len(rows)
    for head in range(0, heads, 4):
        h0, h1, h2, h3 = _get_four_heads(head, heads)
        for column in range(0, width, LANES):
            remaining, index = width - column, start + column
            a = b = c = d = simd.splat(0.0)
            for token in range(length):
                value = simd.load_first(table, rows[token] * width + column, remaining)
                a = simd.fma(value, simd.broadcast(weights, h0 * length + token), a)
                b = simd.fma(value, simd.broadcast(weights, h1 * length + token), b)
                c = simd.fma(value, simd.broadcast(weights, h2 * length + token), c)
                d = simd.fma(value, simd.broadcast(weights, h3 * length + token), d)
            simd.store_first(out, h0 * stride + index, remaining, a)
            simd.store_first(out, h1 * stride + index, remaining, b)
            simd.store_first(out, h2 * stride + index, remaining, c)
            simd.store_first(out, h3 * stride + index, remaining, d)


@jit_kernel(parallel=True)
def _scatter_gradients(
    thread_count: int,
    offsets: ndarray,
    grad_scores: ndarray,
    queries: ndarray,
    weights: ndarray,
    grad_pooled: ndarray,
    grad_table: ndarray,
    rows: ndarray,
    start: int,
) -> None:
    """Adds each token's gradients, as a key and as a value, to its row."""
    (_, heads, stride), width = queries.shape, grad_table.shape[1]
    for thread in prange(thread_count):
        for candidate in range(len(offsets) - 1):
            first, length = offsets[candidate], offsets[candidate + 1] - offsets[candidate]
            for token in range(length):
                row = rows[first + token]
                # A row has one owner, so there are no races. Blocks of rows keep cache lines apart.
                if np.uint32(row >> 3) % np.uint32(thread_count) != thread:
                    continue
                for column in range(0, width, LANES):
                    remaining = width - column
                    as_key = simd.load_first(grad_table, row * width + column, remaining)
                    as_value = simd.splat(0.0)
                    for head in range(heads):
                        pair = first * heads + head * length + token
                        index = (candidate * heads + head) * stride + start + column
                        query = simd.load_first(queries, index, remaining)
                        as_key = simd.fma(simd.broadcast(grad_scores, pair), query, as_key)
                        grad = simd.load_first(grad_pooled, index, remaining)
                        as_value = simd.fma(simd.broadcast(weights, pair), grad, as_value)
                    simd.store_first(grad_table, row * width + column, remaining, as_key + as_value)


@jit_helper
def _apply_softmax(scores: ndarray, first: int, end: int) -> None:
    """Replaces ``scores[first:end]`` with its softmax."""
    peaks, sums = simd.splat(-np.inf), simd.splat(0.0)
    for index in range(first, end, LANES):
        vector = simd.fill_tail(simd.load_first(scores, index, end - index), end - index, -np.inf)
        peaks = simd.maximum(peaks, vector)
    peak = simd.splat(simd.reduce_max(peaks))
    for index in range(first, end, LANES):
        vector = simd.exp(simd.load_first(scores, index, end - index) - peak)
        sums = sums + simd.fill_tail(vector, end - index, 0.0)
        simd.store_first(scores, index, end - index, vector)
    scale = simd.splat(1 / simd.reduce_sum(sums))
    for index in range(first, end, LANES):
        simd.store_first(
            scores, index, end - index, simd.load_first(scores, index, end - index) * scale
        )


@jit_helper
def _backpropagate_softmax(weights: ndarray, grads: ndarray, first: int, end: int) -> None:
    """Turns the gradient of ``weights[first:end]`` into that of its scores, in place."""
    sums = simd.splat(0.0)
    for index in range(first, end, LANES):
        weight = simd.load_first(weights, index, end - index)
        sums = simd.fma(weight, simd.load_first(grads, index, end - index), sums)
    mean = simd.splat(simd.reduce_sum(sums))
    for index in range(first, end, LANES):
        centred = simd.load_first(grads, index, end - index) - mean
        simd.store_first(
            grads, index, end - index, simd.load_first(weights, index, end - index) * centred
        )
