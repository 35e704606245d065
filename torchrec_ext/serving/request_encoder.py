"""Validates and encodes the raw Python values of one request."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchrec_ext.config.data import DataConfig
from torchrec_ext.config.features import NumericFeature
from torchrec_ext.data.ordering import align_request_times
from torchrec_ext.data.parsing import to_text
from torchrec_ext.data.reader import add_error_context, find_column, normalize_name
from torchrec_ext.errors import UserError
from torchrec_ext.serving.engine import Candidates, EncodedCandidates, Engine
from torchrec_ext.serving.event_index import EventIndex
from torchrec_ext.serving.history import SINGLE_USER_KEY, HistoryEncoder
from torchrec_ext.serving.python_values import (
    fill_nulls,
    to_array,
    to_columns,
    to_list_value,
    to_rows,
    to_time_array,
)
from torchrec_ext.serving.rows import Rows, count_rows, repeat_value, require_columns
from torchrec_ext.serving.uuid_case import UuidCase

MAX_CANDIDATES, MAX_EVENTS = 100_000, 1_000_000

_MISSPELLING_SIMILARITY = 0.8


class RequestEncoder:
    """Converts the arguments of `Scorer.score` to an engine's input. It is thread-safe.

    Attributes:
        history_columns: The columns that past events must have.
        candidate_columns: The columns that the candidates, or else the context, must have.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._encoding = engine, (encoding := engine.encoding)
        self._data = data = encoding.config.data
        self._version = encoding.features.version
        self._history_encoder = HistoryEncoder(encoding, has_all_users=False)
        self._readable_columns = encoding.list_candidate_columns()
        known_columns = [*self._readable_columns, *self._history_encoder.columns]
        known_columns += [
            *encoding.sources.values(),
            *(task.column for task in data.tasks.values()),
        ]
        known_columns += encoding.entities.input_columns or ()
        self._known_columns = set(map(normalize_name, known_columns))
        self._decimals, self._uuid_case = _list_decimal_separators(data), UuidCase(encoding)
        self.history_columns = tuple(
            encoding.list_columns if data.is_table else self._history_encoder.required_columns
        )
        required = encoding.list_required_columns(encoding.candidate_names)
        self.candidate_columns = tuple(c for c in required if c not in (data.user, data.time))

    def encode(
        self,
        user: Any,
        history: Any,
        candidates: Any,
        time: Any,
        context: Any,
        *,
        towers: bool = False,
    ) -> tuple[EncodedCandidates, int]:
        """Returns the encoded candidates and their number. If that is 0, a placeholder is encoded.

        Args:
            towers: Whether only the towers' vectors are used, so candidates may name any user.
        """
        data, encoding = self._data, self._encoding
        with add_error_context("user"):
            shared, user_id = self._convert_user(user)
        with add_error_context("context"):
            shared |= self._convert_record({} if context is None else context)
            self._check_user(shared, user_id)
        with add_error_context("history"):
            index = self._index_history(history, user_id)
        with add_error_context("candidates"):
            rows = self._convert_candidates(candidates)
            if not towers:
                self._check_user(rows, user_id)
            candidate_count = count_rows(rows)
            rows = self._add_shared_columns(rows, shared, user_id)
            if history is not None and (lists := sorted(rows.keys() & set(encoding.list_columns))):
                raise UserError(f"the lists {lists} replace the history, so pass history=None")
        users = np.full(count_rows(rows), SINGLE_USER_KEY)
        with add_error_context("candidates" if time is None and data.time in rows else "time"):
            if data.time and (time is not None or data.time not in rows):
                value = (
                    index.get_current_time() if time is None else to_array([time], self._version)
                )
                rows[data.time] = repeat_value(value, len(users))
            times = encoding.parse_times(rows)
        with add_error_context("candidates"):
            if (request_keys := encoding.fingerprint_requests(rows)) is not None:
                times = align_request_times(users, request_keys, times)
            times = index.align_request_times(users, request_keys, times)
            inputs = Candidates(rows, users, times, is_log=False)
            return self._engine.encode(inputs, index), candidate_count

    def format_item_ids(self, items: Any) -> pa.Array:
        """Returns the canonical text of the IDs of ``items``, which have any form of a history."""
        column = str(self._data.item)
        rows = self._convert(items, [column], MAX_EVENTS, is_strict=False)
        require_columns(rows, [column])
        self._encoding.fingerprint_ids(rows, column)
        return to_text(rows[column], self._version)

    def _convert_user(self, user: Any) -> tuple[Rows, pa.Array]:
        """Returns the user's attributes and ID."""
        if (column := self._data.user) is None:
            if user is not None:
                raise UserError(f"the model has no user column; expected None, got {user!r:.200}")
            return {}, pa.nulls(1)
        record = self._convert_record(user if isinstance(user, Mapping) else {column: user})
        record.setdefault(column, pa.nulls(1))
        self._encoding.fingerprint_ids(record, column)
        user_id = record.pop(column)
        return record, user_id

    def _convert_record(self, record: Any) -> Rows:
        """Converts one row of candidate columns."""
        if not isinstance(record, Mapping):
            raise UserError(f"expected a dict of columns; got {record!r:.200}")
        return self._convert([record], self._readable_columns, 1, is_strict=True) if record else {}

    def _convert_candidates(self, candidates: Any) -> Rows:
        rows = self._convert(candidates, self._readable_columns, MAX_CANDIDATES, is_strict=True)
        if self._data.item or not rows:
            require_columns(rows, [self._data.item] if self._data.item else self.candidate_columns)
        self._encoding.fingerprint_ids(rows, self._data.item)
        return rows

    def _add_shared_columns(self, rows: Rows, shared: Rows, user_id: pa.Array) -> Rows:
        if not count_rows(rows):
            # A placeholder candidate gives the results their shapes.
            rows = dict.fromkeys(self.candidate_columns, pa.nulls(1))
        row_count = count_rows(rows)
        for name, value in shared.items():
            values, decimal = rows.get(name, pa.nulls(row_count)), self._decimals.get(name, ".")
            rows[name] = fill_nulls(values, value, self._version, decimal)
        if self._data.user:
            rows[self._data.user] = repeat_value(user_id, row_count)
        return rows

    def _index_history(self, history: Any, user_id: pa.Array) -> EventIndex:
        if self._data.is_table:
            return self._engine.list_encoder.build_index(self._convert_lists(history))
        encoder, history = self._history_encoder, [] if history is None else history
        rows = self._convert(history, encoder.columns, MAX_EVENTS, is_strict=False)
        require_columns(rows, encoder.required_columns)
        self._check_user(rows, user_id, is_history=True)
        rows[str(self._data.user)] = repeat_value(user_id, count_rows(rows))
        return encoder.build_index([encoder.encode(rows)])

    def _convert_lists(self, history: Any) -> Rows:
        """Converts the list columns of one row, whose lengths may differ between histories."""
        names = self._encoding.list_columns
        if history is None or (isinstance(history, list | tuple | Mapping) and not history):
            return {}
        if not names:
            raise UserError("the model reads no history; expected None")
        first_history = self._data.histories[self._encoding.config.histories[0]]
        columns = to_columns(history, first_history.lists[str(self._data.item)], MAX_EVENTS)
        given_names, lists = [name for name in columns if isinstance(name, str)], {}
        for name in names:
            if (given_name := find_column(name, given_names)) is not None:
                with add_error_context(f"column {name!r}"):
                    lists[name] = to_list_value(columns[given_name], self._version, MAX_EVENTS)
        require_columns(lists, names)
        return lists

    def _convert(self, data: Any, names: list[str], max_rows: int, is_strict: bool) -> Rows:
        """Converts the columns ``names``, and rejects a column that resembles an absent one.

        With ``is_strict``, it rejects any column that the training data didn't have.
        """
        columns = to_columns(data, self._data.item, max_rows)
        rows = to_rows(columns, names, max_rows, self._convert_column)
        # Without these optional columns, a history gets the same scores.
        redundant = set() if is_strict else {self._data.user, self._data.request}
        redundant -= set(self.history_columns)
        is_strict &= self._encoding.entities.input_columns is not None
        for name, values in columns.items():
            if normalize_name(name) not in self._known_columns:
                similar = get_close_matches(str(name), names, len(names), _MISSPELLING_SIMILARITY)
                for other in similar:
                    if other not in redundant and _is_missing_where_given(rows.get(other), values):
                        raise UserError(f"unknown column {name!r}; did you mean {other!r}?")
                if is_strict:
                    raise UserError(f"unknown column {name!r}; the model reads {', '.join(names)}")
        return self._uuid_case.convert(rows)

    def _convert_column(self, name: str, values: Any) -> pa.Array:
        if name != self._data.time:
            return to_array(values, self._version, self._decimals.get(name, "."))
        return to_time_array(
            values, self._version, lambda times: self._encoding.parse_times({name: times})
        )

    def _check_user(self, rows: Rows, user_id: pa.Array, is_history: bool = False) -> None:
        """Raises ``UserError`` if the rows' own user column names another user.

        An anonymous user may have any one user's history.
        """
        if (column := self._data.user) is None or column not in rows:
            return
        with add_error_context(f"column {column!r}"):
            users = set(to_text(pc.unique(rows[column]), self._version).to_pylist()) - {""}
            expected = to_text(user_id, self._version)[0].as_py() or None
            if len(users) > 1:
                raise UserError("the rows belong to several users")
            if (expected or not is_history) and users - {expected}:
                raise UserError(f"the rows belong to the user {users.pop()!r}, not {expected!r}")


def _is_missing_where_given(column: pa.Array | None, values: Any) -> bool:
    """Returns whether ``column`` is absent, or null in every record that has one of ``values``."""
    if column is None:
        return True
    if not (column.null_count and isinstance(values, list)):
        return False
    is_given = [value is not None for value in values]
    return 0 < sum(is_given) == column.filter(is_given).null_count


def _list_decimal_separators(data: DataConfig) -> dict[str, str]:
    """Returns the decimal separator of each column whose separator is not a point."""
    conditions = *data.tasks.values(), *data.keep, *(h.where for h in data.histories.values())
    pairs = [(condition.column, condition.decimal) for condition in conditions if condition]
    for _, name, spec in data.features.list_entries():
        if isinstance(spec, NumericFeature):
            pairs.append((spec.column or name, spec.decimal))
    return {column: decimal for column, decimal in pairs if decimal != "."}
