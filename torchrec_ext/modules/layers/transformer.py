"""The Transformer block and the candidate's token, which BST and DMT share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchrec_ext.modules.layers.sizes import check_positive
from torchrec_ext.modules.layers.target_attention import init_tied_orthogonal_, multiply_by_head
from torchrec_ext.ops.attention import attend
from torchrec_ext.ops.dtypes import get_compute_dtype
from torchrec_ext.ops.self_attention import self_attend
from torchrec_ext.ops.tokens import Tokens

# Learned positions and placeholders start small, so that the item embeddings dominate a token.
EMBEDDING_STD = 0.02


class _QKVProjection(nn.Linear):
    def reset_parameters(self) -> None:
        super().reset_parameters()
        init_tied_orthogonal_(*self.weight.detach().chunk(3)[:2])


class _Dropout(nn.Dropout):
    """On CPU, takes four mask elements from each random draw, since drawing dominates the cost."""

    def forward(self, x: Tensor) -> Tensor:
        drop_count = round(self.p * 2**16)
        if not (self.training and x.is_cpu and 0 < drop_count < 2**16):
            return super().forward(x)
        draws = torch.randint(-(2**63), 2**63 - 1, (x.numel() // 4 + 1,), device=x.device)
        is_kept = draws.view(torch.int16)[: x.numel()].view(x.shape) >= drop_count - 2**15
        return x * is_kept.view(torch.uint8).to(x.dtype).mul_(2**16 / (2**16 - drop_count))


class TransformerBlock(nn.Module):
    """For queries ``X`` and a memory ``M``, which by default is ``X`` itself::

        head_a = softmax((X Wq_a)(M Wk_a)ᵀ / sqrt(head_dim)) M Wv_a
        S      = LayerNorm(X + Dropout(concat(heads) Wo))
        F      = LayerNorm(S + Dropout(LeakyReLU(S W1 + b1) W2 + b2))

    Args:
        width: The width of a token.
        heads: The number of heads.
        head_dim: By default ``width / heads``, which must then be an integer.
        ffn_dim: The feed-forward layer's hidden width. By default ``4 * width``.
        dropout: The probability of both dropouts.
        negative_slope: That of the LeakyReLU. Zero makes it a ReLU.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        head_dim: int | None = None,
        ffn_dim: int | None = None,
        dropout: float = 0.0,
        negative_slope: float = 0.0,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        check_positive(width=width, heads=heads, head_dim=head_dim, ffn_dim=ffn_dim)
        if head_dim is None and width % heads:
            raise ValueError(
                f"heads={heads} doesn't divide the token width, {width}; change heads or set "
                "head_dim"
            )
        self.heads, self.head_dim = heads, head_dim or width // heads
        self.negative_slope = negative_slope
        self.Wqkv = _QKVProjection(width, 3 * heads * self.head_dim, bias=False, device=device)
        self.Wo = nn.Linear(heads * self.head_dim, width, bias=False, device=device)
        self.W1 = nn.Linear(width, ffn_dim or 4 * width, device=device)
        self.W2 = nn.Linear(self.W1.out_features, width, device=device)
        self.norm1, self.norm2 = (nn.LayerNorm(width, device=device) for _ in range(2))
        self.dropout = _Dropout(dropout)

    def forward(
        self,
        x: Tensor,
        offsets: Tensor,
        memory: Tokens | None = None,
        query_offsets: Tensor | None = None,
        attend_to_self: bool = False,
        *,
        max_length: int | None = None,
    ) -> Tensor:
        """Transforms ``[n, width]`` tokens.

        Args:
            x: The queries.
            offsets: The sequences of ``x``, or those of ``memory`` if it is given.
            memory: Tokens to attend to instead. A row that has none of them gets zeros as heads.
            query_offsets: The rows of ``x`` that share each sequence of ``memory``. By default,
                each row has its own.
            attend_to_self: Whether each row of ``x`` is also the last token of its memory.
            max_length: An upper bound on the lengths in ``offsets``. See `attend`.
        """
        if memory is None:
            qkv = self.Wqkv(x).unflatten(1, (3, self.heads, self.head_dim))
            heads = self_attend(qkv, offsets, max_length=max_length)
        else:
            # With few queries per sequence, it is cheaper to apply Wk to the queries and Wv to the
            # result than to project the memory.
            weight = self.Wqkv.weight.to(get_compute_dtype(self.Wqkv.weight))
            Wq, Wk, Wv = weight.unflatten(0, (3, self.heads, self.head_dim)).unbind()
            queries = F.linear(x, Wq.flatten(0, 1)).unflatten(1, (self.heads, self.head_dim))
            pooled = attend(
                multiply_by_head(queries, Wk),
                memory,
                offsets,
                query_offsets,
                x if attend_to_self else None,
                scale=self.head_dim**-0.5,
                max_length=max_length,
            )
            heads = multiply_by_head(pooled, Wv.mT)
        s = self.norm1(x + self.dropout(self.Wo(heads.flatten(1))))
        hidden = F.leaky_relu(self.W1(s), self.negative_slope, inplace=True)
        return self.norm2(s + self.dropout(self.W2(hidden)))


class TargetToken(nn.Module):
    """Extends a candidate to an event's width with a learned placeholder for cross features."""

    def __init__(self, item_dim: int, cross_dim: int, device: torch.device | None = None) -> None:
        super().__init__()
        check_positive(item_dim=item_dim)
        self.item_dim = item_dim
        # The placeholder embedding. Its name is a key of stored checkpoints.
        self.stand_in = nn.Parameter(torch.empty(cross_dim, device=device)) if cross_dim else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initializes the placeholder."""
        if self.stand_in is not None:
            nn.init.normal_(self.stand_in, std=EMBEDDING_STD)

    def forward(self, target: Tensor) -> Tensor:
        """``[C, item_dim]`` gives ``[C, item_dim + cross_dim]``."""
        if target.shape[1] != self.item_dim:
            raise ValueError(
                f"target width must be item_dim={self.item_dim}; got {target.shape[1]}"
            )
        if self.stand_in is None:
            return target
        return torch.cat([target, self.stand_in.expand(target.shape[0], -1)], dim=1)
