"""Reads a history from list columns, for training and serving alike."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchrec_ext.config.histories import HistoryConfig
from torchrec_ext.data import parsing
from torchrec_ext.data.dictionary import compute_fingerprints
from torchrec_ext.data.events import concat_ranges, to_offsets
from torchrec_ext.data.reader import add_error_context
from torchrec_ext.data.timestamps import DAY, SECOND, TIME_LIMIT, UNITS
from torchrec_ext.errors import UserError

GAP_UNITS = UNITS | {"minutes": 60 * SECOND, "hours": 3600 * SECOND, "days": DAY}

_BRACKETED_PATTERN = r"(?s)^[\[({].*[\])}]$"
_DELIMITED_PATTERN = r"^[\w.-]+([,^|;]\s*[\w.-]+)+$|^\d+(\s+\d+)+$"


class ParsedLists(NamedTuple):
    """The events of each row's history, end to end and oldest first, without padding.

    Attributes:
        values: Each list's canonical text, under its key in `HistoryConfig.lists`.
        times: int64 nanoseconds. Without `HistoryConfig.times`, the request is at time 0.
    """

    lengths: np.ndarray
    values: dict[str, pa.Array]
    times: np.ndarray


def parse_lists(
    spec: HistoryConfig,
    item_column: str,
    columns: Mapping[str, pa.Array] | pa.RecordBatch,
    parse_times: Callable[[pa.Array], np.ndarray],
    row_numbers: np.ndarray,
) -> ParsedLists:
    """Parses the list columns of ``spec``. Errors name a row by its entry in ``row_numbers``."""
    lists = {}
    for name in spec.list_columns:
        with add_error_context(f"column {name!r}"):
            lists[name] = split_lists(columns[name], spec.separator, spec.padding)
    id_list = spec.lists[item_column]
    lengths = parsing.get_list_lengths(lists[id_list])
    for name, values in lists.items():
        # A list of one missing value is written as an empty field.
        actual = parsing.get_list_lengths(values)
        if (is_unequal := (actual != lengths) & ((actual != 0) | (lengths != 1))).any():
            row = is_unequal.argmax()
            raise UserError(
                f"row {row_numbers[row]:,}: the list {name!r} has {actual[row]:,} elements and "
                f"{id_list!r} has {lengths[row]:,}; the lists of a history must have equal lengths"
            )

    with add_error_context(f"column {id_list!r}"):
        _validate_separator(columns[id_list], lengths, spec.separator)
        parsing.validate_ids(elements := lists[id_list].flatten())
        ids = parsing.to_text(elements)
        reason = "is NumPy's abbreviation of a long array. Write the whole lists"
        parsing.raise_if_invalid(ids, np.asarray(pc.equal(ids, "...")), reason)
    padding = pa.concat_arrays([parsing.to_text(pa.array([p])) for p in ("", spec.padding)])
    kept = np.flatnonzero(~np.asarray(pc.is_in(ids, padding)))
    offsets, rows = to_offsets(lengths), np.arange(len(lengths)).repeat(lengths)[kept]
    lengths = np.bincount(rows, minlength=len(lengths))
    # Each event's index from the end of its list, which is 1 for the last.
    ranks = -concat_ranges(-lengths, lengths)
    if spec.order == "newest_first":
        kept = kept[to_offsets(lengths)[rows] + ranks - 1]

    def take_elements(name: str) -> pa.Array:
        if len(elements := lists[name].flatten()) == len(ids):
            return elements.take(kept)
        sizes = parsing.get_list_lengths(lists[name])
        indices = kept - offsets[rows] + to_offsets(sizes)[rows]
        return elements.take(pa.array(indices, mask=sizes[rows] == 0))

    values = {}
    for column, name in spec.lists.items():
        with add_error_context(f"column {name!r}"):
            is_id = name == id_list
            values[column] = ids.take(kept) if is_id else parsing.to_text(take_elements(name))
    if not (name := spec.times or spec.gaps or "") or not len(kept):
        return ParsedLists(lengths, values, ranks * -SECOND)
    with add_error_context(f"column {name!r}"):
        elements = take_elements(name)
        if parsing.is_text(elements.type):
            elements = pc.ascii_trim_whitespace(elements)
        times = parse_times(elements) if spec.times else -_parse_gaps(elements, spec.gap_unit)
    if (is_reversed := (np.diff(times) < 0) & (np.diff(rows) == 0)).any():
        raise UserError(
            f"row {row_numbers[rows[is_reversed.argmax()]]:,}: the list {name!r} is not in the "
            f"order {spec.order}. Sort the lists by time, or change the history's order."
        )
    return ParsedLists(lengths, values, times)


def split_lists(values: pa.Array, separator: str, padding: object = None) -> pa.Array:
    """Returns lists as they are, and splits text. ``separator`` applies outside brackets."""
    values = parsing.to_plain_array(values)
    if parsing.is_list(values.type):
        return values
    text = pc.ascii_trim_whitespace(parsing.to_strings(values))
    is_bracketed = pc.match_substring_regex(text, _BRACKETED_PATTERN)
    if isinstance(padding, str) and padding:
        is_bracketed = pc.and_not(is_bracketed, pc.starts_with(text, padding))
    delimited = _mark_separators(pc.if_else(is_bracketed, None, text), separator)
    if is_bracketed.true_count:
        inner = pc.utf8_slice_codeunits(pc.if_else(is_bracketed, text, None), 1, -1)
        inner = pc.ascii_trim_whitespace(parsing.unwrap_numpy_scalars(inner))
        has_commas = pc.match_substring(inner, ",")
        inner = pc.if_else(has_commas, _mark_separators(inner, ","), _mark_separators(inner, " "))
        quotes = rf"""(^|{parsing.LIST_SEPARATOR})\s*(?:'([^']*)'|"([^"]*)")"""
        delimited = pc.coalesce(delimited, pc.replace_substring_regex(inner, quotes, r"\1\2\3"))
    is_empty = pc.is_in(delimited, pa.array(parsing.NULL_MARKERS, delimited.type))
    return pc.split_pattern(pc.if_else(is_empty, None, delimited), parsing.LIST_SEPARATOR)


def fingerprint_lists(columns: list[pa.Array]) -> np.ndarray:
    """Returns a uint64 for each row, which is equal for rows whose lists are all equal."""
    keys = (compute_fingerprints(parsing.to_strings(column)) for column in columns)
    return reduce(lambda total, key: total * np.uint64(31) + key, keys)


def _mark_separators(text: pa.Array, separator: str) -> pa.Array:
    if separator == " ":
        return pc.replace_substring_regex(text, r"\s+", parsing.LIST_SEPARATOR)
    return pc.replace_substring(text, separator, parsing.LIST_SEPARATOR)


def _validate_separator(values: pa.Array, lengths: np.ndarray, separator: str) -> None:
    """Rejects text with another separator, each value of which would be one unknown item."""
    if parsing.is_text(values.type) and lengths.max(initial=0) == 1:
        matches = np.asarray(pc.match_substring_regex(values, _DELIMITED_PATTERN).fill_null(False))
        if 2 * matches.sum() > lengths.sum():
            parsing.raise_if_invalid(
                values, matches, f"lacks the history's separator {separator!r}"
            )


def _parse_gaps(elements: pa.Array, unit: str) -> np.ndarray:
    gaps = parsing.to_numbers(elements)
    is_valid = (gaps >= 0) & (gaps * GAP_UNITS[unit] < TIME_LIMIT)
    parsing.raise_if_invalid(elements, ~is_valid, f"is not a number of {unit} before the request")
    # A history holds only events that are strictly earlier, and a gap may be rounded down to 0.
    return np.round(gaps * GAP_UNITS[unit]).astype(np.int64).clip(min=1)
