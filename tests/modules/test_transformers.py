"""The contracts that BST and DMT share."""

import copy
from functools import partial

import pytest
import torch
from torchrec.distributed import DistributedModelParallel

from tests.modules.requests import Request, build_item, make_requests
from tests.modules.transformers import (
    BEHAVIOURS,
    LENGTH,
    SHAPES,
    make_bst,
    make_dmt,
    perturb_parameters,
    run,
)
from tests.ranks import run_ranks
from tests.sharding import gather_state

MODULES = {
    "bst": make_bst,
    "bst-deep": partial(make_bst, blocks=2),
    "bst-pooled": partial(make_bst, readout="pooled"),
    "dmt": make_dmt,
}
each_module = pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)
requests_of = partial(make_requests, histories=BEHAVIOURS)


@each_module
def test_dropout_applies_only_in_training(make):
    module, requests = make(dropout=0.5).eval(), requests_of(SHAPES)
    expected = run(module, requests).interest
    assert torch.equal(run(module, requests).interest, expected)
    assert not torch.allclose(run(module.train(), requests).interest, expected, atol=0.1)


@each_module
@pytest.mark.parametrize("shapes", [[], [(0, 2)], [(5, 0)], [(0, 0), (0, 1), (3, 1)]])
def test_every_parameter_gets_a_finite_gradient_from_empty_input(make, shapes):
    module = make(dropout=0.2)
    interest = run(module, requests_of(shapes)).interest
    interest.backward(torch.randn_like(interest))
    assert interest.shape == (sum(candidates for _, candidates in shapes), module.output_dim)
    assert all(x.isfinite().all() for x in [interest, *(p.grad for p in module.parameters())])


@each_module
def test_output_depends_only_on_the_latest_events(make):
    module = perturb_parameters(make())
    plain = build_item(0) | {"watch": 0, "liked": 0, "gap": 60.0}
    histories = [[plain] * (LENGTH + 2)]
    for change in {"item": 1}, {"watch": 4}:
        for at in range(LENGTH + 2):
            histories.append([*histories[0][:at], plain | change, *histories[0][at + 1 :]])
    requests = [Request({"history": h, "cart": []}, [build_item(5)]) for h in [[], *histories]]
    empty, same, *changed = run(module, requests).interest
    differs = [not torch.allclose(row, same, atol=1e-5) for row in [empty, *changed]]
    assert differs == [True] + 2 * ([False] * 2 + [True] * LENGTH)


@each_module
def test_an_id_out_of_range_is_rejected_even_if_it_is_too_old_to_be_read(make):
    requests = requests_of(SHAPES)
    requests[0].histories["history"][0]["item"] = 60
    with pytest.raises(ValueError, match="'history_item' has ID 60, but its table has 60 rows"):
        run(make(), requests)


def compute_output_and_gradients(module, autocast=False):
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        interest = run(module, requests_of(SHAPES)).interest
    (interest * torch.linspace(-1, 1, module.output_dim)).sum().backward()
    return [interest.float(), *(parameter.grad for parameter in module.parameters())]


@each_module
def test_autocast_matches_float32(make):
    module = make()
    actual = compute_output_and_gradients(copy.deepcopy(module), autocast=True)
    for rounded, exact in zip(actual, compute_output_and_gradients(module), strict=True):
        assert (rounded - exact).norm() < 0.15 * exact.norm()


@pytest.mark.parametrize("name", ["bst-deep", "dmt"])
def test_compiled_matches_eager(name):
    module = MODULES[name]()
    compiled = copy.deepcopy(module)
    interest = compiled.interest if name == "bst-deep" else compiled.interests[0]
    interest.transformer.compile(backend="aot_eager")
    torch.testing.assert_close(
        compute_output_and_gradients(compiled), compute_output_and_gradients(module)
    )


def build_on_meta_device():
    with torch.device("meta"):
        modules = [make(device=torch.device("meta")) for make in (make_bst, make_dmt)]
    models = [DistributedModelParallel(module) for module in modules]
    return [(run(m, requests_of(SHAPES)).interest.detach(), gather_state(m)) for m in models]


def test_the_stock_planner_initialises_modules_from_the_meta_device():
    for interest, state in run_ranks(build_on_meta_device, 2)[0]:
        assert interest.isfinite().all()
        learned = [x for name, x in state.items() if name.endswith(("positions", "stand_in"))]
        assert learned
        assert all(0.005 < x.std() < 0.05 for x in learned)
