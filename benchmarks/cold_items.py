"""What pretrained vectors gain on items that no training row has, on a simulated log."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.metrics import roc_auc_score

from torchrec_ext.config.loading import load_config
from torchrec_ext.config_generator.command import init
from torchrec_ext.training.run import train

_RANK, _START_TIME = 4, 1_700_000_000
# The last fifth of the log is validation and test. Half of its rows show cold items.
_TRAIN_FRACTION = _WARM_FRACTION = 0.8


def write_log(
    directory: Path, row_count: int = 40_000, vector_length: int = 768, seed: int = 0
) -> None:
    """Writes ``events.parquet`` and ``items.parquet``.

    A click's logit is a rank-4 product of user and item factors, plus an item's quality. An item's
    vector is a random linear map of its factors and its quality, plus noise of equal variance.
    """
    generator = np.random.default_rng(seed)
    user_count, item_count = row_count // 200, row_count // 20
    user_factors = generator.normal(size=(user_count, _RANK + 1))
    user_factors[:, -1] = 0.5
    item_factors = generator.normal(size=(item_count, _RANK + 1))
    vectors = item_factors @ generator.normal(size=(_RANK + 1, vector_length))
    vectors += generator.normal(scale=vectors.std(), size=vectors.shape)

    rows, warm_count = np.arange(row_count), int(_WARM_FRACTION * item_count)
    is_cold = (rows >= _TRAIN_FRACTION * row_count + 1) & (generator.random(row_count) < 0.5)
    users = generator.integers(user_count, size=row_count)
    items = generator.integers(is_cold * warm_count, np.where(is_cold, item_count, warm_count))
    logits = (user_factors[users] * item_factors[items]).sum(1)
    clicks = (generator.logistic(size=row_count) < logits - 1).astype(int)
    events = {"user": users, "item": items, "time": _START_TIME + 60 * rows, "click": clicks}
    pq.write_table(pa.table(events), directory / "events.parquet")
    table = {"item": np.arange(item_count), "vector": list(vectors.astype(np.float32))}
    pq.write_table(pa.table(table), directory / "items.parquet")


def train_on_log(directory: Path, name: str, overrides: Sequence[str] = ()) -> dict[str, float]:
    """Runs ``init`` and ``train``, and returns the test AUC on cold items and on the others."""
    events, items, path = (
        directory / n for n in ("events.parquet", "items.parquet", f"{name}.yaml")
    )
    init(events, path, user="user", item="item", time="time", labels=["click"], items=items)
    train(load_config(path, [f"data.cache={directory}", *overrides]), directory / name)
    predictions = pq.read_table(directory / name / "predictions.parquet")
    labels, scores = (predictions[column].to_numpy() for column in ("label_click", "score_click"))
    is_cold = predictions["item"].to_numpy() >= _WARM_FRACTION * pq.read_metadata(items).num_rows
    slices = {"cold": is_cold, "warm": ~is_cold}
    return {key: float(roc_auc_score(labels[mask], scores[mask])) for key, mask in slices.items()}


def compare_vectors(directory: Path, overrides: Sequence[str] = ()) -> dict[str, dict[str, float]]:
    """Trains on the log in ``directory`` with and without its vectors."""
    return {
        name: train_on_log(directory, name, [*overrides, *settings])
        for name, settings in (("with", []), ("without", ["data.features.item.vector=null"]))
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_log(Path(temporary_directory))
        print(json.dumps(compare_vectors(Path(temporary_directory)), indent=2))
