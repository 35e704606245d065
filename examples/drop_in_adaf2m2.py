"""Wraps TorchRec's DLRM in AdaF²M², and trains it on simulated clicks.

torchx run -s local_cwd dist.ddp -j 1x2 --script examples/drop_in_adaf2m2.py
"""

import torch
import torch.distributed as dist
from clicks import Clicks, build_dlrm, simulate_clicks
from common import init_distributed, print_on_rank_zero, shard_and_train
from torch import Tensor, nn
from torchrec.models.dlrm import DLRM

from torchrec_ext import AdaF2M2


class InteractionNetwork(nn.Module):
    """The layers of a DLRM that read its field vectors."""

    def __init__(self, dlrm: DLRM) -> None:
        super().__init__()
        self.inter_arch, self.over_arch = dlrm.inter_arch, dlrm.over_arch

    def forward(self, fields: Tensor, embedded_dense: Tensor) -> Tensor:
        return self.over_arch(self.inter_arch(embedded_dense, fields))


class AdaptiveDLRM(nn.Module):
    def __init__(self, dlrm: DLRM) -> None:
        super().__init__()
        self.sparse_arch, self.dense_arch = dlrm.sparse_arch, dlrm.dense_arch
        fields = dict.fromkeys(self.sparse_arch.sparse_feature_names, self.sparse_arch.D)
        self.top = AdaF2M2(
            InteractionNetwork(dlrm), fields, id_fields=["user", "item"], counts=1, k=2
        )

    def forward(self, batch: Clicks) -> tuple[Tensor, Tensor]:
        output = self.top(
            self.sparse_arch(batch.sparse), self.dense_arch(batch.dense), counts=batch.counts
        )
        loss = output.loss(batch.labels)
        return loss, loss.detach()


def main() -> None:
    device = init_distributed()
    model = AdaptiveDLRM(build_dlrm())
    shard_and_train(model, (simulate_clicks() for _ in range(40)), device)

    batch = simulate_clicks(2048).to(device)
    with torch.no_grad():
        inputs = model.eval().sparse_arch(batch.sparse), model.dense_arch(batch.dense)
        for withhold in [], ["user", "item"]:
            output = model.top(*inputs, counts=batch.counts, withhold=withhold)
            print_on_rank_zero(
                f"held-out loss with {withhold} withheld: {output.loss(batch.labels):.3f}"
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
