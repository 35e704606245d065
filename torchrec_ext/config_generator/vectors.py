"""Recognizes columns of vectors."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchrec_ext.data import parsing
from torchrec_ext.data.vector_parsing import split_elements

# Formatting every element of a wide column as text would take minutes.
_SAMPLE_ROWS = 256
# Fewer distinct elements than this are categories, such as sizes or version numbers.
_MIN_DISTINCT_ELEMENTS = 33
_MIN_QUANTIZED_LENGTH = 64
_ELEMENT_PATTERN = f"{parsing.NUMBER_PATTERN}|^[-+]?(?i:inf)?$"
# One number with a decimal comma or with digit groups, such as 1,234.5 or 1 234.5.
_GROUPED_NUMBER_PATTERN = r"^[-+]?\d{1,3}([,. ]\d{3})+([.,]\d+)?$|^[-+]?\d+,\d+$"


def detect_vector_length(values: pa.Array) -> int | None:
    """Returns the most common length, if the first values are lists of real numbers."""
    is_text = parsing.is_text(values.type)
    if not (is_text or parsing.is_list(values.type)):
        return None
    values = values.take(np.flatnonzero(~parsing.is_empty(values))[:_SAMPLE_ROWS])
    if is_text and pc.match_substring_regex(values, _GROUPED_NUMBER_PATTERN).true_count:
        return None
    lists = split_elements(values)
    elements = parsing.to_text(lists.flatten())
    if pc.match_substring_regex(elements, _ELEMENT_PATTERN).true_count <= 0.9 * len(elements):
        return None
    lengths = parsing.get_list_lengths(lists)
    length = int(np.bincount(lengths[lengths > 0]).argmax())
    if length < 2 or (lengths == length).sum() < 0.8 * np.count_nonzero(lengths):
        return None
    distinct = pc.unique(elements)
    is_real = pc.match_substring_regex(distinct, r"\.|[eE]-").true_count > 0.8 * len(distinct)
    # A long list of fixed length, with at most 8 bits per element, is a quantized vector.
    is_quantized = length >= _MIN_QUANTIZED_LENGTH and len(distinct) <= 256
    return length if is_quantized or (is_real and len(distinct) >= _MIN_DISTINCT_ELEMENTS) else None
