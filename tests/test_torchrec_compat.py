"""Contract tests for the private names in ``_torchrec_compat.py``."""

import itertools

import pytest
import torch
from torch import nn
from torchrec import DataType, EmbeddingBagCollection, EmbeddingCollection, EmbeddingConfig
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.modules import mc_embedding_modules, mc_modules
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.keyed import KeyedOptimizerWrapper, OptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from tests.modules.shared_tables import (
    TABLES,
    build_batch,
    build_collection,
    build_encoder,
    compute_loss,
    draw_requests,
    encode,
)
from tests.ranks import run_ranks
from tests.sharding import ADAGRAD, CPU, gather_state, shard
from torchrec_ext import _torchrec_compat as compat


def test_backward_optimizer_is_recorded_on_its_parameter():
    weight, other = nn.Linear(1, 1).parameters()
    compat.apply_optimizer_in_backward(torch.optim.Adagrad, [weight], {"lr": 0.1})
    assert compat.get_backward_optimizer_class(weight) is torch.optim.Adagrad
    assert list(map(type, compat.get_backward_optimizers(weight))) == [torch.optim.Adagrad]
    assert compat.get_backward_optimizer_class(other) is None
    assert compat.get_backward_optimizers(other) == []


def test_excluded_weight_is_omitted_from_the_dense_optimizer():
    layer = nn.Linear(1, 1)
    compat.exclude_from_dense_optimizer(layer.weight)
    assert list(dict(in_backward_optimizer_filter(layer.named_parameters()))) == ["bias"]


def test_wrappers_hold_their_optimizer():
    keyed = KeyedOptimizerWrapper(dict(nn.Linear(1, 1).named_parameters()), torch.optim.Adam)
    assert isinstance(compat.get_wrapped_optimizer(keyed), torch.optim.Adam)
    assert compat.get_wrapped_optimizer(OptimizerWrapper(keyed)) is keyed


def test_managed_collision_collection_exposes_its_parts():
    tables = [EmbeddingConfig(8, 4, "item", feature_names=["item"])]
    module = mc_modules.MCHManagedCollisionModule(8, CPU, mc_modules.LFU_EvictionPolicy(), 1)
    parts = (
        EmbeddingCollection(tables),
        mc_modules.ManagedCollisionCollection({"item": module}, tables),
    )
    managed = mc_embedding_modules.ManagedCollisionEmbeddingCollection(*parts)
    assert (compat.get_embedding_module(managed), compat.get_id_remapper(managed)) == parts
    assert (compat.get_embedding_module(parts[0]), compat.get_id_remapper(parts[0])) == (
        parts[0],
        None,
    )
    assert module.state_dict()[compat.SHARD_BOUNDARIES_KEY][:3].tolist() == [0, 8, -1]


def test_unsharded_collection_attributes():
    assert compat.is_weighted(EmbeddingBagCollection([], is_weighted=True))
    collection = build_collection("sequence", torch.device("meta"))
    compat.set_collection_device(collection, CPU)
    assert collection.device == CPU


def shard_collection(kind, layout="row_wise", **options):
    torch.manual_seed(0)
    modules = nn.ModuleList([build_collection(kind, **options), nn.Linear(1, 1)])
    model, _ = shard(modules, layout, init_data_parallel=False)
    return model, model.module[0]


def check_sharded_attributes(kind):
    _, collection = shard_collection(kind)
    assert [config.name for config in compat.get_sharded_configs(collection)][:2] == [
        "user",
        "item",
    ]
    assert compat.get_sharding_env(collection).world_size == 2
    assert compat.get_sharded_device(collection) == CPU
    assert not compat.has_fixed_key_order(collection)
    batch, _ = build_batch(draw_requests())
    collection(batch).wait()
    assert compat.has_fixed_key_order(collection)
    compat.purge_row_caches(collection)

    kernel = compat.get_fused_kernel(collection.fused_optimizer.optimizers[0][1])
    assert kernel.get_learning_rate() == pytest.approx(ADAGRAD["lr"])


def check_step_count():
    """Row-wise Adagrad counts steps as Adam does, which FBGEMM has only on CUDA."""
    encoder = build_encoder(build_collection("bag"))
    compat.apply_optimizer_in_backward(RowWiseAdagrad, encoder.item_embeddings.parameters(), {})
    constraints = {name: ParameterConstraints(["table_wise"]) for name in TABLES}
    planner = EmbeddingShardingPlanner(Topology(2, "cpu"), constraints=constraints)
    model = DistributedModelParallel(encoder, plan=planner.plan(encoder, get_default_sharders()))
    for _ in range(3):
        compute_loss(encode(model, draw_requests())).backward()
    for _, optimizer in encoder.item_embeddings.fused_optimizer.optimizers:
        assert compat.get_fused_kernel(optimizer).iter == 3


def train_sequences(layout, data_type, replaces_kernel):
    """The outputs of two training steps and then of a lookup without gradient, and the weights."""
    model, collection = shard_collection("sequence", layout, data_type=data_type)
    if replaces_kernel:
        compat.replace_cpu_sequence_kernel(collection)
    outputs = []
    for seed, is_training in enumerate([True, True, False]):
        batch, _ = build_batch(draw_requests(seed=seed + 3 * torch.distributed.get_rank()))
        with torch.set_grad_enabled(is_training):
            outputs.append([feature.values() for feature in collection(batch).wait().values()])
        if is_training:
            sum(values.sin().sum() for values in outputs[-1]).backward()
    return outputs, gather_state(model)


def check_sharded_collections():
    check_step_count()
    check_sharded_attributes("bag")
    check_sharded_attributes("sequence")
    for case in itertools.product(["table_wise", "row_wise"], [DataType.FP32, DataType.FP16]):
        torch.testing.assert_close(train_sequences(*case, True), train_sequences(*case, False))


def test_sharded_collections():
    """The encoder's sharded tests cover the functions for variable batches and frozen tables."""
    run_ranks(check_sharded_collections, 2)
