"""The meaning of a raw value as text or as a number, whatever its type.

Training and serving both call these functions, so ``7``, ``"7"``, ``7.0`` and ``Decimal("7.00")``
are one value in both. Vocabularies, hashed IDs and aggregate keys depend on the canonical text, so
fitted features record its ``version``. Version 1 keeps booleans, decimals and null markers as they
are formatted.
"""

import re
from contextlib import suppress
from typing import Literal
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchrec_ext.config.features import ColumnFeature
from torchrec_ext.data.dictionary import compute_fingerprints
from torchrec_ext.errors import UserError

type Normalization = Literal["none", "boolean", "number"]

VERSION = 2
# Joins the elements of a list, so that a list can be handled as one string.
LIST_SEPARATOR = "\x1f"
UUID_PATTERN = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
NUMBER_PATTERN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
# "NA" and "None" are not among them, because both are common categories.
NULL_MARKERS = ("", "NULL", "null", "\\N", "NaN", "nan", "NaT", "<NA>", "#N/A")

# These are valid categories. As a user ID, one would join unrelated events into a history.
_PLACEHOLDER_USER_ID_PATTERN = r"(?i)^\s*(n/?a|nan|none|null|undefined)\s*$"
_REPLACEMENTS = {
    1: {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"},
    2: {
        **dict.fromkeys(["true", "True", "TRUE"], "1"),
        **dict.fromkeys(["false", "False", "FALSE"], "0"),
        **dict.fromkeys(NULL_MARKERS, ""),
    },
}
_WHOLE_NUMBER_PATTERNS = {1: r"^(-?\d+)\.0$", 2: r"^(-?\d+)\.0+$"}
_BOOLEAN_WORDS = {
    **dict.fromkeys(["1", "true", "t", "yes", "y"], "1"),
    **dict.fromkeys(["0", "false", "f", "no", "n"], "0"),
}
_NUMBER_WORDS = _BOOLEAN_WORDS | dict.fromkeys(
    ["", "na", "n/a", "#n/a", "nan", "null", "none", "\\n"], "nan"
)
_GROUPED_NUMBER_PATTERN = r"^[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?$"
_FRACTION_PATTERN = r"^[+-]?((0|[1-9]\d*)\.\d*|\.\d+|\d(\.\d+)?[eE]-\d+)$"
# Spreadsheets switch to scientific notation at 12 digits, and float64 is exact up to 16.
_ROUNDED_ID_PATTERN = r"^\s*-?(\d([.,]\d+)?[eE]\+(1[1-9]|[2-9]\d)|\d{17,}\.0+)\s*$"
_HEX_PREFIX = "\\x"


class MissingValueError(UserError):
    """A column that every row requires has a missing value."""


def is_list(data_type: pa.DataType) -> bool:
    """Returns whether a value of this type is a list of values."""
    return isinstance(data_type, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_text(data_type: pa.DataType) -> bool:
    """Returns whether the type is a string type."""
    return data_type in (pa.string(), pa.large_string())


def is_binary(data_type: pa.DataType) -> bool:
    """Returns whether the type is a byte string type."""
    is_variable = data_type in (pa.binary(), pa.large_binary())
    return is_variable or pa.types.is_fixed_size_binary(data_type)


def to_plain_array(column: pa.Array) -> pa.Array:
    """Decodes dictionary, view and extension types, which many Arrow kernels reject."""
    data_type = column.type
    if pa.types.is_dictionary(data_type):
        return to_plain_array(column.dictionary).take(column.indices)
    if isinstance(data_type, pa.BaseExtensionType):
        return to_plain_array(column.storage)
    if pa.types.is_string_view(data_type):
        return column.cast(pa.large_string())
    if pa.types.is_binary_view(data_type):
        return column.cast(pa.large_binary())
    if is_list(data_type):
        # Arrow's cast of lists that have only nulls to another such type gives an invalid array.
        is_untyped = pa.types.is_null(data_type.value_type)
        lists = column.cast(pa.large_list(pa.string() if is_untyped else data_type.value_type))
        offsets = pa.array(lists.offsets.to_numpy())
        values = to_plain_array(lists.values)
        return pa.LargeListArray.from_arrays(offsets, values, mask=column.is_null())
    return column.cast(pa.float32()) if pa.types.is_float16(data_type) else column


def get_list_lengths(lists: pa.Array) -> np.ndarray:
    """Returns the number of elements of each list, and 0 for a null."""
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)


def unwrap_numpy_scalars(text: pa.Array) -> pa.Array:
    """Replaces ``np.int64(5)``, as NumPy 2 formats the elements of ``list(array)``, with ``5``."""
    if not pc.match_substring_regex(text, r"np\.").true_count:
        return text
    return pc.replace_substring_regex(text, r"np\.\w+\(([^)]*)\)", r"\1")


def to_strings(column: pa.Array, version: int = VERSION) -> pa.Array:
    """Formats each value, with ``""`` for a null. Text is unchanged. `to_text` completes this."""
    column = to_plain_array(column)
    if is_list(column.type):
        convert = to_strings if version == 1 else to_text
        elements = pa.LargeListArray.from_arrays(column.offsets, convert(column.values, version))
        column = pc.binary_join(elements, pa.scalar(LIST_SEPARATOR, pa.large_string()))
    elif pa.types.is_floating(column.type):
        column = _format_floats(column, version)
    elif version > 1 and pa.types.is_decimal(column.type):
        column = _format_decimals(column)
    elif version > 1 and pa.types.is_timestamp(column.type):
        column = _format_timestamps(column)
    elif is_binary(column.type):
        encoded = column.dictionary_encode()
        strings = [_format_bytes(value, version) for value in encoded.dictionary.to_pylist()]
        column = pa.array(strings, pa.large_string()).take(encoded.indices)
    return column.cast(pa.large_string()).fill_null("")


def to_text(column: pa.Array, version: int = VERSION) -> pa.Array:
    """Returns the canonical form of each value, which is ``""`` for a missing one.

    Outer whitespace and a whole number's ``.0`` are removed, and booleans become ``1`` and ``0``.
    Leading zeros are kept.
    """
    text = to_strings(column, version)
    if pa.types.is_integer(column.type) or _is_all_digits(text) or _is_all_hexadecimal(text):
        return text
    text = pc.utf8_trim_whitespace(text)
    if pc.match_substring(text, ".0").true_count:
        text = pc.replace_substring_regex(text, _WHOLE_NUMBER_PATTERNS[version], r"\1")
    # Python and Java format a decimal zero with more than six places as 0E-10.
    if version > 1 and pc.starts_with(text, "0E-").true_count:
        text = pc.replace_substring_regex(text, r"^0E-\d+$", "0")
    return _replace_values(text, _REPLACEMENTS[version])


def from_text(text: pa.Array, data_type: pa.DataType) -> pa.Array:
    """Inverts `to_text` for a column of ``data_type``. Text becomes integers if that is exact."""
    text = pc.if_else(pc.equal(text, ""), None, text)
    if is_binary(data_type):
        return pa.array([value and _parse_bytes(value) for value in text.to_pylist()], data_type)
    for candidate_type in (pa.int64(), pa.uint64()) if is_text(data_type) else (data_type,):
        with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
            values = text.cast(candidate_type)
            if not is_text(data_type) or values.cast(text.type).equals(text):
                return values
    return text


def to_keys(
    column: pa.Array, version: int = VERSION, normalization: Normalization = "none"
) -> np.ndarray:
    """Returns the int64 fingerprint of each value's canonical form, and 0 for a missing value."""
    return compute_fingerprints(normalize(to_text(column, version), normalization)).view(np.int64)


def choose_normalization(distinct_text: pa.Array) -> Normalization:
    """Returns the normalization that suits a column's distinct values, and merges none of them.

    ``0.10`` and ``0.1``, or ``no`` and ``0``, have different canonical forms, because they may be
    version numbers or words. A column's training values show whether they can be one value.
    """
    if len(distinct_text) > len(_BOOLEAN_WORDS) and _is_all_digits(distinct_text):
        return "none"
    text = distinct_text.filter(pc.not_equal(distinct_text, ""))
    normalization: Normalization = "none"
    if len(text) <= len(_BOOLEAN_WORDS) and all(
        word.lower() in _BOOLEAN_WORDS for word in text.to_pylist()
    ):
        normalization = "boolean"
    elif any(pc.match_substring(text, part).true_count for part in (".", "e-")):
        normalization = "number"
    if normalization == "none":
        return normalization
    normalized = pc.unique(normalize(text, normalization))
    return normalization if pc.not_equal(normalized, "").true_count == len(text) else "none"


def normalize(text: pa.Array, normalization: Normalization) -> pa.Array:
    """Gives all formats of a boolean, or of a fractional number, the same text."""
    if normalization == "none":
        return text
    text = to_text(text)
    if normalization == "boolean":
        return _replace_values(pc.utf8_lower(text), _BOOLEAN_WORDS)
    is_fraction = pc.match_substring_regex(text, _FRACTION_PATTERN)
    fractions = pc.if_else(is_fraction, text, None).cast(pa.float64())
    return pc.if_else(is_fraction, to_strings(fractions), text)


def validate_ids(column: pa.Array, *, allow_rounded: bool = False) -> None:
    """Raises ``UserError`` if a value is a collection, or an ID that has been rounded."""
    if is_text(column.type) and _is_all_digits(column):
        return
    if pa.types.is_nested(column.type):
        raise_if_invalid(column, np.ones(len(column), bool), "is not a single ID")
    elif is_text(column.type):
        raise_if_invalid(column, _match(column, LIST_SEPARATOR), "is not a single ID")
    if not allow_rounded:
        reason = (
            "is an ID that has lost precision as a floating-point number. "
            "Export the IDs again, as integers or text"
        )
        raise_if_invalid(column, _is_rounded(column), reason)


def validate_user_ids(text: pa.Array, column: str) -> None:
    """Raises ``UserError`` if a value is a placeholder such as ``None``, in any letter case."""
    if _is_all_digits(text):
        return
    matches = text.filter(_match(text, _PLACEHOLDER_USER_ID_PATTERN))
    if matches := matches.filter(~is_empty(matches)):
        raise UserError(
            f"the ID '{matches[0]}' denotes a missing value. Drop such rows with "
            f"data.keep: [{{column: {column}, not_one_of: ['{matches[0]}']}}]"
        )


def to_numbers(column: pa.Array, decimal: str = ".") -> np.ndarray:
    """Returns the values as float64, with 1 for true, 0 for false and NaN for a missing value."""
    if decimal == "," and is_text(column.type):
        text = pc.utf8_trim_whitespace(column)
        is_grouped = pc.match_substring_regex(text, _GROUPED_NUMBER_PATTERN)
        text = pc.if_else(is_grouped, pc.replace_substring(text, ".", ""), text)
        column = pc.replace_substring(text, ",", ".")
    try:
        numbers = column.cast(pa.float64(), safe=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        text = _replace_values(pc.utf8_lower(to_text(column)), _NUMBER_WORDS)
        is_number = _match(text, f"^nan$|{NUMBER_PATTERN}")
        has_comma = _match(text.filter(~is_number)[:1], r"^[+-]?[\d.]+,\d+$").any()
        advice = '; for a decimal comma, set decimal: ","' if has_comma else ""
        raise_if_invalid(column, ~is_number, f"is not a number like 1234.5{advice}")
        numbers = text.cast(pa.float64())
    values = numbers.to_numpy(zero_copy_only=False)
    raise_if_invalid(column, np.isinf(values), "is not finite")
    return values


def widen_lower_bound(bound: float) -> float:
    """Returns a bound that ``bound`` still reaches after a round trip through float32."""
    # The float32 0.7 is below the float64 0.7. Larger bounds may be exact counts or times.
    return min(bound, float(np.float32(bound))) if abs(bound) < 2**20 else bound


def is_blank(column: pa.Array) -> np.ndarray:
    """Returns which values are null, NaN or whitespace."""
    if is_text(column.type):
        blank = pc.or_(pc.ascii_is_space(column), pc.equal(pc.binary_length(column), 0))
        return blank.fill_null(True).to_numpy(zero_copy_only=False)
    return column.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)


def find_blank_rows(chunk: pa.RecordBatch) -> np.ndarray:
    """Returns which rows are blank in every column."""
    mask = np.ones(len(chunk), bool)
    for column in chunk.columns:
        mask &= is_blank(column)
        if not mask.any():
            break
    return mask


def drop_blank_rows(chunk: pa.RecordBatch) -> pa.RecordBatch:
    """Returns the rows that have at least one value."""
    is_blank = find_blank_rows(chunk)
    return chunk.filter(~is_blank) if is_blank.any() else chunk


def is_empty(column: pa.Array) -> np.ndarray:
    """Returns which values are missing: blank, or a null marker such as ``NULL``."""
    if not is_text(column.type):
        return is_blank(column)
    text = pc.utf8_trim_whitespace(column.fill_null(""))
    return pc.is_in(text, pa.array(NULL_MARKERS, text.type)).to_numpy(zero_copy_only=False)


def raise_if_invalid(column: pa.Array, is_invalid: np.ndarray, reason: str) -> None:
    """Raises a ``UserError`` that quotes the first invalid value, if there is one."""
    if is_invalid.any():
        raise UserError(f"the value {column[int(is_invalid.argmax())].as_py()!r:.200} {reason}")


def build_missing_value_error(column: str) -> UserError:
    """Returns the error for a missing value in a column that every row requires."""
    return MissingValueError(
        "a value is missing. Fill it in, or drop such rows with "
        f"data.keep: [{{column: {column}, not_one_of: [null]}}]"
    )


def extract_group(spec: ColumnFeature, column: pa.Array, version: int = VERSION) -> pa.Array:
    """Returns the group of ``spec.extract`` in each value, and null where it doesn't match."""
    if spec.extract is None:
        return column
    # Arrow's regular expressions take linear time for any pattern.
    text = to_text(column, version)
    try:
        groups = pc.replace_substring_regex(text, f"^(?s:.*?)(?:{spec.extract})(?s:.*)$", r"\1")
        return pc.if_else(pc.match_substring_regex(text, spec.extract), groups, None)
    except pa.ArrowInvalid as error:
        raise UserError(f"extract needs a regular expression with one group: {error}") from None


def _is_all_digits(text: pa.Array) -> bool:
    """A fast test for the common case of numeric IDs. For a slice, it may be a false negative."""
    data = np.frombuffer(text.buffers()[2] or b"", np.uint8)
    return bool(data.min(initial=ord("0")) >= ord("0") and data.max(initial=0) <= ord("9"))


def _is_all_hexadecimal(text: pa.Array) -> bool:
    """Like `_is_all_digits`, for hashes and UUIDs in lower case."""
    data = np.frombuffer(text.buffers()[2] or b"", np.uint8)
    blocks = (data[start : start + 2**16] for start in range(0, len(data), 2**16))
    return all(((b - ord("0") < 10) | (b - ord("a") < 6) | (b == ord("-"))).all() for b in blocks)


def _match(text: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def _is_rounded(ids: pa.Array) -> np.ndarray:
    if pa.types.is_floating(ids.type):
        numbers = ids.to_numpy(zero_copy_only=False)
        return np.abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
    return _match(ids, _ROUNDED_ID_PATTERN) if is_text(ids.type) else np.zeros(len(ids), bool)


def _replace_values(text: pa.Array, replacements: dict[str, str]) -> pa.Array:
    indices = pc.index_in(text, pa.array(list(replacements), text.type))
    if indices.null_count == len(indices):
        return text
    return pc.coalesce(pa.array(list(replacements.values()), text.type).take(indices), text)


def _format_floats(column: pa.Array, version: int) -> pa.Array:
    # Data frames turn integers with missing values into floats, and Arrow would print 1e+10.
    is_whole = pc.and_(pc.equal(column, pc.floor(column)), pc.less(pc.abs(column), 2.0**63))
    integers = pc.if_else(is_whole, column, None).cast(pa.int64(), safe=False).cast(pa.string())
    fractions = column.cast(pa.string())
    if version > 1:
        # Python and JSON widen the float32 0.1 to 0.10000000149011612.
        narrowed = column.cast(pa.float32(), safe=False)
        fractions = pc.if_else(pc.equal(narrowed, column), narrowed.cast(pa.string()), fractions)
    return pc.if_else(pc.is_nan(column), "", pc.coalesce(integers, fractions))


def _format_decimals(column: pa.Array) -> pa.Array:
    text = column.cast(pa.large_string())
    # Arrow prints zero and small values in scientific notation.
    small_values = pc.if_else(pc.match_substring(text, "E"), text, None).cast(pa.float64())
    text = pc.replace_substring_regex(text, r"(\.\d*[1-9])0+$|\.0+$", r"\1")
    return pc.if_else(small_values.is_valid(), to_strings(small_values), text)


def _format_timestamps(column: pa.Array) -> pa.Array:
    """Omits what depends on the unit, so that midnight equals its date."""
    text = column.cast(pa.timestamp(column.type.unit)).cast(pa.string())
    return pc.replace_substring_regex(text, r"(\.\d*[1-9])0+$|( 00:00:00)?(\.0+)?$", r"\1")


def _format_bytes(value: bytes, version: int) -> str:
    with suppress(UnicodeDecodeError):
        if (text := value.decode()).isprintable() or version == 1:
            return text
    return str(UUID(bytes=value)) if len(value) == 16 else _HEX_PREFIX + value.hex()


def _parse_bytes(text: str) -> bytes:
    if UUID_PATTERN.fullmatch(text):
        return UUID(text).bytes
    if text.startswith(_HEX_PREFIX):
        with suppress(ValueError):
            return bytes.fromhex(text.removeprefix(_HEX_PREFIX))
    return text.encode()
