"""Multi-head attention of a candidate over events, with TWIN's feature split."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchrec_ext.modules.defaults import TargetAttentionDefaults
from torchrec_ext.modules.layers.sizes import check_positive
from torchrec_ext.ops.attention import attend
from torchrec_ext.ops.tokens import Tokens
from torchrec_ext.ops.validation import is_exporting


def init_tied_orthogonal_(query_weight: Tensor, key_weight: Tensor) -> None:
    """Sets both projections to one orthogonal matrix, so that scores start as similarities.

    From independent weights, attention is slow to find the few relevant events, and a search
    learns only from the events that it selects.
    """
    # The QR decomposition has no 16-bit kernels.
    dtype = torch.promote_types(key_weight.dtype, torch.float32)
    matrix = nn.init.orthogonal_(torch.empty_like(key_weight, dtype=dtype))
    query_weight.detach().copy_(matrix)
    key_weight.detach().copy_(matrix)


def multiply_by_head(x: Tensor, weight: Tensor) -> Tensor:
    """``[n, heads, i]`` times ``[heads, i, o]`` gives ``[n, heads, o]``."""
    if is_exporting():
        # AOTInductor can't compile a batched product whose row count depends on the data.
        return (x.flatten(1) @ torch.block_diag(*weight)).unflatten(1, (weight.shape[0], -1))
    return torch.bmm(x.transpose(0, 1), weight).transpose(0, 1)


def add_log_sizes(queries: Tensor, events: Tokens, cluster_sizes: Tensor) -> tuple[Tensor, Tokens]:
    """Appends a column to both sides, so that each product gains ``ln(cluster size)``."""
    dtype = events.tables[0].dtype
    log_sizes = cluster_sizes.to(torch.promote_types(dtype, torch.float32)).log().to(dtype)
    return F.pad(queries, (0, 1), value=1), events.concat_features(
        Tokens.from_dense(log_sizes[:, None])
    )


class _KeyProjection(nn.Linear):
    """Initialized together with ``queries``, also when materialized from the meta device."""

    def __init__(self, queries: nn.Linear) -> None:
        self._queries = (queries,)  # A tuple isn't registered as a submodule.
        super().__init__(queries.in_features, queries.out_features, False, queries.weight.device)

    def reset_parameters(self) -> None:
        init_tied_orthogonal_(self._queries[0].weight, self.weight)


class TargetAttention(nn.Module):
    """For head ``a``, over events with item features ``Kh`` and cross features ``Kc``::

        B_a[:, j] = Kc_j · w_aj
        s_a       = (Kh Wh_a)(q Wq_a)ᵀ / sqrt(head_dim) + B_a β
        head_a    = softmax(s_a)ᵀ [Kh, Kc] Wv_a
        out       = concat(heads) Wo

    For an event that represents a cluster, ``ln(cluster size)`` is added to ``s_a``.

    A search scores events with `project_queries`, `project_keys` and `compute_bias`, which give
    the same ``s_a``.

    Args:
        item_dim: The width of ``Kh``, of ``q`` and of the output.
        cross_dims: The width of each cross feature.
        heads: The number of heads.
        head_dim: By default ``item_dim / heads``, rounded up.
    """

    def __init__(
        self,
        item_dim: int,
        cross_dims: Sequence[int] = (),
        heads: int = TargetAttentionDefaults.heads,
        head_dim: int | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        check_positive(heads=heads, head_dim=head_dim)
        self.heads, self.head_dim = heads, head_dim or -(-item_dim // heads)
        self.cross_dims = list(cross_dims)
        width = heads * self.head_dim
        self.Wq = nn.Linear(item_dim, width, bias=False, device=device)
        self.Wh = _KeyProjection(self.Wq)
        self.Wv = nn.Linear(item_dim + sum(cross_dims), width, bias=False, device=device)
        self.Wo = nn.Linear(width, item_dim, bias=False, device=device)
        if cross_dims:
            self.w = nn.Parameter(torch.empty(heads, sum(cross_dims), device=device))
            self.beta = nn.Parameter(torch.empty(len(cross_dims), device=device))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initializes the cross bias to zero. Submodules initialize themselves."""
        if self.cross_dims:
            nn.init.zeros_(self.w)
            nn.init.ones_(self.beta)

    def project_queries(self, target: Tensor) -> Tensor:
        """``q Wq / sqrt(head_dim)``, as ``[C, heads, head_dim]``."""
        return self.Wq(target).unflatten(1, (self.heads, self.head_dim)) * self.head_dim**-0.5

    def project_keys(self, items: Tensor) -> Tensor:
        """``Kh Wh``, as ``[n, heads * head_dim]``."""
        return self.Wh(items)

    def compute_bias(self, cross: Tensor) -> Tensor:
        """``B β``, as ``[n, heads]``."""
        return cross @ self._compute_bias_weights().T

    def project_token_queries(self, target: Tensor) -> Tensor:
        """``[C, heads, token width]`` vectors whose products with ``[Kh, Kc]`` are the scores."""
        queries = multiply_by_head(self.project_queries(target), self._split_heads(self.Wh))
        if not self.cross_dims:
            return queries
        return torch.cat(
            [queries, self._compute_bias_weights().expand(target.shape[0], -1, -1)], dim=2
        )

    def forward(
        self,
        target: Tensor,
        events: Tokens,
        offsets: Tensor,
        candidate_offsets: Tensor | None = None,
        *,
        max_length: int | None = None,
        cluster_sizes: Tensor | None = None,
    ) -> Tensor:
        """Attends from ``[C, item_dim]`` targets to their events. See `attend` for the others."""
        queries = self.project_token_queries(target)
        width = queries.shape[2]
        if cluster_sizes is not None:
            queries, events = add_log_sizes(queries, events, cluster_sizes)
        pooled = attend(queries, events, offsets, candidate_offsets, max_length=max_length)
        pooled = pooled if cluster_sizes is None else pooled[:, :, :width]
        return self.Wo(multiply_by_head(pooled, self._split_heads(self.Wv).mT).flatten(1))

    def _compute_bias_weights(self) -> Tensor:
        """``w`` with each cross feature's columns scaled by its ``beta``."""
        if len(self.cross_dims) == 1:
            return self.w * self.beta
        pairs = zip(self.beta.unbind(), self.cross_dims, strict=True)
        return self.w * torch.cat([beta.expand(width) for beta, width in pairs])

    def _split_heads(self, projection: nn.Linear) -> Tensor:
        return projection.weight.unflatten(0, (self.heads, self.head_dim))
