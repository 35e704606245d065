"""TWIN on two CPU ranks with row-wise tables: its time, its bytes and its collectives."""

import re
import statistics
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor

from benchmarks.harness import Result, Step, measure_seconds
from benchmarks.model_rows import (
    ITEM_COUNTS,
    META,
    make_baseline_step,
    make_our_step,
    make_step,
    shard_model,
)
from benchmarks.workloads import Batch, TWINWorkload
from tests.ranks import run_ranks
from tests.sharding import count_collectives
from torchrec_ext.modules.defaults import TWINDefaults

PERIOD = TWINDefaults.refresh_every
# Each rank's half of twin-10k.
WORKLOAD = TWINWorkload(torch.device("cpu"), ITEM_COUNTS["cpu"], 32, 10_000)
COLLECTIVE_LIMIT = 20


class StockLookup(nn.Module):
    """A sharded lookup of the whole history, with gradient."""

    def __init__(self, is_deduplicated: bool) -> None:
        super().__init__()
        self.embeddings = WORKLOAD.build_model(META).item_embeddings
        self.is_deduplicated = is_deduplicated

    def forward(self, features: KeyedJaggedTensor) -> tuple[Tensor]:
        ids = features["history"].values()
        ids = ids.unique() if self.is_deduplicated else ids
        history = KeyedJaggedTensor(["history", "target"], ids, lengths=torch.tensor([len(ids), 0]))
        return (self.embeddings(history)["history"].values().sum(),)


def draw_batches(count: int) -> list[Batch]:
    torch.manual_seed(dist.get_rank())
    return [WORKLOAD.draw_batch() for _ in range(count)]


def measure_sent_megabytes(step: Step, step_count: int) -> float:
    """The mean megabytes that this rank writes to sockets in a step."""

    def read_counter() -> float:
        return int(re.search(r"wchar: (\d+)", Path("/proc/self/io").read_text())[1]) / 2**20

    step()
    start = read_counter()
    for _ in range(step_count):
        step()
    return (read_counter() - start) / step_count


def measure_rank_bytes(is_deduplicated: bool) -> tuple[float, float]:
    batches = draw_batches(PERIOD)
    stock = shard_model(StockLookup(is_deduplicated), WORKLOAD.device)
    return (
        measure_sent_megabytes(make_our_step(WORKLOAD, batches, True), PERIOD),
        measure_sent_megabytes(make_step(stock, batches, WORKLOAD.device), 2),
    )


def measure_bytes(is_deduplicated: bool = False) -> Result:
    ours, stock = zip(*run_ranks(measure_rank_bytes, 2, is_deduplicated, timeout=600), strict=True)
    return Result(sum(ours), sum(stock), "MB")


def count_rank_collectives() -> float:
    step = make_our_step(WORKLOAD, draw_batches(PERIOD), True)
    step()
    return sum(count_collectives(step) for _ in range(PERIOD)) / PERIOD


def measure_collectives() -> Result:
    """The mean per step, against the limit."""
    return Result(run_ranks(count_rank_collectives, 2, timeout=600)[0], COLLECTIVE_LIMIT, "")


def measure_rank_time() -> Result:
    batches = draw_batches(PERIOD)
    ours = make_our_step(WORKLOAD, batches, True)
    baseline = make_baseline_step(WORKLOAD, batches, True)

    def time_steps(step: Step, step_count: int) -> float:
        # The count is fixed, because the ranks must agree on it.
        dist.barrier()
        return 1000 * measure_seconds(lambda: [step() for _ in range(step_count)]) / step_count

    rounds = [(time_steps(ours, PERIOD), time_steps(baseline, 1)) for _ in range(6)]
    return Result(*map(statistics.median, zip(*rounds[1:], strict=True)))


ROWS: dict[str, Callable[[], Result]] = {
    "twin-bytes": measure_bytes,
    "twin-bytes-deduplicated": lambda: measure_bytes(is_deduplicated=True),
    "twin-collectives": measure_collectives,
    "twin-two-ranks": lambda: run_ranks(measure_rank_time, 2, timeout=600)[0],
}
