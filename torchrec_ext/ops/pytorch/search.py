"""The search in vectorized PyTorch, for any device.

A request's candidates are divided into blocks, which share their gathered keys. Blocks of similar
shape are padded into chunks of bounded size, and a long history is read one span at a time.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchrec_ext.ops.jagged import concat_ranges, get_segment_ids
from torchrec_ext.ops.pytorch.search_padded import merge_rankings, pack_entries

_MAX_BLOCK = 512
# The temporaries of a chunk, in bytes.
_CHUNK_BYTES = 1 << 29
# A chunk this small is limited by kernel launches, so its padding costs nothing.
_SMALL_CHUNK_BYTES = 1 << 26
# Bytes per score: the score, its packed entry, and the copy that joins the running top k.
_SCORE_BYTES = 32


class _Chunk(NamedTuple):
    """Some blocks, padded to ``members`` candidates and ``spans`` spans of ``span`` events."""

    blocks: slice
    members: int
    spans: int
    span: int


def search(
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
    """See `torchrec_ext.ops.search.search`."""
    candidates, heads, head_dim = queries.shape
    device = queries.device
    offsets = torch.stack([history_offsets, candidate_offsets]).cpu()
    _check_offsets(offsets[0], offsets[1], len(key_rows), candidates)
    blocks = _plan_blocks(offsets[0], offsets[1], top_k)
    device_blocks = blocks.to(device, non_blocking=True)

    # All events of a short history are selected. The extra last row receives the padding.
    request = F.pad(get_segment_ids(candidate_offsets, candidates), (0, 1), value=-1)
    selected = history_offsets[request, None] + torch.arange(top_k, device=device)
    selected.masked_fill_(selected >= history_offsets[request + 1, None], -1)

    # Where the process allows TF32, a float32 product would lose 13 bits.
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        queries = queries.double()
    key_bytes = keys.shape[1] * (keys.element_size() + queries.element_size())
    for chunk in _plan_chunks(blocks, key_bytes, heads * _SCORE_BYTES, top_k):
        start, length, first, members = device_blocks[:, chunk.blocks, None]
        member = torch.arange(chunk.members, device=device)
        candidate = torch.where(member < members, first + member, -1)
        block_queries = queries[candidate].transpose(1, 2)
        best = candidate.new_empty(*block_queries.shape[:3], 0)
        for offset in range(0, chunk.spans * chunk.span, chunk.span):
            positions = torch.arange(offset, offset + chunk.span, device=device)
            events = start + positions.minimum(length - 1)
            scores = _compute_scores(
                block_queries, _gather_keys(keys, extra_keys, key_rows[events], heads * head_dim)
            )
            if bias is not None and bias_rows is not None:
                scores += F.embedding(bias_rows[events], bias).transpose(1, 2)[:, :, None]
            entries = pack_entries(scores, positions, (positions >= length)[:, None, None])
            best = (torch.cat([best, entries], -1) if offset else entries).topk(top_k).values
            del scores, entries
        selected[candidate] = start[:, None] + merge_rankings(best.transpose(1, 2))
    return selected[:candidates]


def _check_offsets(histories: Tensor, requests: Tensor, events: int, candidates: int) -> None:
    if requests[0] != 0 or requests[-1] != candidates or (requests.diff() < 0).any():
        raise ValueError("candidate_offsets must be non-decreasing from 0 to the query count")
    if histories[0] < 0 or histories[-1] > events or (histories.diff() < 0).any():
        raise ValueError("history_offsets must be non-decreasing and within key_rows")


def _plan_blocks(history_offsets: Tensor, candidate_offsets: Tensor, top_k: int) -> Tensor:
    """Returns columns of (first event, events, first candidate, candidates), in chunks' order."""
    lengths = history_offsets.diff()
    counts = -(-candidate_offsets.diff() // _MAX_BLOCK) * (lengths > top_k)
    index, block_offsets = concat_ranges(torch.zeros_like(counts), counts)
    request = get_segment_ids(block_offsets)
    first = candidate_offsets[request] + index * _MAX_BLOCK
    members = (candidate_offsets[request + 1] - first).clamp(max=_MAX_BLOCK)
    blocks = torch.stack([history_offsets[request], lengths[request], first, members])
    return blocks[:, (_get_size_class(members) << 32 | blocks[1]).argsort(descending=True)]


def _get_size_class(members: Tensor) -> Tensor:
    return members.log2().ceil().long()


def _plan_chunks(blocks: Tensor, key_bytes: int, pair_bytes: int, top_k: int) -> Iterator[_Chunk]:
    """Takes blocks of one size class, longest history first, while they fit and pad little."""
    _, lengths, _, members = blocks
    end = 0
    for count in _get_size_class(members).unique_consecutive(return_counts=True)[1].tolist():
        offset, end = end, end + count
        max_members = int(members[offset:end].max())
        event_bytes = key_bytes + max_members * pair_bytes
        while offset < end:
            longest = int(lengths[offset])
            # Equal spans get the same matrix kernel, so a repeated item ties with itself.
            spans = -(-longest * event_bytes // _CHUNK_BYTES)
            span = max(-(-longest // spans), top_k)
            block_bytes = span * event_bytes
            within_budget = lengths[offset:end][: max(_CHUNK_BYTES // block_bytes, 1)]
            similar_count = int((2 * within_budget > longest).sum())
            block_count = max(
                similar_count, min(_SMALL_CHUNK_BYTES // block_bytes, len(within_budget))
            )
            yield _Chunk(
                slice(offset, offset + block_count), max_members, -(-longest // span), span
            )
            offset += block_count


def _gather_keys(keys: Tensor, extra_keys: Tensor | None, rows: Tensor, width: int) -> Tensor:
    """The first ``width`` columns of ``rows`` of the concatenation of the two tables."""
    if extra_keys is None or extra_keys.shape[0] == 0:
        return F.embedding(rows, keys)[..., :width]
    key_count = keys.shape[0]
    if key_count == 0:
        return F.embedding(rows, extra_keys)
    stored = F.embedding(rows.clamp(max=key_count - 1), keys)[..., :width]
    extra = F.embedding((rows - key_count).clamp(min=0), extra_keys)
    return torch.where(rows[..., None] < key_count, stored, extra)


def _compute_scores(queries: Tensor, keys: Tensor) -> Tensor:
    """``[blocks, heads, members, head_dim]`` queries against ``[blocks, span, width]`` keys."""
    by_head = keys.unflatten(2, (queries.shape[1], -1)).transpose(1, 2)
    by_head = by_head.to(queries.dtype, memory_format=torch.contiguous_format)
    with torch.autocast(queries.device.type, enabled=False):
        return (queries @ by_head.mT).float()
