import os
import subprocess
import sys

import pytest
import torch
from pydantic import ValidationError
from rich.console import Console
from torch import nn
from torchrec import DataType
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from tests.distributed.toy import Toy, build_bag_collection, build_collection, build_plan
from torchrec_ext.config.sharding import TableConstraints
from torchrec_ext.distributed.planning import (
    check_host_memory,
    describe_plan,
    get_host_memory_per_rank,
    memory_per_rank,
)
from torchrec_ext.distributed.tables import get_placements
from torchrec_ext.errors import UserError
from torchrec_ext.modules.key_table import KeyTable

GIB = 2**30
GIB_ROWS = GIB // 32  # Rows of width 8 in one GiB.


def get_placements_by_name(plan):
    return {name: placement for (_, name), placement in get_placements(plan).items()}


def render_plan(plan, model):
    console = Console(width=100)
    with console.capture() as capture:
        console.print(describe_plan(plan, model))
    return [" ".join(line.split()) for line in capture.get().splitlines()]


def plan_billion_items():
    model = nn.ModuleDict(
        {
            "catalogue": build_collection({"item": 10**9, "author": 10**7, "tag": 50}, width=64),
            "cache": KeyTable(10**9, 64, name="item_keys", device=torch.device("meta")),
            "bags": build_bag_collection({"user": 10**8, "city": 300, "[bold]": 9}, width=256),
        }
    )
    apply_optimizer_in_backward(RowWiseAdagrad, model["catalogue"].parameters(), {"lr": 0.1})
    options = {"local_size": 8, "device_type": "cuda", "batch_size": 256}
    return model, build_plan(model, 64, lookups={"item": 150, "item_keys": 10_000}, **options)


def test_plans_a_billion_items_for_64_absent_gpus():
    model, plan = plan_billion_items()
    assert get_placements_by_name(plan)["item"].ranks == list(range(64))
    assert (
        str(get_placements_by_name(plan)["item"].sharding_spec.shards[9].placement)
        == "rank:9/cuda:1"
    )
    assert 6 * GIB < max(memory_per_rank(plan, model)) < 68 * GIB
    lines = render_plan(plan, model)
    assert "item 1,000,000,000 x 64 row_wise fused 0-63 242.1 GiB" in lines
    assert any(line.startswith("[bold] 9 x 256") for line in lines)
    assert len(lines) < 20


@pytest.mark.slow
def test_processes_with_other_hash_seeds_get_the_same_plan():
    code = "from tests.distributed.test_planning import *; print(plan_billion_items()[1])"
    env = os.environ | {"PYTHONHASHSEED": "7"}
    output = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert output.strip() == str(plan_billion_items()[1]).strip()


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_sequences_and_tables_with_optimizers_are_not_replicated(world_size):
    model = Toy()
    user = model.bags.embedding_bags["user"].weight
    apply_optimizer_in_backward(torch.optim.Adagrad, [user], {"lr": 0.1})
    placements = get_placements_by_name(build_plan(model, world_size, batch_size=4096))
    assert {placements[name].compute_kernel for name in ("user", "item", "cached")} == {"fused"}


def test_row_wise_adagrad_tables_keep_their_columns_together():
    model = build_bag_collection({"wide": GIB_ROWS // 4}, width=512)
    assert get_placements_by_name(build_plan(model, 4))["wide"].sharding_type == "column_wise"
    apply_optimizer_in_backward(RowWiseAdagrad, model.parameters(), {"lr": 0.1})
    assert get_placements_by_name(build_plan(model, 4))["wide"].sharding_type == "table_wise"


def test_constraints_are_followed():
    constraints = {
        "user": TableConstraints(sharding="column_wise", column_width=4),
        "city": TableConstraints(sharding=["grid_shard"]),
        "item": TableConstraints(
            kernel="fused_uvm_caching", sharding="row_wise", cache_load_factor=0.5
        ),
    }
    placements = get_placements_by_name(
        build_plan(Toy(), 4, local_size=2, device_type="cuda", constraints=constraints)
    )
    assert [shard.shard_sizes for shard in placements["user"].sharding_spec.shards] == [[11, 4]] * 2
    assert placements["city"].sharding_type == "grid_shard"
    assert placements["item"].compute_kernel == "fused_uvm_caching"
    assert placements["item"].cache_params.load_factor == 0.5


def test_kernel_constraint_is_not_evaded_by_replication():
    constraints = {"city": TableConstraints(kernel="fused_uvm")}
    plan = build_plan(Toy(), device_type="cuda", constraints=constraints, batch_size=4096)
    assert get_placements_by_name(plan)["city"].compute_kernel == "fused_uvm"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shardings": {"iten": "row_wise"}}, r"no tables named \['iten'\]"),
        ({"lookups": {"iten": 3}}, r"no tables named \['iten'\]"),
        ({"shardings": {"item": "data_parallel"}}, "'item' can't be data_parallel on cpu"),
        ({"shardings": {"user": "row_wise"}}, "'user' can't be row_wise on cpu"),
        ({"constraints": {"user": TableConstraints(kernel="fused_uvm")}}, "can't be fused_uvm"),
        ({"world_size": 3, "local_size": 2}, "multiple of local_size"),
        ({"device_type": "tpu"}, "cpu or cuda"),
        ({"host_gb": float("nan")}, "host_gb must be positive"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(UserError, match=message):
        build_plan(Toy(), **options)


def test_cpu_plan_for_1000_ranks_has_no_empty_row_shard():
    model = build_collection({"item": 4002}, width=64)
    plan = build_plan(model, 1000, local_size=8, lookups={"item": 10_000})
    assert all(
        shard.shard_sizes[0] for shard in get_placements_by_name(plan)["item"].sharding_spec.shards
    )


def test_invalid_constraints_are_rejected():
    for settings in ({"sharding": "rows"}, {"column_width": 6}, {"rank": 0}):
        with pytest.raises(ValidationError):
            TableConstraints(**settings)


def test_memory_counts_weights_optimizer_state_and_dense_layers():
    model = nn.ModuleDict(
        {
            "narrow": build_collection({"a": 10}, data_type=DataType.FP16),
            "bags": build_bag_collection({"b": 3}),
            "dense": nn.Linear(2, 1),
        }
    )
    apply_optimizer_in_backward(torch.optim.Adagrad, model["narrow"].parameters(), {"lr": 0.1})
    plan = build_plan(model, 3, {"a": "row_wise", "b": "data_parallel"})
    shared = 3 * 8 * 4 + 4 * 3 * 4
    assert memory_per_rank(plan, model) == [shared + rows * 8 * (2 + 4) for rows in (4, 4, 2)]


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_capacity_error_names_the_tables(device_type):
    model = build_collection({"big": 20 * GIB_ROWS, "small": GIB_ROWS})
    with pytest.raises(UserError, match=r"(?s)big: 20.0 GiB.*small: 1.0 GiB.*4.0 GiB too little"):
        build_plan(model, device_type=device_type, hbm_gb=10)
    with pytest.raises(UserError, match=r"(?s)big: 20.0 GiB.*within the constraints"):
        build_plan(model, 4, {"big": "table_wise"}, device_type=device_type, hbm_gb=10)


@pytest.mark.parametrize(("kernel", "device_gib"), [("fused_uvm", 0), ("fused_uvm_caching", 2)])
def test_host_memory_is_reported_and_checked(kernel, device_gib):
    model = build_collection({"big": 20 * GIB_ROWS})
    apply_optimizer_in_backward(torch.optim.Adagrad, model.parameters(), {"lr": 0.1})
    constraints = {"big": TableConstraints(sharding="row_wise", kernel=kernel)}
    options = {"local_size": 2, "device_type": "cuda", "constraints": constraints}
    plan = build_plan(model, 4, **options)
    assert memory_per_rank(plan, model) == [device_gib * GIB] * 4
    assert get_host_memory_per_rank(plan, model) == [10 * GIB] * 4
    assert render_plan(plan, model)[-3:] == [
        "host memory per rank ranks",
        "10.0 GiB 0-3",
        "40.0 GiB of host memory on all ranks",
    ]
    with pytest.raises(UserError, match=r"(?s)40.0 GiB of host memory.*24.0 GiB too little"):
        build_plan(model, 4, host_gb=4, **options)
    check_host_memory(plan, model, local_size=2, host_gb=10)
    with pytest.raises(UserError, match=r"20.0 GiB of host memory on machine 0, which has 18.0"):
        build_plan(model, 4, host_gb=9, **options)


def test_ranks_of_a_machine_pool_their_host_memory():
    model = build_collection({"big": 20 * GIB_ROWS})
    constraints = {"big": TableConstraints(sharding="table_wise", kernel="fused_uvm")}
    plan = build_plan(model, 2, device_type="cuda", constraints=constraints, host_gb=15)
    assert sorted(get_host_memory_per_rank(plan, model, 2)) == [0, 20 * GIB]


def test_reused_tables_are_pinned_and_new_tables_use_free_memory():
    shared = {"big": 7 * GIB_ROWS, "rows": 100}
    old = build_plan(
        nn.ModuleDict({"bst": build_collection(shared | {"gone": 5})}),
        2,
        {"rows": "row_wise", "big": "table_wise"},
    )
    model = nn.ModuleDict(
        {"twin": build_collection(shared), "new": build_bag_collection({"fresh": 7 * GIB_ROWS})}
    )
    for rank in (0, 1):
        big = get_placements_by_name(old)["big"]
        big.ranks = [rank]
        big.sharding_spec.shards[0].placement = torch.distributed._remote_device(f"rank:{rank}/cpu")
        placements = get_placements_by_name(build_plan(model, reuse=old, hbm_gb=10))
        assert [placements[name] for name in shared] == [
            get_placements_by_name(old)[name] for name in shared
        ]
        assert placements["fresh"].ranks == [1 - rank]
        assert set(placements) == {"big", "rows", "fresh"}

    with pytest.raises(UserError, match="don't fit"):
        build_plan(model, reuse=old, hbm_gb=8)
    with pytest.raises(UserError, match="'rows' of 'twin' is row_wise over 2 ranks, not 3"):
        build_plan(model, 3, reuse=old)
    with pytest.raises(UserError, match=r"'rows' .* against its constraints"):
        build_plan(model, 2, {"rows": "table_wise"}, reuse=old)
    with pytest.raises(UserError, match=r"'rows' .* is 100 x 8 in the plan, but 101 x 8"):
        build_plan(build_collection({"rows": 101}), reuse=old)


def test_reuse_keeps_every_sharding_type():
    kinds = ["data_parallel", "table_wise", "row_wise", "column_wise", "table_row_wise"]
    kinds += ["table_column_wise", "grid_shard"]
    model, options = (
        build_bag_collection(dict.fromkeys(kinds, 100)),
        {"local_size": 2, "device_type": "cuda"},
    )
    old = build_plan(model, 4, {kind: kind for kind in kinds}, **options)
    assert [placement.sharding_type for placement in get_placements_by_name(old).values()] == kinds
    assert build_plan(model, 4, reuse=old, **options) == old


def test_model_without_tables_has_an_empty_plan():
    assert build_plan(nn.Linear(1, 1)).plan == {}
