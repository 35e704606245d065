"""User code that generate.py runs on the release, and the tests run on this checkout.

It uses only names from the user docs of aab8df0. If it has to change, so does our users' code.
"""

import csv
import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)
from torchrec.distributed import DistributedModelParallel
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from torchrec_ext import BST, DMT, TWIN, AdaF2M2, AutoInt, BiasNetwork, MMoE, Scorer, load_plan
from torchrec_ext.distributed.checkpoints import Checkpoints

# Paths are relative to the working directory, which holds a copy of the fixtures.
RUNS = ("ranker", "mlp", "towers")
EXPORTS = {
    "ranker-32": ("ranker", 32),
    "ranker-8": ("ranker", 8),
    "mlp-16": ("mlp", 16),
    "towers-32": ("towers", 32),
}
PLANS = {"cpu": 2, "cuda": 16}
ITEM_FEATURES = ("item", "tags", "target_item", "target_tags")
FIELD_WIDTHS = {"user": 4, "item": 4, "interest": 4}


def run_cli(*arguments):
    """Runs ``python -m torchrec_ext`` in this process, which has already imported PyTorch."""
    with mock.patch.object(sys, "argv", ["torchrec-ext", *map(str, arguments)]):
        try:
            runpy.run_module("torchrec_ext", run_name="__main__")
        except SystemExit as error:
            return error.code


def read_json(path):
    return json.loads(Path(path).read_bytes())


def read_scores(path):
    columns = pq.read_table(path).to_pydict()
    return {name: values for name, values in columns.items() if name.startswith("score")}


def read_metrics(run):
    metrics = read_json(f"{run}/metrics.json")
    return [
        task[name]
        for split in ("validation", "test")
        for task in metrics[split].values()
        for name in ("auc", "gauc", "logloss", "calibration")
    ]


def predict_scores(model, *options):
    arguments = "--input", "candidates.csv", "--output", "scores.parquet", *options
    assert run_cli("predict", model, *arguments) == 0
    scores = read_scores("scores.parquet")
    Path("scores.parquet").unlink()
    return scores


def score_request(export):
    request = read_json("scorer_request.json")
    with Path("events.csv").open(encoding="utf-8") as file:
        events = [row for row in csv.DictReader(file) if row["source"] != "bot"]
    scorer = Scorer.load(export)
    history = [
        {column: row[column] for column in scorer.history_columns}
        for row in events
        if row["user"] == request["user"]
    ]
    context = {k: v for k, v in request.pop("context").items() if k in scorer.candidate_columns}
    scores = scorer.score(history=history, context=context, **request)
    return {"click": scores["click"].tolist(), "combined": scores.combined.tolist()}


def build_kjt(requests, *keys):
    """A multi-valued feature has a list of IDs for each event."""
    bags = [[request[key] for request in requests] for key in keys]
    bags = [
        [bag for events in feature for bag in events] if key.endswith("tags") else feature
        for key, feature in zip(keys, bags, strict=True)
    ]
    strides = [[len(feature)] for feature in bags]
    return KeyedJaggedTensor(
        list(keys),
        torch.tensor([value for feature in bags for bag in feature for value in bag]),
        lengths=torch.tensor([len(bag) for feature in bags for bag in feature]),
        stride_per_key_per_rank=strides if "tags" in keys else None,
    )


def build_bags(device=None, **tables):
    """A collection from each table's width and features."""
    configs = [
        EmbeddingBagConfig(24, width, name, feature_names=features)
        for name, (width, *features) in tables.items()
    ]
    return EmbeddingBagCollection(configs, device=device)


def build_item_and_cross_bags():
    items = build_bags(item=(8, "item", "target_item"), tags=(4, "tags", "target_tags"))
    return items, build_bags(rating=(4, "rating"))


def build_autoint(**options):
    bags = build_bags(user=(4, "user"), item=(4, "item"))
    autoint = AutoInt(bags, numeric=["price"], layers=2, head_dim=4, **options)
    return nn.ModuleDict({"bags": bags, "autoint": autoint})


def build_modules():
    behaviours = build_bags(item=(8, "item", "cart", "target_item"))
    options = {"heads": 2, "multi_valued": ["tags"]}
    return {
        "twin": TWIN(*build_item_and_cross_bags(), top_k=4, recent=2, **options),
        "bst": BST(*build_item_and_cross_bags(), length=5, blocks=2, ffn_dim=8, **options),
        "dmt": DMT(behaviours, heads=2, lengths={"item": 6, "cart": 2}, windows={"item": 5000}),
        "autoint_paper": build_autoint(mlp=(8,)),
        "autoint_official": build_autoint(variant="official"),
        "adaf2m2": AdaF2M2(
            nn.Linear(12, 2),
            FIELD_WIDTHS,
            id_fields=["user", "item"],
            active_days=1,
            counts=2,
            depends_on={"interest": ["item"]},
            adapter_hidden=(8,),
        ),
        "mmoe": MMoE(12, tasks=2, experts=2, expert_hidden=(8, 8), tower_hidden=(8,)),
        "bias_network": BiasNetwork(12),
    }


def compute_outputs(name, module):
    requests = read_json("requests.json")

    def stack_values(key):
        return torch.tensor([request[key] for request in requests])

    items, cross = build_kjt(requests, *ITEM_FEATURES), build_kjt(requests, "rating")
    time_gaps = torch.tensor([gap for request in requests for gap in request["time_gaps"]])
    dense = stack_values("dense")
    match name:
        case "twin":
            output = module(items, cross)
            outputs = output.interest, output.recent, output.target
        case "bst":
            outputs = [module(items, cross, time_gaps=time_gaps).interest]
        case "dmt":
            behaviours = build_kjt(requests, "item", "cart", "target_item")
            outputs = [module(behaviours, time_gaps={"item": time_gaps}).interest]
        case "autoint_paper" | "autoint_official":
            outputs = [
                module.autoint(module.bags(build_kjt(requests, "user", "item")), dense[:, :1])
            ]
        case "adaf2m2":
            state = {key: stack_values(key) for key in ("active_days", "counts")}
            outputs = [module(dense, withhold=fields, **state).logits for fields in ((), ["item"])]
        case _:
            outputs = [module(dense)]
    return torch.cat(outputs, dim=1).tolist()


class UserModel(nn.Module):
    """TWIN beside a user's own tables, with fused and dense optimizers. It returns its loss."""

    def __init__(self, device):
        super().__init__()
        table = EmbeddingConfig(24, 8, "item", feature_names=["item", "target_item"])
        items = EmbeddingCollection([table], device=device)
        cross = build_bags(device, rating=(4, "rating"))
        self.twin = TWIN(items, cross, heads=2, top_k=4)
        self.bags = build_bags(device, user=(8, "user"), cart=(4, "cart"))
        self.head = nn.Linear(28, 1)
        # `cart` is data-parallel, so it belongs to the dense optimizer.
        for optimizer, tables in [
            (RowWiseAdagrad, items),
            (torch.optim.SGD, cross),
            (torch.optim.Adagrad, self.bags.embedding_bags["user"]),
        ]:
            options = {} if optimizer is torch.optim.SGD else {"eps": 1e-8}
            _apply_optimizer_in_backward(optimizer, tables.parameters(), {"lr": 0.1, **options})

    def forward(self, requests):
        output = self.twin(
            build_kjt(requests, "item", "target_item"), build_kjt(requests, "rating")
        )
        pooled = self.bags(build_kjt(requests, "user", "cart"))
        context = torch.cat([pooled["user"], pooled["cart"]], dim=1).repeat_interleave(2, dim=0)
        logits = self.head(torch.cat([output.interest, output.target, context], dim=1))
        labels = torch.tensor([request["labels"] for request in requests]).view(-1, 1)
        return nn.functional.binary_cross_entropy_with_logits(logits, labels.float())


def build_model_and_optimizer():
    """Sharded by the stored plan if there is a process group, and otherwise unsharded."""
    cpu, optimizers = torch.device("cpu"), []
    model = UserModel(torch.device("meta") if dist.is_initialized() else cpu)
    if dist.is_initialized():
        plan = load_plan("plans/cpu.json", model, world_size=dist.get_world_size(), device=cpu)
        model = DistributedModelParallel(model, plan=plan, device=cpu)
        optimizers.append(model.fused_optimizer)
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    adam = KeyedOptimizerWrapper(dense, lambda parameters: torch.optim.Adam(parameters, lr=0.02))
    return model, CombinedOptimizer([*optimizers, adam])


def train_steps(model, optimizer, step_count):
    requests = read_json("requests.json")
    if dist.is_initialized():
        requests = requests[dist.get_rank() :: dist.get_world_size()]
    for _ in range(step_count):
        optimizer.zero_grad()
        model(requests).backward()
        optimizer.step()


def resume_checkpoint():
    model, optimizer = build_model_and_optimizer()
    state = Checkpoints("checkpoints").load(model, optimizer)
    train_steps(model, optimizer, 3)
    Checkpoints("checkpoints").save(state["step"] + 3, model, optimizer, {"resumed_from": state})


def read_checkpoint(which):
    model = UserModel(torch.device("cpu"))
    state = Checkpoints("checkpoints").load(model, which=which)
    return state, {name: weight.tolist() for name, weight in model.named_parameters()}


def describe_tables(plan):
    return {
        f"{path}.{name}": [
            table.sharding_type,
            table.compute_kernel,
            table.ranks,
            table.cache_params and table.cache_params.load_factor,
            [
                [shard.shard_offsets, shard.shard_sizes, str(shard.placement)]
                for shard in (table.sharding_spec.shards if table.sharding_spec else ())
            ],
        ]
        for path, tables in plan.plan.items()
        for name, table in tables.items()
    }
