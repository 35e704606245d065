"""The search on CUDA, as three Triton kernels that need no length to be known on the host.

A history is divided into a fixed number of groups of consecutive events. A head's top k events
lie in the k groups with the highest maxima, so the pass over all keys only keeps running maxima:

1. `scan_groups` scores every event and writes each group's maximum.
2. `rank_events` scores the best groups again, and ranks their top k events.
3. `merge_rankings` takes the heads' rankings round-robin.
"""

from typing import NamedTuple

import torch
from torch import Tensor

try:
    import triton
except ImportError as error:
    raise ValueError(
        "the triton search backend requires Triton: run `pip install triton`, or use 'torch'"
    ) from error

from torchrec_ext.ops.triton.search_merge import merge_rankings, rank_events
from torchrec_ext.ops.triton.search_scan import scan_groups


class _ScanTiling(NamedTuple):
    """One program's work. It takes either several heads or several candidates."""

    groups: int
    heads: int
    candidates: int
    warps: int


def _choose_tiling(heads: int, mean_candidates: float) -> _ScanTiling:
    if mean_candidates < 3:
        return _ScanTiling(64, min(triton.next_power_of_2(heads), 4), 1, 4)
    return _ScanTiling(64, 1, 16, 2)


def _choose_group_count(top_block: int, mean_length: float) -> int:
    """More groups leave fewer events to score again, but take longer to select from."""
    return top_block * (8 if mean_length > 32 * top_block else 4)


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
    _check_devices(
        queries, keys, key_rows, history_offsets, candidate_offsets, bias, bias_rows, extra_keys
    )
    candidate_count, heads, head_dim = queries.shape
    request_count, event_count = history_offsets.shape[0] - 1, key_rows.shape[0]
    selected = key_rows.new_empty(candidate_count, top_k)
    if candidate_count == 0:
        return selected
    if request_count == 0:
        raise ValueError(f"candidate_offsets has no request for the {candidate_count} queries")

    top_block = max(triton.next_power_of_2(top_k), 32)
    group_count = _choose_group_count(top_block, event_count / request_count)
    tiling = _choose_tiling(heads, candidate_count / request_count)
    candidate_blocks = triton.cdiv(candidate_count, request_count * tiling.candidates)
    request_programs = (
        group_count // tiling.groups * candidate_blocks * triton.cdiv(heads, tiling.heads)
    )
    warps = max(top_block // 128, 1)

    is_valid = key_rows.new_ones(1, dtype=torch.int32)
    maxima = queries.new_empty(candidate_count, heads, group_count)
    buffers = key_rows.new_empty(candidate_count, heads, 2 * top_block)
    rankings = key_rows.new_empty(candidate_count, top_k, heads, dtype=torch.int32)
    keys = keys if keys.stride(1) == 1 else keys.contiguous()
    requests = history_offsets.contiguous(), candidate_offsets.contiguous(), is_valid, request_count
    inputs = (
        *(queries.contiguous(), keys, extra_keys, key_rows.contiguous()),
        *(
            (None, None)
            if bias is None or bias_rows is None
            else (bias.contiguous(), bias_rows.contiguous())
        ),
        keys.shape[0],
    )
    # As a constant, a stride such as 72 still proves that 16-byte loads are aligned.
    shape = {
        "HEADS": heads,
        "HEAD_DIM": head_dim,
        "KEY_STRIDE": keys.stride(0),
        "GROUPS": group_count,
        "TOP_K": top_k,
    }

    with torch.cuda.device_of(queries):
        scan_groups[(request_count * request_programs,)](
            *requests,
            *inputs,
            keys.shape[0] + (0 if extra_keys is None else extra_keys.shape[0]),
            0 if bias is None else bias.shape[0],
            *(event_count, candidate_count, candidate_blocks, maxima),
            **shape,
            GROUP_BLOCK=tiling.groups,
            HEAD_BLOCK=tiling.heads,
            CANDIDATE_BLOCK=tiling.candidates,
            num_warps=tiling.warps,
            num_stages=1,
            # Fused into a sum across threads, a product would round differently in each of them.
            enable_fp_fusion=False,
        )
        rank_events[(candidate_count * heads,)](
            *(*requests, *inputs, maxima, buffers, rankings),
            **shape,
            TOP_BLOCK=top_block,
            num_warps=warps,
            num_stages=1,
            enable_fp_fusion=False,
        )
        merge_rankings[(candidate_count,)](
            *(*requests, buffers, rankings, selected),
            HEADS=heads,
            TOP_K=top_k,
            TOP_BLOCK=top_block,
            num_warps=warps,
        )
    torch._assert_async(is_valid, "the search's offsets, key_rows or bias_rows are out of range")
    return selected


def _check_devices(queries: Tensor, *others: Tensor | None) -> None:
    if not queries.is_cuda and not triton.knobs.runtime.interpret:
        raise ValueError(f"the triton search backend runs on CUDA, not on {queries.device}")
    if any(tensor is not None and tensor.device != queries.device for tensor in others):
        raise ValueError(f"the triton search backend requires all tensors on {queries.device}")
