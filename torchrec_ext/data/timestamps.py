"""Parses times in common formats into int64 nanoseconds since 1970 in UTC."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchrec_ext.config.data import DataConfig
from torchrec_ext.data.database import connect
from torchrec_ext.data.parsing import VERSION, is_text, raise_if_invalid, to_numbers, to_text
from torchrec_ext.errors import UserError

SECOND = 10**9
DAY = 86_400 * SECOND
UNITS = {"seconds": SECOND, "milliseconds": 10**6, "microseconds": 10**3, "nanoseconds": 1}
# The years 1843 to 2096. Differences between such times fit int64 too.
TIME_LIMIT = 4 * 10**18

_ARROW_UNITS = {"s": SECOND, "ms": 10**6, "us": 10**3, "ns": 1}
# The years 1995 to 2050.
_SPREADSHEET_DAYS = (35_000, 55_000)
# By the number of digits.
_DIGIT_FORMATS = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_AMBIGUOUS_DIGIT_FORMATS = {
    6: "%y%m%d",
    8: "%y%m%d%H",
    10: "%y%m%d%H%M",
    12: "%y%m%d%H%M%S",
    17: "%Y%m%d%H%M%S%g",
}
# Fewer epoch times than this may all be valid dates by chance.
_MIN_DISTINCT_TIMES = 10
_FORMAT_SAMPLE_SIZE = 128
_TIME_FORMATS = ("%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%I:%M:%S %p", "%I:%M %p", "%H:%M:%S %z")
_ZONE_PATTERN = r"\d:\d\d(:\d\d(\.\d+)?)?\s*([zZ]$|[+-]\d|[A-Za-z]{3})"
_RFC_3339_PATTERN = (
    r"^(19|20)\d\d-\d\d-\d\d([T ]\d\d:\d\d:\d\d(\.\d{1,6})?(Z|[+-][01]\d:[0-5]\d)?)?$"
)


def _append_time_formats(*dates: str) -> list[str]:
    return [*dates, *(f"{date} {time}" for time, date in product(_TIME_FORMATS, dates))]


def _list_date_formats(order: str) -> list[str]:
    # %y comes first, because %Y would read 23 as the year 23.
    fields = [[year if f == "y" else f"%{f}" for f in order] for year in ("%y", "%Y")]
    return [separator.join(parts) for parts, separator in product(fields, "/.-")]


_FORMAT_FAMILIES = {
    "iso": _append_time_formats("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d"),
    "year-first": _append_time_formats(*_list_date_formats("ymd")),
    "day-first": _append_time_formats(*_list_date_formats("dmy")),
    "month-first": _append_time_formats(*_list_date_formats("mdy")),
    "month-name": _append_time_formats(
        *("%d-%b-%y", "%d-%b-%Y", "%d %b %Y", "%d %B %Y", "%a, %d %b %Y"),
        *("%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y"),
    ),
}


@dataclass(frozen=True)
class TimestampParser:
    """Parses times in one ``format``: a unit, an order of day, month and year, or ``strptime``'s.

    Timestamp types are accepted under any format, and ISO 8601 text under any named date format.
    A time with no zone is in ``time_zone``.
    """

    format: str
    time_zone: str = "UTC"

    @classmethod
    def from_config(
        cls, config: DataConfig, chunks: Iterable[pa.Array], version: int = VERSION
    ) -> "TimestampParser":
        """Returns the parser of the time column, whose ``chunks`` are read only to detect it."""
        time_format = config.time_format or cls.detect(chunks, version).format
        return cls(time_format, config.time_zone)

    @classmethod
    def detect(cls, chunks: Iterable[pa.Array], version: int = VERSION) -> "TimestampParser":
        """Finds the one format that fits a column. Stops reading once the rest are ruled out."""
        # For each remaining format, a digest of the times that it has parsed.
        digests, example = dict.fromkeys(_FORMAT_FAMILIES, 0), None
        for chunk in chunks:
            if pa.types.is_temporal(chunk.type):
                return cls("iso")
            text = to_text(chunk)
            text = text.filter(pc.not_equal(text, ""))
            if not len(text):
                continue
            if example is None and (time_format := _detect_from_sample(text, version)):
                return cls(time_format)
            example, text = example or text[0].as_py(), pc.unique(text)
            # A format is slow where it fails, so a sample rules out most formats first.
            sample = text[:: 1 + len(text) // _FORMAT_SAMPLE_SIZE]
            digests, has_times = _select_formats(sample, digests)
            if len(digests) == 1 or not has_times:
                break
            if len(sample) < len(text):
                digests, _ = _select_formats(text, digests)
        if len(set(digests.values())) > 1:
            raise UserError(
                f"dates like {example!r} are ambiguous; set data.time_format to "
                + " or ".join(digests)
            )
        return cls(next(iter(digests)))

    def parse(self, column: pa.Array, advice: str = "fix it or set data.time_format") -> np.ndarray:
        """Returns each value's nanoseconds. Raises ``UserError`` for a missing or invalid one."""
        is_local: pa.Array | bool = False
        if pa.types.is_temporal(column.type):
            unit = getattr(column.type, "unit", "s")
            ticks, scale = column.cast(pa.timestamp(unit)).cast(pa.int64()), _ARROW_UNITS[unit]
            is_local = getattr(column.type, "tz", None) is None
        elif self.format in UNITS:
            ticks, scale = _parse_epoch(column, UNITS[self.format])
        else:
            text = to_text(column)
            ticks, scale = _parse_text(text, self.format), 1000
            if self.time_zone != "UTC" and "%Z" not in self.format:
                is_local = pc.invert(pc.match_substring_regex(text, _ZONE_PATTERN))
        values = ticks.fill_null(TIME_LIMIT).to_numpy()
        reason = f"is not a time in the format {self.format!r}; {advice}"
        raise_if_invalid(column, np.abs(values) >= TIME_LIMIT // scale, reason)
        times = values.astype(np.int64, copy=False) * scale
        if self.time_zone == "UTC" or is_local is False:
            return times
        local_times = pa.array(times, pa.timestamp("ns"))
        zoned = pc.assume_timezone(
            local_times, self.time_zone, ambiguous="earliest", nonexistent="latest"
        )
        return np.where(is_local, zoned.cast(pa.int64()), times)

    def has_larger_unit(self, times: np.ndarray, latest: int) -> np.ndarray:
        """Returns which times are so far below ``latest`` that they must be in a larger unit."""
        return (times < latest // 500) & (latest > 0 and UNITS.get(self.format, SECOND) < SECOND)

    def get_output_type(self, input_type: pa.DataType, times: np.ndarray) -> pa.DataType:
        """Returns the type for `to_array`: the input's own or, for text, the one it represents."""
        if not is_text(input_type):
            return input_type
        if self.format in UNITS:
            parts = np.array_split(times, 1 + len(times) // 2**16)  # Avoids a full copy.
            has_fractions = any((part % UNITS[self.format]).any() for part in parts)
            return pa.float64() if has_fractions else pa.int64()
        return pa.int64() if self.format in _DIGIT_FORMATS.values() else pa.timestamp("us")

    def to_array(self, times: np.ndarray, data_type: pa.DataType) -> pa.Array:
        """Inverts `parse`."""
        if self.format in UNITS and pa.types.is_integer(data_type):
            return pa.array(times // UNITS[self.format]).cast(data_type)
        if self.format in UNITS and not pa.types.is_temporal(data_type):
            numbers = times // 1000 / (UNITS[self.format] / 1000)
            return pa.array(numbers).cast(data_type, safe=False)
        timestamps = pa.array(times, pa.timestamp("ns"))
        if self.time_zone != "UTC" and getattr(data_type, "tz", None) is None:
            timestamps = pc.local_timestamp(timestamps.cast(pa.timestamp("ns", self.time_zone)))
        if pa.types.is_temporal(data_type):
            return timestamps.cast(data_type)
        # Arrow's %S includes the fraction of the second, and it has no %g.
        unit, time_format = "ms" if "%g" in self.format else "s", self.format.replace("%g", "")
        text = pc.strftime(timestamps.cast(pa.timestamp(unit), safe=False), time_format)
        return pc.replace_substring(text, ".", "").cast(data_type)


def _select_formats(text: pa.Array, digests: dict[str, int]) -> tuple[dict[str, int], bool]:
    """Returns the updated digests of the formats that parse the most values, and whether any does.

    Invalid values are reported later, after ``data.keep`` has been applied.
    """
    parsed = {name: _parse_text(text, name) for name in digests}
    min_failures = min(times.null_count for times in parsed.values())
    digests = {
        name: hash((digests[name], times.fill_null(0).to_numpy().tobytes()))
        for name, times in parsed.items()
        if times.null_count == min_failures
    }
    return digests, min_failures < len(text)


def _detect_from_sample(text: pa.Array, version: int) -> str | None:
    """Returns the format if a sample determines it: ISO dates, digit strings or an epoch unit."""
    sample = text[:: max(1, len(text) // 1000)]
    if pc.all(pc.match_substring_regex(sample, r"^\d{4}-")).as_py():
        return "iso"
    sample = sample.filter(pc.match_substring_regex(sample, r"^-?\d+(\.\d*)?([eE][+-]?\d+)?$"))
    if not len(sample):
        return None
    if time_format := _detect_digit_format(sample, version):
        return time_format
    magnitudes = np.abs(to_numbers(sample))
    if _SPREADSHEET_DAYS[0] < magnitudes.min() and magnitudes.max() < _SPREADSHEET_DAYS[1]:
        raise UserError(
            f"times like {sample[0]} look like a spreadsheet's day numbers. "
            "Save them as dates or, if they are seconds, set data.time_format to seconds."
        )
    median = np.median(magnitudes)
    units = (unit for unit, scale in UNITS.items() if median * scale < TIME_LIMIT)
    return next(units, "nanoseconds")


def _detect_digit_format(sample: pa.Array, version: int) -> str | None:
    """Returns the format of dates without separators, such as 2023111422."""
    digit_count = len(sample[0].as_py())

    def is_valid(time_format: str | None, pattern: str) -> bool:
        if time_format is None or not pc.all(pc.match_substring_regex(sample, pattern)).as_py():
            return False
        # One invalid date must be reported as such, and not turn the column into epoch times.
        return _parse_text(sample, time_format).null_count <= (len(sample) - 1) // 20

    if version == 1 and digit_count == 10:
        return None
    if is_valid(time_format := _DIGIT_FORMATS.get(digit_count), "^(19|20)"):
        return time_format
    time_format = _AMBIGUOUS_DIGIT_FORMATS.get(digit_count)
    is_testable = version > 1 and len(pc.unique(sample)) >= _MIN_DISTINCT_TIMES
    if is_testable and is_valid(time_format, rf"^[0-2]\d{{{digit_count - 1}}}$"):
        raise UserError(
            f"times like {sample[0]} may be dates or epoch times; "
            f"set data.time_format to {time_format!r}, or to a unit such as seconds"
        )
    return None


def _parse_epoch(column: pa.Array, scale: int) -> tuple[pa.Array, int]:
    """Returns ticks and their length. Integers stay exact, and fractions keep microseconds."""
    try:
        return column.cast(pa.int64()), scale
    except pa.ArrowInvalid:
        microseconds = np.round(to_numbers(column) * (scale / 1000))
        ticks = np.nan_to_num(microseconds, nan=TIME_LIMIT).clip(-TIME_LIMIT, TIME_LIMIT)
        return pa.array(ticks.astype(np.int64)), 1000


def _parse_text(text: pa.Array, time_format: str) -> pa.Array | pa.ChunkedArray:
    """Returns microseconds, and null where a value doesn't fit the format."""
    # A DuckDB query takes longer to start than a served request takes to score.
    if time_format in _FORMAT_FAMILIES and all(
        pc.all(pc.match_substring_regex(part, _RFC_3339_PATTERN)).as_py()
        for part in (text[:1], text)
    ):
        has_zone = re.search(_ZONE_PATTERN, text[0].as_py())
        with suppress(pa.ArrowInvalid):  # An invalid date, or a zone in only some values.
            return text.cast(pa.timestamp("us", "UTC" if has_zone else None)).cast(pa.int64())
    encoded = text.dictionary_encode()
    return _parse_with_duckdb(encoded.dictionary, time_format).take(encoded.indices)


def _parse_with_duckdb(text: pa.Array, time_format: str) -> pa.ChunkedArray:
    # Given any format with an offset, DuckDB reads 31 November as 1 December, and carries one
    # row's offset over to the next. So such a time must first be valid without its offset.
    query = r"""
        SELECT CASE WHEN time >= epoch_us(DATE '1001-01-01') THEN time END FROM (
            SELECT coalesce(
                CASE WHEN $iso AND regexp_matches(text, '^\d{4}[-/]')
                    THEN epoch_us(TRY_CAST(text AS TIMESTAMPTZ)) END,
                epoch_us(try_strptime(text, $formats)),
                CASE WHEN try_strptime(regexp_replace(text, $offset, ''), $formats) IS NOT NULL
                    THEN epoch_us(try_strptime(text, $offset_formats)) END
            ) AS time FROM input)
    """
    # DuckDB tries the formats in order. Two that match one value have equal punctuation, so this
    # stable sort changes only the speed.
    punctuation = _get_punctuation("".join(text[:1].to_pylist()))
    formats = sorted(
        _FORMAT_FAMILIES.get(time_format, [time_format]),
        key=lambda entry: _get_punctuation(entry) != punctuation,
    )
    parameters = {
        "iso": time_format in _FORMAT_FAMILIES,
        "formats": list(dict.fromkeys(entry.removesuffix("%z").rstrip() for entry in formats)),
        "offset_formats": [entry for entry in formats if entry.endswith("%z")] or formats,
        "offset": r"\s*(Z|[+-]\d\d:?(\d\d)?)$",
    }
    try:
        with connect() as connection:
            connection.register("input", pa.table({"text": text}))
            return connection.sql(query, params=parameters).to_arrow_table().column(0)
    except duckdb.InvalidInputException as error:
        raise UserError(f"data.time_format can't be used: {error}") from None


def _get_punctuation(text: str) -> list[str]:
    return re.findall("[-/.:,]", text)
