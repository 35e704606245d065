"""Finds the log's columns that describe a row's item, which a sampled negative would inherit."""

import numpy as np

from torchrec_ext.config.features import ColumnFeature
from torchrec_ext.data.events import Column
from torchrec_ext.data.reader import find_column
from torchrec_ext.data.store import Store
from torchrec_ext.errors import UserError

_SAMPLE_ROWS, _BIN_COUNT, _MIN_PAIR_COUNT = 2**18, 16, 30
# A column that is independent of the item gives at most 0.5.
_MAX_AGREEMENT = 0.8


def raise_if_negatives_are_identifiable(store: Store) -> None:
    """Rejects each feature of an implicit-feedback log whose value a sampled item can't have."""
    config = store.config
    if not config.implicit:
        return
    for side, name, spec in config.features.list_entries():
        if not isinstance(spec, ColumnFeature) or store.events.columns[name].level != "event":
            continue
        source, key = spec.column or name, f"data.features.{side}.{name}"
        if side == "item":
            raise UserError(
                f"{key} is a number in the log's column {source!r}, so a sampled negative has no "
                "value for it. Put the column in data.items, or make the feature an outcome."
            )
        is_checked = side == "context" and not find_column(source, config.allow_leakage)
        if is_checked and _measure_agreement(store, store.events.columns[name]) > _MAX_AGREEMENT:
            raise UserError(
                f"{key} reads the log's column {source!r}, whose value follows the row's item. A "
                "sampled negative would have the positive's value, and the mismatch would identify "
                "it. Put the column in data.items, or make the feature an outcome. If the value is "
                "the same for all of a request's candidates, add the column to data.allow_leakage."
            )


def _measure_agreement(store: Store, column: Column) -> float:
    """Returns how often a row's value equals that of its item's previous row, by another user.

    Only rows count whose value differs from that of a control: another item's row from the time of
    that previous row. A constant, or a value that follows the time, therefore doesn't agree.
    """
    events = store.events
    rows = np.arange(0, len(events.times), 1 + len(events.times) // _SAMPLE_ROWS)
    rows = rows[events.times[rows].argsort(kind="stable")]
    users, items = events.codes["user"][rows], events.codes["item"][rows]
    values = column.values[rows if column.offsets is None else column.offsets[rows]]
    if values.dtype.kind == "f":
        values = np.quantile(values, np.arange(1, _BIN_COUNT) / _BIN_COUNT).searchsorted(values)
    by_item = items.argsort(kind="stable")
    current, previous = by_item[1:], by_item[:-1]
    control = previous - 1
    is_counted = (items[previous] == items[current]) & (items[control] != items[current])
    is_counted &= (users[previous] != users[current]) & (values[control] != values[current])
    agrees = (values[previous] == values[current])[is_counted]
    return float(agrees.mean()) if len(agrees) >= _MIN_PAIR_COUNT else 0.0
