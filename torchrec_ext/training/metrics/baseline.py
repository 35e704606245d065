"""The baseline of every run: each item's smoothed rate of positive training rows."""

import numpy as np

from torchrec_ext.data.catalogue import Catalogue, get_catalogue
from torchrec_ext.data.store import Store

# The weight of the overall rate in an item's, as a number of rows.
_SMOOTHING = 10
_CHUNK_ROWS = 2**20


def compute_item_rates(store: Store) -> np.ndarray:
    """Returns ``[item codes, tasks]`` rates. An item with no training row has the overall rate."""
    if settings := store.config.implicit:
        return _compute_popularity_rates(get_catalogue(store), settings.negatives)
    rows = store.get_fitted_rows()
    counts = np.zeros(len(store.get_raw_ids("item")), np.int64)
    positives = np.zeros((len(store.schema.tasks), len(counts)), np.int64)
    for start in range(0, len(rows), _CHUNK_ROWS):
        chunk = rows[start : start + _CHUNK_ROWS]
        items = store.events.codes["item"][chunk]
        np.add.at(counts, items, 1)
        for task_positives, labels in zip(positives, store.get_labels(chunk).T, strict=True):
            np.add.at(task_positives, items[labels > 0], 1)
    prior = _SMOOTHING * positives.sum(1) / len(rows)
    return ((positives.T + prior) / (counts[:, None] + _SMOOTHING)).astype(np.float32)


def _compute_popularity_rates(catalogue: Catalogue, negative_count: int) -> np.ndarray:
    """Returns each item's rate among its training rows and its expected sampled negatives."""
    positives = catalogue.popularity[:, None] + 1
    negatives = negative_count * positives[catalogue.items].mean()
    return (positives / (positives + negatives)).astype(np.float32)
