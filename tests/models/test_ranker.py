import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torchrec.distributed.train_pipeline.runtime_forwards import PipelinedForward
from torchrec.optim.optimizers import in_backward_optimizer_filter

from tests.ranks import run_ranks
from tests.runs import build_tiny_config, mark_slow
from tests.sharding import gather_state
from torchrec_ext.data.batches import Batches
from torchrec_ext.data.prepare import prepare
from torchrec_ext.distributed.tables import find_tables
from torchrec_ext.models.ranker import Ranker
from torchrec_ext.modules.search_layers import SimHardLayer
from torchrec_ext.training import assembly
from torchrec_ext.training.context import init_distributed
from torchrec_ext.training.pipeline import StepPipeline

FLOAT32_KEYS = ["model.interests.twin.key_dtype=float32", "model.interests.twin.top_k=16"]
PRESETS = {
    "twin": ["twin", *FLOAT32_KEYS],
    "sim_hard": ["sim_hard", "model.interests.sim.top_k=8"],
    "sim_soft": ["sim_soft", "model.interests.sim.top_k=8"],
    "bst": ["bst", "model.interests.bst.dropout=0"],
    "dmt": ["dmt"],
    "autoint": ["autoint"],
    "combined": ["twin_autoint_mmoe", *FLOAT32_KEYS, "model.adaf2m2.k=0"],
    "towers": ["towers", "model.adaf2m2.k=0"],
    "product_listwise": [
        "short_term",
        "model.product=true",
        "data.features.item.item_id.dim=16",
        "train.listwise.requests=3",
    ],
}


def build_ranker(name, *overrides):
    config = build_tiny_config(name, *overrides)
    store = prepare(config.data)
    torch.manual_seed(0)
    return Ranker(config, store.schema, torch.device("cpu")), config, store


def score_test_split(ranker, store, **options):
    steps = list(Batches(store, "test", **options).iterate())
    with torch.no_grad():
        logits = torch.cat([ranker.eval().predict(step.batch)[0] for step in steps])
    return logits[np.concatenate([step.rows for step in steps]).argsort()]


@pytest.mark.parametrize("preset", PRESETS)
def test_scores_are_batch_invariant(preset):
    ranker, _, store = build_ranker(*PRESETS[preset])
    ungrouped = prepare(build_tiny_config(*PRESETS[preset], "data.max_candidates=1").data)
    torch.testing.assert_close(
        score_test_split(ranker, ungrouped, batch_size=97, shuffle_seed=1),
        score_test_split(ranker, store, batch_size=10_000),
        rtol=1e-4,
        atol=1e-5,
    )


def load_first_batch(store):
    return next(Batches(store, "train", 128, shuffle_seed=0, bias=True).iterate()).batch


def test_bias_features_affect_the_loss_but_not_served_scores():
    ranker, _, store = build_ranker("dmt")
    batch = load_first_batch(store)
    served, loss = ranker.predict(batch)[0], ranker(batch)
    for parameter in ranker.display.parameters():
        parameter.data.normal_()
    assert ranker(batch) != loss
    assert torch.equal(ranker.predict(dataclasses.replace(batch, bias=None))[0], served)


def run_masked_passes(ranker, batch):
    """Returns each field's ``[k, rows, width]`` input to the network, with seeded masks."""
    head, inputs = ranker.heads[0], []
    with torch.no_grad():
        fields = ranker.eval().fields(batch)
        torch.manual_seed(1)
        with head.adaf2m2.network.register_forward_pre_hook(lambda _, args: inputs.extend(args)):
            head.train()(fields)
    passes = inputs[0].unflatten(0, (head.adaf2m2.k + 1, -1))[1:]
    dims = ranker.fields.dims
    return dict(zip(dims, passes.split(list(dims.values()), dim=-1), strict=True))


def test_product_adds_the_id_embeddings_inner_product_and_their_penalty():
    ranker, _, store = build_ranker("dmt", "model.product.l2=2", "data.bias=null")
    for parameter in ranker.fields.parameters():
        parameter.data.normal_(std=0.5)
    batch = load_first_batch(store)
    fields, logits, loss = ranker.eval().fields(batch), ranker.predict(batch)[0], ranker(batch)
    # This config's user table is wider than its item table.
    u, v = fields["user_id"][:, :4], fields["item_id"]
    p = logits.sigmoid()
    penalty = (4 * p * (1 - p)).mean(1) @ (u.square().sum(1) + v.square().sum(1))
    log_loss = torch.nn.functional.binary_cross_entropy(p, batch.labels, reduction="sum")
    torch.testing.assert_close(loss, log_loss + penalty, rtol=1e-4, atol=0)
    ranker.heads[0].adaf2m2.network.weight.data.zero_()
    expected = ranker.predict(batch)[0] + (u * v).sum(1, keepdim=True)
    torch.testing.assert_close(logits, expected)


@pytest.mark.parametrize("preset", ["twin", "bst", "dmt"])
@pytest.mark.parametrize("id_fields", [[], ["category"]])
def test_adaf2m2_masks_every_field_at_the_papers_rate_and_leaks_no_id(preset, id_fields):
    ranker, _, store = build_ranker(preset, f"model.adaf2m2={{k: 40, id_fields: {id_fields}}}")
    mask_value = 123.0
    torch.nn.init.constant_(ranker.heads[0].adaf2m2.masks.vector, mask_value)
    batch = load_first_batch(store)
    before = run_masked_passes(ranker, batch)
    is_masked = {name: (field == mask_value).all(-1) for name, field in before.items()}
    for name, flags in is_masked.items():
        assert flags.float().mean() == pytest.approx(0.3, abs=0.03), name
    for id_field in "item_id", *id_fields:
        batch.items[f"target__{id_field}"].values().fill_(2)
        after = run_masked_passes(ranker, batch)
        for name in before:
            assert torch.equal(before[name][is_masked[id_field]], after[name][is_masked[id_field]])
        interests = ranker.fields.get_interests()
        assert not any(torch.equal(before[name], after[name]) for name in interests)
        before = after


def test_masked_passes_add_no_lookups():
    calls = []
    for k in (0, 3):
        ranker, _, store = build_ranker("twin", f"model.adaf2m2.k={k}")
        calls.append(0)
        for path, _ in find_tables(ranker):
            ranker.get_submodule(path).register_forward_hook(
                lambda *_: calls.append(calls.pop() + 1)
            )
        ranker(load_first_batch(store)).backward()
    assert calls[0] == calls[1] > 0


def test_each_tower_reads_only_its_own_side():
    ranker, _, store = build_ranker("towers")
    batch = load_first_batch(store)
    user, item = ranker.eval().predict(batch)[1]
    batch.fields.values().fill_(1)
    batch.numbers[:, [number.side == "user" for number in store.schema.numbers]] = 3
    other_user, same_item = ranker.predict(batch)[1]
    assert torch.equal(same_item, item)
    assert not torch.equal(other_user, user)


@pytest.mark.parametrize("preset", ["sim_hard", "sim_soft"])
def test_sim_selection_matches_its_definition(preset):
    ranker, _, store = build_ranker(*PRESETS[preset])
    sim = ranker.fields.get_interests()["sim"]
    with mock.patch.object(sim, "attend_to_selection", wraps=sim.attend_to_selection) as attend:
        ranker(load_first_batch(store))
    target, _, selection, history = attend.call_args.args
    items, targets, lookup = history.ids
    requests = torch.repeat_interleave(history.candidate_offsets.diff())
    vectors = lookup.embed_dense(items).detach().double()
    for candidate, request in enumerate(requests):
        events = torch.arange(*history.offsets[request : request + 2])
        selected = selection.events[slice(*selection.offsets[candidate : candidate + 2])]
        if isinstance(sim, SimHardLayer):
            target_ids, event_ids = (
                ids.columns[sim.category_index].values for ids in (targets, items)
            )
            assert (
                selected.tolist()
                == events[event_ids[events] == target_ids[candidate]][-8:].tolist()
            )
        else:
            products = vectors @ target[candidate].detach().double()
            best = products[events].sort().values[-8:]
            torch.testing.assert_close(products[selected].sort().values, best)


def compare_sharded_to_unsharded(preset, sharding):
    """Trains three steps with the trainer's plan and pipeline, and with plain SGD throughout."""
    name, *overrides = PRESETS[preset]
    unsharded, config, store = build_ranker(name, *overrides, "train.table_optimizer=sgd")
    tables = [t.name for t in find_tables(unsharded).values() if t.is_sequence]
    constraints = [
        f"sharding.{table}={{sharding: {sharding}, column_width: 4}}" for table in tables
    ]
    constraints.append("sharding.user_id.sharding=table_wise")
    config = build_tiny_config(name, *overrides, "train.table_optimizer=sgd", *constraints)

    def load_steps(**options):
        # A batch of one request leaves a rank empty.
        for size in (64, 1, 200):
            options["group_size"] = config.train.listwise and config.train.listwise.requests
            batches = Batches(store, "train", size, shuffle_seed=size, bias=True, **options)
            yield next(batches.iterate())

    def build_sgd(model):
        parameters = dict(in_backward_optimizer_filter(model.named_parameters()))
        return torch.optim.SGD(parameters.values(), config.train.table_lr)

    with init_distributed(config.train) as context:
        ranker = assembly.build_meta_ranker(config, store.schema)
        plan = assembly.load_or_create_plan(ranker, config, context)
        model = assembly.shard_ranker(ranker, plan, context, 0)
        model.load_state_dict(unsharded.state_dict())
        pipeline = StepPipeline(model, build_sgd(model), context, mixed_precision=False)
        for _ in pipeline.run_steps(load_steps(rank=context.rank, world_size=context.world_size)):
            for collection in ranker.get_pooled_collections().values():
                assert isinstance(collection.forward, PipelinedForward)
        optimizer = build_sgd(unsharded)
        for step in load_steps():
            optimizer.zero_grad()
            (unsharded(step.batch) / step.global_rows).backward()
            optimizer.step()
        torch.testing.assert_close(
            gather_state(model), unsharded.state_dict(), rtol=1e-4, atol=1e-5
        )


def compare_all_presets(sharding):
    for preset in PRESETS:
        compare_sharded_to_unsharded(preset, sharding)
    return dist.get_world_size()


@pytest.mark.parametrize("sharding", ["row_wise", *mark_slow("table_wise", "column_wise")])
def test_sharded_matches_unsharded(sharding):
    assert run_ranks(compare_all_presets, 2, sharding) == [2, 2]
