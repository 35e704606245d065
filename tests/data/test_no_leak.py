"""Contract 4: an example's inputs come from strictly earlier events and the training split."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.logs import DAY, START, load_examples, make_config
from torchrec_ext.batch import ABSENT, UNKNOWN
from torchrec_ext.data.prepare import prepare

VALIDATION, TEST = START + 4 * DAY, START + 5 * DAY
SETTINGS = {
    "split": {"validation_from": VALIDATION, "test_from": TEST},
    "max_candidates": 3,
    "allow_leakage": "tab",
    "features": {
        "user": {
            "user": {},
            "events": {"kind": "count"},
            "days": {"kind": "active_days", "days": 3},
        },
        "item": {
            "item": {},
            "tags": {"separator": "|"},
            "item_rate": {"kind": "mean", "task": "click", "smoothing": 2},
        },
        "context": {
            "price": {"kind": "numeric"},
            "tab_clicks": {"kind": "sum", "task": "click", "by": ["user", "tab"]},
        },
        "outcome": {"click": {}, "watch": {"kind": "numeric"}, "recency": {"kind": "recency"}},
    },
    "histories": {"all": {}, "clicks": {"where": "click", "max_length": 2, "within": 2 * DAY}},
}


def build_event(user, item, time, click, tab="a", number=1):
    tags = "|".join("xyzw"[: item % 4])
    row = {"user": user, "item": item, "time": time, "click": click, "tab": tab, "tags": tags}
    return row | {"price": number, "watch": number}


def draw_events(first, last):
    # Few times, so that many events are simultaneous or exactly at the edge of a window.
    times = st.integers(first, last).map(lambda half_days: START + half_days * DAY // 2)
    ids, tabs = (st.integers(0, 2), st.integers(0, 5)), st.sampled_from(["a", "b", ""])
    one = st.builds(build_event, *ids, times, st.integers(0, 1), tabs, st.integers(0, 9))
    return st.lists(one, min_size=8, max_size=40, unique_by=get_row_key)


def get_row_key(row):
    return row["user"], row["item"], row["time"]


# Every split needs both labels.
LABEL_COVERAGE_ROWS = [
    build_event(9, 8 + n, time, n) for time in (START, VALIDATION, TEST) for n in (0, 1)
]


def compute_zscores(values, is_train):
    values = np.array(values, float)
    training = values[is_train]
    return (values - training.mean()) / (training.std() if np.ptp(training) else 1)


@settings(max_examples=12)
@given(draw_events(0, 11))
def test_inputs_match_a_brute_force_reference(tmp_path_factory, rows):
    rows = rows + LABEL_COVERAGE_ROWS
    store = prepare(make_config(tmp_path_factory.mktemp("log"), rows, **SETTINGS))
    actual = load_examples(store)
    rows.sort(key=lambda row: get_row_key(row)[::-1])
    assert [example["raw"] for example in actual] == [get_row_key(row) for row in rows]

    is_train = np.array([row["time"] < VALIDATION for row in rows])
    training = [row for row in rows if row["time"] < VALIDATION]
    vocabulary = store.features.encoders["item"].vocabulary.to_pylist()
    assert set(vocabulary) == {str(row["item"]) for row in training}
    ids = {int(item): 2 + position for position, item in enumerate(vocabulary)}
    clicks = store.features.encoders["click"].vocabulary.to_pylist()
    rate = np.mean([row["click"] for row in training])
    aggregates = {name: [] for name in ("events", "days", "item_rate", "tab_clicks", "price")}
    activity = {}
    for row, example in zip(rows, actual, strict=True):
        now = row["time"]
        earlier = [other for other in rows if other["time"] < now]
        user_events = [other for other in earlier if other["user"] == row["user"]]
        gaps = [now - other["time"] for other in user_events]
        assert example["labels"] == [row["click"]]
        assert example["target__item"] == ids.get(row["item"], UNKNOWN)
        assert (example["target__tags"] == [ABSENT]) == (row["tags"] == "")
        assert example["all__gaps"] == gaps
        assert example["all__recency"] == [2 + gap.bit_length() for gap in gaps]
        history = zip(
            *(example[f"all__{k}"] for k in ("gaps", "item", "click", "tags")), strict=True
        )
        assert sorted((g, i, clicks[c - 2], len(t)) for g, i, c, t in history) == sorted(
            (gap, ids.get(o["item"], UNKNOWN), str(o["click"]), max(1, o["item"] % 4))
            for gap, o in zip(gaps, user_events, strict=True)
        )
        clicked = [
            gap for gap, o in zip(gaps, user_events, strict=True) if o["click"] and gap <= 2 * DAY
        ]
        assert example["clicks__gaps"] == clicked[-2:]

        on_item = [other["click"] for other in earlier if other["item"] == row["item"]]
        on_tab = [other["click"] for other in user_events if other["tab"] == row["tab"] != ""]
        days = {other["time"] // DAY for other in user_events}
        aggregates["events"].append(np.log1p(len(user_events)))
        aggregates["days"].append(sum(day > now // DAY - 3 for day in days))
        aggregates["item_rate"].append((sum(on_item) + 2 * rate) / (len(on_item) + 2))
        aggregates["tab_clicks"].append(np.log1p(sum(on_tab)))
        aggregates["price"].append(row["price"])
        activity[get_row_key(row)] = (len(user_events), len(on_item))
    for name, values in aggregates.items():
        assert [e[name] for e in actual] == pytest.approx(
            compute_zscores(values, is_train), abs=1e-4
        ), name
    everything = np.arange(len(rows))
    raws = zip(*store.get_raw_rows(everything).to_pydict().values(), strict=True)
    assert list(zip(*store.count_earlier_events(everything), strict=True)) == [
        activity[raw] for raw in raws
    ]


@settings(max_examples=6)
@given(draw_events(0, 9), draw_events(9, 11), draw_events(9, 11))
def test_inputs_are_independent_of_later_and_simultaneous_events(
    tmp_path_factory, past, future, other_future
):
    past_keys = {get_row_key(row) for row in past}

    def collect_inputs(past, future):
        rows = (
            past
            + [row for row in future if get_row_key(row) not in past_keys]
            + LABEL_COVERAGE_ROWS
        )
        store = prepare(make_config(tmp_path_factory.mktemp("log"), rows, **SETTINGS))
        return [
            example | {"labels": None}
            for example in load_examples(store)
            if example["raw"] in past_keys
        ]

    # The last examples' own outcomes change too.
    last = START + 9 * DAY // 2
    changed = [r | {"click": 1 - r["click"], "watch": 99} if r["time"] == last else r for r in past]
    assert collect_inputs(past, future) == collect_inputs(changed, other_future)
