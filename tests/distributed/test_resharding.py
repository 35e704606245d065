"""A run that keeps changing its ranks and its plan ends where an uninterrupted one does."""

import importlib
import itertools
import sys
from pathlib import Path

import pytest
import torch
from torchrec.distributed import DistributedModelParallel
from torchrec.optim import CombinedOptimizer, RowWiseAdagrad

from tests.distributed.toy import Toy, build, build_plan, train
from tests.ranks import run_ranks
from tests.sharding import gather_state
from torchrec_ext.distributed import shard_io
from torchrec_ext.distributed.checkpoints import Checkpoints, read_rows
from torchrec_ext.errors import UserError
from torchrec_ext.modules.key_table import KeyTable

OPTIMIZERS = [torch.optim.SGD, torch.optim.Adagrad, RowWiseAdagrad]
TABLE, ROW, COLUMN, REPLICA = "table_wise", "row_wise", "column_wise", "data_parallel"
STAGES = [
    (2, {"user": COLUMN, "city": REPLICA, "item": ROW, "cached": TABLE}),
    (1, {"user": REPLICA, "city": TABLE, "item": COLUMN, "cached": ROW}),
    (3, {"user": TABLE, "city": COLUMN, "item": ROW, "cached": COLUMN}),
    (2, {"user": TABLE, "city": TABLE, "item": TABLE, "cached": ROW}),
]


def resume_and_train(directory, shardings, table_optimizer, **options):
    if table_optimizer is RowWiseAdagrad and shardings:
        # Its updates depend on the column split.
        shardings = {name: TABLE if kind == COLUMN else kind for name, kind in shardings.items()}
    checkpoints = Checkpoints(directory / table_optimizer.__name__)
    model, optimizer = build(shardings, table_optimizer, **options)
    step = checkpoints.load(model, optimizer)["step"]
    train(model, optimizer, range(step, step + 2))
    checkpoints.save(step + 2, model, optimizer, {"step": step + 2})
    return gather_state(model)


def run_stage(directory, shardings):
    shard_io.BLOCK_BYTES = 100
    return [resume_and_train(directory, shardings, optimizer) for optimizer in OPTIMIZERS]


def save_initial_checkpoint(directory, table_optimizer):
    model, optimizer = build(None, table_optimizer)
    Checkpoints(directory / table_optimizer.__name__).save(0, model, optimizer, {"step": 0})
    return model, optimizer


def test_resumes_on_two_one_and_three_ranks_and_unsharded(tmp_path):
    references = [save_initial_checkpoint(tmp_path, optimizer) for optimizer in OPTIMIZERS]
    for index, (world_size, shardings) in enumerate([*STAGES, (0, None)]):
        if world_size:
            results = run_ranks(run_stage, world_size, tmp_path, shardings)[-1]
        else:
            results = [resume_and_train(tmp_path, None, optimizer) for optimizer in OPTIMIZERS]
        for (model, optimizer), weights in zip(references, results, strict=True):
            train(model, optimizer, range(2 * index, 2 * index + 2))
            torch.testing.assert_close(weights, dict(model.state_dict()), atol=1e-5, rtol=1e-4)
        name = "sequences.embeddings.item.weight"
        rows = read_rows(Checkpoints(tmp_path / "SGD").latest, name, 2, 99)
        assert torch.equal(rows, results[0][name][2:])


def use_dense_kernel(plan):
    plan.plan["bags"]["user"].compute_kernel = "dense"


def resume_with_dense_and_column_shards(directory):
    # Dense optimizer state that is sharded, with a rank that has none of it.
    weights = resume_and_train(
        directory, {"user": TABLE}, torch.optim.Adagrad, edit_plan=use_dense_kernel
    )

    checkpoints = Checkpoints(directory / "columns")
    model, optimizer = build({"item": COLUMN}, RowWiseAdagrad)
    train(model, optimizer, range(2))
    checkpoints.save(2, model, optimizer, {})
    train(model, optimizer, range(2, 4))
    resumed = build({"item": COLUMN}, RowWiseAdagrad)
    checkpoints.load(*resumed)
    train(*resumed, range(2, 4))
    torch.testing.assert_close(gather_state(resumed[0]), gather_state(model), atol=0, rtol=0)

    with pytest.raises(UserError, match=r"item\.weight has row-wise .* 2 column shards, but now"):
        checkpoints.load(*build({"item": TABLE}, RowWiseAdagrad))
    return weights


def test_dense_shards_and_row_wise_state_of_column_shards(tmp_path):
    model, optimizer = save_initial_checkpoint(tmp_path, torch.optim.Adagrad)
    run_ranks(resume_with_dense_and_column_shards, 2, tmp_path)
    weights = resume_and_train(tmp_path, None, torch.optim.Adagrad)
    train(model, optimizer, range(4))
    torch.testing.assert_close(weights, dict(model.state_dict()), atol=1e-5, rtol=1e-4)
    Checkpoints(tmp_path / "columns").load(model)  # The weights alone load under any split.


def load_and_save_keys(directory):
    for sharding in (ROW, COLUMN, TABLE):
        table = KeyTable(9, 8, device=torch.device("meta"))
        model = DistributedModelParallel(table, plan=build_plan(table, 2, {"twin_keys": sharding}))
        Checkpoints(directory).load(model, model.fused_optimizer)
        Checkpoints(directory).save(0, model, model.fused_optimizer, {})


def test_key_table_moves_between_plain_and_sharded(tmp_path):
    table, loaded = KeyTable(9, 8), KeyTable(9, 8)
    for tensor in table.state_dict().values():
        tensor.random_(1, 100)
    Checkpoints(tmp_path).save(0, table, CombinedOptimizer([]), {})
    run_ranks(load_and_save_keys, 2, tmp_path)
    Checkpoints(tmp_path).load(loaded)
    torch.testing.assert_close(loaded.state_dict(), table.state_dict(), atol=0, rtol=0)


def resume_example_recipe(directory):
    """Returns the weights as they were loaded, and after another step."""
    sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
    common = importlib.import_module("common")
    model, checkpoints = Toy(), Checkpoints(directory)
    common.apply_table_optimizer(model)
    model, optimizer = common.shard_model(model, torch.device("cpu"))
    if checkpoints.latest:
        checkpoints.load(model, optimizer)
    loaded = gather_state(model)
    train(model, optimizer, range(1))
    checkpoints.save(0, model, optimizer, {})
    return loaded, gather_state(model)


def test_example_recipe_reloads_on_other_world_sizes(tmp_path):
    results = [run_ranks(resume_example_recipe, size, tmp_path)[0] for size in (2, 1, 3)]
    for (_, saved), (loaded, _) in itertools.pairwise(results):
        torch.testing.assert_close(loaded, saved, atol=0, rtol=0)
