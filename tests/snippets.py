"""Runs the code blocks of a documentation page, in the current directory.

- The `python` blocks of a page share one namespace.
- A `yaml` block is a config whose first line is a comment with its file name. It is written to that
  file, and its model runs forward and backward on one batch of its data.
- In an `sh` block, each unindented line starts a command, and `torchrec-ext` runs in this process.
  `UNRUNNABLE_COMMANDS` lists the commands that are only checked.
- `text` blocks are not run, and any other language is an error.
"""

import argparse
import os
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
import tomllib
from contextlib import ExitStack, redirect_stdout
from io import StringIO
from pathlib import Path
from threading import Thread
from unittest import mock

import pytest
import torch
import torchx.cli.main
import typer.main
from torchx.cli.argparse_util import ArgOnceAction, torchxconfig

from torchrec_ext import cli
from torchrec_ext.config.loading import load_config
from torchrec_ext.data.batches import Batches
from torchrec_ext.data.prepare import prepare
from torchrec_ext.models.ranker import Ranker
from torchrec_ext.serving.http.server import Server

ROOT = Path(__file__).parents[1]
COMMANDS = typer.main.get_command(cli.app).commands
DOCUMENTED_PORT, TIMEOUT_SECONDS = "8000", 600
SMALL_SIMULATOR = "data.simulator={users: 20, events_per_user: 100, items: 100, topics: 4}"
SHORT_TRAINING = "train={epochs: 1, validations_per_epoch: 1, batch_size: 256}"


def read_blocks(page):
    """Returns the language and the text of each fenced block."""
    return re.findall(r"(?ms)^```(\w*)\n(.*?)^```$", (ROOT / page).read_text())


def parse_cli_command(arguments):
    """Validates the options, and loads the config with its overrides."""
    parameters = COMMANDS[arguments[1]].make_context(arguments[1], arguments[2:]).params
    if "config" in parameters:
        load_config(Path(parameters["config"]), parameters["overrides"] or ())


def dry_run_torchx(arguments):
    # With this environment, torchx can reach no Slurm program and no Docker daemon.
    environment = {"PATH": "", "DOCKER_HOST": f"unix://{Path.cwd()}/absent.sock"}
    with mock.patch.dict(os.environ, environment), redirect_stdout(StringIO()) as output:
        parser = torchx.cli.main.create_parser(torchx.cli.main.get_sub_cmds())
        # torchx would reject the previous call's options as repeats.
        ArgOnceAction.called_args.clear()
        torchxconfig.called_args.clear()
        options = parser.parse_args(["run", "--dryrun", *arguments[2:]])
        options.func(options)
    request = output.getvalue().partition("SCHEDULER REQUEST")[2]
    if "--script" in arguments:
        script = arguments[arguments.index("--script") + 1]
        assert script in request and (ROOT / script).exists()
    else:
        assert "torchrec_ext.distributed.launcher" in request
        assert (sys.executable in request) == ("--image" not in arguments)


def dry_run_make(arguments):
    subprocess.run([*arguments, "--dry-run"], cwd=ROOT, check=True, timeout=TIMEOUT_SECONDS)


def check_pip_extras(arguments):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (extras,) = re.fullmatch(r"pip install \.(?:\[(.+)\])?", " ".join(arguments)).groups("")
    assert set(re.findall(r"\w+", extras)) <= set(declared["optional-dependencies"])


def parse_benchmark_command(arguments):
    """Runs a benchmark script until its own parser has accepted the arguments."""

    class Parsed(Exception):
        pass

    def parse_and_stop(parser):
        assert parser.parse_known_args()[1] == []
        raise Parsed

    is_module = arguments[1] == "-m"
    name, *options = arguments[1 + is_module :]
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop),
        mock.patch.object(sys, "argv", [name, *options]),
        mock.patch.object(sys, "path", [str(ROOT / "benchmarks"), *sys.path]),
        pytest.raises(Parsed),
    ):
        if is_module:
            runpy.run_module(name, run_name="__main__")
        else:
            runpy.run_path(str(ROOT / name), run_name="__main__")


# They need a cluster, a download, an installation, or hours of CPU or GPU time.
UNRUNNABLE_COMMANDS = {
    r"torchx run -s (slurm|kubernetes) ": dry_run_torchx,
    r"torchrec-ext train configs/(movielens|kuairand)": parse_cli_command,
    r"pip install ": check_pip_extras,
    r"make ": dry_run_make,
    r"(\.venv/bin/)?python (-m )?benchmarks\b": parse_benchmark_command,
}
# They start several processes, so only a full run executes them.
JOB_COMMANDS = {
    r"torchx run -s local_cwd ": dry_run_torchx,
    r"torchrec-ext .* --nproc ": parse_cli_command,
}


def find_check(checks, command):
    return next((check for pattern, check in checks.items() if re.match(pattern, command)), None)


class PageRunner:
    """Runs one page. Unless ``is_full``, it shortens training and only checks `JOB_COMMANDS`."""

    def __init__(self, is_full):
        self.is_full, self.namespace, self.cleanup = is_full, {"__name__": "snippet"}, ExitStack()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = str(probe.getsockname()[1])

    def run_page(self, page):
        runners = {"python": self.run_python, "yaml": self.run_config, "sh": self.run_shell}
        with self.cleanup:
            for language, code in read_blocks(page):
                if language != "text":
                    assert language in runners, f"{page} has a block in {language!r}:\n{code}"
                    runners[language](code)

    def run_python(self, code):
        exec(code, self.namespace)

    def run_config(self, code):
        path = Path(re.match(r"# (\S+\.yaml)\n", code)[1])
        path.write_text(code)
        config = load_config(path, [] if self.is_full else [SMALL_SIMULATOR])
        store = prepare(config.data)
        options = {"bias": bool(config.data.bias), "in_batch": bool(config.train.in_batch_softmax)}
        step = next(Batches(store, "train", 64, shuffle_seed=0, **options).iterate())
        loss = Ranker(config, store.schema, torch.device("cpu"))(step.batch)
        loss.backward()
        assert loss.isfinite()

    def run_shell(self, code):
        code = code.replace("\\\n", " ").replace(DOCUMENTED_PORT, self.port)
        for command in map(str.strip, re.split(r"\n(?=\S)|&&", code)):
            if not (arguments := shlex.split(command, comments=True)):
                continue
            job_check = find_check(JOB_COMMANDS, command)
            if check := find_check(UNRUNNABLE_COMMANDS, command):
                check(arguments)
            elif job_check and not self.is_full:
                job_check(arguments)
            elif arguments[0] == "torchrec-ext" and not job_check:
                self.run_cli(arguments[1:])
            else:
                self.run_process(arguments)

    def run_cli(self, arguments):
        with ExitStack() as stack:
            if arguments[-1] == "&":
                del arguments[-1]
                stack.enter_context(self.serve_in_background())
            if ">" in arguments:
                *arguments, _, path = arguments
                stack.enter_context(redirect_stdout(stack.enter_context(Path(path).open("w"))))
            if arguments[0] == "train" and not self.is_full:
                arguments.append(SHORT_TRAINING)
                # Drawing a report takes longer than such a training.
                stack.enter_context(mock.patch("torchrec_ext.reporting.results.write_report"))
            assert not cli.app(arguments, standalone_mode=False), arguments

    def serve_in_background(self):
        """Returns a patch that moves `Server.run` to a thread, which ends with the page."""
        run = Server.run

        def start_thread(server):
            thread = Thread(target=run, args=[server])
            thread.start()
            self.cleanup.callback(thread.join, TIMEOUT_SECONDS)
            self.cleanup.callback(server.stop)

        return mock.patch.object(Server, "run", start_thread)

    def run_process(self, arguments):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        if not shutil.which(arguments[0], path=path):
            pytest.skip(f"{arguments[0]} is not installed")
        # On CPU, because two ranks can't share a GPU.
        environment = os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": "", "no_proxy": "*"}
        subprocess.run(arguments, env=environment, check=True, timeout=TIMEOUT_SECONDS)
