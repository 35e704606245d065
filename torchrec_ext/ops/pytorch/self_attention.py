"""Self-attention on padded sequences."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchrec_ext.ops import jagged


def self_attend(qkv: Tensor, offsets: Tensor, scale: float, max_length: int | None) -> Tensor:
    """See `torchrec_ext.ops.self_attention.self_attend`."""
    token_count, _, heads, head_dim = qkv.shape
    padded_rows = jagged.get_padded_rows(offsets, token_count, max_length)
    padded = jagged.gather_padded(qkv.flatten(1), padded_rows)
    q, k, v = padded.unflatten(2, (3, heads, head_dim)).permute(2, 0, 3, 1, 4).unbind()
    # An empty sequence attends to its first slot, because a fully masked row can give NaN.
    is_key = (padded_rows > 0) | (torch.arange(padded_rows.shape[1], device=qkv.device) == 0)
    attended = F.scaled_dot_product_attention(q, k, v, is_key[:, None, None], scale=scale)
    # Row 0 receives the outputs of the unused slots.
    output = attended.new_zeros(token_count + 1, heads, head_dim)
    return output.index_put((padded_rows,), attended.transpose(1, 2))[1:]
