import os
import random
import subprocess
import sys
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from itertools import groupby
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from tests.serving.served import HOUR, SIMULATED, START
from torchrec_ext.config.run import Config
from torchrec_ext.data.timestamps import TimestampParser
from torchrec_ext.errors import UserError
from torchrec_ext.ops.cpu import search_prefilter
from torchrec_ext.serving import engine
from torchrec_ext.serving.encoding import Encoding
from torchrec_ext.serving.export_files import read_export
from torchrec_ext.serving.request_encoder import MAX_CANDIDATES, MAX_EVENTS
from torchrec_ext.serving.scorer import Scorer

NOW = START + 401 * HOUR
ITEMS = ["003", "017", "042"]


def score(shop, user="u1", history=..., candidates=ITEMS, **options):
    history = shop.history("u1") if history is ... else history
    options = {"time": NOW, "context": {"tab": "home"}} | options
    return shop.scorer.score(user, history, candidates, **options).combined


def count_item_aggregates(served, row):
    """Returns a row's aggregates over all users' earlier events, by brute force."""
    data = served.config.data
    earlier = [e for e in served.log if e[data.time] < row[data.time] and not e.get("bot")]
    own = [event for event in earlier if event[data.item] == row[data.item]]
    if "brand" not in row:
        return {"item_events": len(own), "item_clicks": sum(event["click"] for event in own)}
    buys = [event["buy"] for event in earlier if event["brand"] == row["brand"]]
    prior = served.scorer._engine.encoding.features.rates["buy"]
    return {"views": len(own), "brand_rate": (sum(buys) + 10 * prior) / (len(buys) + 10)}


@pytest.mark.parametrize("name", [*SIMULATED, "shop"])
def test_scores_match_trainer(served, name):
    model = served(name)
    data, pairs = model.config.data, zip(model.test_rows, model.get_trainer_scores(), strict=True)
    requests = groupby(pairs, lambda pair: (pair[0][data.user], pair[0][data.time]))
    for (user, time), request in [(key, list(group)) for key, group in requests][::4]:
        rows, expected = zip(*request, strict=True)
        # The history is shuffled, and holds the request itself and its future.
        history = random.Random(0).sample(model.history(user), len(model.history(user)))
        candidates = [row | count_item_aggregates(model, row) for row in rows]
        for candidate in candidates:
            candidate.pop("seconds", None)  # In a request, it would replace the item table's.
        scores = model.scorer.score(user, history, candidates, time=time)
        columns = [*scores.values(), scores.combined][: len(expected[0])]
        assert_allclose(np.column_stack(columns), expected, atol=1e-5)


def test_omitted_attributes_and_totals_come_from_the_export(shop):
    def get_latest_row(column, value):
        rows = (row for row in shop.log if row[column] == value and not row["bot"])
        return max(rows, key=lambda row: row["time"])

    explicit = [
        get_latest_row("item", item) | {"time": NOW, "tab": "home", "user": "u1"} for item in ITEMS
    ]
    explicit = [
        row | count_item_aggregates(shop, row) | {"plan": None, "seconds": None} for row in explicit
    ]
    assert_allclose(score(shop, candidates=explicit), score(shop, {"user": "u1", "plan": None}))
    assert_allclose(score(shop), score(shop, {"user": "u1", "city": "東京"}))
    assert (score(shop) != score(shop, {"user": "u1", "city": "Oslo"})).all()


def test_given_attribute_is_used_although_the_log_has_an_unrelated_namesake(shop):
    candidates = ["003", {"item": "003", "seconds": 0}, {"item": "003", "seconds": 1}]
    stored, equal, other = score(shop, candidates=candidates)
    assert stored == pytest.approx(equal, abs=1e-7)
    assert abs(stored - other) > 1e-5


def test_input_containers_give_equal_scores(shop):
    expected, table = score(shop), pa.Table.from_pylist(shop.history("u1"))
    as_text = {name.upper(): table[name].cast(pa.string()) for name in table.column_names}
    tensors = table.to_pydict() | {"click": torch.tensor(table["click"].to_pylist())}
    for history in table, table.to_batches()[0], table.to_pydict(), as_text, tensors:
        assert_array_equal(score(shop, history=history), expected)
    mixed = [ITEMS[0], {"item": ITEMS[1], "tab": "home"}, {"item": ITEMS[2], "price": None}]
    for candidates in np.array(ITEMS), pa.array(ITEMS), {"item": ITEMS, "tab": "home"}, mixed:
        assert_array_equal(score(shop, candidates=candidates), expected)
    assert_array_equal(score(shop, time=datetime.fromtimestamp(NOW, UTC)), expected)
    assert_array_equal(score(shop, candidates={"item": ITEMS, "time": NOW}, time=None), expected)


def test_new_items_differ_by_their_attributes_and_not_their_ids(shop):
    new = [
        "new",
        2**64 + 1,
        {"item": "a", "tags": "a|b", "brand": "b1"},
        {"item": 7, "tags": ["a", "b"], "brand": "b1"},
        {"item": "a", "tags": "c", "brand": "b1"},
    ]
    scores = score(shop, candidates=new)
    assert_allclose(scores[[0, 2]], scores[[1, 3]], atol=1e-6)
    assert len({*scores[[0, 2, 4]]}) == 3


def test_an_item_whose_attributes_changed_gets_a_fresh_key(shop):
    history = [row | {"tags": "e", "brand": "b9"} for row in shop.history("u1")]
    cached = score(shop, history=history)
    twin = shop.scorer._engine.ranker.fields.interests[0]
    with mock.patch.object(twin, "key_table", None):
        fresh = score(shop, history=history)
    assert_allclose(cached, fresh, atol=1e-6)
    assert (cached != score(shop)).all()


@pytest.mark.slow
@pytest.mark.skipif(not search_prefilter.IS_SUPPORTED, reason="needs AVX2")
def test_load_runs_the_search_kernel_of_large_requests(served):
    export = served("twin").export
    loaded = read_export(export, torch.device("cpu"))
    config = loaded.encoding.config
    histories = {
        name: history.model_copy(update={"max_length": 5000})
        for name, history in config.data.histories.items()
    }
    kernel = mock.Mock(wraps=search_prefilter.search_blocks)
    with (
        mock.patch.dict(config.data.histories, histories),
        mock.patch("torchrec_ext.serving.scorer.read_export", return_value=loaded),
        mock.patch.object(search_prefilter, "search_blocks", kernel),
    ):
        Scorer.load(export)
    kernel.assert_called_once()


def test_unknown_user_and_empty_input(shop):
    expected = score(shop, "unknown", [])
    assert ((expected > 0) & (expected < 1)).all()
    for history in None, {}, pa.table({"item": []}), shop.history("u1")[:0]:
        assert_array_equal(score(shop, "other", history), expected)
    future = [row | {"time": NOW, "user": "other"} for row in shop.history("u1")]
    assert_array_equal(score(shop, "other", future), expected)
    assert np.isfinite(score(shop, None)).all()
    assert score(shop, candidates=[]).shape == (0,)


@settings(max_examples=10)
@given(st.lists(st.sampled_from([*ITEMS, "new", "063"]), min_size=1, max_size=9), st.integers(1, 4))
def test_scores_are_batch_invariant(shop, items, batch):
    individual_scores = {item: score(shop, candidates=[item])[0] for item in set(items)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engine, "_BATCH_CANDIDATES", batch)
        assert_allclose(
            score(shop, candidates=items), [individual_scores[item] for item in items], atol=1e-6
        )


def test_a_history_needs_only_the_columns_that_the_model_reads(served):
    dmt = served("dmt")
    needed = dmt.scorer.history_columns
    assert set(needed) == {"item_id", "timestamp", "click", "like", "share", "watch_time"}
    # Without their positions, the events of one request stay in the order given.
    full = sorted(dmt.history(dmt.log[0]["user_id"]), key=lambda e: (e["page"], e["position"]))
    minimal = [{column: event[column] for column in needed} for event in full]
    actual, expected = (
        dmt.scorer.score(dmt.log[0]["user_id"], h, [1, 2], time=2 * 10**9) for h in (minimal, full)
    )
    assert_array_equal(actual.combined, expected.combined)


def test_the_towers_vectors_multiply_to_the_scores(served, shop):
    towers = served("towers")
    user, items = towers.log[0]["user_id"], [1, 2, {"item_id": "new", "topic": 3}]
    time = 2 * 10**9
    vector = towers.scorer.user_vector(user, towers.history(user), time=time)["click"]
    logits = towers.scorer.item_vectors(items)["click"] @ vector
    scores = towers.scorer.score(user, towers.history(user), items, time=time)["click"]
    assert_allclose(1 / (1 + np.exp(-logits)), scores, atol=1e-6)
    with pytest.raises(UserError, match="towers"):
        shop.scorer.item_vectors(ITEMS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"history": ["003"]}, "history: .*missing.* 'time', 'click', 'seconds', 'tab', 'buy'"),
        ({"history": "003"}, "history: expected a list"),
        ({"history": {"item": np.zeros(MAX_EVENTS + 1)}}, "history: .* limit of 1,000,000"),
        ({"context": None}, "candidates: .*missing.* 'tab'"),
        ({"candidates": {"price": [1]}}, "candidates: .*missing.* 'item'"),
        ({"candidates": {"item": [1, 2], "price": [1]}}, "different lengths"),
        ({"candidates": [{"item": 1, "price": "cheap"}]}, "column 'price'.*'cheap'"),
        ({"candidates": [{"item": 1, "views": -1}]}, "column 'views'.*negative"),
        ({"candidates": range(MAX_CANDIDATES + 1)}, "candidates: .* limit of 100,000"),
        ({"candidates": [{"item": 1, "prise": 2}]}, "candidates: .*'prise'; did you mean 'price'"),
        ({"context": {"tab": 1, "weather": 2}}, "context: unknown column 'weather'"),
        ({"user": {"id": "u1"}}, "user: unknown column 'id'"),
        ({"history": {"item": [1], "brands": [2]}}, "history: .*did you mean 'brand'"),
        ({"candidates": torch.ones(1, 4)}, r"candidates: .*one-dimensional.* \[1, 4\]"),
        ({"candidates": [(3, 0.9), (4, 0.5)]}, "candidates: column 'item': .*not a single ID"),
        ({"candidates": [("a", 0.9), "b"]}, "candidates: column 'item': .*not a single ID"),
        ({"candidates": [{"item": 1, "brand": ["a"]}]}, "column 'brand': .*single-valued"),
        ({"candidates": torch.ones(2).bfloat16()}, "candidates: column 'item': .*bfloat16"),
        ({"candidates": [object()]}, "candidates: column 'item': .*unsupported type"),
        ({"candidates": np.array([2.0**60])}, "candidates: column 'item': .*lost precision"),
        ({"time": START, "user": None}, "inside the training log.* give 'price'"),
        (
            {"time": START, "user": None, "candidates": {"item": ITEMS, "price": 1}},
            "inside the training log.* give each candidate's 'views', 'brand_rate'",
        ),
        ({"time": "soon"}, "column 'time'.*'soon'"),
        ({"context": {"tab": 1, "user": "u2"}}, "context: .*user 'u2', not 'u1'"),
        ({"candidates": [{"item": 1, "user": "u2"}]}, "candidates: .*user 'u2', not 'u1'"),
        ({"candidates": [{"item": 1, "user": "u2"}], "user": None}, "user 'u2', not None"),
        ({"user": ["u1", "u2"]}, "user: .* not a single ID"),
    ],
)
def test_invalid_request_is_rejected(shop, arguments, message):
    with pytest.raises(UserError, match=message):
        score(shop, **arguments)


def rename_in_every_second_event(history, old, new):
    return [
        {new if name == old and index % 2 else name: value for name, value in event.items()}
        for index, event in enumerate(history)
    ]


def test_inconsistent_history_records_give_equal_scores_or_an_error(shop):
    history, expected = shop.history("u1"), score(shop)
    mixed_case = rename_in_every_second_event(history, "click", "Click")
    mixed_times = [
        event | {"time": datetime.fromtimestamp(event["time"], UTC)} if index % 2 else event
        for index, event in enumerate(history)
    ]
    other_column = [{k if k != "user" else "user_": v for k, v in e.items()} for e in history]
    for variant in mixed_case, mixed_times, other_column:
        assert_array_equal(score(shop, history=variant), expected)
    for old, new, message in [
        ("click", "clik", "did you mean 'click'"),
        ("seconds", "secnds", "did you mean 'seconds'"),
        ("click", "other", "history: column 'click': an event has no label"),
    ]:
        with pytest.raises(UserError, match=message):
            score(shop, history=rename_in_every_second_event(history, old, new))


def test_numbers_among_decimal_commas_keep_their_value(shop):
    engine, config = shop.scorer._engine, shop.config.model_dump(exclude_unset=True)
    config["data"]["features"]["item"]["price"] = {"kind": "numeric", "decimal": ","}
    config = Config(**config)
    features = replace(engine.encoding.features, config=config.data)
    scorer = Scorer(replace(engine, encoding=Encoding(config, features, engine.encoding.entities)))

    def score_prices(prices, **context):
        candidates, context = {"item": ITEMS[:2], "price": prices}, context | {"tab": "home"}
        return scorer.score("u1", None, candidates, time=NOW, context=context).combined

    expected = score_prices([1.234, 2.0])
    assert score_prices([1234.0, 2.0])[0] != expected[0]
    assert_array_equal(score_prices([1.234, None], price=2), expected)
    assert_array_equal(score_prices([1.234, "2,0"]), expected)
    assert_array_equal(score_prices([None, "2"], price=1.234), expected)


def test_history_of_another_user_is_rejected(shop):
    with pytest.raises(UserError, match="several users"):
        score(shop, history=shop.log)
    with pytest.raises(UserError, match=r"history: .*belong to the user 'u2', not 'u1'"):
        score(shop, history=shop.history("u2"))


def test_seconds_are_rejected_by_a_model_in_milliseconds(shop):
    scorer = Scorer.load(shop.export)
    encoding = scorer._engine.encoding
    encoding.features = replace(encoding.features, time_parser=TimestampParser("milliseconds"))
    seconds = shop.history("u1")
    milliseconds = [row | {"time": 1000 * row["time"]} for row in seconds]
    request = partial(scorer.score, "u1", candidates=ITEMS, context={"tab": "home"})
    assert_allclose(request(milliseconds, time=1000 * NOW).combined, score(shop))
    for history, time, argument in (milliseconds, NOW, "time"), (seconds, 1000 * NOW, "history"):
        with pytest.raises(UserError, match=f"{argument}: column 'time': .* unit, milliseconds"):
            request(history, time=time)


SERVER = """
import importlib, multiprocessing, sys
from concurrent.futures import ThreadPoolExecutor
import numba.core.caching, numpy as np, torch
from torchrec_ext import Scorer

scorer = Scorer.load(sys.argv[1])

def score(seed):
    items, times = np.random.default_rng(seed).integers(0, 60, (2, 60))
    history = dict.fromkeys(scorer.history_columns, 1) | {"item": items, "time": times}
    return scorer.score("u1", history, np.arange(1000), context={"tab": 1}, time=2e9).combined

expected = list(map(score, range(16)))
with multiprocessing.get_context("fork").Pool(1) as pool:
    np.testing.assert_allclose(pool.apply_async(score, [0]).get(120), expected[0], atol=1e-6)
with ThreadPoolExecutor(4) as pool:
    assert np.array_equal(list(pool.map(score, range(16))), expected)
assert not torch.distributed.is_initialized()
tooling = "torchrec_ext.training", "tensorboard", "torchx", "matplotlib"
tooling += "fastapi", "starlette", "uvicorn", "prometheus_client"
assert not [name for name in tooling if name in sys.modules]

# Root ignores permissions, so this simulates a read-only package and home directory.
def deny_write(self):
    raise PermissionError
numba.core.caching._CacheLocator.ensure_cache_path = deny_write
for name, module in list(sys.modules.items()):
    if name.startswith(("torchrec_ext.data.", "torchrec_ext.serving.")):
        importlib.reload(module)
"""


@pytest.mark.slow
def test_scorer_serves_threads_and_forked_workers_without_trainer_or_data(shop, tmp_path):
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", SERVER, shop.export], env=env, check=True, timeout=170)
    assert not (tmp_path / "torchrec-ext").exists()


def test_dicts_with_keys_of_their_own_are_rejected_before_padding(shop):
    with pytest.raises(UserError, match="history: 4,000 dicts have 4,000 distinct keys"):
        shop.scorer.score("u1", [{f"item{index}": 1} for index in range(4000)], [1])
