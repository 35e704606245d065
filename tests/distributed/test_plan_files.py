import json

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.runtime_monitor import StdLogStatsReporterConfig, TBEStatsReporterConfig
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchrec import DataType
from torchrec.distributed import DistributedModelParallel, sharding_plan, types
from torchrec.distributed.embedding_types import EmbeddingComputeKernel

from tests.distributed.toy import Toy, build_bag_collection, build_collection, build_plan
from tests.ranks import run_ranks
from torchrec_ext.distributed.plan_files import check_plan, load_plan, save_plan
from torchrec_ext.errors import UserError

PLAN = {"user": "column_wise", "city": "data_parallel", "item": "row_wise", "cached": "table_wise"}
STOCK_SHARDINGS = [
    sharding_plan.data_parallel(),
    sharding_plan.table_wise(rank=3),
    sharding_plan.row_wise(),
    sharding_plan.column_wise(ranks=[2, 0]),
    sharding_plan.table_row_wise(host_index=1),
    sharding_plan.grid_shard(host_indexes=[1, 0]),
]


def optional(strategy):
    return st.none() | strategy


SETTINGS = st.fixed_dictionaries(
    {
        "compute_kernel": st.sampled_from([kernel.value for kernel in EmbeddingComputeKernel]),
        "enforce_hbm": optional(st.booleans()),
        "stochastic_rounding": optional(st.booleans()),
        "bounds_check_mode": optional(st.sampled_from(types.BoundsCheckMode)),
        "output_dtype": optional(st.sampled_from(DataType)),
        "cache_params": optional(
            st.builds(
                types.CacheParams,
                algorithm=optional(st.sampled_from(types.CacheAlgorithm)),
                load_factor=optional(st.floats(0, 1)),
                precision=optional(st.sampled_from(DataType)),
                multipass_prefetch_config=optional(st.builds(types.MultiPassPrefetchConfig)),
            )
        ),
        "key_value_params": optional(
            st.builds(
                types.KeyValueParams,
                ssd_storage_directory=st.text(max_size=5) | st.just("[\n1 ]"),
                ps_hosts=optional(st.just((("a", 1), ("b", 2)))),
                stats_reporter_config=optional(st.just(TBEStatsReporterConfig(5))),
                kvzch_tbe_config=optional(st.just(types.KVZCHTBEConfig())),
            )
        ),
    }
)


def build_stock_plan(model, shardings, device_type="cuda"):
    tables = sharding_plan.construct_module_sharding_plan(
        model, shardings, local_size=2, world_size=4, device_type=device_type
    )
    return types.ShardingPlan({"": tables})


@given(st.sampled_from(STOCK_SHARDINGS), st.integers(1, 10**9), SETTINGS)
def test_any_stock_plan_round_trips(tmp_path_factory, sharding, rows, settings):
    path = tmp_path_factory.mktemp("plan") / "plan.json"
    model = build_bag_collection({"t": rows}, width=256)
    plan = build_stock_plan(model, {"t": sharding})
    vars(plan.plan[""]["t"]).update(settings)
    plan.plan["pool"] = types.ObjectPoolShardingPlan(types.ObjectPoolShardingType.ROW_WISE)
    save_plan(plan, path)
    assert load_plan(path) == plan
    assert load_plan(str(path), model, world_size=4, device="cuda:1", local_size=2) == plan


def shard_twice(path):
    first = DistributedModelParallel(Toy(), plan=build_plan(Toy(), 2, PLAN))
    if dist.get_rank() == 0:
        save_plan(first.plan, path)
    dist.barrier()
    second = DistributedModelParallel(Toy(), plan=load_plan(path, Toy(), world_size=2))
    with pytest.raises(UserError, match="already sharded"):
        load_plan(path, second)
    return [
        {
            k: v.metadata().shards_metadata
            for k, v in model.state_dict().items()
            if hasattr(v, "metadata")
        }
        for model in (first, second)
    ]


def test_loaded_plan_gives_same_shards(tmp_path):
    for first, second in run_ranks(shard_twice, 2, tmp_path / "plan.json"):
        assert len(first) == 3
        assert first == second


@pytest.fixture
def path(tmp_path):
    save_plan(build_plan(Toy(), 2, PLAN), tmp_path / "plan.json", Toy())
    return tmp_path / "plan.json"


def test_file_is_readable(path):
    assert json.loads(path.read_text())["modules"]["bags"]["tables"]["city"] == {
        "shape": [2, 8],
        "sharding_type": "data_parallel",
        "compute_kernel": "dense",
        "ranks": [0, 1],
    }
    assert '"offsets": [7, 0]' in path.read_text()


def build_toy_with(**modules):
    model = Toy()
    for name, module in modules.items():
        setattr(model, name, module)
    return model


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": Toy(items=14)}, "'item' of 'sequences' is 13 x 8 in the plan, but 14 x 8"),
        (
            {"model": build_toy_with(bags=build_bag_collection({"user": 11, "city": 3}))},
            "'city' .* 2 x 8 in the plan",
        ),
        (
            {"model": build_toy_with(more=build_bag_collection({"new": 1}))},
            "'new' of 'more' is not in the plan",
        ),
        (
            {"model": build_toy_with(frozen=nn.Identity())},
            "'cached' of 'frozen' is not in the model",
        ),
        ({"world_size": 3}, "'item' of 'sequences' is row_wise over 2 ranks, not 3"),
        ({"world_size": 1}, "'user' of 'bags' is on rank 1, but the world size is 1"),
        ({"device": torch.device("cuda", 0)}, "'user' of 'bags' is on cpu, not cuda"),
    ],
)
def test_mismatches_are_named(path, arguments, message):
    with pytest.raises(UserError, match=message):
        load_plan(path, **arguments)


def test_recorded_world_size_and_the_node_size_are_checked(path):
    plan = build_stock_plan(build_bag_collection({"t": 5}), {"t": sharding_plan.table_wise(rank=3)})
    save_plan(plan, path, world_size=4)
    with pytest.raises(UserError, match="for 4 ranks, not 8"):
        load_plan(path, world_size=8)
    with pytest.raises(UserError, match="rank 3 on cuda:1"):
        load_plan(path, local_size=4)


@pytest.mark.parametrize("sharding", STOCK_SHARDINGS[:3])
def test_sequences_on_the_dense_cpu_kernel_are_rejected(sharding):
    model = build_collection({"t": 8})
    check_plan(build_stock_plan(model, {"t": sharding}), model, 4, "cuda")
    with pytest.raises(UserError, match=r"'t' .* dense CPU kernel"):
        check_plan(build_stock_plan(model, {"t": sharding}, "cpu"), model, 4, "cpu")


@pytest.mark.parametrize("sharding", [STOCK_SHARDINGS[2], *STOCK_SHARDINGS[4:]])
def test_row_shards_that_torchrec_would_misread_are_rejected(sharding):
    model = build_bag_collection({"t": 11}, width=256)
    plan = build_stock_plan(model, {"t": sharding})
    check_plan(plan, model)
    shards = plan.plan[""]["t"].sharding_spec.shards
    shards[0].shard_sizes[0] -= 1
    shards[1].shard_sizes[0] += 1
    shards[1].shard_offsets[0] -= 1
    with pytest.raises(UserError, match=r"'t' .* has shards of .* rows"):
        check_plan(plan, model)


def test_cpu_rank_with_only_empty_row_shards_is_rejected():
    def check(rows, device_type):
        shardings = dict.fromkeys(rows, sharding_plan.row_wise(compute_kernel="fused"))
        check_plan(build_stock_plan(build_collection(rows), shardings, device_type))

    check({"few": 5}, "cuda")
    check({"few": 5, "many": 8}, "cpu")
    with pytest.raises(UserError, match=r"'few' .* too few rows for 4 row_wise shards"):
        check({"few": 5}, "cpu")


def test_mixed_column_widths_in_a_sequence_collection_are_rejected():
    model = build_collection({"a": 8, "b": 8}, width=16)
    halves, quarters = (sharding_plan.column_wise(ranks=list(range(n))) for n in (2, 4))
    with pytest.raises(UserError, match=r"'b' .* column widths \[4, 8\]"):
        check_plan(build_stock_plan(model, {"a": halves, "b": quarters}), model, 4, "cuda")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "version 2; expected 1"),
        ("{", "", "not valid JSON"),
        ('"ranks"', '"rank"', "unknown or missing 'rank'"),
        ('"ranks": [0, 1]', '"ranks": ["0", 1]', "expected int"),
        ('"ranks": [0, 1]', '"ranks": [1, 0]', "'item' .* shards are on"),
        ('"fused"', '"fuzed"', "unknown kernel 'fuzed'"),
        ('"fused"', '"fused_uvm"', "needs a GPU"),
        ('"row_wise"', '"rows"', "unknown sharding type"),
        ('"row_wise"', '"table_wise"', "'item' .* table_wise, but has 2 shards"),
        ('"row_wise"', '"column_wise"', "'item' .* don't span its rows"),
        ('"offsets": [7, 0]', '"offsets": [8, 0]', "'item' .* gaps"),
        ('"offsets": [7, 0]', '"offsets": [6, 0]', "overlap"),
    ],
)
def test_edited_files_are_rejected(path, old, new, message):
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        load_plan(path, device="cpu")


def test_settings_that_would_be_lost_are_rejected(tmp_path):
    plan = build_plan(Toy())
    reporter = StdLogStatsReporterConfig(5)
    plan.plan["bags"]["user"].key_value_params = types.KeyValueParams(
        stats_reporter_config=reporter
    )
    with pytest.raises(UserError, match="'user' has settings of custom classes"):
        save_plan(plan, tmp_path / "plan.json")
    with pytest.raises(UserError, match="No such file"):
        load_plan(tmp_path / "plan.json")
