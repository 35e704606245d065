"""Target attention on padded sequences."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchrec_ext.ops import jagged
from torchrec_ext.ops.tokens import Tokens
from torchrec_ext.ops.validation import assert_on_device


def attend(
    queries: Tensor,
    tokens: Tokens,
    offsets: Tensor,
    candidate_offsets: Tensor | None,
    own_tokens: Tensor | None,
    scale: float,
    max_length: int | None,
) -> Tensor:
    """See `torchrec_ext.ops.attention.attend`."""
    padded_rows = jagged.get_padded_rows(offsets, tokens.count, max_length)
    if candidate_offsets is not None:
        is_sorted = (candidate_offsets[0] == 0) & (candidate_offsets.diff() >= 0).all()
        assert_on_device(
            is_sorted & (candidate_offsets[-1] == queries.shape[0]),
            "candidate_offsets must be non-decreasing from 0 to the query count",
        )
        sequences = jagged.get_segment_ids(candidate_offsets, queries.shape[0])
        padded_rows = padded_rows.index_select(0, sequences)
    padded = jagged.gather_padded(tokens.to_dense().to(queries.dtype), padded_rows)
    if own_tokens is not None:
        padded = torch.cat([padded, own_tokens[:, None].to(queries.dtype)], dim=1)
        padded_rows = F.pad(padded_rows, (0, 1), value=1)
    # Without tokens, the weights are uniform over rows of zeros.
    return compute_weights(queries * scale, padded, padded_rows > 0) @ padded


def compute_weights(queries: Tensor, padded: Tensor, is_token: Tensor) -> Tensor:
    """``[C, heads, length]`` weights of ``[C, length, width]`` tokens, masked by ``is_token``."""
    scores = queries @ padded.mT
    return torch.where(is_token[:, None], scores, torch.finfo(scores.dtype).min).softmax(2)
