import os
import signal
import subprocess
import sys
from datetime import timedelta

import pytest
from torch.distributed.elastic.multiprocessing.api import PContext
from torch.distributed.elastic.rendezvous import c10d_rendezvous_backend, dynamic_rendezvous

from torchrec_ext.distributed.launcher import launch

# Rank 1 fails. Rank 0 fails as a result, and rank 2 waits to be stopped.
WORKER = """
import json, os, pathlib, signal, sys, time
def report(text):
    details = {"message": text, "extraInfo": {"timestamp": "1"}}
    pathlib.Path(os.environ["TORCHELASTIC_ERROR_FILE"]).write_text(json.dumps({"message": details}))
failure_mode, directory, rank = sys.argv[1], pathlib.Path(sys.argv[2]), os.environ["RANK"]
if rank == "1":
    if failure_mode == "raise":
        report("the cause")
    time.sleep(0.05)
    (directory / "failed").touch()
while rank == "2" or not (directory / "failed").exists():
    time.sleep(0.01)
if rank == "0":
    report("connection closed")
    (directory / "noticed").touch()
    time.sleep(60)
while not (directory / "noticed").exists():
    time.sleep(0.01)
sys.exit(1) if failure_mode == "raise" else os.kill(os.getpid(), signal.SIGKILL)
"""


def launch_workers(directory, failure_mode):
    (directory / "worker.py").write_text(WORKER)
    rendezvous = ["--standalone", "--local-addr", "localhost", "--log-dir", str(directory / "logs")]
    worker = [str(directory / "worker.py"), failure_mode, str(directory)]
    command = [sys.executable, "-m", "torchrec_ext.distributed.launcher", *rendezvous]
    return subprocess.run([*command, "--nproc-per-node=3", *worker], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("failure_mode", "cause"), [("raise", "the cause"), ("die", "it was killed by SIGKILL.")]
)
def test_first_failure_is_printed_last(tmp_path, failure_mode, cause):
    job = launch_workers(tmp_path, failure_mode)
    assert job.returncode == 1
    assert job.stderr.splitlines()[-1] == f"Rank 1 failed first: {cause}"


def record_calls(monkeypatch, owner, name):
    """Returns a list that collects the arguments of each call to the real ``owner.name``."""
    function, calls = getattr(owner, name), []

    def wrapper(*args, **kwargs):
        calls.append((args, kwargs))
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, wrapper)
    return calls


@pytest.fixture
def restore_process_state(monkeypatch):
    """Undoes torchrun's changes to the environment and the signal handlers."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    numbers = signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT
    handlers = {number: signal.getsignal(number) for number in numbers}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


@pytest.mark.timeout(60)
@pytest.mark.usefixtures("restore_process_state")
@pytest.mark.parametrize(
    ("env", "rendezvous_seconds", "shutdown_seconds"),
    [
        ({}, 1200, 3600),
        (
            {
                "PET_RDZV_CONF": "read_timeout=70,join_timeout=70",
                "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "45",
            },
            70,
            45,
        ),
    ],
)
def test_timeouts_reach_torchrun(env, rendezvous_seconds, shutdown_seconds, tmp_path, monkeypatch):
    os.environ.update(env)
    stores = record_calls(monkeypatch, c10d_rendezvous_backend, "TCPStore")
    timeouts = record_calls(monkeypatch, dynamic_rendezvous, "RendezvousTimeout")
    closes = record_calls(monkeypatch, PContext, "close")

    def preempt_when_ready(*_):
        if (tmp_path / "ready").exists():
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(PContext, "wait", preempt_when_ready)
    monkeypatch.chdir(tmp_path)
    script = "trap 'touch saved; exit' TERM; sleep 60 & touch ready; wait"
    options = ["--standalone", "--local-addr=localhost", f"--log-dir={tmp_path}", "--no-python"]
    assert launch([*options, "bash", "-c", script]) == 128 + signal.SIGTERM
    assert (tmp_path / "saved").exists()
    read_timeout, join_timeout = stores[0][1]["timeout"], timeouts[0][0][0]
    assert read_timeout == join_timeout == timedelta(seconds=rendezvous_seconds)
    assert closes[0][0][1:] == (signal.SIGTERM, shutdown_seconds)
