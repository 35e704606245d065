import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

from tests.modules.requests import (
    assert_same_outputs_and_gradients,
    build_features,
    copy_float64_weights,
    make_requests,
)
from tests.modules.transformers import (
    LENGTH,
    SHAPES,
    evaluate_block,
    get_event_token,
    get_target_token,
    make_bst,
    perturb_parameters,
    run,
)
from torchrec_ext import BST

PATH = "interest.transformer"


def evaluate_equations(weights, events, candidate, blocks, readout):
    tokens = [(get_event_token(weights, e), int(e["gap"]).bit_length()) for e in events[-LENGTH:]]
    tokens.append((get_target_token(weights, PATH, candidate), 0))
    X = torch.stack([torch.cat([x, weights[f"{PATH}.positions"][at]]) for x, at in tokens])
    for number in range(blocks):
        X = evaluate_block(weights, f"{PATH}.blocks.{number}", X, X, slope=0.01)
    return X[-1] if readout == "target" else X.mean(0)


@pytest.mark.parametrize("readout", ["target", "pooled"])
@settings(max_examples=10)
@given(
    kind=st.sampled_from(["bag", "sequence"]),
    blocks=st.integers(1, 3),
    head_dim=st.sampled_from([None, 5]),
    shapes=st.lists(st.tuples(st.integers(0, 25), st.integers(1, 2)), min_size=1, max_size=3),
    seed=st.integers(0, 100),
)
def test_matches_the_equations(readout, kind, blocks, head_dim, shapes, seed):
    torch.manual_seed(seed)
    bst = perturb_parameters(make_bst(kind, blocks=blocks, readout=readout, head_dim=head_dim))
    requests, weights = make_requests(shapes, seed), copy_float64_weights(bst)
    rows = [
        evaluate_equations(weights, request.histories["history"], candidate, blocks, readout)
        for request in requests
        for candidate in request.candidates
    ]
    assert_same_outputs_and_gradients(bst, run(bst, requests).interest, weights, torch.stack(rows))


def test_a_position_is_a_time_gap_and_not_an_index():
    bst, requests = perturb_parameters(make_bst(blocks=2)), make_requests([(6, 1)])
    before = run(bst, requests).interest
    requests[0].histories["history"].reverse()
    torch.testing.assert_close(run(bst, requests).interest, before)
    requests[0].histories["history"][0]["gap"] *= 2
    assert not torch.allclose(run(bst, requests).interest, before, atol=1e-4)


def test_single_table_with_integer_time_gaps():
    tables = EmbeddingBagCollection([EmbeddingBagConfig(10, 8, "ad", feature_names=["seen", "ad"])])
    bst = BST(tables, target_features=["ad"])
    items = KeyedJaggedTensor(["ad", "seen"], torch.tensor([5, 0, 3]), lengths=torch.tensor([1, 2]))
    out = bst(items, time_gaps=torch.tensor([600, 5]))
    assert out.interest.shape == (1, bst.output_dim) == (1, 16)
    assert torch.equal(out.target[0], tables.embedding_bags["ad"].weight[5])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": 7}, "heads=7 doesn't divide the token width, 64"),
        ({"heads": 0}, "heads"),
        ({"length": 0}, "length"),
        ({"blocks": 0}, "blocks"),
        ({"position_dim": 0}, "position_dim"),
        ({"ffn_dim": 0}, "ffn_dim"),
        ({"dropout": 2}, "dropout"),
        ({"readout": "max"}, "readout"),
        ({"target_features": ["ad"]}, "'ad'"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        make_bst(**options)


def test_invalid_time_gaps_are_rejected():
    batch = build_features(make_requests(SHAPES))
    with pytest.raises(ValueError, match="'history_item' must have the shape"):
        make_bst()(*batch, time_gaps=torch.ones(3))
    with pytest.raises(ValueError, match="time_gaps"):
        make_bst()(*batch, time_gaps=None)
