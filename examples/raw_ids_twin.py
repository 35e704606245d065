"""Trains TWIN on raw 64-bit video IDs, which a managed-collision collection maps to rows.

torchx run -s local_cwd dist.ddp -j 1x2 --script examples/raw_ids_twin.py

The data is simulated.
"""

from dataclasses import dataclass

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
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed.comm import get_local_size
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingCollection
from torchrec.modules.mc_modules import (
    LFU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)

from torchrec_ext import TWIN
from torchrec_ext.distributed.planning import make_plan

ROW_COUNT, VIDEO_COUNT, DIM, BATCH_SIZE, TOP_K = 1_024, 400, 16, 128, 16
RAW_IDS = torch.randint(2**63 - 1, (VIDEO_COUNT,), generator=torch.Generator().manual_seed(0))
META = torch.device("meta")


@dataclass
class Requests(Batch):
    items: KeyedJaggedTensor
    labels: Tensor


class Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        tables = [EmbeddingConfig(ROW_COUNT, DIM, "video", feature_names=["history", "target"])]
        remapper = MCHManagedCollisionModule(
            ROW_COUNT, META, LFU_EvictionPolicy(), eviction_interval=2
        )
        videos = ManagedCollisionEmbeddingCollection(
            EmbeddingCollection(tables, device=META),
            ManagedCollisionCollection({"video": remapper}, tables),
        )
        self.twin = TWIN(videos, heads=2, top_k=TOP_K)
        self.top = nn.Sequential(nn.Linear(2 * DIM, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, batch: Requests) -> tuple[Tensor, Tensor]:
        output = self.twin(batch.items)
        logits = self.top(torch.cat([output.interest, output.target], dim=1))
        loss = F.binary_cross_entropy_with_logits(logits.squeeze(1), batch.labels)
        return loss, loss.detach()


def simulate_requests() -> Requests:
    """The label is whether both the candidate and the history's videos are in category 1."""
    lengths, categories = torch.randint(1, 60, (BATCH_SIZE,)), torch.randint(2, (BATCH_SIZE,))
    event_categories = categories.repeat_interleave(lengths)
    history = 2 * torch.randint(VIDEO_COUNT // 2, event_categories.shape) + event_categories
    targets = torch.randint(VIDEO_COUNT, (BATCH_SIZE,))
    items = build_kjt(
        history=(RAW_IDS[history], lengths), target=(RAW_IDS[targets], torch.ones_like(targets))
    )
    return Requests(items, (targets % 2 * categories).float())


def main() -> None:
    device, ranker = init_distributed(), Ranker()
    apply_table_optimizer(ranker)
    # The stock planner rejects a managed-collision module with one bucket on several ranks.
    plan = make_plan(
        ranker,
        world_size=dist.get_world_size(),
        local_size=get_local_size(),
        device_type=device.type,
        batch_size=BATCH_SIZE,
        lookups={"video": TOP_K, "twin_keys": 30},
    )
    model, optimizer = shard_model(ranker, device, plan)
    train_model(model, optimizer, (simulate_requests() for _ in range(25)), device)
    with torch.no_grad():
        print_on_rank_zero(f"held-out loss: {model.eval()(simulate_requests().to(device))[0]:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
