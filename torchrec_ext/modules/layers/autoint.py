"""AutoInt (Song et al., CIKM 2019) on a plain tensor of field vectors."""

from collections.abc import Sequence
from typing import Literal, cast

import torch
from torch import Tensor, nn

from torchrec_ext.modules.defaults import AutoIntDefaults
from torchrec_ext.modules.layers.mlp import MLP
from torchrec_ext.modules.layers.sizes import check_positive
from torchrec_ext.ops.dtypes import get_compute_dtype
from torchrec_ext.ops.interaction import compute_interaction_weights, interact

torch.fx.wrap("interact")

type Variant = Literal["paper", "official"]


class InteractingLayer(nn.Module):
    """``ReLU(concat_h(softmax((E Wq_h)(E Wk_h)ᵀ) E Wv_h) + E Wres)``.

    ``weight`` stacks ``Wq``, ``Wk``, ``Wv`` and ``Wres``, each laid out like ``nn.Linear``'s.
    """

    def __init__(
        self,
        input_dim: int,
        heads: int,
        head_dim: int,
        variant: Variant = AutoIntDefaults.variant,
        dropout: float = 0.0,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        if variant not in ("paper", "official"):
            raise ValueError(f"variant must be 'paper' or 'official'; got {variant!r}")
        is_official, width = variant == "official", heads * head_dim
        self.heads, self.scale = heads, head_dim**-0.5 if is_official else 1.0
        self.weight = nn.Parameter(torch.empty(4 * width, input_dim, device=device))
        self.bias = nn.Parameter(torch.empty(4 * width, device=device)) if is_official else None
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.LayerNorm(width, eps=1e-8, device=device) if is_official else nn.Identity()
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Glorot initialization, as in the official code."""
        for projection in self.weight.detach().chunk(4):
            nn.init.xavier_uniform_(projection)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        """Maps ``[n, fields, input_dim]`` to ``[n, fields, heads * head_dim]``."""
        dropout_mask = None
        if self.dropout.training and self.dropout.p:
            dropout_mask = self.dropout(x.new_ones(x.shape[0], self.heads, x.shape[1], x.shape[1]))
        return self.norm(interact(x, self.weight, self.bias, self.heads, self.scale, dropout_mask))

    def compute_weights(self, x: Tensor) -> Tensor:
        """``[n, heads, fields, fields]``, whose rows sum to 1."""
        return compute_interaction_weights(x, self.weight, self.bias, self.heads, self.scale)


class AutoIntNetwork(nn.Module):
    """Interacting layers over field vectors of one width, then a linear output layer.

    Args:
        fields: The number of fields.
        dim: Their width.
        layers: The number of interacting layers.
        heads: Attention heads in each.
        head_dim: The width of a head.
        variant: "official" is the authors' code, which also scales the scores, gives each
            projection a bias and a ReLU, and ends a layer with LayerNorm.
        mlp: Hidden widths of an MLP in parallel with the attention. ``(400, 400)`` makes AutoInt+.
        output_dim: Logits per row. With None there is no output layer, and `forward` returns what
            it would read: the flattened interactions, then the MLP's last hidden layer.
        attention_dropout: On the attention weights.
        embedding_dropout: On the field vectors.
        mlp_dropout: After each hidden layer of the MLP.

    Attributes:
        output_dim: The width of what `forward` returns.
    """

    def __init__(
        self,
        fields: int,
        dim: int,
        *,
        layers: int = AutoIntDefaults.layers,
        heads: int = AutoIntDefaults.heads,
        head_dim: int = AutoIntDefaults.head_dim,
        variant: Variant = AutoIntDefaults.variant,
        mlp: Sequence[int] = (),
        output_dim: int | None = 1,
        attention_dropout: float = 0.0,
        embedding_dropout: float = 0.0,
        mlp_dropout: float = 0.0,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        check_positive(fields=fields, dim=dim, layers=layers, heads=heads, head_dim=head_dim)
        self.fields, self.dim, width = fields, dim, heads * head_dim
        self.dropout = nn.Dropout(embedding_dropout)
        self.layers = nn.Sequential(
            *(
                InteractingLayer(input_dim, heads, head_dim, variant, attention_dropout, device)
                for input_dim in [dim] + [width] * (layers - 1)
            )
        )
        self.mlp = MLP(fields * dim, mlp, dropout=mlp_dropout, device=device) if mlp else None
        # One layer over both branches is the sum of a logit from each.
        self.output = MLP(fields * width + (mlp[-1] if mlp else 0), (), output_dim, device=device)
        self.output_dim = self.output.output_dim

    def forward(self, x: Tensor) -> Tensor:
        """Maps ``[n, fields, dim]`` or ``[n, fields * dim]`` to ``[n, output_dim]``."""
        x = self.dropout(self._split_fields(x))
        features = self.layers(x).flatten(1)
        if self.mlp is not None:
            features = torch.cat([features, self.mlp(x.flatten(1))], dim=1)
        return self.output(features)

    def attention(self, x: Tensor) -> Tensor:
        """``[n, layers, heads, fields, fields]``: how much each field (row) attends to each."""
        x, maps = self._split_fields(x), []
        for layer in self.layers:
            maps.append(cast(InteractingLayer, layer).compute_weights(x))
            x = layer(x)
        return torch.stack(maps, dim=1)

    def _split_fields(self, x: Tensor) -> Tensor:
        return _reshape_input(x, self.fields, self.dim, cast(Tensor, self.layers[0].weight))


@torch.fx.wrap
def _reshape_input(x: Tensor, fields: int, dim: int, weight: Tensor) -> Tensor:
    """``[n, fields, dim]`` in the compute dtype, since collections return float32 for any table."""
    if x.shape[1:] not in ((fields, dim), (fields * dim,)):
        raise ValueError(f"x must be [n, {fields}, {dim}]; got {list(x.shape)}")
    return x.to(get_compute_dtype(weight)).reshape(x.shape[0], fields, dim)
