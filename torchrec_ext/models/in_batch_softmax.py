"""A softmax for towers, over the items of a global batch's positives."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from torchrec_ext.batch import Batch


def compute_in_batch_loss(user_vectors: Tensor, item_vectors: Tensor, batch: Batch) -> Tensor:
    """``-Σ_i w_i log softmax_j(u_i · v_j - log π_j)[item_i]`` over this rank's positives ``i``.

    ``j`` ranges over distinct items, so a repeat of the positive is not a negative, and neither is
    another positive of the same request. ``π_j`` is the probability that a batch contains ``j``.
    Subtracting its logarithm gives the loss the same minimizer as a softmax over the catalogue.
    Every rank must call it.

    Args:
        user_vectors: ``[C, dim]``, for the candidates of ``batch``. Likewise ``item_vectors``.
    """
    assert batch.in_batch is not None
    rows, requests, columns, counts, log_probabilities = batch.in_batch
    with torch.autocast(user_vectors.device.type, enabled=False):
        users, items = user_vectors[rows].float(), item_vectors[rows].float()
        sums = items.new_zeros(len(counts), items.shape[1]).index_add(0, columns, items)
        if dist.is_initialized() and dist.get_world_size() > 1:
            sums = _SumOverRanks.apply(sums)
        logits = users @ (sums / counts[:, None]).T - log_probabilities
    is_in_request = logits.new_zeros(len(batch.candidates), len(counts), dtype=torch.bool)
    is_in_request.view(-1).index_fill_(0, requests * len(counts) + columns, True)
    is_masked = is_in_request[requests].scatter(1, columns[:, None], False)
    losses = F.cross_entropy(logits.masked_fill(is_masked, -torch.inf), columns, reduction="none")
    return (losses if batch.weights is None else losses * batch.weights[rows]).sum()


class _SumOverRanks(torch.autograd.Function):
    """An all-reduce. Each rank's input affects every rank's loss, so gradients are summed too."""

    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        dist.all_reduce(total := values.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return _SumOverRanks.forward(context, gradient)
