import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.modules.requests import (
    ITEM_ROWS,
    assert_same_outputs_and_gradients,
    build_collection,
    build_features,
    copy_float64_weights,
    make_requests,
)
from tests.modules.transformers import (
    BEHAVIOURS,
    CART_LENGTH,
    LENGTH,
    SHAPES,
    WINDOW,
    evaluate_block,
    get_event_token,
    get_target_token,
    make_dmt,
    perturb_parameters,
    run,
)
from torchrec_ext import DMT


def position(weights, path, age, width):
    if f"{path}.positions" in weights:
        return weights[f"{path}.positions"][age]
    angles = [age / 10_000 ** (column / width) for column in range(0, width, 2)]
    return torch.tensor([wave(angle) for angle in angles for wave in (math.sin, math.cos)])


def evaluate_equations(weights, behaviour, events, candidate):
    path = f"interests.{behaviour}.transformer"
    target = get_target_token(weights, path, candidate)[None]
    X = target[:0]
    for age, event in enumerate(reversed(events)):
        token = get_event_token(weights, event) + position(weights, path, age, X.shape[1])
        X = torch.cat([token[None], X])
    encoded = evaluate_block(weights, f"{path}.encoder", X, X, slope=0)
    return evaluate_block(weights, f"{path}.decoder", target, encoded, slope=0)[0]


@pytest.mark.parametrize("positions", ["learned", "sinusoidal"])
@settings(max_examples=10)
@given(
    kind=st.sampled_from(["bag", "sequence"]),
    shapes=st.lists(st.tuples(st.integers(0, 80), st.integers(1, 2)), min_size=1, max_size=3),
    seed=st.integers(0, 100),
)
def test_matches_the_equations(positions, kind, shapes, seed):
    torch.manual_seed(seed)
    dmt = perturb_parameters(make_dmt(kind, positions=positions))
    requests, weights, rows = make_requests(shapes, seed, BEHAVIOURS), copy_float64_weights(dmt), []
    for request in requests:
        clicks = [event for event in request.histories["history"] if event["gap"] <= WINDOW]
        read = clicks[-LENGTH:], request.histories["cart"][-CART_LENGTH:]
        for candidate in request.candidates:
            rows.append(
                torch.cat([evaluate_equations(weights, n, read[n], candidate) for n in range(2)])
            )
    actual = run(dmt, requests).interest
    assert actual.shape[1] == dmt.output_dim
    assert_same_outputs_and_gradients(dmt, actual, weights, torch.stack(rows))


def test_events_are_encoded_once_per_request():
    dmt, seen = make_dmt(), []
    encoder = dmt.interests[1].transformer.encoder
    encoder.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    run(dmt, make_requests([(4, 30), (90, 9)], histories=BEHAVIOURS))
    assert seen == [2 + CART_LENGTH]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": 5}, "heads=5 doesn't divide the token width, 56"),
        ({"lengths": {"order": 5}}, r"`lengths` lists \['order'\].*'cart_item'"),
        ({"windows": {"order": 5}}, r"`windows` lists \['order'\]"),
        ({"lengths": {"cart_item": 0}}, "length"),
        ({"windows": {"cart_item": -1}}, "window"),
        ({"positions": "rotary"}, "positions"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        make_dmt(**options)


def test_tables_without_a_behaviour_are_rejected():
    with pytest.raises(ValueError, match="no behaviour"):
        DMT(build_collection("bag", ITEM_ROWS, ["target"]))


def test_missing_or_misnamed_time_gaps_are_rejected_by_name():
    batch = build_features(make_requests(SHAPES, histories=BEHAVIOURS), BEHAVIOURS)
    with pytest.raises(ValueError, match="'history_item' has a window"):
        make_dmt()(*batch)
    with pytest.raises(
        ValueError, match=r"time_gaps must name one of the histories.*got 'history'"
    ):
        make_dmt()(*batch, time_gaps={"history": torch.ones(159)})
