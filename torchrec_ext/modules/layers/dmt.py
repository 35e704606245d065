"""DMT's Transformer for one behavior (Gu et al., CIKM 2020)."""

from typing import Literal

import torch
from torch import Tensor, nn

from torchrec_ext.modules.defaults import DMTDefaults
from torchrec_ext.modules.layers.sizes import check_positive
from torchrec_ext.modules.layers.transformer import EMBEDDING_STD, TargetToken, TransformerBlock
from torchrec_ext.ops.tokens import Tokens

type Positions = Literal["learned", "sinusoidal"]


class DMTTransformer(nn.Module):
    """An encoder that runs once per request, and a decoder that runs per candidate::

        Enc      = Block(X + P, X + P)
        interest = Block(target, Enc)

    A token concatenates an item vector and a cross vector. There are ``length`` positions, which
    count back from the latest event. See `torchrec_ext.DMT` for the options.
    """

    def __init__(
        self,
        item_dim: int,
        cross_dim: int = 0,
        heads: int = DMTDefaults.heads,
        length: int = DMTDefaults.length,
        *,
        positions: Positions = DMTDefaults.positions,
        head_dim: int | None = None,
        ffn_dim: int | None = None,
        dropout: float = DMTDefaults.dropout,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        check_positive(length=length)
        if positions not in ("learned", "sinusoidal"):
            raise ValueError(f"positions must be 'learned' or 'sinusoidal'; got {positions!r}")
        self.length, self.output_dim = length, item_dim + cross_dim
        self.target_token = TargetToken(item_dim, cross_dim, device)
        self.positions = None
        if positions == "learned":
            self.positions = nn.Parameter(torch.empty(length, self.output_dim, device=device))
        self.encoder, self.decoder = (
            TransformerBlock(self.output_dim, heads, head_dim, ffn_dim, dropout, device=device)
            for _ in range(2)
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initializes the positions. Submodules initialize themselves."""
        if self.positions is not None:
            nn.init.normal_(self.positions, std=EMBEDDING_STD)

    def forward(
        self,
        target: Tensor,
        events: Tokens,
        offsets: Tensor,
        candidate_offsets: Tensor,
        *,
        max_length: int | None = None,
    ) -> Tensor:
        """Returns ``[C, output_dim]``.

        Args:
            target: ``[C, item_dim]``, the candidates.
            events: ``N`` item vectors with their cross vectors, including any padding.
            offsets: ``[R + 1]``, the requests' events, oldest first and at most ``length`` each.
            candidate_offsets: ``[R + 1]``, the requests' candidates.
            max_length: An upper bound on a request's event count. By default ``length``.
        """
        x, max_length = events.to_dense(), self.length if max_length is None else max_length
        ends = torch.arange(1, x.shape[0] + 1, device=x.device)
        # An event's distance from the end of its sequence. Padding gets position 0.
        ages = (offsets.index_select(0, torch.searchsorted(offsets[:-1], ends)) - ends).clamp(min=0)
        table = self._compute_sinusoids(x) if self.positions is None else self.positions
        encoded = self.encoder(x + table.index_select(0, ages), offsets, max_length=max_length)
        target, memory = self.target_token(target), Tokens.from_dense(encoded)
        return self.decoder(target, offsets, memory, candidate_offsets, max_length=max_length)

    def _compute_sinusoids(self, like: Tensor) -> Tensor:
        """``sin(p / 10000 ** (2i / width))`` in column ``2i``, and its cosine in the next."""
        columns = torch.arange(self.output_dim, device=like.device)
        rates = 10_000 ** (-(columns - columns % 2) / self.output_dim)
        angles = torch.arange(self.length, device=like.device)[:, None] * rates
        return torch.where(columns % 2 == 0, angles.sin(), angles.cos()).to(like.dtype)
