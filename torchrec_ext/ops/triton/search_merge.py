"""The CUDA search's selection: from the groups' maxima to each candidate's events."""

import triton
import triton.language as tl

from torchrec_ext.ops.triton.search_scan import compute_scores
from torchrec_ext.ops.triton.search_top_k import (
    EMPTY,
    append_entries,
    load_entries,
    pack_entries,
    rank_entries,
    store_top_entries,
)

_MERGE_BLOCK = tl.constexpr(32)


@triton.jit(do_not_specialize=["request_count", "key_count"])
def rank_events(
    history_offsets: tl.tensor,
    candidate_offsets: tl.tensor,
    is_valid: tl.tensor,
    request_count: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    extra_keys: tl.tensor,
    key_rows: tl.tensor,
    bias: tl.tensor,
    bias_rows: tl.tensor,
    key_count: tl.tensor,
    maxima: tl.tensor,
    buffers: tl.tensor,
    rankings: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    TOP_BLOCK: tl.constexpr,
) -> None:
    """Fills one head's column of ``[C, TOP_K, HEADS]`` ``rankings`` with history positions."""
    if tl.load(is_valid) == 0:
        return
    query = tl.program_id(0).to(tl.int64)
    candidate, head = query // HEADS, tl.program_id(0) % HEADS
    start, length = _find_history(history_offsets, candidate_offsets, request_count, candidate)
    if length <= TOP_K:
        return
    buffer, slot = buffers + query * (2 * TOP_BLOCK), tl.arange(0, TOP_BLOCK)

    group_size, group = tl.cdiv(length, GROUPS), tl.arange(0, GROUPS)
    group_count = tl.cdiv(length, group_size)
    group_maxima = tl.load(maxima + query * GROUPS + group, group < group_count, 0.0)
    group_entries = tl.where(group < group_count, pack_entries(group_maxima, group), EMPTY)
    group_count, threshold = store_top_entries(
        buffer, group_entries, group_count, TOP_K, (TOP_K + TOP_BLOCK) // 2
    )
    first_positions = load_entries(buffer, group_count, slot).to(tl.int32) * group_size
    ends = tl.where(slot < group_count, tl.minimum(first_positions + group_size, length), 0)

    # TOP_K events reach the least of those maxima, unless the scan rounded their scores
    # differently. Then the loop repeats without a threshold.
    threshold, size = threshold >> 32 << 32, 0
    while size < TOP_K:
        size = 0
        tl.debug_barrier()
        next_rows = tl.load(key_rows + start + first_positions, first_positions < ends, 0)
        for index in range(group_size):
            positions, rows = first_positions + index, next_rows
            next_rows = tl.load(key_rows + start + positions + 1, positions + 1 < ends, 0)
            is_event = positions < ends
            if bias is not None:
                term_rows = tl.load(bias_rows + start + positions, is_event, 0)
            scores = compute_scores(
                queries + candidate * (HEADS * HEAD_DIM),
                keys,
                extra_keys,
                key_count,
                rows,
                is_event,
                head,
                1,
                HEADS,
                HEAD_DIM,
                KEY_STRIDE,
                HEAD_BLOCK=1,
                CANDIDATE_BLOCK=1,
            )
            scores = tl.reshape(scores, (TOP_BLOCK,))
            if bias is not None:
                scores += tl.load(bias + term_rows * HEADS + head, is_event, 0.0)
            entries = pack_entries(scores, positions)
            size = append_entries(buffer, size, entries, is_event & (entries >= threshold))
            if size > TOP_BLOCK:
                tl.debug_barrier()
                buffered = load_entries(buffer, size, tl.arange(0, 2 * TOP_BLOCK))
                size, threshold = store_top_entries(buffer, buffered, size, TOP_K, TOP_BLOCK)
        threshold = tl.full((), EMPTY, tl.int64)

    top_entries, ranks = rank_entries(buffer, size, TOP_BLOCK)
    column = rankings + candidate * (TOP_K * HEADS) + head
    tl.store(column + ranks * HEADS, top_entries.to(tl.int32), ranks < TOP_K)


@triton.jit(do_not_specialize=["request_count"])
def merge_rankings(
    history_offsets: tl.tensor,
    candidate_offsets: tl.tensor,
    is_valid: tl.tensor,
    request_count: tl.tensor,
    buffers: tl.tensor,
    rankings: tl.tensor,
    selected: tl.tensor,
    HEADS: tl.constexpr,
    TOP_K: tl.constexpr,
    TOP_BLOCK: tl.constexpr,
) -> None:
    """Fills one row of ``selected`` with the first ``TOP_K`` distinct events of its rankings."""
    if tl.load(is_valid) == 0:
        return
    candidate, slot = tl.program_id(0).to(tl.int64), tl.arange(0, TOP_BLOCK)
    start, length = _find_history(history_offsets, candidate_offsets, request_count, candidate)
    row = selected + candidate * TOP_K
    if length <= TOP_K:
        tl.store(row + slot, tl.where(slot < length, start + slot, -1), slot < TOP_K)
        return

    buffer, lane = buffers + candidate * (HEADS * 2 * TOP_BLOCK), tl.arange(0, _MERGE_BLOCK)
    size, first = 0, 0
    while (size < TOP_K) & (first < TOP_K * HEADS):
        tl.debug_barrier()
        index = first + lane
        positions = tl.load(
            rankings + candidate * (TOP_K * HEADS) + index, index < TOP_K * HEADS, 0
        )
        buffered = tl.load(buffer + slot, slot < size, -1).to(tl.int32)
        is_buffered = positions[:, None] == buffered[None, :]
        is_repeated = (positions[:, None] == positions[None, :]) & (lane[None, :] < lane[:, None])
        is_new = tl.max(is_buffered.to(tl.int32), 1) + tl.max(is_repeated.to(tl.int32), 1) == 0
        is_new &= size + tl.cumsum(is_new.to(tl.int32), 0) <= TOP_K
        size = append_entries(buffer, size, positions.to(tl.int64), is_new)
        first += _MERGE_BLOCK
    top_positions, later_counts = rank_entries(buffer, size, TOP_BLOCK)
    tl.store(row + (TOP_K - 1 - later_counts), start + top_positions, later_counts < TOP_K)


@triton.jit
def _find_history(
    history_offsets: tl.tensor,
    candidate_offsets: tl.tensor,
    request_count: tl.tensor,
    candidate: tl.tensor,
) -> tl.tuple:
    """The start and length of the history of ``candidate``'s request."""
    low, high = request_count * 0, request_count
    while high - low > 1:
        middle = (low + high) // 2
        is_reached = tl.load(candidate_offsets + middle) <= candidate
        low, high = tl.where(is_reached, middle, low), tl.where(is_reached, high, middle)
    start = tl.load(history_offsets + low)
    return start, (tl.load(history_offsets + low + 1) - start).to(tl.int32)
