"""Simulated inputs for the search."""

from typing import Any

import torch
from torch import Tensor

from torchrec_ext.ops.jagged import to_offsets

HEADS, HEAD_DIM, TOP_K = 4, 16, 100
# A key table's rows end with a cache tag, which the search must skip.
TAG_COLUMNS = 8


def draw_item_ids(count: int, items: int, device: torch.device, skew: int = 4) -> Tensor:
    """IDs whose rank in popularity is ``items * u ** skew``, scattered over the table."""
    ranks = (items * torch.rand(count, device=device) ** skew).long().clamp(max=items - 1)
    return torch.randperm(items, device=device)[ranks]


def draw_heavy_tailed_lengths(requests: int, median: int, longest: int) -> list[int]:
    """Log-normal lengths."""
    return (median * (1.5 * torch.randn(requests)).exp()).clamp(max=longest).long().tolist()


def draw_search_inputs(
    lengths: list[int],
    candidates: list[int],
    device: torch.device,
    *,
    heads: int = HEADS,
    head_dim: int = HEAD_DIM,
    top_k: int = TOP_K,
    items: int = 5000,
    skew: int = 4,
    dtype: torch.dtype = torch.float16,
    bias: bool = True,
    max_value: int | None = None,
) -> dict[str, Any]:
    """The arguments of `search`. A ``max_value`` gives integers, whose scores are exact."""

    def draw_values(*shape: int) -> Tensor:
        if max_value is None:
            return torch.randn(shape, device=device)
        return torch.randint(-max_value, max_value + 1, shape, device=device).float()

    inputs = {
        "queries": draw_values(sum(candidates), heads, head_dim),
        "keys": draw_values(items, heads * head_dim + TAG_COLUMNS).to(dtype),
        "key_rows": draw_item_ids(sum(lengths), items, device, skew),
        "history_offsets": to_offsets(torch.tensor(lengths, device=device)),
        "candidate_offsets": to_offsets(torch.tensor(candidates, device=device)),
        "top_k": top_k,
    }
    if bias:
        inputs |= {
            "bias": draw_values(64, heads),
            "bias_rows": draw_item_ids(sum(lengths), 64, device),
        }
    return inputs
