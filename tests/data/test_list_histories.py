import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from tests.data.logs import load_examples, make_config, unpack_batch, write_csv
from tests.data.tables import add_lists, simulate_log, write_lists
from torchrec_ext.config.histories import HistoryConfig
from torchrec_ext.data import reader
from torchrec_ext.data.batches import Batches
from torchrec_ext.data.list_parsing import parse_lists
from torchrec_ext.data.prepare import prepare
from torchrec_ext.data.timestamps import SECOND
from torchrec_ext.errors import UserError

LOG = simulate_log(100, user_count=6)
ROWS = add_lists(LOG)
FEATURES = {
    "user": {"user": {}},
    "item": {"item": {"min_count": 5}, "topic": {}},
    "outcome": {"click": {}, "recency": {"kind": "recency"}},
}
LIMITS = {"seen": {"max_length": 12}, "liked": {"within": 30 * 997}}
LISTS = {"lists": {"item": "seen_items"}, "order": "oldest_first", "separator": "^"}
FORMATS = {
    "python": (",", repr),
    "json": (",", json.dumps),
    "numpy": (",", lambda values: np.array2string(np.array(values), max_line_width=20)),
    "numpy scalars": (",", lambda values: repr(list(np.array(values)))),
    "spaces": (" ", lambda values: "  ".join(map(str, values))),
    "commas": (",", lambda values: ", ".join(map(str, values))),
    "parquet": (",", list),
}


def prepare_lists(directory, rows, features=None, history=None, **settings):
    write_lists(directory / "events.csv", rows)
    features, histories = features or {"item": {"item": {}}}, {"seen": LISTS | (history or {})}
    return prepare(make_config(directory, features=features, histories=histories, **settings))


def list_batches(store):
    steps = Batches(store, "train", 64, shuffle_seed=0).iterate()
    return [
        (step.batch.candidates.tolist(), unpack_batch(step.batch, store.schema))
        for step in (*steps, *Batches(store, "test", 64).iterate())
    ]


@pytest.fixture(scope="module")
def log_batches(tmp_path_factory):
    histories = LIMITS | {"liked": LIMITS["liked"] | {"where": "click"}}
    settings = {"features": FEATURES, "histories": histories, "bias": {"position": "position"}}
    return list_batches(prepare(make_config(tmp_path_factory.mktemp("log"), LOG, **settings)))


@pytest.mark.parametrize("form", ["parquet with times", "padded text with gaps", "item table"])
def test_lists_give_the_batches_of_the_event_log(tmp_path, monkeypatch, log_batches, form):
    monkeypatch.setattr(reader, "_LONG_CHUNK_ROWS", 128)
    columns, settings = ["item", "topic", "click"], {"bias": {"position": "position"}}
    options = {"order": "oldest_first", "separator": "^", "times": "{}_times"}
    if form == "parquet with times":
        pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "events.parquet")
        settings["events"] = "events.parquet"
    elif form == "padded text with gaps":
        options = {"order": "newest_first", "separator": " ", "padding": 0, "gaps": "{}_gaps"}
        write_lists(
            tmp_path / "events.csv", ROWS, lambda v: " ".join(map(str, [*v[::-1], *[0] * 50][:50]))
        )
    else:
        write_csv(tmp_path / "items.csv", [{"item": n, "topic": f"t{n % 3}"} for n in range(1, 41)])
        write_lists(tmp_path / "events.csv", ROWS)
        columns, settings["items"] = ["item", "click"], "items.csv"
    histories = {
        name: limits
        | {key: v.format(name) if isinstance(v, str) else v for key, v in options.items()}
        | {"lists": {column: f"{name}_{column}s" for column in columns}}
        for name, limits in LIMITS.items()
    }
    store = prepare(make_config(tmp_path, features=FEATURES, histories=histories, **settings))
    assert list_batches(store) == log_batches
    assert not store.leakage
    assert max(max(candidates) for candidates, _ in log_batches) == 2


@given(
    st.lists(st.lists(st.integers(0, 3), max_size=6), min_size=1, max_size=3),
    st.sampled_from(list(FORMATS)),
    st.sampled_from(["oldest_first", "newest_first"]),
)
def test_every_format_gives_the_same_events(item_lists, format_name, order):
    separator, format_list = FORMATS[format_name]
    columns = {
        "items": pa.array([format_list(items) for items in item_lists]),
        "topics": pa.array([format_list([f"t{n}" for n in items]) for items in item_lists]),
    }
    lists = {"item": "items", "topic": "topics"}
    spec = HistoryConfig(lists=lists, order=order, separator=separator, padding=0)
    actual = parse_lists(spec, "item", columns, None, np.arange(len(item_lists)))

    step = 1 if order == "oldest_first" else -1
    expected = [[n for n in items[::step] if n] for items in item_lists]
    assert actual.lengths.tolist() == list(map(len, expected))
    assert actual.values["item"].to_pylist() == [str(n) for items in expected for n in items]
    assert actual.values["topic"].to_pylist() == [f"t{n}" for items in expected for n in items]
    ranks = [rank for items in expected for rank in range(-len(items), 0)]
    assert (actual.times // SECOND).tolist() == ranks


def test_missing_attributes_and_text_padding_keep_their_positions():
    columns = {
        "items": pa.array(["a", "[PAD],b,c,[PAD]", None, "[PAD]"]),
        "topics": pa.array([None, "[PAD],,y,[PAD]", "", "[PAD]"]),
    }
    spec = HistoryConfig(
        lists={"item": "items", "topic": "topics"}, order="oldest_first", padding="[PAD]"
    )
    actual = parse_lists(spec, "item", columns, None, np.arange(4))
    assert actual.lengths.tolist() == [1, 2, 0, 0]
    assert actual.values["topic"].to_pylist() == ["", "", "y"]


def test_unequal_lists_name_their_row_in_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_LONG_CHUNK_ROWS", 128)
    rows = [*ROWS[:150], ROWS[150] | {"seen_items": [1, 2, 3], "seen_gaps": [2, 1]}]
    message = "events.csv: row 151: the list 'seen_gaps' has 2 elements and 'seen_items' has 3"
    with pytest.raises(UserError, match=message):
        prepare_lists(
            tmp_path, rows, history={"gaps": "seen_gaps"}, keep={"column": "item", "at_least": 2}
        )


@pytest.mark.parametrize(
    ("items", "gaps", "message"),
    [
        ("1^2", "1^2", "row 7: the list 'gaps' is not in the order oldest_first"),
        ("1", "-5", "column 'gaps': the value '-5' is not a number of seconds"),
        ("[1 ... 9]", "3^2^1", "NumPy's abbreviation"),
        ("1|2", "2|1", r"lacks the history's separator '\^'"),
    ],
)
def test_invalid_lists_are_rejected(items, gaps, message):
    columns = {"seen_items": pa.array([items]), "gaps": pa.array([gaps])}
    with pytest.raises(UserError, match=message):
        parse_lists(HistoryConfig(**LISTS, gaps="gaps"), "item", columns, None, np.array([7]))


def test_events_that_do_not_precede_their_request_are_dropped(tmp_path):
    rows = [
        row | {"seen_items": [1, 2, 3], "seen_times": [row["time"] + n for n in (-7, 0, 7)]}
        for row in LOG
    ]
    store = prepare_lists(tmp_path, rows, history={"times": "seen_times"})
    assert {tuple(example["seen__gaps"]) for example in load_examples(store)} == {(7,)}
    assert store.notes == ["400 events of seen_items dropped for not preceding their request"]


def test_rows_of_one_request_keep_their_own_lists(tmp_path):
    rows = [row | {"seen_items": [1] * (1 + index % 3)} for index, row in enumerate(LOG)]
    examples = load_examples(prepare_lists(tmp_path, rows))
    assert all(len(e["seen__item"]) == 1 + e["raw"][0] % 3 for e in examples)


@pytest.mark.parametrize("user", ["user", None])
def test_vocabulary_counts_users_of_training_lists(tmp_path, user):
    def add_items(index, row):
        items = ["one user"] * (row["user"] == "u0") + ["all users"] + ["late"] * (index >= 160)
        return row | {"seen_items": items}

    rows = [add_items(*entry) for entry in enumerate(LOG)]
    store = prepare_lists(tmp_path, rows, {"item": {"item": {"min_count": 2}}}, user=user)
    vocabulary = store.features.encoders["item"].vocabulary.to_pylist()
    assert [value for value in vocabulary if not value.isdigit()] == ["all users"]


def test_list_that_ends_with_its_own_positive_row_is_a_leak(tmp_path):
    rows = [row | {"seen_items": row["seen_items"] + [row["item"]] * row["click"]} for row in ROWS]
    assert "latest item is the row's own" in prepare_lists(tmp_path, rows).leakage["seen_items"]


def test_lists_may_all_be_empty(tmp_path):
    store = prepare_lists(tmp_path, [row | {"seen_items": []} for row in LOG])
    assert not any(example["seen__item"] for example in load_examples(store))


@pytest.mark.parametrize(
    ("history", "settings", "message"),
    [
        ({"order": None}, {}, "lists need an order"),
        (
            {"lists": {"topic": "seen_topics"}},
            {},
            "needs an entry for the column that is data.item",
        ),
        ({"lists": {"item": "a", "brand": "b"}}, {}, r"got \['brand'\]"),
        ({"times": "seen_times"}, {"time": None}, "times needs data.time"),
        ({"within": 60}, {}, "within needs times or gaps"),
    ],
)
def test_inconsistent_settings_are_rejected(tmp_path, history, settings, message):
    with pytest.raises(ValidationError, match=message):
        prepare_lists(tmp_path, ROWS[:1], history=history, **settings)
