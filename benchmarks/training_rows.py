"""The fraction of ``train``'s wall time that the GPU spends in kernels."""

import contextlib
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.profiler import DeviceType, ProfilerActivity

from benchmarks.harness import Result
from torchrec_ext.config.loading import parse_config
from torchrec_ext.config.run import Config
from torchrec_ext.training.monitor import Monitor
from torchrec_ext.training.run import train
from torchrec_ext.training.state import TrainState

ITEM_COUNT, ITEM_DIM, HISTORY_LENGTH, BATCH_SIZE = 10_000_000, 64, 10_000, 512
# Users have so many events that seven in eight training histories are full.
USER_COUNT, EVENTS_PER_USER = 50, 100_000
# The warm-up fills the key table. A window is a multiple of its refresh period, and both are
# multiples of the interval at which the trainer logs.
WARMUP_STEPS, WINDOW_STEPS = 80, 320


class MeasurementComplete(Exception):
    """Stops training after the last window."""


def simulate_log(directory: Path) -> Config:
    """Writes a log with skewed item IDs and random labels, and returns TWIN's config for it."""
    event_count, generator = USER_COUNT * EVENTS_PER_USER, np.random.default_rng(0)
    events = {
        "user": np.arange(event_count) % USER_COUNT,
        "item": (ITEM_COUNT * generator.random(event_count) ** 4).astype(np.int64),
        "time": 1_700_000_000 + np.arange(event_count),
        "click": generator.integers(2, size=event_count),
    }
    pq.write_table(pa.table(events), directory / "events.parquet")
    data = {
        "root": directory,
        "cache": directory / "cache",
        "events": "events.parquet",
        **{role: role for role in ("user", "item", "time")},
        "tasks": {"click": "click"},
        "features": {"dim": ITEM_DIM, "user": {"user": {}}, "item": {"item": {"hash": ITEM_COUNT}}},
        "histories": {"history": {"max_length": HISTORY_LENGTH}},
    }
    settings = {
        "data": data,
        "model": {"interests": {"twin": {"kind": "twin"}}},
        "train": {"batch_size": BATCH_SIZE, "device": "cuda"},
    }
    return parse_config(settings, Path(__file__))


def measure_trainer_utilization() -> Result:
    """Returns a step's wall time as ``ours`` and its kernel time as ``baseline``.

    They come from consecutive windows of steps, because profiling slows the host.
    """
    if not torch.cuda.is_available():
        raise RuntimeError("trainer-utilization needs a CUDA device.")
    profiler, times = torch.profiler.profile(activities=[ProfilerActivity.CUDA]), {}
    start, middle, end = (WARMUP_STEPS + index * WINDOW_STEPS for index in range(3))

    # The trainer has just read the loss, so the device is idle at each of these calls.
    def record_time(_: Monitor, state: TrainState, *__: float) -> None:
        times[state.step] = time.perf_counter()
        if state.step == middle:
            profiler.start()
        elif state.step == end:
            profiler.stop()
            raise MeasurementComplete

    with (
        tempfile.TemporaryDirectory() as directory,
        mock.patch.object(Monitor, "log_training", record_time),
        contextlib.suppress(MeasurementComplete),
    ):
        train(simulate_log(Path(directory)), Path(directory, "run"))
    kernel_microseconds = sum(
        event.time_range.elapsed_us()
        for event in profiler.events()
        if event.device_type == DeviceType.CUDA
        and not event.is_user_annotation
        and not event.name.startswith(("Memcpy", "Memset"))
    )
    wall_milliseconds = 1000 * (times[middle] - times[start])
    return Result(wall_milliseconds / WINDOW_STEPS, kernel_microseconds / 1000 / WINDOW_STEPS)


ROWS: dict[str, Callable[[], Result]] = {"trainer-utilization": measure_trainer_utilization}
