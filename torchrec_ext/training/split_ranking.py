"""Ranks the catalogue for the rows of a store's split."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from torchrec_ext.config.run import Config
from torchrec_ext.data.assemble import Assembler, Sequences
from torchrec_ext.data.catalogue import get_catalogue
from torchrec_ext.data.store import Store
from torchrec_ext.distributed.ranks import Ranks
from torchrec_ext.models.ranker import Ranker
from torchrec_ext.training.metrics.catalogue import (
    compute_row_metrics,
    select_sample,
    supports_item_index,
)


def compute_catalogue_metrics(
    ranker: Ranker, config: Config, store: Store, split: str, device: torch.device
) -> dict[str, Any]:
    """Returns `CatalogueSample.summarize`. Every rank calls it, in evaluation mode."""
    assert config.data.implicit is not None
    scorer, catalogue = _StoreScorer(ranker, config, store, device), get_catalogue(store)
    sample = select_sample(
        config.data.implicit,
        store.get_split(split)[0],
        catalogue.items,
        catalogue.popularity,
        scorer.has_item_index,
    )
    return sample.summarize(compute_row_metrics(scorer, sample, Ranks()))


class _StoreScorer:
    """A `CatalogueScorer` for a store's row numbers and item codes."""

    def __init__(self, ranker: Ranker, config: Config, store: Store, device: torch.device) -> None:
        self._ranker, self._store, self._device = ranker, store, device
        self._assemble, self._items = Assembler(store.features), store.events.codes["item"]
        self.has_item_index = supports_item_index(config)

    def predict(self, rows: np.ndarray, items: np.ndarray) -> list[np.ndarray]:
        store, width = self._store, items.shape[1]
        events = get_catalogue(store).build_candidates(rows.repeat(width), items.ravel())
        requests = Sequences(np.arange(len(events.times)), np.full(len(rows), width))
        histories = {
            name: store.histories[name].read(store.get_history_ranges(name, rows))
            for name in self._ranker.fields.histories
        }
        batch = self._assemble(events, requests, histories, store.events)
        logits, vectors = self._ranker.predict(batch.to(self._device))
        return [output[:, 0].cpu().numpy() for output in (logits, *vectors)]

    def get_items(self, rows: np.ndarray) -> np.ndarray:
        return self._items[rows]

    def iterate_user_items(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        store = self._store
        first_rows = store.user_offsets[store.get_user_codes(rows)]
        earlier_ends = first_rows + store.count_earlier_events(rows)[0]
        for start, end, first_row, earlier_end in zip(
            *store.get_request_bounds(rows), first_rows, earlier_ends, strict=True
        ):
            yield self._items[start:end], self._items[first_row:earlier_end]
