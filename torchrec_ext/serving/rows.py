"""Raw rows as a dict of Arrow columns, and operations on all of the columns."""

from collections.abc import Collection, Iterable

import numpy as np
import pyarrow as pa

from torchrec_ext.errors import UserError

# Columns of equal length, under the names that the config uses.
type Rows = dict[str, pa.Array]

# In rows from a file, the column of each one's number in it, from 1. No file can have this name.
ROW_NUMBER = "\0row_number"


def take_rows(rows: Rows, indices: np.ndarray) -> Rows:
    """Returns the rows at ``indices``."""
    return {name: values.take(indices) for name, values in rows.items()}


def filter_rows(rows: Rows, mask: np.ndarray) -> Rows:
    """Returns the rows of a boolean ``mask``."""
    return {name: values.filter(mask) for name, values in rows.items()}


def concatenate_rows(chunks: Iterable[Rows]) -> Rows:
    """Concatenates chunks, whose files may give a column different numeric types."""
    table = pa.concat_tables(map(pa.table, chunks), promote_options="permissive")
    return {name: table[name].combine_chunks() for name in table.column_names}


def count_rows(rows: Rows) -> int:
    """Returns the length of the columns, and 0 if there are none."""
    return len(next(iter(rows.values()), ()))


def repeat_value(value: pa.Array, row_count: int) -> pa.Array:
    """Repeats an array of one value."""
    return value.take(np.zeros(row_count, np.int32))


def require_columns(available: Collection[str], required: Collection[str]) -> None:
    """Raises a ``UserError`` that names every required column that is not available."""
    if missing := [column for column in required if column not in available]:
        raise UserError(f"the model reads the missing column(s) {', '.join(map(repr, missing))}")
