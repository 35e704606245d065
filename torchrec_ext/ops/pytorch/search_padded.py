"""The search on padded blocks of events, without Python control flow, for `torch.export`.

A head's top k events lie in the k groups of consecutive events that have the highest maxima, so
only those groups are ranked.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchrec_ext.ops import jagged

_INT32_MIN = -(1 << 31)
# A history is padded to whole blocks. Only its groups' maxima are padded to the longest history.
_BLOCK_SIZE, _GROUP_SIZE = 128, 8
_BLOCK_GROUPS = _BLOCK_SIZE // _GROUP_SIZE


def search_padded(
    queries: Tensor,
    keys: Tensor,
    key_rows: Tensor,
    history_offsets: Tensor,
    candidate_offsets: Tensor,
    top_k: int,
    bias: Tensor | None,
    bias_rows: Tensor | None,
    extra_keys: Tensor | None,
) -> Tensor:
    """See `torchrec_ext.ops.search.search`. It reads the numbers of blocks from the device."""
    (candidate_count, heads, head_dim), device = queries.shape, queries.device
    starts, lengths = history_offsets[:-1], history_offsets.diff()
    block_offsets, block_events = _divide_into_blocks(starts, lengths)
    # A pair is a candidate and one block of its request.
    requests = jagged.get_segment_ids(candidate_offsets, candidate_count)
    blocks, pair_offsets = jagged.take(block_offsets, requests)
    queries = queries.index_select(0, jagged.get_segment_ids(pair_offsets, blocks.shape[0]))
    table = keys[:, : heads * head_dim].float()
    table = table if extra_keys is None else torch.cat([table, extra_keys])
    scores = _score_blocks(queries, _gather_columns(table, key_rows, block_events), blocks)
    if bias is not None and bias_rows is not None:
        scores += _gather_columns(bias, bias_rows, block_events).index_select(0, blocks)
    # Inductor vectorizes this test for NaN, unlike those of `isnan` and `nan_to_num`.
    scores = scores.masked_fill_(scores.ne(scores), -torch.inf)
    scores = scores.unflatten(2, (_GROUP_SIZE, _BLOCK_GROUPS))

    starts, lengths = starts[requests, None], lengths[requests, None, None]
    groups = _find_top_groups(scores, pair_offsets, lengths, top_k)
    pairs = (pair_offsets[:-1, None, None] + groups // _BLOCK_GROUPS).clamp(max=blocks.shape[0] - 1)
    head_indices = torch.arange(heads, device=device)[:, None]
    scores = scores.mT[pairs, head_indices, groups % _BLOCK_GROUPS].flatten(2)
    positions = groups[..., None] * _GROUP_SIZE + torch.arange(_GROUP_SIZE, device=device)
    entries = pack_entries(scores, positions.flatten(2), positions.flatten(2) >= lengths)
    selected = merge_rankings(entries.topk(top_k).values)
    return (selected + starts).where(selected < lengths[:, 0], -1)


def _find_top_groups(scores: Tensor, pair_offsets: Tensor, lengths: Tensor, top_k: int) -> Tensor:
    """``[C, heads, top_k]`` groups with the highest maxima, which may be past a history's end.

    Args:
        scores: ``[pairs, heads, event in its group, group]``.
        pair_offsets: ``[C + 1]``, the candidates' pairs.
        lengths: ``[C, 1, 1]``, the lengths of the candidates' histories.
        top_k: The number of groups.
    """
    (pair_count, heads, *_), device = scores.shape, scores.device
    longest: Any = F.pad(pair_offsets.diff(), (0, 1), value=1).max().item()
    torch._check(longest >= 1)
    slots = torch.arange(longest + top_k // _BLOCK_GROUPS, device=device)
    pairs = (pair_offsets[:-1, None, None] + slots).clamp(max=pair_count - 1)
    rows = pairs * heads + torch.arange(heads, device=device)[:, None]
    maxima = F.embedding(rows, scores.amax(2).flatten(0, 1)).flatten(2)
    groups = torch.arange(maxima.shape[2], device=device)
    entries = pack_entries(maxima, groups, groups * _GROUP_SIZE >= lengths)
    return entries.topk(top_k, sorted=False).values & 0xFFFFFFFF


def _divide_into_blocks(starts: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The histories' offsets among the blocks, and each block's events plus 1.

    A block is ordered by an event's index in its group, so that the groups' maxima vectorize.
    Padding repeats a history's last event. An empty history has one block, which may hold 0.
    """
    offsets = jagged.to_offsets((lengths - 1).clamp(min=0) // _BLOCK_SIZE + 1)
    requests = jagged.get_segment_ids(offsets)
    blocks = torch.arange(requests.shape[0], device=starts.device) - offsets[requests]
    slots = torch.arange(_BLOCK_SIZE, device=starts.device).view(-1, _GROUP_SIZE).T.flatten()
    ends = blocks[:, None] * _BLOCK_SIZE + slots + 1
    return offsets, ends.minimum(lengths[requests, None]) + starts[requests, None]


def _gather_columns(table: Tensor, rows: Tensor, block_events: Tensor) -> Tensor:
    """``[blocks, columns, events]`` values of ``table``, given each event's row."""
    return jagged.gather_padded(table, F.pad(rows + 1, (1, 0))[block_events]).mT.contiguous()


def _score_blocks(queries: Tensor, keys: Tensor, blocks: Tensor) -> Tensor:
    """``[pairs, heads, events]`` products of each pair's query with its block of ``keys``.

    As weighted sums of the keys' columns, they need no copy of a block per candidate, and never
    run in TF32 as a matrix product would.
    """
    (_, heads, head_dim), width = queries.shape, keys.shape[1]
    # Inductor miscompiles a reshape from [n, width] to [n * heads, head_dim] if n depends on data.
    columns = (blocks[:, None] * width + torch.arange(width, device=keys.device)).flatten()
    offsets = torch.arange(blocks.shape[0] * heads, device=keys.device) * head_dim
    options: Any = {"mode": "sum", "per_sample_weights": queries.flatten()}
    scores = F.embedding_bag(columns, keys.flatten(0, 1), offsets, **options)
    return scores.view(-1, heads, _BLOCK_SIZE)


def pack_entries(scores: Tensor, positions: Tensor, padding_mask: Tensor) -> Tensor:
    """Distinct int64 entries that sort by score and then by position. Overwrites ``scores``."""
    bits = scores.nan_to_num_(nan=torch.finfo(scores.dtype).min).view(torch.int32)
    # From sign and magnitude to two's complement, in which -0.0 equals 0.0.
    ordered = torch.where(bits < 0, _INT32_MIN - bits, bits).masked_fill_(padding_mask, _INT32_MIN)
    return ordered.long().bitwise_left_shift_(32).bitwise_or_(positions)


def merge_rankings(entries: Tensor) -> Tensor:
    """The first ``k`` distinct positions of a round-robin over ``[..., heads, k]`` sorted entries.

    They are returned in ascending order.
    """
    positions, order = (entries & 0xFFFFFFFF).mT.flatten(-2).sort(stable=True)
    is_repeated = F.pad(positions.diff() == 0, (1, 0))
    order = order.masked_fill(is_repeated, order.shape[-1])
    earliest = order.topk(entries.shape[-1], largest=False, sorted=False).indices
    return positions.gather(-1, earliest).sort().values
