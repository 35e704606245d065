import numpy as np
import pyarrow as pa
import pytest
from pydantic import ValidationError

from tests.data.logs import load_examples, log_rows, make_config
from torchrec_ext.data.encoders import Scaler
from torchrec_ext.data.features import Features
from torchrec_ext.data.prepare import prepare

PLAIN = {
    "user": None,
    "item": None,
    "time": None,
    "features": {"context": {"item": {}}},
    "histories": {},
}


def test_last_rows_are_held_out_and_keep_their_input_indices(tmp_path):
    keep = {"column": "user", "not_one_of": ["u0"]}
    store = prepare(make_config(tmp_path, log_rows(60), **PLAIN, keep=keep))
    examples = load_examples(store)
    assert [e["raw"] for e in examples] == [(index,) for index in range(60) if index % 3]
    assert [e["labels"] for e in examples] == [[index % 2] for index in range(60) if index % 3]
    assert [e["split"] for e in examples] == ["train"] * 32 + ["validation"] * 4 + ["test"] * 4


@pytest.mark.parametrize(
    ("roles", "group_count", "columns"),
    [
        ({"time": "time"}, 80, ["time"]),
        ({"request": "page"}, 20, []),
        ({"user": "user", "item": "item"}, 3, ["user", "item"]),
    ],
)
def test_rows_are_grouped_by_user_or_else_by_request(tmp_path, roles, group_count, columns):
    rows = [row | {"page": n // 4, "time": n // 2} for n, row in enumerate(log_rows(80))]
    store = prepare(make_config(tmp_path, rows, **PLAIN | roles))
    assert len(set(store.get_user_codes(np.arange(80)))) == group_count
    assert store.get_raw_rows(np.arange(2)).column_names == ["row_index", *columns]


def test_log_squared_is_the_transform_of_autoint(tmp_path):
    numbers = np.array([-1, 0, 2, 3, 1000, np.nan])
    transformed = np.array([-1, 0, 2, np.log(3) ** 2, np.log(1000) ** 2])
    expected = [*(transformed - transformed.mean()) / transformed.std(), 0]
    scaler = Scaler.fit(numbers, "log_squared")
    assert scaler.encode(numbers).values == pytest.approx(expected, abs=1e-6)

    features = {"context": {"time": {"kind": "numeric", "scale": "log_squared"}}}
    store = prepare(make_config(tmp_path, log_rows(), **PLAIN | {"features": features}))
    assert Features.load(store.path / "features", store.config).encoders["time"].log_squared
    assert store.features.encode("time", pa.array([None], pa.float64())).values == [0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"features": {"user": {"user": {}}}}, "data.user is not set"),
        ({"items": "items.csv"}, "data.item is not set"),
        ({"split": {"by": "user"}}, "data.user is not set"),
        ({"split": {"validation_from": 1, "test_from": 2}}, "data.time or split.column"),
        ({"features": {"context": {"n": {"kind": "count", "by": "item"}}}}, "'n' is computed"),
        ({"features": {"outcome": {"click": {}}}}, "'click' is in no history"),
        ({"tasks": {}, "implicit": {}}, "implicit needs user"),
    ],
)
def test_settings_that_need_a_missing_column_are_rejected(tmp_path, settings, message):
    with pytest.raises(ValidationError, match=message):
        make_config(tmp_path, **PLAIN | settings)
