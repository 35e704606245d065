"""Random choices of negatives. Each is a hash of a seed and a row, whatever the row's batch."""

import numpy as np
import torch

from torchrec_ext.batch import InBatchItems
from torchrec_ext.data.catalogue import count_item_rows, get_catalogue
from torchrec_ext.data.dictionary import mix_bits
from torchrec_ext.data.events import Events
from torchrec_ext.data.store import Store

_RATE_SAMPLE_ROWS = 2**20


class NegativeSampler:
    """Samples the negatives of a split of an implicit-feedback log.

    Attributes:
        candidates_per_row: One positive, and its negatives.
    """

    def __init__(self, store: Store, split: str, in_batch: bool) -> None:
        assert store.config.implicit is not None
        self.candidates_per_row = 1 + store.config.implicit.negatives
        self._catalogue, self._row_items = get_catalogue(store), store.events.codes["item"]
        self._items = self._catalogue.training_items if split == "train" else self._catalogue.items
        rows = store.get_split(split)[0]
        self._frequencies = count_item_rows(store, rows) / len(rows) if in_batch else None

    def build_candidates(self, rows: np.ndarray, sizes: np.ndarray, seed: int) -> Events:
        """Returns each row followed by its negatives. ``sizes`` groups the rows into requests."""
        count, positives = self.candidates_per_row, self._items.searchsorted(self._row_items[rows])
        negatives = sample_items(positives, sizes, rows, len(self._items), count - 1, seed)
        items = self._items[np.column_stack([positives, negatives]).ravel()]
        labels = np.arange(len(items))[:, None] % count == 0
        # Positives take the same path, so no difference in encoding can identify them.
        return self._catalogue.build_candidates(rows.repeat(count), items, labels)

    def build_in_batch_items(
        self, rows: np.ndarray, sizes: np.ndarray, global_rows: np.ndarray
    ) -> InBatchItems | None:
        """Returns the in-batch softmax's targets for this rank's ``rows``, if it is enabled."""
        if self._frequencies is None:
            return None
        items, counts = np.unique(self._row_items[global_rows], return_counts=True)
        probabilities = 1 - (1 - self._frequencies[items]) ** len(global_rows)
        arrays = (
            np.arange(len(rows)) * self.candidates_per_row,
            np.arange(len(sizes)).repeat(sizes),
            items.searchsorted(self._row_items[rows]),
            counts,
            np.log(probabilities).astype(np.float32),
        )
        return InBatchItems(*map(torch.from_numpy, arrays))


class DownSampler:
    """Keeps each row without a positive label with the probability ``rate``.

    Inverse weights keep every task's expected loss. An offset to the logits would be exact for one
    task only, because a row that is negative for one task may be kept for another's label.

    Attributes:
        kept_fraction: The expected fraction of the split's rows that are kept.
    """

    def __init__(self, store: Store, split: str, rate: float) -> None:
        self._store, self._rate, rows = store, rate, store.get_split(split)[0]
        sample = rows[:: 1 + len(rows) // _RATE_SAMPLE_ROWS]
        self.kept_fraction = float(self._get_probabilities(sample).mean())

    def sample_rows(self, rows: np.ndarray, seed: int) -> np.ndarray:
        """Returns the mask of the rows to keep."""
        return _hash_rows(rows, 1, seed)[:, 0] <= self._get_probabilities(rows) * 2.0**64

    def compute_weights(self, rows: np.ndarray) -> np.ndarray:
        """Returns the weights of kept rows."""
        return 1 / self._get_probabilities(rows)

    def _get_probabilities(self, rows: np.ndarray) -> np.ndarray:
        return np.where(self._store.get_labels(rows).any(1), 1.0, self._rate)


def sample_items(
    items: np.ndarray,
    sizes: np.ndarray,
    row_keys: np.ndarray,
    catalogue_size: int,
    count: int,
    seed: int = 0,
) -> np.ndarray:
    """Returns ``[rows, count]`` uniform catalogue indices, none of which is in the row's request.

    The user's other items stay eligible. Excluding earlier ones would make every repeat a positive
    by construction, and excluding later ones would leak them. A request that contains the whole
    catalogue excludes nothing.

    Args:
        items: ``[rows]``, each row's index in the catalogue.
        sizes: The number of consecutive rows in each request.
        row_keys: ``[rows]``, an integer that identifies each row.
    """
    requests = np.arange(len(sizes)).repeat(sizes)
    excluded = np.unique(requests * catalogue_size + items)
    is_complete = np.bincount(excluded // catalogue_size) == catalogue_size
    excluded = excluded[~is_complete[excluded // catalogue_size]]
    offsets = excluded.searchsorted(np.arange(len(sizes) + 1) * catalogue_size)
    eligible_counts = (catalogue_size - np.diff(offsets)).astype(np.uint64)[requests, None]
    draws = (_hash_rows(row_keys, count, seed) % eligible_counts).astype(np.int64)
    # Draw d is the d-th eligible item, which follows each excluded one with up to d below it.
    eligible_below = excluded - np.arange(len(excluded)) + offsets[excluded // catalogue_size]
    ends = eligible_below.searchsorted(requests[:, None] * catalogue_size + draws, "right")
    return draws + ends - offsets[requests, None]


def _hash_rows(row_keys: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Returns ``[rows, count]`` uint64 values. A larger ``count`` only adds columns."""
    salts = np.random.SeedSequence(seed).generate_state(count, np.uint64)
    mix = mix_bits.py_func  # NumPy runs it on arrays, with nothing to compile.
    return mix(mix(row_keys.astype(np.uint64))[:, None] ^ salts)
