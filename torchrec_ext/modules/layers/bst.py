"""BST's dense layers (Chen et al., 2019)."""

from typing import Literal

import torch
from torch import Tensor, nn

from torchrec_ext.modules.defaults import BSTDefaults
from torchrec_ext.modules.layers.sizes import check_positive
from torchrec_ext.modules.layers.transformer import EMBEDDING_STD, TargetToken, TransformerBlock
from torchrec_ext.ops.attention import attend
from torchrec_ext.ops.sequences import expand_sequences
from torchrec_ext.ops.time_gaps import TIME_GAP_BUCKETS, bucket_time_gaps
from torchrec_ext.ops.tokens import Tokens
from torchrec_ext.ops.validation import assert_on_device

type Readout = Literal["target", "pooled"]


class BSTTransformer(nn.Module):
    """Transformer blocks over a history followed by a candidate.

    A token concatenates an item vector, a cross vector and the embedding of a time gap. The
    candidate's gap is zero. See `torchrec_ext.BST` for the options.
    """

    def __init__(
        self,
        item_dim: int,
        cross_dim: int = 0,
        heads: int = BSTDefaults.heads,
        *,
        blocks: int = BSTDefaults.blocks,
        readout: Readout = BSTDefaults.readout,
        position_dim: int = BSTDefaults.position_dim,
        head_dim: int | None = None,
        ffn_dim: int | None = None,
        dropout: float = BSTDefaults.dropout,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        check_positive(blocks=blocks, position_dim=position_dim)
        if readout not in ("target", "pooled"):
            raise ValueError(f"readout must be 'target' or 'pooled'; got {readout!r}")
        self.readout, self.output_dim = readout, item_dim + cross_dim + position_dim
        self.target_token = TargetToken(item_dim, cross_dim, device)
        self.positions = nn.Parameter(torch.empty(TIME_GAP_BUCKETS, position_dim, device=device))
        self.blocks = nn.ModuleList(
            TransformerBlock(self.output_dim, heads, head_dim, ffn_dim, dropout, 0.01, device)
            for _ in range(blocks)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initializes the positions. Submodules initialize themselves."""
        nn.init.normal_(self.positions, std=EMBEDDING_STD)

    def forward(
        self,
        target: Tensor,
        events: Tokens,
        time_gaps: Tensor,
        offsets: Tensor,
        candidate_offsets: Tensor,
        *,
        max_length: int | None = None,
        max_candidates: int | None = None,
    ) -> Tensor:
        """Returns ``[C, output_dim]``.

        Args:
            target: ``[C, item_dim]``, the candidates.
            events: ``N`` item vectors with their cross vectors, including any padding.
            time_gaps: ``[N]``, seconds from each event to its request.
            offsets: ``[R + 1]``, the requests' events.
            candidate_offsets: ``[R + 1]``, the requests' candidates.
            max_length: An upper bound on a request's event count. With it, the device isn't read.
            max_candidates: An upper bound on a request's candidate count. It reduces the padding
                where each candidate needs its own copy of the events.
        """
        events = events.concat_features(Tokens((self.positions,), (bucket_time_gaps(time_gaps),)))
        target = self.target_token(target)
        target = torch.cat([target, self.positions[0].expand(target.shape[0], -1)], dim=1)
        *first_blocks, last_block = self.blocks
        if self.readout == "target" and not first_blocks:
            return last_block(
                target,
                offsets,
                events,
                candidate_offsets,
                attend_to_self=True,
                max_length=max_length,
            )

        # Events attend to the candidate here, so candidates can't share them.
        candidate_count, bound = target.shape[0], None
        if max_length is not None:
            max_length += 1
            bound = candidate_count * max_length
        if max_candidates is not None:
            assert_on_device(
                (candidate_offsets.diff() <= max_candidates).all(),
                "a request has more candidates than max_candidates",
            )
            copy_count = max_candidates * events.count + candidate_count
            bound = copy_count if bound is None else min(bound, copy_count)
        tokens, offsets = expand_sequences(
            Tokens.from_dense(events.to_dense()),
            offsets,
            candidate_offsets,
            candidate_count,
            target,
            bound,
        )
        x = tokens.to_dense()
        for block in first_blocks:
            x = block(x, offsets, max_length=max_length)
        if self.readout == "target":
            target = x.index_select(0, offsets[1:] - 1)
            return last_block(target, offsets, Tokens.from_dense(x), max_length=max_length)

        # A zero query gives uniform weights, and so each sequence's mean.
        tokens = Tokens.from_dense(last_block(x, offsets, max_length=max_length))
        queries = x.new_zeros(candidate_count, 1, self.output_dim)
        return attend(queries, tokens, offsets, max_length=max_length).squeeze(1)
