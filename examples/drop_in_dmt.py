"""Adds DMT to a plain TorchRec model of bag collections, and trains it on simulated requests.

torchx run -s local_cwd dist.ddp -j 1x2 --script examples/drop_in_dmt.py
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import Batch, build_kjt, init_distributed, print_on_rank_zero, shard_and_train
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

from torchrec_ext import DMT, BiasNetwork, MMoE, serving_score

CATEGORY_COUNT, SLOT_COUNT = 4, 4
META = torch.device("meta")


@dataclass
class Requests(Batch):
    display: KeyedJaggedTensor
    items: KeyedJaggedTensor
    labels: Tensor


class Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        categories = EmbeddingBagConfig(
            CATEGORY_COUNT, 16, "category", feature_names=["click", "order", "target"]
        )
        slots = EmbeddingBagConfig(SLOT_COUNT, 8, "slot", feature_names=["slot"])
        self.dmt = DMT(
            EmbeddingBagCollection([categories], device=META), heads=2, lengths={"order": 10}
        )
        self.mmoe = MMoE(self.dmt.output_dim + self.dmt.target_dim, tasks=2, expert_hidden=[32])
        self.display, self.bias = EmbeddingBagCollection([slots], device=META), BiasNetwork(8)

    def compute_logits(self, items: KeyedJaggedTensor) -> Tensor:
        """Returns click and order logits, which don't depend on the display features."""
        interest, target = self.dmt(items)
        return self.mmoe(torch.cat([interest, target], dim=1))

    def forward(self, batch: Requests) -> tuple[Tensor, Tensor]:
        logits = self.compute_logits(batch.items) + self.bias(self.display(batch.display).values())
        loss = F.binary_cross_entropy_with_logits(logits, batch.labels)
        return loss, loss.detach()


def simulate_requests(request_count: int = 64) -> Requests:
    """A user prefers one category for clicks and one for orders. Early slots add a bias."""
    preferred = torch.randint(CATEGORY_COUNT, (2, request_count))
    lengths = torch.randint(12, (2, request_count))
    targets = torch.randint(CATEGORY_COUNT, (request_count, SLOT_COUNT))
    slots = torch.arange(SLOT_COUNT)
    logits = 6 * (targets[..., None] == preferred.T[:, None]) - 2.0 - slots[:, None]
    return Requests(
        build_kjt(slot=(slots.repeat(request_count), torch.ones_like(targets).flatten())),
        build_kjt(
            click=(preferred[0].repeat_interleave(lengths[0]), lengths[0]),
            order=(preferred[1].repeat_interleave(lengths[1]), lengths[1]),
            target=(targets.flatten(), torch.full((request_count,), SLOT_COUNT)),
        ),
        logits.flatten(0, 1).sigmoid().bernoulli(),
    )


if __name__ == "__main__":
    device, ranker = init_distributed(), Ranker()
    shard_and_train(ranker, (simulate_requests() for _ in range(40)), device).eval()
    with torch.no_grad():
        logits = ranker.compute_logits(simulate_requests(1).to(device).items)
    print_on_rank_zero(f"one request's scores: {serving_score(logits, weights=[1, 2])}")
    dist.destroy_process_group()
