"""A trained model changes its structure, and keeps its tables, optimizer state and plan."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed import DistributedModelParallel
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from tests.distributed.toy import Toy, build, build_bag_collection, build_plan, train
from tests.ranks import run_ranks
from tests.sharding import gather_state
from torchrec_ext.distributed.checkpoints import Checkpoints
from torchrec_ext.distributed.plan_files import load_plan, save_plan
from torchrec_ext.errors import UserError

RENAME = {"": "base", "sequences": "encoder.tables"}


class ExtendedToy(nn.Module):
    """``Toy`` under other paths, with a table and a layer that add nothing to its output."""

    def __init__(self, device="meta"):
        super().__init__()
        self.base = Toy(device)
        new_modules = {"cache": build_bag_collection({"cache": 5}, device), "mlp": nn.Linear(1, 1)}
        self.encoder = nn.ModuleDict({"tables": self.base.sequences, **new_modules})
        del self.base.sequences

    def forward(self, ids):
        vars(self.base)["sequences"] = self.encoder["tables"]
        return self.base(ids) + 0 * self.encoder["mlp"](torch.ones(1))


def continue_with_extended_model(directory):
    model = ExtendedToy()
    tables = [*model.base.bags.parameters(), *model.encoder["tables"].parameters()]
    tables += model.encoder["cache"].parameters()
    apply_optimizer_in_backward(torch.optim.Adagrad, tables, {"lr": 0.1, "eps": 1e-3})
    plan = build_plan(model, dist.get_world_size(), {"item": "row_wise"})
    model = DistributedModelParallel(model, plan=plan, device=torch.device("cpu"))
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    adam = KeyedOptimizerWrapper(dense, lambda parameters: torch.optim.Adam(parameters, lr=0.01))
    optimizer = CombinedOptimizer([model.fused_optimizer, adam])
    initial = gather_state(model)
    Checkpoints(directory).load(model, optimizer, rename=RENAME, allow_missing=["encoder"])
    train(model, optimizer, range(2, 4))
    return initial, gather_state(model)


def test_extended_model_continues_with_weights_and_optimizer_state(tmp_path):
    model, optimizer = build()
    train(model, optimizer, range(2))
    Checkpoints(tmp_path).save(2, model, optimizer, {})
    train(model, optimizer, range(2, 4))
    initial, actual = run_ranks(continue_with_extended_model, 2, tmp_path)[0]
    expected = initial | {
        f"base.{name}".replace("base.sequences", "encoder.tables"): weight
        for name, weight in model.state_dict().items()
    }
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


@pytest.fixture
def checkpoints(tmp_path):
    Checkpoints(tmp_path).save(0, *build(), {})
    return Checkpoints(tmp_path)


def test_skipped_module_may_change_shape_and_keeps_its_values(checkpoints):
    saved, model = Toy("cpu"), Toy("cpu")
    checkpoints.load(saved)
    model.head = nn.Sequential(nn.Linear(5, 1), nn.Linear(1, 1))
    expected = saved.state_dict() | model.head.state_dict(prefix="head.")
    expected = {name: expected[name].clone() for name in model.state_dict()}
    optimizer = torch.optim.Adagrad(p for p in model.parameters() if p.requires_grad)
    checkpoints.load(model, optimizer, skip=["head"])
    torch.testing.assert_close(dict(model.state_dict()), expected, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rename": RENAME}, r"encoder\.mlp\.bias is only in the model"),
        (
            {"rename": {"": "base"}, "allow_missing": ["encoder"]},
            r"sequences.*item\.weight, renamed to base\.sequences.* is only in the checkpoint",
        ),
        (
            {"rename": RENAME | {"seq": "x"}, "allow_missing": ["encoder"]},
            "rename has 'seq', which matches nothing in the checkpoint",
        ),
        ({"rename": RENAME, "allow_missing": ["encoder", "enc"]}, "allow_missing has 'enc'"),
        ({"rename": RENAME, "allow_missing": ["encoder"], "skip": ["had"]}, "skip has 'had'"),
        ({"rename": {"head.0": "head.2"}}, r"maps both head\.0\.bias and head\.2\.bias"),
        ({"skip": "head"}, "takes a list"),
    ],
)
def test_unrequested_differences_are_rejected_and_change_nothing(checkpoints, arguments, message):
    model = ExtendedToy("cpu")
    expected = gather_state(model)
    with pytest.raises(UserError, match=message):
        checkpoints.load(model, **arguments)
    torch.testing.assert_close(gather_state(model), expected, atol=0, rtol=0)


def test_stored_plan_follows_table_that_moved_and_gained_features(tmp_path):
    def build_model(path, feature_names, rows=100):
        table = EmbeddingBagConfig(rows, 8, "item", feature_names=feature_names)
        return nn.ModuleDict({path: EmbeddingBagCollection([table], device=torch.device("meta"))})

    old, new = build_model("sparse", ["target"]), build_model("encoder", ["target", "history"])
    plan = build_plan(old, 2, {"item": "column_wise"})
    save_plan(plan, path := tmp_path / "plan.json", old, world_size=2)
    assert load_plan(path, new, world_size=2).plan == {"encoder": plan.plan["sparse"]}
    with pytest.raises(UserError, match="100 x 8 in the plan, but 101 x 8"):
        load_plan(path, build_model("encoder", ["target"], rows=101))
    new["cache"] = build_bag_collection({"cache": 5})
    with pytest.raises(UserError, match=r"'cache' .* is not in the plan.*reuse"):
        load_plan(path, new)
    assert build_plan(new, reuse=load_plan(path)).plan["encoder"] == plan.plan["sparse"]
