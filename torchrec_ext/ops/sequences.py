"""Expansion of shared sequences into one sequence per candidate, as indices into shared tables."""

import torch
from torch import Tensor

from torchrec_ext.ops import jagged
from torchrec_ext.ops.tokens import Tokens


def expand_sequences(
    tokens: Tokens,
    offsets: Tensor,
    candidate_offsets: Tensor | None,
    candidate_count: int,
    own_tokens: Tensor | None = None,
    bound: int | None = None,
) -> tuple[Tokens, Tensor]:
    """Each candidate's sequence, followed by its row of ``own_tokens``, and ``[C + 1]`` offsets.

    With an upper ``bound`` on the result's token count, the device isn't read. See
    `torchrec_ext.ops.attention.attend` for the other arguments.
    """
    if candidate_offsets is None and own_tokens is None:
        return tokens, offsets
    starts, lengths = offsets[:-1], offsets.diff()
    if candidate_offsets is not None:
        sequences = jagged.get_segment_ids(candidate_offsets, candidate_count)
        starts, lengths = starts.index_select(0, sequences), lengths.index_select(0, sequences)
    if own_tokens is None:
        index, expanded_offsets = jagged.concat_ranges(starts, lengths, bound)
        return tokens.take(index), expanded_offsets

    index, expanded_offsets = jagged.concat_ranges(starts, lengths + 1, bound)
    own_index = torch.arange(tokens.count, tokens.count + candidate_count, device=offsets.device)
    index = index.index_copy(0, expanded_offsets[1:] - 1, own_index)
    return tokens.append_vectors(own_tokens).take(index), expanded_offsets
