"""The search, one candidate at a time. The kernels are tested against it."""

import torch
from torch import Tensor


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
    selected = key_rows.new_full((candidates, top_k), -1)
    keys = keys[:, : heads * head_dim]
    if extra_keys is not None:
        keys = torch.cat([keys.float(), extra_keys])
    for request in range(len(history_offsets) - 1):
        start, end = history_offsets[request : request + 2].tolist()
        newest_first = torch.arange(start, end, device=keys.device).flip(0)
        history = keys[key_rows[newest_first]].float()
        for candidate in range(*candidate_offsets[request : request + 2].tolist()):
            scores = (history.unflatten(1, (heads, head_dim)) * queries[candidate]).sum(-1)
            if bias is not None and bias_rows is not None:
                scores += bias[bias_rows[newest_first]]
            scores = scores.nan_to_num(nan=torch.finfo(scores.dtype).min)
            rankings = newest_first[scores.argsort(dim=0, descending=True, stable=True)]
            merged = dict.fromkeys(rankings[:top_k].flatten().tolist())
            events = sorted(list(merged)[:top_k])
            selected[candidate, : len(events)] = selected.new_tensor(events)
    return selected
