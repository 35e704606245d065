"""AutoInt's interacting layer."""

import torch.nn.functional as F
from torch import Tensor


def interact(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    heads: int,
    scale: float,
    dropout_mask: Tensor | None,
) -> Tensor:
    """See `torchrec_ext.ops.interaction.interact`."""
    query, key, value, residual = project_fields(x, weight, bias, heads)
    if dropout_mask is None:
        attended = F.scaled_dot_product_attention(query, key, value, scale=scale)
    else:
        attended = (compute_weights(query, key, scale) * dropout_mask) @ value
    return (residual.transpose(1, 2) + attended.transpose(1, 2)).relu_().flatten(2)


def project_fields(x: Tensor, weight: Tensor, bias: Tensor | None, heads: int) -> list[Tensor]:
    """``Q``, ``K``, ``V`` and ``R``, each as ``[n, heads, fields, head_dim]``."""
    # With one product, the backward pass would have to concatenate the four gradients.
    if bias is None:
        projections = [F.linear(x, matrix) for matrix in weight.chunk(4)]
    else:
        pairs = zip(weight.chunk(4), bias.chunk(4), strict=True)
        projections = [F.linear(x, *pair).relu() for pair in pairs]
    return [projection.unflatten(2, (heads, -1)).transpose(1, 2) for projection in projections]


def compute_weights(query: Tensor, key: Tensor, scale: float) -> Tensor:
    """``softmax(scale · Q Kᵀ)``."""
    return (query @ key.mT * scale).softmax(-1)
