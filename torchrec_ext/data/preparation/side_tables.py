"""Reads a user or item table into memory, and joins it to the log's IDs."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from torchrec_ext.config.features import VectorFeature
from torchrec_ext.data import parsing
from torchrec_ext.data.dictionary import encode_distinct
from torchrec_ext.data.events import Level
from torchrec_ext.data.inputs import Inputs, get_source_column, list_row_features
from torchrec_ext.data.reader import add_error_context
from torchrec_ext.data.vector_parsing import BLOCK_ROWS, to_float_lists
from torchrec_ext.errors import UserError


def join_side_table(
    inputs: Inputs,
    level: Level,
    log_ids: pa.Array,
    version: int,
    validate_ids: Callable[[pa.Array], None],
) -> tuple[pa.Array, np.ndarray, pa.Table]:
    """Returns the IDs of the log and the table, the codes of ``log_ids``, and a row for each ID."""
    table, key = _read_table(inputs, level), inputs.keys[level]
    log_ids = parsing.to_text(log_ids, version)
    with add_error_context(inputs.readers[level].path, key):
        validate_ids(table_ids := table[key].combine_chunks())
        table_ids = parsing.to_text(table_ids, version)
        ids, codes = encode_distinct(pa.concat_arrays([log_ids, table_ids]))
        log_codes, table_codes = codes[: len(log_ids)], codes[len(log_ids) :]
        row_counts = np.bincount(table_codes, minlength=len(ids))
        if row_counts[0]:
            raise UserError("a row has no ID")
        reason = "is in several rows; keep one row for each ID"
        parsing.raise_if_invalid(ids, row_counts > 1, reason)
        if not row_counts[log_codes].any():
            raise UserError(f"no ID matches the log's, such as {log_ids[-1].as_py()!r}")
    indices = np.zeros(len(ids), np.int64)
    indices[table_codes] = np.arange(len(table))
    table = table.combine_chunks()
    return ids, log_codes, _take_rows(table, pa.array(indices, mask=row_counts == 0))


def _read_table(inputs: Inputs, level: Level) -> pa.Table:
    """Returns the columns of ``inputs.columns[level]``, without blank rows."""
    reader, tables = inputs.readers[level], []
    vector_columns = _find_vector_columns(inputs, level)
    for file, chunk in reader.iterate_batches(inputs.columns[level]):
        rows, columns = parsing.drop_blank_rows(chunk), {}
        for name, values in zip(rows.column_names, rows.columns, strict=True):
            if name in vector_columns:
                # A vector's text is about three times as large as its numbers.
                with add_error_context(file, name):
                    columns[name] = to_float_lists(values)
            else:
                # A whole column may exceed the 2 GiB that 32-bit offsets address.
                is_text = parsing.is_text(values.type)
                columns[name] = values.cast(pa.large_string()) if is_text else values
        tables.append(pa.table(columns))
    if not tables:
        raise UserError(f"{reader.path}: it has no rows")
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowTypeError as error:
        raise UserError(f"{reader.path}: the files' types differ: {error}") from None


def _take_rows(table: pa.Table, indices: pa.Array) -> pa.Table:
    """Returns ``table.take(indices)`` in blocks, because Arrow lists each element's index first."""
    starts = range(0, len(indices), BLOCK_ROWS)
    return pa.concat_tables(table.take(indices[start : start + BLOCK_ROWS]) for start in starts)


def _find_vector_columns(inputs: Inputs, level: Level) -> set[str]:
    """Returns the columns that are read only as vectors, so that their text isn't needed."""
    vector_columns, text_columns = set[str](), {inputs.keys[level], *inputs.duplicated_columns}
    for side, name, spec in list_row_features(inputs.config):
        if inputs.levels.get(name) == level:
            is_vector = isinstance(spec, VectorFeature) and spec.extract is None
            column = str(get_source_column(inputs.config, side, name, spec))
            (vector_columns if is_vector else text_columns).add(column)
    return vector_columns - text_columns
