"""Tiny runs on the simulator, in this process or through the command line."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from torchrec_ext.config.loading import load_config
from torchrec_ext.data.store import Store
from torchrec_ext.distributed.checkpoints import Checkpoints
from torchrec_ext.models.ranker import Ranker
from torchrec_ext.training.run import train

CONFIGS = Path(__file__).parents[1] / "configs"
TINY = [
    "data.simulator={users: 40, events_per_user: 150, items: 300, topics: 8, categories: 3}",
    "train={epochs: 1, batch_size: 256}",
]


def build_tiny_config(name, *overrides):
    """Returns a shipped simulator config, on about 5,000 events."""
    return load_config(CONFIGS / "simulator" / f"{name}.yaml", [*TINY, *overrides])


def train_tiny(out, name, *overrides, **options):
    """Trains in this process, and returns metrics.json."""
    train(build_tiny_config(name, *overrides), out, **options)
    return read_metrics(out)


def read_metrics(run):
    return json.loads((run / "metrics.json").read_text())


def load_final_weights(run):
    """Returns the state dict of a run's latest checkpoint, loaded into an unsharded model."""
    config = load_config(run / "config.yaml")
    ranker = Ranker(config, Store(run / "store", config.data).schema, torch.device("cpu"))
    Checkpoints(run / "checkpoints").load(ranker)
    return ranker.state_dict()


def command(*arguments):
    return [sys.executable, "-m", "torchrec_ext", *map(str, arguments)]


def run_command(*arguments, **options):
    """Runs ``torchrec-ext``. Its stdout holds both streams."""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run(command(*arguments), timeout=170, **streams, **options)


def mark_slow(*values):
    """Parameter values that only ``make test-slow`` runs."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]
