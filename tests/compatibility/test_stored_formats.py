"""What users stored with commit aab8df0 must load, resume and score the same in every release.

The fixtures are simulated, and generate.py wrote them with that commit. A failure here needs a
migration in the package, never new fixtures.
"""

import re
import shutil
from pathlib import Path

import pytest
import torch

from tests.compatibility import scenarios
from tests.compatibility.scenarios import run_cli
from tests.ranks import run_ranks
from tests.runs import mark_slow
from torchrec_ext import load_plan

FIXTURES = Path(__file__).with_name("aab8df0")
EXPECTED = scenarios.read_json(FIXTURES / "expected.json")
# For a forward pass in float32, and after optimizer steps, which amplify its rounding errors.
INFERENCE_TOLERANCE, TRAINING_TOLERANCE = 2e-5, 5e-4


@pytest.fixture(autouse=True)
def _copy_fixtures(tmp_path, monkeypatch):
    """As in a fresh checkout: another directory, and new modification times."""
    shutil.copytree(FIXTURES, tmp_path, copy_function=shutil.copyfile, dirs_exist_ok=True)
    for archive in FIXTURES.glob("*.tar.xz"):
        shutil.unpack_archive(archive, tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def assert_matches_release(actual, key, tolerance=INFERENCE_TOLERANCE):
    torch.testing.assert_close(actual, EXPECTED[key], atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", scenarios.build_modules())
def test_state_dict_loads_and_gives_same_outputs(name):
    module, stored = scenarios.build_modules()[name], torch.load(f"modules/{name}.pt")
    module.load_state_dict(stored)
    # Outputs don't show a lost key table, because TWIN would recompute its keys.
    loaded = {key: module.state_dict()[key] for key in stored}
    torch.testing.assert_close(loaded, dict(stored), atol=0, rtol=0)
    assert_matches_release(scenarios.compute_outputs(name, module.eval()), f"modules/{name}")


@pytest.mark.parametrize(("device", "world_size"), scenarios.PLANS.items())
def test_plan_loads_with_same_shards(device, world_size):
    model = scenarios.UserModel(torch.device("meta"))
    plan = load_plan(
        f"plans/{device}.json", model, world_size=world_size, device=torch.device(device)
    )
    assert scenarios.describe_tables(plan) == EXPECTED[f"plans/{device}"]


def test_checkpoint_loads_into_unsharded_model():
    state, weights = scenarios.read_checkpoint("best")
    assert state == {"step": 4}
    assert_matches_release(weights, "checkpoints/stored")


def resume_checkpoint_and_run(*options):
    """One function for both, because starting the ranks takes longer than the training."""
    scenarios.resume_checkpoint()
    assert run_cli("train", "ranker.yaml", "--out", "runs/ranker", "--resume", *options) == 0


@pytest.mark.parametrize("world_size", [2, *mark_slow(1)])
def test_checkpoint_and_unfinished_run_resume_to_same_results(world_size):
    if world_size == 2:
        run_ranks(resume_checkpoint_and_run, 2, "--plan", "runs/ranker/plan.json", timeout=150)
    else:
        resume_checkpoint_and_run()

    state, weights = scenarios.read_checkpoint("latest")
    assert state == {"resumed_from": {"step": 4}}
    assert_matches_release(weights, "checkpoints/resumed", TRAINING_TOLERANCE)
    scores = scenarios.read_scores("runs/ranker/predictions.parquet")
    assert_matches_release(scores, "resumed/scores", TRAINING_TOLERANCE)
    metrics = scenarios.read_metrics("runs/ranker")
    assert_matches_release(metrics, "resumed/metrics", TRAINING_TOLERANCE)


@pytest.mark.parametrize("run", ["mlp", "towers"])
def test_finished_run_evaluates_to_same_metrics(run, capsys):
    assert run_cli("evaluate", f"runs/{run}", "data.root=.") == 0
    printed = [float(number) for number in re.findall(r"\d\.\d{4,}", capsys.readouterr().out)]
    for expected in EXPECTED[f"runs/{run}/metrics"]:
        assert pytest.approx(expected, abs=1e-4) in printed


def test_finished_run_is_explained():
    """The only reader of a run's metrics.json and predictions.parquet."""
    report = Path("runs/mlp/report.html")
    original_size = report.stat().st_size
    assert run_cli("explain", "runs/mlp", "data.root=.", "--row", 0) == 0
    assert report.stat().st_size > original_size


@pytest.mark.parametrize("run", scenarios.RUNS)
def test_run_predicts_same_scores(run):
    scores = scenarios.predict_scores(f"runs/{run}", "data.root=.")
    assert_matches_release(scores, f"runs/{run}/predict")


@pytest.mark.parametrize("run", ["ranker", "towers"])
def test_run_exports_with_same_scores(run):
    assert run_cli("export", f"runs/{run}", "--out", "new-export", "data.root=.") == 0
    assert_matches_release(scenarios.score_request("new-export"), f"exports/{run}-32/scorer")


@pytest.mark.parametrize("name", scenarios.EXPORTS)
def test_export_gives_same_scores(name):
    export = f"exports/{name}"
    assert_matches_release(scenarios.score_request(export), f"{export}/scorer")
    scores = scenarios.predict_scores(export, "--history", "events.csv")
    assert_matches_release(scores, f"{export}/predict")


def test_migrated_run_no_longer_needs_its_log():
    assert run_cli("export", "runs/towers", "--out", "first", "data.root=.") == 0
    Path("users.csv").unlink()
    assert_matches_release(scenarios.predict_scores("runs/towers"), "runs/towers/predict")


def test_run_migrates_under_a_directory_named_like_a_partition():
    Path("experiment=1").mkdir()
    for name in ("events.csv", "users.csv", "items.csv"):
        shutil.move(name, "experiment=1")
    scores = scenarios.predict_scores("runs/towers", "data.root=experiment=1")
    assert_matches_release(scores, "runs/towers/predict")


def test_run_is_not_migrated_with_another_log(capsys):
    log = Path("events.csv")
    log.write_bytes(log.read_bytes().replace(b"u7,", b"u77,"))
    assert run_cli("export", "runs/towers", "--out", "export", "data.root=.") == 1
    assert "data has changed" in capsys.readouterr().err


def test_run_exports_from_a_grown_log_while_its_old_store_is_cached():
    key = scenarios.read_json("runs/towers/run.json")["data"]
    shutil.copytree("exports/towers-32/features", f"cache/stores/{key}/features")
    with Path("events.csv").open("a") as log:
        log.write("new,9999,2024-01-02T23:00:00+00:00,r0,app,1,1,,47,1.1,true,32.6\n")
    settings = "data.root=.", "data.cache=cache"
    assert run_cli("export", "runs/towers", "--out", "export", *settings) == 0
    assert_matches_release(scenarios.score_request("export"), "exports/towers-32/scorer")
