"""Every line of a file is read, reported or rejected with its number. The data is simulated."""

import csv
import gzip
import io
import logging
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchrec_ext.config.data import Source
from torchrec_ext.data import reader
from torchrec_ext.data.reader import Reader
from torchrec_ext.errors import UserError

NAMES = ["user", "item", "time", "title"]
ROWS = [[f"u{n % 3}", f"0{n % 7}", str(1_700_000_000 + n), "plain"] for n in range(300)]
HEADER, *LINES = (",".join(row) for row in [NAMES, *ROWS])
CLEAN = "\n".join([HEADER, *LINES, ""])


@pytest.fixture(autouse=True)
def _use_small_chunks(monkeypatch):
    monkeypatch.setattr(reader, "CHUNK_ROWS", 64)


def read_rows(root, path, columns=NAMES, **options):
    """Returns the rows that aren't blank."""
    batches = Reader(Source(path=path, **options), root).iterate_batches(columns)
    rows = [list(row.values()) for _, batch in batches for row in batch.to_pylist()]
    return [row for row in rows if any(str(value or "").strip() for value in row)]


def read_text(directory, text, columns=NAMES, **options):
    (directory / "log.csv").write_bytes(text.encode())
    return read_rows(directory, "log.csv", columns, **options)


def insert_line(index, line):
    return "\n".join([HEADER, *LINES[:index], line, *LINES[index:], ""])


VARIANTS = {
    "windows": "\ufeff" + CLEAN.replace(",", ";").replace("\n", "\r\n"),
    "carriage_returns": CLEAN.replace("\n", "\r"),
    "crlf_then_lf": CLEAN.replace("\n", "\r\n", 200),
    "lf_then_crlf": CLEAN.replace("\n", "\r\n").replace("\r\n", "\n", 200),
    "quoted_mixed_endings": CLEAN.replace("plain", '"plain"').replace("\n", "\r\n", 200),
    "title": "Exported log, 2024\n\n" + CLEAN.replace(HEADER, " User,ITEM ,Time,Title"),
    "padded_title": "Exported log,,,\n,,,\n" + CLEAN,
    "separator_hint": "sep=|\n" + CLEAN.replace(",", "|"),
    "spaces_only_row": insert_line(200, "   "),
    "separators_only_row": insert_line(200, ",,,,,,,"),
    "repeated_header": insert_line(200, HEADER),
    "repeated_header_with_bom": insert_line(200, "\ufeff" + HEADER),
    "repeated_quoted_header_with_bom": insert_line(200, '\ufeff"user","item","time","title"'),
    "trailing_separators": CLEAN.replace("plain", "plain,"),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_variant_gives_the_clean_rows(tmp_path, name):
    assert read_text(tmp_path, VARIANTS[name]) == ROWS


def test_skipped_lines_are_reported(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    read_text(tmp_path, "Title\nSubtitle\n" + insert_line(100, HEADER))
    assert "skipped 2 title line(s) and 1 repeated header(s)" in caplog.text


@pytest.mark.parametrize("index", [0, 300])
@pytest.mark.parametrize(
    "line",
    [
        "u1,01",
        "u1,01,1,a,b",
        "u1,01,1,a,",
        "u1,01,1,a,,,b",
        "item,user,title,time",
        '"u1,01,1,a',
        'u1,01,1,"a',
    ],
)
def test_malformed_line_is_rejected_with_its_number(tmp_path, line, index):
    with pytest.raises(UserError, match=rf"log\.csv.*[lL]ine:? {index + 2}\b"):
        read_text(tmp_path, insert_line(index, line), ["user"])


@pytest.mark.parametrize("index", [2, 150])
@pytest.mark.parametrize("added", [",web", ",a,b,c,d,e"])
def test_rows_above_an_added_column_are_not_dropped(tmp_path, index, added):
    lines = [HEADER, *LINES[:index], *(line + added for line in [HEADER, *LINES[index:]])]
    with pytest.raises(UserError, match=f"line {index + 2}, .*expected 4 fields"):
        read_text(tmp_path, "\n".join(lines))


@pytest.mark.parametrize("first_lines", [[HEADER], [HEADER.upper(), *LINES[:45]], LINES[:1]])
def test_rows_above_prepended_columns_are_not_dropped(tmp_path, first_lines):
    lines = [*first_lines, f"a,b,c,d,{HEADER}", *(f"1,2,3,4,{line}" for line in LINES)]
    with pytest.raises(UserError, match=f"line {len(first_lines) + 1}, .*expected 4 fields"):
        read_text(tmp_path, "\n".join(lines), first_lines[0].split(",")[:1])


@pytest.mark.parametrize("closing_index", [11, 40, None])
def test_stray_quotes_are_rejected_in_an_unused_column(tmp_path, closing_index):
    titles = {10: '"big sale', closing_index: 'screen 12"'}
    lines = [line.replace("plain", titles.get(n, "plain")) for n, line in enumerate(LINES)]
    text = "\n".join([HEADER, *lines])
    with pytest.raises(UserError, match=r"line 12, .*quote"):
        read_text(tmp_path, text, ["user"])
    assert len(read_text(tmp_path, text, quote="")) == len(ROWS)


def test_multi_line_values_are_read_and_count_toward_line_numbers(tmp_path):
    title = "Soft, warm\n\n10, 12, 14, 16\nred,green,blue,black"
    text = "Title\n\n" + insert_line(200, f'u1,01,5,"{title}"')
    assert read_text(tmp_path, text) == [*ROWS[:200], ["u1", "01", "5", title], *ROWS[200:]]
    with pytest.raises(UserError, match="line 308, 'u1'"):
        read_text(tmp_path, text + "u1\n")


@settings(max_examples=15, deadline=None)
@given(
    rows=st.lists(st.lists(st.text('ab ,;|\t"\n\r#é', max_size=6), min_size=3, max_size=3)),
    separator=st.sampled_from(",;\t|"),
    line_ending=st.sampled_from(["\n", "\r\n"]),
)
def test_written_rows_are_read_back(tmp_path_factory, rows, separator, line_ending):
    expected = [[str(index), *row] for index, row in enumerate(rows)]
    lines = []
    # Python 3.12 quotes a line break only if it is in the writer's own terminator, "\r\n" here.
    csv.writer(SimpleNamespace(write=lines.append), delimiter=separator).writerows(
        [NAMES, *expected]
    )
    text = "".join(line.removesuffix("\r\n") + line_ending for line in lines)
    actual = read_text(tmp_path_factory.mktemp("csv"), text)
    assert actual == [[value or None for value in row] for row in expected]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (insert_line(5, 'u1,01,1,"Heroes" (1977)'), r"Line: 7\b.*quote"),
        (insert_line(5, "u1,01,1," + "x" * 2_000_000), "line 7: .* limit of 2,000,000 bytes"),
        (insert_line(200, "u1,01,1," + "x" * 2_000_000), r"Line: 202\b.*2000000 bytes"),
        ("a," * 10_000, "limit of 10,000 columns"),
    ],
    ids=["empty", "text_after_quote", "long_early_line", "long_late_line", "too_many_columns"],
)
def test_invalid_file_is_rejected(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_text(tmp_path, text)


def test_unnamed_and_duplicate_columns_get_unique_names(tmp_path):
    (tmp_path / "log.csv").write_text(",a,a,b\n0,1,2,3\n")
    [header] = Reader(Source(path="log.csv"), tmp_path).headers.values()
    assert header.names == ["column0", "a", "a_1", "b"]


def test_headerless_latin_1_with_a_long_separator(tmp_path):
    text = "\n".join(LINES).replace(",", "::").replace("u", "#é")
    (tmp_path / "log.dat").write_bytes(text.encode("latin-1"))
    source = Source(path="log.dat", separator="::", columns=NAMES)
    with pytest.raises(UserError, match=r"log\.dat can't be read.*encoding"):
        list(Reader(source, tmp_path).iterate_batches(["user"]))
    [(_, batch), *_] = Reader(
        source.model_copy(update={"encoding": "latin-1"}), tmp_path
    ).iterate_batches(["user"])
    assert batch["user"][:3].to_pylist() == ["#é0", "#é1", "#é2"]


@pytest.mark.parametrize("path", ["it's [a] log*", "*/**", "*/*/*", "*/day=*"])
def test_dataset_directory_with_partitions_and_metadata(tmp_path, path):
    def write_file(name, content):
        (file := tmp_path / "it's [a] log*" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)

    parquet = io.BytesIO()
    pq.write_table(pa.table(list(zip(*ROWS[200:], strict=True)), NAMES), parquet)
    reversed_columns = (",".join(reversed(row)) for row in [NAMES, *ROWS[:100]])
    write_file("day=01%2F02/part-0.csv", "\n".join(reversed_columns).encode())
    tabbed = "\n".join([HEADER, *LINES[100:200]]).replace(",", "\t")
    write_file("day=01%2F03/part-0.tsv.gz", gzip.compress(tabbed.encode()))
    write_file("day=__HIVE_DEFAULT_PARTITION__/part-0.parquet", parquet.getvalue())
    for name in (
        "_SUCCESS",
        "day=01%2F02/_metadata",
        "day=01%2F02/.crc",
        "_temporary/0.csv",
        "README.md",
    ):
        write_file(name, b"metadata")
    write_file("day=01%2F02/part-1.csv", b"")

    days = ["01/02"] * 100 + ["01/03"] * 100 + [None] * 100
    expected = [[*row, day] for row, day in zip(ROWS, days, strict=True)]
    assert read_rows(tmp_path, path, [*NAMES, "day"]) == expected


@pytest.mark.parametrize("name", ["log.csv", "log.parquet"])
def test_file_column_takes_precedence_over_a_partition(tmp_path, name):
    (directory := tmp_path / "user=1" / "time=2023-11-14").mkdir(parents=True)
    (directory / "log.csv").write_text(CLEAN)
    pq.write_table(pa.table(list(zip(*ROWS, strict=True)), NAMES), directory / "log.parquet")
    assert read_rows(directory, name) == ROWS


@pytest.mark.parametrize("path", [".", "*", "**"])
def test_files_and_directories_are_each_read_once(tmp_path, path):
    names = ["2022/a.csv", "_2023/a.csv", "b.csv"]
    for name in *names, "_temporary/0/a.csv", "_spark_metadata/0":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(CLEAN)
    assert Reader(Source(path=path), tmp_path).files == [tmp_path / name for name in names]


def test_delta_table_directory_is_rejected(tmp_path):
    (tmp_path / "table" / "_delta_log").mkdir(parents=True)
    (tmp_path / "table" / "part-0.csv").write_text(CLEAN)
    with pytest.raises(UserError, match="Delta table"):
        read_rows(tmp_path, "table")


def test_batches_of_many_columns_have_fewer_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_MAX_CHUNK_VALUES", 40)
    (tmp_path / "log.csv").write_text(CLEAN)
    log = Reader(Source(path="log.csv"), tmp_path)
    assert max(len(batch) for _, batch in log.iterate_batches(NAMES)) == 10
    assert read_rows(tmp_path, "log.csv") == ROWS
