"""Evaluates the conditions of tasks, ``data.keep`` and histories on raw values."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchrec_ext.config.conditions import Condition, Scalar
from torchrec_ext.data.parsing import (
    VERSION,
    build_missing_value_error,
    raise_if_invalid,
    to_numbers,
    to_text,
    widen_lower_bound,
)
from torchrec_ext.data.reader import add_error_context


def evaluate_condition(
    condition: Condition, column: pa.Array, *, allow_empty: bool = True, version: int = VERSION
) -> np.ndarray:
    """Returns which values pass. A missing value fails a numeric test, or raises ``UserError``."""
    passed = np.ones(len(column), bool)
    if condition.one_of is not None:
        passed &= _is_among(column, condition.one_of, version)
    if condition.not_one_of is not None:
        passed &= ~_is_among(column, condition.not_one_of, version)
    has_bounds = (condition.at_least, condition.at_most) != (None, None)
    if not has_bounds and (condition.one_of, condition.not_one_of) != (None, None):
        return passed

    numbers = to_numbers(column, condition.decimal)
    is_missing = np.isnan(numbers)
    if not allow_empty and is_missing.any():
        raise build_missing_value_error(condition.column)
    if not has_bounds:
        is_invalid = (numbers != 0) & (numbers != 1) & ~is_missing
        reason = "is not 0/1 or true/false; set at_least, at_most or one_of"
        raise_if_invalid(column, is_invalid, reason)
        return numbers == 1
    widen = widen_lower_bound if version > 1 or column.type == pa.float32() else float
    if condition.at_least is not None:
        passed &= numbers >= widen(condition.at_least)
    if condition.at_most is not None:
        passed &= numbers <= -widen(-condition.at_most)
    return passed


def filter_rows(
    chunk: pa.RecordBatch, conditions: Iterable[Condition], location: object, version: int = VERSION
) -> pa.RecordBatch:
    """Returns the rows that pass all ``conditions``. Errors start with ``location``."""
    for condition in conditions:
        with add_error_context(location, condition.column):
            chunk = chunk.filter(
                evaluate_condition(condition, chunk[condition.column], version=version)
            )
    return chunk


def _is_among(column: pa.Array, values: tuple[Scalar, ...], version: int) -> np.ndarray:
    listed = [to_text(pa.array([value]), version)[0] for value in values]
    is_listed = pc.is_in(to_text(column, version), pa.array(listed, pa.large_string()))
    return is_listed.to_numpy(zero_copy_only=False)
