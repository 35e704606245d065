"""`SequenceEncoder` over an unsharded collection that also serves the rest of a model."""

import copy

import pytest
import torch
import torchrec
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounter
from torchrec import KeyedJaggedTensor

from tests.modules.requests import build_features, make_requests
from tests.modules.shared_tables import (
    ID_LIMITS,
    ITEM_DIM,
    build_batch,
    build_collection,
    build_encoder,
    compute_loss,
    draw_requests,
    encode,
    flatten_output,
)
from tests.modules.test_twin import SHAPES, make_twin
from tests.modules.transformers import BEHAVIOURS, make_bst, make_dmt, run
from tests.runs import mark_slow
from torchrec_ext import BSTLayer, SequenceEncoder, TWINLayer
from torchrec_ext.ops import jagged

KINDS = ["bag", "wide", "sequence"]
request_shapes = st.lists(st.tuples(st.integers(0, 25), st.integers(0, 3)), min_size=1, max_size=4)


def encode_with_own_lookups(encoder, kind, requests):
    """The encoder's outputs from plain indexing, and from its layers called on embeddings."""
    batch, time_gaps = build_batch(requests)
    weights = {name.split(".")[1]: w for name, w in encoder.item_embeddings.named_parameters()}
    history, target = batch["history"], batch["target"]
    events, candidates = (
        torch.cat([weights["item"][ids.values()], weights["pretrained"][ids.values()]], dim=1)
        for ids in (history, target)
    )
    arguments = candidates, events, history.offsets(), target.offsets()
    outputs = {
        name: layer(*arguments, time_gaps=time_gaps) for name, layer in encoder.layers.items()
    }
    prices = weights["price"][batch["target_price"].values()]
    stock = encoder.item_embeddings(batch)
    stock = {k: v.values() for k, v in stock.items()} if kind == "sequence" else stock.to_dict()
    others = {name: x for name, x in stock.items() if name.startswith(("user", "liked"))}
    return {"target": torch.cat([candidates, prices], dim=1), **outputs, **others}


def get_gradients(module, outputs):
    return torch.autograd.grad(
        compute_loss(outputs), list(module.parameters()), materialize_grads=True
    )


@settings(max_examples=12)
@given(kind=st.sampled_from(KINDS), shapes=request_shapes, is_static=st.booleans())
def test_encoder_matches_layers_on_own_lookups(kind, shapes, is_static):
    torch.manual_seed(0)
    encoder, requests = build_encoder(build_collection(kind)), draw_requests(shapes)
    expected = encode_with_own_lookups(encoder, kind, requests)
    with pytest.MonkeyPatch.context() as patch:
        if is_static:
            patch.setattr(jagged, "is_host_readable", lambda _: False)
        actual = encode(encoder, requests)
        with torch.no_grad():
            torch.testing.assert_close(encode(encoder.eval(), requests), expected)
    torch.testing.assert_close(actual, expected)
    gradients = (get_gradients(encoder, outputs) for outputs in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("make", [make_twin, make_bst, make_dmt])
def test_static_shapes_match_exact_shapes_with_bags_and_cross_features(make, monkeypatch):
    module, requests = make(), make_requests(SHAPES, histories=BEHAVIOURS, items=200)

    def run_steps():
        copied = copy.deepcopy(module)
        call = (
            (lambda: copied(*build_features(requests)))
            if make is make_twin
            else lambda: run(copied, requests)
        )
        outputs = [call().interest for _ in range(2)]
        return outputs, get_gradients(copied, dict(enumerate(outputs))), copied.state_dict()

    expected = run_steps()
    monkeypatch.setattr(jagged, "is_host_readable", lambda _: False)
    torch.testing.assert_close(run_steps(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, *mark_slow(torch.float16)])
@pytest.mark.parametrize("kind", KINDS)
def test_module_cast_to_16_bits_trains(kind, dtype):
    encoder, requests = build_encoder(build_collection(kind)), draw_requests([(4, 2), (3, 1)])
    cast = copy.deepcopy(encoder).to(dtype)
    actual = encode(cast, requests)
    compute_loss(actual).backward()
    assert {x.dtype for x in actual.values()} == {dtype}
    assert (
        cast.layers["long"].key_table.state_dict()["collection.embeddings.twin_keys.weight"].any()
    )
    torch.testing.assert_close(
        actual, encode(encoder, requests), check_dtype=False, atol=0.08, rtol=0
    )


@pytest.mark.parametrize("kind", KINDS)
def test_out_of_range_ids_get_zero_vectors_and_are_counted(kind):
    encoder, requests = build_encoder(build_collection(kind), "zero"), draw_requests()
    for request in requests:
        for name in ID_LIMITS:
            request[name].clamp_(min=1)
    expected_requests, count = copy.deepcopy(requests), 0
    for request, expected_request in zip(requests, expected_requests, strict=True):
        for name, limit in ID_LIMITS.items():
            request[name][::3], expected_request[name][::3] = limit if count % 2 else -7, 0
            count += len(request[name][::3])
    reference = copy.deepcopy(encoder)
    for weight in reference.item_embeddings.parameters():
        weight.data[0] = 0
    actual = encode(encoder, requests)
    torch.testing.assert_close(actual, encode(reference, expected_requests))
    assert (encoder.out_of_range_count, reference.out_of_range_count) == (count, 0)
    assert not any(gradient[0].any() for gradient in get_gradients(encoder.item_embeddings, actual))


@settings(max_examples=15)
@given(kind=st.sampled_from(KINDS), data=st.data())
def test_inverse_indices_match_flat_rows(kind, data):
    encoder, stored = build_encoder(build_collection(kind)).eval(), draw_requests()
    indices = st.lists(st.integers(0, len(stored) - 1), min_size=4, max_size=4)
    inverse = {name: data.draw(indices) for name in ("user", "history", "liked", "target")}
    inverse |= {"target_price": inverse["target"], "gaps": inverse["history"]}
    rows = [{name: stored[inverse[name][row]][name] for name in inverse} for row in range(4)]
    batch, time_gaps = build_batch(stored)
    deduplicated = KeyedJaggedTensor(
        batch.keys(),
        batch.values(),
        lengths=batch.lengths(),
        stride_per_key_per_rank=[[len(stored)]] * len(ID_LIMITS),
        inverse_indices=(list(ID_LIMITS), torch.tensor([inverse[name] for name in ID_LIMITS])),
    )
    flat, flat_gaps = build_batch(rows)
    actual, expected = (
        encoder(deduplicated, time_gaps=time_gaps),
        encoder(flat, time_gaps=flat_gaps),
    )
    torch.testing.assert_close(flatten_output(actual), flatten_output(expected))
    selected = [
        gaps[o.selections["long"].events]
        for gaps, o in [(time_gaps, actual), (flat_gaps, expected)]
    ]
    torch.testing.assert_close(*selected)


def test_inverse_indices_apply_to_bags_and_cross_features():
    twin, requests = make_twin().eval(), make_requests([(20, 1), (9, 1), (14, 1)])
    items, cross = build_features(requests)
    history_rows, target_rows = [2, 0, 2, 1], [0, 1, 2, 0]
    inverse = [target_rows if key.startswith("target") else history_rows for key in items.keys()]  # noqa: SIM118
    deduplicated = KeyedJaggedTensor(
        items.keys(),
        items.values(),
        lengths=items.lengths(),
        stride_per_key_per_rank=items.stride_per_key_per_rank(),
        inverse_indices=(items.keys(), torch.tensor(inverse)),
    )
    pairs = zip(history_rows, target_rows, strict=True)
    rows = [type(requests[0])(requests[h].histories, requests[t].candidates) for h, t in pairs]
    torch.testing.assert_close(twin(deduplicated, cross)[:2], twin(*build_features(rows))[:2])


def test_float_ids_and_weights_are_rejected():
    encoder, (batch, gaps) = build_encoder(build_collection("bag")), build_batch(draw_requests())
    keys, values, lengths = batch.keys(), batch.values(), batch.lengths()
    with pytest.raises(ValueError, match="IDs must be integers"):
        encoder(KeyedJaggedTensor(keys, values.float(), lengths=lengths), time_gaps=gaps)
    with pytest.raises(ValueError, match="Per-ID weights"):
        encoder(KeyedJaggedTensor(keys, values, values.float(), lengths), time_gaps=gaps)


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        (TWINLayer(8), {}, "item_dim=8.*need item_dim=16"),
        (TWINLayer(16, history="liked"), {}, r"one of the histories \['history'\]"),
        (TWINLayer(16, key_table_name="item"), {}, "key_table_name must be unique"),
        (TWINLayer(16), {"history_features": ["history", "user"]}, "belong in `cross_embeddings`"),
        (TWINLayer(16), {"history_features": ["history", "liked"]}, "each of 2 histories"),
        (TWINLayer(16), {"history_features": "history"}, "must be a list"),
        (TWINLayer(16), {"out_of_range": "clamp"}, "out_of_range"),
    ],
)
def test_invalid_arguments_are_rejected(layer, options, message):
    with pytest.raises(ValueError, match=message):
        SequenceEncoder(
            build_collection("bag"), {"a": layer}, **{"history_features": ["history"]} | options
        )


def test_target_feature_may_also_index_a_smaller_table():
    tables = [
        torchrec.EmbeddingBagConfig(50, 8, "item", feature_names=["history", "target"]),
        torchrec.EmbeddingBagConfig(9, 8, "target_only", feature_names=["target"]),
    ]
    collection = torchrec.EmbeddingBagCollection(tables)
    encoder = SequenceEncoder(collection, {"a": TWINLayer(8), "b": TWINLayer(8)})
    ids, lengths = torch.tensor([49, 30, 8]), torch.tensor([2, 1])
    output = encoder(KeyedJaggedTensor(["history", "target"], ids, lengths=lengths))
    torch.testing.assert_close(output.target[0], torch.cat([w[8] for w in collection.parameters()]))
    assert [layer.key_table.name for layer in encoder.layers.values()] == ["twin_keys", "b_keys"]
    with pytest.raises(ValueError, match="'target' has ID 49, but its table has 9 rows"):
        encoder(KeyedJaggedTensor(["history", "target"], ids.flip(0), lengths=lengths))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offsets": torch.tensor([0, 2, 4])}, "offsets must be non-decreasing"),
        ({"target": torch.zeros(3, 8)}, r"target must have the shape \[2, 8\]"),
        ({"cross": torch.zeros(5, 4)}, "cross must have the shape"),
        ({"time_gaps": -torch.ones(5)}, "negative or NaN"),
    ],
)
def test_layer_rejects_inconsistent_embeddings(change, message):
    inputs = {"target": torch.zeros(2, 8), "events": torch.zeros(5, 8), "time_gaps": torch.ones(5)}
    with pytest.raises(ValueError, match=message):
        BSTLayer(8)(**inputs | {"offsets": torch.tensor([0, 2, 5])} | change)


def test_dense_parts_compile_without_graph_breaks():
    encoder, requests = build_encoder(build_collection("bag")).eval(), draw_requests()
    expected = encode(encoder, requests)
    backend = CompileCounter()
    encoder.compile_layers(fullgraph=True, backend=backend)
    torch.testing.assert_close(encode(encoder, requests), expected)
    assert backend.frame_count == len(encoder.layers)
    copied = copy.deepcopy(encoder)
    for parameter in encoder.parameters():
        parameter.data.zero_()
    torch.testing.assert_close(encode(copied, requests), expected)


def test_replaced_layer_must_be_attached():
    encoder, layer = build_encoder(build_collection("bag")), BSTLayer(ITEM_DIM, 2, position_dim=4)
    encoder.layers["short"] = layer
    with pytest.raises(ValueError, match="'short' was added, replaced or wrapped"):
        encode(encoder, draw_requests())
    encoder.attach_layer("short", layer)
    assert encode(encoder, draw_requests())["short"].shape[1] == ITEM_DIM + 4
