"""A simulated log with a file for each day, to which new users and items keep arriving."""

import contextlib
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from torchrec_ext.config.loading import load_config
from torchrec_ext.data.store import Store
from torchrec_ext.training.run import train

START, DAY, ROWS_PER_DAY = 1_700_006_400, 86_400, 400
CONFIG = """
data:
  root: .
  events: day-*.parquet
  items: items.parquet
  user: user
  item: item
  time: time
  request: request
  keep: {column: source, not_one_of: [bot]}
  tasks: {click: click}
  split: {validation: 0.15, test: 0.25}
  features:
    dim: 4
    user: {user: {}, user_rate: {kind: mean, task: click}}
    item:
      item: {min_count: 2}
      tags: {separator: "|"}
      vector: {kind: vector}
      item_rate: {kind: mean, task: click}
    context: {battery: {kind: numeric}, hour: {kind: numeric, buckets: 4}}
    outcome: {click: {}, recency: {kind: recency}}
  histories: {clicks: {where: click}}
model:
  interests: {long: {kind: twin, heads: 1, top_k: 4}}
  mlp: {hidden: [8]}
train: {epochs: 1, batch_size: 64, lr: 0.02, table_lr: 0.1}
"""


def write_day(directory: Path, day: int) -> Path:
    """Writes a day of requests with two rows each, and the items that exist by then."""
    random, item_count = np.random.default_rng(day), 20 + 10 * day
    requests = np.arange(ROWS_PER_DAY) // 2
    items = (random.integers(item_count, size=ROWS_PER_DAY // 2)[requests]) // 2 * 2
    items += np.arange(ROWS_PER_DAY) % 2
    seconds = requests * 400 + np.arange(ROWS_PER_DAY) % 2
    events = {
        "user": random.integers(15 + 5 * day, size=ROWS_PER_DAY // 2)[requests],
        "item": items,
        "time": START + day * DAY + seconds,
        "request": day * ROWS_PER_DAY + requests,
        "source": np.where(requests % 50 == 7, "bot", "app"),
        "battery": random.random(ROWS_PER_DAY) + day,
        "hour": seconds / 3600 + day,
        "click": random.random(ROWS_PER_DAY) < np.where(items % 3, 0.25, 0.75),
    }
    catalogue = {
        "item": np.arange(item_count),
        "tags": [f"group{item % 3}|decade{item // 10}" for item in range(item_count)],
        "vector": [np.random.default_rng(item).random(3) for item in range(item_count)],
    }
    directory.mkdir(exist_ok=True)
    (directory / "config.yaml").write_text(CONFIG)
    pq.write_table(pa.table(catalogue), directory / "items.parquet")
    pq.write_table(pa.table(events), path := directory / f"day-{day}.parquet")
    return path


def skip_report():
    """Drawing a report takes longer than training on this log."""
    return mock.patch("torchrec_ext.reporting.results.write_report")


def train_run(directory, name, *overrides, has_report=False, **options):
    """Trains on the days in ``directory``, and returns the run's directory there."""
    with contextlib.nullcontext() if has_report else skip_report():
        train(load_config(directory / "config.yaml", overrides), directory / name, **options)
    return directory / name


def open_store(run):
    return Store(run / "store", load_config(run / "config.yaml").data)


def list_rows(store, *splits):
    """Returns the raw user, item and time of each row of ``splits``, as a set."""
    rows = np.concatenate([store.get_split(split)[0] for split in splits])
    return set(zip(*store.get_raw_rows(rows).to_pydict().values(), strict=True))
