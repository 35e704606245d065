"""Recall of a two-tower model."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from duckdb import DuckDBPyConnection

from torchrec_ext.training.metrics.catalogue import compute_cutoff_metrics

_BATCH_SCORES = 1 << 24
_MAX_BATCH_ROWS = 1 << 14
# Positives are sampled beyond this many scores, which would grow quadratically with the log.
_MAX_SCORES, _MIN_SAMPLE_ROWS = 1 << 32, 20_000


def compute_recall(database: DuckDBPyConnection, cutoffs: Sequence[int]) -> dict[str, float]:
    """The fraction of positive rows whose item is in its user's top ``k`` of the split's items.

    An item's vector changes with its counts, so the catalogue uses that of its earliest row. Ties
    are averaged over their orders. One vector per distinct item is held in memory. If there
    are too many pairs of a positive row and an item, a fixed sample of the rows is ranked.

    Args:
        database: Its ``predictions`` has ``row``, ``time``, ``label``, ``item_code``,
            ``user_vector`` and ``item_vector``.
    """
    items = database.sql("""
        SELECT item_code, item_vector FROM predictions
        WHERE row IN (SELECT arg_min(row, (time, row)) FROM predictions GROUP BY item_code)
        ORDER BY item_code
    """).to_arrow_table()
    codes, catalogue = (
        items["item_code"].to_numpy(),
        _to_matrix(items["item_vector"].combine_chunks()),
    )
    hits, positive_count = np.zeros(len(cutoffs)), 0
    [(total,)] = database.execute("SELECT count_if(label = 1) FROM predictions").fetchall()
    stride = max(total // max(_MAX_SCORES // len(codes), _MIN_SAMPLE_ROWS), 1)
    positives = database.sql(f"""
        SELECT item_code, user_vector FROM predictions WHERE label = 1 AND hash(row) % {stride} = 0
    """)
    for batch in positives.to_arrow_reader(min(1 + _BATCH_SCORES // len(codes), _MAX_BATCH_ROWS)):
        scores = _to_matrix(batch["user_vector"]) @ catalogue.T
        own = scores[np.arange(len(batch)), codes.searchsorted(batch["item_code"]), None]
        higher_counts, tie_counts = (scores > own).sum(1), (scores == own).sum(1)
        # The even columns are the recalls.
        hits += compute_cutoff_metrics(higher_counts, tie_counts, cutoffs)[:, ::2].sum(0)
        positive_count += len(batch)
    return {f"recall@{k}": count / positive_count for k, count in zip(cutoffs, hits, strict=True)}


def _to_matrix(vectors: pa.Array) -> np.ndarray:
    return vectors.flatten().to_numpy().reshape(len(vectors), -1)
