"""Adds BST to a plain TorchRec model of bag collections, and trains it on simulated requests.

torchx run -s local_cwd dist.ddp -j 1x2 --script examples/drop_in_bst.py
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import Batch, build_kjt, init_distributed, shard_and_train
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

from torchrec_ext import BST

USER_COUNT, ITEM_COUNT, HOUR, MONTH = 1_000, 200, 3_600, 2_600_000
META = torch.device("meta")


@dataclass
class Requests(Batch):
    profile: KeyedJaggedTensor
    items: KeyedJaggedTensor
    time_gaps: Tensor
    labels: Tensor


class Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        users = EmbeddingBagConfig(USER_COUNT, 8, "user", feature_names=["user"])
        items = EmbeddingBagConfig(ITEM_COUNT, 24, "item", feature_names=["clicked", "target"])
        self.profile = EmbeddingBagCollection([users], device=META)
        self.bst = BST(EmbeddingBagCollection([items], device=META), heads=4, length=20)
        width = 8 + self.bst.output_dim + self.bst.target_dim
        self.top = nn.Sequential(nn.Linear(width, 32), nn.LeakyReLU(), nn.Linear(32, 1))

    def forward(self, batch: Requests) -> tuple[Tensor, Tensor]:
        interest, target = self.bst(batch.items, time_gaps=batch.time_gaps)
        logits = self.top(torch.cat([self.profile(batch.profile).values(), interest, target], 1))
        loss = F.binary_cross_entropy_with_logits(logits.squeeze(1), batch.labels)
        return loss, loss.detach()


def simulate_requests(request_count: int = 128) -> Requests:
    """The label is whether the clicks are under an hour old, so it depends only on time gaps."""
    lengths, is_active = torch.randint(1, 30, (request_count,)), torch.rand(request_count) < 0.5
    request_ids, ones = torch.repeat_interleave(lengths), torch.ones_like(lengths)
    events_from_end = lengths.cumsum(0)[request_ids] - torch.arange(len(request_ids))
    return Requests(
        build_kjt(user=(torch.randint(USER_COUNT, (request_count,)), ones)),
        build_kjt(
            clicked=(torch.randint(ITEM_COUNT, request_ids.shape), lengths),
            target=(torch.randint(ITEM_COUNT, (request_count,)), ones),
        ),
        events_from_end * (torch.where(is_active, HOUR, MONTH) / lengths)[request_ids],
        is_active.float(),
    )


if __name__ == "__main__":
    device = init_distributed()
    shard_and_train(Ranker(), (simulate_requests() for _ in range(25)), device)
    dist.destroy_process_group()
