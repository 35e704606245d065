"""A simulated log of purchases, in which a user prefers the items of one category."""

import numpy as np

from tests.data.logs import START, make_config, write_csv

USER_COUNT, ITEM_COUNT, CATEGORY_COUNT = 24, 40, 4


def simulate_purchases(row_count):
    """Returns rows in time order. A request has one or two, and low item numbers are popular."""
    generator, rows = np.random.default_rng(0), []
    while len(rows) < row_count:
        user, time = int(generator.integers(USER_COUNT)), START + 600 * len(rows)
        device = str(generator.choice(["phone", "laptop"]))
        numbers = np.arange(ITEM_COUNT)
        odds = np.where((numbers - user) % CATEGORY_COUNT, 1, 30) / (8 + numbers)
        size = generator.integers(1, 3)
        for item in generator.choice(numbers, size, replace=False, p=odds / odds.sum()).tolist():
            attributes = {"category": f"c{item % CATEGORY_COUNT}", "price": 1.5 * item}
            keys = {"user": f"u{user}", "item": f"i{item}", "time": time}
            rows.append(keys | {"device": device} | attributes)
    return rows


def write_items(directory):
    """Writes ``items.csv``, whose last item has no row in the log."""
    items = [{"item": f"i{n}", "topic": f"t{n % CATEGORY_COUNT}"} for n in range(ITEM_COUNT + 1)]
    write_csv(directory / "items.csv", items)


def make_implicit_config(directory, rows, **settings):
    features = {"user": {"user": {}}, "item": {"item": {}}}
    defaults = {"tasks": {}, "implicit": {"negatives": 3}, "features": features}
    return make_config(directory, rows, **defaults | settings)
