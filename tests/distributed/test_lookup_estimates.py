from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from torchrec_ext import BST, TWIN, BSTLayer, SequenceEncoder
from torchrec_ext.distributed.lookup_estimates import estimate_constraints, estimate_lookups
from torchrec_ext.distributed.tables import get_placements
from torchrec_ext.errors import UserError

ROW_COUNT = 10_000_000


def build_collection(width=64, **feature_names):
    tables = [
        EmbeddingBagConfig(ROW_COUNT, width, name, feature_names=names)
        for name, names in feature_names.items()
    ]
    return EmbeddingBagCollection(tables, device=torch.device("meta"))


def build_kjt(**lengths):
    all_lengths = torch.tensor([length for part in lengths.values() for length in part])
    values = torch.randint(ROW_COUNT, (int(all_lengths.sum()),))
    return KeyedJaggedTensor(list(lengths), values, lengths=all_lengths)


@dataclass
class Batch:
    labels: torch.Tensor
    features: dict[str, KeyedJaggedTensor]


def test_each_feature_gets_its_mean_length_over_all_samples(caplog):
    model = build_collection(user=["user"], tag=["liked", "shown"], unused=["other"])
    batches = [
        build_kjt(user=[1, 1, 1], liked=[4, 0, 2], shown=[0, 0, 0]),
        Batch(torch.ones(1), {"a": build_kjt(user=[1]), "b": build_kjt(liked=[10], shown=[2])}),
    ]
    constraints = estimate_constraints(model, iter(batches))
    factors = {name: constraint.pooling_factors for name, constraint in constraints.items()}
    assert factors == {"user": [1], "tag": [4, 0.5], "unused": [1]}
    assert "'unused'" in caplog.text
    assert estimate_lookups(model, batches) == {"user": 1, "tag": 4.5}


def test_deduplicated_features_count_once_for_their_samples():
    features = KeyedJaggedTensor(
        ["tag"],
        torch.arange(12),
        lengths=torch.tensor([12]),
        stride_per_key_per_rank=[[1]],
        inverse_indices=(["tag"], torch.zeros(1, 4, dtype=torch.int64)),
    )
    assert estimate_lookups(build_collection(tag=["tag"]), [features]) == {"tag": 3}


def test_stock_planner_splits_key_table_and_replicates_no_trained_table():
    model = nn.ModuleDict(
        {
            "profile": build_collection(user=["user"]),
            "twin": TWIN(build_collection(item=["history", "target"]), heads=4, top_k=100),
            "bst": BST(build_collection(recent=["clicked", "target"]), heads=4, length=20),
        }
    )
    apply_optimizer_in_backward(torch.optim.Adagrad, model["profile"].parameters(), {"lr": 0.1})
    sequences = build_kjt(history=[10_000] * 64, clicked=[500] * 64, target=[1] * 64)
    constraints = estimate_constraints(model, [(build_kjt(user=[1] * 64), sequences)])
    lookups = {name: sum(constraint.pooling_factors) for name, constraint in constraints.items()}
    assert lookups["user"] == 1
    assert lookups["recent"] <= 21
    assert lookups["twin_keys"] == pytest.approx(10_000, rel=0.05)
    assert 100 <= lookups["item"] < lookups["twin_keys"] / 3
    assert "data_parallel" not in constraints["user"].sharding_types

    planner = EmbeddingShardingPlanner(Topology(8, "cuda"), 512, constraints=constraints)
    placements = get_placements(planner.plan(model, get_default_sharders()))
    (key_table,) = [entry for (_, name), entry in placements.items() if name == "twin_keys"]
    assert sorted(key_table.ranks) == list(range(8))


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        ([], "no samples"),
        ([torch.ones(1)], r"sample_batches\[0\] is a Tensor with no KeyedJaggedTensor"),
        (build_kjt(user=[1]), "an iterable of batches"),
    ],
)
def test_invalid_sample_batches_are_rejected(batches, message):
    with pytest.raises(UserError, match=message):
        estimate_constraints(build_collection(user=["user"]), batches)


def test_encoder_counts_its_shared_collection_once():
    collection = build_collection(item=["history", "target", "liked"], user=["user"])
    encoder = SequenceEncoder(
        collection,
        {"short": BSTLayer(64, heads=4, length=20)},
        history_features=["history"],
        target_features=["target"],
    )
    # A layer outside the encoder makes no lookup.
    model = nn.ModuleList([encoder, BSTLayer(64, heads=4, length=20)])
    features = build_kjt(history=[500, 10], target=[1, 1], liked=[3, 5], user=[1, 1])
    assert estimate_lookups(model, [features]) == {"item": (20 + 10) / 2 + 1 + 4, "user": 1}
