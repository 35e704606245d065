"""Optimizer state by parameter name, in a form that doesn't depend on the sharding plan.

State takes the names and shapes that PyTorch's optimizers give it on the whole table, so it can
move between FBGEMM's fused optimizers and dense ones. Row-wise state is ``[rows, column shards]``.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torchrec.distributed.types import ShardedTensor
from torchrec.distributed.utils import emb_opt_type_to_optimizer_class
from torchrec.optim.fused import FusedOptimizer, FusedOptimizerModule
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper, OptimizerWrapper

from torchrec_ext._torchrec_compat import (
    get_backward_optimizers,
    get_fused_kernel,
    get_wrapped_optimizer,
)
from torchrec_ext.distributed.shard_io import LocalShards
from torchrec_ext.errors import UserError

# These belong to the process that runs the optimizer, not to the training run.
_PROCESS_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}

Record = dict[str, Any]
"""One parameter's ``algorithm``, group ``settings``, scalar ``values`` and names of ``tensors``."""


@dataclass
class DenseParameterState:
    """A PyTorch optimizer's state for one parameter.

    Attributes:
        optimizer: The owner of the state.
        group: The parameter's group, with its learning rate.
        parameter: The key of the state in the optimizer.
        weight: The parameter's entry in the model's state dict, which says how it is sharded.
    """

    optimizer: Any
    group: dict[str, Any]
    parameter: Any
    weight: Any

    @property
    def algorithm(self) -> str:
        wrapped = isinstance(self.optimizer, KeyedOptimizerWrapper)
        return type(get_wrapped_optimizer(self.optimizer) if wrapped else self.optimizer).__name__

    def get_tensors(self) -> dict[str, LocalShards]:
        """Returns the state that grows with the parameter."""
        state = self.optimizer.state.get(self.parameter, {})
        return {
            key: self._get_local_shards(key, value)
            for key, value in state.items()
            if _is_per_element(value)
        }

    def get_scalars(self) -> dict[str, Any]:
        """Returns the rest of the state, such as the step count."""
        state = self.optimizer.state.get(self.parameter, {})
        return {key: _to_cpu(value) for key, value in state.items() if not _is_per_element(value)}

    def get_record(self) -> Record:
        return {
            "algorithm": self.algorithm,
            "settings": {
                k: _to_cpu(v) for k, v in self.group.items() if k not in _PROCESS_SETTINGS
            },
            "values": self.get_scalars(),
            "tensors": list(self.get_tensors()),
        }

    def allocate_tensor(self, key: str, shape: torch.Size, dtype: torch.dtype) -> None:
        """Creates state that the optimizer would only create at its first step."""
        if (
            isinstance(self.weight, Tensor)
            and shape == LocalShards.from_tensor(key, self.weight).shape
        ):
            shape, dtype = self.parameter.shape, self.parameter.dtype
        state = self.optimizer.state.setdefault(self.parameter, {})
        state[key] = torch.zeros(shape, dtype=dtype, device=self.parameter.device)

    def load_record(self, record: Record) -> None:
        """Loads a record's settings and scalars."""
        self._load_settings(record)
        if not (record["values"] or record["tensors"]):
            self.optimizer.state.pop(self.parameter, None)  # It was saved before its first step.
        on_device = self.group.get("fused") or self.group.get("capturable")
        for key, value in record["values"].items():
            if isinstance(value, Tensor):
                value = value.to(self.parameter.device if on_device else "cpu")
            if key != "kernel_lr":
                self.optimizer.state.setdefault(self.parameter, {})[key] = value

    def _load_settings(self, record: Record) -> None:
        settings = record["settings"].items()
        self.group.update({k: v for k, v in settings if k in self.group or k == "initial_lr"})

    def _get_local_shards(self, key: str, value: Tensor) -> LocalShards:
        if not isinstance(self.weight, ShardedTensor):
            return LocalShards.from_tensor(key, value)
        # On the dense kernel, the parameter is this rank's shards, concatenated by rows.
        rows = [len(shard.tensor) for shard in self.weight.local_shards()]
        return _shard_like(self.weight, list(value.split(rows)))


class FusedParameterState(DenseParameterState):
    """An FBGEMM kernel's optimizer state for one table."""

    @property
    def _kernel(self) -> Any:
        return get_fused_kernel(self.optimizer)

    @property
    def algorithm(self) -> str:
        optimizer_class = emb_opt_type_to_optimizer_class(self._kernel.optimizer)
        return optimizer_class.__name__ if optimizer_class else str(self._kernel.optimizer)

    def get_tensors(self) -> dict[str, LocalShards]:
        state = self.optimizer.state[self.parameter].values()
        # TorchRec renames the first state to "momentum1". FBGEMM's names are PyTorch's.
        names = self._kernel.get_optimizer_state()[0] if state else ()
        return {
            name: _shard_like(self.parameter, [shard.tensor for shard in value.local_shards()])
            for name, value in zip(names, state, strict=True)
            if name != "iter"
        }

    def get_scalars(self) -> dict[str, Any]:
        # The kernel only learns of a scheduler's new rate at the next `step` or `zero_grad`.
        step = torch.tensor(float(self._kernel.iter))
        return {"step": step, "kernel_lr": self._kernel.get_learning_rate()}

    def load_record(self, record: Record) -> None:
        self._load_settings(record)
        self._kernel.set_learning_rate(float(record["values"].get("kernel_lr", self.group["lr"])))
        self._kernel.set_optimizer_step(int(record["values"].get("step", 0)))
        self._kernel.iter_cpu.zero_()  # At zero, FBGEMM's copy of the count is read again.


def find_parameter_states(
    model: nn.Module, optimizer: Optimizer, weights: Mapping[str, Any]
) -> dict[str, DenseParameterState]:
    """Returns this rank's states by parameter name, also of optimizers that run in backward."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    optimizers, fused_parameter_ids = [optimizer], set()
    if isinstance(model, FusedOptimizerModule):
        names |= {id(shards): name for name, shards in model.fused_optimizer.params.items()}
        optimizers.append(model.fused_optimizer)
    for parameter in model.parameters():
        for in_backward in get_backward_optimizers(parameter):
            if isinstance(in_backward, FusedOptimizer):
                fused_parameter_ids.add(id(parameter))
            else:
                optimizers.append(in_backward)

    states: dict[str, DenseParameterState] = {}
    for leaf in (leaf for each in optimizers for leaf in _flatten_optimizer(each)):
        if isinstance(leaf, OptimizerWrapper):
            # WarmupOptimizer counts its steps in the state of a parameter of its own.
            own_parameters = {key: p for key, p in leaf.params.items() if id(p) not in names}
            states |= {
                key: DenseParameterState(leaf, {}, p, None) for key, p in own_parameters.items()
            }
            continue
        is_fused = isinstance(leaf, FusedOptimizer)
        state_class = FusedParameterState if is_fused else DenseParameterState
        for group in leaf.param_groups:
            for parameter in group["params"]:
                if id(parameter) not in names:
                    raise UserError("The optimizer has parameters that are not the model's.")
                name = names[id(parameter)]
                if is_fused or (id(parameter) not in fused_parameter_ids and parameter.numel()):
                    states[name] = state_class(leaf, group, parameter, weights.get(name))
    return states


def find_optimizer_mismatches(
    states: Mapping[str, DenseParameterState], records: Mapping[str, Record]
) -> Iterator[str]:
    """Yields the differences from the saved optimizers that would lose state."""
    rates: dict[int, tuple[str, float]] = {}
    for name, state in states.items():
        record = records.get(name, {"algorithm": "no optimizer", "tensors": []})
        if (algorithm := record["algorithm"]) != state.algorithm:
            if record["tensors"] or state.get_tensors():
                yield f"{name} was trained with {algorithm}, but now has {state.algorithm}"
        elif "lr" in record["settings"]:
            rate = float(record["settings"]["lr"])
            other, other_rate = rates.setdefault(id(state.group), (name, rate))
            if not math.isclose(rate, other_rate, rel_tol=1e-6):  # FBGEMM rounds rates to FP32.
                yield f"{name} and {other} had different learning rates, but now share a group"


def _flatten_optimizer(optimizer: Any) -> Iterator[Any]:
    if isinstance(optimizer, CombinedOptimizer):
        for _, inner in optimizer.optimizers:
            yield from _flatten_optimizer(inner)
        return
    yield optimizer
    if isinstance(optimizer, OptimizerWrapper):
        yield from _flatten_optimizer(get_wrapped_optimizer(optimizer))


def _shard_like(weight: ShardedTensor, states: list[Tensor]) -> LocalShards:
    """Lays out the state of each local shard of a table as part of one global tensor."""
    metadata = weight.metadata()
    offsets = [shard.metadata.shard_offsets for shard in weight.local_shards()]
    if states[0].shape == weight.local_shards()[0].tensor.shape:
        shape, starts = metadata.size, [tuple(offset) for offset in offsets]
    else:
        columns = sorted({shard.shard_offsets[1] for shard in metadata.shards_metadata})
        shape = torch.Size([metadata.size[0], len(columns)])
        starts = [(row, columns.index(column)) for row, column in offsets]
        states = [state.view(len(state), 1) for state in states]
    return LocalShards(shape, states[0].dtype, dict(zip(starts, states, strict=True)))


def _is_per_element(value: object) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _to_cpu(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) else value
