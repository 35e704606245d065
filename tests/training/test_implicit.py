from functools import partial
from importlib.metadata import version
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from tests.data.logs import write_csv
from tests.data.purchases import make_implicit_config, simulate_purchases, write_items
from tests.ranks import run_ranks
from tests.runs import read_metrics
from torchrec_ext import Scorer
from torchrec_ext.config.conditions import Condition
from torchrec_ext.config.implicit import ImplicitConfig
from torchrec_ext.config.loading import load_config
from torchrec_ext.config.run import Config
from torchrec_ext.config_generator.command import init
from torchrec_ext.data.batches import Batches
from torchrec_ext.data.prepare import prepare
from torchrec_ext.errors import UserError
from torchrec_ext.models.in_batch_softmax import compute_in_batch_loss
from torchrec_ext.models.ranker import Ranker
from torchrec_ext.reporting.console import print_evaluation
from torchrec_ext.serving.evaluation.comparison import evaluate_models
from torchrec_ext.serving.export import export
from torchrec_ext.serving.export_files import write_export
from torchrec_ext.serving.predict import predict
from torchrec_ext.training.metrics import catalogue as catalogue_metrics
from torchrec_ext.training.run import train
from torchrec_ext.training.split_ranking import compute_catalogue_metrics

ROWS = simulate_purchases(1000)
TOWERS = {"model": {"towers": {"dim": 8}, "mlp": {"hidden": [16]}}}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Holds a log without labels, and the run and the export of the config from ``init``."""
    path = tmp_path_factory.mktemp("implicit")
    write_csv(path / "events.csv", [{key: row[key] for key in list(row)[:3]} for row in ROWS])
    write_items(path)
    roles = {"user": "user", "item": "item", "time": "time", "items": path / "items.csv"}
    init(path / "events.csv", path / "config.yaml", labels=[], **roles)
    schedule = "train={epochs: 1, validations_per_epoch: 1}"
    train(load_config(path / "config.yaml", [schedule]), path / "run")
    export(path / "run", path / "export")
    return path


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return prepare(make_implicit_config(tmp_path_factory.mktemp("towers"), ROWS, histories={}))


def test_a_log_without_labels_trains_a_ranker_that_beats_popularity(directory):
    metrics = read_metrics(directory / "run")["test"]["interaction"]
    assert metrics["rows"] == 5 * metrics["positives"]
    assert metrics["baseline"]["is_beaten"]
    catalogue = metrics["catalogue"]
    assert catalogue["model"]["ndcg@10"] > 1.5 * catalogue["popularity"]["ndcg@10"]
    assert "Ranking all 40 items for" in (directory / "run" / "report.html").read_text()


def test_predict_and_the_scorer_agree_with_the_trainer(directory, tmp_path):
    expected = pq.read_table(source := directory / "run" / "predictions.parquet")
    labels = expected["label_interaction"].to_pylist()
    assert labels == [1] * (len(labels) // 5) + [0] * (len(labels) // 5 * 4)
    predict(directory / "export", source, tmp_path / "scores.parquet", directory / "events.csv")
    actual = pq.read_table(tmp_path / "scores.parquet")["score_interaction"]
    np.testing.assert_allclose(actual, expected["score_interaction"], atol=1e-5)

    scorer = Scorer.load(directory / "export")
    for row in expected.to_pylist()[::100]:
        earlier = [other for other in ROWS if other["time"] < row["time"]]
        history = [{k: e[k] for k in ("item", "time")} for e in earlier if e["user"] == row["user"]]
        event_count = sum(other["item"] == row["item"] for other in earlier)
        candidate = {"item": row["item"], "item_events": event_count}
        scores = scorer.score(row["user"], history, [candidate], time=row["time"])
        assert scores["interaction"][0] == pytest.approx(row["score_interaction"], abs=1e-5)


def test_input_is_ranked_like_the_test_split(directory, capsys):
    run, log = directory / "run", directory / "events.csv"
    expected = read_metrics(run)["test"]["interaction"]
    results = evaluate_models(models := [run, directory / "export"], log)
    first, second = (result["interaction"] for result in results)
    assert (first["rows"], first["positives"]) == (expected["rows"], expected["positives"])
    for actual in first["catalogue"], second["catalogue"]:
        assert actual["model"] == pytest.approx(expected["catalogue"]["model"])
        assert (actual["rows"], actual["items"]) == (expected["positives"], 40)
    assert second["differences"]["ndcg@10"]["interval"] == [0, 0]
    for count in 1, 2:
        print_evaluation(models[:count], results[:count], as_json=False)
        assert f"{first['catalogue']['model']['ndcg@10']:.4f}" in capsys.readouterr().out


def test_towers_are_compared_on_the_catalogue(store, tmp_path):
    """The models are untrained. Popularity also counts the validation rows of an input."""
    implicit = ImplicitConfig(cutoffs=(5,), exclude_seen=True)
    config = Config(data=store.config.model_copy(update={"implicit": implicit}), **TOWERS)
    expected, exports = [], [tmp_path / "first", tmp_path / "second"]
    for path in exports:
        ranker = Ranker(config, store.schema, torch.device("cpu"))
        expected.append(rank_catalogue(ranker, config, store))
        write_export(path, config, store, partial(read_rows, ranker.state_dict()), 32)
    results = evaluate_models(exports, store.config.root / "events.csv")
    for result, metrics in zip(results, expected, strict=True):
        actual = result["interaction"]["catalogue"]
        assert actual["model"] == pytest.approx(metrics["model"])
        assert actual["popularity"] == pytest.approx(metrics["popularity"], abs=0.05)
    difference = results[1]["interaction"]["differences"]["recall@5"]
    first, second = (metrics["model"]["recall@5"] for metrics in expected)
    assert difference["value"] == pytest.approx(second - first)
    assert difference["interval"][0] < difference["value"] < difference["interval"][1]


def test_models_that_keep_different_rows_rank_the_same_items(store, tmp_path):
    """The models have equal weights, and differ only in the events that they count."""
    config = Config(data=store.config, model={"mlp": {"hidden": [8]}})
    keep = Condition(column=store.config.item, not_one_of=[ROWS[0][store.config.item]])
    filtered = config.model_copy(update={"data": config.data.model_copy(update={"keep": (keep,)})})
    state = Ranker(config, store.schema, torch.device("cpu")).state_dict()
    exports = {tmp_path / "all": config, tmp_path / "filtered": filtered}
    for path, settings in exports.items():
        write_export(path, settings, store, partial(read_rows, state), 32)
    results = evaluate_models([*exports], store.config.root / "events.csv")
    first, second = (result["interaction"] for result in results)
    assert first["rows"] == (1 + store.config.implicit.negatives) * first["positives"]
    assert first["catalogue"]["items"] == 39
    assert first["catalogue"]["model"] == pytest.approx(second["catalogue"]["model"], abs=0.02)


def read_rows(state, name, start, stop):
    return state[name][start:stop]


@given(st.integers(0, 8), st.integers(1, 8), st.integers(1, 12))
def test_cutoff_metrics_average_over_the_orders_of_ties(higher_count, tie_count, k):
    ranks = higher_count + np.arange(1, tie_count + 1)
    expected = [np.mean(ranks <= k), np.mean((ranks <= k) / np.log2(1 + ranks))]
    counts = np.array([higher_count]), np.array([tie_count])
    np.testing.assert_allclose(catalogue_metrics.compute_cutoff_metrics(*counts, [k]), [expected])


def build_ranker(store, exclude_seen=False, **sections):
    # This is below the setting's minimum, and covers half of the catalogue for every test row.
    max_scores = 20 * store.get_row_count("test")
    implicit = {"cutoffs": (5,), "exclude_seen": exclude_seen, "max_scores": max_scores}
    data = store.config.model_copy(update={"implicit": ImplicitConfig.model_construct(**implicit)})
    config = Config(data=data, **sections)
    torch.manual_seed(0)
    return Ranker(config, store.schema, torch.device("cpu")), config


def rank_catalogue(ranker, config, store):
    with torch.no_grad():
        return compute_catalogue_metrics(ranker, config, store, "test", torch.device("cpu"))


@pytest.mark.parametrize(
    ("sections", "exclude_seen", "item_count"), [({}, False, 20), (TOWERS, True, 40)]
)
def test_catalogue_metrics_match_a_sort(store, monkeypatch, sections, exclude_seen, item_count):
    monkeypatch.setattr(catalogue_metrics, "_BATCH_CANDIDATES", 16 if sections else 512)
    ranker, config = build_ranker(store, exclude_seen, **sections)
    actual = rank_catalogue(ranker, config, store)

    user_codes, item_codes = (store.events.codes[level] for level in ("user", "item"))
    popularity = np.bincount(item_codes[store.get_split("train")[0]])
    catalogue = sorted(set(item_codes), key=lambda item: (-popularity[item], item))[:item_count]
    rows, sums = store.get_split("test")[0], {"model": np.zeros(2), "popularity": np.zeros(2)}
    # The model reads only the two IDs, so training batches give the logit of every pair.
    logits = {}
    for epoch in range(4):
        step = next(Batches(store, "train", 4096, shuffle_seed=0).iterate(epoch))
        pairs = zip(user_codes[step.rows], step.items, strict=True)
        logits |= zip(pairs, ranker.predict(step.batch)[0][:, 0].tolist(), strict=True)
    for row in rows:
        user, positive, times = user_codes[row], item_codes[row], store.events.times
        excluded = set(item_codes[(user_codes == user) & (times == times[row])]) - {positive}
        excluded |= set(item_codes[(user_codes == user) & (times < times[row]) & exclude_seen])
        if positive in (items := [item for item in catalogue if item not in excluded]):
            for side, scores in (
                ("model", [logits[user, i] for i in items]),
                ("popularity", popularity[items]),
            ):
                ranks = 1 + np.flatnonzero(np.sort(scores)[::-1] == scores[items.index(positive)])
                sums[side] += np.mean([ranks <= 5, (ranks <= 5) / np.log2(1 + ranks)], axis=1)
    assert (actual["rows"], actual["items"], actual["ranked_items"]) == (len(rows), 40, item_count)
    for side, totals in sums.items():
        assert totals.all()
        np.testing.assert_allclose(list(actual[side].values()), totals / len(rows))


def test_ranking_stops_scoring_a_row_that_is_a_miss(store):
    ranker, config = build_ranker(store)
    with patch.object(ranker, "predict", wraps=ranker.predict) as predict:
        rank_catalogue(ranker, config, store)
    score_count = sum(len(call.args[0].numbers) for call in predict.call_args_list)
    items, rows = store.events.codes["item"], store.get_split("test")[0]
    popular_items = np.argsort(-np.bincount(items[store.get_split("train")[0]]), kind="stable")[:20]
    # The second block has 10 of the 20 items, and the rows below the first block's top 5 skip it.
    assert score_count < 0.9 * 20 * np.isin(items[rows], popular_items).sum()


def test_in_batch_softmax_learns_the_distribution_and_not_its_ratio_to_popularity(tmp_path):
    # All users share one distribution. Without the correction, the logits would be nearly equal.
    probabilities = np.array([0.4, 0.2, 0.2, 0.1, 0.05, 0.05])
    items = np.random.default_rng(0).choice(6, 1000, p=probabilities)
    rows = [
        row | {"item": item, "time": ROWS[0]["time"] + n}
        for n, (row, item) in enumerate(zip(ROWS, items, strict=True))
    ]
    store = prepare(make_implicit_config(tmp_path, rows, histories={}))
    logits = torch.zeros(7, 1, requires_grad=True)
    optimizer = torch.optim.Adagrad([logits], lr=0.3)
    for step in Batches(store, "train", 16, shuffle_seed=0, in_batch=True).iterate():
        optimizer.zero_grad()
        vectors = logits[torch.from_numpy(step.items)]
        compute_in_batch_loss(torch.ones_like(vectors), vectors, step.batch).backward()
        optimizer.step()
    expected = probabilities[
        store.get_raw_ids("item")[1:].to_numpy(zero_copy_only=False).astype(int)
    ]
    np.testing.assert_allclose(logits[1:, 0].softmax(0).detach(), expected, rtol=0.35)


def test_in_batch_softmax_has_no_negative_from_the_positives_own_request(store):
    step = next(Batches(store, "train", 64, shuffle_seed=0, in_batch=True).iterate())
    users, table = torch.randn(len(step.rows), 4), torch.randn(41, 4)
    actual = compute_in_batch_loss(users, table[torch.from_numpy(step.items)], step.batch)

    items, requests = step.items[::4], store.get_request_codes(step.rows[::4])
    assert len(set(items)) < len(items) and len(set(requests)) < len(requests)
    training_items, expected = store.events.codes["item"][store.get_split("train")[0]], 0
    for user, item, request in zip(users[::4], items, requests, strict=True):
        columns = [item, *set(items) - set(items[requests == request])]
        inclusion = [1 - np.mean(training_items != column) ** len(items) for column in columns]
        expected -= (table[columns] @ user - torch.tensor(inclusion).log()).log_softmax(0)[0]
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)


def compute_gradients_and_metrics(store):
    """Returns the gradients of two steps, the second with an empty rank, and catalogue metrics."""
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    ranker, config = build_ranker(store, train={"in_batch_softmax": True}, **TOWERS)
    for batch_size in 64, 1:
        options = {"rank": rank, "world_size": world_size, "shuffle_seed": 0, "in_batch": True}
        ranker(next(Batches(store, "train", batch_size, **options).iterate()).batch).backward()
    gradients = torch.cat([p.grad.flatten() for p in ranker.parameters() if p.grad is not None])
    # Without towers, rows stop at different blocks of items, and the ranks must stay in step.
    rankers = (ranker, config), build_ranker(store)
    return gradients, [rank_catalogue(*pair, store)["model"] for pair in rankers]


@pytest.mark.skipif(
    version("torchrec").startswith("1.8."),
    reason="TorchRec 1.8's unsharded bag collection, which this test uses, fails on an empty batch",
)
def test_two_ranks_match_one_in_the_softmax_gradients_and_catalogue_metrics(store):
    expected_gradients, expected_metrics = compute_gradients_and_metrics(store)
    gradients, metrics = zip(*run_ranks(compute_gradients_and_metrics, 2, store), strict=True)
    torch.testing.assert_close(sum(gradients), expected_gradients)
    assert metrics[0] == metrics[1] == list(map(pytest.approx, expected_metrics))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.in_batch_softmax=true"], "needs data.implicit and model.towers"),
        (["train.negative_rate=0.5"], "set data.implicit.negatives"),
        (
            ["train.in_batch_softmax=true", "model={towers: true, interests: null}"],
            r"item aggregates \['item_events'\]",
        ),
    ],
)
def test_conflicting_settings_are_rejected(directory, overrides, message):
    with pytest.raises(UserError, match=message):
        load_config(directory / "config.yaml", overrides)
