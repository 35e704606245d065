"""`SequenceEncoder` under TorchRec's sharding. Each test starts its ranks once for all cases."""

import itertools
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torchrec import DataType, EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise, table_wise
from torchrec.distributed.types import ShardingEnv2D, ShardingPlan

from examples.common import Batch
from tests.modules.shared_tables import (
    build_collection,
    build_encoder,
    compute_loss,
    draw_requests,
    encode,
)
from tests.ranks import run_ranks
from tests.sharding import count_collectives, gather_state, shard
from torchrec_ext import BST, TWIN, BSTLayer, DMTLayer, TWINLayer
from torchrec_ext import _torchrec_compat as compat
from torchrec_ext.modules.key_table.distributed_search import DistributedSearch


def build_single_table(row_count=500, **options):
    features = ["history", "target"]
    table = EmbeddingConfig(row_count, 8, "item", feature_names=features, **options)
    return EmbeddingCollection([table])


def build_features(histories, targets):
    parts = [*histories, *targets]
    lengths = torch.tensor([len(part) for part in parts])
    return KeyedJaggedTensor(["history", "target"], torch.cat(parts), lengths=lengths)


def select_with_each_strategy():
    """Few distinct rows give many exact ties, and one key overflows float16."""
    torch.manual_seed(dist.get_rank())
    lengths = [400, 0, 3, 150][dist.get_rank() :]
    batch = build_features(
        *([torch.randint(500, (n,)) for n in ns] for ns in (lengths, [2] * len(lengths)))
    )
    for layout, strategy in itertools.product(["table_wise", "row_wise"], ["fetch", "owner"]):
        torch.manual_seed(0)
        twin = TWIN(build_single_table(), heads=4, top_k=10, sharded_search=strategy)
        weight = twin.item_embeddings.embeddings["item"].weight.data
        weight[:] = torch.randint(-2, 3, (7, 8))[torch.randint(7, (500,))]
        weight[499] *= 2**17
        for projection in twin.long_term.attention.Wq, twin.long_term.attention.Wh:
            projection.weight.data[:] = torch.randint(-2, 3, (8, 8))
        expected = twin.eval()(batch).selection
        model, _ = shard(twin.train(), layout, init_data_parallel=False)
        twin.key_table.steps += 10_000
        with torch.no_grad():
            for _ in range(2):
                torch.testing.assert_close(model(batch).selection, expected)


def test_both_strategies_select_the_same_events_including_ties():
    run_ranks(select_with_each_strategy, 3)


def count_step_costs():
    costs = {}
    for candidates in 1, 500:
        twin = TWIN(build_single_table(5000), heads=2, top_k=5)
        model, _ = shard(twin, "row_wise", init_data_parallel=False)
        batch = build_features([torch.arange(5000)], [torch.arange(candidates)])
        model(batch)
        with mock.patch.object(
            DistributedSearch,
            "_fetch_keys",
            autospec=True,
            side_effect=DistributedSearch._fetch_keys,
        ) as fetch:
            collectives = count_collectives(lambda: model(batch).interest.sum().backward())  # noqa: B023
        costs[candidates] = collectives, fetch.called
    return costs


def test_strategy_follows_the_candidate_count_within_20_collectives():
    for costs in run_ranks(count_step_costs, 2):
        assert [is_fetched for _, is_fetched in costs.values()] == [False, True]
        assert all(8 < collectives <= 20 for collectives, _ in costs.values())


def check_shared_collection_errors():
    collection = build_single_table()
    with pytest.raises(ValueError, match=r"\['item'\] belong to two sequence modules"):
        shard(nn.ModuleList([TWIN(collection), BST(collection)]), "table_wise")

    twin = TWIN(build_single_table())
    shard(twin, "table_wise")
    with pytest.raises(RuntimeError, match="also looked up outside it"):
        twin.item_embeddings(build_features([torch.tensor([7])], [torch.tensor([9])]))


def check_second_call_in_one_step():
    model, _ = shard(TWIN(build_single_table()), "row_wise", init_data_parallel=False)
    batch = build_features([torch.arange(500)], [torch.tensor([9])])
    # Micro-batches with a backward pass each are separate steps.
    for loss in [model(batch).interest.sum() for _ in range(2)]:
        loss.backward()
    with pytest.raises(RuntimeError, match="called twice for one backward pass"):
        (model(batch).interest + model(batch).interest).sum().backward()


def check_frozen_and_float16_tables():
    collection = build_collection("bag", data_type=DataType.FP16)
    pretrained = collection.embedding_bags["pretrained"].weight.requires_grad_(False)
    encoder, expected = build_encoder(collection), pretrained.clone()
    sharder = EmbeddingBagCollectionSharder(
        {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": 0.1}
    )
    tables = {
        t.name: table_wise(0, compute_kernel="fused") for t in collection.embedding_bag_configs()
    }
    plan = ShardingPlan(
        {
            "item_embeddings": construct_module_sharding_plan(
                collection, tables, sharder, 2, 2, "cpu"
            )
        }
    )
    model = DistributedModelParallel(encoder, plan=plan, sharders=[sharder])
    before = gather_state(model)
    compute_loss(encode(model, draw_requests())).backward()
    after = gather_state(model)
    key = "item_embeddings.embedding_bags.{}.weight".format
    assert torch.equal(after[key("pretrained")], expected)
    assert after[key("item")].dtype == torch.float16
    assert not torch.equal(after[key("item")], before[key("item")])
    assert not model.fused_optimizer.state_dict()["state"].get(key("pretrained"))


def check_rejected_key_table_settings():
    codecs = get_qcomm_codecs_registry(
        QCommsConfig(CommType.INT8, CommType.FP16), device=torch.device("cpu")
    )
    with pytest.raises(ValueError, match="8-bit quantized communication"):
        shard(
            TWIN(build_single_table()),
            "column_wise",
            sharders=[EmbeddingCollectionSharder(qcomm_codecs_registry=codecs)],
        )

    # DMPCollection itself needs CUDA. It gives each collection this kind of environment.
    with (
        mock.patch.object(compat, "get_sharding_env", return_value=mock.Mock(ShardingEnv2D)),
        pytest.raises(ValueError, match=r"DMPCollection.*keys='fresh'"),
    ):
        shard(TWIN(build_single_table()), "table_wise")


@dataclass
class Requests(Batch):
    features: KeyedJaggedTensor
    time_gaps: torch.Tensor


class OwnLookupModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = build_single_table()
        self.twin, self.bst, self.dmt = TWINLayer(8, 2, 5), BSTLayer(8, 2), DMTLayer(8, 2)

    def forward(self, batch):
        embedded = self.embeddings(batch.features)
        history = embedded["history"]
        inputs = embedded["target"].values(), history.values(), history.offsets()
        layers = self.twin, self.bst, self.dmt
        loss = sum(layer(*inputs, time_gaps=batch.time_gaps)[:, 0].sum() for layer in layers)
        return loss, loss.detach()


def check_own_lookup_stays_pipelined():
    model, optimizer = shard(OwnLookupModel(), "row_wise")
    batch = Requests(build_features([torch.arange(30)], [torch.tensor([3])]), torch.ones(30))
    pipeline, batches = (
        TrainPipelineSparseDist(model, optimizer, torch.device("cpu")),
        itertools.repeat(batch),
    )
    losses = [pipeline.progress(batches) for _ in range(3)]
    assert model.module.embeddings.is_pipelined
    assert losses[2] < losses[0]
    pipeline.detach()


def check_wide_collection_is_not_padded():
    batches = []
    for layout in "table_wise", "column_wise":
        encoder = build_encoder(build_collection("wide"))
        model, _ = shard(encoder, layout, optimizer=torch.optim.SGD)
        encoder.item_embeddings.register_forward_pre_hook(lambda _, args: batches.extend(args))
        encode(model, draw_requests())
        strides = dict(zip(batches[-1].keys(), batches[-1].stride_per_key(), strict=True))
        assert strides["user"] == 4 < 10 < strides["history"]


@pytest.mark.parametrize(
    "check",
    [
        check_shared_collection_errors,
        check_frozen_and_float16_tables,
        check_rejected_key_table_settings,
        check_own_lookup_stays_pipelined,
        check_second_call_in_one_step,
        check_wide_collection_is_not_padded,
    ],
)
def test_on_two_ranks(check):
    run_ranks(check, 2)


def check_wide_collection_with_mixed_shardings():
    """As on CUDA, where row-wise tables take a batch size per key too."""
    collection = build_collection("wide")
    encoder = build_encoder(collection)
    expected, weights = encode(encoder, draw_requests()), encoder.state_dict()
    tables = {
        t.name: table_wise(0, compute_kernel="fused") for t in collection.embedding_bag_configs()
    }
    tables["item"] = row_wise(compute_kernel="fused")
    plan = {
        "item_embeddings": construct_module_sharding_plan(collection, tables, None, 1, 1, "cpu")
    }
    model = DistributedModelParallel(encoder, plan=ShardingPlan(plan))
    model.load_state_dict(weights)
    with mock.patch.object(compat, "supports_variable_batch", return_value=True):
        torch.testing.assert_close(encode(model, draw_requests()), expected)


def test_mean_pooling_in_a_wide_collection_with_mixed_shardings():
    run_ranks(check_wide_collection_with_mixed_shardings, 1)
