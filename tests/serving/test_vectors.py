"""Pretrained vectors from ``init`` to ``Scorer``, on a simulated log with cold items."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from benchmarks.cold_items import compare_vectors, write_log
from tests.ranks import run_ranks
from tests.runs import load_final_weights
from tests.serving.served import Served
from torchrec_ext.config.loading import load_config
from torchrec_ext.data.store import Store
from torchrec_ext.errors import UserError
from torchrec_ext.serving.export import export
from torchrec_ext.serving.predict import predict
from torchrec_ext.training.run import train

LENGTH, TIME = 30, 1_800_000_000
OVERRIDES = [
    "train={epochs: 2, batch_size: 256, lr: 0.01, validations_per_epoch: 1}",
    "data.histories.history.max_length=30",
    "model.interests={twin: {kind: twin, top_k: 4}, recent: null}",
]


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    directory = tmp_path_factory.mktemp("vectors")
    write_log(directory, row_count=6000, vector_length=LENGTH)
    return directory, compare_vectors(directory, OVERRIDES)


@pytest.fixture(scope="module")
def model(comparison):
    directory = comparison[0]
    export(directory / "with", directory / "export")
    config = load_config(directory / "with" / "config.yaml")
    return Served(config, directory / "with", directory / "export")


@pytest.fixture(scope="module")
def vectors(comparison):
    return np.stack(pq.read_table(comparison[0] / "items.parquet")["vector"].to_numpy())


def rename_items(records, vectors, offset):
    """Gives each record an unknown ID, and its item's vector plus ``offset``."""
    return [
        record | {"item": f"new{record['item']}", "vector": vectors[record["item"]] + offset}
        for record in records
    ]


def score(model, history, candidates):
    return model.scorer.score(0, history, candidates, time=TIME)["click"]


def test_vectors_rank_cold_items(comparison):
    assert comparison[1]["with"]["cold"] > comparison[1]["without"]["cold"] + 0.1


def test_table_is_unchanged_by_training(model):
    weights = load_final_weights(model.run)
    (table,) = (value for key, value in weights.items() if key.endswith("embeddings.vector.weight"))
    expected = Store(model.run / "store", model.config.data).vectors["vector"]
    assert expected.shape == (302, 32)
    assert np.array_equal(table, expected)


def test_export_gives_the_trainers_scores(model, tmp_path):
    pq.write_table(pa.Table.from_pylist(model.test_rows), tmp_path / "input.parquet")
    predict(model.export, tmp_path / "input.parquet", tmp_path / "out.parquet", model.log_file)
    actual = pq.read_table(tmp_path / "out.parquet")["score_click"].to_numpy()
    assert actual == pytest.approx(model.get_trainer_scores()[:, 0], abs=1e-5)


def test_request_vector_is_scored_like_the_same_vector_in_the_table(model, vectors):
    # These items have no training row, so they share the unknown ID with any new item.
    history = [{"item": n, "time": TIME - n, "click": n % 2} for n in range(250, 270)]
    candidates = [{"item": n, "item_events": 0, "item_click_rate": 0.3} for n in range(280, 290)]
    expected = score(model, history, candidates)
    assert np.ptp(expected) > 0.1

    # With an offset, the vectors are not in the table.
    for offset in 0, 1e-5:
        new_history, new = (rename_items(part, vectors, offset) for part in (history, candidates))
        assert score(model, new_history, new) == pytest.approx(expected, abs=1e-4)
    # The same IDs with other vectors must not be served from TWIN's key table.
    negated = [event | {"vector": -vectors[event["item"]]} for event in history]
    actual = score(model, negated, candidates)
    assert actual == pytest.approx(score(model, rename_items(history, -vectors, 0), candidates))
    assert actual != pytest.approx(expected, abs=1e-3)


def test_vector_formats_and_batching_give_equal_scores(model, vectors):
    matrix = vectors[:3] * 0.5
    expected = [score(model, None, [{"item": "new", "vector": row}])[0] for row in matrix]
    mixed = [matrix[0].tolist(), torch.tensor(matrix[1]), str(matrix[2].tolist())]
    for column in matrix, torch.tensor(matrix), matrix.tolist(), mixed:
        actual = score(model, None, {"item": "new", "vector": column})
        assert actual == pytest.approx(expected, abs=1e-6)


def test_requests_in_one_batch_keep_their_own_vectors(model, vectors):
    history = [{"item": n, "time": TIME - n, "click": n % 2} for n in range(5)]
    requests = [
        {"user": 0, "history": events, "candidates": events[:2], "time": TIME}
        for events in (rename_items(history, vectors, offset) for offset in (0.5, 0, -0.5))
    ]
    for request, actual in zip(requests, model.scorer.score_many(requests), strict=True):
        assert actual["click"] == pytest.approx(model.scorer.score(**request)["click"], abs=1e-6)


def test_missing_vector_is_the_stored_one_or_else_the_mean(model, vectors):
    mean = Store(model.run / "store", model.config.data).features.encoders["vector"].mean
    given = [{"item": 3, "vector": vectors[3].tolist()}, {"item": "new", "vector": mean}]
    actual = score(model, None, [{"item": 3, "vector": None}, "new"])
    assert actual == pytest.approx(score(model, None, given), abs=1e-6)


@pytest.mark.parametrize(
    ("vector", "message"),
    [([0.5, 1.5], "length 2; expected 30"), ([np.nan] * LENGTH, "finite"), ("none", "finite")],
)
def test_invalid_request_vector_is_rejected(model, vector, message):
    record = {"item": "new", "vector": vector}
    with pytest.raises(UserError, match=f"candidates: column 'vector': .*{message}"):
        score(model, None, [record])
    with pytest.raises(UserError, match=f"history: column 'vector': .*{message}"):
        score(model, [record | {"time": TIME - 1, "click": 1}], [1])


def train_and_predict(config, directory):
    train(config, directory / "run")
    predict(directory / "run", directory / "input.parquet", directory / "sharded.parquet")


def test_sharded_table_is_frozen_and_scores_new_vectors(model, vectors, tmp_path):
    overrides = ["sharding.vector.sharding=[row_wise]", "train={epochs: 1, batch_size: 1024}"]
    config = load_config(model.run.with_suffix(".yaml"), [*OVERRIDES, *overrides])
    rows = rename_items(model.test_rows[:9], vectors, 0.5)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "input.parquet")

    run_ranks(train_and_predict, 2, config, tmp_path)

    test_table_is_unchanged_by_training(Served(config, tmp_path / "run", None))
    checkpoint = next((tmp_path / "run").rglob(".metadata")).parent
    keys = torch.distributed.checkpoint.FileSystemReader(checkpoint).read_metadata()
    assert sum("embeddings.vector." in key for key in keys.state_dict_metadata) == 1
    export(tmp_path / "run", tmp_path / "export")
    predict(
        tmp_path / "export", tmp_path / "input.parquet", tmp_path / "one.parquet", model.log_file
    )
    actual, expected = (
        pq.read_table(tmp_path / f"{name}.parquet")["score_click"] for name in ("sharded", "one")
    )
    assert actual.to_numpy() == pytest.approx(expected.to_numpy(), abs=1e-5)
