"""Contract 4 for requests whose rows are logged at different times."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.logs import START, load_examples, log_rows, make_config
from torchrec_ext.data.ordering import align_request_times, sort_stably
from torchrec_ext.data.prepare import prepare
from torchrec_ext.errors import UserError

SETTINGS = {
    "request": "request",
    "split": {"validation_from": START + 21, "test_from": START + 31},
    "features": {
        "user": {"clicks": {"kind": "sum", "task": "click"}, "days": {"kind": "active_days"}},
        "item": {"item": {}, "rate": {"kind": "mean", "task": "click"}},
        "context": {"time": {"kind": "numeric"}},
        "outcome": {"click": {}, "recency": {"kind": "recency"}},
    },
}


@settings(max_examples=4)
@given(st.lists(st.integers(0, 9), min_size=40, max_size=40))
def test_delayed_rows_get_the_inputs_of_their_requests_first_row(tmp_path_factory, delays):
    # Users share request IDs, and a delayed row may follow later requests.
    rows = [
        {"user": n % 2, "item": (n + k) % 5, "time": START + n, "click": k, "request": n // 2}
        for n in range(40)
        for k in (0, 1)
    ]
    delayed = [
        row | {"time": row["time"] + row["click"] * delays[n // 2]} for n, row in enumerate(rows)
    ]

    def load_inputs(rows):
        store = prepare(make_config(tmp_path_factory.mktemp("log"), rows, **SETTINGS))
        examples = load_examples(store)
        raw_rows = sorted(example.pop("raw") for example in examples)
        assert raw_rows == sorted((row["user"], row["item"], row["time"]) for row in rows)
        return sorted(examples, key=lambda example: (example["time"], example["labels"]))

    assert load_inputs(delayed[::-1]) == load_inputs(rows)


@given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 3), st.integers(-9, 9))))
def test_request_time_is_the_minimum_of_its_rows(rows):
    expected = [
        min(t for u, r, t in rows if (u, r) == (user, request)) if request else time
        for user, request, time in rows
    ]
    users, requests, times = np.array(rows, np.int64).reshape(-1, 3).T.copy()
    assert align_request_times(users, requests << 40, times).tolist() == expected


@given(st.lists(st.sampled_from([-(2**63), -1, 0, 1, 2, 2**63 - 2, 2**63 - 1])))
def test_sort_is_stable_over_the_int64_range(keys):
    indices, sorted_keys = sort_stably(np.array(keys, np.int64))
    assert indices.tolist() == sorted(range(len(keys)), key=keys.__getitem__)
    assert sorted_keys.tolist() == sorted(keys)


def test_aggregate_key_must_be_declared_as_known_before_the_event(tmp_path):
    rows = [row | {"exit_type": n % 5} for n, row in enumerate(log_rows())]
    rate = {"kind": "mean", "task": "click", "by": ["user", "exit_type"]}
    features = {"item": {"item": {}}, "context": {"rate": rate}}
    prepare(make_config(tmp_path, rows, features=features, allow_leakage="exit_type"))
    for outcomes in {}, {"exit_type": {}}:
        with pytest.raises(UserError, match=r"rate is grouped by the log's column 'exit_type'"):
            prepare(make_config(tmp_path, features=features | {"outcome": outcomes}))
    features["context"]["exit_type"] = {}
    assert "rate" in prepare(make_config(tmp_path, features=features)).features.encoders


def test_bursts_need_request_ids_unless_allowed(tmp_path):
    rows = [
        row | {"time": 1000 * row["time"] + k, "click": k, "request": n, "partial": n % 2 * n or ""}
        for n, row in enumerate(log_rows(60))
        for k in (0, 1)
    ]
    with pytest.raises(UserError, match=r"50% of the rows .*--request.*'time' to data\.allow_"):
        prepare(make_config(tmp_path, rows))
    with pytest.raises(UserError, match=r"25% of the rows .*Fill in their request IDs"):
        prepare(make_config(tmp_path, request="partial"))
    for options, request_count in ({"request": "request"}, 60), ({"allow_leakage": "time"}, 120):
        assert (
            len(np.unique(prepare(make_config(tmp_path, **options)).events.times)) == request_count
        )
