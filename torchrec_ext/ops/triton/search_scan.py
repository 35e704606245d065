"""The CUDA search's pass over all events, which finds the maximum score of each group."""

import triton
import triton.language as tl

_LOWEST_SCORE = tl.constexpr(-3.4028234663852886e38)


@triton.jit(
    do_not_specialize=[
        "request_count",
        "key_count",
        "total_key_count",
        "bias_count",
        "event_count",
        "candidate_count",
        "candidate_blocks",
    ]
)
def scan_groups(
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
    total_key_count: tl.tensor,
    bias_count: tl.tensor,
    event_count: tl.tensor,
    candidate_count: tl.tensor,
    candidate_blocks: tl.tensor,
    maxima: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    CANDIDATE_BLOCK: tl.constexpr,
) -> None:
    """Fills ``[C, HEADS, GROUPS]`` ``maxima``, and clears ``is_valid`` for any invalid index.

    A program takes a block of groups, a block of heads, and every ``candidate_blocks``-th block of
    the request's candidates. Adjacent programs read the same keys, which stay in the L2 cache.
    """
    HEAD_BLOCKS: tl.constexpr = (HEADS + HEAD_BLOCK - 1) // HEAD_BLOCK
    program = tl.program_id(0)
    first_head, program = program % HEAD_BLOCKS * HEAD_BLOCK, program // HEAD_BLOCKS
    candidate_block, program = program % candidate_blocks, program // candidate_blocks
    first_group = program % (GROUPS // GROUP_BLOCK) * GROUP_BLOCK
    request = program // (GROUPS // GROUP_BLOCK)

    start, end = tl.load(history_offsets + request), tl.load(history_offsets + request + 1)
    first_candidate = tl.load(candidate_offsets + request)
    end_candidate = tl.load(candidate_offsets + request + 1)
    is_sorted = (start >= 0) & (start <= end) & (end <= event_count) & (end - start < 2**30)
    is_sorted &= (first_candidate >= 0) & (first_candidate <= end_candidate)
    is_sorted &= (end_candidate <= candidate_count) & ((request > 0) | (first_candidate == 0))
    is_sorted &= (request + 1 < request_count) | (end_candidate == candidate_count)
    if not is_sorted:
        tl.store(is_valid, 0)
        return
    length = (end - start).to(tl.int32)
    group_size = tl.cdiv(length, GROUPS)
    if (length <= TOP_K) | (first_group * group_size >= length):
        return

    # A tile of scores has a row per group, and a column per head or per candidate.
    group = first_group + tl.arange(0, GROUP_BLOCK)
    head = first_head + tl.arange(0, HEAD_BLOCK)
    first_positions = group * group_size
    ends = tl.minimum(first_positions + group_size, length)
    first_candidate += candidate_block * CANDIDATE_BLOCK
    for first in range(first_candidate, end_candidate, candidate_blocks * CANDIDATE_BLOCK):
        candidate = first + tl.arange(0, CANDIDATE_BLOCK)
        query, is_query = candidate * HEADS + head, (candidate < end_candidate) & (head < HEADS)
        best = tl.full((GROUP_BLOCK, HEAD_BLOCK * CANDIDATE_BLOCK), _LOWEST_SCORE, tl.float32)
        has_fault = tl.zeros((GROUP_BLOCK,), tl.int1)
        next_rows = tl.load(key_rows + start + first_positions, first_positions < ends, -1)
        for index in range(group_size):
            positions, rows = first_positions + index, next_rows
            # Loading the rows one iteration ahead overlaps their latency with the keys'.
            next_rows = tl.load(key_rows + start + positions + 1, positions + 1 < ends, -1)
            is_event = (rows >= 0) & (rows < total_key_count)
            if bias is not None:
                term_rows = tl.load(bias_rows + start + positions, positions < ends, -1)
            scores = compute_scores(
                queries + first * (HEADS * HEAD_DIM),
                keys,
                extra_keys,
                key_count,
                rows,
                is_event,
                first_head,
                end_candidate - first,
                HEADS,
                HEAD_DIM,
                KEY_STRIDE,
                HEAD_BLOCK,
                CANDIDATE_BLOCK,
            )
            if bias is not None:
                is_event &= (term_rows >= 0) & (term_rows < bias_count)
                is_term = is_event[:, None] & (head < HEADS)[None, :]
                scores += tl.load(bias + term_rows[:, None] * HEADS + head[None, :], is_term, 0.0)
            has_fault |= (positions < ends) & ~is_event
            best = tl.where(is_event[:, None] & (scores > best), scores, best)
        tl.store(is_valid + group * 0, 0, has_fault)
        tl.store(maxima + query[None, :] * GROUPS + group[:, None], best, is_query[None, :])


@triton.jit
def compute_scores(
    queries: tl.tensor,
    keys: tl.tensor,
    extra_keys: tl.tensor,
    key_count: tl.tensor,
    rows: tl.tensor,
    is_event: tl.tensor,
    first_head: tl.tensor,
    candidate_count: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    CANDIDATE_BLOCK: tl.constexpr,
) -> tl.tensor:
    """``[events, HEAD_BLOCK * CANDIDATE_BLOCK]`` products of keys and the leading ``queries``."""
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    COLUMNS: tl.constexpr = 1 if HEAD_DIM == 1 and CANDIDATE_BLOCK == 1 else 16
    # The heads lie along one axis with their columns, so that adjacent threads read one key.
    lane, candidate = (
        tl.arange(0, HEAD_BLOCK * COLUMNS)[None, :],
        tl.arange(0, CANDIDATE_BLOCK)[:, None],
    )
    head, rows = first_head + lane // COLUMNS, rows[:, None]
    scores = tl.zeros((rows.shape[0], HEAD_BLOCK * CANDIDATE_BLOCK), tl.float32)
    for first_column in range(0, HEAD_DIM, COLUMNS):
        head_column = first_column + lane % COLUMNS
        column, is_column = head * HEAD_DIM + head_column, (head < HEADS) & (head_column < HEAD_DIM)
        is_query = (candidate < candidate_count) & is_column
        query = tl.load(queries + candidate * WIDTH + column, is_query, 0.0)
        mask = is_event[:, None] & is_column
        key = tl.load(keys + rows * KEY_STRIDE + column, mask & (rows < key_count), 0.0)
        key = key.to(tl.float32)
        if extra_keys is not None:
            extra = extra_keys + (rows - key_count) * WIDTH + column
            key = tl.load(extra, mask & (rows >= key_count), key)
        if CANDIDATE_BLOCK == 1:
            scores += tl.sum(tl.reshape(key * query, (rows.shape[0], HEAD_BLOCK, COLUMNS)), 2)
        else:
            scores = tl.dot(key, tl.trans(query), scores, "ieee")
    return scores
