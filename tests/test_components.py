"""The torchx component, with a stand-in for the command line that shows what each rank is given."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torchx.runner import get_runner
from torchx.specs import macros

import torchrec_ext
from torchrec_ext.components import train
from torchrec_ext.errors import UserError

AWKWARD = """my run; `id` $(id) $HOME $$ ${app_id} ${local_rank} 'a' "b" \\ * é"""

WORKER = """
import json, os, sys
from pathlib import Path
import torch.distributed as dist
from torchrec_ext.distributed.failures import reporting_failure
from torchrec_ext.errors import UserError

with reporting_failure():
    dist.init_process_group("gloo")
    rank, out = dist.get_rank(), Path(sys.argv[4])
    out.mkdir(exist_ok=True)
    seen = [sys.argv[1:], os.environ["TORCHREC_EXT_JOB"], dist.get_world_size()]
    with (out / str(rank)).open("a") as log:
        print(json.dumps(seen), file=log)
    dist.barrier()
    if "fail=1" in sys.argv and rank == 1:
        raise UserError("The disk of rank 1 is on fire.")
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.fixture
def submit(tmp_path):
    """Starts torchx in a directory where ``python -m torchrec_ext`` is the worker above."""
    package = tmp_path / "torchrec_ext"
    package.mkdir()
    (package / "__init__.py").write_text(f"__path__.append({torchrec_ext.__path__[0]!r})")
    (package / "__main__.py").write_text(WORKER)
    # The virtual environment is not on the path, and nothing leaves the loopback interface.
    env = os.environ | {"PATH": os.defpath, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    env["PET_LOCAL_ADDR"] = "localhost"
    jobs = []

    def start(*arguments):
        torchx = Path(sys.executable).with_name("torchx")
        command = [torchx, "run", "-s", "local_cwd", "torchrec_ext.train", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        jobs.append(subprocess.Popen(command, cwd=tmp_path, env=env, **pipes))
        return jobs[-1]

    yield start
    for job in jobs:
        job.terminate()


def parse_attempts(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


@pytest.mark.slow
def test_two_jobs_at_once_get_their_arguments_as_text(submit, tmp_path):
    options = ["--plan", AWKWARD, "--resume", "True", "--init_from", AWKWARD]
    options += [f"data.root={AWKWARD}"]
    jobs = [
        submit("--config", AWKWARD, "--out", AWKWARD, "-j", "2x1", *options),
        submit("--config", "c.yaml", "--out", "plain", "-j", "1x1"),
    ]
    for job in jobs:
        output = job.communicate()[0]
        assert job.returncode == 0, output
    [first], [second] = (parse_attempts(tmp_path / AWKWARD / rank) for rank in "01")
    [plain] = parse_attempts(tmp_path / "plain" / "0")
    expected = ["train", AWKWARD, "--out", AWKWARD, "--plan", AWKWARD, "--resume"]
    expected += ["--init-from", AWKWARD, options[-1]]
    assert first == second == [expected, first[1], 2]
    assert plain[0] == ["train", "c.yaml", "--out", "plain"]
    assert first[1].startswith("torchrec-ext-")
    assert first[1] != plain[1]


@pytest.mark.slow
def test_job_is_retried_under_its_id_and_ends_with_the_first_error(submit, tmp_path):
    job = submit("--config", "c", "--out", "run", "-j", "1x2", "--max_retries", "1", "fail=1")
    output = job.communicate()[0]
    assert job.returncode == 1
    first, second = parse_attempts(tmp_path / "run" / "0")
    assert first == second
    log = [line for line in output.splitlines() if "train/0" in line]
    assert log[-1].endswith("Rank 1 failed first: The disk of rank 1 is on fire."), output


def test_builtins_stay_and_torch_is_not_imported():
    code = (
        "import sys, torchx.specs.finder as finder; names = finder.get_components();"
        "print('torch' in sys.modules, 'dist.ddp' in names, [n for n in names if 'torchrec' in n])"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.strip() == "False True ['torchrec_ext.train']"


def test_multi_node_jobs_use_different_rendezvous_ports():
    commands = {train("c", "o", j="2x1").roles[0].args[1] for _ in range(4)}
    assert len(commands) > 1


def run_with_stub_executables(script, directory, **env):
    """Runs a job's script where Python only prints its arguments and ``srun`` only runs its own."""
    for name, body in {
        "python": r"printf '%s\0' " + '"$@"',
        "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$1" "$2" "$3"',
    }.items():
        (directory / name).write_text(f"#!/bin/bash\n{body}\n")
        (directory / name).chmod(0o755)
    env["PATH"] = f"{directory}:{os.defpath}"
    return subprocess.check_output(["bash", "-c", script], env=env).decode().split("\0")


@given(st.text(st.sampled_from("ab $'\"\\{}()`;*\n!#~é"), min_size=1))
def test_any_text_reaches_torchrun_unexpanded(tmp_path_factory, text):
    role = macros.Values("", "job", "0", "HOST").apply(train(text, "o", image="i").roles[0])
    arguments = run_with_stub_executables(role.args[1], tmp_path_factory.mktemp("bin"))
    assert arguments[arguments.index("train") + 1] == text.replace("$", "$$")


def dry_run(scheduler, cfg, monkeypatch):
    monkeypatch.setenv("PATH", "")  # So that torchx can't find and ask a real Slurm.
    arguments = ["--config", AWKWARD, "--out", "/runs/a", "-j", "2x8", "--gpu", "8"]
    arguments += ["--image", "ranker:1", "--max_retries", "3", "--port", "29511"]
    arguments += ["--shutdown_timeout", "900", "train.epochs=2"]
    with get_runner() as runner:
        return runner.dryrun_component("torchrec_ext.train", arguments, scheduler, cfg).request


def check_worker(arguments, rendezvous_host):
    assert arguments[arguments.index("--rdzv-endpoint") + 1] == f"{rendezvous_host}:29511"
    assert " --nnodes 2 --nproc-per-node 8 -m torchrec_ext train " in " ".join(arguments)
    worker = arguments[arguments.index("train") + 1 :][:4]
    assert worker == [AWKWARD.replace("$", "$$"), "--out", "/runs/a", "train.epochs=2"]


def test_slurm_request(monkeypatch, tmp_path):
    request = dry_run("slurm", {}, monkeypatch)
    script = request.materialize()
    monkeypatch.undo()
    assert script.count("--gpus-per-task=8") == script.count("--cpus-per-task=16") == 2
    assert request.max_retries == 3
    assert 'TORCHREC_EXT_JOB=\'"$SLURM_JOB_ID"' in script or 'JOB="$SLURM_JOB_ID"' in script
    arguments = run_with_stub_executables(script, tmp_path, SLURM_JOB_NODELIST_HET_GROUP_0="node7")
    check_worker(arguments, "node7")


@pytest.mark.filterwarnings("ignore:.*restarts")
def test_kubernetes_request(monkeypatch, tmp_path):
    pytest.importorskip("kubernetes")
    job = dry_run("kubernetes", {"queue": "default"}, monkeypatch).resource
    monkeypatch.undo()
    assert job["spec"]["maxRetry"] == 3
    for pod in (task["template"].spec for task in job["spec"]["tasks"]):
        env = {variable.name: variable.value for variable in pod.containers[0].env}
        assert pod.termination_grace_period_seconds == 900
        assert env["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] == "900"
        assert "TORCHREC_EXT_EPHEMERAL_HOME" in env
    _, second = (task["template"].spec.containers[0] for task in job["spec"]["tasks"])
    assert (second.image, second.resources.limits["nvidia.com/gpu"]) == ("ranker:1", "8")
    assert {v.name: v.value for v in second.env}["TORCHREC_EXT_JOB"] == job["metadata"]["name"]
    script = second.command[2]
    assert "$(" not in script and "$$" not in script  # Kubernetes would rewrite both.
    check_worker(run_with_stub_executables(script, tmp_path, VC_TRAIN_0_HOSTS="pod0"), "pod0")


def run_torchx_dry_run(command, directory):
    """Runs the real command line, with no Slurm program, Docker daemon or cluster in reach."""
    env = {"PATH": "", "HOME": str(directory), "DOCKER_HOST": f"unix://{directory}/absent.sock"}
    env["PYTHONPATH"] = str(Path(torchrec_ext.__file__).parents[1])
    command = [Path(sys.executable).with_name("torchx"), "run", "--dryrun", *command[2:]]
    return subprocess.run(
        command, cwd=directory, env=env, capture_output=True, text=True, timeout=60
    )


def test_kubernetes_requires_an_image(tmp_path):
    command = ["torchx", "run", "-s", "kubernetes", "-cfg", "queue=default", "--workspace="]
    command += ["torchrec_ext.train", "--config", "c.yaml", "--out", "run"]
    result = run_torchx_dry_run(command, tmp_path)
    assert result.returncode == 1
    assert "Pass --image" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ((), {"j": "0x2"}, "NODESxRANKS"),
        ((), {"j": "1x4", "gpu": 2}, "need 4 GPUs"),
        ((), {"shutdown_timeout": -1}, "must be non-negative"),
        (("train.epochs=1", "--gpu", "8"), {}, "come after all options"),
    ],
)
def test_invalid_options_are_rejected(overrides, options, message):
    with pytest.raises(UserError, match=message):
        train("c", "o", *overrides, **options)
