"""A log's values are parsed correctly, or rejected with the column and the cause."""

from datetime import UTC, datetime, timedelta, timezone

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data.logs import START, load_examples, log_rows, make_config, write_csv
from torchrec_ext.data.prepare import prepare
from torchrec_ext.data.timestamps import SECOND, TimestampParser
from torchrec_ext.errors import UserError

HEADER = "user,item,time,click"
LINES = [",".join(map(str, row.values())) for row in log_rows()]
CLEAN = "\n".join([HEADER, *LINES, ""])


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return load_examples(prepare(make_config(tmp_path_factory.mktemp("clean"), log_rows())))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
        "Exported log\n\n" + CLEAN.replace(HEADER, " User,ITEM ,Time,Click"),
        CLEAN.replace(",0\n", ",FALSE\n").replace(",1\n", ",True\n"),
        CLEAN.replace(",0\n", ", 0.0\n").replace(",1\n", ',"1"\n').replace(",i", ", i"),
        "\n".join([HEADER, *LINES[:9:-1], "", ",,,", *LINES[:10]]),
    ],
    ids=["windows", "title", "true-false", "padded", "unsorted-with-gaps"],
)
def test_file_variants_give_the_same_examples(tmp_path, clean, text):
    (tmp_path / "events.csv").write_bytes(text.encode())
    actual = load_examples(prepare(make_config(tmp_path)))
    assert actual == clean


def test_column_names_stay_text(tmp_path):
    name = 'a "b"; $file --'
    rows = [{name if key == "user" else key: v for key, v in row.items()} for row in log_rows()]
    store = prepare(make_config(tmp_path, rows, user=name, features={"item": {"item": {}}}))
    assert store.get_raw_rows(store.get_split("test")[0]).column_names == [name, "item", "time"]


@pytest.mark.parametrize(
    "ids", [["007", "07", "7"], [2**63 - 1, 2**63 - 2, -1], [2**64 - 1, 2**64 - 2, 0]]
)
def test_ids_round_trip(tmp_path, ids):
    rows = [row | {"user": ids[n % 3]} for n, row in enumerate(log_rows())]
    actual = load_examples(prepare(make_config(tmp_path, rows)))[:3]
    assert [example["raw"][0] for example in actual] == ids
    assert len({example["user"][0] for example in actual}) == 3


@pytest.mark.parametrize("kind", [pa.timestamp("ns"), pa.timestamp("us", "UTC"), pa.float64()])
def test_parquet_types_are_kept(tmp_path, kind):
    steps = pa.array(range(40), pa.int64())
    table = pa.table(
        {
            "user": pa.array([1] * 40, pa.int16()),
            "item": pa.array(["01"] * 40).dictionary_encode(),
            "time": pa.array([START + n / 4 for n in range(40)])
            if kind == pa.float64()
            else pa.compute.add(steps, START * 10**6).cast(kind),
            "click": [True, False] * 20,
        }
    )
    pq.write_table(table, tmp_path / "events.parquet")
    store = prepare(make_config(tmp_path, events="events.parquet", allow_leakage="time"))
    raw = store.get_raw_rows(store.get_split("train")[0])
    assert raw["user"].equals(table["user"][:32])
    assert raw["time"].equals(table["time"][:32])
    assert raw["item"][0].as_py() == "01"


TIMES = [datetime(2023, 2, 1, 15, 4, tzinfo=UTC), datetime(2023, 11, 25, 3, 30, tzinfo=UTC)]


@pytest.mark.parametrize(
    "format_time",
    [
        lambda t: int(t.timestamp()),
        lambda t: f"{t.timestamp() * 1000:.1f}",
        lambda t: str(int(t.timestamp()) * 10**9),
        lambda t: t.astimezone(timezone(timedelta(hours=-5))).isoformat(),
        lambda t: t.strftime("%Y/%m/%d %H:%M"),
        lambda t: t.strftime("%d.%m.%Y %H:%M:%S"),
        lambda t: t.strftime("%m/%d/%y %I:%M %p"),
        lambda t: t.strftime("%b %d, %Y %H:%M"),
        lambda t: int(t.strftime("%Y%m%d%H%M%S")),
        lambda t: t,
    ],
)
def test_time_formats(format_time):
    column = pa.array([format_time(time) for time in TIMES])
    # One value per chunk. Only the second distinguishes the day from the month.
    parser = TimestampParser.detect([column[:1], column[1:]])
    assert parser.parse(column).tolist() == [int(t.timestamp()) * SECOND for t in TIMES]


def test_ambiguous_dates_need_a_format(tmp_path):
    with pytest.raises(UserError, match="spreadsheet's day numbers"):
        TimestampParser.detect([pa.array(["44928.42", "44939.5"])])
    with pytest.raises(UserError, match="ambiguous"):
        TimestampParser.detect([pa.array(["01/02/2023"]), pa.array(["03/03/2023"])])
    rows = [row | {"time": f"{1 + n // 4:02}/02/2023"} for n, row in enumerate(log_rows())]
    with pytest.raises(UserError, match=r"events\.csv: column 'time'.*'01/02/2023'.*day-first"):
        prepare(make_config(tmp_path, rows))
    actual = load_examples(prepare(make_config(tmp_path, time_format="day-first")))
    assert actual[-1]["raw"][2] == datetime(2023, 2, 10)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"user": " "}, "column 'user': a value is missing.*data.keep"),
        ({"time": ""}, "column 'time': a value is missing"),
        ({"user": "None"}, "column 'user': the ID 'None' denotes a missing value"),
        ({"item": "7.12346E+18"}, "column 'item': .* lost precision"),
        ({"click": ""}, "column 'click': a value is missing"),
        ({"click": 5}, "column 'click': the value '5' is not 0/1"),
        ({"time": "noon"}, "column 'time': the value 'noon' is not a number"),
        ({"time": START * 1000}, "column 'time': the value '1700000000000' is not a time"),
        ({"price": "1,5"}, "column 'price': the value '1,5' is not a number"),
        ({"price": "inf"}, "column 'price': the value 'inf' is not finite"),
        ({"topic": "other"}, "column 'topic': the item 'i5' has different values"),
        ({"request": 38}, "column 'request': .* span 33.0 hours"),
    ],
)
def test_invalid_value_is_reported(tmp_path, values, message):
    rows = [row | {"price": 1, "topic": "one", "request": n} for n, row in enumerate(log_rows())]
    rows[5] |= values
    features = {"item": {"topic": {}}, "context": {"price": {"kind": "numeric"}}}
    with pytest.raises(UserError, match=r"events\.csv: " + message):
        prepare(make_config(tmp_path, rows, features=features, request="request"))
    assert not [path for path in (tmp_path / "cache/stores").iterdir() if path.is_dir()]


def test_mixed_time_units_are_rejected(tmp_path):
    rows = [row | {"time": row["time"] * (1000 if n else 1)} for n, row in enumerate(log_rows())]
    with pytest.raises(UserError, match=f"'time': {START} and .* different units"):
        prepare(make_config(tmp_path, rows))


@pytest.mark.parametrize(
    ("ids", "message"),
    [(["u1", "u2", "u1"], "'u1' is in several rows"), (["1"], "no ID matches"), ([""], "no ID")],
)
def test_invalid_side_table_is_rejected(tmp_path, ids, message):
    write_csv(tmp_path / "users.csv", [{"user": user, "age": 1} for user in ids])
    features = {"user": {"age": {}}, "item": {"item": {}}}
    with pytest.raises(UserError, match=rf"users\.csv: column 'user': .*{message}"):
        prepare(make_config(tmp_path, log_rows(), users="users.csv", features=features))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"events": "logs/*.csv"}, r"no file matches .*logs/\*\.csv"),
        ({"time": "when"}, r"data\.time: .*events\.csv has no column 'when'.*user, item, time"),
        ({"features": {"item": {"brand": {}}}}, r"data\.features\.item\.brand: .*no column"),
        ({"features": {"item": {"item": {"extract": "i."}}}}, "one group"),
        ({"features": {"item": {"item": {}}, "context": {"click": {}}}}, "gives a task its label"),
    ],
)
def test_invalid_setting_is_reported_before_the_scan(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        prepare(make_config(tmp_path, log_rows(), **settings))
    assert not (tmp_path / "cache").exists()


def test_hour_digits_are_dates(tmp_path):
    times = [datetime(2023, 11, 14, 22) + timedelta(hours=n) for n in range(40)]
    rows = [row | {"time": f"{t:%Y%m%d%H}"} for row, t in zip(log_rows(), times, strict=True)]
    last = load_examples(prepare(make_config(tmp_path, rows)))[-1]
    assert last["raw"][2] == 2023111613
    assert last["all__gaps"][0] == 39 * 3600


@pytest.mark.parametrize("time_format", ["%y%m%d%H", "%y%m%d%H%M", "%Y%m%d%H%M%S%g"])
def test_ambiguous_digit_times_require_a_format(time_format):
    times = [datetime(2014, 10, 21, tzinfo=UTC) + timedelta(hours=n) for n in range(30)]
    column = pa.array([int(time.strftime(time_format.replace("%g", "000"))) for time in times])
    with pytest.raises(UserError, match=f"data.time_format to '{time_format}'"):
        TimestampParser.detect([column])
    parser = TimestampParser(time_format)
    assert parser.parse(column).tolist() == [int(time.timestamp()) * SECOND for time in times]
    assert parser.to_array(parser.parse(column), pa.int64()) == column


@pytest.mark.parametrize("time_format", ["%Y-%m-%d", "%Y%m%d"])
def test_nonexistent_date_is_reported(tmp_path, time_format):
    times = [f"{datetime(2023, 11, 1) + timedelta(days=n):{time_format}}" for n in range(40)]
    times[29] = invalid = times[29][:-1] + "1"
    rows = [row | {"time": time} for row, time in zip(log_rows(), times, strict=True)]
    with pytest.raises(UserError, match=f"'{invalid}' is not a time"):
        prepare(make_config(tmp_path, rows))


def test_utc_offset_applies_only_to_its_own_valid_date():
    parser, times = (
        TimestampParser("day-first"),
        ["15/11/2023 06:13:20 +08:00", "14/11/2023 22:13:20"],
    )
    assert parser.parse(pa.array(times)).tolist() == [START * SECOND] * 2
    custom = TimestampParser("%d/%b/%Y:%H:%M:%S %z", "Asia/Tokyo")
    assert custom.parse(pa.array(["15/Nov/2023:06:13:20 +0800"])) == [START * SECOND]
    with pytest.raises(UserError, match="is not a time"):
        parser.parse(pa.array(["31/11/2023 06:13:20 +08:00"]))


@pytest.mark.parametrize("time_zone", ["Asia/Shanghai", "+08:00"])
def test_time_zone_applies_only_to_times_without_one(time_zone):
    parser, local = TimestampParser("iso", time_zone), datetime(2023, 11, 15, 6, 13, 20)
    text = [str(local), "2023-11-14T22:13:20Z", "2023-11-14 17:13:20.0-05:00"]
    for values in text, [local], [datetime.fromtimestamp(START, UTC)]:
        assert set(parser.parse(pa.array(values))) == {START * SECOND}
    assert parser.to_array(parser.parse(pa.array(text[:1])), pa.timestamp("us"))[0].as_py() == local
    assert TimestampParser("seconds", time_zone).parse(pa.array([START])) == [START * SECOND]


def test_null_markers_in_ids_are_missing_values(tmp_path):
    rows = log_rows(43)
    for row, marker in zip(rows, ["NULL", "\\N", "NaN"], strict=False):
        row["user"] = marker
    with pytest.raises(UserError, match="column 'user': a value is missing"):
        prepare(make_config(tmp_path, rows))
    store = prepare(make_config(tmp_path, keep={"column": "user", "not_one_of": [None]}))
    assert store.notes == ["3 rows dropped by data.keep"]


def test_rounded_parquet_ids_are_rejected(tmp_path):
    rows = [row | {"user": float(2**60 + n % 3)} for n, row in enumerate(log_rows())]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "events.parquet")
    with pytest.raises(UserError, match=r"events\.parquet: column 'user': .* lost precision"):
        prepare(make_config(tmp_path, events="events.parquet"))
