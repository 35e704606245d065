"""The multilayer perceptron of every model."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn


def init_he_uniform_(weight: Tensor, fan_in: int) -> None:
    """He initialization, which preserves the variance through a ReLU layer.

    PyTorch's default shrinks it, and a deep network is then slow to learn that two fields match.
    """
    nn.init.uniform_(weight, -((6 / fan_in) ** 0.5), (6 / fan_in) ** 0.5)


class _HiddenLinear(nn.Linear):
    def reset_parameters(self) -> None:
        super().reset_parameters()
        init_he_uniform_(self.weight, self.in_features)


class MLP(nn.Sequential):
    """Hidden layers with activation and dropout, then optionally a plain linear output layer."""

    def __init__(
        self,
        input_dim: int,
        hidden: Sequence[int],
        output_dim: int | None = None,
        *,
        dropout: float = 0.0,
        activation: Callable[[], nn.Module] = nn.ReLU,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        for width in hidden:
            self.extend([_HiddenLinear(input_dim, width, device=device), activation()])
            self.append(nn.Dropout(dropout))
            input_dim = width
        if output_dim is not None:
            self.append(nn.Linear(input_dim, output_dim, device=device))
        self.output_dim = output_dim or input_dim
