from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.data.tables import add_lists, simulate_criteo, simulate_log, write_columns, write_lists
from tests.runs import read_metrics
from tests.serving.http_server import run_server
from torchrec_ext import Scorer
from torchrec_ext.config.loading import load_config
from torchrec_ext.config_generator.command import init
from torchrec_ext.errors import UserError
from torchrec_ext.serving.evaluation.comparison import evaluate_models
from torchrec_ext.serving.evaluation.held_out import HeldOutRows
from torchrec_ext.serving.export import export
from torchrec_ext.serving.input_files import open_reader
from torchrec_ext.serving.model_loading import open_model
from torchrec_ext.serving.predict import predict
from torchrec_ext.training.explain import explain
from torchrec_ext.training.run import train

CRITEO = simulate_criteo()
LISTS = ["seen_items", "seen_topics", "seen_clicks", "seen_gaps", "liked_items"]
ROWS = [
    {name: row[name] for name in ("user", "item", "topic", "click", *LISTS)}
    for row in add_lists(simulate_log(200, user_count=16), max_length=12)
]


def train_and_export(path, overrides, **options):
    directory = path.parent
    overrides = ["train={validations_per_epoch: 1, lr: 0.01}", *overrides]
    init(path, directory / "config.yaml", overrides=overrides, **options)
    train(load_config(directory / "config.yaml"), run := directory / "run")
    export(run, directory / "export")
    predictions = pq.read_table(run / "predictions.parquet")
    return SimpleNamespace(
        path=path,
        run=run,
        export=directory / "export",
        scorer=Scorer.load(directory / "export"),
        columns=predictions.column_names,
        rows=predictions["row_index"].to_pylist(),
        scores=predictions["score_click"].to_numpy(),
    )


def predict_scores(model, path, **options):
    predict(model, path, output := path.with_name("scores.parquet"), **options)
    return pq.read_table(output)["score_click"].to_numpy()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    path = write_columns(tmp_path_factory.mktemp("plain") / "train.txt", CRITEO, "\t", False)
    options = {"labels": ["click"], "numbers": "log_squared", "adaf2m2": True}
    return train_and_export(path, ["train.epochs=2"], **options)


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    interests = {
        "bst": {"kind": "bst", "history": "seen_items", "heads": 2},
        "dmt": {"kind": "dmt", "history": "liked_items"},
    }
    overrides = [f"model.interests={interests}", "train={epochs: 1, batch_size: 256}"]
    overrides += ["model.interests.twin_seen_items.top_k=4", "data.split.test=0.05"]
    overrides += [f"model.interests.{name}_liked_items=null" for name in ("twin", "recent")]
    path = write_lists(tmp_path_factory.mktemp("listed") / "train.csv", ROWS)
    options = {"user": "user", "item": "item", "histories": ["seen_items", "liked_items"]}
    # The report is slow to draw, and `explain` writes it again.
    with patch("torchrec_ext.reporting.results.write_report"):
        return train_and_export(path, overrides, labels=["click"], **options)


def test_plain_table_has_metrics_and_a_report_without_users(plain):
    metrics, report = read_metrics(plain.run)["test"]["click"], plain.run / "report.html"
    assert 0.75 < metrics["intervals"]["auc"][0] < metrics["auc"] < metrics["intervals"]["auc"][1]
    assert (metrics["baseline"]["auc"], metrics["baseline"]["is_beaten"]) == (0.5, True)
    assert (metrics["gauc"], metrics["slices"], "mrr@4" in metrics) == (None, {}, False)
    assert "the training rate, for every row" in report.read_text()
    assert not any(word in report.read_text() for word in ("GAUC", "by user", "each item"))
    assert plain.columns == ["row_index", "label_click", "score_click"]
    assert plain.rows == list(range(1350, 1500))


def test_plain_table_is_served_with_the_trainers_scores(plain, tmp_path):
    features = {f"column_{n + 1}": values for n, values in enumerate(CRITEO.values()) if n}
    unlabelled = write_columns(tmp_path / "test.txt", features, "\t", has_header=False)
    records = [{name: v[row] or None for name, v in features.items()} for row in plain.rows]
    for scores in (
        predict_scores(plain.export, plain.path)[plain.rows],
        predict_scores(plain.export, unlabelled)[plain.rows],
        plain.scorer.score(None, None, records)["click"],
    ):
        np.testing.assert_allclose(scores, plain.scores, atol=1e-6)
    assert plain.scorer.score(None, None, [])["click"].shape == (0,)


def test_trained_rows_of_a_directory_are_not_held_out(plain, tmp_path):
    # These new rows change the positions of the log's, and neither file has a header.
    new_rows = {name: values[:10] for name, values in CRITEO.items()} | {"I2": range(1000, 1010)}
    write_columns(tmp_path / "a.txt", new_rows, "\t", has_header=False)
    (tmp_path / "b.txt").write_bytes(plain.path.read_bytes())
    with open_model(plain.run, ()) as (engine, store):
        reader = open_reader(tmp_path, engine.encoding.config.data)
        positions = HeldOutRows(plain.run, engine, store, reader, None).positions.tolist()
    # As in the run's own test, a test row is held out even if a trained row has equal values.
    assert positions == [*range(10), *(10 + row for row in plain.rows)]
    with pytest.raises(UserError, match=r"b\.txt is in its log"):
        evaluate_models([plain.export], tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((7, None, []), "user: the model has no user column"),
        ((None, [1], []), "history: the model reads no history"),
        ((None, None, [1]), "each row must be a dict"),
        ((None, None, [{"column_2": 1}]), "missing column.*'column_3'"),
    ],
)
def test_plain_table_rejects_inputs_that_it_would_ignore(plain, arguments, message):
    with pytest.raises(UserError, match=message):
        plain.scorer.score(*arguments)


def test_lists_are_served_with_the_trainers_scores(listed):
    rows, scorer = [ROWS[index] for index in listed.rows], listed.scorer
    requests = [
        {"user": r["user"], "history": {n: r[n] for n in LISTS}, "candidates": [r["item"]]}
        for r in rows
    ]
    for scores in (
        predict_scores(listed.export, listed.path)[listed.rows],
        [scores["click"][0] for scores in scorer.score_many(requests)],
    ):
        np.testing.assert_allclose(scores, listed.scores, atol=1e-5)
    user, history, candidates = requests[0].values()
    assert sorted(scorer.history_columns) == sorted(LISTS)
    assert scorer.score(user, None, rows[:1])["click"] == pytest.approx(listed.scores[0], abs=1e-5)
    for name in LISTS:
        changed = history | {name: [2] * len(history[name])}
        assert abs(scorer.score(user, changed, candidates)["click"] - listed.scores[0]) > 1e-5


def test_tables_are_served_over_http(plain, listed):
    features = list(CRITEO.values())[1:]
    record = {f"column_{n + 2}": v[plain.rows[0]] or None for n, v in enumerate(features)}
    row = ROWS[listed.rows[0]]
    lists = {
        "user": row["user"],
        "history": {n: row[n] for n in LISTS},
        "candidates": [row["item"]],
    }
    for model, request in (plain, {"candidates": [record]}), (listed, lists):
        with run_server(model.export) as client:
            scores = client.post("/score", json=request).json()["combined"]
        assert scores == pytest.approx(model.scores[:1], abs=1e-5)


def test_invalid_lists_are_rejected_in_serving(listed, tmp_path):
    history = {name: ROWS[-1][name] for name in LISTS}
    with pytest.raises(UserError, match=r"history: .*missing column.*'seen_topics'"):
        listed.scorer.score("u1", [1, 2], [3])
    with pytest.raises(UserError, match="pass history=None"):
        listed.scorer.score(ROWS[-1]["user"], history, ROWS[-1:])
    path = write_lists(tmp_path / "a.csv", [*ROWS[:8], ROWS[-1] | {"seen_topics": ["t0", "t1"]}])
    with pytest.raises(UserError, match="row 9: the list 'seen_topics' has 2 elements"):
        predict_scores(listed.export, path)
    with pytest.raises(UserError, match="takes no --history"):
        predict_scores(listed.export, path, history=path)


def test_report_shows_the_events_retrieved_from_lists(listed):
    explain(listed.run, row=0)
    length = len(ROWS[listed.rows[0]]["seen_items"])
    assert f"kept 4 of {length} earlier events" in (listed.run / "report.html").read_text()
