import logging
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest
from pydantic import ValidationError

from tests.data.logs import DAY, START, load_examples, log_rows, make_config
from torchrec_ext.config.data import DataConfig
from torchrec_ext.data.prepare import prepare
from torchrec_ext.data.splits import SPLITS
from torchrec_ext.errors import UserError


def get_split_sizes(store):
    return [store.get_row_count(split) for split in SPLITS]


@pytest.mark.parametrize("by", ["time", "user"])
def test_split_fractions_count_strictly_earlier_rows(tmp_path, by):
    rows = [row | {"time": START + n // 7} for n, row in enumerate(log_rows(150))]
    actual = load_examples(prepare(make_config(tmp_path, rows, split={"by": by})))
    assert len(actual) == len(rows)
    for example in actual:
        user, _, time = example["raw"]
        peers = [row["time"] for row in rows if by == "time" or row["user"] == user]
        fraction = sum(other < time for other in peers) / len(peers)
        assert example["split"] == SPLITS[(fraction >= 0.8) + (fraction >= 0.9)]


def test_random_split_follows_its_seed_and_not_the_files_order(tmp_path):
    def get_test_rows(rows, seed):
        store = prepare(make_config(tmp_path, rows, split={"by": "random", "seed": seed}))
        assert get_split_sizes(store) == [160, 20, 20]
        return [example["raw"] for example in load_examples(store, "test")]

    rows = [row | {"time": START + n // 7} for n, row in enumerate(log_rows(200))]
    assert get_test_rows(rows, 0) == get_test_rows(rows[::-1], 0) != get_test_rows(rows, 1)


@pytest.mark.parametrize(
    "split",
    [
        {"column": "day", "validation_from": 20231120, "test_from": 20231122},
        {"column": "day", "validation_from": date(2023, 11, 20), "test_from": "2023-11-22"},
        {"validation_from": "2023-11-20", "test_from": "2023-11-22T02:00:00+02:00"},
    ],
)
def test_thresholds(tmp_path, split):
    rows = [
        row | {"time": START + n // 4 * DAY, "day": 20231114 + n // 4}
        for n, row in enumerate(log_rows())
    ]
    config = make_config(tmp_path, rows, split=split)
    assert DataConfig(**config.model_dump(mode="json")) == config
    assert get_split_sizes(prepare(config)) == [24, 8, 8]


def test_conditions_and_the_count_of_omitted_rows(tmp_path, caplog):
    caplog.set_level(logging.INFO, "torchrec_ext")
    rows = [row | {"stars": [1, 3, 5.0, "", 4][n % 5]} for n, row in enumerate(log_rows(100))]
    tasks = {"top": {"column": "stars", "one_of": [5]}, "low": {"column": "stars", "at_most": 1}}
    keep = {"column": "stars", "not_one_of": [3, None]}
    rows.append(dict.fromkeys(rows[0], ""))
    store = prepare(make_config(tmp_path, rows, tasks=tasks, keep=keep))
    assert Counter(tuple(e["labels"]) for e in load_examples(store)) == {
        (0, 1): 20,
        (1, 0): 20,
        (0, 0): 20,
    }
    assert store.notes == ["1 rows dropped as blank", "40 rows dropped by data.keep"]
    assert store.notes[1] in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"split": {"validation_from": 2 * START, "test_from": 3 * START}},
            "validation .* no rows",
        ),
        ({"split": {"test": 0.025}}, "column 'click': all 1 rows of the test split .* label 1"),
        ({"keep": {"column": "user", "one_of": ["nobody"]}}, "no row passes data.keep"),
    ],
)
def test_split_that_cant_be_used_is_named(tmp_path, settings, message):
    with pytest.raises(UserError, match=rf"events\.csv: .*{message}"):
        prepare(make_config(tmp_path, log_rows(), **settings))


def test_store_is_reused_only_for_same_files_and_settings(tmp_path):
    rows = log_rows()
    first = prepare(make_config(tmp_path, rows))
    features = {"user": {"user": {"dim": 4}}, "item": {"item": {}}, "outcome": {"click": {}}}
    same = prepare(make_config(tmp_path, features=features, histories={"last": {"max_length": 1}}))
    assert same.path == first.path
    assert same.schema.fields[0].dim == 4
    assert same.schema.histories == {"last": 29 / 32}

    features["item"]["item"] = {"min_count": 5}
    assert prepare(make_config(tmp_path, features=features)).path != first.path
    assert prepare(make_config(tmp_path, histories={"all": {"where": "click"}})).path != first.path

    # Another file of the same size and date.
    before = (tmp_path / "events.csv").stat()
    rows[0]["click"] = 1
    config = make_config(tmp_path, rows)
    os.utime(tmp_path / "events.csv", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load_examples(prepare(config))[0]["labels"] == [1]


def test_concurrent_callers_prepare_once(tmp_path, caplog):
    caplog.set_level(logging.INFO, "torchrec_ext")
    with ThreadPoolExecutor(3) as pool:
        stores = list(pool.map(prepare, [make_config(tmp_path, log_rows())] * 3))
    assert [get_split_sizes(store) for store in stores] == [[32, 4, 4]] * 3
    assert caplog.text.count("Preparing") == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"features": {"user": {"a": {}}, "item": {"a": {}}}}, "two features are named 'a'"),
        ({"features": {"item": {"a": {"kind": "recency"}}}}, "belongs under outcome"),
        ({"features": {"user": {"a": {"kind": "count", "by": ["user", "x"]}}}}, "under context"),
        ({"features": {"user": {"a": {"kind": "mean", "task": "buy"}}}}, "must be one of click"),
        ({"features": {"item": {"item": None}}}, "histories need a single-valued item feature"),
        ({"features": {"item": {"a": {"buckets": 4}}}}, "buckets"),
        ({"bias": {"neighbours": {"feature": "user"}}}, "categorical item feature"),
        ({"features": {"dim": 4_000_000_000, "item": {"item": {}}}}, "less than or equal to 16384"),
        ({"simulator": {"users": 10**10}}, "must be at most"),
        ({"time_zone": "Mars/Olympus"}, "unknown time zone"),
        ({"split": {"test_from": 5}}, "thresholds need"),
    ],
)
def test_invalid_settings_are_rejected(tmp_path, settings, message):
    with pytest.raises(ValidationError, match=message):
        make_config(tmp_path, **settings)
