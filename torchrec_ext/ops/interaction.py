"""AutoInt's interacting layer: projections, attention among a sample's fields, and the residual."""

import torch
from torch import Tensor

from torchrec_ext.ops import jagged, triton
from torchrec_ext.ops.pytorch import interaction as reference

# A CPU takes a batch in chunks with this many projected elements, so that they stay in its cache.
_CPU_CHUNK_ELEMENTS = 1 << 22


def interact(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    heads: int,
    scale: float,
    dropout_mask: Tensor | None,
) -> Tensor:
    """``ReLU(concat_h((softmax(scale · Q_h K_hᵀ) * dropout_mask_h) V_h) + R)`` for each sample.

    Args:
        x: ``[n, fields, dim]``.
        weight: ``[4 * width, dim]``, which projects ``x`` to ``Q``, ``K``, ``V`` and ``R``.
        bias: ``[4 * width]``. With it, the projections also go through a ReLU.
        heads: A divisor of ``width``.
        scale: A positive factor on the scores.
        dropout_mask: ``[n, heads, fields, fields]`` dropout factors, which get no gradient.

    Returns:
        ``[n, fields, width]``.
    """
    if x.ndim != 3 or weight.shape[1:] != x.shape[2:] or 0 in (*x.shape[1:], weight.shape[0]):
        raise ValueError(
            "x and weight must be [n, fields, dim] and [4 * width, dim]; "
            f"got {list(x.shape)} and {list(weight.shape)}"
        )
    if heads < 1 or weight.shape[0] % (4 * heads):
        raise ValueError(f"4 * heads must divide weight's {weight.shape[0]} rows; got {heads=}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must be [{weight.shape[0]}]; got {list(bias.shape)}")
    mask_shape = x.shape[0], heads, x.shape[1], x.shape[1]
    if dropout_mask is not None and dropout_mask.shape != mask_shape:
        raise ValueError(f"dropout_mask must be {list(mask_shape)}; got {list(dropout_mask.shape)}")

    if triton.supports_interaction(x, weight.shape[0] // (4 * heads)):
        # Imported here, so that other devices don't load Triton.
        from torchrec_ext.ops.triton import interaction as triton_kernel

        return triton_kernel.interact(x, weight, bias, heads, scale, dropout_mask)
    chunk_size = max(_CPU_CHUNK_ELEMENTS // (x.shape[1] * weight.shape[0]), 1)
    if not jagged.is_host_readable(x) or x.shape[0] <= chunk_size:
        return reference.interact(x, weight, bias, heads, scale, dropout_mask)
    chunks = x.split(chunk_size)
    masks = [None] * len(chunks) if dropout_mask is None else dropout_mask.split(chunk_size)
    pairs = zip(chunks, masks, strict=True)
    return torch.cat([reference.interact(c, weight, bias, heads, scale, m) for c, m in pairs])


def compute_interaction_weights(
    x: Tensor, weight: Tensor, bias: Tensor | None, heads: int, scale: float
) -> Tensor:
    """The ``[n, heads, fields, fields]`` attention weights of `interact`, without dropout."""
    query, key, _, _ = reference.project_fields(x, weight, bias, heads)
    return reference.compute_weights(query, key, scale)
