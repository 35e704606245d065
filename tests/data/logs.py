"""Small logs for the data tests, and batches as plain lists."""

import csv
from itertools import accumulate, pairwise

from torchrec_ext.config.data import DataConfig
from torchrec_ext.data.batches import Batches

START = 1_700_000_000
DAY = 86_400


def log_rows(count=40):
    """Returns rows an hour apart, whose labels alternate."""
    return [
        {"user": f"u{n % 3}", "item": f"i{n % 7}", "time": START + 3600 * n, "click": n % 2}
        for n in range(count)
    ]


def write_csv(path, rows, **options):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), **options)
        writer.writeheader()
        writer.writerows(rows)


def make_config(directory, rows=None, **settings):
    """Returns a config over ``directory/events.csv``, which is written if ``rows`` is given."""
    if rows is not None:
        write_csv(directory / "events.csv", rows)
    defaults = {
        "root": directory,
        "cache": directory / "cache",
        "events": "events.csv",
        "user": "user",
        "item": "item",
        "time": "time",
        "tasks": {"click": "click"},
        "features": {"user": {"user": {}}, "item": {"item": {}}, "outcome": {"click": {}}},
        "histories": {"all": {}},
    }
    return DataConfig(**defaults | settings)


def split_by_lengths(values, lengths):
    return [values[a:b] for a, b in pairwise(accumulate(lengths, initial=0))]


def unpack_kjt(features):
    """Returns each key of a KeyedJaggedTensor as a list of lists."""
    parts = {} if features is None else {key: features[key] for key in features.keys()}  # noqa: SIM118
    return {
        key: split_by_lengths(p.values().tolist(), p.lengths().tolist()) for key, p in parts.items()
    }


def unpack_batch(batch, schema):
    """Returns each candidate's model inputs, keyed by feature or sequence key."""
    counts = batch.candidates.tolist()
    multi_valued = {f.name for f in schema.items + schema.cross if f.multi_valued}
    lengths = {"target": counts}
    per_request = {}
    sequences = unpack_kjt(batch.items) | unpack_kjt(batch.cross)
    for key, values in sorted(sequences.items(), key=lambda e: e[0].split("__")[1] in multi_valued):
        sequence, feature = key.split("__")
        if feature in multi_valued:
            values = split_by_lengths(values, lengths[sequence])
        lengths.setdefault(sequence, [len(request) for request in values])
        per_request[key] = values
    for name, gaps in batch.time_gaps.items():
        per_request[f"{name}__gaps"] = split_by_lengths(gaps.tolist(), lengths[name])

    columns = unpack_kjt(batch.fields) | unpack_kjt(batch.bias)
    columns |= {n.name: batch.numbers[:, i].tolist() for i, n in enumerate(schema.numbers)}
    for key, values in per_request.items():
        if key.startswith("target__"):
            columns[key] = [value for request in values for value in request]
        else:
            columns[key] = [
                v for v, count in zip(values, counts, strict=True) for _ in range(count)
            ]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def load_examples(store, *splits):
    """Returns the examples of some splits, or of all, by time. ``raw`` identifies the row."""
    actual = []
    for split in splits or ("train", "validation", "test"):
        for step in Batches(store, split, 16, bias=True).iterate():
            raws = zip(*store.get_raw_rows(step.rows).to_pydict().values(), strict=True)
            inputs = unpack_batch(step.batch, store.schema)
            for example, raw, labels in zip(inputs, raws, step.batch.labels.tolist(), strict=True):
                actual.append(example | {"raw": raw, "labels": labels, "split": split})
    return sorted(actual, key=lambda example: example["raw"][::-1])
