from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.serving.served import HOUR, START
from torchrec_ext.errors import UserError
from torchrec_ext.serving import engine

NOW = START + 401 * HOUR


def build_shop_requests(shop):
    """Requests that differ in their columns, types, times and sizes. Two have the same user."""
    history = shop.history("u1")
    requests = [
        {"user": "u1", "history": history, "candidates": ["003", "017", "042"]},
        {"user": "u1", "history": history[:5], "candidates": ["003", "017"]},
        {"candidates": [{"item": 2**64, "tags": ["a", "b"], "price": 3}, "005"]},
        {"user": "u2", "history": shop.history("u2"), "candidates": []},
        {
            "user": "u3",
            "candidates": {"item": ["001", "002"], "time": [NOW + 9, NOW]},
            "time": None,
        },
        {"user": "u4", "history": shop.history("u4"), "candidates": [f"{n:03}" for n in range(9)]},
    ]
    return [{"history": None, "time": NOW, "context": {"tab": "home"}} | r for r in requests]


def assert_matches_individual_scores(scorer, requests):
    results = scorer.score_many(iter(requests))
    for request, actual in zip(requests, results, strict=True):
        expected = scorer.score(**{"user": None} | request)
        assert list(actual) == list(expected)
        assert_allclose([*actual.values()], [*expected.values()], atol=1e-6)
        assert_allclose(actual.combined, expected.combined, atol=1e-6)


@pytest.mark.parametrize("batch_candidates", [4, 2048])
def test_scores_match_individual_scores(shop, monkeypatch, batch_candidates):
    monkeypatch.setattr(engine, "_BATCH_CANDIDATES", batch_candidates)
    assert_matches_individual_scores(shop.scorer, build_shop_requests(shop))


@pytest.mark.parametrize("name", ["bst", "dmt", "towers"])
def test_each_model_matches_individual_scores(served, name):
    model = served(name)
    users = sorted({row["user_id"] for row in model.log})[:3]
    requests = [
        {"user": user, "history": model.history(user), "candidates": [1, 2, 3], "time": 2 * 10**9}
        for user in users
    ]
    assert_matches_individual_scores(model.scorer, requests)


def test_small_requests_share_one_forward_pass(shop):
    ranker = shop.scorer._engine.ranker
    with mock.patch.object(ranker, "predict", wraps=ranker.predict) as predict:
        shop.scorer.score_many(build_shop_requests(shop))
        assert shop.scorer.score_many([]) == []
    assert predict.call_count == 1


@pytest.mark.parametrize(
    ("invalid", "message"),
    [
        ({"candidates": [{"item": 1, "price": "low", "tab": 1}]}, "candidates: column 'price'"),
        ({"candidate": [1]}, "unknown key 'candidate'"),
        ({}, "candidates: expected a list"),
        (("u1", None, [1]), "expected a dict"),
    ],
)
def test_error_names_the_request_index(shop, invalid, message):
    first, second = build_shop_requests(shop)[:2]
    with pytest.raises(UserError, match=rf"^requests\[1\]: {message}"):
        shop.scorer.score_many([first, invalid, second])
    _, error, scores = shop.scorer.score_many([first, invalid, second], return_errors=True)
    assert isinstance(error, UserError) and str(error).startswith(message)
    assert_allclose(scores.combined, shop.scorer.score(**second).combined, atol=1e-6)


def test_single_request_is_rejected(shop):
    with pytest.raises(UserError, match="requests: expected a list of dicts"):
        shop.scorer.score_many({"candidates": np.arange(3)})
