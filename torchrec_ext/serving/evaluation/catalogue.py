"""The items of an implicit-feedback file, as negatives and other candidates for its raw rows."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from torchrec_ext.data.negatives import sample_items
from torchrec_ext.data.ordering import find_run_offsets
from torchrec_ext.serving.encoding import Encoding
from torchrec_ext.serving.rows import Rows, concatenate_rows, take_rows


class SampledRows(NamedTuple):
    """Each positive row, followed by its negatives.

    Attributes:
        parents: The index of the positive row that each row was made from.
        keys: Distinguishes a positive's rows, and is equal for models that drew the same item.
    """

    rows: Rows
    parents: np.ndarray
    keys: np.ndarray
    labels: np.ndarray


class InputCatalogue:
    """Holds the items of the input, and not of a model, so that all models get the same ones.

    Attributes:
        item_keys: The items' keys, ascending. An item's code is its index in them.
    """

    def __init__(self, encoding: Encoding, chunks: Iterable[Rows]) -> None:
        self._encoding, data = encoding, encoding.config.data
        assert data.implicit is not None and data.item is not None
        self._item_column, self._negative_count = data.item, data.implicit.negatives
        attributes = encoding.entities.attributes
        names = [*data.features.item, *(n for n, c in attributes.items() if c.level == "item")]
        columns = {data.item, *map(encoding.sources.get, names)} - {data.user, data.time}
        distinct = (self._take_distinct({c: r[c] for c in r if c in columns})[0] for r in chunks)
        self._item_rows, self.item_keys = self._take_distinct(concatenate_rows(distinct))
        self._aggregates = {name for specs in encoding.aggregates.values() for name in specs}
        self._aggregates -= set(encoding.sources.values())

    def find_codes(self, item_keys: np.ndarray) -> np.ndarray:
        """Returns each key's code, which is ``len(self.item_keys)`` if the input lacks the item."""
        codes = self.item_keys.searchsorted(item_keys)
        is_listed = self.item_keys.take(codes, mode="clip") == item_keys
        return np.where(is_listed, codes, len(self.item_keys))

    def build_candidates(self, rows: Rows, indices: np.ndarray, items: np.ndarray) -> Rows:
        """Returns the rows at ``indices`` as if they had the item codes ``items``."""
        # A positive's own item columns, or its given aggregates, would distinguish it.
        replaced = {*self._aggregates, *self._item_rows}
        shared = {name: values for name, values in rows.items() if name not in replaced}
        return take_rows(shared, indices) | take_rows(self._item_rows, items)

    def add_negatives(
        self, rows: Rows, users: np.ndarray, times: np.ndarray, positions: np.ndarray
    ) -> SampledRows:
        """Samples with a fixed seed, given each row's user key, request time and position."""
        order, width = np.lexsort((times, users)), 1 + self._negative_count
        sizes = np.diff(find_run_offsets(users[order], times[order]))
        positives = self.find_codes(self._encoding.fingerprint_ids(rows, self._item_column)[order])
        negatives = sample_items(
            positives, sizes, positions[order], len(self.item_keys), self._negative_count
        )
        items, parents = np.column_stack([positives, negatives]).ravel(), order.repeat(width)
        slots = np.arange(len(items)) % width
        candidates = self.build_candidates(rows, parents, items)
        return SampledRows(candidates, parents, self.item_keys[items] + slots, slots == 0)

    def _take_distinct(self, rows: Rows) -> tuple[Rows, np.ndarray]:
        """Returns each item's first row, and the items' keys, which ascend."""
        keys = self._encoding.fingerprint_ids(rows, self._item_column)
        keys, first_rows = np.unique(keys, return_index=True)
        return take_rows(rows, first_rows), keys
