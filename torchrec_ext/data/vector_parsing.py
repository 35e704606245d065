"""Reads vectors from list columns, and from the text that CSV writers make of lists."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchrec_ext.config.features import MAX_EMBEDDING_DIM
from torchrec_ext.data import parsing
from torchrec_ext.data.events import to_offsets
from torchrec_ext.errors import UserError

_DELIMITER_PATTERN = rf"\s*[|;{parsing.LIST_SEPARATOR}]\s*|\s+"
_TOO_LONG = f"has more than {MAX_EMBEDDING_DIM:,} elements"
# Vectors are converted this many at a time, which bounds the temporary copies.
BLOCK_ROWS = 2**13


class ParsedVectors(NamedTuple):
    """Which values are present, and those as a finite float32 matrix."""

    is_present: np.ndarray
    matrix: np.ndarray


def parse_vectors(
    values: pa.Array, length: int | None = None, item_ids: pa.Array | None = None
) -> ParsedVectors:
    """Parses a column. A null, a null marker and an empty list are missing.

    Args:
        length: The number of elements that each vector must have. By default, the most common.
        item_ids: The item of each value, which an error then names.
    """

    def raise_if_invalid(is_invalid: np.ndarray, reason: str) -> None:
        if item_ids is not None and is_invalid.any():
            item = item_ids[int(is_invalid.argmax())].as_py()
            raise UserError(f"the vector of the item {item!r} {reason}")
        parsing.raise_if_invalid(values, is_invalid, reason)

    starts = range(0, len(values) or 1, BLOCK_ROWS)
    blocks = [_parse_block(values[start : start + BLOCK_ROWS]) for start in starts]
    lengths, elements = map(np.concatenate, zip(*blocks, strict=True))
    if not np.isfinite(elements).all():
        is_invalid = np.arange(len(values)) == lengths.cumsum().searchsorted(
            np.isfinite(elements).argmin(), side="right"
        )
        raise_if_invalid(is_invalid, "has an element that is not a finite float32 number")
    is_present = lengths > 0
    if length is None and not is_present.any():
        raise UserError("no item has a vector")
    length = length or int(np.bincount(lengths[is_present]).argmax())
    raise_if_invalid(lengths > MAX_EMBEDDING_DIM, _TOO_LONG)
    if (is_invalid := is_present & (lengths != length)).any():
        actual = lengths[is_invalid.argmax()]
        raise_if_invalid(is_invalid, f"has length {actual}; expected {length}")
    # -0.0 becomes 0.0, so that equal vectors have equal bytes.
    elements += 0
    return ParsedVectors(is_present, elements.reshape(-1, length))


def to_float_lists(values: pa.Array) -> pa.Array:
    """Returns lists of float32, which `parse_vectors` reads as it would read ``values``."""
    lengths, elements = _parse_block(values)
    parsing.raise_if_invalid(values, lengths > MAX_EMBEDDING_DIM, _TOO_LONG)
    return pa.LargeListArray.from_arrays(to_offsets(lengths), elements)


def split_elements(values: pa.Array) -> pa.Array:
    """Returns the values as lists, whose elements may still be text."""
    values = parsing.to_plain_array(values)
    if parsing.is_list(values.type):
        return values
    text = parsing.unwrap_numpy_scalars(parsing.to_strings(values))
    text = pc.ascii_trim(text, "[](){} \t\r\n")
    text = pc.if_else(parsing.is_empty(text), None, text)
    # Text with a comma is split only there, so that decimal commas give an invalid element.
    without_commas = pc.if_else(pc.match_substring(text, ","), None, text)
    text = pc.coalesce(pc.replace_substring_regex(without_commas, _DELIMITER_PATTERN, ","), text)
    return pc.split_pattern(text, ",")


def _parse_block(values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Returns each value's length, and all elements, with NaN for a null."""
    lists = split_elements(values)
    elements = lists.flatten()
    if pa.types.is_nested(elements.type):
        parsing.raise_if_invalid(values, ~parsing.is_blank(values), "is not a list of numbers")
    if parsing.is_text(elements.type):
        elements = pa.array(parsing.to_numbers(pc.ascii_trim_whitespace(elements)))
    numbers = elements.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
    return parsing.get_list_lengths(lists), numbers
