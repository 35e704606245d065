"""DMT's multi-task head: the mixture of experts, the bias network and the serving score."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from torchrec_ext.modules.defaults import MMoEDefaults
from torchrec_ext.modules.layers.mlp import MLP, init_he_uniform_
from torchrec_ext.modules.layers.sizes import check_positive


class MMoE(nn.Module):
    """Multi-gate mixture of experts (Ma et al., KDD 2018). For task ``k``::

        u_k = Tower_k(Σ_i softmax(Gate_k(x))_i · Expert_i(x))

    Args:
        input_dim: The width of ``x``.
        tasks: The number of tasks.
        experts: The number of experts.
        expert_hidden: The widths of an expert's ReLU layers.
        tower_hidden: The widths of a tower's ReLU layers, before its output of one logit.
        dropout: The probability of dropout after each ReLU.

    Example::

        mmoe = MMoE(64, tasks=2)
        logits = mmoe(torch.randn(8, 64))  # [8, 2]
    """

    def __init__(
        self,
        input_dim: int,
        tasks: int,
        experts: int = MMoEDefaults.experts,
        expert_hidden: Sequence[int] = MMoEDefaults.expert_hidden,
        tower_hidden: Sequence[int] = MMoEDefaults.tower_hidden,
        dropout: float = 0.0,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        check_positive(input_dim=input_dim, tasks=tasks, experts=experts)
        check_positive(expert_hidden=min(expert_hidden, default=0))
        check_positive(tower_hidden=min(tower_hidden, default=None))
        self.input_dim, self.num_tasks, self.num_experts = input_dim, tasks, experts
        tower_widths = [expert_hidden[-1], *tower_hidden]
        self.gates = nn.Linear(input_dim, tasks * experts, device=device)
        self.experts = _build_relu_layers(experts, [input_dim, *expert_hidden], dropout, device)
        self.towers = _build_relu_layers(tasks, tower_widths, dropout, device)
        self.towers.append(_BatchedLinear(tasks, tower_widths[-1], 1, device))

    def gate_weights(self, x: Tensor) -> Tensor:
        """``[n, tasks, experts]``, the weight that each task gives each expert."""
        x = _check_input(x, self.input_dim)
        return self.gates(x).unflatten(1, (self.num_tasks, self.num_experts)).softmax(2)

    def forward(self, x: Tensor) -> Tensor:
        """``[n, input_dim]`` gives ``[n, tasks]`` logits."""
        gates = self.gate_weights(x).permute(1, 2, 0)
        experts = self.experts(x.expand(self.num_experts, -1, -1))
        return self.towers((gates[..., None] * experts).sum(1)).squeeze(2).T


@torch.fx.wrap
def _check_input(x: Tensor, input_dim: int) -> Tensor:
    if x.ndim != 2 or x.shape[1] != input_dim:
        raise ValueError(f"x must be [n, input_dim={input_dim}]; got {list(x.shape)}")
    return x


class BiasNetwork(MLP):
    """Turns ``[n, input_dim]`` embedded display features into a ``[n, 1]`` logit.

    Add it to every task's logit in the training loss, and leave it out of every served score.
    """

    def __init__(
        self,
        input_dim: int,
        hidden: Sequence[int] = MMoEDefaults.bias_hidden,
        device: torch.device | None = None,
    ) -> None:
        check_positive(input_dim=input_dim, hidden=min(hidden, default=None))
        super().__init__(input_dim, hidden, 1, device=device)


def serving_score(logits: Tensor, weights: Sequence[float] | None = None) -> Tensor:
    """``Σ w_k sigmoid(u_k) / Σ w_k`` as ``[n]``, for ``[n, tasks]`` logits. By default w = 1."""
    return _compute_serving_score(logits, weights)


@torch.fx.wrap
def _compute_serving_score(logits: Tensor, weights: Sequence[float] | None) -> Tensor:
    """A leaf in the trace that ``TrainPipelineSparseDist`` makes, whichever module calls it."""
    tasks = logits.shape[1]
    weights = [1.0] * tasks if weights is None else weights
    if len(weights) != tasks or min(weights) < 0 or not sum(weights) > 0:
        raise ValueError(
            f"weights must be {tasks} numbers, none negative and not all zero; got {list(weights)}"
        )
    # In 16 bits, many candidates' scores would tie.
    probabilities = logits.to(torch.promote_types(logits.dtype, torch.float32)).sigmoid()
    return (probabilities * probabilities.new_tensor(weights)).sum(1) / sum(weights)


class _BatchedLinear(nn.Module):
    """Independent linear layers as one batched product, over ``[count, n, width]``."""

    def __init__(
        self, count: int, input_dim: int, output_dim: int, device: torch.device | None
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(count, input_dim, output_dim, device=device))
        self.bias = nn.Parameter(torch.empty(count, 1, output_dim, device=device))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initializes each weight like a hidden layer of `MLP`, and each bias to zero."""
        init_he_uniform_(self.weight, self.weight.shape[1])
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


def _build_relu_layers(
    count: int, widths: Sequence[int], dropout: float, device: torch.device | None
) -> nn.Sequential:
    layers = nn.Sequential()
    for input_dim, output_dim in pairwise(widths):
        layers.extend(
            [
                _BatchedLinear(count, input_dim, output_dim, device),
                nn.ReLU(True),
                nn.Dropout(dropout),
            ]
        )
    return layers
