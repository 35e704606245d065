"""What clustering saves in time, and, when run as a script, what it keeps of the AUC."""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.harness import CONFIGS, Result, compare, print_table
from benchmarks.model_rows import ITEM_COUNTS, make_our_step, start_single_rank
from benchmarks.workloads import Batch, TWINWorkload
from torchrec_ext import cluster_history
from torchrec_ext.config.loading import load_config
from torchrec_ext.data.batches import Batches
from torchrec_ext.data.store import Store
from torchrec_ext.modules.defaults import TWINDefaults
from torchrec_ext.training.run import train

REQUEST_COUNT, HISTORY_LENGTH = 8, 1_000_000
PERIOD = TWINDefaults.refresh_every

SIMULATION = ["data.simulator={users: 6, events_per_user: 24000, topics: 96}", "train.epochs=1"]
CLUSTERING = "data.histories.history.cluster={block_size: 2048}"
# The overrides of each variant. All but the first read about equally many entries of a history.
VARIANTS = {
    "Whole": [],
    "Clustered": [CLUSTERING],
    "Clustered, `search_cluster_sizes: false`": [
        CLUSTERING,
        "model.interests.twin.search_cluster_sizes=false",
    ],
    "The last 2,000 events": ["data.histories.history.max_length=2000"],
}


def build_batches(
    histories: list[Tensor], item_count: int, batch_count: int, **options: Tensor
) -> list[Batch]:
    """Each batch shifts the IDs, so that a refresh period pays for the keys of all items."""
    ids = torch.cat(histories)
    lengths = ids.new_tensor([*map(len, histories), *[1] * len(histories)])
    values = torch.cat([ids, torch.randint_like(ids[: len(histories)], item_count)])
    layout = {"keys": ["history", "target"], "lengths": lengths}
    layout["length_per_key"] = [len(ids), len(histories)]
    return [
        (layout | {"values": (values + shift) % item_count}, options)
        for shift in range(batch_count)
    ]


def measure_step() -> Result:
    """A training step with and without clustering, whose one-off time is printed."""
    device = start_single_rank()
    torch.manual_seed(0)
    workload = TWINWorkload(device, ITEM_COUNTS[device.type], REQUEST_COUNT, HISTORY_LENGTH)
    histories = list(workload.draw_batch()[0]["values"].split(HISTORY_LENGTH)[:REQUEST_COUNT])
    item_vectors = torch.randn(workload.item_count, 64, device=device)
    offsets, start = torch.tensor([0, HISTORY_LENGTH]), time.perf_counter()
    clusters = [cluster_history(item_vectors[ids], offsets) for ids in histories]
    sizes = torch.cat([each.sizes for each in clusters])
    print(
        f"cluster_history: {(time.perf_counter() - start) / REQUEST_COUNT:.2f} s and "
        f"{len(sizes) // REQUEST_COUNT:,} clusters per history of {HISTORY_LENGTH:,} events"
    )
    compressed = [ids[each.indices] for ids, each in zip(histories, clusters, strict=True)]
    del item_vectors, clusters
    ours = build_batches(compressed, workload.item_count, PERIOD, cluster_sizes=sizes)
    baseline = build_batches(histories, workload.item_count, 4)
    steps = (make_our_step(workload, batches, True) for batches in (ours, baseline))
    result = compare(*steps, multiple=PERIOD)
    dist.destroy_process_group()
    return result


def measure_accuracy(variant: str, seed: int, directory: Path) -> tuple[float, float, float]:
    """Trains on a simulated log. Returns the test AUC, GAUC and mean entries per history."""
    overrides = [*SIMULATION, *VARIANTS[variant], f"train.seed={seed}"]
    config = load_config(CONFIGS / "simulator" / "twin.yaml", overrides)
    train(config, directory)
    metrics = json.loads((directory / "metrics.json").read_text())["test"]["click"]
    batches = Batches(Store(directory / "store", config.data), "test", 512)
    entry_count = sum(len(step.batch.time_gaps["history"]) for step in batches.iterate())
    return metrics["auc"], metrics["gauc"], entry_count / batches.request_count


def main() -> None:
    parser = argparse.ArgumentParser(description="Compares TWIN's AUC with and without clustering.")
    parser.add_argument("--seeds", type=int, default=3, help="the number of training seeds")
    seeds, lines = range(parser.parse_args().seeds), []
    torch.set_num_threads(1)
    for variant in VARIANTS:
        with tempfile.TemporaryDirectory() as directory:
            results = [
                measure_accuracy(variant, seed, Path(directory, str(seed))) for seed in seeds
            ]
        *metrics, entries = zip(*results, strict=True)
        cells = [f"{statistics.fmean(m):.4f} ({min(m):.4f} to {max(m):.4f})" for m in metrics]
        lines.append([variant, f"{entries[0]:,.0f}", *cells])
    print_table(["History", "Entries", "AUC", "GAUC"], *lines)


ROWS: dict[str, Callable[[], Result]] = {"twin-1m": measure_step}

if __name__ == "__main__":
    main()
