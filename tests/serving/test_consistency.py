"""Contract 10: a request gets the trainer's score, however its values are typed or formatted."""

import json
import random
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from tests.serving.served import Served, write_rows
from torchrec_ext.config.run import Config
from torchrec_ext.data import reader
from torchrec_ext.errors import UserError
from torchrec_ext.serving.export import export
from torchrec_ext.serving.predict import predict
from torchrec_ext.training.run import train

ZONE = ZoneInfo("Asia/Shanghai")
SCHEMA = pa.schema(
    {
        "user": pa.binary(16),
        "item": pa.decimal128(38, 10),
        "time": pa.timestamp("ms"),
        "request": pa.int64(),
        "discount": pa.float32(),
        "weekend": pa.bool_(),
        "tags": pa.list_(pa.string()),
        "topic": pa.string(),
        "click": pa.bool_(),
    }
)
BOOLEAN_FORMATS = [bool, int, float, np.bool_, str, lambda value: "YES" if value else "no"]
# For each column, functions that convert the log's value to an equivalent one.
FORMATS = {
    "user": [
        bytes,
        lambda value: UUID(bytes=value),
        lambda value: str(UUID(bytes=value)),
        lambda value: str(UUID(bytes=value)).upper(),
    ],
    "item": [Decimal, int, float, np.int16, "{:f}".format, "{:.0f} ".format],
    "time": [
        lambda time: time,
        lambda time: time.replace(tzinfo=ZONE).astimezone(UTC),
        lambda time: time.replace(tzinfo=ZONE).isoformat(),
        datetime.isoformat,
        pd.Timestamp,
    ],
    "request": [int, float, str],
    "discount": [float, np.float32, "{:.1f}".format, lambda value: Decimal(f"{value:.2f}")],
    "weekend": BOOLEAN_FORMATS,
    "tags": [list, tuple, "|".join],
    "click": BOOLEAN_FORMATS,
}


def to_columns(records):
    return {name: [record[name] for record in records] for name in records[0]}


def to_polars(records):
    return pl.DataFrame(to_columns(records))


def to_categorical_frame(records):
    return pd.DataFrame(records, index=range(5, 5 + len(records))).astype({"weekend": "category"})


def round_trip_json(records):
    for record in records:
        record["user"] = UUID(bytes=user) if isinstance(user := record["user"], bytes) else user
    return json.loads(json.dumps(records, default=str))


CONTAINERS = [
    list,
    to_columns,
    pa.Table.from_pylist,
    pd.DataFrame,
    to_categorical_frame,
    lambda records: pd.DataFrame(records).convert_dtypes(),
    to_polars,
    round_trip_json,
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A run on a simulated log in UTC+8, whose requests' rows are logged 1 ms apart."""
    directory, generator, rows = tmp_path_factory.mktemp("typed"), random.Random(0), []
    for request in range(150):
        user, time = (
            UUID(int=0xABC0 + generator.randrange(6)),
            datetime(2024, 1, 1) + timedelta(hours=request),
        )
        clicked_position = generator.randrange(3)
        rows += [
            {
                "user": user.bytes,
                "item": Decimal(item),
                "time": time + timedelta(milliseconds=position),
                "request": request,
                "discount": generator.choice([0.1, 0.2, 0.7]),
                "weekend": time.weekday() > 4,
                "tags": generator.sample("abc", generator.randint(1, 2)),
                "topic": f"t{item % 3}",
                "click": position == clicked_position,
            }
            for position, item in enumerate(generator.sample(range(12), 3))
        ]
    pq.write_table(pa.Table.from_pylist(rows, SCHEMA), directory / "events.parquet")
    write_rows(directory / "items.csv", [{"item": n, "topic": f"t{n % 3}"} for n in range(12)])
    rates = {
        f"{column}_rate": {"kind": "mean", "task": "click", "by": ["user", column]}
        for column in ("discount", "weekend", "tags", "item")
    }
    features = {
        "dim": 4,
        "user": {"user": {}, "clicks": {"kind": "sum", "task": "click"}},
        "item": {"item": {}, "topic": {}},
        "context": {
            "discount": {"hash": 64},
            "weekend": {},
            "tags": {"separator": "|"},
            "level": {"kind": "numeric", "column": "discount", "boundaries": [0.2, 0.7]},
            **rates,
        },
        "outcome": {"click": {}, "recency": {"kind": "recency"}},
    }
    data = {
        **{"root": directory, "events": "events.parquet", "items": "items.csv"},
        **{role: role for role in ("user", "item", "time", "request")},
        **{"time_zone": ZONE.key, "tasks": {"click": "click"}, "features": features},
        "histories": {"all": {}},
    }
    settings = {"interests": {"recent": {"kind": "recent"}}, "mlp": {"hidden": [8]}}
    config = Config(data=data, model=settings, train={"epochs": 1, "batch_size": 128, "lr": 0.02})
    train(config, directory / "run")
    export(directory / "run", directory / "export")
    return Served(config, directory / "run", directory / "export")


@st.composite
def draw_converters(draw):
    """Returns a function that converts log rows to a random container, with random formats."""
    container = draw(st.sampled_from(CONTAINERS))
    # Only Python containers can mix types within a column.
    max_size = 2 if container in (list, to_columns) else 1
    formats = {
        name: draw(st.lists(st.sampled_from(functions), min_size=1, max_size=max_size))
        for name, functions in FORMATS.items()
    }

    def convert(rows):
        return container(
            [
                {name: fs[index % len(fs)](row[name]) for name, fs in formats.items()}
                for index, row in enumerate(rows)
            ]
        )

    return convert


@settings(max_examples=50, phases=[Phase.generate])
@given(
    st.integers(135, 149), st.sampled_from(FORMATS["user"]), draw_converters(), draw_converters()
)
def test_scorer_matches_trainer(model, request_id, format_user, convert_history, convert_rows):
    indices = [i for i, row in enumerate(model.test_rows) if row["request"] == request_id]
    rows = [model.test_rows[index] for index in indices]
    # The history includes the request's own rows, and later ones.
    history = convert_history(model.history(user := rows[0]["user"])[::-1])
    scores = model.scorer.score(format_user(user), history, convert_rows(rows))
    assert_allclose(scores["click"], model.get_trainer_scores()[indices, 0], atol=1e-6)


def test_polars_object_column_is_read_by_value(model):
    row, user = model.log[-1], UUID(bytes=model.log[-1]["user"])
    history = to_polars([event | {"user": user} for event in model.history(row["user"])])
    assert history["user"].dtype == pl.Object
    actual = model.scorer.score(user, history, [row]).combined
    assert actual == model.scorer.score(user, model.history(row["user"]), [row]).combined


def test_scorer_finds_the_request_of_a_later_row(model):
    index = max(range(len(model.test_rows)), key=lambda index: model.test_rows[index]["time"])
    row, expected = model.test_rows[index], model.get_trainer_scores()[index]
    context = {name: row[name] for name in model.scorer.candidate_columns}
    arguments = row["user"], model.history(row["user"]), [row["item"]]
    assert "request" in model.scorer.history_columns
    # The history identifies the request by the row's time, or else by its ID.
    for time, request in (row["time"], {}), (row["time"] + timedelta(seconds=1), {"request": 149}):
        scores = model.scorer.score(*arguments, time=time, context=context | request)
        assert_allclose(scores["click"], expected, atol=1e-6)


@pytest.mark.parametrize("has_request_ids", [True, False])
def test_predict_matches_trainer_across_chunks_and_formats(
    model, tmp_path, monkeypatch, has_request_ids
):
    monkeypatch.setattr(reader, "CHUNK_ROWS", 20)
    formats = {name: functions[-1] for name, functions in FORMATS.items()}
    formats["time"] = datetime.isoformat
    if not has_request_ids:
        del formats["request"]
    rows = [{name: f(row[name]) for name, f in formats.items()} for row in model.test_rows[::-1]]
    source, output = write_rows(tmp_path / "rows.csv", rows), tmp_path / "scores.csv"
    for path, history in (model.run, None), (model.export, model.log_file):
        predict(path, source, output, history)
        actual = pyarrow.csv.read_csv(output)["score_click"]
        assert_allclose(actual, model.get_trainer_scores()[::-1, 0], atol=1e-6)


def test_predict_aligns_requests_that_are_not_in_the_history(model, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "CHUNK_ROWS", 1)
    row = model.log[-1] | {"request": 999}
    # The request starts before the user's last request, and ends after it.
    rows = [row | {"time": row["time"] + timedelta(minutes=minutes)} for minutes in (1, -1)]
    pq.write_table(pa.Table.from_pylist(rows, SCHEMA), source := tmp_path / "rows.parquet")
    predict(model.export, source, output := tmp_path / "scores.csv", model.log_file)
    first, second = pyarrow.csv.read_csv(output).to_pylist()
    assert first["score_click"] == second["score_click"]
    assert first["user"] == str(UUID(bytes=row["user"]))


def test_given_attribute_replaces_the_item_tables(model, tmp_path):
    row = model.log[-1] | {"item": Decimal(0), "time": datetime(2024, 2, 1), "request": 999}
    rows = [row | {"topic": topic} for topic in (None, "t0", "t1")]
    scores = model.scorer.score(row["user"], model.history(row["user"]), rows)["click"]
    assert scores[0] == pytest.approx(scores[1], abs=1e-7)
    assert abs(scores[2] - scores[0]) > 1e-5
    pq.write_table(pa.Table.from_pylist(rows, SCHEMA), source := tmp_path / "rows.parquet")
    predict(model.run, source, output := tmp_path / "scores.parquet")
    assert_allclose(pq.read_table(output)["score_click"], scores, atol=1e-6)


def test_default_time_rejects_future_events_and_tolerates_clock_skew(model):
    row, now = model.log[-1], datetime.now(ZONE).replace(tzinfo=None)

    def score(offset):
        history = [] if offset is None else [row | {"time": now + offset}]
        candidate = {name: row[name] for name in model.scorer.candidate_columns}
        return model.scorer.score(row["user"], history, [candidate])["click"]

    assert score(timedelta(seconds=30)) != score(None) != score(timedelta(hours=-1))
    with pytest.raises(UserError, match=r"8\.0 hours in the future.*data\.time_zone"):
        score(timedelta(hours=8))
