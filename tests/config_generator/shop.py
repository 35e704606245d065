"""A simulated shop's log, with unusual column names. Each shopper prefers one aisle."""

import csv

import numpy as np

from torchrec_ext.config.loading import load_config
from torchrec_ext.config_generator.command import init

ROLES = {"user": "Shopper ID", "item": "sku", "time": "seen at"}
AISLES = ["果物", "Bäckerei", "<b>toys</b>", "$5 $hop"]


def write_csv(path, columns):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return path


def shop(rows=3000, shoppers=40, products=120):
    """Returns the log, the shoppers and the products, as columns."""
    generator = np.random.default_rng(0)
    shopper, product = (
        generator.integers(shoppers, size=rows),
        generator.integers(products, size=rows),
    )
    bought = generator.random(rows) < np.where(shopper % 4 == product % 4, 0.85, 0.1)
    seconds = generator.permutation(20 * 86_400)[:rows]
    log = {
        "Shopper ID": [f"{number:05}" for number in shopper],
        "sku": [f"p{number}" for number in product],
        "seen at": np.datetime64("2024-03-01T00:00:00") + seconds,
        "bought?": bought,
        "rated.5": (bought & (generator.random(rows) < 0.5)).astype(int),
        "dwell (s)": np.round(generator.exponential(5 + 20 * bought), 2),
        "device": generator.choice(["phone", "web"], rows),
        "event_id": np.arange(rows),
    }
    people = {
        "Shopper ID": [f"{number:05}" for number in range(shoppers)],
        "type": generator.choice(["new", "regular", ""], shoppers),
    }
    goods = {
        "sku": [f"p{number}" for number in range(products)],
        "売り場": [AISLES[number % 4] for number in range(products)],
        "tags": [
            "|".join(generator.choice(list("abcde"), 2, replace=False)) for _ in range(products)
        ],
        "price": np.round(generator.lognormal(2, 1, products), 2),
        "title": [f"A rather fine thing {number}" for number in range(products)],
    }
    return log, people, goods


def init_shop(directory, log=None, *, labels=("bought?",), context=("device",), **options):
    """Writes the shop's files, with ``log`` if given, and returns the config that init makes."""
    default_log, people, goods = shop()
    init(
        write_csv(directory / "log.csv", log or default_log),
        directory / "shop.yaml",
        **ROLES,
        labels=labels,
        context=context,
        users=write_csv(directory / "people.csv", people),
        items=write_csv(directory / "goods.csv", goods),
        **options,
    )
    return load_config(directory / "shop.yaml")
