"""Infers a column's kind from a sample of its text and from its name."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchrec_ext.config_generator.sample import Sample
from torchrec_ext.config_generator.vectors import detect_vector_length
from torchrec_ext.data import parsing
from torchrec_ext.data.timestamps import SECOND, UNITS, TimestampParser
from torchrec_ext.errors import UserError

# A column with at most this many distinct values is categorical, even if they are numbers.
LOW_CARDINALITY = 32
# The year 1989. Smaller numbers are durations.
MIN_EPOCH_SECONDS = 6e8

_MAX_CATEGORY_COUNT = 1000
# No quantity is typically as large as a random 32-bit ID.
_MIN_RANDOM_ID = 5e8
_LIST_SEPARATORS, _BRACKETED = "|;,^", r"^\[(.*)\]$"
# Integers are IDs or times only if the column's name ends in one of these words.
_ID_WORDS = {"id", "uid", "key", "code", "sku", "zip", "zipcode", "postcode", "hash"}
_ID_WORDS |= {"artist", "author", "brand", "category", "channel", "city", "creator", "seller"}
_TIME_WORDS = {"time", "timestamp", "ts", "date", "dt", "at", "ms", "epoch", "created", "updated"}
_TIMES_DESCRIPTION = "dates or times"
_FORMATTED_NUMBER = r"^[-+$€£]*\d{1,3}([,.'\pZ]?\d{3})*([.,]\d+)?\pZ?[%€]?$"
_DECIMAL_COMMA_NUMBER = r"^[-+]?(\d+|[1-9]\d{0,2}(\.\d{3})+)(,\d+)?([eE][-+]?\d+)?$"
_COMMA_GROUPED_INTEGER = r"^[-+]?[1-9]\d{0,2},\d{3}$"
_POINT_GROUPED_INTEGER = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"
_FLOAT = r"^[-+]?(\d*\.\d+|\d+(\.\d*)?[eE][-+]\d+)$"
_HEXADECIMAL = r"^([0-9a-f]{8})+$|^([0-9A-F]{8})+$"


@dataclass(frozen=True)
class ColumnProfile:
    """How to use a column.

    Attributes:
        kind: ``None`` omits the column.
        description: What it contains, or why it is omitted.
        cardinality: The estimated number of distinct values, or of distinct list elements.
        settings: The feature settings that parse it.
        is_invalid: Whether it is omitted because some values can't be parsed.
    """

    kind: Literal["ids", "categories", "lists", "numbers", "vectors"] | None
    description: str
    cardinality: int = 0
    settings: dict[str, Any] = field(default_factory=dict)
    is_invalid: bool = False


def profile_ids(sample: Sample, column: str) -> ColumnProfile:
    """Returns the profile of a column that is known to contain IDs."""
    count = sample.estimate_distinct_count(column)
    return ColumnProfile("ids", f"{'about ' * (sample.fraction < 1)}{count:,} IDs", count)


def profile_vectors(values: pa.Array) -> ColumnProfile | None:
    """Returns the profile of a column of vectors, or ``None`` if the values are anything else."""
    if (length := detect_vector_length(values)) is None:
        return None
    settings = {"kind": "vector", "length": length}
    return ColumnProfile("vectors", f"vectors of {length:,} numbers", settings=settings)


def profile_column(sample: Sample, column: str, data_type: pa.DataType) -> ColumnProfile:
    """Infers a column's kind. ``data_type`` is its type in the file."""
    text = sample.drop_missing(column)
    distinct, cardinality = pc.unique(text), sample.estimate_distinct_count(column)
    if not len(text) or len(pc.unique(sample.columns[column])) == 1:
        return ColumnProfile(None, "constant" if len(text) else "empty")
    if profile := profile_vectors(distinct):
        return profile
    if parsing.is_list(data_type):
        return _profile_lists(_split_elements(distinct, parsing.LIST_SEPARATOR), separator="|")
    # Some hashes look like dates, or like numbers with an exponent.
    is_hash = _match_fraction(distinct, _HEXADECIMAL) == 1 > _match_fraction(distinct, r"^\d+$")
    if pa.types.is_temporal(data_type) or (
        not is_hash and _contains_times(column, distinct[:1000])
    ):
        return ColumnProfile(None, _TIMES_DESCRIPTION)
    if profile := _detect_lists(distinct):
        return profile

    is_id = _get_last_word(column) in _ID_WORDS or _match_fraction(distinct, r"^0\d+$") > 0
    is_id |= is_hash
    is_high_cardinality = cardinality > LOW_CARDINALITY
    if is_high_cardinality and not is_id:
        if profile := _detect_numbers(distinct, cardinality):
            return profile
        if _match_fraction(distinct, r"\S+\s+\S+\s+\S+\s+\S") > 0.5:
            return ColumnProfile(None, "free text")
    elif not is_id and (profile := _detect_numbers(distinct, cardinality)) and profile.settings:
        return profile  # As a category, the text "0,1" wouldn't match the number 0.1.
    if is_high_cardinality and cardinality > 0.9 * len(text) / sample.fraction:
        return ColumnProfile(None, "different in nearly every row")
    if cardinality > _MAX_CATEGORY_COUNT or (is_id and is_high_cardinality):
        return profile_ids(sample, column)
    return ColumnProfile("categories", f"{cardinality:,} categories", cardinality)


def prefer_categories(profile: ColumnProfile, text: pa.Array) -> ColumnProfile:
    """Returns the profile of categories in place of one of numbers, if all are integers."""
    if profile.kind != "numbers" or _match_fraction(text, r"^(-?\d+)?$") < 1:
        return profile
    return ColumnProfile("categories", f"{profile.cardinality:,} categories", profile.cardinality)


def is_time_column(column: str, profile: ColumnProfile) -> bool:
    """Returns whether a column's values, or its whole name, suggest the time of an event."""
    return profile.description == _TIMES_DESCRIPTION or column.lower() in ("time", "timestamp")


def is_row_id(sample: Sample, column: str) -> bool:
    """Returns whether a column's integers count or identify the rows, and measure nothing."""
    text = sample.drop_missing(column)
    if len(text) <= LOW_CARDINALITY or _match_fraction(text, r"^-?\d{1,300}$") < 1:
        return False
    numbers = parsing.to_numbers(text)
    # A counter may start again in each file.
    if abs(np.sign(np.diff(numbers)).mean()) > 0.95:
        return True
    is_unique = len(pc.unique(text)) > 0.99 * len(text)
    is_dense = np.ptp(numbers) < 10 * sample.row_count
    return bool(is_unique and (is_dense or np.median(np.abs(numbers)) > _MIN_RANDOM_ID))


def split_words(name: str) -> list[str]:
    """Returns the lowercase words of a name in snake case or camel case."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]


def _detect_numbers(distinct: pa.Array, cardinality: int) -> ColumnProfile | None:
    with_commas = distinct.filter(pc.match_substring(distinct, ","))
    if (
        len(with_commas) > len(distinct) / 20
        and _match_fraction(distinct, _DECIMAL_COMMA_NUMBER) == 1
    ):
        if _match_fraction(with_commas, _COMMA_GROUPED_INTEGER) < 1:
            return ColumnProfile("numbers", "numbers", cardinality, {"decimal": ","})
        example = with_commas[0].as_py()
        description = f"numbers like {example!r}, whose comma may separate decimals or thousands"
        return ColumnProfile(None, description, is_invalid=True)
    try:
        parsing.to_numbers(distinct)
    except UserError as error:
        if _match_fraction(distinct, _FORMATTED_NUMBER) > 0.9:
            return ColumnProfile(None, f"mostly numbers, but {error}", is_invalid=True)
        return None
    if example := _find_point_grouped_integer(distinct):
        description = f"numbers like {example!r}, whose point may separate decimals or thousands"
        return ColumnProfile(None, description, is_invalid=True)
    return ColumnProfile("numbers", "numbers", cardinality)


def _find_point_grouped_integer(distinct: pa.Array) -> str | None:
    """Returns a value such as 1.234 if, as decimals, such values would be far below the others."""
    with_points = distinct.filter(pc.match_substring(distinct, "."))
    is_grouped = (
        len(with_points) > LOW_CARDINALITY
        and _match_fraction(with_points, _POINT_GROUPED_INTEGER) == 1
        and _match_fraction(distinct, r"^[-+]?\d{4}") == 0
        and _match_fraction(distinct, r"^[-+]?\d{3}$") > 0.05
        and np.median(np.abs(parsing.to_numbers(with_points))) < 100
    )
    return with_points[0].as_py() if is_grouped else None


def _detect_lists(distinct: pa.Array) -> ColumnProfile | None:
    """Values are lists if their parts recur in other combinations, unlike "Paris, France"."""
    # Data frames write lists to CSV in brackets.
    settings = {"extract": _BRACKETED} if _match_fraction(distinct, _BRACKETED) == 1 else {}
    if settings:
        distinct = pc.utf8_slice_codeunits(distinct, 1, -1)
    for separator in _LIST_SEPARATORS:
        lists = distinct.filter(pc.match_substring(distinct, separator))
        if len(lists) <= len(distinct) / 20:
            continue
        if settings or _match_fraction(lists, _FORMATTED_NUMBER) < 1:
            elements = _split_elements(distinct, separator)
            is_recurring = len(elements) >= 2 * len(pc.unique(elements))
            if separator == "|" or is_recurring or _is_vector(elements):
                return _profile_lists(elements, separator=separator, **settings)
    return None


def _profile_lists(elements: pa.Array, **settings: str) -> ColumnProfile:
    if _is_vector(elements):
        return ColumnProfile(None, "lists of floats that differ in length, so not vectors")
    cardinality = len(pc.unique(elements))
    return ColumnProfile("lists", f"lists of {cardinality:,} values", cardinality, settings)


def _is_vector(elements: pa.Array) -> bool:
    distinct = pc.unique(elements)
    return len(distinct) > LOW_CARDINALITY and _match_fraction(distinct, _FLOAT) > 0.8


def _split_elements(distinct: pa.Array, separator: str) -> pa.Array:
    elements = parsing.to_text(pc.split_pattern(distinct, separator).flatten())
    return elements.filter(~parsing.is_empty(elements))


def _contains_times(column: str, text: pa.Array) -> bool:
    if _match_fraction(text, r"\d.{4,}\d") < 1:
        return False
    try:
        parser = TimestampParser.detect([text])
    except UserError:
        return True  # They are dates in an ambiguous format.
    try:
        median_time = np.median(parser.parse(text))
    except UserError:
        return False
    is_epoch = _get_last_word(column) in _TIME_WORDS and median_time > MIN_EPOCH_SECONDS * SECOND
    return bool(parser.format not in UNITS or is_epoch)


def _get_last_word(name: str) -> str:
    return ["", *split_words(name)][-1]


def _match_fraction(text: pa.Array, pattern: str) -> float:
    return pc.match_substring_regex(text, pattern).true_count / len(text)
