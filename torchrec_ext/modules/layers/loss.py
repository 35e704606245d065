"""The training loss of every model."""

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

type Reduction = Literal["mean", "sum"]


def compute_task_loss(
    logits: Tensor,
    labels: Tensor,
    task_weights: Tensor | Sequence[float] | None = None,
    bias: Tensor | None = None,
    reduction: Reduction = "mean",
    row_weights: Tensor | None = None,
) -> Tensor:
    """``Σ_k λ_k BCE(y_k, sigmoid(u_k + bias))`` over the tasks ``k``, in float32 or better.

    Args:
        logits: ``[..., n, tasks]``, or ``[n]`` for one task.
        labels: ``[n, tasks]``, or ``[n]`` for one task. They are broadcast over ``...``.
        task_weights: ``[tasks]``, the ``λ``. All 1 by default.
        bias: ``[n]`` or ``[n, 1]``, a training-only logit that the tasks share.
        reduction: Over the rows. Where ranks hold unequal numbers of rows, take the sum and
            divide it by their mean number. An empty batch gives 0.
        row_weights: ``[n]``, a factor for each row's loss. The mean still divides by ``n``.

    Returns:
        ``[...]``, one loss for each leading index.
    """
    logits, labels = (x[:, None] if x.ndim == 1 else x for x in (logits, labels))
    if labels.ndim != 2 or logits.shape[-2:] != labels.shape:
        raise ValueError(f"Logits {list(logits.shape)} don't match labels {list(labels.shape)}.")
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction must be 'mean' or 'sum'; got {reduction!r}.")
    row_count, task_count = labels.shape
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if bias is not None:
        if bias.shape not in ((row_count,), (row_count, 1)):
            raise ValueError(
                f"bias must be [{row_count}] or [{row_count}, 1]; got {list(bias.shape)}."
            )
        logits = logits + bias.reshape(row_count, 1)
    targets = labels.to(logits.dtype).expand_as(logits)
    losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    if row_weights is not None:
        if row_weights.shape != (row_count,):
            raise ValueError(f"row_weights must be [{row_count}]; got {list(row_weights.shape)}.")
        losses = losses * row_weights[:, None]
    losses = losses.sum(-2)
    if task_weights is not None:
        if len(task_weights) != task_count:
            raise ValueError(
                f"task_weights must have {task_count} entries; got {len(task_weights)}."
            )
        # Copying the weights to the device as a tensor would synchronize with it.
        pairs = zip(losses.unbind(-1), task_weights, strict=True)
        losses = torch.stack([loss * weight for loss, weight in pairs], dim=-1)
    return losses.sum(-1) / (max(row_count, 1) if reduction == "mean" else 1)


def compute_listwise_loss(
    logits: Tensor, labels: Tensor, groups: Tensor, row_weights: Tensor | None = None
) -> Tensor:
    """``-Σ_i y_i log(p_i / Σ_j p_j)``, where ``j`` ranges over the group of row ``i``.

    This is ListCE (Bai et al., CIKM 2023). It normalizes the probabilities ``p = sigmoid(logits)``
    instead of taking a softmax, so the true probabilities minimize both it and the log loss.

    Args:
        logits: ``[n, tasks]``.
        labels: ``[n, tasks]``.
        groups: ``[n]``, each row's group index, below ``n``.
        row_weights: ``[n]``. They multiply both ``y`` and ``p``.

    Returns:
        ``[tasks]``, summed over the rows. A group of one row contributes 0.
    """
    log_p = F.logsigmoid(logits.to(torch.promote_types(logits.dtype, torch.float32)))
    log_terms = log_p
    if row_weights is not None:
        log_terms = log_p + row_weights.clamp(min=torch.finfo(log_p.dtype).tiny).log()[:, None]
        labels = labels * row_weights[:, None]
    # Subtracting each group's maximum keeps its sum from underflowing.
    index = groups[:, None].expand_as(log_p)
    maxima = torch.full_like(log_p, -torch.inf).scatter_reduce(0, index, log_terms.detach(), "amax")
    shifted = log_terms - maxima.gather(0, index)
    sums = torch.zeros_like(log_p).scatter_add(0, index, shifted.exp())
    return (labels * (sums.gather(0, index).log() - shifted)).sum(0)
