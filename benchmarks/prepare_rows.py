"""Preparing a store from a simulated CSV log, against Polars reading and sorting it."""

import shutil
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks.harness import Result, measure_seconds, use_peers
from torchrec_ext.config.data import DataConfig
from torchrec_ext.data.database import connect
from torchrec_ext.data.prepare import prepare

# Unsorted, with 100 events a user, and a million items of skewed popularity.
LOG_QUERY = """
    SELECT hash(i, 0) % ($events // 100) AS user_id,
           floor(1e6 * (hash(i, 1) / 2 ^ 64) ^ 4)::BIGINT * 7919 % 1000003 AS item_id,
           1700000000 + hash(i, 2) % 2592000 AS time,
           (hash(i, 3) % 4 = 0)::INT AS click,
           hash(i, 4) % 60000 / 1000 AS watch_time
    FROM range($events) AS rows(i)
"""


def measure_prepare(events: int = 10_000_000) -> Result:
    use_peers()
    import polars

    with tempfile.TemporaryDirectory() as directory:
        log, cache = Path(directory, "log.csv"), Path(directory, "cache")
        connect().sql(LOG_QUERY, params={"events": events}).write_csv(str(log))
        outcomes = {"click": {}, "watch_time": {"kind": "numeric"}}
        config = DataConfig(
            events=str(log),
            cache=cache,
            user="user_id",
            item="item_id",
            time="time",
            tasks={"click": "click"},
            features={"user": {"user_id": {}}, "item": {"item_id": {}}, "outcome": outcomes},
            histories={"history": {}},
        )

        def measure_round() -> tuple[float, float]:
            ours = measure_seconds(prepare, config)
            shutil.rmtree(cache)
            return ours, measure_seconds(lambda: polars.read_csv(log).sort("user_id", "time"))

        _, *rounds = (measure_round() for _ in range(6))
        return Result(*map(statistics.median, zip(*rounds, strict=True)), "s")


ROWS: dict[str, Callable[[], Result]] = {"prepare": measure_prepare}
