"""A run is independent of its log and of the cache, and recovers from corrupt files."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.compatibility.scenarios import predict_scores, run_cli, score_request
from torchrec_ext.artifacts import compute_checksums
from torchrec_ext.data import encoders, store
from torchrec_ext.distributed.checkpoints import Checkpoints

FIXTURES = Path(__file__).parents[1] / "compatibility" / "aab8df0"
SETTINGS = "train={epochs: 2, validations_per_epoch: 1, patience: 5}", "model.interests.dmt=null"
TRAIN = "train", "mlp.yaml", "--out", "run", "data.root=data", "data.cache=cache", *SETTINGS


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained") / "experiment=1"
    shutil.copytree(FIXTURES, directory, ignore=shutil.ignore_patterns("*.tar.xz"))
    (directory / "data").mkdir()
    for name in ("events.csv", "users.csv", "items.csv"):
        shutil.copyfile(directory / name, directory / "data" / name)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        assert run_cli(*TRAIN) == 0
        assert run_cli("export", "run", "--out", "export") == 0
    return directory


@pytest.fixture(autouse=True)
def _copy_run(trained_directory, tmp_path, monkeypatch):
    """Each test has its own copy, which is no longer under a directory with `=` in its name."""
    directory = shutil.copytree(trained_directory, tmp_path / "copy")
    config = directory / "run" / "config.yaml"
    config.write_text(config.read_text().replace(str(trained_directory), str(directory)))
    monkeypatch.chdir(directory)


def append_row():
    """The new row is the earliest, so that it would change the training split's vocabularies."""
    with Path("data/events.csv").open("a") as log:
        log.write("new,1,2023-01-01T00:00:00+00:00,r0,app,1,1,,47,1.1,true,32.6\n")


def assert_evaluates_as_trained(capsys):
    capsys.readouterr()
    assert run_cli("evaluate", "run") == 0
    auc = json.loads(Path("run/metrics.json").read_text())["test"]["click"]["auc"]
    assert f"{auc:.4f}" in capsys.readouterr().out


def test_run_shares_its_files_with_the_cache(trained_directory):
    (cached,) = trained_directory.glob("cache/stores/*/store.json")
    assert cached.samefile(trained_directory / "run/store/store.json")


@pytest.mark.parametrize("change_log", [append_row, lambda: shutil.rmtree("data")])
def test_run_works_after_its_log_has_grown_or_been_deleted(change_log, capsys):
    expected_scores = predict_scores("run")
    change_log()
    shutil.rmtree("cache")
    assert_evaluates_as_trained(capsys)
    assert predict_scores("run") == expected_scores
    assert run_cli("export", "run", "--out", "second") == 0
    assert score_request("second") == score_request("export")
    assert run_cli(*TRAIN, "--resume", "train.epochs=3") == 0


def test_corrupt_store_is_rebuilt_only_from_the_original_log(capsys):
    times = Path("run/store/times.npy")
    times.write_bytes(times.read_bytes()[:-8] + bytes(8))
    log = Path("data/events.csv").read_bytes()
    append_row()
    assert run_cli("evaluate", "run") == 1
    assert "times.npy" in (error := capsys.readouterr().err)
    assert "data has changed" in error
    Path("data/events.csv").write_bytes(log)
    assert_evaluates_as_trained(capsys)


def test_outdated_store_is_rebuilt_without_fitting(monkeypatch, capsys):
    manifest = Path("run/store/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 0}))
    for encoder_class in (encoders.Categories, encoders.Buckets, encoders.Scaler):
        monkeypatch.delattr(encoder_class, "fit")
    assert_evaluates_as_trained(capsys)
    assert json.loads(manifest.read_text())["version"] == store.VERSION


def test_run_without_store_exports_its_own_vocabularies_from_a_grown_log(capsys):
    shutil.rmtree("run/store")
    append_row()
    assert run_cli("export", "run", "--out", "second") == 0
    assert "data has changed" in capsys.readouterr().err
    assert compute_checksums(Path("second/features")) == compute_checksums(Path("export/features"))
    assert not Path("run/store").exists()


def test_store_is_copied_where_hard_links_fail(monkeypatch, capsys):
    def fail_to_link(*_):
        raise OSError("Invalid cross-device link")

    monkeypatch.setattr(os, "link", fail_to_link)
    shutil.rmtree("run/store")
    assert_evaluates_as_trained(capsys)
    assert Path("run/store/store.json").stat().st_nlink == 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.split.test=0.3", "Can't override data.split.test"),
        ("data.features.user.city.min_count=9", "Can't override data.features"),
        ("data.events.path=grown.csv", "data has changed"),
    ],
)
def test_override_that_changes_the_data_is_rejected(override, message, capsys):
    append_row()
    Path("data/events.csv").rename("data/grown.csv")
    assert run_cli("evaluate", "run", override) == 1
    assert message in capsys.readouterr().err


def test_run_works_after_its_damaged_best_checkpoint_is_deleted(capsys):
    checkpoints = Checkpoints("run/checkpoints")
    latest = checkpoints.latest.rename(str(checkpoints.latest).removesuffix("-best"))
    if checkpoints.best:
        shutil.rmtree(checkpoints.best)
    best = shutil.copytree(latest, latest.with_name("0000-step-0-best"))
    (best / "state.pt").write_bytes(b"")
    assert run_cli("evaluate", "run") == 1
    assert f"{best} is damaged" in (error := capsys.readouterr().err)
    assert "Delete it" in error
    shutil.rmtree(best)
    for command in ("evaluate", "run"), ("export", "run", "--out", "new"), (*TRAIN, "--resume"):
        assert run_cli(*command) == 0
        assert f"so {latest} is used" in capsys.readouterr().err
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert latest.name.endswith(f"step-{metrics['best_step']}")


@pytest.mark.parametrize(
    "text", ["{}", "[]", "", '{"version": 2}', '{"version": 9}', '{"version": 2, "job": 1}']
)
def test_invalid_run_record_is_named(text, capsys):
    Path("run/run.json").write_text(text)
    for command in ("export", "run", "--out", "new"), (*TRAIN, "--resume"):
        assert run_cli(*command) == 1
        assert "run.json" in capsys.readouterr().err


def test_predict_replaces_another_file_only_with_overwrite():
    command = "predict", "export", "--input", "candidates.csv", "--history", "events.csv"
    original = Path("items.csv").read_bytes()
    assert run_cli(*command, "--output", "items.csv") == 1
    assert Path("items.csv").read_bytes() == original
    assert run_cli(*command, "--output", "items.csv", "--overwrite", "--allow-unknown-ids") == 0
    assert "score_click" in Path("items.csv").read_text()
