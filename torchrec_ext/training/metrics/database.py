"""The temporary database in which predictions become metrics."""

from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import TemporaryDirectory

import duckdb

_MEMORY_LIMIT = "512MB"


@contextmanager
def open_database() -> Iterator[duckdb.DuckDBPyConnection]:
    """Yields an empty database, which spills to a temporary directory beyond its memory limit."""
    with TemporaryDirectory(prefix="torchrec-ext-") as directory:
        # With several threads, the order of floating-point sums would vary between runs.
        config = {"memory_limit": _MEMORY_LIMIT, "temp_directory": directory, "threads": "1"}
        with duckdb.connect(config=dict(config)) as database:
            database.execute("SET enable_progress_bar = false")
            yield database
