"""One delimited text file, of which every line is read, reported or rejected with its number."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from io import TextIOWrapper
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchrec_ext.config.data import Source
from torchrec_ext.data.csv_header import (
    NAME_PADDING,
    NUMERIC_FIELD,
    choose_separator,
    count_fields,
    count_title_rows,
    make_unique_names,
    normalize_names,
)
from torchrec_ext.data.database import query_file
from torchrec_ext.errors import UserError

logger = logging.getLogger(__name__)

type Options = dict[str, Any]
# Each batch, and the number of rows that it was taken from.
type CountedBatches = Iterator[tuple[pa.RecordBatch, int]]
# Runs the caller's selection with the further expression ``extra``, and these `read_csv` options.
type Selector = Callable[..., Iterator[pa.RecordBatch]]

MAX_COLUMN_COUNT = 10_000
# This is also DuckDB's limit, which it enforces only after it has buffered the line.
MAX_LINE_BYTES = 2_000_000

_HEAD_ROW_COUNT = 100
_CONTINUATION = re.compile(r"[\r\n][^\r\n]")
_LINE_BREAK = re.compile(r"\r\n?|\n")


class CsvFile:
    """The header and rows of a file, as text.

    DuckDB's sniffer is off, because it drops every line above a wider one, and misses the
    separator of a file with one malformed line. DuckDB pads each row to one field more than the
    header has, and a row is valid if exactly that field is padding.

    Attributes:
        names: The column names. A column with no name is ``column`` and its index.
    """

    def __init__(self, path: Path, source: Source) -> None:
        self._path, self._source = path, source
        text = "\n".join(line for _, line in islice(self._iterate_lines(), _HEAD_ROW_COUNT))
        if not text and not source.columns:
            raise UserError(f"{path} is empty: it has no header and no rows")
        head = "".join(text.split(source.quote)[::2] if source.quote else text).split("\n")
        self._separator = source.separator or choose_separator(head)
        self._max_width = 1 + max((line.count(self._separator) for line in head), default=0)
        if self._max_width > MAX_COLUMN_COUNT:
            raise UserError(f"{path} exceeds the limit of {MAX_COLUMN_COUNT:,} columns")
        rows = self.read_first_rows()

        self._title_count = 0
        if source.columns:
            self._header, self._first_row_index = list(source.columns), 0
            width = max(len(self._header), count_fields(rows[0]))
        else:
            self._title_count = count_title_rows(rows) if source.skip is None else 0
            self._header = [name.strip() for name in rows[self._title_count]]
            self._first_row_index, width = self._title_count + 1, len(self._header)
        rows = [row for row in rows[self._first_row_index :] if count_fields(row)]
        if rows and all(len(row) == width + 1 and not row[-1] for row in rows):
            width += 1  # Each row ends with a separator.
        self._min_field_count = max(count_fields(self._header), 1)
        self.names = make_unique_names(self._header + [""] * (width - len(self._header)))
        self._normalized_header = normalize_names(self._header)
        self._is_reported = False

    def read_first_rows(self) -> list[list[str]]:
        """Returns the fields of the first lines, titles and the header included."""
        options = self._get_options(2 * self._max_width)
        query = f"FROM {_format_call(options)} LIMIT {_HEAD_ROW_COUNT}"
        return [
            _strip_padding(row) or [""]
            for batch in query_file(self._path, query, options, _HEAD_ROW_COUNT)
            for row in zip(*(column.to_pylist() for column in batch.columns), strict=True)
        ] or [[""]]

    def iterate_batches(
        self, selection: str, parameters: Options, chunk_rows: int
    ) -> Iterator[pa.RecordBatch]:
        """Yields the data rows of ``selection``, SQL expressions over ``c0``, ``c1`` and so on.

        A scan that can't finish hands over to a slower one, which resumes at the same row.
        """
        next_index, header_count = self._first_row_index, 0
        select = partial(self._select, selection, parameters, chunk_rows)
        scan_leniently = partial(self._scan_rows, strict=False)
        for scan in self._scan_regular_rows, self._scan_rows, scan_leniently:
            try:
                for batch, row_count in scan(select, next_index):
                    next_index += row_count
                    header_count += row_count - len(batch)
                    if len(batch):
                        yield batch
                break
            except UserError as error:
                if scan == scan_leniently:
                    raise
                if scan == self._scan_rows and not self._can_relax(error):
                    raise
        if not self._is_reported and (self._title_count or header_count):
            message = "%s: skipped %d title line(s) and %d repeated header(s)"
            logger.info(message, self._path, self._title_count, header_count)
        self._is_reported = True

    def _can_relax(self, error: UserError) -> bool:
        """Whether strict mode failed on a row wider than the padding, or on mixed line endings.

        Lenient mode is used for nothing else, because it drops the text after a closing quote.
        """
        if "Expected Number of Columns" in str(error):
            return True
        with self._open_text() as text:
            while text.read(2**20):
                pass
            return isinstance(text.newlines, tuple)

    def _scan_regular_rows(self, select: Selector, start: int) -> CountedBatches:
        """Scans in parallel, and raises at an irregular row or, in DuckDB, a quoted line break."""
        for batch in select(self._get_irregular_condition(), parallel=True, strict_mode=True):
            rows, start = batch.slice(min(start, len(batch))), max(0, start - len(batch))
            if rows.columns[-1].true_count:
                raise UserError(f"{self._path} has an irregular row")
            yield rows.remove_column(rows.num_columns - 1), len(rows)

    def _scan_rows(self, select: Selector, start: int, strict: bool = True) -> CountedBatches:
        """Scans sequentially, and checks each irregular or multi-line row."""
        fields = ", ".join(f"c{index}" for index in range(len(self.names) + 1))
        condition = (
            rf"{self._get_irregular_condition()} OR regexp_matches(concat({fields}), '\r|\n')"
        )
        offset = continuation_count = 0
        for batch in select(f"CASE WHEN {condition} THEN [{fields}] END", strict_mode=strict):
            is_kept = np.arange(offset, offset + len(batch)) >= start
            row_count, irregular = int(is_kept.sum()), batch.columns[-1]
            indices = pc.indices_nonzero(irregular.is_valid()).to_pylist()
            for index, padded in zip(indices, irregular.drop_null().to_pylist(), strict=True):
                row = _strip_padding(padded)
                if is_kept[index] and (defect := self._find_defect(row)):
                    self._reject_line(offset + index + continuation_count, defect)
                is_kept[index] &= normalize_names(row) != self._normalized_header
                continuation_count += len(_CONTINUATION.findall('"'.join([*row, ""])))
            offset += len(batch)
            yield batch.remove_column(batch.num_columns - 1).filter(is_kept), row_count
        # DuckDB ends the scan at a quote that is never closed, and raises nothing.
        self._reject_line(
            offset + continuation_count, "unclosed quote on this or the previous line."
        )

    def _get_irregular_condition(self) -> str:
        """Returns SQL that is true for a row of the wrong width, and for a repeated header."""
        last, extra = self._min_field_count - 1, len(self.names)
        return (
            f"c{last} IS NULL OR c{extra} IS NOT NULL "
            f"OR CASE WHEN list_contains($column_names, c{last}) "
            "THEN list_contains($column_names, trim(c0, $name_padding)) ELSE false END"
        )

    def _find_defect(self, row: list[str]) -> str | None:
        separator, width = self._separator, len(self.names)
        field_counts = range(self._min_field_count, width + 1)
        if _contains_rows(row, separator, field_counts):
            return (
                "a quoted value starts here and encloses the following rows. Remove or close the "
                "stray quote. If this file doesn't quote its values, set its quote to ''."
            )
        names, header = normalize_names(row), self._normalized_header
        if names != header and sorted(names) == sorted(header):
            return (
                "this header has the columns in another order than the first one. "
                "Keep each part in its own file, and name them with a glob."
            )
        if len(row) in field_counts or not count_fields(row):
            return None
        actual = f"more than {width}" if len(row) > width else len(row)
        return (
            f"expected {width} fields as in {_shorten(separator.join(self._header))}; got "
            f"{actual}. Fix its fields or quotes, or set this file's separator or skip."
        )

    def _reject_line(self, index: int, defect: str) -> None:
        """Raises `UserError` for the non-empty line ``index``, if the file has that many."""
        for number, line in islice(self._iterate_lines(), index, None):
            raise UserError(f"{self._path}, line {number}, {_shorten(line)}: {defect}")

    def _iterate_lines(self) -> Iterator[tuple[int, str]]:
        """Yields the number and text of each line after ``skip`` that isn't empty."""
        with self._open_text() as text:
            for number, line in enumerate(iter(partial(text.readline, MAX_LINE_BYTES + 1), ""), 1):
                if len(line) > MAX_LINE_BYTES:
                    raise UserError(
                        f"{self._path}, line {number}: it exceeds the limit of {MAX_LINE_BYTES:,} "
                        "bytes. Check the line endings, or convert the file to Parquet."
                    )
                if line != "\n" and number > (self._source.skip or 0):
                    yield number, line.removesuffix("\n")

    @contextmanager
    def _open_text(self) -> Iterator[TextIOWrapper]:
        encoding = self._source.encoding.replace("utf-8", "utf-8-sig")
        try:
            # DuckDB reports invalid bytes, with their line number.
            with TextIOWrapper(pa.input_stream(self._path), encoding, errors="replace") as text:
                yield text
        except (OSError, UnicodeError) as error:
            raise UserError(f"{self._path} can't be read: {error}") from None

    def _select(
        self, selection: str, parameters: Options, chunk_rows: int, extra: str, **changes: Any
    ) -> Iterator[pa.RecordBatch]:
        options = self._get_options(len(self.names) + 1) | changes
        parameters = (
            parameters | options | {"column_names": self._header, "name_padding": NAME_PADDING}
        )
        query = f"SELECT {selection}, {extra} FROM {_format_call(options)}"
        return query_file(self._path, query, parameters, chunk_rows)

    def _get_options(self, field_count: int) -> Options:
        return {
            "auto_detect": False,
            "header": False,
            "hive_partitioning": False,
            "parallel": False,
            "strict_mode": False,
            "encoding": self._source.encoding,
            "skip": self._source.skip or 0,
            "delim": self._separator,
            "quote": self._source.quote,
            "escape": self._source.quote,
            "columns": {f"c{index}": "VARCHAR" for index in range(field_count)},
            "null_padding": True,
            # Empty fields stay empty strings, so that a null is always padding.
            "nullstr": "\0\0\1",
        }


def _format_call(options: Options) -> str:
    return f"read_csv($file{''.join(f', {name} = ${name}' for name in options)})"


def _strip_padding(fields: Iterable[str | None]) -> list[str]:
    return [field for field in fields if field is not None]


def _contains_rows(row: list[str], separator: str, field_counts: range) -> bool:
    """Whether a row's text has two lines that are rows themselves, with a number in one column.

    Two stray quotes make valid CSV, so only the enclosed lines tell them from a multi-line value.
    """
    fields = (field if _LINE_BREAK.search(field) else field.replace(separator, "") for field in row)
    numeric_columns: set[tuple[int, bool]] = set()
    for line in _LINE_BREAK.split(separator.join(fields)):
        if len(values := line.split(separator)) in field_counts:
            is_prose = f"{separator} " in line
            columns = {
                (index, is_prose)
                for index, value in enumerate(values)
                if NUMERIC_FIELD.fullmatch(value.strip())
            }
            if columns & numeric_columns:
                return True
            numeric_columns |= columns
    return False


def _shorten(text: str) -> str:
    return repr(text if len(text) <= 80 else f"{text[:77]}...")
