"""Ranks the items of an implicit-feedback file for its held-out rows."""

from collections.abc import Iterator

import numpy as np

from torchrec_ext.data.row_keys import is_member
from torchrec_ext.serving.engine import Candidates
from torchrec_ext.serving.evaluation.held_out import HeldOutRows
from torchrec_ext.serving.rows import concatenate_rows
from torchrec_ext.training.metrics.catalogue import (
    CatalogueSample,
    compute_row_metrics,
    select_sample,
    supports_item_index,
)


def select_input_sample(
    held_out: HeldOutRows, positions: np.ndarray, has_item_index: bool
) -> CatalogueSample:
    """Samples from the rows at ``positions``, which don't count for popularity.

    An item's popularity is the number of its other events, up to the last of those rows.
    """
    settings, labelled = held_out.engine.encoding.config.data.implicit, held_out.labelled
    catalogue, index = held_out.catalogue, held_out.index
    assert settings is not None and index.item_keys is not None

    def count_items(item_keys: np.ndarray) -> np.ndarray:
        return np.bincount(catalogue.find_codes(item_keys), minlength=len(catalogue.item_keys) + 1)

    is_selected = is_member(labelled.positions, positions)
    is_earlier = index.logged_times <= labelled.times[is_selected].max()
    popularity = count_items(index.item_keys[is_earlier])
    popularity -= count_items(labelled.get_item_keys()[is_selected])
    items = np.arange(len(catalogue.item_keys))
    return select_sample(settings, positions, items, popularity, has_item_index)


def rank_input_items(
    held_out: HeldOutRows, sample: CatalogueSample
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the result of `compute_row_metrics`, and each row's user key. Every rank calls it."""
    scorer = _InputScorer(held_out, sample.rows)
    return compute_row_metrics(scorer, sample, held_out.engine.ranks), scorer.users


class _InputScorer:
    """A `CatalogueScorer` for the rows at ``positions``, and the codes of an `InputCatalogue`."""

    def __init__(self, held_out: HeldOutRows, positions: np.ndarray) -> None:
        self._engine, self._index, self._positions = held_out.engine, held_out.index, positions
        self._catalogue, encoding = held_out.catalogue, held_out.engine.encoding
        self._rows = concatenate_rows(rows for _, rows, _ in held_out.labelled.read_rows(positions))
        self.users, self._times = held_out.identify_requests(self._rows)
        item_keys = encoding.fingerprint_ids(self._rows, encoding.config.data.item)
        self._items = self._catalogue.find_codes(item_keys)
        self.has_item_index = supports_item_index(encoding.config)

    def predict(self, rows: np.ndarray, items: np.ndarray) -> list[np.ndarray]:
        indices = self._positions.searchsorted(rows).repeat(items.shape[1])
        items, pair_count, engine = items.ravel(), len(indices), self._engine
        if not pair_count:
            # The engine needs a row on every rank.
            indices = items = np.zeros(1, np.int64)
        raw_rows = self._catalogue.build_candidates(self._rows, indices, items)
        candidates = Candidates(raw_rows, self.users[indices], self._times[indices], is_log=True)
        scores, _, *vectors = engine.score(candidates, self._index, towers=True)
        return [output[:pair_count, 0] for output in (scores, *vectors)]

    def get_items(self, rows: np.ndarray) -> np.ndarray:
        return self._items[self._positions.searchsorted(rows)]

    def iterate_user_items(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        index, indices = self._index, self._positions.searchsorted(rows)
        assert index.item_keys is not None
        user_ranges = index.get_user_ranges(self.users[indices])
        for start, end, time in zip(*user_ranges, self._times[indices], strict=True):
            first, last = index.events.times[start:end].searchsorted([time, time + 1])
            items = self._catalogue.find_codes(index.item_keys[start : start + last])
            yield items[first:], items[:first]
