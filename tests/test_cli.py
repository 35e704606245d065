import json
import logging
import subprocess
import sys
from pathlib import Path

import pytest

from tests.compatibility.scenarios import run_cli
from tests.runs import CONFIGS, TINY, mark_slow, read_metrics, run_command
from torchrec_ext import cli

DEMO = CONFIGS / "simulator" / "demo.yaml"
STREAMS = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}


def train_with_torchx(out, shape, *overrides):
    torchx = Path(sys.executable).with_name("torchx")
    options = ["--config", DEMO, "--out", out, "-j", shape, *TINY, *overrides]
    launch = [torchx, "run", "-s", "local_cwd", "torchrec_ext.train", *options]
    return subprocess.run(launch, cwd=out.parent, timeout=170, **STREAMS)


@pytest.mark.parametrize("shape", ["1x2", *mark_slow("2x1")])
def test_torchx_trains_on_one_node_or_two(shape, tmp_path):
    out = tmp_path / "my run; $(x) ${HOME}"
    result = train_with_torchx(out, shape)
    assert result.returncode == 0, result.stdout
    for expected in ("twin_keys", "2 cpu rank(s)", "Search kernel: numba", "Hit rate of twin"):
        assert expected in result.stdout
    assert f"{read_metrics(out)['test']['click']['auc']:.4f}" in result.stdout


@pytest.mark.slow
def test_nproc_starts_ranks_and_prints_user_error_once(tmp_path):
    arguments = "train", DEMO, "--out", tmp_path / "$run", "--nproc", 2, *TINY
    result = run_command(*arguments)
    assert result.returncode == 0, result.stdout
    assert json.loads((tmp_path / "$run" / "plan.json").read_text())["world_size"] == 2
    repeated = run_command(*arguments)
    assert repeated.returncode == 1
    assert repeated.stdout.count("holds a run") == 1, repeated.stdout
    assert "holds a run" in repeated.stdout.splitlines()[-1]
    assert "Traceback" not in repeated.stdout


def test_billion_items_are_planned_for_64_gpus(tmp_path, capsys):
    config, plan = CONFIGS / "large" / "twin.yaml", tmp_path / "plan.json"
    assert run_cli("plan", config, "--world-size", 64, "--device", "cuda", "--out", plan) == 0
    assert "1,000,000,000 x " in " ".join(capsys.readouterr().out.split())
    assert run_cli("plan", config, "--world-size", 4, "--device", "cuda", "--out", plan) == 1
    assert "don't fit" in capsys.readouterr().err
    assert json.loads(plan.read_text())["world_size"] == 64


def test_init_replaces_a_file_only_with_overwrite(tmp_path):
    (out := tmp_path / "config.yaml").write_text("edited")
    events = Path(__file__).with_name("compatibility") / "aab8df0" / "events.csv"
    roles = [f"--{role}={role}" for role in ("user", "item", "time", "request")]
    command = "init", events, *roles, "--label", "click", "--out", out
    assert run_cli(*command) == 1
    assert out.read_text() == "edited"
    assert run_cli(*command, "--overwrite") == 0
    assert "request: request" in out.read_text()


def test_plan_replaces_only_a_plan_without_overwrite(tmp_path, capsys):
    (out := tmp_path / "events.csv").write_text("user,item\n")
    command = "plan", DEMO, "--out", out, *TINY, "--world-size"
    assert run_cli(*command, 1) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert out.read_text() == "user,item\n"
    assert run_cli(*command, 1, "--overwrite") == 0
    assert run_cli(*command, 2) == 0
    assert json.loads(out.read_text())["world_size"] == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--world-size", 2, "--hbm-gb", "nan"], "hbm_gb must be positive"),
        (["--world-size", 2, "--hbm-gb", "inf"], "hbm_gb must be positive"),
        (["--world-size", 2, "--host-gb", "1e300"], "host_gb must be positive"),
        (["--world-size", 1_000_000], "world_size must be from 1 to 4096"),
    ],
)
def test_invalid_topology_is_rejected(options, message, tmp_path, capsys):
    assert run_cli("plan", DEMO, "--out", tmp_path / "plan.json", *options, *TINY) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("rank", "expected"), [("0", "text\nwarning: text\n"), ("1", "")])
def test_log_records_are_printed_on_rank_zero(rank, expected, monkeypatch, capsys):
    def log_messages(**_):
        for level in (logging.DEBUG, logging.INFO, logging.WARNING):
            logging.getLogger("torchrec_ext.data").log(level, "text")

    monkeypatch.setenv("RANK", rank)
    monkeypatch.setattr(cli, "app", log_messages)
    cli.main()
    assert capsys.readouterr().err == expected


@pytest.mark.parametrize(
    "arguments", [["--help"], ["doctor"], ["train", DEMO, "--out", "x", "a=1"]]
)
def test_help_doctor_and_config_errors_load_no_pytorch(arguments, tmp_path):
    python = [sys.executable, "-X", "importtime", "-m", "torchrec_ext"]
    result = subprocess.run([*python, *arguments], cwd=tmp_path, timeout=60, **STREAMS)
    assert result.returncode == (1 if "train" in arguments else 0)
    assert " torch\n" not in result.stdout
    assert not list(tmp_path.iterdir())
