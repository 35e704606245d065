from itertools import accumulate, pairwise
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from hypothesis import example, given
from hypothesis import strategies as st
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.optim.optimizers import in_backward_optimizer_filter

from tests.modules.requests import build_features, make_requests
from tests.modules.test_twin import SHAPES, count_projected_keys, iterate_catalogue, make_twin
from tests.ranks import run_ranks
from tests.sharding import gather_state, shard
from torchrec_ext.modules.key_table.placement import RowPartition


@given(st.lists(st.integers(1, 3), min_size=1, max_size=4))
@example([3, 3, 1])
@example([2, 2, 3])
def test_each_row_is_routed_to_the_rank_of_its_shard(sizes):
    ranks = range(len(sizes))[::-1]
    bounds = pairwise(accumulate(sizes, initial=0))
    spans = [(*bound, rank) for bound, rank in zip(bounds, ranks, strict=True)]
    partition = RowPartition(mock.Mock(size=lambda: len(sizes)), spans, torch.device("cpu"))
    expected = [rank for start, end, rank in spans for _ in range(start, end)]
    assert partition.find_owners(torch.arange(sum(sizes))).tolist() == expected


def draw_batch(rank=0):
    return build_features(make_requests(SHAPES, items=70)[2 * rank : 2 + 3 * rank])


def train_with_stock_planner():
    results = {}
    for layout in ["data_parallel", "table_wise", "row_wise", "column_wise"]:
        for through in ["sharder", "parameters"]:
            twin = make_twin(device=torch.device("meta"), key_dtype=torch.float16)
            fused = {"optimizer": EmbOptimType.EXACT_ADAGRAD} if through == "sharder" else None
            if through == "parameters":
                tables = [p for p in twin.parameters() if p.is_meta]
                _apply_optimizer_in_backward(torch.optim.Adagrad, tables, {"lr": 0.1})
            sharders = [EmbeddingBagCollectionSharder(fused), EmbeddingCollectionSharder(fused)]
            constraints = {
                name: ParameterConstraints(["table_wise"])
                for name in ["item", "author", "tags", "watch", "liked"]
            }
            constraints["twin_keys"] = ParameterConstraints([layout], min_partition=16)
            planner = EmbeddingShardingPlanner(Topology(2, "cpu"), constraints=constraints)
            model = DistributedModelParallel(
                twin, plan=planner.plan(twin, sharders), sharders=sharders
            )
            batch = draw_batch(dist.get_rank())
            cached = model(*batch)
            cached.interest.sum().backward()
            twin.refresh_keys(iterate_catalogue(range(60)), freeze=True)
            state = model.fused_optimizer.state_dict()["state"]
            dense = dict(in_backward_optimizer_filter(model.named_parameters()))
            keys = gather_state(model)["long_term.key_table.collection.embeddings.twin_keys.weight"]
            results[layout, through] = {
                "with_state": [name for name in state if state[name]] + list(dense),
                "keys": keys,
                "hit_rate": twin.hit_rate,
                "projected": count_projected_keys(
                    twin, model.eval(), build_features(make_requests(SHAPES))
                ),
            }
    return results


def test_the_key_table_has_no_optimizer_state_under_the_stock_planner():
    ranks = run_ranks(train_with_stock_planner, 2)
    for case in ranks[0]:
        names = [name for rank in ranks for name in rank[case]["with_state"]]
        assert any(".item." in name for name in names)
        assert not any("twin_keys" in name for name in names)
        assert ranks[0][case]["keys"].float().abs().sum(1).min() > 0
        assert ranks[0][case]["hit_rate"] >= 0.9
        # A rank that holds no shard reads 16-bit keys too.
        assert [rank[case]["projected"] for rank in ranks] == [0, 0]


def shard_sequences_data_parallel():
    with pytest.raises(ValueError, match="is on the dense kernel"):
        shard(make_twin("sequence"), "data_parallel")


def test_sequence_tables_on_the_dense_cpu_kernel_are_rejected():
    run_ranks(shard_sequences_data_parallel, 2)


def pass_invalid_id_on_one_rank():
    model, _ = shard(make_twin("bag"), "table_wise")
    requests = make_requests(SHAPES)
    requests[0].candidates[0]["author"] = 9 * dist.get_rank()
    model(*build_features(requests))


def test_error_on_one_rank_terminates_the_job():
    with pytest.raises(torch.multiprocessing.ProcessRaisedException):
        run_ranks(pass_invalid_id_on_one_rank, 2, timeout=60)
