"""What ``init`` detects in simulated logs: requests, leakage and file formats."""

from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.config_generator.shop import write_csv
from torchrec_ext.config.loading import load_config
from torchrec_ext.config_generator import sample
from torchrec_ext.config_generator.command import init
from torchrec_ext.config_generator.requests import find_request_column
from torchrec_ext.data.parsing import to_text
from torchrec_ext.errors import UserError

ROW_COUNT = 4000
ROWS = np.arange(ROW_COUNT)


def simulate_log(item_count=200):
    generator = np.random.default_rng(0)
    return {
        "user": generator.integers(40, size=ROW_COUNT),
        "item": generator.integers(item_count, size=ROW_COUNT),
        "time": 1_700_000_000 + np.sort(generator.integers(20 * 86_400, size=ROW_COUNT)),
        "click": generator.random(ROW_COUNT) < 0.3,
    }


def simulate_requests(gap_ms):
    """Returns a log of sessions of 5 requests, each of 4 rows that are ``gap_ms`` apart."""
    log = simulate_log()
    starts = log["time"][ROWS // 20 * 20] * 1000 + ROWS % 20 // 4 * 100_000
    return log | {"user": log["user"][ROWS // 20], "time": starts + ROWS % 4 * gap_ms}


def run_init(directory, log, items=None, **options):
    """Returns the ``data`` section and the text. ``log`` is a path or a dict of columns."""
    if isinstance(log, dict):
        log = write_csv(directory / "log.csv", log)
    if items:
        options["items"] = write_csv(directory / "items.csv", items)
    roles = {"user": "user", "item": "item", "time": "time", "labels": ["click"]}
    text = init(log, directory / "config.yaml", **roles, overwrite=True, **options)
    return load_config(directory / "config.yaml").data, text


@pytest.mark.parametrize("sample_size", [ROW_COUNT, 1000])
@pytest.mark.parametrize("gap_ms", [1, 5000])
def test_request_column_is_detected_from_its_values(tmp_path, monkeypatch, gap_ms, sample_size):
    monkeypatch.setattr(sample, "MAX_SAMPLE_ROWS", sample_size)
    columns = {"session": ROWS // 20, "request_id": ROWS, "position": ROWS % 4, "x": ROWS // 4}
    data, _ = run_init(tmp_path, simulate_requests(gap_ms) | columns)
    assert data.request == "x"
    assert "x" not in data.features.outcome


def test_per_user_request_counter_is_detected(tmp_path):
    log = simulate_requests(1)
    counter = np.zeros(ROW_COUNT, int)
    for user in np.unique(log["user"]):
        counter[log["user"] == user] = np.arange((log["user"] == user).sum()) // 4
    assert run_init(tmp_path, log | {"counter": counter})[0].request == "counter"


def test_other_groupings_are_not_requests(tmp_path):
    log = simulate_requests(1)
    columns = {
        "session": ROWS // 20,
        "email": [f"{user}@example.com" for user in log["user"]],
        "day": log["time"] // 86_400_000,
        "device": ROWS // 20 % 3,
        "order": np.where(log["click"], (ROWS // 4).astype(str), ""),
    }
    with pytest.raises(UserError, match=r"75% of the rows have no request ID.*--request"):
        run_init(tmp_path, log | columns)
    data, _ = run_init(tmp_path, log | columns, overrides=["data.allow_leakage=time"])
    assert (data.request, data.allow_leakage) == (None, ("time",))


@pytest.mark.parametrize(
    ("name", "gap_seconds", "is_present", "is_request"),
    [
        ("x", 30, ROWS >= 0, True),
        ("session_id", 30, ROWS >= 0, False),
        ("x", 200, ROWS >= 0, False),
        ("requestId", 200, ROWS >= 0, True),
        ("x", 1, ROWS // 4 % 5 > 0, True),
        ("x", 1, ROWS % 5 > 0, False),
    ],
)
def test_slow_and_partly_identified_requests(name, gap_seconds, is_present, is_request):
    users, times = ROWS // 4 % 40, (ROWS // 4 * 1000 + ROWS % 4 * gap_seconds) * 10**9
    columns = {"user": pa.array(users), name: pa.array(ROWS // 4, mask=~is_present)}
    log = sample.Sample({key: to_text(values) for key, values in columns.items()}, ROW_COUNT)
    assert (find_request_column(log, [name], "user", times) == name) == is_request


def test_init_rejects_what_training_would(tmp_path):
    log = simulate_log() | {"exit_type": ROWS % 2}
    rate = "data.features.context.rate={kind: mean, task: click, by: [user, exit_type]}"
    with pytest.raises(UserError, match="grouped by the log's column 'exit_type'"):
        run_init(tmp_path, log, model="autoint", overrides=[rate])
    with pytest.raises(UserError, match="'None' denotes a missing value"):
        run_init(tmp_path, log | {"user": np.where(ROWS % 9, log["user"].astype(str), "None")})


def test_request_option_and_override_replace_detection(tmp_path):
    log = simulate_requests(5000) | {"session": ROWS // 20, "page": ROWS // 4}
    assert run_init(tmp_path, log, request="session")[0].request == "session"
    assert run_init(tmp_path, log, overrides=["data.request=null"])[0].request is None


@pytest.mark.parametrize(("item_count", "sample_size"), [(4000, 4000), (100, 4000), (100, 500)])
def test_item_totals_are_omitted_unless_allowed(tmp_path, monkeypatch, item_count, sample_size):
    monkeypatch.setattr(sample, "MAX_SAMPLE_ROWS", sample_size)
    log, quality = simulate_log(item_count), np.linspace(0.05, 0.95, item_count)
    log["click"] = np.random.default_rng(1).random(ROW_COUNT) < quality[log["item"]]
    # The names are misleading on purpose.
    items = {
        "item": range(item_count),
        "weight": np.bincount(log["item"], log["click"], item_count),
        "total_clicks": quality,
    }
    data, text = run_init(tmp_path, log, items)
    assert "weight (items): leaks a label: it matches each item's 'click' labels" in text
    assert {"weight", "total_clicks"} & set(data.features.item) == {"total_clicks"}

    data, _ = run_init(tmp_path, log, items, overrides=["data.allow_leakage=weight"])
    assert "weight" in data.features.item


def test_label_copy_as_context_is_rejected_unless_allowed(tmp_path):
    log = simulate_log()
    log["tab"] = np.where(log["click"], "opened", "skipped")
    with pytest.raises(UserError, match=r"(?s)column 'tab' leaks a label.*data\.allow_leakage"):
        run_init(tmp_path, log, context=["tab"])
    assert not (tmp_path / "config.yaml").exists()

    data, _ = run_init(tmp_path, log, context=["tab"], overrides=["data.allow_leakage=[tab]"])
    assert "tab" in data.features.context
    assert data.allow_leakage == ("tab",)


def test_decimal_commas_are_numbers_and_an_unnamed_index_is_omitted(tmp_path):
    prices = [f"{row % 97},{row % 89}" for row in ROWS]
    data, text = run_init(tmp_path, {"": ROWS} | simulate_log() | {"price": prices})
    assert list(data.features.outcome) == ["click", "price", "recency"]
    assert data.features.outcome["price"].decimal == ","
    assert "column0 (events): unnamed" in text


@pytest.mark.parametrize(
    ("column", "convert"),
    [
        ("time", lambda time: f"{datetime.fromtimestamp(time, UTC):%Y%m%d%H}"),
        ("item", lambda item: Decimal(item).quantize(Decimal("1e-10"))),
        ("item", lambda item: item.to_bytes(16, "big")),
    ],
    ids=["hour_times", "decimal_ids", "binary_ids"],
)
def test_value_format_does_not_change_the_config(tmp_path, column, convert):
    log, texts = simulate_log(), []
    for columns in log, log | {column: list(map(convert, log[column].tolist()))}:
        pq.write_table(pa.table(columns), tmp_path / "log.parquet")
        texts.append(run_init(tmp_path, tmp_path / "log.parquet")[1])
    assert texts[0] == texts[1]
