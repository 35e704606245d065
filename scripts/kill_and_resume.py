"""Kills a two-rank run at random moments, and checks that it ends as an undisturbed one does.

.venv/bin/python scripts/kill_and_resume.py [KILLS]
"""

import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.runs import CONFIGS, TINY, command, load_final_weights

# A checkpoint after every step puts about half of the kills in the middle of a save.
SETTINGS = [
    *TINY,
    "model={adaf2m2: true, mlp: {dropout: 0.2}, interests: {twin: {top_k: 16}}}",
    "train={epochs: 10, patience: 10, checkpoint_minutes: 1.0e-9}",
]


def start(out: Path) -> tuple[subprocess.Popen[str], list[int]]:
    """Starts or resumes the run, and waits until it trains. Returns the launcher and its ranks."""
    words = "train", CONFIGS / "simulator/twin.yaml", "--out", out, "--nproc", 2, "--resume"
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    launcher = subprocess.Popen(command(*words, *SETTINGS), **streams)
    log = []
    for line in launcher.stdout:
        log.append(line)
        if line.startswith("Training on"):
            children = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text()
            return launcher, [int(child) for child in children.split()]
    sys.exit("".join(log))


def finish(out: Path) -> dict[str, torch.Tensor]:
    launcher, _ = start(out)
    log, _ = launcher.communicate(timeout=600)
    if launcher.returncode:
        sys.exit(log)
    return load_final_weights(out)


def main(kills: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        whole, broken = Path(directory, "whole"), Path(directory, "broken")
        for number in range(kills):
            launcher, ranks = start(broken)
            time.sleep(random.uniform(0, 1))
            for rank in random.sample(ranks, random.randint(1, 2)):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(rank, signal.SIGKILL)
            launcher.communicate(timeout=60)
            if launcher.returncode == 0:
                sys.exit("The run finished before it could be killed. Give it more epochs.")
            saved = sorted(path.name for path in broken.glob("checkpoints/*"))
            print(f"Kill {number + 1} left {saved}", flush=True)
        torch.testing.assert_close(finish(broken), finish(whole), rtol=0, atol=0)
    print(f"After {kills} kills, the final weights are bit for bit the same.")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 20)
