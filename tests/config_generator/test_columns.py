import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from torchrec_ext.config.data import Source
from torchrec_ext.config_generator import sample
from torchrec_ext.config_generator.columns import profile_column
from torchrec_ext.data import reader
from torchrec_ext.data.parsing import to_text

N = range(100)


def profile_values(name, values):
    column = pa.array(values)
    return profile_column(sample.Sample({name: to_text(column)}, len(column)), name, column.type)


@pytest.mark.parametrize(
    ("name", "values", "kind", "description"),
    [
        ("flag", ["TRUE", "false", "true"], "categories", "2 categories"),
        ("flag", ["x", "", ""], "categories", "1 categories"),
        ("band", ["(0,10]", "(10,50]", "(50,100]"], "categories", "3 categories"),
        ("place", [f"Town {n}, Land {n % 3}" for n in range(20)], "categories", "20 categories"),
        ("price", [n / 7 for n in N], "numbers", "numbers"),
        ("price", [*map(str, N), "N/A", ""], "numbers", "numbers"),
        ("play_time_ms", [100_000 + 977 * n for n in N], "numbers", "numbers"),
        ("paid", [2_000_000_000 + n for n in N], "numbers", "numbers"),
        ("authorId", [n // 2 for n in N], "ids", "50 IDs"),
        ("area", [f"{n // 2:04}" for n in N], "ids", "50 IDs"),
        ("shop", [f"s{n // 2}" for n in range(4000)], "ids", "2,000 IDs"),
        ("music_id", list(N), None, "different in nearly every row"),
        ("title", [f"The tale of {n // 2} cats" for n in N], None, "free text"),
        ("site", ["a", " a"], None, "constant"),
        ("site", ["", ""], None, "empty"),
        ("day", [20240101, 20240102], None, "dates or times"),
        ("day", ["01/02/2024", "01/03/2024"], None, "dates or times"),
        ("day", ["3 March 2024", "4 March 2024"], None, "dates or times"),
        ("day", np.array(["2024-01-01", "2024-01-02"], "datetime64[D]"), None, "dates or times"),
        ("created_at", [1_700_000_000 + n for n in N], None, "dates or times"),
        ("discount", ["0", "0,1", "0,25"], "numbers", "numbers"),
        ("limit", ["1,000", "2,000"], "categories", "2 categories"),
        ("price", [f"{n % 10},{n // 10}" for n in N], "numbers", "numbers"),
        ("price", [f"{1 + n % 9},{n:03}" for n in N], None, "numbers like '1,000', whose comma"),
        ("price", [f"{1 + n % 9},{n:03}.5" for n in N], None, "mostly numbers, but"),
        ("price", [f"1\xa0{n % 20:03},{n % 7}" for n in N], None, "mostly numbers, but"),
        ("vector", [[n / 7, -n / 9] for n in N], "vectors", "vectors of 2 numbers"),
        ("vector", [str([n / 7, -n / 9]) for n in N], "vectors", "vectors of 2 numbers"),
        ("vector", [f"{n / 7}|{-n / 9}" for n in N], "vectors", "vectors of 2 numbers"),
        ("price", [*map(str, N), "free"], None, "mostly numbers, but the value 'free'"),
    ],
)
def test_kind_is_inferred_from_values_and_name(name, values, kind, description):
    profile = profile_values(name, values)
    assert profile.kind == kind
    assert profile.description.startswith(description)


@pytest.mark.parametrize(
    ("values", "settings"),
    [
        (["a|b", "c"], {"separator": "|"}),
        (["1,2", "2,3", "1,2,3", "3"], {"separator": ","}),
        (["a; b", "b; c", "c; a"], {"separator": ";"}),
        ([["a", "b"], [], ["c"]], {"separator": "|"}),
        (["[1, 2]", "[2, 3]", "[1, 3]", "[1]", "[]"], {"separator": ",", "extract": r"^\[(.*)\]$"}),
    ],
)
def test_list_formats_are_detected(values, settings):
    profile = profile_values("tags", values)
    assert (profile.kind, profile.cardinality, profile.settings) == ("lists", 3, settings)


def test_sample_of_a_sorted_log_is_bounded_and_unbiased(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "MAX_SAMPLE_ROWS", 8000)
    monkeypatch.setattr(reader, "CHUNK_ROWS", 4096)
    rows = np.arange(100_000)
    pq.write_table(pa.table({"user": rows // 10, "row": rows}), tmp_path / "log.parquet")
    log = reader.Reader(Source(path="log.parquet"), tmp_path)

    drawn = sample.draw_sample(log, ["user", "row"])

    kept = drawn.columns["row"].cast(pa.int64()).to_numpy()
    assert drawn.row_count == 100_000
    assert 4000 < len(kept) <= 8000
    assert np.quantile(kept, [0.25, 0.75]) == pytest.approx([25_000, 75_000], abs=2000)
    assert drawn.estimate_distinct_count("user") == pytest.approx(10_000, rel=0.15)
    assert drawn.estimate_distinct_count("row") == 100_000
    assert drawn.estimate_group_size("user") == pytest.approx(10, rel=0.1)


def test_sample_of_many_columns_has_fewer_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "MAX_SAMPLE_VALUES", 1000)
    pq.write_table(pa.table(dict.fromkeys("abcd", np.arange(1600))), tmp_path / "log.parquet")
    drawn = sample.draw_sample(reader.Reader(Source(path="log.parquet"), tmp_path), list("abcd"))
    assert drawn.row_count == 1600
    assert 125 < len(drawn.columns["a"]) <= 250


def test_points_between_thousands_are_not_read_as_decimals():
    integers = np.random.default_rng(0).integers(5000, size=300)
    profile = profile_values("views", [f"{n:,}".replace(",", ".") for n in integers])
    assert profile.is_invalid
    assert "point may separate decimals or thousands" in profile.description
    assert profile_values("views", [f"{1 + n / 1000:.3f}" for n in integers]).kind == "numbers"
