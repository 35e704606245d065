"""The output file of ``predict``."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from torchrec_ext.artifacts import Overwrite, write_atomically
from torchrec_ext.config.data import DataConfig
from torchrec_ext.data import parsing
from torchrec_ext.data.conditions import evaluate_condition
from torchrec_ext.data.prediction_columns import build_prediction_table
from torchrec_ext.data.reader import add_error_context
from torchrec_ext.serving.rows import Rows

SUFFIXES = (".parquet", ".pq", ".csv")

_METADATA = {b"writer": b"torchrec-ext predict"}
_FORMULA_PATTERN = r"^\s*[=+\-@]|^[\t\r]"
_SIGNED_NUMBER_PATTERN = r"^\s*[+-]\d+(\.\d+)?([eE][+-]?\d+)?\s*$"


def build_output_table(
    data: DataConfig, version: int, rows: Rows, scores: np.ndarray, combined: np.ndarray
) -> pa.Table:
    """Returns the input's key columns and labels, as far as it has them, with the scores."""
    labels: list[pa.Array | None] = [None] if data.implicit else []
    for condition in data.tasks.values():
        if (values := rows.get(condition.column)) is None:
            labels.append(None)
            continue
        with add_error_context(f"column {condition.column!r}"):
            is_positive = evaluate_condition(condition, values, version=version)
        labels.append(pa.array(is_positive.astype(np.int8), mask=parsing.is_empty(values)))
    keys = {name: rows[name] for name in _list_key_columns(data) if name in rows}
    return build_prediction_table(keys, data.task_names, labels, list(scores.T), combined)


@contextmanager
def open_output(path: Path, schema: pa.Schema, overwrite: Overwrite) -> Iterator[Any]:
    """Yields a function that appends a table. The file appears only if the block succeeds."""
    with ExitStack() as stack:
        file = str(stack.enter_context(write_atomically(path, overwrite=overwrite)))
        if _is_csv(path):
            writer = pa.csv.CSVWriter(file, _to_csv_table(schema.empty_table()).schema)
            yield partial(_write_csv, stack.enter_context(writer))
        else:
            writer = pq.ParquetWriter(file, schema.with_metadata(_METADATA))
            yield stack.enter_context(writer).write_table


def is_prediction_file(data: DataConfig, path: Path) -> bool:
    """Returns whether ``path`` is an earlier output of ``predict``."""
    with suppress(OSError, ValueError):
        if not _is_csv(path):
            return _METADATA.items() <= (pq.read_schema(path).metadata or {}).items()
        with path.open("rb") as file:
            names = set(pa.csv.read_csv(pa.py_buffer(file.readline(2**20))).column_names)
        scores = {f"score_{task}" for task in data.task_names}
        others = {*_list_key_columns(data), *(f"label_{task}" for task in data.tasks), "score"}
        return scores <= names <= scores | others
    return False


def _list_key_columns(data: DataConfig) -> list[str]:
    return [name for name in (data.user, data.item, data.time, data.request) if name]


def _is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


def _write_csv(writer: pa.csv.CSVWriter, table: pa.Table) -> None:
    writer.write_table(_to_csv_table(table))


def _to_csv_table(table: pa.Table) -> pa.Table:
    """Formats binary IDs as text, and escapes text that a spreadsheet would evaluate."""
    columns = []
    for column in table.columns:
        values = parsing.to_plain_array(column.combine_chunks())
        if parsing.is_binary(values.type):
            values = pc.if_else(values.is_valid(), parsing.to_strings(values), None)
        columns.append(_escape_formulas(values) if parsing.is_text(values.type) else values)
    return pa.table(columns, _escape_formulas(pa.array(table.column_names)).to_pylist())


def _escape_formulas(text: pa.Array) -> pa.Array:
    is_formula = pc.and_not(
        pc.match_substring_regex(text, _FORMULA_PATTERN),
        pc.match_substring_regex(text, _SIGNED_NUMBER_PATTERN),
    )
    return pc.if_else(is_formula, pc.utf8_replace_slice(text, 0, 0, "'"), text)
