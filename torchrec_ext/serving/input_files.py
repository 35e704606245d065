"""Opens and reads the files of ``--input`` and ``--history``."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from torchrec_ext.config.data import DataConfig, Source
from torchrec_ext.data.parsing import find_blank_rows
from torchrec_ext.data.reader import Reader, add_error_context, find_column
from torchrec_ext.errors import UserError
from torchrec_ext.serving.rows import ROW_NUMBER, Rows, require_columns


def open_reader(path: Path, data: DataConfig, output: Path | None = None) -> Reader:
    """Opens an input, with the log's options if it has the log's format."""
    source = data.events if _has_log_format(path, data.events) else Source(path="")
    source = source.model_copy(update={"path": str(path)})
    reader = Reader(_drop_absent_labels(source, data), Path(), bool(data.list_columns))
    if output and output.exists() and any(output.samefile(file) for file in reader.files):
        raise UserError(f"The output {output} would replace a file that is being read.")
    return reader


def open_history(
    model: Path, path: Path | None, data: DataConfig, output: Path | None = None
) -> Reader | None:
    """Opens the log of ``--history``, if it is given."""
    if path and data.is_table:
        raise UserError(f"{model} reads its inputs from each row, so it takes no --history.")
    return open_reader(path, data, output) if path else None


def read_chunks(reader: Reader, names: Collection[str]) -> Iterator[tuple[Path, Rows, np.ndarray]]:
    """Yields each chunk's file, its non-blank rows, and the mask of those rows."""
    for column in (columns := [name for name in names if reader.has_column(name)]):
        reader.require_column(column)
    row_counts: Counter[Path] = Counter()
    for file, chunk in reader.iterate_batches(columns):
        mask = ~find_blank_rows(chunk)
        numbers = pa.array(row_counts[file] + 1 + np.flatnonzero(mask))
        row_counts[file] += len(chunk)
        rows = dict(zip(columns, chunk.filter(mask).columns, strict=True))
        yield file, rows | {ROW_NUMBER: numbers}, mask


def require_file_columns(reader: Reader, columns: Sequence[str]) -> None:
    """Raises a ``UserError`` that names every one of ``columns`` that the files lack."""
    # The header shows whether a title, or a line with the wrong separator, was parsed as one.
    header = ", ".join(map(repr, reader.headers[reader.files[0]].names))
    with add_error_context(f"{reader.path}, whose header reads as {header}"):
        require_columns([column for column in columns if reader.has_column(column)], columns)


def _has_log_format(path: Path, log: Source) -> bool:
    """Compares the suffixes. A directory has none, so then the lack of a header decides."""
    suffixes = {path.suffix, Path(log.path).suffix}
    if len(suffixes) == 2 and "" in suffixes and log.columns:
        return not any(map(Reader(Source(path=str(path)), Path()).has_column, log.columns))
    return len(suffixes) == 1


def _drop_absent_labels(source: Source, data: DataConfig) -> Source:
    """Returns the options for a file with no header, which may lack the log's label columns."""
    labels = [task.column for task in data.tasks.values()]
    names = tuple(name for name in source.columns or () if not find_column(name, labels))
    if names and all(len(row) == len(names) for row in Reader(source, Path()).get_first_rows()):
        return source.model_copy(update={"columns": names})
    return source
