"""Adds TWIN and BST to a trained DLRM, on its own item table, then quantizes it and scores.

torchx run -s local_cwd dist.ddp -j 1x2 --script examples/upgrade_dlrm.py -- runs/dlrm

The data is simulated. The argument is the directory for the plans and checkpoints.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import (
    Batch,
    apply_table_optimizer,
    build_kjt,
    init_distributed,
    print_on_rank_zero,
    shard_model,
    train_model,
)
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed.comm import get_local_size
from torchrec.inference.modules import quantize_inference_model
from torchrec.models.dlrm import DLRM

from torchrec_ext import BSTLayer, SequenceEncoder, TWINLayer, load_plan, save_plan
from torchrec_ext.distributed.checkpoints import Checkpoints
from torchrec_ext.distributed.lookup_estimates import estimate_lookups
from torchrec_ext.distributed.planning import make_plan

USER_COUNT, ITEM_COUNT, DIM, BATCH_SIZE, STEP_COUNT = 100, 200, 16, 128, 60
META = torch.device("meta")


@dataclass
class Impressions(Batch):
    dense: Tensor
    sparse: KeyedJaggedTensor
    time_gaps: Tensor
    labels: Tensor


def build_tables(item_features: list[str], device: torch.device) -> EmbeddingBagCollection:
    users = EmbeddingBagConfig(USER_COUNT, DIM, "user", feature_names=["user"])
    items = EmbeddingBagConfig(ITEM_COUNT, DIM, "item", feature_names=item_features)
    return EmbeddingBagCollection([users, items], device=device)


class Ranker(nn.Module):
    """The model before the upgrade: TorchRec's DLRM with a loss."""

    def __init__(self) -> None:
        super().__init__()
        self.dlrm = DLRM(
            build_tables(["item"], META),
            dense_in_features=2,
            dense_arch_layer_sizes=[DIM],
            over_arch_layer_sizes=[32, 1],
        )

    def compute_logits(self, batch: Impressions) -> Tensor:
        return self.dlrm(batch.dense, batch.sparse)

    def forward(self, batch: Impressions) -> tuple[Tensor, Tensor]:
        loss = F.binary_cross_entropy_with_logits(self.compute_logits(batch), batch.labels)
        return loss, loss.detach()


class SequenceRanker(Ranker):
    """The same DLRM, whose lookup is now made by an encoder that also reads the history."""

    def __init__(self, device: torch.device = META) -> None:
        super().__init__()
        del self.dlrm.sparse_arch
        layers = {
            "long": TWINLayer(DIM, heads=2, top_k=16),
            "short": BSTLayer(DIM, heads=2, length=10),
        }
        self.encoder = SequenceEncoder(
            build_tables(["item", "history"], device),
            layers,
            history_features=["history"],
            target_features=["item"],
        )
        width = DIM + sum(layer.output_dim for layer in layers.values())
        self.head = nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, 1, bias=False))
        # With zero output weights, training continues from exactly the checkpoint's scores.
        nn.init.zeros_(self.head[-1].weight)

    def compute_logits(self, batch: Impressions) -> Tensor:
        output = self.encoder(batch.sparse, time_gaps=batch.time_gaps)
        fields = torch.stack([output.pooled["user"], output.target], dim=1)
        interactions = self.dlrm.inter_arch(self.dlrm.dense_arch(batch.dense), fields)
        interests = output.interests["long"], output.interests["short"]
        residual = self.head(torch.cat([output.target, *interests], dim=1))
        return self.dlrm.over_arch(interactions) + residual


def simulate_impressions(batch_size: int = BATCH_SIZE) -> Impressions:
    """The label depends on the user, the item, and whether the history has the item's category."""
    users, items = (torch.randint(count, (batch_size,)) for count in (USER_COUNT, ITEM_COUNT))
    lengths, categories = torch.randint(1, 60, (batch_size,)), torch.randint(2, (batch_size,))
    row_ids, ones = torch.repeat_interleave(lengths), torch.ones_like(lengths)
    history = 2 * torch.randint(ITEM_COUNT // 2, row_ids.shape) + categories[row_ids]
    time_gaps = 600 * (lengths.cumsum(0)[row_ids] - torch.arange(len(row_ids)))
    dense = torch.randn(batch_size, 2)
    logits = 2 * (users % 2) + 2 * (items % 2) + 4 * (items % 2 == categories) - 4 - dense[:, 0]
    sparse = build_kjt(user=(users, ones), item=(items, ones), history=(history, lengths))
    return Impressions(dense, sparse, time_gaps, logits[:, None].sigmoid().bernoulli())


@torch.no_grad()
def print_held_out_loss(description: str, model: nn.Module, batch: Impressions) -> None:
    print_on_rank_zero(f"held-out loss {description}: {model.eval()(batch)[0]:.4f}")
    model.train()


def train_dlrm(directory: Path, held_out: Impressions, device: torch.device) -> None:
    """Stage 1: trains the DLRM with the stock planner, and saves its plan and checkpoint."""
    ranker = Ranker()
    apply_table_optimizer(ranker)
    model, optimizer = shard_model(ranker, device)
    train_model(model, optimizer, (simulate_impressions() for _ in range(STEP_COUNT)), device)
    print_held_out_loss("of DLRM", model, held_out)
    if dist.get_rank() == 0:
        save_plan(model.plan, directory / "dlrm-plan.json")
    Checkpoints(directory / "dlrm").save(STEP_COUNT, model, optimizer, {})


def train_upgraded_model(directory: Path, held_out: Impressions, device: torch.device) -> None:
    """Stage 2: keeps the tables' placement, weights and optimizer state, and trains further."""
    ranker = SequenceRanker()
    apply_table_optimizer(ranker)
    # Every rank must use the same plan, so each gets the estimate from rank 0's batches.
    lookups = [estimate_lookups(ranker, [simulate_impressions() for _ in range(4)])]
    dist.broadcast_object_list(lookups)
    plan = make_plan(
        ranker,
        world_size=dist.get_world_size(),
        local_size=get_local_size(),
        device_type=device.type,
        batch_size=BATCH_SIZE,
        lookups=lookups[0],
        reuse=load_plan(directory / "dlrm-plan.json"),
    )
    if dist.get_rank() == 0:
        save_plan(plan, directory / "upgraded-plan.json")

    model, optimizer = shard_model(ranker, device, plan)
    Checkpoints(directory / "dlrm").load(
        model,
        optimizer,
        rename={"dlrm.sparse_arch.embedding_bag_collection": "encoder.item_embeddings"},
        allow_missing=["encoder.layers", "head"],
    )
    print_held_out_loss("after loading", model, held_out)
    train_model(model, optimizer, (simulate_impressions() for _ in range(STEP_COUNT)), device)
    print_held_out_loss("with the history", model, held_out)
    Checkpoints(directory / "upgraded").save(2 * STEP_COUNT, model, optimizer, {})


@torch.no_grad()
def score_quantized(directory: Path, batch: Impressions) -> None:
    """Stage 3: loads the model unsharded in one process, and scores with INT8 tables."""
    ranker = SequenceRanker(torch.device("cpu")).eval()
    Checkpoints(directory / "upgraded").load(ranker)
    float_scores = ranker.compute_logits(batch).sigmoid()
    scores = quantize_inference_model(ranker).compute_logits(batch).sigmoid()
    print(f"quantized scores: {scores[:4, 0]}")
    print(f"mean quantization error: {(scores - float_scores).abs().mean():.5f}")


def main() -> None:
    directory, device = Path(sys.argv[1]), init_distributed()
    held_out = simulate_impressions(1024)
    train_dlrm(directory, held_out.to(device), device)
    train_upgraded_model(directory, held_out.to(device), device)
    if dist.get_rank() == 0:
        score_quantized(directory, held_out)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
