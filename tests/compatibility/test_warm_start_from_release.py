"""A warm start from a run that commit aab8df0 wrote."""

import shutil
from pathlib import Path

import pytest

from tests.compatibility import scenarios
from tests.training.daily_log import list_rows, open_store, skip_report
from torchrec_ext.data.splits import SPLITS

FIXTURES = Path(__file__).with_name("aab8df0")


@pytest.mark.slow
def test_warm_start_needs_the_original_log_or_the_cached_store(tmp_path, monkeypatch, capsys):
    shutil.copytree(FIXTURES, tmp_path, copy_function=shutil.copyfile, dirs_exist_ok=True)
    shutil.unpack_archive(FIXTURES / "runs.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    shutil.copytree("runs/mlp", "unmigrated")
    original = Path("events.csv").read_text()
    new_rows = Path("candidates.csv").read_text().partition("\n")[2]
    Path("grown.csv").write_text(original + new_rows)

    def start_from(parent, out):
        settings = "data.events=grown.csv", "data.cache=cache", "train.epochs=1"
        with skip_report():
            return scenarios.run_cli(
                "train", "mlp.yaml", "--out", out, "--init-from", parent, *settings
            )

    assert start_from("runs/mlp", "first") == 0
    trained = list_rows(open_store(Path("runs/mlp")), "train")
    new = list_rows(open_store(Path("first")), *SPLITS)
    assert new and trained and not new & trained

    shutil.copy("grown.csv", "events.csv")
    assert start_from("unmigrated", "second") == 1
    assert "torchrec-ext evaluate" in capsys.readouterr().err
    # The files that are read from that release's store have the same format today.
    key = scenarios.read_json("unmigrated/run.json")["data"]
    shutil.copytree("runs/mlp/store", f"cache/stores/{key}")
    assert start_from("unmigrated", "second") == 0
    assert scenarios.read_metrics("second") == scenarios.read_metrics("first")
