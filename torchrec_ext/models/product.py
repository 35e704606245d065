"""An inner product of the user's and the item's ID embeddings, added to a network's logits.

An MLP over concatenated embeddings rarely learns this product: while both embeddings are random,
neither has a consistent gradient.
"""

from collections.abc import Mapping
from itertools import accumulate

import torch
from torch import Tensor, nn


class ProductResidual(nn.Module):
    """``network(x) + (u * v) W``, where ``W`` starts at 1 for every task.

    Args:
        field_dims: The widths of the fields in ``x``, in order.
        id_fields: The names of ``u`` and ``v``. The wider one is truncated to the narrower's width.
    """

    def __init__(
        self,
        network: nn.Module,
        field_dims: Mapping[str, int],
        id_fields: tuple[str, ...],
        task_count: int,
    ) -> None:
        super().__init__()
        offsets = dict(zip(field_dims, accumulate(field_dims.values(), initial=0), strict=False))
        self.network, self._offsets = network, [offsets[name] for name in id_fields]
        self.dim = min(field_dims[name] for name in id_fields)
        self.weight = nn.Parameter(torch.ones(self.dim, task_count))

    def forward(self, x: Tensor) -> Tensor:
        u, v = (x.narrow(1, offset, self.dim) for offset in self._offsets)
        return self.network(x) + (u * v) @ self.weight


def compute_norm_penalty(
    embeddings: list[Tensor], logits: Tensor, row_weights: Tensor | None = None
) -> Tensor:
    """Half the squared norms of the product's ``[C, width]`` factors, summed over the candidates.

    It bounds the product's nuclear norm, which suppresses the directions that only fit label noise.
    Each row is weighted by ``4p(1 - p)``, the log loss's curvature, so that one coefficient suits
    both rare and common labels.
    """
    dim = min(embedding.shape[1] for embedding in embeddings)
    squared_norms = torch.cat([e[:, :dim] for e in embeddings], dim=1).float().square().sum(1)
    if row_weights is not None:
        squared_norms = squared_norms * row_weights
    p = logits.detach().float().sigmoid()
    return (2 * (p * (1 - p)).mean(1) * squared_norms).sum()
