"""The default interaction network: a multilayer perceptron."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from torchrec_ext.models.field_types import DropoutRate, Widths
from torchrec_ext.models.networks.base import NetworkConfig

if TYPE_CHECKING:
    from torch import nn


class MLPConfig(NetworkConfig):
    """The network that maps field vectors to logits, unless another one is enabled."""

    hidden: Widths = (256, 128)
    activation: Literal["relu", "leaky_relu"] = "relu"
    dropout: DropoutRate = 0.0

    def build(
        self, input_dims: list[int], output_dim: int, is_last: bool
    ) -> tuple[list[nn.Module], int]:
        from torch import nn

        from torchrec_ext.modules.layers.mlp import MLP

        activation = {"relu": nn.ReLU, "leaky_relu": nn.LeakyReLU}[self.activation]
        mlp = MLP(
            sum(input_dims), self.hidden, output_dim, dropout=self.dropout, activation=activation
        )
        return [mlp], output_dim
