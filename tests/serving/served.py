"""Tiny runs with their exports, and the raw logs that they were trained on."""

import csv
import functools
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.runs import build_tiny_config
from torchrec_ext import Scorer
from torchrec_ext.config.run import Config
from torchrec_ext.data.inputs import Inputs
from torchrec_ext.serving.export import export
from torchrec_ext.training.run import train

START, HOUR = 1_700_000_000, 3600
SIMULATED = {
    "twin": ("twin", "model.interests.twin.top_k=20", "model.adaf2m2=true"),
    "bst": ("bst",),
    "dmt": ("dmt",),
    "autoint": ("autoint",),
    "towers": ("towers",),
}


@dataclass(frozen=True)
class Served:
    config: Config
    run: Path
    export: Path

    @functools.cached_property
    def scorer(self):
        return Scorer.load(self.export)

    @functools.cached_property
    def log_file(self):
        return Inputs(self.config.data).readers["event"].files[0]

    @functools.cached_property
    def log(self):
        return pq.read_table(self.log_file).to_pylist()

    @functools.cached_property
    def predictions(self):
        return pq.read_table(self.run / "predictions.parquet")

    @functools.cached_property
    def test_rows(self):
        """The log's rows, in the order of predictions.parquet."""
        key = self.config.data.user, self.config.data.item, self.config.data.time
        rows = {tuple(row[column] for column in key): row for row in self.log}
        return [rows[tuple(row.values())] for row in self.predictions.select(key).to_pylist()]

    def history(self, user):
        return [row for row in self.log if row[self.config.data.user] == user]

    def get_trainer_scores(self):
        return get_scores(self.predictions)


def get_scores(table):
    return np.column_stack([table[name] for name in table.column_names if name.startswith("score")])


def write_rows(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
        return path
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def train_and_export(name, directory):
    if name == "shop":
        config = build_shop_config(directory)
    else:
        config = build_tiny_config(*SIMULATED[name], "data.simulator.users=16")
    train(config, directory / "run")
    export(directory / "run", directory / "export")
    return Served(config, directory / "run", directory / "export")


def build_shop_config(directory):
    """A log with every kind of feature: bags, hashes, nulls, ties, filters and aggregates."""
    generator = random.Random(0)
    # The log has unrelated columns named `time`, `tab` and `seconds`.
    items = [
        {
            "item": f"{n:03}",
            "tags": "|".join(generator.sample("abcde", n % 3)),
            "time": n % 4,
            "tab": n % 2,
            "seconds": n % 3,
        }
        for n in range(60)
    ]
    users = [{"user": f"u{n}", "city": ["Oslo", "東京", None][n % 3]} for n in range(11)]
    log = [
        {
            "user": f"u{user}",
            "item": f"{item:03}",
            "time": START + HOUR * hour,
            "brand": f"b{item % 5}",
            "price": item + hour / 100,
            "plan": generator.choice(["free", "paid", None]),
            "tab": generator.choice(["home", "search", None]),
            "seconds": generator.choice([None, generator.random() * 60]),
            "bot": int(generator.random() < 0.05),
            "click": (click := int(generator.random() < 0.2 + item % 5 / 8)),
            "buy": int(click and generator.random() < 0.5),
        }
        for user in range(12)
        for hour in generator.sample(range(400), 40)
        for item in generator.sample(range(64), generator.randint(1, 4))
    ]
    generator.shuffle(log)
    features = {
        "dim": 8,
        "user": {
            "user": {},
            "city": {},
            "plan": {},
            "rate": {"kind": "mean", "task": "click"},
            "days": {"kind": "active_days", "days": 3},
        },
        "item": {
            "item": {"min_count": 18},
            "brand": {"hash": 16, "dim": 4},
            "tags": {"separator": "|"},
            "shelf": {"column": "tab"},
            "length": {"column": "seconds"},
            "listed": {"column": "time"},
            "price": {"kind": "numeric"},
            "views": {"kind": "count"},
            "brand_rate": {"kind": "mean", "task": "buy", "by": "brand"},
        },
        "context": {
            "tab": {},
            "request_time": {"kind": "numeric", "column": "time"},
            "seen": {"kind": "count", "by": ["user", "item"]},
            "tab_clicks": {"kind": "sum", "task": "click", "by": ["user", "tab"]},
            "tag_rate": {"kind": "mean", "task": "click", "by": ["user", "tags"]},
        },
        "outcome": {"click": {}, "seconds": {"kind": "numeric"}, "age": {"kind": "recency"}},
    }
    data = {
        "root": directory,
        "events": str(write_rows(directory / "events.parquet", log)),
        "users": write_rows(directory / "users.csv", users).name,
        "items": write_rows(directory / "items.csv", items).name,
        "user": "user",
        "item": "item",
        "time": "time",
        "keep": {"column": "bot", "one_of": [0]},
        "tasks": {"click": "click", "buy": "buy"},
        "features": features,
        "histories": {"all": {"max_length": 60}, "buys": {"where": "buy", "within": 100 * HOUR}},
    }
    interests = {
        "twin": {"kind": "twin", "history": "all", "top_k": 8},
        "latest": {"kind": "recent", "history": "buys", "length": 3},
    }
    model = {"interests": interests, "mlp": {"hidden": [16]}, "serving_weights": {"buy": 3}}
    return Config(data=data, model=model, train={"epochs": 2, "batch_size": 256, "lr": 0.02})
