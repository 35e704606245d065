"""Compares a warm start on KuaiRand's last training days with training on all days again."""

import argparse
import json
import statistics
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.harness import CONFIGS, print_table
from torchrec_ext.config.loading import load_config
from torchrec_ext.training.run import train

# The log as it was two days earlier, with both thresholds moved back by as much.
EARLIER_SETTINGS = [
    "data.keep={column: date, at_most: 20220506}",
    "data.split={validation_from: 20220501, test_from: 20220504}",
]


def measure_run(config: Path, settings: list[str], out: Path, parent: Path | None) -> list[float]:
    """Returns test AUC and GAUC, and CPU seconds from preparing the data to writing the report."""
    start = time.process_time()
    with redirect_stdout(sys.stderr):
        train(load_config(config, settings), out, init_from=parent)
    seconds = time.process_time() - start
    metrics = json.loads((out / "metrics.json").read_text())
    test = metrics["test"]["is_click"]
    return [test["auc"], test["gauc"], metrics["steps"], seconds]


def measure_seed(config: Path, settings: list[str]) -> dict[str, list[float]]:
    """Trains three runs with an empty cache. The first also pays for loading the kernels."""
    with TemporaryDirectory() as name:
        directory, settings = Path(name), [*settings, f"data.cache={name}/cache"]
        measure_run(config, [*settings, *EARLIER_SETTINGS], directory / "parent", None)
        return {
            "full retraining": measure_run(config, settings, directory / "full", None),
            "warm start": measure_run(config, settings, directory / "warm", directory / "parent"),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", nargs="?", type=Path, default=CONFIGS / "kuairand" / "best.yaml")
    parser.add_argument("--data", type=Path, help="holds kuairand-pure; else it is downloaded")
    parser.add_argument("--seeds", type=int, default=3, help="the number of seeds")
    options = parser.parse_args()
    torch.set_num_threads(1)
    settings = [f"data.root={options.data / 'kuairand-pure'}"] if options.data else []
    by_seed = [
        measure_seed(options.config, [*settings, f"train.seed={seed}"])
        for seed in range(options.seeds)
    ]
    rows = []
    for name in by_seed[0]:
        columns = zip(*(results[name] for results in by_seed), strict=True)
        rows.append([name, *map(_format_values, columns, (4, 4, 0, 1))])
    print_table(["Run", "AUC", "GAUC", "Steps", "CPU seconds"], *rows)


def _format_values(values: tuple[float, ...], digits: int) -> str:
    deviation = f" ± {statistics.stdev(values):.{digits}f}" if len(set(values)) > 1 else ""
    return f"{statistics.fmean(values):.{digits}f}{deviation}"


if __name__ == "__main__":
    main()
