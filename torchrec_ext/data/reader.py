"""CSV and Parquet files as streams of Arrow record batches."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import pyarrow as pa

from torchrec_ext.config.data import Source
from torchrec_ext.data.csv_file import CsvFile
from torchrec_ext.data.database import query_file, query_schema
from torchrec_ext.data.file_listing import is_parquet, list_files, parse_partitions
from torchrec_ext.errors import UserError

CHUNK_ROWS = 2**18

_LONG_CHUNK_ROWS = 2**11
_MAX_CHUNK_VALUES = 2**24
_PARQUET_TABLE = "read_parquet($file, hive_partitioning = false)"


def normalize_name(name: object) -> str:
    """Returns a column's name without letter case and outer spaces."""
    return str(name).strip().casefold()


def find_column(name: str, names: Collection[str]) -> str | None:
    """Returns the entry of ``names`` that equals ``name``, ignoring case and outer spaces."""
    if name in names:
        return name
    normalized = normalize_name(name)
    return next((entry for entry in names if normalize_name(entry) == normalized), None)


@contextmanager
def add_error_context(location: object, column: str | None = None) -> Iterator[None]:
    """Prefixes the message of a data error in the block with ``location`` and ``column``."""
    try:
        yield
    except (UserError, pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        prefix = f"{location}: column {column!r}" if column else location
        raise UserError(f"{prefix}: {error}") from None


class Reader:
    """The files of one source: a file, a dataset directory or a glob.

    CSV values stay text, because a type inferred from the first rows would drop an ID's leading
    zeros or round a later fraction. Each file is read by its own header. A directory named
    ``key=value`` supplies the column ``key`` to the files in it that lack one.

    Args:
        has_long_rows: Whether rows may hold histories or vectors, so that a batch must have fewer.
    """

    def __init__(self, source: Source, root: Path, has_long_rows: bool = False) -> None:
        self.source, self._has_long_rows = source, has_long_rows
        pattern = Path(source.path).expanduser()
        self.path = root / pattern
        self.files = list_files(root, pattern)
        if not self.files:
            raise UserError(f"no file matches {self.path}; check data.root and the path")

    @cached_property
    def headers(self) -> dict[Path, pa.Schema]:
        """The columns of each file, followed by its partition columns."""
        headers = {}
        for file in self.files:
            if file in self._csv_files:
                fields = [pa.field(name, pa.string()) for name in self._csv_files[file].names]
            else:
                fields = list(query_schema(file, f"FROM {_PARQUET_TABLE} LIMIT 0"))
            names = [field.name for field in fields]
            keys = [key for key in parse_partitions(file) if find_column(key, names) is None]
            partitions = [pa.field(key, pa.string(), metadata={"partition": ""}) for key in keys]
            headers[file] = pa.schema(fields + partitions)
        return headers

    def get_first_rows(self) -> list[list[str]]:
        """Returns the first file's `CsvFile.read_first_rows`, or none if it is Parquet."""
        csv_file = self._csv_files.get(self.files[0])
        return csv_file.read_first_rows() if csv_file else []

    def list_columns(self) -> list[str]:
        """Returns the names of all files' columns, in the order of their first occurrence."""
        return list(dict.fromkeys(name for names in self._indices.values() for name in names))

    def has_column(self, column: str) -> bool:
        """Whether any file has the column."""
        return any(find_column(column, names) for names in self._indices.values())

    def is_in_every_file(self, column: str) -> bool:
        """Whether all files have the column."""
        return all(find_column(column, names) for names in self._indices.values())

    def require_column(self, column: str) -> None:
        """Raises `UserError` if any file lacks the column."""
        for file, names in self._indices.items():
            if find_column(column, names) is None:
                advice = (
                    " If that line is a title, set this file's skip. If it is a row of data, set "
                    "its columns. If it is several names in one, set its separator."
                )
                raise UserError(
                    f"{file} has no column {column!r}. Its columns are {', '.join(names)}."
                    + (advice if file in self._csv_files else "")
                )

    def get_column_type(self, column: str) -> pa.DataType:
        """Returns the column's type in the first file."""
        file = self.files[0]
        return self.headers[file].field(self._get_index(file, column)).type

    def read_head(self, columns: Collection[str]) -> pa.RecordBatch | None:
        """Returns the first rows, which are few enough to be long. Returns ``None`` if empty."""
        return next((batch for _, batch in self._read_files(columns, _LONG_CHUNK_ROWS)), None)

    def iterate_batches(self, columns: Collection[str]) -> Iterator[tuple[Path, pa.RecordBatch]]:
        """Yields the columns, under the requested names, in the order of the files and rows."""
        max_rows = _LONG_CHUNK_ROWS if self._has_long_rows else CHUNK_ROWS
        return self._read_files(columns, min(max_rows, _MAX_CHUNK_VALUES // max(len(columns), 1)))

    def _read_files(
        self, columns: Collection[str], chunk_rows: int
    ) -> Iterator[tuple[Path, pa.RecordBatch]]:
        for file, header in self.headers.items():
            csv_file = self._csv_files.get(file)
            # Columns are selected by index and values are bound, so no user text becomes SQL.
            expressions, parameters = [], {}
            for name in columns:
                index = self._get_index(file, name)
                if (field := header.field(index)).metadata:
                    parameters[f"partition{index}"] = parse_partitions(file)[field.name]
                    expressions.append(f"$partition{index}::VARCHAR")
                else:
                    expressions.append(f"nullif(c{index}, '')" if csv_file else f"#{index + 1}")
            selection = ", ".join(f"{sql} AS o{n}" for n, sql in enumerate(expressions))
            if csv_file:
                batches = csv_file.iterate_batches(selection, parameters, chunk_rows)
            else:
                query = f"SELECT {selection} FROM {_PARQUET_TABLE}"
                batches = query_file(file, query, parameters, chunk_rows)
            for batch in batches:
                yield file, batch.rename_columns(list(columns))

    def _get_index(self, file: Path, column: str) -> int:
        return self._indices[file][str(find_column(column, self._indices[file]))]

    @cached_property
    def _indices(self) -> dict[Path, dict[str, int]]:
        """Each file's column indices by name. `pa.Schema.names` builds a list at every call."""
        return {
            file: {name: index for index, name in enumerate(header.names)}
            for file, header in self.headers.items()
        }

    @cached_property
    def _csv_files(self) -> dict[Path, CsvFile]:
        return {file: CsvFile(file, self.source) for file in self.files if not is_parquet(file)}
