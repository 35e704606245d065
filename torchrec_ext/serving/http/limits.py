"""Limits on the sizes within a request, so that a small body can't require much memory."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

from pydantic_core import to_json

from torchrec_ext.data.reader import add_error_context
from torchrec_ext.errors import UserError
from torchrec_ext.serving.http.messages import RetrieveRequest, ScoreRequest, UserRequest
from torchrec_ext.serving.http.settings import ServerSettings
from torchrec_ext.serving.python_values import check_row_count
from torchrec_ext.serving.request_encoder import MAX_EVENTS

MAX_COLUMNS = 1000
# A table may have this multiple of the body limit, once each row has a value in each column.
_MAX_EXPANSION = 8
_BYTES_PER_VALUE = 8


def validate_sizes(request: UserRequest, settings: ServerSettings) -> None:
    """Raises a ``UserError`` that names the first field to exceed a limit."""
    max_bytes = _MAX_EXPANSION * settings.max_body_bytes
    shared = {"user": request.user, "time": request.time}
    tables = {"history": (request.history, MAX_EVENTS, request.user)}
    if isinstance(request, ScoreRequest):
        shared["context"] = request.context
        tables["candidates"] = request.candidates, settings.max_candidates, shared
    if isinstance(request, RetrieveRequest):
        tables["exclude"] = request.exclude, MAX_EVENTS, None
        if request.k > settings.max_candidates:
            raise UserError(f"k: {request.k} exceeds the limit of {settings.max_candidates:,}")
    for name, value in shared.items():
        with add_error_context(name):
            _measure_records([value])
    for name, (table, max_rows, shared_values) in tables.items():
        with add_error_context(name):
            _validate_table(table, max_rows, max_bytes, shared_values)


def _validate_table(table: Any, max_rows: int, max_bytes: int, shared_values: Any) -> None:
    """Checks a list of IDs and records, or a dict of columns. Each row gets ``shared_values``."""
    scalars = []
    if isinstance(table, dict):
        scalars = [value for value in table.values() if not isinstance(value, list)]
        row_count = max((len(v) for v in table.values() if isinstance(v, list)), default=1)
    else:
        row_count = len(table) if isinstance(table, list) else 0
    check_row_count(row_count, max_rows)
    column_count = _measure_records(table if isinstance(table, list) else [table])
    row_bytes = column_count * _BYTES_PER_VALUE + len(to_json([shared_values, scalars]))
    if row_count * row_bytes > max_bytes:
        raise UserError(
            f"{row_count:,} rows take {row_count * row_bytes:,} bytes with their omitted and "
            f"shared values, which exceeds the limit of {max_bytes:,}"
        )


def _measure_records(entries: list[Any]) -> int:
    """Validates a list of IDs and records, and returns their number of distinct columns."""
    types = set(map(type, entries))
    if list in types:
        _reject_objects(entry for entry in entries if type(entry) is list)
    if dict not in types:
        return 1
    records = [entry for entry in entries if type(entry) is dict]
    if len(names := set().union(*records)) > MAX_COLUMNS:
        raise UserError(f"{len(names):,} columns exceed the limit of {MAX_COLUMNS:,}")
    try:
        _reject_objects(chain.from_iterable(map(dict.values, records)))
    except UserError:
        for name in sorted(names):
            with add_error_context(f"column {name!r:.200}"):
                _reject_objects(record.get(name) for record in records)
    return len(names)


def _reject_objects(values: Iterable[Any]) -> None:
    """No feature reads an object, and Arrow would allocate an array for each distinct key."""
    values = list(values)
    types = set(map(type, values))
    if dict in types:
        raise UserError("a value is a JSON object; expected a number, text, a list or null")
    if list in types:
        _reject_objects(chain.from_iterable(value for value in values if type(value) is list))
