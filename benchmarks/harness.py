"""Timing side by side, and the peers' own environment."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

type Step = Callable[[], object]

PEERS = ["fuxictr==2.3.10", "lightgbm", "torch-rechub==0.9.0"]
# What their imports need beyond our own environment, whose PyTorch and NumPy they share.
PEER_IMPORTS = ["h5py", "pandas", "polars"]
ROOT = Path(__file__).parents[1]
CONFIGS = ROOT / "configs"
PEER_DIRECTORY = ROOT / ".venv-peers"
_PIP_INSTALL = [sys.executable, "-m", "pip", "install"]


@dataclass(frozen=True)
class Result:
    """Our cost and the baseline's, in ``unit``."""

    ours: float
    baseline: float
    unit: str = "ms"

    @property
    def ratio(self) -> float:
        """Higher is better."""
        return self.baseline / self.ours


def use_peers() -> None:
    """Makes the peers importable, installing them into a directory of their own on first use."""
    if not (ready := PEER_DIRECTORY / "ready").exists():
        # A uv environment has no pip.
        uv = shutil.which("uv", path=f"{ROOT / '.uv/bin'}{os.pathsep}{os.environ['PATH']}")
        pip = [uv, "pip", "install", "--python", sys.executable] if uv else _PIP_INSTALL
        pip = [*pip, "-q", "--target", str(PEER_DIRECTORY)]
        subprocess.run([*pip, *PEER_IMPORTS], check=True, stdout=sys.stderr)
        subprocess.run([*pip, "--no-deps", *PEERS], check=True, stdout=sys.stderr)
        ready.touch()
    if str(PEER_DIRECTORY) not in sys.path:
        sys.path.append(str(PEER_DIRECTORY))


def measure_seconds(
    function: Callable[..., object], *arguments: object, **options: object
) -> float:
    """The time of one call."""
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def measure_milliseconds(step: Step, at_least: float = 0.7, multiple: int = 1) -> float:
    """The mean time of a call, over ``at_least`` seconds and a multiple of ``multiple`` calls."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else torch.cpu.synchronize
    synchronize()
    calls, start = 0, time.perf_counter()
    while time.perf_counter() - start < at_least or calls % multiple:
        step()
        calls += 1
    synchronize()
    return 1000 * (time.perf_counter() - start) / calls


def compare(ours: Step, *peers: Step, multiple: int = 1) -> Result:
    """Times all in turn for five rounds after a warm-up. The baseline is the fastest peer.

    Each figure is the median of its rounds' means. ``multiple`` is the period of any work that
    ``ours`` does only now and then, so that every round pays its share.
    """
    for step in (ours, *peers) * 2:
        step()
    rounds = [
        [measure_milliseconds(ours, multiple=multiple), *map(measure_milliseconds, peers)]
        for _ in range(5)
    ]
    mine, *theirs = map(statistics.median, zip(*rounds, strict=True))
    return Result(mine, min(theirs))


def format_table(header: list[str], *rows: list[str]) -> str:
    """In Markdown, as the docs hold it."""
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def print_table(header: list[str], *rows: list[str]) -> None:
    print(format_table(header, *rows))
