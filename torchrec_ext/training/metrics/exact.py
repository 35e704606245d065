"""Exact metrics over a whole split, in DuckDB, which spills to disk what exceeds its memory limit.

``database`` has a table or view ``predictions``, with a 0 or 1 ``label`` and a ``score`` per row.
Results are plain Python values that JSON can hold, with ``None`` for an undefined metric.
"""

from typing import TypedDict

import numpy as np
from duckdb import DuckDBPyConnection

from torchrec_ext.errors import UserError

# The name of each slice, and its minimum number of earlier events.
EVENT_COUNT_BUCKETS = {"new": 0, "1-9": 1, "10-99": 10, "100-999": 100, "1000+": 1000}

# Scores come from float32 sigmoids, which round to exactly 1 beyond this.
EPSILON = float(np.finfo(np.float32).eps)
_LIKELIHOOD = "if(label = 1, score::DOUBLE, 1 - score::DOUBLE)"
LOG_LOSS = f"-ln(least(greatest({_LIKELIHOOD}, {EPSILON}), 1 - {EPSILON}))"


class BinaryMetrics(TypedDict):
    """What `compute_binary_metrics` returns."""

    auc: float | None
    gauc: float | None
    logloss: float | None
    calibration: float | None
    rows: int
    positives: int


def compute_binary_metrics(database: DuckDBPyConnection) -> BinaryMetrics:
    """AUC, GAUC, log loss and calibration of predicted probabilities, with a ``user_code`` column.

    A tie counts as half a win. GAUC is per-user AUC weighted by the user's rows, excluding users
    with one class. Calibration is the mean score over the mean label.
    """
    return _compute_slice_metrics(database, "0", 1)[0]


def compute_sliced_metrics(
    database: DuckDBPyConnection, count_column: str
) -> dict[str, BinaryMetrics]:
    """`compute_binary_metrics` for each of ``EVENT_COUNT_BUCKETS``, empty ones included.

    ``count_column`` holds the number of earlier events of each row's user, or of its item.
    """
    bucket = " + ".join(
        f"({count_column} >= {start})::INT" for start in EVENT_COUNT_BUCKETS.values() if start
    )
    return dict(
        zip(
            EVENT_COUNT_BUCKETS,
            _compute_slice_metrics(database, bucket, len(EVENT_COUNT_BUCKETS)),
            strict=True,
        )
    )


def compute_ranking_metrics(database: DuckDBPyConnection, k: int) -> dict[str, float | None]:
    """The means of Precision@k and MRR@k over each ``request_code``, as ``{"precision@4": ...}``.

    Tied candidates give the exact mean over their possible orders. Precision divides by the
    number of candidates where that is below ``k``. A request with no positive scores 0 on both.
    """
    if k < 1:
        raise UserError(f"k must be at least 1; got {k}.")
    # A tie is the rows of one request with one score. Few kinds of ties reach into the top k.
    query = f"""
        WITH ties AS (
            SELECT count(*) AS size, sum(label) AS hits,
                sum(size) OVER best_first - size AS above,
                sum(hits) OVER best_first = hits AS has_first_hit,
                least({k}, sum(size) OVER (PARTITION BY request_code)) AS cutoff
            FROM predictions GROUP BY request_code, score
            WINDOW best_first AS (
                PARTITION BY request_code ORDER BY score DESC ROWS UNBOUNDED PRECEDING
            )
        )
        SELECT *, count(*) FROM ties WHERE above < {k} GROUP BY ALL ORDER BY ALL
    """
    request_count, precision_sum, reciprocal_rank_sum = 0, 0.0, 0.0
    for size, hits, above, has_first_hit, cutoff, count in database.execute(query).fetchall():
        request_count += count * (above == 0)
        positions = min(k - above, size)
        precision_sum += count * hits * positions / size / cutoff
        # The expected number of these requests with no hit before `position`.
        remaining = count * has_first_hit
        for position in range(positions):
            first_hits = remaining * hits / (size - position)
            reciprocal_rank_sum += first_hits / (above + position + 1)
            remaining -= first_hits
    return {
        f"precision@{k}": _divide_or_none(precision_sum, request_count),
        f"mrr@{k}": _divide_or_none(reciprocal_rank_sum, request_count),
    }


def compute_calibration_curve(database: DuckDBPyConnection, bins: int) -> dict[str, list[float]]:
    """The mean ``score``, mean ``label`` and ``rows`` of each of up to ``bins`` score quantiles.

    Equal scores share a bin, and empty bins are omitted.
    """
    if bins < 1:
        raise UserError(f"bins must be at least 1; got {bins}.")
    [(row_count,)] = database.execute("SELECT count(*) FROM predictions").fetchall()
    # `bin` counts the quantiles below the score. DuckDB's own quantile functions can't spill.
    query = f"""
        WITH ranked AS (SELECT *, rank() OVER (ORDER BY score) - 1 AS below FROM predictions),
        binned AS (
            SELECT *, greatest(below * {bins} - 1, 0) // {max(row_count - 1, 1)} AS bin FROM ranked
        )
        SELECT avg(score::DOUBLE), avg(label), count(*) FROM binned GROUP BY bin ORDER BY bin
    """
    rows = database.execute(query).fetchall()
    return {name: [row[i] for row in rows] for i, name in enumerate(("score", "label", "rows"))}


def _compute_slice_metrics(
    database: DuckDBPyConnection, slice_expression: str, slice_count: int
) -> list[BinaryMetrics]:
    """The metrics for each value of ``slice_expression``, from 0 to ``slice_count - 1``."""
    source = f"(SELECT label, score, user_code, {slice_expression} AS slice FROM predictions)"
    query = f"""
        SELECT slice, bool_or(isnan(score)), bool_and(score BETWEEN 0 AND 1),
            avg({LOG_LOSS}), sum(score::DOUBLE) / nullif(sum(label), 0), count(*), sum(label)
        FROM {source} GROUP BY slice
    """
    totals = {}
    for index, has_nan, is_probability, *values in database.execute(query).fetchall():
        if has_nan:
            raise UserError("Some scores are NaN. If training diverged, lower the learning rate.")
        if not is_probability:
            raise UserError("Scores must be probabilities, between 0 and 1.")
        totals[index] = values
    auc, gauc = (_compute_auc(database, source, group) for group in ("slice", "slice, user_code"))
    results = list[BinaryMetrics]()
    for index in range(slice_count):
        logloss, calibration, row_count, positives = totals.get(index, (None, None, 0, 0))
        results.append(
            {
                "auc": auc.get(index),
                "gauc": gauc.get(index),
                "logloss": logloss,
                "calibration": calibration,
                "rows": row_count,
                "positives": int(positives),
            }
        )
    return results


def _compute_auc(database: DuckDBPyConnection, source: str, group_columns: str) -> dict[int, float]:
    """By slice, the row-weighted mean AUC of its groups."""
    groups = build_group_auc_query(source, group_columns)
    query = f"SELECT slice, sum(auc * row_count) / sum(row_count) FROM ({groups}) GROUP BY slice"
    return dict(database.execute(query).fetchall())


def build_group_auc_query(source: str, group_columns: str) -> str:
    """Returns SQL for the Mann-Whitney ``auc`` and ``row_count`` of each two-class group."""
    # Tied rows share the mean of their first rank and their last, which is the running count.
    return f"""
        WITH ranked AS (
            SELECT *, rank() OVER by_score + count(*) OVER by_score AS doubled_rank
            FROM {source} WINDOW by_score AS (PARTITION BY {group_columns} ORDER BY score)
        ), groups AS (
            SELECT {group_columns}, count(*) AS row_count, sum(label) AS positives,
                (sum(label * doubled_rank) - positives * (positives + 1)) / 2 AS wins,
                positives * (row_count - positives) AS pairs
            FROM ranked GROUP BY {group_columns}
        )
        SELECT {group_columns}, wins / pairs AS auc, row_count FROM groups WHERE pairs > 0
    """


def _divide_or_none(total: float, count: float) -> float | None:
    return total / count if count else None
