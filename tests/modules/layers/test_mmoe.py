import pytest
import torch
import torchrec.fx
from hypothesis import given
from hypothesis import strategies as st

from tests.modules.requests import assert_same_outputs_and_gradients, copy_float64_weights
from torchrec_ext import BiasNetwork, MMoE, serving_score


def run_network(weights, name, index, x, relu_count):
    """One expert or tower: linear layers, of which the first ``relus`` have a ReLU."""
    parameters = [w[index] for key, w in weights.items() if key.startswith(name)]
    for depth, (weight, bias) in enumerate(zip(parameters[::2], parameters[1::2], strict=True)):
        x = x @ weight + bias
        x = x.relu() if depth < relu_count else x
    return x


@given(
    rows=st.integers(0, 5),
    tasks=st.integers(1, 3),
    experts=st.integers(1, 4),
    expert_hidden=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    tower_hidden=st.lists(st.integers(1, 9), max_size=2),
)
def test_matches_the_equations(rows, tasks, experts, expert_hidden, tower_hidden):
    torch.manual_seed(0)
    mmoe, x = MMoE(6, tasks, experts, expert_hidden, tower_hidden), torch.randn(rows, 6).double()
    weights, logits = copy_float64_weights(mmoe), []
    outputs = [run_network(weights, "experts", i, x, len(expert_hidden)) for i in range(experts)]
    for k in range(tasks):
        W, b = (weights[f"gates.{name}"].chunk(tasks)[k] for name in ("weight", "bias"))
        gate = (x @ W.T + b).softmax(1)
        torch.testing.assert_close(mmoe.gate_weights(x.float())[:, k], gate.float())
        mixture = sum(gate[:, i, None] * output for i, output in enumerate(outputs))
        logits.append(run_network(weights, "towers", k, mixture, len(tower_hidden)))
    assert_same_outputs_and_gradients(mmoe, mmoe(x.float()), weights, torch.cat(logits, 1))


def test_fx_trace_matches_eager():
    mmoe, x = MMoE(6, 2, 3, [8, 8]), torch.randn(9, 6)
    assert torch.equal(torchrec.fx.symbolic_trace(mmoe)(x), mmoe(x))


def test_works_compiled_and_under_autocast():
    mmoe, x = MMoE(6, 2, 3, [8, 8], dropout=0.5).eval(), torch.randn(9, 6)
    exact = mmoe(x)
    torch.testing.assert_close(torch.compile(mmoe, fullgraph=True, backend="aot_eager")(x), exact)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(mmoe(x).float(), exact, rtol=0.02, atol=0.02)
    assert not torch.allclose(mmoe.train()(x), exact)


@pytest.mark.parametrize(
    "invalid",
    [{"input_dim": 0}, {"tasks": 0}, {"experts": 0}, {"expert_hidden": []}, {"tower_hidden": [0]}],
)
def test_invalid_sizes_are_rejected_by_name(invalid):
    with pytest.raises(ValueError, match=next(iter(invalid))):
        MMoE(**{"input_dim": 4, "tasks": 2} | invalid)


def test_wrong_input_width_is_rejected():
    with pytest.raises(ValueError, match="input_dim=4"):
        MMoE(4, 2)(torch.zeros(3, 5))


def test_bias_network_has_default_widths():
    bias = BiasNetwork(8)
    assert [len(p) for p in bias.parameters() if p.ndim == 2] == [32, 16, 1]
    assert bias(torch.zeros(5, 8)).shape == (5, 1)


def test_serving_score_is_weighted_mean_of_probabilities():
    logits = torch.tensor([[0.2, 0.6], [0.9, 0.1]]).logit()
    torch.testing.assert_close(serving_score(logits), torch.tensor([0.4, 0.5]))
    torch.testing.assert_close(serving_score(logits, [1, 3]), torch.tensor([0.5, 0.3]))


@pytest.mark.parametrize("weights", [[1], [0, 0], [2, -1], [1, float("nan")]])
def test_invalid_serving_weights_are_rejected(weights):
    with pytest.raises(ValueError, match="weights must be 2 numbers"):
        serving_score(torch.zeros(3, 2), weights)
