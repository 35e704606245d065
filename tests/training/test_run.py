import json
import os
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist
from sklearn.metrics import log_loss, roc_auc_score

from tests.data.logs import log_rows, make_config
from tests.ranks import run_ranks
from tests.runs import build_tiny_config, mark_slow, read_metrics, train_tiny
from torchrec_ext import load_plan, save_plan
from torchrec_ext.config.run import Config
from torchrec_ext.data import prepare as prepare_module
from torchrec_ext.data.declared_schema import build_declared_schema
from torchrec_ext.data.prepare import prepare
from torchrec_ext.errors import Preempted, UserError
from torchrec_ext.training import assembly, evaluation
from torchrec_ext.training.context import DistributedContext
from torchrec_ext.training.offline_plan import write_plan
from torchrec_ext.training.predictions import Predictions
from torchrec_ext.training.run import train
from torchrec_ext.training.run_directory import RunDirectory
from torchrec_ext.training.trained_run import evaluate


@pytest.mark.slow
def test_twin_learns_what_only_the_long_history_shows(tmp_path):
    log = "data.simulator={users: 80, events_per_user: 600, items: 1000, topics: 32, categories: 6}"
    twin, short = (train_tiny(tmp_path / name, name, log) for name in ("twin", "short_term"))
    assert twin["test"]["click"]["auc"] > short["test"]["click"]["auc"] + 0.05
    assert 0.94 <= twin["hit_rate"]["twin"] <= 1


def train_as_cluster_node(directory):
    """Trains and retries with a home directory per rank. Returns the hash and build counts."""
    evaluation._GATHER_ROWS = 1
    home = directory / f"home-{dist.get_rank()}"
    os.environ["TORCHREC_EXT_JOB"] = "job"
    if dist.get_world_size() == 1:
        os.environ["TORCHREC_EXT_EPHEMERAL_HOME"] = "1"
    with (
        mock.patch.object(prepare_module, "Inputs", wraps=prepare_module.Inputs) as key,
        mock.patch.object(prepare_module, "Scan", wraps=prepare_module.Scan) as build,
        mock.patch.object(
            Predictions, "append", autospec=True, side_effect=Predictions.append
        ) as append,
    ):
        if dist.get_world_size() > 1:
            with pytest.raises(UserError, match=r"is not shared: rank\(s\) \[1, 2\]"):
                train_tiny(home / "run", "dmt")
            assert not key.called
        os.environ["XDG_CACHE_HOME"] = str(home / "first")
        train_tiny(directory / "run", "dmt", "train.batch_size=100")
        os.environ["XDG_CACHE_HOME"] = str(home / "retry")
        # The retry stops once it has its store.
        with (
            mock.patch.object(assembly, "load_or_create_plan", side_effect=Preempted),
            pytest.raises(Preempted),
        ):
            train_tiny(directory / "run", "dmt", "train.batch_size=100")
    # Rank 0 receives one evaluation batch at a time, and each split has several.
    row_counts = [len(call.args[1]) for call in append.call_args_list]
    assert (
        (len(row_counts) > 3 and max(row_counts) <= 400) if dist.get_rank() == 0 else not row_counts
    )
    return key.call_count, build.call_count


@pytest.mark.parametrize("ranks", [3, *mark_slow(1)])
def test_job_prepares_once_and_counts_every_test_row_once(ranks, tmp_path):
    call_counts = run_ranks(train_as_cluster_node, ranks, tmp_path)
    assert call_counts == [(1, 1)] + [(0, 0)] * (ranks - 1)
    run = tmp_path / "run"
    table, metrics = pq.read_table(run / "predictions.parquet"), read_metrics(run)
    store = prepare(build_tiny_config("dmt").data)
    assert table.select(["user_id", "item_id", "timestamp"]) == store.get_raw_rows(
        store.get_split("test")[0]
    )
    for task, task_metrics in metrics["test"].items():
        labels, scores = (table[f"{kind}_{task}"].to_numpy() for kind in ("label", "score"))
        assert task_metrics["rows"] == len(labels)
        assert task_metrics["auc"] == pytest.approx(roc_auc_score(labels, scores))
        assert task_metrics["logloss"] == pytest.approx(log_loss(labels, scores), abs=1e-6)
        for slices in task_metrics["slices"].values():
            assert sum(part["rows"] for part in slices.values()) == len(labels)
    tasks = [table[f"score_{task}"].to_numpy() for task in metrics["test"]]
    np.testing.assert_allclose(table["score"], np.mean(tasks, 0), atol=1e-6)
    assert list((run / "tensorboard").iterdir())


@pytest.mark.parametrize("name", ["twin", *mark_slow("bst", "dmt", "autoint", "towers")])
def test_adaf2m2_trains_with_each_model_on_two_ranks(name, tmp_path):
    settings = "model.adaf2m2.k=2", "train.test_without_ids=true"
    run_ranks(train_tiny, 2, tmp_path, name, *settings)
    metrics = read_metrics(tmp_path)
    assert metrics["test"]["click"]["logloss"] != metrics["test_without_ids"]["click"]["logloss"]
    assert ("recall@10" in metrics["test"]["click"]) == (name == "towers")


@pytest.mark.slow
def test_early_stopping_tests_the_best_checkpoint_and_evaluate_agrees(tmp_path, capsys):
    settings = "train={epochs: 30, patience: 2, lr: 0.02, table_lr: 0.5}"
    metrics = train_tiny(tmp_path, "autoint", settings)
    aucs = [validation["auc"] for validation in metrics["curves"]["validations"]]
    assert len(aucs) == np.argmax(aucs) + 3 < 30
    assert metrics["validation"]["click"]["auc"] == max(aucs)
    capsys.readouterr()
    evaluate(tmp_path, [])
    assert f"{metrics['test']['click']['auc']:.4f}" in capsys.readouterr().out


def test_existing_run_is_neither_overwritten_nor_reconfigured(tmp_path, monkeypatch):
    run = tmp_path / "run"
    monkeypatch.setenv("TORCHREC_EXT_JOB", "first")
    steps = train_tiny(run, "autoint")["steps"]
    assert train_tiny(run, "autoint")["steps"] == steps
    monkeypatch.setenv("TORCHREC_EXT_JOB", "second")
    before = (run / "config.yaml").read_text()
    with pytest.raises(UserError, match="holds a run"):
        train_tiny(run, "autoint")
    with pytest.raises(UserError, match=r"changes to train\.lr"):
        train_tiny(run, "autoint", "train.lr=0.1", resume=True)
    with pytest.raises(UserError, match="not empty"):
        train_tiny(tmp_path, "autoint")
    other = RunDirectory(run)
    other.acquire_lock(build_tiny_config("autoint"), resume=True)
    with pytest.raises(UserError, match="Another job"):
        train_tiny(run, "autoint", resume=True)
    other.release_lock()
    assert (run / "config.yaml").read_text() == before
    assert train_tiny(run, "autoint", "train.epochs=2", resume=True)["steps"] > steps


def test_evaluate_rejects_another_simulated_log(tmp_path):
    train_tiny(tmp_path, "autoint")
    with pytest.raises(UserError, match="data has changed"):
        evaluate(tmp_path, ["data.simulator.seed=1"])


def test_missing_column_is_named_and_leaves_the_directory_usable(tmp_path):
    with pytest.raises(UserError, match="mood"):
        train_tiny(tmp_path, "autoint", "data.features.user.mood={}")
    assert train_tiny(tmp_path, "autoint")["steps"]


def test_new_run_rejects_a_feature_that_copies_the_label(tmp_path):
    labels = np.random.default_rng(0).integers(2, size=2000).tolist()
    rows = [row | {"click": y, "copy": y} for row, y in zip(log_rows(2000), labels, strict=True)]
    data = make_config(tmp_path, rows, features={"item": {"item": {}}, "context": {"copy": {}}})
    with pytest.raises(UserError, match="'copy' leaks a label"):
        train(Config(data=data), tmp_path / "run")
    assert not (tmp_path / "run" / "run.json").exists()


def train_with_plan(out, plan):
    train_tiny(out, "twin", plan=plan)


@pytest.mark.slow
def test_twin_reuses_bsts_plan_and_trains_with_it_exactly(tmp_path):
    bst, twin = tmp_path / "bst.json", tmp_path / "twin.json"
    pinned = "sharding={item_id: {sharding: row_wise}, region: {sharding: data_parallel}}"
    write_plan(build_tiny_config("bst", pinned), bst, 2, None, "cpu", None, None)
    write_plan(build_tiny_config("twin"), twin, 2, None, "cpu", None, bst)
    old, new = (load_plan(path).plan for path in (bst, twin))
    assert {path: new[path] for path in old} == old
    assert len(new) == len(old) + 1
    run_ranks(train_with_plan, 2, tmp_path / "run", twin)
    assert json.loads((tmp_path / "run" / "plan.json").read_text()) == json.loads(twin.read_text())
    with pytest.raises(UserError, match="twin_keys"):
        train_with_plan(tmp_path / "mismatch", bst)


def test_job_checks_a_stored_plan_against_its_host_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(assembly, "get_host_memory_limit", lambda: 2**40)
    config = build_tiny_config(
        "autoint",
        "data.features.user.user_id={hash: 2000000000, dim: 1024}",
        "sharding.user_id.kernel=fused_uvm",
    )
    ranker = assembly.build_meta_ranker(config, build_declared_schema(config))
    save_plan(assembly.plan_ranker(ranker, config, 1, 1, "cuda", host_gb=1e6), tmp_path / "plan")
    job = DistributedContext(0, 1, 1, torch.device("cuda", 0), host_group=None, console=None)
    with pytest.raises(UserError, match=r"need 14.9 TiB of host memory on machine 0"):
        assembly.load_or_create_plan(ranker, config, job, tmp_path / "plan")
