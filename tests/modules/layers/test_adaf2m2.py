import copy

import pytest
import torch
import torchrec.fx
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchrec import KeyedTensor

from torchrec_ext import AdaF2M2
from torchrec_ext.modules.layers.mlp import MLP

FIELDS = {"user": 4, "item": 6, "interest": 3, "hour": 2}
WIDTHS = list(FIELDS.values())


class TwoTaskNetwork(nn.Module):
    """Two tasks from the fields and one number that is never masked."""

    def __init__(self):
        super().__init__()
        self.mlp = MLP(16, [8], 2)

    def forward(self, vectors, number):
        return self.mlp(torch.cat([vectors, number], 1))


def make_model(network=None, **options):
    signals = {"id_fields": ["user", "item"], "active_days": 2, "counts": 3, "k": 3}
    model = AdaF2M2(TwoTaskNetwork() if network is None else network, FIELDS, **signals | options)
    if model.masks.vector is not None:
        nn.init.normal_(model.masks.vector)
    return model


def sample_signals(rows):
    return {"active_days": torch.randint(31, (rows, 2)), "counts": torch.randint(999, (rows, 3))}


def sample_masks(rows=4000, **options):
    """``[k, rows, fields]``, read off the network's input."""
    model = AdaF2M2(nn.Identity(), FIELDS, adapter=False, **options)
    fields = model(torch.ones(rows, 15)).masked_logits.split(WIDTHS, -1)
    assert all((field == field[..., :1]).all() for field in fields)
    return torch.stack([field[..., 0] == 0 for field in fields], -1)


def compute_reference(model, v, number, signals, masked, y, bias):
    """One sample's loss, logits and weights."""

    def loss(logits):
        p = (logits + bias).sigmoid()
        return -(y * p.log() + (1 - y) * (1 - p).log()) @ torch.tensor([1.0, 0.5]).double()

    def g(fields):
        return model.network.mlp(torch.cat([*fields, number]))

    v, mask = v.split(WIDTHS), model.masks.vector.split(WIDTHS)
    square = torch.stack([v[0] @ v[0], v[1] @ v[1]])
    norm = (square + 1e-6).sqrt()
    r_active, r_count = (signal.double().log1p() for signal in signals)
    r = torch.cat([r_active, v[0], v[1], norm.log1p(), norm.sqrt(), square, r_count])
    w = model.adapter.h(r).sigmoid()
    logits = g([w[i] * v[i] for i in range(4)])
    passes = [g([mask[i] if hidden[i] else v[i] for i in range(4)]) for hidden in masked]
    return loss(logits) + 0.2 * sum(map(loss, passes)), logits, w


def test_outputs_and_gradients_match_float64_reference():
    model, signals = make_model(), sample_signals(7)
    reference_model = copy.deepcopy(model).double()
    v, number, bias = inputs = [torch.randn(7, width, requires_grad=True) for width in (15, 1, 1)]
    y = torch.randint(2, (7, 2))
    torch.manual_seed(1)
    masked = sample_masks(7, k=3)
    rows = [
        compute_reference(
            reference_model,
            v[i].double(),
            number[i].double(),
            [signal[i] for signal in signals.values()],
            masked[:, i],
            y[i],
            bias[i],
        )
        for i in range(7)
    ]
    losses, logits, w = map(torch.stack, zip(*rows, strict=True))

    torch.manual_seed(1)
    out = model(dict(zip(FIELDS, v.split(WIDTHS, 1), strict=True)), number, **signals)
    loss = out.loss(y, [1.0, 0.5], bias)
    grads = [
        torch.autograd.grad(value, [*inputs, *module.parameters()])
        for value, module in [(loss, model), (losses.mean(), reference_model)]
    ]
    torch.testing.assert_close(
        [loss, out.logits, out.field_weights, grads[0]],
        [losses.mean(), logits, w, grads[1]],
        check_dtype=False,
        rtol=1e-4,
        atol=1e-5,
    )


def test_masked_passes_skip_the_adapter():
    model = make_model()
    out = model(torch.randn(50, 15), torch.randn(50, 1), **sample_signals(50))
    parameters = [model.masks.vector, *model.adapter.parameters()]
    for logits, reaches_mask in (out.masked_logits, True), (out.logits, False):
        grads = torch.autograd.grad(logits.sum(), parameters, retain_graph=True)
        assert [bool(grad.any()) for grad in grads] == [reaches_mask] + [not reaches_mask] * 4


def test_each_sample_and_pass_draws_its_own_rate():
    masked = sample_masks(k=2).float()
    torch.testing.assert_close(masked.mean(1), torch.full((2, 4), 0.3), rtol=0, atol=0.03)
    covariance = masked.transpose(0, 1).flatten(1).T.cov()
    # Fields covary by the variance of the rate that they share, and passes not at all.
    assert covariance[:4, :4].triu(1).sum() / 6 == pytest.approx(0.4**2 / 12, abs=0.004)
    assert covariance[:4, 4:].mean() == pytest.approx(0, abs=0.004)


@given(st.dictionaries(st.sampled_from(list(FIELDS)), st.sets(st.sampled_from(list(FIELDS)))))
def test_dependent_fields_are_masked_with_their_sources_at_the_papers_rate(depends_on):
    masked = sample_masks(depends_on=depends_on)[0]
    torch.testing.assert_close(masked.float().mean(0), torch.full((4,), 0.3), rtol=0, atol=0.03)
    by_name = dict(zip(FIELDS, masked.unbind(-1), strict=True))
    for name, sources in depends_on.items():
        assert all(by_name[name][by_name[source]].all() for source in sources)
    for name in set(FIELDS).difference(depends_on, *depends_on.values()):
        assert sum(torch.equal(by_name[name], other) for other in by_name.values()) == 1


def test_masked_passes_do_not_update_batch_norm():
    network = nn.Sequential(nn.Linear(15, 5), nn.BatchNorm1d(5), nn.Linear(5, 1))
    plain, model = copy.deepcopy(network), make_model(network, adapter=False)
    for v in torch.randn(2, 20, 15):
        out = model(v)
        out.loss(torch.ones(20)).backward()
        assert out.masked_logits.shape == (3, 20, 1)
        torch.testing.assert_close(out.logits, plain(v))
    torch.testing.assert_close(network.state_dict(), plain.state_dict())


def test_evaluation_is_deterministic_and_batch_invariant():
    model = make_model().eval()
    v, number, signals = torch.randn(5, 15), torch.randn(5, 1), sample_signals(5)
    before, out = torch.get_rng_state(), model(v, number, **signals)
    assert torch.equal(torch.get_rng_state(), before)
    assert len(out.masked_logits) == 0
    single_row = model(v[3:4], number[3:4], **{name: x[3:4] for name, x in signals.items()})
    torch.testing.assert_close(single_row.logits, out.logits[3:4])


@pytest.mark.parametrize("adapter", [True, False])
@pytest.mark.parametrize("k", [0, 2])
def test_a_withheld_field_has_no_effect_even_through_the_adapter(k, adapter):
    model = make_model(k=k, adapter=adapter, depends_on={"interest": ["item"]}).eval()
    v = torch.randn(5, 15, requires_grad=True)
    model(v, torch.randn(5, 1), withhold=["item"], **sample_signals(5)).logits.sum().backward()
    assert [bool(grad.any()) for grad in v.grad.split(WIDTHS, 1)] == [True, False, False, True]


@pytest.mark.parametrize("options", [{}, {"k": 0}, {"adapter": False}])
@pytest.mark.parametrize("rows", [0, 3])
def test_zero_embeddings_and_empty_batches_give_every_parameter_a_finite_gradient(rows, options):
    model, v = make_model(**options), torch.zeros(rows, 15, requires_grad=True)
    loss = model(v, torch.ones(rows, 1), **sample_signals(rows)).loss(torch.ones(rows, 2))
    grads = torch.autograd.grad(loss, [v, *model.parameters()])
    assert all(x.isfinite().all() for x in (loss, *grads))


def test_the_network_gets_the_shape_that_was_given():
    model = AdaF2M2(nn.Identity(), {"a": 4, "b": 4}, id_fields=["a"], k=2)
    v = torch.randn(5, 2, 4)
    out = model(v)
    torch.testing.assert_close(out.logits, v * out.field_weights[..., None])
    assert out.masked_logits.shape == (2, 5, 2, 4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_module_matches_float32(dtype):
    model, signals, results = make_model(depends_on={"interest": ["item"]}), sample_signals(9), []
    v, number = torch.randn(9, 15), torch.randn(9, 1)
    for each_dtype in torch.float32, dtype:
        torch.manual_seed(1)
        out = model.to(each_dtype)(v.to(each_dtype), number.to(each_dtype), **signals)
        grads = torch.autograd.grad(out.loss(torch.ones(9, 2)), list(model.parameters()))
        assert out.logits.dtype == each_dtype
        results.append([out.logits, out.masked_logits, *grads])
    torch.testing.assert_close(*results, rtol=0.1, atol=0.1, check_dtype=False)


@pytest.mark.parametrize("k", [0, 2])
def test_reset_parameters_initializes_a_module_built_on_meta(k):
    def reset_and_run(model):
        torch.manual_seed(1)
        model.reset_parameters()
        return model(torch.randn(5, 15), torch.randn(5, 1), **sample_signals(5))

    options = {"k": k, "depends_on": {"interest": ["item"]}}
    with torch.device("meta"):
        model = make_model(**options)
    for tensor in model.to_empty(device="cpu").state_dict().values():
        tensor.fill_(torch.nan)
    torch.testing.assert_close(reset_and_run(model), reset_and_run(make_model(**options)))


def test_forward_and_backward_run_on_meta_tensors():
    model = make_model(depends_on={"interest": ["item"]}).to("meta")
    with torch.device("meta"):
        v, number, labels = torch.empty(5, 15), torch.empty(5, 1), torch.empty(5, 2)
        signals = sample_signals(5)
    model(v, number, **signals).loss(labels, [1.0, 0.5]).backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())


class Caller(nn.Module):
    """Calls AdaF2M2 on a ``KeyedTensor``, as a TorchRec model does."""

    def __init__(self, withhold=()):
        super().__init__()
        self.top, self.withhold = make_model(depends_on={"interest": ["item"]}), withhold

    def forward(self, values, number, active_days, counts, labels):
        vectors = KeyedTensor(list(FIELDS), WIDTHS, values)
        out = self.top(
            vectors, number, active_days=active_days, counts=counts, withhold=self.withhold
        )
        return out.logits, out.loss(labels, [1.0, 0.5])


def sample_caller_inputs(rows):
    signals = sample_signals(rows).values()
    return torch.randn(rows, 15), torch.randn(rows, 1), *signals, torch.rand(rows, 2).round()


@pytest.mark.parametrize("withhold", [(), ("item",)])
@pytest.mark.parametrize("training", [False, True])
def test_fx_trace_matches_eager(training, withhold):
    model, inputs, results = Caller(withhold).train(training), sample_caller_inputs(7), []
    for module in model, torchrec.fx.symbolic_trace(model):
        torch.manual_seed(1)
        results.append(module(*inputs))
    torch.testing.assert_close(*results)


def test_fx_traces_adaf2m2_as_the_root_module():
    model, v, signals = make_model(nn.Linear(15, 1)).eval(), torch.randn(7, 15), sample_signals(7)
    traced = torchrec.fx.symbolic_trace(model)
    torch.testing.assert_close(traced(v, **signals), model(v, **signals))
    with pytest.raises(ValueError, match="withhold"):
        traced(v, withhold=["item"], **signals)
    with pytest.raises(ValueError, match="BatchNorm"):
        torchrec.fx.symbolic_trace(make_model(nn.BatchNorm1d(15)))


def test_export_supports_a_dynamic_batch_size():
    model, batch = Caller().eval(), {0: torch.export.Dim("batch")}
    program = torch.export.export(model, sample_caller_inputs(5), dynamic_shapes=[batch] * 5)
    for inputs in map(sample_caller_inputs, (1, 11)):
        torch.testing.assert_close(program.module()(*inputs), model(*inputs))


def test_autocast_and_compile():
    model, signals, results = make_model(), sample_signals(9), []
    v, number = torch.randn(9, 15), torch.randn(9, 1)

    def step():
        return model(v, number, **signals).loss(torch.ones(9, 2))

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    for run, autocast in (step, False), (compiled, False), (step, True):
        torch.manual_seed(1)
        with torch.autocast("cpu", enabled=autocast):
            loss = run()
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    torch.testing.assert_close(results[1], results[0])
    torch.testing.assert_close(results[2], results[0], rtol=0.05, atol=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"id_fields": ["usr"]}, "id_fields.*usr"),
        ({"depends_on": {"interest": ["itm"]}}, "depends_on.*itm"),
        ({"depends_on": {"interest": "item"}}, "list of names"),
        ({"id_fields": [], "active_days": 0, "counts": 0}, "no state signal"),
        ({"mask_rates": (0.5, 0.1)}, "mask_rates"),
        ({"k": -1}, "negative"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        make_model(**options)


def test_errors_name_the_invalid_input():
    with pytest.raises(ValueError, match="`counts` must be"):
        make_model()(torch.ones(2, 15), active_days=torch.ones(2, 2))
    with pytest.raises(ValueError, match="15"):
        make_model()(torch.ones(2, 16))
