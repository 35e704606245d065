"""Real TorchRec sharding for the contract tests."""

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed import sharding_plan as layouts
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.optimizers import in_backward_optimizer_filter

from torchrec_ext.modules.tables import get_table_configs

CPU = torch.device("cpu")
LAYOUTS = {
    "table_wise": lambda index: layouts.table_wise(
        index % dist.get_world_size(), compute_kernel="fused"
    ),
    "row_wise": lambda index: layouts.row_wise(compute_kernel="fused"),
    "column_wise": lambda index: layouts.column_wise([0, 1], compute_kernel="fused"),
    "data_parallel": lambda index: layouts.data_parallel(),
}
# A nonzero epsilon keeps Adagrad's first step from blowing rounding errors up to ±lr.
ADAGRAD = {"lr": 0.1, "eps": 1e-2}
OPTIMIZERS = {torch.optim.Adagrad: ADAGRAD, torch.optim.SGD: {"lr": 0.1}}


def collections(model):
    kinds = EmbeddingBagCollection, EmbeddingCollection
    return {path: child for path, child in model.named_modules() if isinstance(child, kinds)}


def shard(model, layout, device=CPU, optimizer=torch.optim.Adagrad, **options):
    """Shards every table alike. Returns the model and its dense optimizer."""
    plan, weights = {}, model.state_dict()
    for path, collection in collections(model).items():
        trainable = [weight for weight in collection.parameters() if weight.requires_grad]
        _apply_optimizer_in_backward(optimizer, trainable, dict(OPTIMIZERS[optimizer]))
        tables = {t.name: LAYOUTS[layout](i) for i, t in enumerate(get_table_configs(collection))}
        plan[path] = layouts.construct_module_sharding_plan(
            collection,
            tables,
            local_size=get_local_size(),
            world_size=dist.get_world_size(),
            device_type=device.type,
        )
    sharded = DistributedModelParallel(model, device=device, plan=ShardingPlan(plan), **options)
    # Sharding reinitialises a bag collection that is on the CPU.
    sharded.load_state_dict(weights)
    dense = dict(in_backward_optimizer_filter(sharded.named_parameters()))
    return sharded, optimizer(dense.values(), **OPTIMIZERS[optimizer])


def gather_state(model, device=CPU):
    """The state dict with every sharded table gathered."""
    state = {}
    for name, tensor in model.state_dict().items():
        if isinstance(tensor, ShardedTensor):
            whole = torch.zeros(tensor.size(), device=device)
            for part in tensor.local_shards():
                (top, left), (rows, columns) = part.metadata.shard_offsets, part.tensor.shape
                whole[top : top + rows, left : left + columns] = part.tensor
            dist.all_reduce(whole)
            tensor = whole.to(tensor.dtype)
        state[name] = tensor.detach().to(CPU, copy=True)
    return state


def count_collectives(step):
    """The number of collectives that ``step()`` makes in the default process group."""
    start = dist.group.WORLD._get_sequence_number_for_group()
    step()
    return dist.group.WORLD._get_sequence_number_for_group() - start


def train(model, optimizer, loss, batches, world_size=1):
    """Takes a step on each batch. ``loss(model, batch)`` returns a sum over rows, and outputs."""
    outputs = []
    for batch in batches:
        optimizer.zero_grad()
        value, output = loss(model, batch)
        # Sharded and dense gradients are both averaged over the ranks.
        (value * world_size).backward()
        optimizer.step()
        outputs.append(output.detach())
    return outputs
