"""Keys that identify a row in any file that has it, whatever its position and format."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from torchrec_ext.config.data import DataConfig
from torchrec_ext.config.features import ColumnFeature, NumericFeature
from torchrec_ext.data.dictionary import mix_bits
from torchrec_ext.data.events import Level
from torchrec_ext.data.features import Features
from torchrec_ext.data.inputs import list_row_features
from torchrec_ext.data.ordering import combine_keys
from torchrec_ext.data.parsing import to_keys

_MULTIPLIER = np.int64(0x5851F42D4C957F2D)
_CONTEXT_ROWS, _CONTEXT_BITS = 32, 24


def compute_row_keys(users: np.ndarray, items: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Returns an int64 key for each row, from its `parsing.to_keys` of both IDs and its own time.

    Labels are omitted, so that a row whose label arrives later is still the same row.
    """
    return combine_keys(users, items) + times


def needs_value_keys(config: DataConfig) -> bool:
    """Returns whether rows lack a part of `compute_row_keys`, so that `ValueKeys` replaces it."""
    return None in (config.user, config.item, config.time)


class ValueKeys:
    """Identifies the rows of a table by the values that the model reads from them.

    Args:
        levels: The table of each feature's column, as in `Store.levels`.

    Attributes:
        columns: The columns that `fingerprint` reads.
    """

    def __init__(self, features: Features, levels: Mapping[str, Level]) -> None:
        config, self._features = features.config, features
        roles = config.user, config.item, config.time, config.request
        # For each column, the numeric feature that parses it, if there is one.
        self.columns: dict[str, str | None] = dict.fromkeys(
            filter(None, [*roles, *config.list_columns])
        )
        for _, name, spec in list_row_features(config):
            if isinstance(spec, ColumnFeature) and levels[name] == "event":
                number_name = name if isinstance(spec, NumericFeature) else None
                self.columns.setdefault(spec.column or name, number_name)

    def fingerprint(self, rows: Mapping[str, pa.Array] | pa.RecordBatch) -> np.ndarray:
        """Returns an int64 for each row, which is equal for rows with equal values."""
        features, keys = self._features, np.zeros(1, np.int64)
        for column, number_name in self.columns.items():
            if column == features.config.time:
                column_keys = features.time_parser.parse(rows[column])
            elif number_name:
                numbers = features.parse_numbers(number_name, rows[column])
                with np.errstate(over="ignore"):
                    rounded = np.where(np.isnan(numbers), np.inf, numbers).astype(np.float32)
                column_keys = rounded.view(np.int32)
            else:
                column_keys = to_keys(rows[column], features.version)
            keys = (keys ^ (keys >> 29)) * _MULTIPLIER + column_keys
        return keys


def compute_table_keys(fingerprints: np.ndarray, file_starts: Sequence[int]) -> np.ndarray:
    """Returns the keys of a table's rows, which are in input order.

    The high bits identify a row's values. The low bits hash the rows just before it in its file,
    which distinguishes equal rows and, unlike a position, survives the removal of older rows.

    Args:
        fingerprints: From `ValueKeys.fingerprint`.
        file_starts: The index of each file's first row, from 0.
    """
    mix, keys = mix_bits.py_func, fingerprints.view(np.uint64).copy()
    for file_keys in np.split(keys, file_starts[1:]):
        hashes, width = (values := mix(file_keys)).copy(), 1
        while width < _CONTEXT_ROWS:
            hashes[width:] = mix(hashes[width:] - 2 * hashes[:-width] + 1)
            width *= 2
        file_keys[:] = (values << _CONTEXT_BITS) | (hashes >> (64 - _CONTEXT_BITS))
    return keys.view(np.int64)


def match_table_rows(
    keys: np.ndarray, file_starts: Sequence[int], sorted_keys: np.ndarray
) -> np.ndarray:
    """Returns the mask of the rows that may be among ``sorted_keys``, of an earlier table.

    An earlier row whose key is absent may have moved. Its values alone then match a row that has at
    most one duplicate, or that has other rows before it now. See `compute_table_keys`.
    """
    is_matched, ordered_keys = is_member(keys, sorted_keys), np.sort(keys)
    absent_values = sorted_keys[~is_member(sorted_keys, ordered_keys)] >> _CONTEXT_BITS
    if not len(absent_values):
        return is_matched
    values, ordered_values = keys >> _CONTEXT_BITS, ordered_keys >> _CONTEXT_BITS
    frequent_values = ordered_values[2:][ordered_values[2:] == ordered_values[:-2]]
    may_have_moved = ~is_member(values, frequent_values)
    for start, file_mask in zip(file_starts, np.split(is_matched, file_starts[1:]), strict=True):
        # The first few rows of any file may match by chance, because few rows precede them.
        if file_mask.any() and not file_mask[_CONTEXT_ROWS // 2 : _CONTEXT_ROWS - 1].any():
            may_have_moved[start : start + _CONTEXT_ROWS] = True
    # After merged files or inserted rows, the matches resume once a whole context is unchanged.
    matches = np.flatnonzero(is_matched)
    # Isolated matches may be by chance, so a gap may contain one, and four must follow closely.
    gaps, spans = (matches - np.append([-1, -1], matches)[:-2])[:-4], matches[4:] - matches[:-4]
    is_resumed = (gaps > _CONTEXT_ROWS // 2) & (spans <= _CONTEXT_ROWS // 2)
    lost_context = np.zeros_like(is_matched)
    for index, gap in zip(matches[:-4][is_resumed], gaps[is_resumed], strict=True):
        lost_context[index + 1 - min(gap, 2 * _CONTEXT_ROWS) : index] = True
    # A merged file's first keys aren't absent if another file now starts with the same rows.
    first_rows = np.add.outer(file_starts, np.arange(_CONTEXT_ROWS // 2)).ravel()
    first_values = np.sort(values[first_rows[is_member(first_rows, matches)]])
    is_moved = (may_have_moved | lost_context) & is_member(values, absent_values)
    return is_matched | is_moved | (lost_context & is_member(values, first_values))


def is_member(keys: np.ndarray, sorted_keys: np.ndarray) -> np.ndarray:
    """Returns ``np.isin(keys, sorted_keys)``, without sorting or copying ``sorted_keys``."""
    if not len(sorted_keys):
        return np.zeros(len(keys), bool)
    return sorted_keys.take(sorted_keys.searchsorted(keys), mode="clip") == keys
