import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

from tests.modules.requests import (
    CROSS_ROWS,
    ITEM_ROWS,
    Request,
    assert_same_outputs_and_gradients,
    build_embeddings,
    build_features,
    build_item,
    build_kjt,
    copy_float64_weights,
    get_vector,
    make_requests,
)
from torchrec_ext import TWIN

SHAPES = [(40, 3), (0, 1), (4, 2), (25, 0), (90, 1)]


def make_twin(kind="bag", device=None, **options):
    options = {"heads": 3, "top_k": 8, "head_dim": 8, "key_dtype": torch.float32} | options
    twin = TWIN(*build_embeddings(kind, device=device), multi_valued=["tags"], **options)
    for name, parameter in twin.named_parameters():
        if ".attention." in name:
            parameter.data.normal_(std=0.3)
    return twin


def iterate_catalogue(numbers, size=16):
    for start in range(0, len(numbers), size):
        yield build_kjt(
            {"target": [[build_item(n) for n in numbers[start : start + size]]]}, ITEM_ROWS
        )


def evaluate_equations(twin, weights, path, events, candidate, top_k):
    """The paper's equations for one candidate."""
    Wq, Wh, Wv, Wo = (weights[f"{path}.attention.W{x}.weight"].T for x in "qhvo")
    w, beta = weights[f"{path}.attention.w"], weights[f"{path}.attention.beta"]
    if not events:
        return torch.zeros(Wo.shape[1], dtype=torch.float64)
    q = get_vector(weights, candidate, ITEM_ROWS)
    Kh = torch.stack([get_vector(weights, event, ITEM_ROWS) for event in events])
    Kc = torch.stack([get_vector(weights, event, CROSS_ROWS) for event in events])
    heads, scores = [slice(8 * a, 8 * a + 8) for a in range(len(w))], []
    for a, head in enumerate(heads):
        pairs = zip(Kc.split(twin.cross_dims, 1), w[a].split(twin.cross_dims), strict=True)
        B = torch.stack([Kc_j @ w_aj for Kc_j, w_aj in pairs], 1)
        scores.append((Kh @ Wh[:, head]) @ (q @ Wq[:, head]) / 8**0.5 + B @ beta)
    rankings = [
        sorted(range(len(events)), key=lambda e: (round(s[e].item(), 9), e))[::-1] for s in scores
    ]
    S = list(dict.fromkeys(e for rank in zip(*rankings, strict=True) for e in rank))[:top_k]
    K = torch.cat([Kh, Kc], 1)
    return (
        torch.cat([s[S].softmax(0) @ K[S] @ Wv[:, h] for s, h in zip(scores, heads, strict=True)])
        @ Wo
    )


@settings(max_examples=15)
@given(
    kind=st.sampled_from(["bag", "sequence"]),
    keys=st.sampled_from(["cached", "fresh"]),
    shapes=st.lists(st.tuples(st.integers(0, 30), st.integers(1, 2)), min_size=1, max_size=3),
    seed=st.integers(0, 100),
)
def test_matches_the_equations(kind, keys, shapes, seed):
    torch.manual_seed(seed)
    twin, requests = make_twin(kind, keys=keys, recent=5), make_requests(shapes, seed, items=90)
    weights, rows = copy_float64_weights(twin), []
    for request in requests:
        for candidate in request.candidates:
            events = request.histories["history"]
            long = evaluate_equations(twin, weights, "long_term", events, candidate, 8)
            short = evaluate_equations(twin, weights, "short_term", events[-5:], candidate, 5)
            rows.append(torch.cat([long, short, get_vector(weights, candidate, ITEM_ROWS)]))
    out = twin(*build_features(requests))
    actual = torch.cat([out.interest, out.recent, out.target], 1)
    assert_same_outputs_and_gradients(twin, actual, weights, torch.stack(rows))


@pytest.mark.parametrize("refreshed", [False, True])
def test_scores_are_batch_invariant_with_cached_keys(refreshed):
    twin = make_twin(key_dtype=torch.float16).eval()
    if refreshed:
        twin.refresh_keys(iterate_catalogue(range(50)), freeze=True)
    requests = make_requests(SHAPES, items=90)
    alone = [Request(r.histories, [c]) for r in requests for c in r.candidates]
    together = twin(*build_features(requests)).interest
    torch.testing.assert_close(twin(*build_features(alone[::-1])).interest.flip(0), together)
    torch.testing.assert_close(
        torch.cat([twin(*build_features([r])).interest for r in alone]), together
    )


def select_with_fresh_keys(twin, batch):
    exact = copy.deepcopy(twin)
    exact.long_term.key_table = None
    return exact(*batch).selection.events


def perturb_parameters(twin):
    for parameter in twin.parameters():
        parameter.data.normal_()


@pytest.mark.parametrize("training", [False, True])
def test_new_changed_and_colliding_items_get_their_own_keys(training):
    twin = make_twin().train(training)
    twin.key_table.steps += 10_000
    twin.refresh_keys(iterate_catalogue([*range(30), 61, 75]), freeze=True)
    batch = build_features(make_requests(SHAPES, items=200))
    for _ in range(3):
        assert torch.equal(twin(*batch).selection.events, select_with_fresh_keys(twin, batch))


def test_evaluation_uses_only_frozen_keys():
    twin, batch = make_twin().eval(), build_features(make_requests(SHAPES))
    twin.refresh_keys(iterate_catalogue(range(60)), freeze=True)
    assert count_projected_keys(twin, twin, batch) == 0
    twin.train()(*batch)
    perturb_parameters(twin)
    assert torch.equal(twin.eval()(*batch).selection.events, select_with_fresh_keys(twin, batch))


def test_row_edited_after_refresh_gets_its_new_key():
    table = EmbeddingBagConfig(100_000, 8, "video", feature_names=["seen", "target"])
    twin = TWIN(EmbeddingBagCollection([table]), heads=1, top_k=1).eval()
    ids = torch.tensor([77_777, 5, 6, 7])
    twin.refresh_keys([KeyedJaggedTensor(["target"], ids, lengths=torch.tensor([4]))])
    batch = KeyedJaggedTensor(["seen", "target"], ids, lengths=torch.tensor([3, 1]))
    weight = twin.item_embeddings.embedding_bags["video"].weight.data
    for sign, is_selected in (1, True), (-1, False):
        weight[77_777] = sign * 100 * weight[7]
        assert (twin(batch).selection.events.item() == 0) == is_selected


@pytest.mark.parametrize("training", [False, True])
def test_keys_beyond_the_float16_range_rank_correctly(training):
    twin = TWIN(build_single_table("seen", "target"), heads=1, top_k=1).train(training)
    twin.key_table.steps += 10_000
    scales = torch.tensor([1e6, 9e6, 2e6, 3e6, 1, 1, 1, 1, 1, 1])
    twin.item_embeddings.embedding_bags["video"].weight.data[:] = scales[:, None]
    ids = torch.arange(10)
    twin.refresh_keys([KeyedJaggedTensor(["target"], ids, lengths=torch.tensor([10]))], freeze=True)
    batch = KeyedJaggedTensor(["seen", "target"], ids, lengths=torch.tensor([9, 1]))
    assert [twin(batch).selection.events.item() for _ in range(2)] == [1, 1]


def test_reset_parameters_initializes_keys_and_counters():
    twin = make_twin()
    twin.refresh_keys(iterate_catalogue(range(60)), freeze=True)
    twin.to_empty(device="cpu").key_table.collection.embeddings["twin_keys"].weight.fill_(3)
    for module in twin.modules():
        getattr(module, "reset_parameters", lambda: None)()
    state = twin.long_term.state_dict()
    assert not any(value.any() for name, value in state.items() if "attention" not in name)


def test_refresh_expires_items_outside_the_catalogue():
    twin, batch = make_twin().eval(), build_features(make_requests(SHAPES))
    twin.refresh_keys(iterate_catalogue(range(60)))
    perturb_parameters(twin)
    twin.refresh_keys(iterate_catalogue(range(10)), freeze=True)
    assert torch.equal(twin(*batch).selection.events, select_with_fresh_keys(twin, batch))


def test_rolling_refresh_recomputes_every_key_within_its_period():
    twin, batch = make_twin(refresh_every=4), build_features(make_requests(SHAPES))
    twin.key_table.steps += 10_000
    twin.refresh_keys(iterate_catalogue(range(60)))
    perturb_parameters(twin)
    exact = select_with_fresh_keys(twin, batch)
    agrees = [torch.equal(twin(*batch).selection.events, exact) for _ in range(4)]
    assert (agrees[0], agrees[3]) == (False, True)


def test_the_hit_rate_is_1_after_a_refresh_and_falls_with_staleness():
    fresh, batch = make_twin(), build_features(make_requests(SHAPES))
    fresh.key_table.steps += 10_000
    fresh.refresh_keys(iterate_catalogue(range(60)))
    stale = copy.deepcopy(fresh)
    perturb_parameters(stale)
    assert fresh.hit_rate is None
    fresh(*batch)
    found, exact = stale(*batch).selection, select_with_fresh_keys(stale, batch)
    assert fresh.hit_rate == 1
    # Only the first and last requests are longer than top_k.
    pairs = zip(
        *(events.tensor_split(found.offsets[1:-1]) for events in (found.events, exact)), strict=True
    )
    overlaps = [torch.isin(a, b).sum().item() for a, b in pairs if len(a) == 8]
    assert stale.hit_rate == sum(overlaps) / 32 < 0.9


def test_cross_features_break_a_tie_in_the_search():
    twin = make_twin(top_k=1, heads=1).eval()
    twin.cross_embeddings.embedding_bags["watch"].weight.data[:] = torch.arange(5.0)[:, None]
    twin.long_term.attention.w.data.fill_(1)
    twin.long_term.attention.beta.data.fill_(1)
    events = [build_item(0) | {"watch": watch, "liked": 0} for watch in (1, 4, 2)]
    out = twin(*build_features([Request({"history": events}, [build_item(5)])]))
    assert out.selection.events.tolist() == [1]


def test_key_table_is_not_a_parameter():
    twin = make_twin()
    assert "long_term.key_table.collection.embeddings.twin_keys.weight" in twin.state_dict()
    assert not [name for name, _ in twin.named_parameters() if "key_table" in name]
    assert make_twin(keys="fresh").key_table is None


@pytest.mark.parametrize("bad", [60, -1])
def test_an_id_out_of_range_is_rejected_even_if_it_would_not_be_selected(bad):
    requests = make_requests(SHAPES)
    requests[0].histories["history"][0]["item"] = bad
    with pytest.raises(ValueError, match=f"'history_item' has ID {bad}, but its table has 60 rows"):
        make_twin()(*build_features(requests))


def test_inconsistent_batches_are_rejected_by_feature_name():
    items, cross = build_features(make_requests(SHAPES))
    with pytest.raises(ValueError, match="cross_embeddings"):
        make_twin()(items)
    with pytest.raises(ValueError, match="'target_item' is missing"):
        make_twin()(cross, cross)
    with pytest.raises(ValueError, match="'history_watch' doesn't have the same lengths"):
        make_twin()(items, build_features(make_requests(SHAPES[::-1]))[1])
    with pytest.raises(ValueError, match=r"'history_tags'.*multi_valued"):
        TWIN(*build_embeddings("bag"))(items, cross)


def build_single_table(*names):
    return EmbeddingBagCollection([EmbeddingBagConfig(10, 8, "video", feature_names=list(names))])


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["a", "b"], {}, "exactly one target feature"),
        (["a", "b"], {"target_features": ["c"]}, "not features of any table"),
        (["target"], {}, "one history feature"),
        (["a", "target"], {"multi_valued": ["tags"]}, "not tables"),
        (["a", "target"], {"heads": 0}, "heads"),
        (["a", "target"], {"top_k": 0}, "top_k"),
        (["a", "target"], {"keys": "stale"}, "keys"),
        (["a", "target"], {"search_backend": "fast"}, "backend"),
    ],
)
def test_invalid_arguments_are_rejected(names, options, message):
    with pytest.raises(ValueError, match=message):
        TWIN(build_single_table(*names), **options)


def test_plain_int32_features_in_any_order():
    twin = TWIN(build_single_table("seen", "ad"), target_features=["ad"])
    values, lengths = torch.tensor([5, 0, 3]).int(), torch.tensor([1, 2]).int()
    out = twin(KeyedJaggedTensor(["ad", "seen"], values, lengths=lengths))
    assert torch.equal(out.target[0], twin.item_embeddings.embedding_bags["video"].weight[5])
    assert out.selection.events.tolist() == [0, 1]


def test_single_table_keys_are_cached_until_they_expire():
    twin = TWIN(build_single_table("seen", "target"), heads=1, top_k=3, refresh_every=4)
    twin.key_table.steps += 10_000
    values, lengths = torch.arange(21) % 10, torch.tensor([20, 1])
    batch = (KeyedJaggedTensor(["seen", "target"], values, lengths=lengths),)
    assert torch.equal(twin(*batch).selection.events, select_with_fresh_keys(twin, batch))
    perturb_parameters(twin)
    assert sum(count_projected_keys(twin, twin, batch) for _ in range(4)) == 10
    assert torch.equal(twin(*batch).selection.events, select_with_fresh_keys(twin, batch))


def count_projected_keys(twin, model, batch):
    """How many keys a call of ``model`` computes rather than reads."""
    counts = []
    with twin.long_term.attention.Wh.register_forward_hook(
        lambda *call: counts.append(len(call[2]))
    ):
        model(*batch)
    return sum(counts)


def test_keys_stay_valid_after_cast_and_weights_only_load(tmp_path):
    twin, other = (make_twin(key_dtype=torch.float16).float().eval() for _ in range(2))
    twin.refresh_keys(iterate_catalogue(range(60)), freeze=True)
    torch.save(twin.state_dict(), tmp_path / "twin.pt")
    other.load_state_dict(torch.load(tmp_path / "twin.pt", weights_only=True))
    assert count_projected_keys(other, other, build_features(make_requests(SHAPES))) == 0


def test_activation_checkpointing_needs_fresh_keys():
    inputs = build_features(make_requests(SHAPES))

    def compute_gradient(twin, is_checkpointed):
        output = (
            checkpoint(twin, *inputs, use_reentrant=False) if is_checkpointed else twin(*inputs)
        )
        return torch.autograd.grad(output.interest.sum(), twin.long_term.attention.Wq.weight)

    fresh = make_twin(keys="fresh")
    torch.testing.assert_close(compute_gradient(fresh, True), compute_gradient(fresh, False))
    with pytest.raises(RuntimeError, match="keys='fresh'"):
        compute_gradient(make_twin(), True)
