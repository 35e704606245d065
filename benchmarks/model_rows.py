"""A step of each model against its padded baseline, both under ``DistributedModelParallel``."""

import itertools
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingCollection, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingCollection

from benchmarks.harness import Result, Step, compare
from benchmarks.workloads import (
    AutoIntWorkload,
    Batch,
    BSTWorkload,
    DMTWorkload,
    TWINWorkload,
    Workload,
)
from torchrec_ext import TWIN, AutoInt, SequenceEncoder
from torchrec_ext.modules.defaults import TWINDefaults
from torchrec_ext.modules.tables import get_table_configs

META = torch.device("meta")
ITEM_COUNTS = {"cuda": 10_000_000, "cpu": 1_000_000}
_COLLECTIONS = EmbeddingCollection | EmbeddingBagCollection | ManagedCollisionEmbeddingCollection
SCORING_ROW = "twin-score"
CUDA_GRAPH_MODE = "reduce-overhead"
# Each row's workload, and its arguments after the item count on CUDA and on CPU.
WORKLOADS: dict[str, tuple[type[Workload], tuple, tuple]] = {
    "twin-10k": (TWINWorkload, (512, 10_000), (64, 10_000)),
    "twin-shared": (TWINWorkload, (256, 10_000, 16), (8, 10_000, 8)),
    "twin-1k": (TWINWorkload, (4096, 1000), (128, 1000)),
    SCORING_ROW: (TWINWorkload, (1, 10_000, 500), (1, 10_000, 500)),
    "bst-50": (BSTWorkload, (4096, 50), (512, 50)),
    "bst-200": (BSTWorkload, (4096, 200), (512, 200)),
    "bst-pooled-200": (BSTWorkload, (4096, 200, "pooled"), (512, 200, "pooled")),
    "dmt": (DMTWorkload, (4096,), (512,)),
    "autoint": (AutoIntWorkload, (16_384,), (2048,)),
}


def get_workload(name: str, device: torch.device) -> Workload:
    kind, on_cuda, on_cpu = WORKLOADS[name]
    return kind(device, ITEM_COUNTS[device.type], *(on_cuda if device.type == "cuda" else on_cpu))


def shard_model(model: nn.Module, device: torch.device) -> DistributedModelParallel:
    """With fused Adagrad: row-wise on several ranks or if managed, and otherwise table-wise."""
    tables = [parameter for parameter in model.parameters() if parameter.is_meta]
    _apply_optimizer_in_backward(torch.optim.Adagrad, tables, {"lr": 1e-4, "eps": 1e-8})
    world_size, plan = dist.get_world_size(), {}
    for path, child in model.named_modules():
        if not isinstance(child, _COLLECTIONS) or path.rpartition(".")[0] in plan:
            continue
        placement = sharding_plan.table_wise(0, compute_kernel="fused")
        if world_size > 1 or isinstance(child, ManagedCollisionEmbeddingCollection):
            placement = sharding_plan.row_wise(compute_kernel="fused")
        plan[path] = sharding_plan.construct_module_sharding_plan(
            child,
            {table.name: placement for table in get_table_configs(child)},
            local_size=world_size,
            world_size=world_size,
            device_type=device.type,
        )
    return DistributedModelParallel(
        model, device=device, plan=ShardingPlan(plan), init_data_parallel=False
    )


def make_step(model: nn.Module, batches: list[Batch], device: torch.device) -> Step:
    """Forward, and in training also backward, on each of ``batches`` in turn."""
    remaining = itertools.cycle(batches)
    parameters = list(model.parameters())

    def run_forward() -> tuple[torch.Tensor, ...]:
        features, options = next(remaining)
        torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            # The interest and the target, or AutoInt's logits.
            return model(KeyedJaggedTensor(**features), **options)[:2]

    if not model.training:
        return torch.no_grad()(run_forward)
    gradients = [torch.randn_like(output) for output in run_forward()]

    def run_training_step() -> None:
        for parameter in parameters:
            parameter.grad = None
        torch.autograd.backward(run_forward(), gradients)

    return run_training_step


def make_our_step(
    workload: Workload, batches: list[Batch], is_training: bool, compile_mode: str | None = None
) -> Step:
    model = workload.build_model(META)
    for module in model.modules() if compile_mode else ():
        if isinstance(module, SequenceEncoder):
            module.compile_layers(mode=compile_mode)
        elif isinstance(module, AutoInt):
            module.network.compile(mode=compile_mode)
    sharded = shard_model(model, workload.device).train(is_training)
    if isinstance(model, TWIN):
        # The steady state: all keys are cached, and the refresh period is past its warm-up.
        model.key_table.steps += 10**6
        catalogue = torch.arange(workload.item_count).split(2**18)
        model.refresh_keys(
            KeyedJaggedTensor(["target"], ids, lengths=torch.tensor([len(ids)]))
            for ids in catalogue[dist.get_rank() :: dist.get_world_size()]
        )
    return make_step(sharded, batches, workload.device)


def make_baseline_step(
    workload: Workload, batches: list[Batch], is_training: bool, compile_mode: str | None = None
) -> Step:
    model = workload.build_baseline(workload.build_model(META))
    for module in model.modules():
        if compile_mode and hasattr(module, "compute_dense"):
            module.compute_dense = torch.compile(
                module.compute_dense, dynamic=False, mode=compile_mode
            )
    sharded = shard_model(model, workload.device).train(is_training)
    return make_step(sharded, batches, workload.device)


def start_single_rank() -> torch.device:
    """Starts a process group of one rank, on the first GPU if there is one."""
    has_gpu = torch.cuda.is_available()
    dist.init_process_group(
        "nccl" if has_gpu else "gloo", rank=0, world_size=1, store=dist.HashStore()
    )
    return torch.device("cuda:0" if has_gpu else "cpu")


def measure_row(name: str, compile_mode: str | None = None) -> Result:
    """On a GPU, the baseline is the fastest of eager, compiled, and compiled with CUDA graphs."""
    device = start_single_rank()
    torch.manual_seed(0)
    workload = get_workload(name, device)
    # No batch repeats within a refresh period, so TWIN pays for all of its rolling refresh.
    period = TWINDefaults.refresh_every if isinstance(workload, TWINWorkload) else 8
    arguments = workload, [workload.draw_batch() for _ in range(period)], name != SCORING_ROW
    modes = [None, "default", CUDA_GRAPH_MODE] if device.type == "cuda" else [None]
    baselines = [make_baseline_step(*arguments, mode) for mode in modes]
    result = compare(make_our_step(*arguments, compile_mode), *baselines, multiple=period)
    dist.destroy_process_group()
    return result


ROWS: dict[str, Callable[[], Result]] = {name: partial(measure_row, name) for name in WORKLOADS}
COMPILED_ROWS = {
    f"{name}-compiled": partial(measure_row, name, CUDA_GRAPH_MODE) for name in WORKLOADS
}
