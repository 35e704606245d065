"""AutoInt and AdaF²M² over a sharded bag collection."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType

from tests.modules.layers.test_adaf2m2 import sample_masks
from tests.ranks import run_ranks
from tests.sharding import ADAGRAD, gather_state, shard, train
from torchrec_ext import AdaF2M2, AutoInt

FEATURES, ROWS = ["user", "item", "tags"], 8
# How many of each step's rows rank 0 takes. Row-wise bags need equal batches on gloo.
CUTS = {"table_wise": [3, 0, 8, 4], "column_wise": [3, 0, 8, 4], "row_wise": [4, 4, 4, 4]}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        tables = [EmbeddingBagConfig(11, 8, name, feature_names=[name]) for name in FEATURES]
        tables[2].pooling = PoolingType.MEAN
        self.bags = EmbeddingBagCollection(tables)
        self.autoint = AutoInt(self.bags, ["price"], layers=2, head_dim=4)
        # Masking every field runs the masked passes with nothing random.
        self.wrapped = AdaF2M2(
            AutoInt(self.bags, ["price"], layers=1, head_dim=4, mlp=[6]),
            self.autoint.features,
            id_fields=["user", "item"],
            k=2,
            mask_rates=(1, 1),
        )

    def forward(self, features, numbers, labels):
        pooled = self.bags(features)
        logits, out = self.autoint(pooled, numbers), self.wrapped(pooled, numbers)
        loss = out.loss(labels, bias=logits, reduction="sum") / ROWS
        return loss, torch.cat([logits, out.logits], 1)


def batches(layout, rank):
    for seed, cut in enumerate(CUTS[layout]):
        torch.manual_seed(seed)
        ids, lengths = torch.randint(11, (3, ROWS, 3)), torch.ones(3, ROWS, dtype=torch.int64)
        lengths[2] = torch.randint(4, (ROWS,))
        rows = {None: slice(None), 0: slice(cut), 1: slice(cut, None)}[rank]
        values = ids[:, rows][torch.arange(3) < lengths[:, rows, None]]
        features = KeyedJaggedTensor(FEATURES, values, lengths=lengths[:, rows].flatten())
        yield features, torch.randn(ROWS, 1)[rows], torch.rand(ROWS).round()[rows]


def train_and_evaluate(model, optimizer, layout, rank):
    steps = list(batches(layout, rank))
    outputs = train(model, optimizer, lambda m, batch: m(*batch), steps, 1 if rank is None else 2)
    with torch.no_grad():
        return outputs + [model.eval()(*batch)[1] for batch in steps], gather_state(model)


def on_rank():
    rank = dist.get_rank()
    results = {name: train_and_evaluate(*shard(Model(), name), name, rank) for name in CUTS}
    results["masks"] = []
    for _ in range(2):
        torch.manual_seed(0)
        results["masks"].append(sample_masks())
    return results


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(on_rank, 2)


@pytest.mark.parametrize("layout", CUTS)
def test_sharded_matches_unsharded(ranks, layout):
    model = Model()
    optimizer = torch.optim.Adagrad(model.parameters(), **ADAGRAD)
    outputs, state = train_and_evaluate(model, optimizer, layout, None)
    first, second = (rank[layout] for rank in ranks)
    joined = [torch.cat(pair) for pair in zip(first[0], second[0], strict=True)]
    torch.testing.assert_close(
        [joined, first[1], second[1]], [outputs, state, state], rtol=1e-4, atol=1e-4
    )


def test_masks_differ_by_rank_and_are_reproducible(ranks):
    (first, first_again), (second, second_again) = (rank["masks"] for rank in ranks)
    assert torch.equal(first, first_again)
    assert torch.equal(second, second_again)
    assert second.float().mean() == pytest.approx(0.3, abs=0.02)
    assert (first & second).float().mean() == pytest.approx(0.3**2, abs=0.01)
