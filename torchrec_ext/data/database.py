"""The process's DuckDB database, which reads files and parses times."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from torchrec_ext.data.file_listing import is_parquet
from torchrec_ext.errors import UserError


def connect() -> duckdb.DuckDBPyConnection:
    """Returns a connection that works in UTC, within bounded memory, and downloads nothing."""
    return _get_database().cursor().execute("SET enable_progress_bar = false")


def release_database() -> None:
    """Frees the memory that DuckDB's allocator retains. Open connections stay valid."""
    _get_database.cache_clear()


def query_file(
    file: Path, query: str, parameters: dict[str, Any], chunk_rows: int
) -> Iterator[pa.RecordBatch]:
    """Streams the rows of a query over ``file``, which is its parameter ``$file``."""
    with _open_query(file, query, parameters) as rows:
        yield from rows.to_arrow_reader(chunk_rows)


def query_schema(file: Path, query: str) -> pa.Schema:
    """Returns the columns that `query_file` would yield."""
    with _open_query(file, query, {}) as rows:
        return rows.to_arrow_reader().schema


@contextmanager
def _open_query(
    file: Path, query: str, parameters: dict[str, Any]
) -> Iterator[duckdb.DuckDBPyRelation]:
    try:
        with connect() as connection:
            yield connection.sql(query, params={"file": glob.escape(str(file)), **parameters})
    except (duckdb.Error, OSError) as error:
        # The rest of DuckDB's message suggests options of its own.
        lines = re.split("\n\n|Possible ", str(error))[0].splitlines()
        cause = " ".join([line[:200] for line in lines if line][:4])
        advice = "" if is_parquet(file) else " Check this file's encoding, separator and quote."
        raise UserError(f"{file} can't be read: {cause}{advice}") from None


@cache
def _get_database() -> duckdb.DuckDBPyConnection:
    # Starting a database takes ten times as long as reading a small file.
    database = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "enable_external_file_cache": False,
            "memory_limit": "2GB",
            "temp_directory": "",
        }
    )
    return database.execute("SET GLOBAL TimeZone = 'UTC'")


# A child would inherit the database without its threads.
os.register_at_fork(before=release_database)
