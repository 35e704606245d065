"""Confidence intervals from resampling users, whose rows are not independent.

DuckDB reduces the rows to a few sums for each group of users, and NumPy resamples those sums. Time
and memory therefore grow as for the metrics themselves.
"""

from typing import Any

import numpy as np
from duckdb import DuckDBPyConnection

from torchrec_ext.training.metrics.exact import LOG_LOSS, build_group_auc_query

METRICS = "auc", "gauc", "logloss"

# With more users than this, those with the same `user_code` remainder are resampled together.
_MAX_GROUPS = 2048
_REPLICATE_COUNT, _PERCENTILES = 1000, (2.5, 97.5)


def compare_with_baseline(database: DuckDBPyConnection) -> dict[str, Any]:
    """Returns ``score``'s 95% ``intervals``, and the ``baseline`` column's metrics.

    The latter include ``gain_intervals``, for the model's metric minus the baseline's.
    ``database`` is as for `compute_binary_metrics`. An undefined interval is ``None``.
    """
    model, baseline = (_sum_by_user_group(database, column) for column in ("score", "baseline"))
    # Both columns share the replicates, which pairs their errors.
    weights = _sample_weights(len(model["rows"]))
    model, baseline = _compute_replicates(model, weights), _compute_replicates(baseline, weights)
    values = {n: None if np.isnan(baseline[n][0]) else float(baseline[n][0]) for n in METRICS}
    gains = {name: _compute_interval(model[name][1:] - baseline[name][1:]) for name in METRICS}
    return {
        "intervals": {name: _compute_interval(model[name][1:]) for name in METRICS},
        "baseline": values | {"gain_intervals": gains},
    }


def compute_mean_intervals(values: np.ndarray, users: np.ndarray) -> list[list[float] | None]:
    """Returns the 95% interval of the mean of each column of ``[rows, columns]`` values."""
    groups = np.unique(users % _MAX_GROUPS, return_inverse=True)[1]
    row_counts = np.bincount(groups)
    weights = _sample_weights(len(row_counts))[1:]
    sums = (weights @ np.bincount(groups, column) for column in values.T)
    return [_compute_interval(column_sums / (weights @ row_counts)) for column_sums in sums]


def _sample_weights(group_count: int) -> np.ndarray:
    """Returns ``[1 + replicates, groups]`` multiplicities. Row 0 is the sample itself."""
    weights = np.ones((1 + _REPLICATE_COUNT, group_count))
    if group_count > 1:
        probabilities = np.full(group_count, 1 / group_count)
        weights[1:] = np.random.default_rng(0).multinomial(
            group_count, probabilities, _REPLICATE_COUNT
        )
    else:
        weights[1:] = np.nan
    return weights


def _sum_by_user_group(database: DuckDBPyConnection, column: str) -> dict[str, np.ndarray]:
    source = f"(SELECT label, {column} AS score, user_code FROM predictions)"
    # A row's mean rank among all rows, minus that within its class, is the number of rows of the
    # other class below it, with ties as halves.
    query = f"""
        WITH ranked AS (
            SELECT *, (rank() OVER overall + count(*) OVER overall
                - rank() OVER in_class - count(*) OVER in_class) / 2 AS below
            FROM {source}
            WINDOW overall AS (ORDER BY score), in_class AS (PARTITION BY label ORDER BY score)
        ), row_sums AS (
            SELECT user_code % {_MAX_GROUPS} AS user_group, count(*) AS rows,
                sum(label) AS positives, sum({LOG_LOSS}) AS loss,
                sum(label * below) AS positive_wins, sum((1 - label) * below) AS negative_wins
            FROM ranked GROUP BY user_group
        ), user_sums AS (
            SELECT user_code % {_MAX_GROUPS} AS user_group,
                sum(auc * row_count) AS weighted_auc, sum(row_count) AS auc_rows
            FROM ({build_group_auc_query(source, "user_code")}) GROUP BY user_group
        )
        SELECT coalesce(COLUMNS(*), 0)::DOUBLE AS '\\0'
        FROM row_sums LEFT JOIN user_sums USING (user_group) ORDER BY user_group
    """
    return {name: np.asarray(sums) for name, sums in database.execute(query).fetchnumpy().items()}


def _compute_replicates(sums: dict[str, np.ndarray], weights: np.ndarray) -> dict[str, np.ndarray]:
    """Returns each metric for each row of ``[replicates, groups]`` weights, or NaN if undefined."""
    total = {name: weights @ values for name, values in sums.items()}
    positives, negatives = total["positives"], total["rows"] - total["positives"]
    with np.errstate(invalid="ignore"):
        # Each class is resampled against the other's original scores, as in DeLong's method. That
        # is exact to first order, and needs no sort for each replicate.
        from_positives = total["positive_wins"] / positives / negatives[0]
        from_negatives = 1 - total["negative_wins"] / negatives / positives[0]
        return {
            "auc": (from_positives + from_negatives - from_positives[0]).clip(0, 1),
            "gauc": total["weighted_auc"] / total["auc_rows"],
            "logloss": total["loss"] / total["rows"],
        }


def _compute_interval(replicates: np.ndarray) -> list[float] | None:
    defined = replicates[~np.isnan(replicates)]
    return np.percentile(defined, _PERCENTILES).tolist() if len(defined) else None
