"""Converts the Python values, arrays and data frames of a request to `Rows`."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from datetime import date, datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchrec_ext.data.parsing import (
    LIST_SEPARATOR,
    is_text,
    to_plain_array,
    to_strings,
)
from torchrec_ext.data.reader import add_error_context, find_column, normalize_name
from torchrec_ext.errors import UserError
from torchrec_ext.serving.rows import Rows, repeat_value

# Converts a sequence, given its column's name.
type Converter = Callable[[str, Any], pa.Array]

# Each dict gets a value for every key, which is quadratic if each has keys of its own.
_MAX_PADDING_FACTOR, _MIN_CHECKED_VALUES = 100, 10_000_000
_CONVERSION_ERRORS = (ValueError, TypeError, OverflowError, NotImplementedError)


def to_columns(data: Any, id_column: str | None, max_rows: int) -> Mapping[Any, Any]:
    """Returns the unconverted columns of a table, a dict of arrays, or a list of IDs and dicts."""
    if isinstance(data, Mapping):
        return data
    if isinstance(data, pa.Table | pa.RecordBatch):
        return dict(zip(data.column_names, data.columns, strict=True))
    if hasattr(data, "columns") and hasattr(data, "shape"):
        return {name: data[name] for name in data.columns}
    if not _is_sequence(data):
        raise UserError(f"expected a list, a dict of arrays or a table; got {data!r:.200}")
    if getattr(data, "ndim", 1) > 1:
        raise UserError(f"expected a one-dimensional array of IDs; got shape {list(data.shape)}")
    check_row_count(len(data), max_rows)
    if id_column is None and not all(isinstance(entry, Mapping) and entry for entry in data):
        raise UserError("the model has no item ID, so each row must be a dict of columns")
    types = set(map(type, data)) if isinstance(data, list | tuple) else ()
    if not any(issubclass(value_type, Mapping) for value_type in types):
        return {id_column: data} if id_column else {}
    records = [entry if isinstance(entry, Mapping) else {id_column: entry} for entry in data]
    names, value_count = sorted(set().union(*records), key=str), sum(map(len, records))
    if len(records) * len(names) > max(_MAX_PADDING_FACTOR * value_count, _MIN_CHECKED_VALUES):
        raise UserError(
            f"{len(records):,} dicts have {len(names):,} distinct keys but only {value_count:,} "
            "values; expected the keys to be column names"
        )
    columns: dict[Any, list[Any]] = {}
    first_names: dict[str, Any] = {}
    for name in names:
        values = [record.get(name) for record in records]
        # Records may have one name in different letter cases, unless a record has both.
        first = first_names.setdefault(normalize_name(name), name)
        if first == name or any(first in record and name in record for record in records):
            columns[name] = values
        else:
            pairs = zip(values, columns[first], strict=True)
            columns[first] = [other if value is None else value for value, other in pairs]
    return columns


def to_rows(
    columns: Mapping[Any, Any], names: Collection[str], max_rows: int, convert: Converter
) -> Rows:
    """Converts those of ``columns`` that are in ``names``. A scalar is repeated for every row."""
    lengths = {len(values) for values in columns.values() if _is_sequence(values)}
    if len(lengths) > 1:
        raise UserError(f"the columns have different lengths: {sorted(lengths)}")
    row_count = max(lengths, default=1 if columns else 0)
    check_row_count(row_count, max_rows)
    if not row_count:
        return dict.fromkeys(names, pa.nulls(0))
    rows, given_names = {}, [name for name in columns if isinstance(name, str)]
    for name in names:
        if (given_name := find_column(name, given_names)) is not None:
            with add_error_context(f"column {name!r}"):
                if _is_sequence(values := columns[given_name]):
                    rows[name] = convert(name, values)
                else:
                    rows[name] = repeat_value(convert(name, [values]), row_count)
    return rows


def to_array(values: Any, version: int, decimal: str = ".") -> pa.Array:
    """Converts a sequence. Values of several types become the text of `parsing.to_strings`.

    Args:
        decimal: The decimal separator that the column's text is parsed with.
    """
    if hasattr(values, "detach"):
        try:
            values = values.numpy(force=True)
        except TypeError:
            raise UserError(f"a tensor of type {values.dtype} is not supported") from None
    elif str(getattr(values, "dtype", "")) == "Object":
        # Polars exports Python objects, such as UUIDs, to Arrow as their addresses.
        values = list(values)
    if (
        isinstance(values, np.ndarray)
        and values.ndim == 2
        and values.dtype.kind == "f"
        and values.size
    ):
        values = pa.FixedSizeListArray.from_arrays(values.flatten(), values.shape[1])
    with suppress(*_CONVERSION_ERRORS):
        if hasattr(values, "__arrow_c_stream__") and not hasattr(values, "iloc"):
            values = pa.chunked_array(values)
        array = values
        if not isinstance(values, pa.Array | pa.ChunkedArray):
            array = pa.array(values, from_pandas=True)
        if isinstance(array, pa.ChunkedArray):
            array = array.combine_chunks()
        # Arrow would coerce a number, or a datetime with another zone, to the first one's type.
        is_coerced = pa.types.is_temporal(array.type) and isinstance(values, list | tuple)
        if not is_coerced or len(_group_by_type(values)) == 1:
            return to_plain_array(array)
    return _format_mixed_values(list(values), version, decimal)


def to_time_array(values: Any, version: int, parse: Callable[[pa.Array], np.ndarray]) -> pa.Array:
    """Like `to_array`. A mix of datetimes and other types is parsed type by type, to timestamps."""
    array = to_array(values, version)
    if not is_text(array.type) or isinstance(values, pa.Array | pa.ChunkedArray):
        return array
    values = list(values)
    groups = _group_by_type(values)
    if not any(isinstance(values[indices[0]], date | np.datetime64) for indices in groups):
        return array
    times, is_null = np.zeros(len(values), np.int64), np.ones(len(values), bool)
    for indices in groups:
        times[indices] = parse(to_array([values[index] for index in indices], version))
        is_null[indices] = False
    return pa.array(times, pa.timestamp("ns", "UTC"), mask=is_null)


def to_list_value(values: Any, version: int, max_length: int) -> pa.Array:
    """Converts one list, or the text of one, to an array of one value."""
    if not _is_sequence(values):
        return to_array([values], version)
    check_row_count(len(values), max_length)
    elements = to_array(values, version)
    return pa.LargeListArray.from_arrays([0, len(elements)], elements)


def fill_nulls(values: pa.Array, default: pa.Array, version: int, decimal: str) -> pa.Array:
    """Replaces each null with the one value of ``default``. See `to_array`."""
    if not values.null_count:
        return values
    if values.null_count == len(values):
        return repeat_value(default, len(values))
    indices = np.where(values.is_null(), len(values), np.arange(len(values)))
    if values.type != default.type:
        values, default = (_format_array(part, version, decimal) for part in (values, default))
    return pa.concat_arrays([values, default]).take(indices)


def check_row_count(row_count: int, max_rows: int) -> None:
    """Raises ``UserError`` if one argument of a request has too many rows."""
    if row_count > max_rows:
        raise UserError(f"{row_count:,} rows exceed the limit of {max_rows:,} for one request")


def _is_sequence(values: Any) -> bool:
    is_scalar = isinstance(values, str | bytes | bytearray | set | frozenset | Mapping | pa.Scalar)
    return hasattr(values, "__len__") and not is_scalar and getattr(values, "ndim", 1) > 0


def _group_by_type(values: list[Any] | tuple[Any, ...]) -> list[list[int]]:
    groups: dict[tuple[type, bool], list[int]] = {}
    for index, value in enumerate(values):
        if value is not None:
            is_naive = isinstance(value, datetime) and value.tzinfo is None
            groups.setdefault((type(value), is_naive), []).append(index)
    return list(groups.values())


def _format_array(values: pa.Array, version: int, decimal: str) -> pa.Array:
    text = to_strings(values, version)
    # Among decimal commas, the point of 1.234 would be a thousands separator.
    is_number = pa.types.is_floating(values.type) or pa.types.is_decimal(values.type)
    return pc.replace_substring(text, ".", decimal) if is_number else text


def _format_mixed_values(values: list[Any], version: int, decimal: str) -> pa.Array:
    """Formats values that have no common Arrow type, such as ``[7, "new"]`` or ``[2**64]``."""
    text: list[str | None] = [None] * len(values)
    for indices in _group_by_type(values):
        group = [values[index] for index in indices]
        for index, string in zip(indices, _format_values(group, version, decimal), strict=True):
            text[index] = string
    return pa.array(text, pa.large_string())


def _format_values(values: list[Any], version: int, decimal: str) -> list[str | None]:
    """Formats values of one type."""
    example = values[0]
    if _is_sequence(example):
        bags = (to_strings(to_array(value, version), version).to_pylist() for value in values)
        return [LIST_SEPARATOR.join(bag) for bag in bags]
    if isinstance(example, int):
        return list(map(str, values))
    if isinstance(example, datetime):
        return [value.isoformat() if value == value else None for value in values]
    if getattr(example, "ndim", None) == 0 and not isinstance(example, np.generic):
        values = [value.item() for value in values]
    try:
        return _format_array(pa.array(values, from_pandas=True), version, decimal).to_pylist()
    except _CONVERSION_ERRORS:
        raise UserError(f"the value {example!r:.200} has an unsupported type") from None
