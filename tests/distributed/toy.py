"""A small TorchRec model, and a training loop whose global batches don't depend on the ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)
from torchrec.distributed import DistributedModelParallel
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from torchrec_ext.config.sharding import TableConstraints
from torchrec_ext.distributed.planning import make_plan

WIDTH, BATCH = 8, 6


def build_collection(rows, device="meta", width=WIDTH, **options):
    configs = [
        EmbeddingConfig(count, width, name, feature_names=[name], **options)
        for name, count in rows.items()
    ]
    return EmbeddingCollection(configs, device=torch.device(device))


def build_bag_collection(rows, device="meta", width=WIDTH):
    configs = [
        EmbeddingBagConfig(count, width, name, feature_names=[name]) for name, count in rows.items()
    ]
    return EmbeddingBagCollection(configs, device=torch.device(device))


class Toy(nn.Module):
    """Bag tables, a sequence table, a frozen 16-bit table, dense layers and a counter."""

    def __init__(self, device="meta", items=13, dropout=0.0):
        super().__init__()
        self.bags = build_bag_collection({"user": 11, "city": 2}, device)
        self.sequences = build_collection({"item": items}, device)
        self.frozen = build_collection({"cached": 13}, device, data_type=DataType.FP16)
        keys = self.frozen.embeddings["cached"].weight.requires_grad_(False)
        keys._optimizer_classes, keys._optimizer_kwargs = [torch.optim.SGD], [{"lr": 0.0}]
        self.head = nn.Sequential(nn.Linear(3 * WIDTH, 4), nn.Dropout(dropout), nn.Linear(4, 1))
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, ids):
        def features(*names):
            values = torch.cat([ids[name] for name in names])
            return KeyedJaggedTensor(list(names), values, lengths=torch.ones_like(values))

        self.calls += 1
        pooled = self.bags(features("user", "city"))
        items = self.sequences(features("item"))["item"].values()
        return self.head(torch.cat([pooled["user"], pooled["city"], items], 1)).squeeze(1)


def build_plan(model, world_size=2, shardings=None, **options):
    constraints = {
        name: TableConstraints(sharding=sharding, column_width=4)
        for name, sharding in (shardings or {}).items()
    }
    defaults = {"local_size": world_size, "device_type": "cpu", "batch_size": 4, "lookups": {}}
    defaults["constraints"] = constraints
    return make_plan(model, world_size=world_size, **defaults | options)


def build(shardings=None, table_optimizer=torch.optim.Adagrad, edit_plan=None, **options):
    """Returns a model and its optimizer: sharded if ``shardings`` is given, and plain otherwise."""
    model = Toy("cpu" if shardings is None else "meta", **options)
    settings = {"lr": 0.1} if table_optimizer is torch.optim.SGD else {"lr": 0.1, "eps": 1e-3}
    optimizers = []
    if shardings is not None:
        tables = [*model.bags.parameters(), *model.sequences.parameters()]
        apply_optimizer_in_backward(table_optimizer, tables, dict(settings))  # TorchRec edits it.
        plan = build_plan(model, dist.get_world_size(), shardings)
        if edit_plan:
            edit_plan(plan)
        model = DistributedModelParallel(model, plan=plan, device=torch.device("cpu"))
        optimizers.append(model.fused_optimizer)
    rest = dict(in_backward_optimizer_filter(model.named_parameters()))
    head = {name: rest.pop(name) for name in list(rest) if name.startswith("head")}
    optimizers.append(KeyedOptimizerWrapper(head, lambda p: torch.optim.Adam(p, lr=0.01)))
    if rest := {name: p for name, p in rest.items() if not name.startswith("frozen")}:
        optimizers.append(KeyedOptimizerWrapper(rest, lambda p: table_optimizer(p, **settings)))
    return model, CombinedOptimizer(optimizers)


def train(model, optimizer, steps):
    """Trains with a decaying learning rate, which only the optimizer remembers."""
    sharded = isinstance(model, DistributedModelParallel)
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if sharded else (0, 1)
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        ids = {
            name: torch.randint(rows, (BATCH,), generator=generator).chunk(world_size)[rank]
            for name, rows in {"user": 11, "city": 2, "item": 13}.items()
        }
        optimizer.zero_grad()
        (model(ids) - ids["item"] % 2).square().mean().backward()
        optimizer.step()
        for group in optimizer.param_groups:
            group["lr"] *= 0.9
