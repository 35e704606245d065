"""Simulated logs whose only signal is which items each user prefers, and an SVD as the baseline."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.sparse import coo_array
from scipy.sparse.linalg import svds
from sklearn.metrics import roc_auc_score

from torchrec_ext.config_generator.command import init

_SVD_RANK, _LATENT_RANK = 8, 3


def _compute_latent_probabilities(users: np.ndarray, items: np.ndarray) -> np.ndarray:
    generator = np.random.default_rng(1)
    u, v = (generator.normal(size=(ids.max() + 1, _LATENT_RANK))[ids] for ids in (users, items))
    return 1 / (1 + np.exp(1 - 1.5 * (u * v).sum(1)))


# The click probability of each pair of user and item IDs.
STRUCTURES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "4 groups": lambda users, items: np.where(users % 4 == items % 4, 0.8, 0.1),
    "8 groups": lambda users, items: np.where(users % 8 == items % 8, 0.8, 0.1),
    "rare clicks": lambda users, items: np.where(users % 4 == items % 4, 0.2, 0.005),
    "latent factors": _compute_latent_probabilities,
}


def write_log_and_config(
    directory: Path, structure: str, row_count: int, user_count: int, item_count: int, seed: int = 0
) -> Path:
    """Writes a log of uniformly random pairs, and returns the path of the config from ``init``."""
    generator = np.random.default_rng(seed)
    users, items = (generator.integers(n, size=row_count) for n in (user_count, item_count))
    clicks = generator.random(row_count) < STRUCTURES[structure](users, items)
    times = 1_700_000_000 + 60 * np.arange(row_count)
    directory.mkdir(parents=True, exist_ok=True)
    log, config = directory / "log.parquet", directory / "config.yaml"
    pq.write_table(pa.table({"user": users, "item": items, "time": times, "click": clicks}), log)
    init(log, config, user="user", item="item", time="time", labels=["click"], overwrite=True)
    return config


def compute_reference_aucs(
    directory: Path, structure: str, test_row_count: int
) -> tuple[float, float]:
    """Returns the test AUC of a rank-8 SVD of the training labels, and of the true probabilities.

    As in the config from ``init``, validation has as many rows as the test, and precedes it.
    """
    log = pq.read_table(directory / "log.parquet")
    users, items, clicks = (log[name].to_numpy() for name in ("user", "item", "click"))
    train, test = slice(-2 * test_row_count), slice(-test_row_count, None)
    centered = clicks[train] - clicks[train].mean()
    matrix = coo_array((centered, (users[train], items[train])), (users.max() + 1, items.max() + 1))
    u, s, vt = svds(matrix.tocsr(), _SVD_RANK, random_state=0)
    svd_scores = (u[users[test]] * s * vt.T[items[test]]).sum(1)
    true_scores = STRUCTURES[structure](users, items)[test]
    return roc_auc_score(clicks[test], svd_scores), roc_auc_score(clicks[test], true_scores)
