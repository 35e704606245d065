"""Warm starts, and metrics on held-out rows. They share a chain of runs on a simulated log."""

import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.ranks import run_ranks
from tests.runs import load_final_weights, read_metrics
from tests.training.daily_log import list_rows, open_store, train_run, write_day
from torchrec_ext.config.loading import load_config
from torchrec_ext.data.encoders import Categories
from torchrec_ext.data.inputs import Inputs
from torchrec_ext.data.splits import SPLITS
from torchrec_ext.data.store import Store
from torchrec_ext.data.vectors import Vectors
from torchrec_ext.distributed.checkpoints import Checkpoints
from torchrec_ext.distributed.shard_io import LocalShards, ShardReader
from torchrec_ext.errors import UserError
from torchrec_ext.serving.evaluation.comparison import evaluate_models
from torchrec_ext.serving.evaluation.side_tables import add_side_tables
from torchrec_ext.serving.export import export
from torchrec_ext.serving.model_loading import open_model
from torchrec_ext.training.loop import Trainer
from torchrec_ext.training.metrics.bootstrap import METRICS
from torchrec_ext.training.trained_run import evaluate

# Each day of the log has 8 rows that fail `data.keep`.
KEPT_ROWS_PER_DAY = 392
CHILD_SETTINGS = ["train.validations_per_epoch=2", "sharding.item.sharding=row_wise"]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Holds days 0 and 1, the run ``parent`` on day 0, and its warm start ``child`` on both."""
    write_day(directory := tmp_path_factory.mktemp("daily"), 0)
    train_run(directory, "parent")
    write_day(directory, 1)
    train_run(directory, "child", *CHILD_SETTINGS, init_from=directory / "parent")
    return directory


def assert_same_metrics(actual, expected):
    for name in (*METRICS, "rows", "positives"):
        assert actual["click"][name] == pytest.approx(expected["click"][name], abs=1e-5), name


def test_trains_on_untrained_rows_with_full_histories(directory):
    parent, child = open_store(directory / "parent"), open_store(directory / "child")
    trained, new = list_rows(parent, "train"), list_rows(child, *SPLITS)
    assert not trained & new and len(trained | new) == 2 * KEPT_ROWS_PER_DAY
    assert list_rows(parent, "validation", "test") < list_rows(child, "train")
    assert child.get_row_count("test") == pytest.approx(len(new) / 4, abs=2)

    rows, events = child.get_split("train")[0].astype(np.int64), child.events
    users, is_click = events.codes["user"], events.labels[:, 0]
    expected = [
        (is_click & (users == users[r]) & (events.times < events.times[r])).sum() for r in rows
    ]
    assert child.get_history_ranges("clicks", rows)[1].tolist() == expected


def test_vocabularies_grow_and_scalers_stay_fixed(directory):
    parent, child = (open_store(directory / name) for name in ("parent", "child"))
    for name, old in parent.features.encoders.items():
        new = child.features.encoders[name]
        if isinstance(old, Categories):
            assert new.vocabulary[: len(old.vocabulary)] == old.vocabulary
            assert (new.rows > old.rows) == (name != "click")
        elif isinstance(old, Vectors):
            assert (new.rows, new.mean, new.spread) == (old.rows + 10, old.mean, old.spread)
        else:
            assert new == old
    assert child.features.rates == parent.features.rates

    items = child.get_raw_rows(child.get_fitted_rows())["item"].to_numpy()
    expected = map(str, np.flatnonzero(np.bincount(items) >= 2))
    assert sorted(child.features.encoders["item"].vocabulary.to_pylist()) == sorted(expected)


def test_first_step_has_parents_state_and_own_learning_rates(directory):
    def capture_state(trainer, _):
        Checkpoints(directory / "start" / "checkpoints").save(
            0, trainer.model, trainer.optimizer, vars(trainer.state)
        )
        rates.extend(group["lr"] for group in trainer.optimizer.param_groups)
        raise InterruptedError

    rates = []
    with mock.patch.object(Trainer, "fit", capture_state), pytest.raises(InterruptedError):
        train_run(directory, "start", "train.lr=0.5", init_from=directory / "parent")
    # The frozen tables' rate is 0.
    assert list(filter(None, rates)) == pytest.approx([0.5, 0.1, 0.1, 0.1])

    old, new = (read_tensors(directory / name) for name in ("parent", "start"))
    assert old.keys() == new.keys()
    for name in old:
        if name.endswith(".embeddings.vector.weight"):
            expected = torch.tensor(open_store(directory / "child").vectors["vector"])
            assert torch.equal(new[name], expected)
        elif "long_keys" in name:
            assert len(new[name]) > len(old[name]) and not new[name].any()
        else:
            assert torch.equal(new[name][: len(old[name])], old[name]), name
    grown = [name for name in old if name.endswith("item.weight.sum")]
    assert grown and all(old[n].any() and not new[n][len(old[n]) :].any() for n in grown)


def read_tensors(run):
    reader = ShardReader(Checkpoints(run / "checkpoints").latest)
    tensors = {n: torch.empty(e.size, dtype=e.properties.dtype) for n, e in reader.stored.items()}
    reader.read({name: LocalShards.from_tensor(name, tensor) for name, tensor in tensors.items()})
    return {name: torch.atleast_1d(tensor) for name, tensor in tensors.items()}


def test_resumed_warm_start_matches_uninterrupted(directory, tmp_path):
    parent = Path(shutil.copytree(directory / "parent", tmp_path / "parent"))
    validate = Trainer._validate

    def interrupt_at(validation_count):
        def validate_or_raise(trainer):
            if len(trainer.state.validations) == validation_count:
                raise InterruptedError
            validate(trainer)

        return mock.patch.object(Trainer, "_validate", validate_or_raise)

    # The first attempt saves no checkpoint, so the second needs the parent, and the third doesn't.
    with interrupt_at(0), pytest.raises(InterruptedError):
        train_run(directory, "resumed", *CHILD_SETTINGS, init_from=parent)
    with interrupt_at(1), pytest.raises(InterruptedError):
        train_run(directory, "resumed", *CHILD_SETTINGS, resume=True)
    shutil.rmtree(parent)
    shutil.rmtree(directory / "resumed" / "store")
    run = train_run(directory, "resumed", *CHILD_SETTINGS, resume=True, init_from=parent)
    assert read_metrics(run)["test"] == read_metrics(directory / "child")["test"]


def train_and_evaluate(directory):
    run = train_run(directory, "sharded", *CHILD_SETTINGS, init_from=directory / "parent")
    return evaluate_models([run], directory / "day-1.parquet")


@pytest.mark.slow
def test_warm_start_and_evaluation_on_two_ranks(directory):
    [results], other_results = run_ranks(train_and_evaluate, 2, directory)
    assert other_results is None
    assert_same_metrics(results, read_metrics(directory / "sharded")["test"])
    # New rows are random, but the parent's rows that the new day doesn't have are unchanged.
    old, new = (load_final_weights(directory / name) for name in ("parent", "sharded"))
    for name in (name for name in old if name.endswith(("item.weight", "user.weight"))):
        assert len(new[name]) > len(old[name]) and torch.equal(new[name][0], old[name][0])


def test_final_fit_in_a_chain_trains_on_every_remaining_row(directory, tmp_path):
    """Day 0 has left the log, which has a late row of that day instead."""
    days = [pq.read_table(write_day(tmp_path, day)) for day in (0, 1, 2)]
    late_row = days[0][:1].set_column(0, "user", pa.array([99]))
    pq.write_table(late_row, tmp_path / "day-0.parquet")
    settings = "data.split.by=none", "train.epochs=5"
    run = train_run(tmp_path, "final", *settings, init_from=directory / "child", has_report=True)

    store, child = open_store(run), open_store(directory / "child")
    held_out = list_rows(child, "validation", "test")
    assert held_out < list_rows(store, "train")
    assert store.get_row_count("train") == len(held_out) + KEPT_ROWS_PER_DAY + 1
    assert f"{KEPT_ROWS_PER_DAY} rows that were trained on are no longer" in " ".join(store.notes)
    assert read_metrics(run)["steps"] == -(-store.get_row_count("train") // 64)
    assert "final fit" in (run / "report.html").read_text()
    with pytest.raises(UserError, match="holds out no rows"):
        evaluate(run, [])
    with pytest.raises(UserError, match="none is held out"):
        evaluate_models([run], directory / "day-*.parquet")
    with pytest.raises(UserError, match="has no new rows"):
        train_run(tmp_path, "empty", init_from=run)


def test_random_split_holds_out_no_trained_row(directory):
    stop = mock.patch("torchrec_ext.training.run._create_trainer", side_effect=InterruptedError)
    with stop, pytest.raises(InterruptedError):
        train_run(directory, "random", "data.split.by=random", init_from=directory / "child")
    child = open_store(directory / "child")
    store = Store(directory / "random" / "store", child.config)
    assert list_rows(store, *SPLITS) == list_rows(child, "validation", "test")


@pytest.mark.parametrize(
    "override",
    [
        "data.features.dim=8",
        "data.features.context.battery.scale=log",
        "data.tasks.click={column: click, at_most: 0}",
        "model.interests.long.heads=2",
        "train.table_optimizer=sgd",
    ],
)
def test_changed_meaning_of_weights_is_rejected(directory, override):
    with pytest.raises(UserError, match=f"with changes to {override.split('=')[0]}"):
        train_run(directory, "rejected", override, init_from=directory / "parent")


def test_resume_rejects_another_parent(directory):
    with pytest.raises(UserError, match="it started from random weights"):
        train_run(directory, "parent", resume=True, init_from=directory / "child")


@pytest.mark.parametrize("source", ["day-1.parquet", "day-*.parquet"])
def test_evaluation_of_a_file_equals_the_trainers_test(directory, source):
    """The run's own log completes the histories, and no row of both counts twice."""
    [results] = evaluate_models([directory / "child"], directory / source)
    assert_same_metrics(results, read_metrics(directory / "child")["test"])


def test_export_evaluates_like_its_run(directory, tmp_path, caplog):
    run, source = directory / "parent", directory / "day-1.parquet"
    export(run, tmp_path / "export")
    [expected] = evaluate_models([run], source)
    assert expected["click"]["rows"] == KEPT_ROWS_PER_DAY
    [actual] = evaluate_models([tmp_path / "export"], source, directory / "day-*.parquet")
    assert_same_metrics(actual, expected)

    [actual] = evaluate_models([tmp_path / "export"], directory / "day-0.parquet")
    assert_same_metrics(actual, read_metrics(run)["test"])
    assert "--history" not in caplog.text
    evaluate_models([tmp_path / "export"], source)
    assert "--history" in caplog.text

    # This input has training rows too, but item aggregates would lack the first half of the day.
    pq.write_table(pq.read_table(directory / "day-0.parquet")[200:], tmp_path / "end.parquet")
    with pytest.raises(UserError, match="Pass that log as --history"):
        evaluate_models([tmp_path / "export"], tmp_path / "end.parquet")


def test_comparison_is_paired_on_rows_that_no_model_used(directory):
    child, parent, copy = evaluate_models([directory / n for n in ("child", "parent", "child")])
    assert_same_metrics(child, read_metrics(directory / "child")["test"])
    assert parent["click"]["rows"] == child["click"]["rows"]
    for name in METRICS:
        difference = parent["click"]["differences"][name]
        assert difference["value"] == parent["click"][name] - child["click"][name] != 0
        assert difference["interval"][0] < difference["value"] < difference["interval"][1]
        expected = {"value": 0, "interval": [0, 0], "verdict": "inconclusive"}
        assert copy["click"]["differences"][name] == expected


def test_compared_models_have_the_same_histories_and_items(directory, tmp_path):
    """The parent's own data lacks day 1's events and items, which a request could give it."""
    runs, items = [directory / "parent", directory / "child"], directory / "items.parquet"
    rows = pq.read_table(write_day(tmp_path, 2))
    pq.write_table(rows.filter(np.asarray(rows["item"]) < 30), source := tmp_path / "day-2.parquet")
    for path in source, *directory.glob("day-*.parquet"):
        rows = pq.read_table(path)
        for name in "tags", "vector":
            rows = rows.append_column(name, pq.read_table(items)[name].take(rows["item"]))
        pq.write_table(rows, tmp_path / f"joined-{path.name}")
    joined = tmp_path / "joined-day-2.parquet"
    [expected] = evaluate_models(runs[:1], joined, tmp_path / "joined-*.parquet")
    assert_same_metrics(evaluate_models(runs, source)[0], expected)
    for arguments in (joined,), (source, directory / "day-*.parquet"):
        [incomplete] = evaluate_models(runs[:1], *arguments)
        assert incomplete["click"]["logloss"] != pytest.approx(expected["click"]["logloss"])


def test_side_table_changes_no_known_item(directory, tmp_path, caplog):
    """The other table has other tags, and vectors of another length."""
    items = {"item": range(25), "tags": ["group1"] * 25, "vector": [[0.5, 0.5]] * 25}
    pq.write_table(pa.table(items), path := tmp_path / "items.parquet")
    inputs = Inputs(load_config(directory / "config.yaml", [f"data.items={path}"]).data)
    with open_model(directory / "parent", ()) as (engine, _):
        before, after = engine.encoding, add_side_tables(engine.encoding, inputs)
    assert "lacks 'vector'" in caplog.text
    given = {"item": pa.array(range(25)), "tags": pa.array([None] * 20 + ["group1"] * 5)}
    expected = before.encode(given, ["tags", "vector"], is_log=True)
    for name, column in after.encode({"item": given["item"]}, [*expected], is_log=True).items():
        assert column.values.tolist() == expected[name].values.tolist()


def test_input_without_labels_is_rejected_by_name(directory, tmp_path):
    table = pq.read_table(directory / "day-1.parquet").drop_columns("click")
    pq.write_table(table, tmp_path / "rows.parquet")
    with pytest.raises(UserError, match=r"missing column\(s\) 'click'"):
        evaluate_models([directory / "parent"], tmp_path / "rows.parquet")


@pytest.mark.slow
def test_implicit_models_are_compared_on_the_same_negatives(tmp_path):
    """Only clicks are kept, and two thirds of the items get few."""
    settings = (
        "data={tasks: null, implicit: {negatives: 3}, keep: {column: click, not_one_of: null}}",
        "data.features={user: {user_rate: null}, item: {item_rate: null}, outcome: {click: null}}",
        "data.histories.clicks.where=null",
    )
    write_day(tmp_path, 0)
    parent = train_run(tmp_path, "parent", *settings)
    write_day(tmp_path, 1)
    child = train_run(tmp_path, "child", *settings, init_from=parent)
    first, second = (results["interaction"] for results in evaluate_models([child, parent]))
    expected = read_metrics(child)["test"]["interaction"]
    # A negative that only one model drew would be missing from both models' rows.
    for actual in first, second:
        assert (actual["rows"], actual["positives"]) == (expected["rows"], expected["positives"])
    assert first["auc"] == pytest.approx(expected["auc"], abs=0.06)
