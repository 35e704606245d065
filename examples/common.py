"""The stock TorchRec setup that the examples share. Nothing here comes from torchrec-ext."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ShardedModule, ShardingPlan
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.streamable import Pipelineable


@dataclass
class Batch(Pipelineable):
    """A base for dataclasses of tensors and ``KeyedJaggedTensor``s."""

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        return type(self)(*(x.to(device, non_blocking=non_blocking) for x in vars(self).values()))

    def record_stream(self, stream: torch.Stream) -> None:
        for field in vars(self).values():
            field.record_stream(stream)


def build_kjt(**features: tuple[Tensor, Tensor]) -> KeyedJaggedTensor:
    """Builds a ``KeyedJaggedTensor`` from each feature's values and lengths."""
    values, lengths = zip(*features.values(), strict=True)
    return KeyedJaggedTensor(list(features), torch.cat(values), lengths=torch.cat(lengths))


def init_distributed() -> torch.device:
    """Initializes the process group of a torchx job, and returns this rank's device."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(dist.get_rank())
    return device


def print_on_rank_zero(message: object) -> None:
    """Prints once per job."""
    if dist.get_rank() == 0:
        print(message, flush=True)


def apply_table_optimizer(model: nn.Module) -> None:
    """Gives every trainable table Adagrad, which TorchRec fuses into the backward pass."""
    for module in model.modules():
        if isinstance(module, EmbeddingBagCollection | EmbeddingCollection):
            weights = [weight for weight in module.parameters() if weight.requires_grad]
            apply_optimizer_in_backward(torch.optim.Adagrad, weights, {"lr": 0.05})


def plan_without_replicas(model: nn.Module, device: torch.device) -> ShardingPlan:
    """Runs the stock planner, without letting it make a table data-parallel.

    A data-parallel table is trained by the dense optimizer. The planner's choice depends on the
    world size, so the table's optimizer would too, and checkpoints wouldn't load on another one.
    """
    configs = []
    for module in model.modules():
        if isinstance(module, EmbeddingBagCollection):
            configs += module.embedding_bag_configs()
        elif isinstance(module, EmbeddingCollection):
            configs += module.embedding_configs()
    sharding_types = ["table_wise", "row_wise", "column_wise"]
    constraints = {config.name: ParameterConstraints(sharding_types) for config in configs}
    topology = Topology(dist.get_world_size(), device.type, local_world_size=get_local_size())
    planner = EmbeddingShardingPlanner(topology, constraints=constraints)
    return planner.collective_plan(model, get_default_sharders(), dist.group.WORLD)


def shard_model(
    model: nn.Module, device: torch.device, plan: ShardingPlan | None = None
) -> tuple[DistributedModelParallel, CombinedOptimizer]:
    """Shards a model after ``apply_table_optimizer``, and returns it with its optimizer."""
    plan = plan or plan_without_replicas(model, device)
    sharded = DistributedModelParallel(model, device=device, plan=plan)
    print_on_rank_zero(sharded.plan)
    dense = dict(in_backward_optimizer_filter(sharded.named_parameters()))
    adam = KeyedOptimizerWrapper(dense, lambda parameters: torch.optim.Adam(parameters, lr=0.005))
    return sharded, CombinedOptimizer([sharded.fused_optimizer, adam])


def train_model(
    sharded: DistributedModelParallel,
    optimizer: CombinedOptimizer,
    batches: Iterable[Batch],
    device: torch.device,
) -> None:
    """Trains a sharded model that returns (loss, detached loss), with the stock pipeline."""
    pipeline, iterator = TrainPipelineSparseDist(sharded, optimizer, device), iter(batches)
    losses: list[float] = []
    try:
        while True:
            losses.append(float(pipeline.progress(iterator)))
    except StopIteration:
        pass
    pipelined = [
        name
        for name, module in sharded.module.named_modules()
        if isinstance(module, ShardedModule) and getattr(module, "is_pipelined", False)
    ]
    print_on_rank_zero(f"pipelined: {pipelined}")
    print_on_rank_zero(
        f"training loss: initial {fmean(losses[:10]):.3f}, final {fmean(losses[-10:]):.3f}"
    )
    pipeline.detach()


def shard_and_train(model: nn.Module, batches: Iterable[Batch], device: torch.device) -> nn.Module:
    """Shards a model with the stock planner, trains it, and returns the sharded model."""
    apply_table_optimizer(model)
    sharded, optimizer = shard_model(model, device)
    train_model(sharded, optimizer, batches, device)
    return sharded
