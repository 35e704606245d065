"""The items of an implicit-feedback log, and the inputs that each would have had in a request."""

from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from torchrec_ext.config.features import ColumnFeature
from torchrec_ext.data import aggregates
from torchrec_ext.data.events import Column, Events
from torchrec_ext.data.store import Store

_CHUNK_ROWS = 2**20
_CATALOGUES = WeakKeyDictionary[Store, "Catalogue"]()


def get_catalogue(store: Store) -> "Catalogue":
    """Returns the store's catalogue, which is built on first use."""
    if store not in _CATALOGUES:
        _CATALOGUES[store] = Catalogue(store)
    return _CATALOGUES[store]


def count_item_rows(store: Store, rows: np.ndarray) -> np.ndarray:
    """Returns how many of ``rows`` have each item code."""
    counts = np.zeros(len(store.get_raw_ids("item")), np.int64)
    for start in range(0, len(rows), _CHUNK_ROWS):
        np.add.at(counts, store.events.codes["item"][rows[start : start + _CHUNK_ROWS]], 1)
    return counts


class Catalogue:
    """Pairs a store's rows with any items. It is thread-safe.

    Attributes:
        popularity: The number of training rows of each item code.
        training_items: The codes with a training row, ascending. Any other item could be only a
            negative in training, which its unknown ID would reveal.
        items: The codes with a row in any split, ascending.
    """

    def __init__(self, store: Store) -> None:
        config, self._features, events = store.config, store.features, store.events
        self.popularity = count_item_rows(store, store.get_fitted_rows())
        self.training_items = np.flatnonzero(self.popularity)
        is_logged = np.zeros(len(self.popularity), bool)
        is_logged[events.codes["item"]] = True
        self.items = np.flatnonzero(is_logged)

        columns = {n: c for n, c in events.columns.items() if n not in config.features.outcome}
        # The store has a key for each row if an item attribute comes from the log.
        for name, spec in config.features.item.items():
            key_name = aggregates.get_key_name(getattr(spec, "column", None) or name)
            if (
                isinstance(spec, ColumnFeature)
                and key_name in columns
                and columns[key_name].level == "event"
            ):
                keys = np.zeros(len(is_logged), np.int64)
                keys[events.codes["item"]] = columns[key_name].values
                columns[key_name] = Column(keys, level="item")
        self._events = events = Events(events.times, columns, events.codes, events.labels)

        self._item_aggregates = []
        for grouping, specs in aggregates.group_aggregates(config).items():
            key_name = aggregates.get_key_name(grouping.column or "")
            if grouping.column and columns[key_name].level == "item":
                assert events.labels is not None
                keys = aggregates.compute_group_keys(grouping, events.codes["user"], events)
                counter = aggregates.CumulativeCounter(grouping, keys, events.times, events.labels)
                self._item_aggregates.append((grouping, specs, counter))

    def build_candidates(
        self, rows: np.ndarray, items: np.ndarray, labels: np.ndarray | None = None
    ) -> Events:
        """Returns ``rows`` as if they had ``items``, with their own user, time and context.

        Aggregates that depend on the item are computed at each row's request time.
        """
        source, features = self._events, self._features
        columns = {
            name: column.take(rows) if column.level == "event" else column
            for name, column in source.columns.items()
        }
        users, items = source.codes["user"][rows], items.astype(np.int32)
        events = Events(source.times[rows], columns, {"user": users, "item": items}, labels)
        for grouping, specs, counter in self._item_aggregates:
            keys = aggregates.compute_group_keys(grouping, users, events)
            count_before = partial(counter.count_before, keys)
            for name, values in aggregates.compute_aggregates(
                specs, features.rates, events.times, count_before
            ):
                columns[name] = features.encoders[name].encode(values)
        return events
