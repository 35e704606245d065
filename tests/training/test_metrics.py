import itertools
import json

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import calibration
from sklearn.metrics import log_loss, roc_auc_score

from torchrec_ext.errors import UserError
from torchrec_ext.training.metrics import recall
from torchrec_ext.training.metrics.exact import (
    compute_binary_metrics,
    compute_calibration_curve,
    compute_ranking_metrics,
    compute_sliced_metrics,
)
from torchrec_ext.training.metrics.recall import compute_recall

SCORES = st.sampled_from([0.0, 0.25, 0.5, 1.0]) | st.floats(0, 1, width=32)
IDS = st.sampled_from([-(2**63), 0, 7, 2**63 - 1])


DATABASE = duckdb.connect(config={"threads": 1})


def register_predictions(labels, scores, **columns):
    return DATABASE.register("predictions", pa.table({"label": labels, "score": scores, **columns}))


def prediction_tables(scores=SCORES, min_size=8, max_size=60):
    rows = st.lists(st.tuples(st.integers(0, 1), scores, IDS), min_size=min_size, max_size=max_size)
    return rows.map(lambda rows: [np.array(column) for column in zip(*rows, strict=True)])


def compute_weighted_auc(labels, scores, groups):
    two_class_groups = [rows for g in set(groups) if len(set(labels[rows := groups == g])) == 2]
    aucs = [roc_auc_score(labels[rows], scores[rows]) for rows in two_class_groups]
    return (
        np.average(aucs, weights=[rows.sum() for rows in two_class_groups])
        if two_class_groups
        else None
    )


@given(prediction_tables())
def test_binary_metrics_agree_with_scikit_learn(table):
    labels, scores, users = table
    scores = scores.astype(np.float32)
    expected = {
        "auc": compute_weighted_auc(labels, scores, np.zeros(len(labels))),
        "gauc": compute_weighted_auc(labels, scores, users),
        "logloss": log_loss(labels, scores, labels=[0, 1]),
        "calibration": scores.mean() / labels.mean() if labels.any() else None,
        "rows": len(labels),
        "positives": labels.sum(),
    }
    database = register_predictions(labels, scores, user_code=users)
    assert compute_binary_metrics(database) == pytest.approx(expected, abs=1e-4)


@given(
    prediction_tables(st.sampled_from([-3.0, 0.5, 2.0]), min_size=1, max_size=6), st.integers(1, 7)
)
def test_ranking_metrics_average_over_every_order_of_ties(table, k):
    labels, scores, requests = table
    requests = requests > 0
    per_request = []
    for request in set(requests):
        values = []
        for rows in itertools.permutations(np.flatnonzero(requests == request)):
            top = [labels[row] for row in sorted(rows, key=lambda row: -scores[row])[:k]]
            values.append((sum(top) / len(top), 1 / (top.index(1) + 1) if any(top) else 0))
        per_request.append(np.mean(values, axis=0))
    precision, mrr = np.mean(per_request, axis=0)
    assert compute_ranking_metrics(
        register_predictions(labels, scores, request_code=requests), k
    ) == pytest.approx({f"precision@{k}": precision, f"mrr@{k}": mrr})


@given(prediction_tables(), st.sampled_from([1, 2, 4, 8]))
def test_calibration_curve_agrees_with_scikit_learn(table, bins):
    labels, scores, _ = table
    label, score = calibration.calibration_curve(labels, scores, n_bins=bins, strategy="quantile")
    curve = compute_calibration_curve(register_predictions(labels, scores), bins)
    assert curve["score"] == pytest.approx(score)
    assert curve["label"] == pytest.approx(label)
    assert sum(curve["rows"]) == len(labels)


def test_slices_split_at_bucket_boundaries():
    counts = np.array([0, 0, 1, 9, 10, 99, 100, 999, 1000, 10**6])
    scores = np.array([0.1, 0.9, 0.9, 0.1, 0.5, 0.5, 0.2, 0.3, 0.3, 0.2])
    database = register_predictions(np.arange(10) % 2, scores, user_code=[0] * 10, events=counts)
    slices = compute_sliced_metrics(database, "events")
    aucs = {name: metrics["auc"] for name, metrics in slices.items()}
    assert aucs == {"new": 1, "1-9": 0, "10-99": 0.5, "100-999": 1, "1000+": 0}


@pytest.mark.filterwarnings("error")
def test_empty_split_gives_valid_json():
    empty = np.empty(0)
    undefined = {"auc": None, "gauc": None, "logloss": None, "calibration": None, "rows": 0}
    undefined["positives"] = 0
    database = register_predictions(empty, empty, user_code=empty, request_code=empty, events=empty)
    slices = compute_sliced_metrics(database, "events")
    assert json.loads(json.dumps(slices, allow_nan=False))["new"] == undefined
    assert compute_ranking_metrics(database, 4) == {"precision@4": None, "mrr@4": None}
    assert compute_calibration_curve(database, 10) == {"score": [], "label": [], "rows": []}


@pytest.mark.parametrize(
    ("labels", "scores", "message"),
    [
        ([0, 1], [0.5, np.nan], "NaN"),
        ([0, 1], [-1.0, 2.0], "probabilities"),
    ],
)
def test_invalid_scores_are_rejected(labels, scores, message):
    with pytest.raises(UserError, match=message):
        compute_binary_metrics(register_predictions(labels, scores, user_code=[0, 0]))


def test_recall_ranks_each_positive_among_all_items():
    # Item 7 competes with its earliest vector, and so ties with item 9.
    database = register_predictions(
        [1, 1, 0, 0],
        [0.5] * 4,
        row=[0, 1, 2, 3],
        time=[5, 1, 2, 0],
        item_code=[7, 8, 9, 7],
        item_vector=[[9.0], [3], [2], [2]],
        user_vector=[[1.0]] * 4,
    )
    assert compute_recall(database, [1, 2, 3]) == {"recall@1": 0.5, "recall@2": 0.75, "recall@3": 1}


def test_recall_ranks_a_sample_beyond_its_budget(monkeypatch):
    """Every user ranks the 10 items alike, and the later rows have the better items."""
    rows = np.arange(4000)
    items = rows // 400
    columns = {"row": rows, "time": rows, "item_code": items}
    vectors = {"item_vector": (1.0 * items[:, None]).tolist(), "user_vector": [[1.0]] * len(rows)}
    database = register_predictions([1] * len(rows), [0.5] * len(rows), **columns, **vectors)
    assert compute_recall(database, [3]) == {"recall@3": 0.3}
    monkeypatch.setattr(recall, "_MAX_SCORES", 10_000)
    monkeypatch.setattr(recall, "_MIN_SAMPLE_ROWS", 100)
    assert 0 < abs(compute_recall(database, [3])["recall@3"] - 0.3) < 0.04
