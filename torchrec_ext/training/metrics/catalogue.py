"""Recall@k and NDCG@k over the catalogue, for an implicit-feedback model and for popularity."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, Protocol

import numpy as np

from torchrec_ext.config.implicit import ImplicitConfig
from torchrec_ext.config.run import Config
from torchrec_ext.distributed.ranks import Ranks

# The budget is spent on at least this many rows, and a larger catalogue is truncated instead.
_MIN_ROW_COUNT = 500
# This many inner products of tower vectors count as one score of `max_scores`.
_PRODUCTS_PER_SCORE = 200
_BATCH_CANDIDATES, _BATCH_PRODUCTS = 2**12, 2**21

# Scores ``[rows]`` and a block of items as ``[rows, 1 + items]``, with each row's own item first.
type _BlockScorer = Callable[[np.ndarray, np.ndarray], np.ndarray]


class CatalogueScorer(Protocol):
    """A model that pairs rows with any items. Rows and items are non-negative integer codes.

    Attributes:
        has_item_index: The result of `supports_item_index`.
    """

    has_item_index: bool

    def predict(self, rows: np.ndarray, items: np.ndarray) -> list[np.ndarray]:
        """Returns the flat scores of ``[rows, n]`` items, and any towers' user and item vectors.

        Every rank calls it equally often, and ``rows`` may be empty.
        """

    def get_items(self, rows: np.ndarray) -> np.ndarray:
        """Returns each row's own item."""

    def iterate_user_items(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the items of each row's request, and the earlier items of its user."""


@dataclass(frozen=True)
class CatalogueSample:
    """The rows and items that are ranked, which don't depend on the model.

    Attributes:
        popularity: The number of training rows of each item code.
        catalogue_size: The number of items before the budget truncated them.
    """

    settings: ImplicitConfig
    rows: np.ndarray
    items: np.ndarray
    popularity: np.ndarray
    catalogue_size: int

    def summarize(self, row_metrics: np.ndarray) -> dict[str, Any]:
        """Returns the means of `compute_row_metrics`, with the protocol, as JSON values."""
        names = list_metric_names(self.settings.cutoffs)
        model, popularity = row_metrics.mean(axis=1).tolist()
        return {
            "model": dict(zip(names, model, strict=True)),
            "popularity": dict(zip(names, popularity, strict=True)),
            "rows": len(self.rows),
            "items": self.catalogue_size,
            "ranked_items": len(self.items),
            "exclude_seen": self.settings.exclude_seen,
        }


def supports_item_index(config: Config) -> bool:
    """Returns whether each item has one tower vector, whatever the request's time."""
    return bool(config.model.towers) and not config.list_item_aggregates()


def select_sample(
    settings: ImplicitConfig,
    rows: np.ndarray,
    items: np.ndarray,
    popularity: np.ndarray,
    has_item_index: bool,
) -> CatalogueSample:
    """Returns the random rows and the most popular items that ``settings.max_scores`` allows."""
    budget = settings.max_scores * (_PRODUCTS_PER_SCORE if has_item_index else 1)
    by_popularity = np.argsort(-popularity[items], kind="stable")
    ranked_items = np.sort(items[by_popularity[: budget // min(len(rows), _MIN_ROW_COUNT)]])
    row_count = min(len(rows), budget // len(ranked_items), settings.max_scores)
    rows = np.sort(np.random.default_rng(0).choice(rows, row_count, replace=False))
    return CatalogueSample(settings, rows.astype(np.int64), ranked_items, popularity, len(items))


def compute_row_metrics(
    scorer: CatalogueScorer, sample: CatalogueSample, ranks: Ranks
) -> np.ndarray:
    """Returns ``[2, rows, metrics]``, for the model and for popularity. Every rank must call it.

    Each row has one positive, which is a miss if it isn't among the sample's items, or is excluded.
    """
    settings, popularity = sample.settings, sample.popularity
    positives = scorer.get_items(sample.rows)
    is_ranked = np.isin(positives, sample.items)
    if settings.exclude_seen:
        pairs = zip(positives, scorer.iterate_user_items(sample.rows), strict=True)
        is_ranked &= [item not in earlier_items for item, (_, earlier_items) in pairs]
    row_metrics = np.zeros((2, len(sample.rows), len(list_metric_names(settings.cutoffs))))
    if not len(rows := sample.rows[is_ranked]):
        return row_metrics

    def score_pairs(rows: np.ndarray, block: np.ndarray) -> np.ndarray:
        items = np.column_stack([scorer.get_items(rows), np.tile(block, (len(rows), 1))])
        return scorer.predict(rows, items)[0].reshape(items.shape)

    def score_popularity(rows: np.ndarray, block: np.ndarray) -> np.ndarray:
        counts = np.broadcast_to(popularity[block], (len(rows), len(block)))
        return np.column_stack([popularity[scorer.get_items(rows)], counts])

    count_higher_and_tied = partial(_count_higher_and_tied, scorer, sample, rows, ranks)
    blocks = _split_by_popularity(sample)
    if scorer.has_item_index:
        score_products = _build_product_scorer(scorer, rows[:1], sample.items, ranks)
        model_counts = count_higher_and_tied(score_products, [sample.items], _BATCH_PRODUCTS)
    else:
        model_counts = count_higher_and_tied(score_pairs, blocks, _BATCH_CANDIDATES)
    popularity_counts = count_higher_and_tied(score_popularity, blocks, _BATCH_PRODUCTS)
    for metrics, counts in zip(row_metrics, (model_counts, popularity_counts), strict=True):
        metrics[is_ranked] = compute_cutoff_metrics(counts[0], 1 + counts[1], settings.cutoffs)
    return row_metrics


def list_metric_names(cutoffs: Sequence[int]) -> list[str]:
    """Returns the names of the columns of `compute_cutoff_metrics`."""
    return [f"{name}@{k}" for k in cutoffs for name in ("recall", "ndcg")]


def compute_cutoff_metrics(
    higher_counts: np.ndarray, tie_counts: np.ndarray, cutoffs: Sequence[int]
) -> np.ndarray:
    """Returns each positive's Recall@k and NDCG@k for each cutoff, averaged over its ties' orders.

    Args:
        higher_counts: The number of items that have a higher score than each positive.
        tie_counts: The number with an equal score, the positive included.
    """
    ends = higher_counts + tie_counts
    cutoffs = [min(k, int(ends.max(initial=0))) for k in cutoffs]
    positions = np.arange(1, max(cutoffs) + 1)
    discount_sums = np.append(0, np.cumsum(1 / np.log2(1 + positions)))
    metrics = []
    for k in cutoffs:
        first, last = np.minimum(higher_counts, k), np.minimum(ends, k)
        metrics += [last - first, discount_sums[last] - discount_sums[first]]
    return np.stack(metrics, axis=1) / tie_counts[:, None]


def _count_higher_and_tied(
    scorer: CatalogueScorer,
    sample: CatalogueSample,
    rows: np.ndarray,
    ranks: Ranks,
    score_block: _BlockScorer,
    blocks: Sequence[np.ndarray],
    batch_scores: int,
) -> np.ndarray:
    """Returns ``[2, rows]``, the other items that score above and equal to each row's own.

    A row that has fallen below the largest cutoff is a miss, so it skips the remaining blocks.
    """
    counts = np.zeros((2, len(rows)), np.int64)
    for block in blocks:
        columns, parts = np.full(len(sample.popularity), -1), []
        columns[block] = np.arange(len(block))
        pending = np.flatnonzero(counts[0] < max(sample.settings.cutoffs))
        chunk_size = min(batch_scores // (1 + len(block)), _BATCH_CANDIDATES)
        for chunk in _split_for_rank(pending, chunk_size, ranks):
            # The extra column receives the index -1.
            masks = np.ones((len(chunk), len(block) + 1), bool)
            masks[np.arange(len(chunk)), columns[scorer.get_items(rows[chunk])]] = False
            user_items = scorer.iterate_user_items(rows[chunk])
            for mask, (request_items, earlier_items) in zip(masks, user_items, strict=True):
                mask[columns[request_items]] = False
                if sample.settings.exclude_seen:
                    mask[columns[earlier_items]] = False
            # Every batch scores the positive again, because rounding depends on a batch's shape.
            own, others = np.hsplit(score_block(rows[chunk], block), [1])
            is_counted = np.stack([others > own, others == own]) & masks[:, :-1]
            parts.append((chunk, np.count_nonzero(is_counted, axis=2)))
        for chunk, block_counts in chain.from_iterable(ranks.all_gather(parts)):
            counts[:, chunk] += block_counts
    return counts


def _split_by_popularity(sample: CatalogueSample) -> list[np.ndarray]:
    """Returns blocks of doubling size. Popular items come first, as they tend to score highest."""
    items = sample.items[np.argsort(-sample.popularity[sample.items], kind="stable")]
    blocks, size = [], 2 * max(sample.settings.cutoffs)
    while len(items):
        block, items = np.split(items, [size := min(size, _BATCH_CANDIDATES - 1)])
        blocks.append(block)
        size *= 2
    return blocks


def _build_product_scorer(
    scorer: CatalogueScorer, any_row: np.ndarray, items: np.ndarray, ranks: Ranks
) -> _BlockScorer:
    """Runs the item tower once for each of ``items``, which must be the only block."""
    local_vectors = [
        scorer.predict(any_row[: len(block)], block[None][: len(block)])[2]
        for block in _split_for_rank(items, _BATCH_CANDIDATES, ranks)
    ]
    by_step = zip(*ranks.all_gather(local_vectors), strict=True)
    item_vectors = np.concatenate(list(chain.from_iterable(by_step)))

    def score_products(rows: np.ndarray, _: np.ndarray) -> np.ndarray:
        positives = scorer.get_items(rows)
        scores = scorer.predict(rows, positives[:, None])[1] @ item_vectors.T
        own = scores[np.arange(len(rows)), items.searchsorted(positives)]
        return np.column_stack([own, scores])

    return score_products


def _split_for_rank(values: np.ndarray, chunk_size: int, ranks: Ranks) -> list[np.ndarray]:
    """Returns the same number of chunks on every rank, some of which may be empty."""
    size = max(chunk_size, 1)
    starts = range(0, len(values), size * ranks.size)
    return [values[start + size * ranks.rank :][:size] for start in starts]
