"""Plans and checkpoints of collections that remap raw 64-bit IDs."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.modules.mc_embedding_modules import (
    ManagedCollisionEmbeddingBagCollection,
    ManagedCollisionEmbeddingCollection,
)
from torchrec.modules.mc_modules import (
    LFU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from tests.distributed.toy import build_bag_collection, build_collection, build_plan
from tests.ranks import run_ranks
from torchrec_ext.distributed.checkpoints import Checkpoints
from torchrec_ext.distributed.plan_files import load_plan, save_plan
from torchrec_ext.distributed.tables import find_table_configs, get_placements
from torchrec_ext.errors import UserError

RAW_IDS = torch.arange(1, 8) * 2**60 + 12345


class ManagedModel(nn.Module):
    def __init__(self, device="meta", rows=24):
        super().__init__()

        def wrap(wrapper_class, collection):
            (config,) = configs = find_table_configs(collection)
            remapper = MCHManagedCollisionModule(
                rows, torch.device(device), LFU_EvictionPolicy(), 1
            )
            remappers = ManagedCollisionCollection({config.name: remapper}, configs)
            return wrapper_class(collection, remappers)

        bags, sequences = {"user": rows}, {"item": rows}
        self.bags = wrap(ManagedCollisionEmbeddingBagCollection, build_bag_collection(bags, device))
        self.items = wrap(ManagedCollisionEmbeddingCollection, build_collection(sequences, device))

    def forward(self, ids):
        users, _ = self.bags(KeyedJaggedTensor(["user"], ids, lengths=torch.ones_like(ids)))
        items, _ = self.items(KeyedJaggedTensor(["item"], ids, lengths=torch.ones_like(ids)))
        return torch.cat([users.values(), items["item"].values()], 1)


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_small_tables_are_planned_stored_and_reused(tmp_path, device_type):
    model = ManagedModel()
    plan = build_plan(model, 3, device_type=device_type)
    assert {key: entry.sharding_type for key, entry in get_placements(plan).items()} == {
        ("bags", "user"): "row_wise",
        ("items", "item"): "row_wise",
    }
    save_plan(plan, tmp_path / "plan.json", model)
    assert load_plan(tmp_path / "plan.json", model, world_size=3, device=device_type) == plan
    assert build_plan(model, 3, device_type=device_type, reuse=plan) == plan
    with pytest.raises(UserError, match="too few rows to give each of 8 ranks"):
        build_plan(ManagedModel(rows=9), 8, device_type=device_type)


def build_sharded_model():
    model = ManagedModel()
    apply_optimizer_in_backward(torch.optim.Adagrad, model.parameters(), {"lr": 0.1, "eps": 0.1})
    return DistributedModelParallel(model, plan=build_plan(model, dist.get_world_size()))


def train_step(model):
    """Returns the embeddings before and after one step."""
    with torch.no_grad():
        before = model.eval()(RAW_IDS)
    (model.train()(RAW_IDS) - 1).square().sum().backward()
    with torch.no_grad():
        return before, model.eval()(RAW_IDS)


def resume_and_train(directory):
    model = build_sharded_model()
    Checkpoints(directory / "two").load(model, model.fused_optimizer)
    if dist.get_world_size() == 1:
        Checkpoints(directory / "one").save(1, model, model.fused_optimizer, {})
    return train_step(model)


def train_save_and_resume(directory):
    model = build_sharded_model()
    train_step(model)
    Checkpoints(directory / "two").save(1, model, model.fused_optimizer, {})
    return train_step(model), resume_and_train(directory)


def load_merged_shards(directory):
    with pytest.raises(UserError, match=r"item was saved with 1 managed-collision shard.* into 2"):
        Checkpoints(directory / "one").load(build_sharded_model())


def test_checkpoint_keeps_each_raw_id_on_its_row_or_is_rejected(tmp_path):
    expected, resumed = run_ranks(train_save_and_resume, 2, tmp_path)[0]
    assert len(expected[0].unique(dim=0)) == len(RAW_IDS)
    torch.testing.assert_close(resumed, expected, atol=0, rtol=0)
    torch.testing.assert_close(run_ranks(resume_and_train, 1, tmp_path)[0], expected)
    Checkpoints(tmp_path / "two").load(unsharded := ManagedModel("cpu"))
    torch.testing.assert_close(unsharded.eval()(RAW_IDS), expected[0])
    run_ranks(load_merged_shards, 2, tmp_path)
