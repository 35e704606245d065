"""Adds TWIN to a plain TorchRec model of bag collections, and trains it on simulated requests.

torchx run -s local_cwd dist.ddp -j 1x2 --script examples/drop_in_twin.py
"""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import Batch, build_kjt, init_distributed, print_on_rank_zero, shard_and_train
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

from torchrec_ext import TWIN

USER_COUNT, VIDEO_COUNT, TOPIC_COUNT = 1_000, 20_000, 16


@dataclass
class Requests(Batch):
    profile: KeyedJaggedTensor
    items: KeyedJaggedTensor
    cross: KeyedJaggedTensor
    labels: Tensor


def build_collection(*tables: tuple[str, int, int, list[str]]) -> EmbeddingBagCollection:
    configs = [
        EmbeddingBagConfig(row_count, dim, name, feature_names=features)
        for name, row_count, dim, features in tables
    ]
    return EmbeddingBagCollection(configs, device=torch.device("meta"))


class Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.profile = build_collection(("user", USER_COUNT, 8, ["user"]))
        items = build_collection(
            ("video", VIDEO_COUNT, 16, ["history_video", "target_video"]),
            ("topic", TOPIC_COUNT, 8, ["history_topic", "target_topic"]),
        )
        self.twin = TWIN(
            items, build_collection(("liked", 2, 8, ["history_liked"])), heads=2, top_k=32
        )
        self.top = nn.Sequential(nn.Linear(8 + 2 * 24, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, batch: Requests) -> tuple[Tensor, Tensor]:
        output = self.twin(batch.items, batch.cross)
        vectors = torch.cat(
            [self.profile(batch.profile).values(), output.interest, output.target], dim=1
        )
        loss = F.binary_cross_entropy_with_logits(self.top(vectors).squeeze(1), batch.labels)
        return loss, loss.detach()


def build_features(
    prefix: str, videos: Tensor, lengths: Tensor
) -> dict[str, tuple[Tensor, Tensor]]:
    return {
        f"{prefix}_video": (videos, lengths),
        f"{prefix}_topic": (videos % TOPIC_COUNT, lengths),
    }


def simulate_requests(request_count: int = 64, candidate_count: int = 4) -> Requests:
    """The label is whether the user likes the topic, which only the history determines."""
    likes = torch.rand(request_count, TOPIC_COUNT) < 0.5
    history_lengths = torch.randint(0, 200, (request_count,))
    target_lengths = torch.full((request_count,), candidate_count)
    history, targets = (
        torch.randint(VIDEO_COUNT, (int(n.sum()),)) for n in (history_lengths, target_lengths)
    )
    users = torch.randint(USER_COUNT, (request_count,)).repeat_interleave(target_lengths)
    is_liked = likes[torch.repeat_interleave(history_lengths), history % TOPIC_COUNT]
    return Requests(
        build_kjt(user=(users, torch.ones_like(users))),
        build_kjt(
            **build_features("history", history, history_lengths),
            **build_features("target", targets, target_lengths),
        ),
        build_kjt(history_liked=(is_liked.long(), history_lengths)),
        likes[torch.repeat_interleave(target_lengths), targets % TOPIC_COUNT].float(),
    )


def main() -> None:
    device = init_distributed()
    ranker = Ranker()
    model = shard_and_train(ranker, (simulate_requests() for _ in range(40)), device)
    print_on_rank_zero(f"hit rate: {ranker.twin.hit_rate:.3f}")

    # Optional: with frozen keys, evaluation doesn't project them. Each rank refreshes a part.
    videos = torch.arange(dist.get_rank(), VIDEO_COUNT, dist.get_world_size()).split(4096)
    catalogue = (build_kjt(**build_features("target", v, torch.tensor([len(v)]))) for v in videos)
    ranker.twin.refresh_keys(catalogue, freeze=True)
    with torch.no_grad():
        print_on_rank_zero(f"held-out loss: {model.eval()(simulate_requests().to(device))[0]:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
