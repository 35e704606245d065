import copy

import pytest
import torch
import torch.nn.functional as F
import torchrec.fx
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, KeyedTensor
from torchrec.inference.modules import quantize_inference_model
from torchrec.modules import mc_modules
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

from torchrec_ext import AutoInt
from torchrec_ext.modules.layers.autoint import AutoIntNetwork, InteractingLayer

FEATURES = ["user", "item", "seen"]


def make_collection(**tables):
    tables = tables or {"users": (8, ["user"]), "videos": (8, ["item", "seen"])}
    return EmbeddingBagCollection(
        [EmbeddingBagConfig(9, dim, name, feature_names=f) for name, (dim, f) in tables.items()]
    )


def make_keyed_tensor(vectors, order=(0, 1, 2)):
    return KeyedTensor([FEATURES[i] for i in order], [8] * 3, vectors[:, list(order)].flatten(1))


def make_autoint(**options):
    model = AutoInt(make_collection(), ["age", "price"], layers=2, heads=2, head_dim=5, **options)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def compute_reference(model, vectors, numbers, official):
    """One sample's logit and attention maps."""
    network, maps = model.network, []
    e = embedded = torch.cat([vectors, numbers[:, None] * model.v])
    for layer in network.layers:
        projections = [e @ w.T for w in layer.weight.chunk(4)]
        if official:
            pairs = zip(projections, layer.bias.chunk(4), strict=True)
            projections = [(p + b).relu() for p, b in pairs]
        q, k, v, residual = projections
        heads = slice(0, 5), slice(5, 10)
        a = [(q[:, h] @ k[:, h].T / (5**0.5 if official else 1)).softmax(1) for h in heads]
        e = (torch.cat([a[0] @ v[:, heads[0]], a[1] @ v[:, heads[1]]], 1) + residual).relu()
        if official:
            e = F.layer_norm(e, [10], layer.norm.weight, layer.norm.bias, 1e-8)
        maps.append(torch.stack(a))
    w, b = network.output.parameters()
    logit = w[:, :50] @ e.flatten() + b
    if network.mlp is not None:
        w1, b1, w2, b2 = network.mlp.parameters()
        logit = logit + w[:, 50:] @ (w2 @ (w1 @ embedded.flatten() + b1).relu() + b2).relu()
    return logit, torch.stack(maps)


@pytest.mark.parametrize("variant", ["paper", "official"])
@pytest.mark.parametrize("mlp", [(), (12, 7)])
def test_matches_the_equations(variant, mlp):
    model = make_autoint(variant=variant, mlp=mlp)
    exact = copy.deepcopy(model).double()
    inputs = [torch.randn(6, 3, 8, requires_grad=True), torch.randn(6, 2, requires_grad=True)]
    rows = zip(*(x.double() for x in inputs), strict=True)
    expected = [compute_reference(exact, *row, variant == "official") for row in rows]
    logits, maps = map(torch.stack, zip(*expected, strict=True))

    shuffled = make_keyed_tensor(inputs[0], (2, 0, 1)), inputs[1]
    out, attention = model(*shuffled), model.attention(*shuffled)
    assert attention.fields == [*FEATURES, "age", "price"]
    grads = [
        torch.autograd.grad(y.sin().sum(), [*inputs, *module.parameters()])
        for y, module in [(out, model), (logits, exact)]
    ]
    torch.testing.assert_close(
        [out, attention.weights, grads[0]],
        [logits, maps, grads[1]],
        check_dtype=False,
        rtol=1e-3,
        atol=1e-4,
    )


def test_parameter_count_matches_the_paper():
    assert sum(p.numel() for p in AutoIntNetwork(39, 16).parameters()) == 39_361


def test_output_dim_none_returns_the_output_layers_input():
    full_network, headless = (AutoIntNetwork(3, 8, mlp=[6], output_dim=size) for size in (1, None))
    assert not headless.load_state_dict(full_network.state_dict(), strict=False).missing_keys
    x = torch.randn(4, 24)
    assert headless.output_dim == 3 * 64 + 6
    torch.testing.assert_close(full_network.output(headless(x)), full_network(x))


def test_scores_are_batch_invariant():
    model = make_autoint(attention_dropout=0.4, embedding_dropout=0.1, mlp=[4], mlp_dropout=0.5)
    vectors, numbers = torch.randn(60, 3, 8), torch.randn(60, 2)
    assert not torch.equal(model(vectors, numbers), model(vectors, numbers))
    model.eval()
    single_scores = [model(*row) for row in zip(vectors.split(1), numbers.split(1), strict=True)]
    torch.testing.assert_close(model(vectors, numbers), torch.cat(single_scores))


def test_attention_dropout_drops_single_weights_and_keeps_the_mean():
    layer = InteractingLayer(4, heads=1, head_dim=4, dropout=0.4)
    # Uniform attention over one-hot values, so the output is the attention map.
    layer.weight.data = torch.cat([torch.zeros(8, 4), torch.eye(4), torch.zeros(4, 4)])
    maps = layer(torch.eye(4).expand(2000, 4, 4))
    assert maps.unique().tolist() == pytest.approx([0, 0.25 / 0.6])
    assert maps.mean().item() == pytest.approx(0.25, abs=0.01)


def test_empty_batch_gives_zero_gradients():
    model = make_autoint(variant="official", mlp=[4], attention_dropout=0.4)
    model(make_keyed_tensor(torch.empty(0, 3, 8)), torch.empty(0, 2)).sum().backward()
    assert all((parameter.grad == 0).all() for parameter in model.parameters())


def test_autocast_and_compile():
    model = make_autoint(attention_dropout=0.2)
    vectors, numbers, results = torch.randn(6, 3, 8), torch.randn(6, 2), []
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for run, autocast in (model, False), (compiled, False), (model, True):
        torch.manual_seed(1)
        with torch.autocast("cpu", enabled=autocast):
            out = run(make_keyed_tensor(vectors), numbers).float()
        results.append([out, *torch.autograd.grad(out.sum(), list(model.parameters()))])
    torch.testing.assert_close(results[1], results[0])
    for actual, expected in zip(results[2], results[0], strict=True):
        assert (actual - expected).norm() < 0.05 * expected.norm()


def test_features_can_be_chosen_from_a_collection_of_mixed_widths():
    mixed = make_collection(a=(8, ["user", "item"]), b=(4, ["tag"]), c=(8, ["item"]))
    assert AutoInt(mixed, features=["item@c", "user"]).fields == ["item@c", "user"]
    with pytest.raises(ValueError, match="'tag': 4"):
        AutoInt(mixed)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": ["usr"]}, "usr"),
        ({"numeric": ["item"]}, "unique.*item"),
        ({"numeric": "age"}, "list of names"),
        ({"heads": 0}, "heads"),
        ({"variant": "other"}, "variant"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        AutoInt(make_collection(), **options)


def test_missing_inputs_are_rejected_by_name():
    with pytest.raises(ValueError, match="'seen' is missing"):
        make_autoint()({"user": torch.ones(2, 8), "item": torch.ones(2, 8)}, torch.ones(2, 2))
    with pytest.raises(ValueError, match="price"):
        make_autoint()(torch.ones(2, 24))


def test_widths_alone_build_the_same_module():
    expected = make_autoint()
    model = AutoInt(dict.fromkeys(FEATURES, 8), ["age", "price"], layers=2, heads=2, head_dim=5)
    model.load_state_dict(expected.state_dict())
    inputs = make_keyed_tensor(torch.randn(4, 3, 8), (1, 2, 0)), torch.randn(4, 2)
    assert torch.equal(model(*inputs), expected(*inputs))


class PooledModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings, self.autoint = make_collection(), make_autoint(variant="official", mlp=[4])

    def forward(self, features, numbers):
        return self.autoint(self.embeddings(features), numbers)


def test_quantized_and_traced_model_scores_like_the_original():
    model, lengths = PooledModel().eval(), torch.ones(12, dtype=torch.int32)
    inputs = (
        KeyedJaggedTensor(FEATURES, torch.randint(9, (12,)), lengths=lengths),
        torch.randn(4, 2),
    )
    expected = model(*inputs)
    torch.testing.assert_close(torchrec.fx.symbolic_trace(model)(*inputs), expected)
    quantized = quantize_inference_model(model)
    assert isinstance(quantized.embeddings, torchrec.quant.EmbeddingBagCollection)
    assert AutoInt(quantized.embeddings).features == model.autoint.features
    torch.testing.assert_close(quantized(*inputs), expected, rtol=0, atol=0.02)
    torch.testing.assert_close(torchrec.fx.symbolic_trace(quantized)(*inputs), quantized(*inputs))


def test_export_has_a_dynamic_batch():
    model, batch = make_autoint().eval(), {0: torch.export.Dim("batch")}
    inputs = torch.randn(4, 24), torch.randn(4, 2)
    exported = torch.export.export(model, inputs, dynamic_shapes=(batch, batch)).module()
    for size in 1, 7:
        inputs = torch.randn(size, 24), torch.randn(size, 2)
        torch.testing.assert_close(exported(*inputs), model(*inputs))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_weights_accept_float32_embeddings(dtype):
    model, inputs = make_autoint(mlp=[4]), (torch.randn(4, 24), torch.randn(4, 2))
    expected = model(*inputs)
    torch.testing.assert_close(model.to(dtype)(*inputs), expected.to(dtype), rtol=0.05, atol=0.05)


def test_managed_collision_collection_gives_its_widths():
    collection = make_collection()
    tables, device = collection.embedding_bag_configs(), torch.device("cpu")
    remappers = {
        table.name: mc_modules.MCHManagedCollisionModule(
            9, device, mc_modules.LFU_EvictionPolicy(), 1
        )
        for table in tables
    }
    remapper = mc_modules.ManagedCollisionCollection(remappers, tables)
    assert AutoInt(ManagedCollisionEmbeddingBagCollection(collection, remapper)).fields == FEATURES
