"""Attention of each segment's queries over the same segment's keys, forward and backward.

The grid is ``(segments * HEADS, splits)``. A program takes every ``splits``-th tile of its
segment and is the only writer of those rows, so there are no atomics and results are reproducible.

``value=None`` makes the keys the values. ``own`` gives each query row one more key and value,
which only that row attends to. A query offset counts ``QUERY_ROWS`` rows.

Keys from the last offset on are padding, and so are queries in self-attention. Their outputs and
gradients are set to zero.
"""

import triton
import triton.language as tl

from torchrec_ext.ops.triton.tiles import load_tile, store_tile


@triton.jit
def _load_range(
    offsets: tl.tensor, total: tl.tensor, HEADS: tl.constexpr, IS_PADDED: tl.constexpr
) -> tl.tuple:
    """This program's segment. Without offsets, segment ``i`` is ``[i, i + 1)``."""
    segment = tl.program_id(0).to(tl.int64) // HEADS
    start, end = segment, segment + 1
    if offsets is not None:
        start, end = tl.load(offsets + start), tl.load(offsets + end)
        is_valid = (start >= 0) & (start <= end) & (end <= total)
        is_valid &= (segment > 0) | (start == 0)
        if not IS_PADDED:
            is_valid &= (tl.program_id(0) + HEADS < tl.num_programs(0)) | (end == total)
        tl.device_assert(is_valid, "offsets must be non-decreasing from 0 to the row count")
    return start, end


@triton.jit
def _zero_padding(
    matrix: tl.tensor,
    offsets: tl.tensor,
    row_count: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Zeroes one head's rows from the last offset on. That head's programs divide the work."""
    ROWS: tl.constexpr = 16
    segments, splits = tl.num_programs(0) // HEADS, tl.num_programs(1)
    tile = (tl.program_id(0) // HEADS * splits + tl.program_id(1)).to(tl.int64)
    first = tl.maximum(tl.load(offsets + segments), 0) + tile * ROWS
    zeros = tl.zeros((ROWS, BLOCK_D), matrix.dtype.element_ty)
    for start in range(first, row_count, segments * splits * ROWS):
        store_tile(matrix, start, row_count, STRIDE, DIM, zeros)


@triton.jit(do_not_specialize=["query_count", "key_count"])
def attend_forward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    own: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    query_offsets: tl.tensor,
    key_offsets: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    scale: tl.tensor,
    QUERY_ROWS: tl.constexpr,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Fills ``output``, and ``log_sums`` with each softmax's log denominator."""
    query_start, query_end = _load_range(query_offsets, query_count, HEADS, value is not None)
    query_start, query_end = query_start * QUERY_ROWS, query_end * QUERY_ROWS
    key_start, key_end = _load_range(key_offsets, key_count, HEADS, True)
    head = tl.program_id(0) % HEADS
    column = head * DIM
    for m in range(
        query_start + tl.program_id(1) * BLOCK_M, query_end, tl.num_programs(1) * BLOCK_M
    ):
        q = load_tile(query + column, m, query_end, STRIDE, DIM, BLOCK_M, BLOCK_D)
        if own is None:
            row_max = tl.full((BLOCK_M,), -1e30, tl.float32)
            row_sum = tl.zeros((BLOCK_M,), tl.float32)
            total = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
        else:
            total = load_tile(own + column, m, query_end, STRIDE, DIM, BLOCK_M, BLOCK_D)
            total = total.to(tl.float32)
            row_max, row_sum = tl.sum(q * total, 1) * scale, tl.full((BLOCK_M,), 1, tl.float32)
        for n in range(key_start, key_end, BLOCK_N):
            k = load_tile(key + column, n, key_end, STRIDE, DIM, BLOCK_N, BLOCK_D).to(q.dtype)
            v = k
            if value is not None:
                v = load_tile(value + column, n, key_end, STRIDE, DIM, BLOCK_N, BLOCK_D)
            scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * scale
            is_key = tl.arange(0, BLOCK_N)[None, :] < (key_end - n).to(tl.int32)
            scores = tl.where(is_key, scores, -float("inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights, decay = tl.exp(scores - new_max[:, None]), tl.exp(row_max - new_max)
            row_sum, row_max = row_sum * decay + tl.sum(weights, 1), new_max
            total = tl.dot(weights.to(q.dtype), v, total * decay[:, None], PRECISION)
        # A segment without keys has a sum of 0 and an output of zeros.
        row_sum = tl.where(row_sum == 0, 1.0, row_sum)
        store_tile(output + column, m, query_end, HEADS * DIM, DIM, total / row_sum[:, None])
        store_tile(log_sums + head, m, query_end, HEADS, 1, (row_max + tl.log(row_sum))[:, None])
    if value is not None:
        _zero_padding(output + column, query_offsets, query_count, HEADS * DIM, HEADS, DIM, BLOCK_D)


@triton.jit
def _load_output_terms(
    output: tl.tensor,
    log_sums: tl.tensor,
    grad_output: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tl.tuple:
    """A tile of ``grad_output``, its row-wise products with ``output``, and ``log_sums``."""
    head, rows = tl.program_id(0) % HEADS, tl.arange(0, BLOCK_M)
    grad_o = load_tile(grad_output + head * DIM, start, end, HEADS * DIM, DIM, BLOCK_M, BLOCK_D)
    o = load_tile(output + head * DIM, start, end, HEADS * DIM, DIM, BLOCK_M, BLOCK_D)
    log_sum = tl.load(log_sums + start * HEADS + head + rows * HEADS, rows < end - start, 0.0)
    return grad_o, tl.sum(grad_o.to(tl.float32) * o.to(tl.float32), 1), log_sum


@triton.jit(do_not_specialize=["query_count", "key_count"])
def attend_backward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    own: tl.tensor,
    output: tl.tensor,
    log_sums: tl.tensor,
    grad_output: tl.tensor,
    grad_query: tl.tensor,
    grad_key: tl.tensor,
    grad_value: tl.tensor,
    grad_own: tl.tensor,
    query_offsets: tl.tensor,
    key_offsets: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    scale: tl.tensor,
    QUERY_ROWS: tl.constexpr,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Fills each input's gradient, which has the input's layout. Weights are recomputed."""
    query_start, query_end = _load_range(query_offsets, query_count, HEADS, value is not None)
    query_start, query_end = query_start * QUERY_ROWS, query_end * QUERY_ROWS
    key_start, key_end = _load_range(key_offsets, key_count, HEADS, True)
    column, split, splits = tl.program_id(0) % HEADS * DIM, tl.program_id(1), tl.num_programs(1)
    dtype = query.dtype.element_ty

    # The keys' and values' gradients. Padded query rows have a zero grad_o, and so add nothing.
    for n in range(key_start + split * BLOCK_N, key_end, splits * BLOCK_N):
        k = load_tile(key + column, n, key_end, STRIDE, DIM, BLOCK_N, BLOCK_D).to(dtype)
        v = k
        if value is not None:
            v = load_tile(value + column, n, key_end, STRIDE, DIM, BLOCK_N, BLOCK_D)
        grad_k = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
        grad_v = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
        for m in range(query_start, query_end, BLOCK_M):
            q = load_tile(query + column, m, query_end, STRIDE, DIM, BLOCK_M, BLOCK_D)
            grad_o, delta, log_sum = _load_output_terms(
                output, log_sums, grad_output, m, query_end, HEADS, DIM, BLOCK_D, BLOCK_M
            )
            scores = tl.dot(k, tl.trans(q), input_precision=PRECISION) * scale
            weights = tl.exp(scores - log_sum[None, :])
            grad_weights = tl.dot(v, tl.trans(grad_o), input_precision=PRECISION)
            grad_scores = weights * (grad_weights - delta[None, :]) * scale
            grad_k = tl.dot(grad_scores.to(dtype), q, grad_k, PRECISION)
            if value is None:
                grad_k = tl.dot(weights.to(dtype), grad_o, grad_k, PRECISION)
            else:
                grad_v = tl.dot(weights.to(dtype), grad_o, grad_v, PRECISION)
        store_tile(grad_key + column, n, key_end, STRIDE, DIM, grad_k)
        if value is not None:
            store_tile(grad_value + column, n, key_end, STRIDE, DIM, grad_v)

    # The gradients of the queries and their own keys.
    for m in range(query_start + split * BLOCK_M, query_end, splits * BLOCK_M):
        q = load_tile(query + column, m, query_end, STRIDE, DIM, BLOCK_M, BLOCK_D)
        grad_o, delta, log_sum = _load_output_terms(
            output, log_sums, grad_output, m, query_end, HEADS, DIM, BLOCK_D, BLOCK_M
        )
        grad_q = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
        if own is not None:
            own_key = load_tile(own + column, m, query_end, STRIDE, DIM, BLOCK_M, BLOCK_D)
            own_key = own_key.to(tl.float32)
            weight = tl.exp(tl.sum(q * own_key, 1) * scale - log_sum)[:, None]
            grad_score = weight * (tl.sum(grad_o * own_key, 1) - delta)[:, None] * scale
            grad_q = grad_score * own_key
            store_tile(
                grad_own + column, m, query_end, STRIDE, DIM, grad_score * q + weight * grad_o
            )
        for n in range(key_start, key_end, BLOCK_N):
            k = load_tile(key + column, n, key_end, STRIDE, DIM, BLOCK_N, BLOCK_D).to(dtype)
            v = k
            if value is not None:
                v = load_tile(value + column, n, key_end, STRIDE, DIM, BLOCK_N, BLOCK_D)
            scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * scale
            is_key = tl.arange(0, BLOCK_N)[None, :] < (key_end - n).to(tl.int32)
            weights = tl.where(is_key, tl.exp(scores - log_sum[:, None]), 0.0)
            grad_weights = tl.dot(grad_o, tl.trans(v), input_precision=PRECISION)
            grad_scores = weights * (grad_weights - delta[:, None]) * scale
            grad_q = tl.dot(grad_scores.to(dtype), k, grad_q, PRECISION)
        store_tile(grad_query + column, m, query_end, STRIDE, DIM, grad_q)

    _zero_padding(grad_key + column, key_offsets, key_count, STRIDE, HEADS, DIM, BLOCK_D)
    if value is not None:
        _zero_padding(grad_value + column, key_offsets, key_count, STRIDE, HEADS, DIM, BLOCK_D)
        _zero_padding(grad_query + column, key_offsets, key_count, STRIDE, HEADS, DIM, BLOCK_D)
