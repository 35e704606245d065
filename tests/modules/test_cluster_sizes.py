"""A cluster's ``ln(size)`` joins the score of the search and of the attention, on every path."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchrec import KeyedJaggedTensor

from tests.modules import shared_tables
from tests.modules.requests import (
    CROSS_ROWS,
    ITEM_ROWS,
    assert_same_outputs_and_gradients,
    build_features,
    copy_float64_weights,
    get_vector,
    make_requests,
)
from tests.modules.test_twin import SHAPES, make_twin
from tests.ranks import run_ranks
from tests.sharding import shard
from torchrec_ext import BSTLayer, RecentLayer, SequenceEncoder, TWINLayer
from torchrec_ext.ops import jagged


def get_size(event):
    return 1 + int(event["gap"]) % 40


def run_twin(twin, requests):
    sizes = [get_size(event) for request in requests for event in request.histories["history"]]
    return twin(*build_features(requests), cluster_sizes=torch.tensor(sizes, dtype=torch.int64))


def compute_expected(twin, weights, path, events, candidate):
    """TWIN-V2's equations for one candidate, with 3 heads of width 8 and the top 8 events."""
    Wq, Wh, Wv, Wo = (weights[f"{path}.attention.W{x}.weight"].T for x in "qhvo")
    w, beta = weights[f"{path}.attention.w"], weights[f"{path}.attention.beta"]
    if not events:
        return Wo.new_zeros(Wo.shape[1])
    Kh, Kc = (
        torch.stack([get_vector(weights, e, t) for e in events]) for t in (ITEM_ROWS, CROSS_ROWS)
    )
    q = get_vector(weights, candidate, ITEM_ROWS)
    n = Wq.new_tensor([get_size(event) for event in events])
    bias = Kc @ (w * beta.repeat_interleave(torch.tensor(twin.cross_dims))).T
    s = (Kh @ Wh * (q @ Wq)).view(-1, 3, 8).sum(2) / 8**0.5 + bias + n.log()[:, None]
    S = list(dict.fromkeys(s.argsort(0, descending=True).flatten().tolist()))[:8]
    values = (torch.cat([Kh, Kc], 1)[S] @ Wv).view(-1, 3, 8)
    return (s[S].softmax(0)[:, :, None] * values).sum(0).flatten() @ Wo


@pytest.mark.parametrize(("keys", "is_static"), [("cached", False), ("fresh", True)])
def test_matches_the_equations(keys, is_static):
    twin, requests = make_twin(keys=keys, recent=5), make_requests(SHAPES)
    weights = copy_float64_weights(twin)
    expected = [
        compute_expected(twin, weights, path, request.histories["history"][start:], candidate)
        for request in requests
        for candidate in request.candidates
        for path, start in [("long_term", 0), ("short_term", -5)]
    ]
    with mock.patch.object(jagged, "is_host_readable", return_value=not is_static):
        output = run_twin(twin, requests)
    actual = torch.stack([output.interest, output.recent], 1).flatten(0, 1)
    assert_same_outputs_and_gradients(twin, actual, weights, torch.stack(expected))
    assert twin.hit_rate == 1


@pytest.mark.parametrize("layer_type", [TWINLayer, RecentLayer])
def test_cluster_attends_as_its_identical_events_do(layer_type):
    layer, sizes = layer_type(8), torch.tensor([3, 1, 20, 2, 7])
    inputs = torch.randn(3, 8, requires_grad=True), torch.randn(5, 8, requires_grad=True)
    (target, events), offsets = inputs, torch.tensor([0, 3, 3, 5])
    actual = layer(target, events, offsets, cluster_sizes=sizes)
    expected = layer(target, events.repeat_interleave(sizes, 0), jagged.to_offsets(sizes)[offsets])
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), inputs) for x in (actual, expected)))


@pytest.mark.parametrize(("search_cluster_sizes", "expected"), [(True, 0), (False, 1)])
def test_search_may_ignore_the_sizes(search_cluster_sizes, expected):
    layer, target = TWINLayer(8, 1, 1, search_cluster_sizes=search_cluster_sizes), torch.ones(1, 8)
    events, sizes = torch.cat([-target, target]), torch.tensor([10**6, 1])
    actual = layer(target, events, torch.tensor([0, 2]), cluster_sizes=sizes)
    torch.testing.assert_close(actual, layer(target, events[expected, None], torch.tensor([0, 1])))


def build_seeded_twin(**options):
    torch.manual_seed(0)
    return make_twin(**options)


def run_sharded():
    requests, results = make_requests(SHAPES), []
    for strategy in ("fetch", "owner"):
        model, _ = shard(build_seeded_twin(sharded_search=strategy), "row_wise")
        # In the second step, rank 0 has no requests.
        steps = [[requests[:2], requests[2:]], [[], requests]]
        results += [run_twin(model, step[dist.get_rank()]).interest.detach() for step in steps]
    return results


def test_sharded_matches_unsharded():
    expected = run_twin(build_seeded_twin(), make_requests(SHAPES)).interest
    for parts in zip(*run_ranks(run_sharded, 2), strict=True):
        torch.testing.assert_close(torch.cat(parts), expected, rtol=1e-4, atol=1e-4)


class Model(nn.Module):
    def __init__(self, device=None):
        super().__init__()
        self.encoder = SequenceEncoder(
            shared_tables.build_collection("bag", device),
            {"long": TWINLayer(shared_tables.ITEM_DIM, 2, 5, keys="fresh", device=device)},
            history_features=["history"],
            target_features=["target", "target_price"],
        )

    def forward(self, values, lengths, sizes, **options):
        keys = list(shared_tables.ID_LIMITS)
        batch = KeyedJaggedTensor(keys, values, lengths=lengths.flatten(), **options)
        return self.encoder(batch, cluster_sizes={"history": sizes}).interests["long"]


def build_inputs(requests):
    batch, time_gaps = shared_tables.build_batch(requests)
    return batch.values(), batch.lengths().view(-1, len(requests)), 1 + time_gaps.long()


def test_inverse_indices_match_flat_rows():
    model, requests, rows = Model(), shared_tables.draw_requests(), [3, 0, 3, 1]
    keys = list(shared_tables.ID_LIMITS)
    actual = model(
        *build_inputs(requests),
        stride_per_key_per_rank=[[len(requests)]] * len(keys),
        inverse_indices=(keys, torch.tensor([rows] * len(keys))),
    )
    torch.testing.assert_close(actual, model(*build_inputs([requests[row] for row in rows])))


def test_trains_without_device_reads():
    model, inputs = Model(torch.device("meta")), build_inputs(shared_tables.draw_requests())
    length_per_key = inputs[1].sum(1).tolist()
    model(*(tensor.to("meta") for tensor in inputs), length_per_key=length_per_key).sum().backward()
    assert model.encoder.layers["long"].attention.Wh.weight.grad.is_meta


def test_exported_model_takes_other_batch_sizes():
    model, dynamic = Model().eval(), torch.export.Dim.DYNAMIC
    example = build_inputs(shared_tables.draw_requests())
    shapes = {0: dynamic}, {1: dynamic}, {0: dynamic}
    program = torch.export.export(model, example, dynamic_shapes=shapes)
    inputs = build_inputs(shared_tables.draw_requests([(40, 5), (0, 1), (9, 2)]))
    torch.testing.assert_close(program.module()(*inputs), model(*inputs))


@pytest.mark.parametrize("sizes", [[1, 1], [1, 0, 1], [1, torch.nan, 1], [1, torch.inf, 1]])
def test_invalid_sizes_are_rejected(sizes):
    inputs = torch.zeros(1, 8), torch.zeros(3, 8), torch.tensor([0, 3])
    with pytest.raises(ValueError, match=r"cluster_sizes (must have the shape|has a value)"):
        TWINLayer(8)(*inputs, cluster_sizes=torch.tensor(sizes))


def test_transformer_reads_only_unclustered_events():
    layer, options = BSTLayer(8, length=2).eval(), {"time_gaps": torch.ones(3)}
    inputs = torch.randn(1, 8), torch.randn(3, 8), torch.tensor([0, 3])
    actual = layer(*inputs, cluster_sizes=torch.tensor([9, 1, 1]), **options)
    torch.testing.assert_close(actual, layer(*inputs, **options))
    with pytest.raises(ValueError, match="BSTLayer reads single events"):
        layer(*inputs, cluster_sizes=torch.tensor([1, 9, 1]), **options)
