"""Replaces the interaction layer of TorchRec's DLRM with AutoInt, on simulated clicks.

torchx run -s local_cwd dist.ddp -j 1x2 --script examples/drop_in_autoint.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from clicks import Clicks, build_dlrm, simulate_clicks
from common import init_distributed, print_on_rank_zero, shard_and_train
from torch import Tensor, nn
from torchrec.models.dlrm import DLRM, OverArch

from torchrec_ext import AutoInt


class AutoIntDLRM(nn.Module):
    """DLRM's tables and over arch, with attention instead of dot products between them."""

    def __init__(self, dlrm: DLRM) -> None:
        super().__init__()
        self.bags = dlrm.sparse_arch.embedding_bag_collection
        self.inter_arch = AutoInt(self.bags, ["price", "age"], layers=2, output_dim=None)
        self.over_arch = OverArch(self.inter_arch.output_dim, [32, 1])

    def forward(self, batch: Clicks) -> tuple[Tensor, Tensor]:
        logits = self.over_arch(self.inter_arch(self.bags(batch.sparse), batch.dense))
        loss = F.binary_cross_entropy_with_logits(logits.squeeze(1), batch.labels)
        return loss, loss.detach()


def main() -> None:
    device = init_distributed()
    model = AutoIntDLRM(build_dlrm())
    shard_and_train(model, (simulate_clicks() for _ in range(40)), device)

    batch = simulate_clicks().to(device)
    with torch.no_grad():
        fields, weights = model.eval().inter_arch.attention(model.bags(batch.sparse), batch.dense)
    for field, row in zip(fields, weights[:, 0].mean((0, 1)), strict=True):
        print_on_rank_zero(f"{field} attends most to {fields[row.argmax()]} ({row.max():.2f})")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
