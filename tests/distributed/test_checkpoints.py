import itertools
import multiprocessing
import os
import resource
import shutil
import signal
import sys

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

from tests.distributed.toy import Toy, build, train
from tests.ranks import run_ranks
from tests.sharding import gather_state
from torchrec_ext.distributed import shard_io
from torchrec_ext.distributed.checkpoints import Checkpoints
from torchrec_ext.errors import UserError

PLAN = {"user": "column_wise", "city": "data_parallel", "item": "row_wise"}


def assert_same_weights(model, expected):
    torch.testing.assert_close(gather_state(model), expected, atol=0, rtol=0)


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def resume_exactly(directory):
    torch.manual_seed(dist.get_rank())
    checkpoints = Checkpoints(directory)
    model, optimizer = build(PLAN, dropout=0.5)
    train(model, optimizer, range(3))
    checkpoints.save(3, model, optimizer, {"position": (1, 3)})
    train(model, optimizer, range(3, 6))

    resumed = build(PLAN, dropout=0.5)
    assert checkpoints.load(*resumed) == {"position": (1, 3)}
    train(*resumed, range(3, 6))
    assert_same_weights(resumed[0], gather_state(model))
    if dist.get_rank() == 1:
        checkpoints.load(Toy("cpu"))  # One rank can load a plain copy by itself.


def test_resuming_on_the_same_ranks_is_exact_with_dropout(tmp_path):
    run_ranks(resume_exactly, 2, tmp_path)


def fail_on_one_rank(directory):
    checkpoints = Checkpoints(directory, keep=1)
    model, optimizer = build(PLAN)
    valid_checkpoint = checkpoints.save(0, model, optimizer, {"step": 0})
    weights = gather_state(model)
    train(model, optimizer, range(1))

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for full_rank in (0, 1):
        if dist.get_rank() == full_rank:
            resource.setrlimit(resource.RLIMIT_FSIZE, (500, limits[1]))
        with pytest.raises(UserError, match=r"Can't save a checkpoint .*(File too large|rank 1)"):
            checkpoints.save(1, model, optimizer, {}, best=True)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    if dist.get_rank() == 1:
        model.state_dict()["sequences.embeddings.item.weight"].local_shards()[0].tensor[2, 3] /= 0
    with pytest.raises(UserError, match=r"NaN or infinity in .*item\.weight"):
        checkpoints.save(1, model, optimizer, {})

    assert (checkpoints.latest, checkpoints.best) == (valid_checkpoint, None)
    assert checkpoints.load(model, optimizer) == {"step": 0}
    assert_same_weights(model, weights)


def test_failure_on_one_rank_raises_on_all_and_keeps_previous_checkpoint(tmp_path):
    run_ranks(fail_on_one_rank, 2, tmp_path)
    assert list_names(tmp_path) == ["0001-step-0"]


def kill_at_file_operation(count, directory):
    operations = itertools.count()

    def hook(event, arguments):
        changes_files = event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")
        is_checkpoint_operation = changes_files and (
            event != "open" or str(arguments[0]).startswith(str(directory))
        )
        if is_checkpoint_operation and next(operations) == count:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def kill_save_at_each_file_operation(directory):
    torch.set_num_threads(1)
    model, loaded_steps = nn.Linear(1, 1), []
    for count in itertools.count():
        checkpoints = Checkpoints(directory / str(count), keep=1)
        nn.init.constant_(model.weight, 1)
        checkpoints.save(1, model, None, {"step": 1}, best=True)
        if (child := os.fork()) == 0:
            kill_at_file_operation(count, directory)
            nn.init.constant_(model.weight, 2)
            checkpoints.save(2, model, None, {"step": 2}, best=True)
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        loaded_steps.append(checkpoints.load(model)["step"])
        assert (
            model.weight.item() == loaded_steps[-1] == checkpoints.load(model, which="best")["step"]
        )
        last = checkpoints.save(3, model, None, {}, best=True)
        assert list_names(checkpoints.directory) == [last.name]
        if not os.WIFSIGNALED(status):
            break
    return loaded_steps


def test_save_is_atomic_at_every_file_operation(tmp_path):
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        loaded_steps = pool.apply(kill_save_at_each_file_operation, (tmp_path,))
    assert loaded_steps == sorted(loaded_steps)
    assert min(loaded_steps.count(1), loaded_steps.count(2)) > 5


def kill_rank_during_save(directory):
    model, optimizer = build(PLAN)
    Checkpoints(directory, keep=1).save(1, model, optimizer, {"step": 1})
    if dist.get_rank() == 1:
        kill_at_file_operation(1, directory)
    Checkpoints(directory, keep=1).save(2, model, optimizer, {"step": 2})


def test_rank_killed_during_a_save_leaves_the_last_checkpoint(tmp_path):
    with pytest.raises((ProcessExitedException, ProcessRaisedException)):
        run_ranks(kill_rank_during_save, 2, tmp_path)
    assert Checkpoints(tmp_path).load(*build()) == {"step": 1}


@given(st.lists(st.tuples(st.integers(0, 3), st.booleans()), max_size=5), st.integers(1, 3))
def test_pruning_keeps_the_latest_and_the_best(tmp_path_factory, saves, keep):
    checkpoints, model = Checkpoints(tmp_path_factory.mktemp("c") / "new", keep), nn.Linear(1, 1)
    paths = [checkpoints.save(step, model, None, {}, best=best) for step, best in saves]
    bests = [path for path, (_, best) in zip(paths, saves, strict=True) if best]
    assert set(checkpoints.directory.glob("*")) == {*paths[-keep:], *bests[-1:]}
    assert checkpoints.latest == (paths[-1] if paths else None)
    assert checkpoints.best == (bests[-1] if bests else None)


@pytest.fixture
def saved(tmp_path):
    checkpoints = Checkpoints(tmp_path / "checkpoints")
    model, optimizer = build()
    train(model, optimizer, range(1))
    checkpoints.save(1, model, optimizer, {})
    return checkpoints


@pytest.mark.parametrize("file", ["__0_0.distcp", ".metadata", "state.pt", "manifest.json"])
@pytest.mark.parametrize("corruption", ["flip", "truncate", "delete"])
def test_corrupt_file_is_named(saved, file, corruption):
    path = saved.latest / file
    data = bytearray(path.read_bytes())
    if corruption == "flip":
        data[len(data) // 2] ^= 1
    path.write_bytes(data[:-9] if corruption == "truncate" else data)
    if corruption == "delete":
        path.unlink()
    expected_name = "" if file == "manifest.json" else file
    with pytest.raises(UserError, match=f"0001-step-1 is damaged.*{expected_name}"):
        saved.load(Toy("cpu"))


def test_other_versions_and_missing_checkpoints_are_rejected(saved):
    with pytest.raises(UserError, match="no best checkpoint"):
        saved.load(Toy("cpu"), which="best")
    manifest = saved.latest / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(UserError, match="version 2; expected 1"):
        saved.load(Toy("cpu"))
    shutil.rmtree(saved.directory)
    with pytest.raises(UserError, match="no latest checkpoint"):
        saved.load(Toy("cpu"))


def test_mismatches_are_rejected_by_name_and_change_nothing(saved):
    model = Toy("cpu", items=14)
    model.extra, before = nn.Linear(1, 1), model.head[0].weight.clone()
    del model.calls
    with pytest.raises(UserError) as error:
        saved.load(model)
    assert "item.weight was [13, 8], but is [14, 8]" in str(error.value)
    assert "extra.bias is only in the model" in str(error.value)
    assert "calls is only in the checkpoint" in str(error.value)
    assert torch.equal(model.head[0].weight, before)

    with pytest.raises(UserError, match="lose precision"):
        saved.load(Toy("cpu").half())
    with pytest.raises(UserError, match="meta device"):
        saved.load(Toy("meta"))
    with pytest.raises(UserError, match=r"user\.weight was trained with Adagrad, but now has SGD"):
        saved.load(*build(None, torch.optim.SGD))
    model = Toy("cpu")
    with pytest.raises(UserError, match=r"user\.weight .* now has no optimizer"):
        saved.load(model, torch.optim.Adam(model.head.parameters()))
    with pytest.raises(UserError, match="not the model's"):
        saved.load(model, build()[1])


def test_learning_rates_that_cannot_be_restored_are_rejected(tmp_path):
    model, checkpoints = nn.Linear(1, 1), Checkpoints(tmp_path)
    groups = [{"params": [model.weight], "lr": 0.1}, {"params": [model.bias], "lr": 0.2}]
    checkpoints.save(0, model, torch.optim.SGD(groups), {})
    with pytest.raises(UserError, match="different learning rates"):
        checkpoints.load(model, torch.optim.SGD(model.parameters()))
    checkpoints.save(0, model, None, {})
    with pytest.raises(UserError, match="without an optimizer"):
        checkpoints.load(model, torch.optim.SGD(groups))


def build_with_plain_optimizer():
    model = Toy("cpu")
    apply_optimizer_in_backward(torch.optim.Adagrad, model.bags.parameters(), {"lr": 0.1})
    return model, torch.optim.AdamW([*model.head.parameters(), *model.sequences.parameters()])


def build_with_warmup_optimizer():
    model, optimizer = build()
    return model, WarmupOptimizer(optimizer, [WarmupStage(WarmupPolicy.LINEAR, 9, 0.1)], lr=0.05)


@pytest.mark.parametrize(
    "build_model_and_optimizer", [build_with_plain_optimizer, build_with_warmup_optimizer]
)
def test_other_optimizers_resume_exactly(tmp_path, build_model_and_optimizer):
    model, optimizer = build_model_and_optimizer()
    train(model, optimizer, range(2))
    Checkpoints(tmp_path).save(2, model, optimizer, {})
    train(model, optimizer, range(2, 4))
    resumed = build_model_and_optimizer()
    Checkpoints(tmp_path).load(*resumed)
    train(*resumed, range(2, 4))
    assert_same_weights(resumed[0], gather_state(model))


def test_load_resets_existing_optimizer_state(tmp_path):
    model, optimizer = build()
    Checkpoints(tmp_path).save(0, model, optimizer, {})
    train(model, optimizer, range(2))
    weights = gather_state(model)
    Checkpoints(tmp_path).load(model, optimizer)
    train(model, optimizer, range(2))
    assert_same_weights(model, weights)


class ExtraStateModule(nn.Module):
    def __init__(self, note):
        super().__init__()
        self.note, self.empty = note, nn.Parameter(torch.empty(0, 3))
        self.register_buffer("mask", torch.full((2, 2), -torch.inf if note else 0.0).triu(1))

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def test_extra_state_masks_and_empty_tensors_round_trip(tmp_path):
    Checkpoints(tmp_path).save(0, ExtraStateModule({"refreshed": 7}), None, {})
    model = ExtraStateModule(None)
    Checkpoints(tmp_path).load(model)
    assert (model.note, model.mask[0, 1].item()) == ({"refreshed": 7}, -torch.inf)


def test_table_is_stored_in_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(shard_io, "BLOCK_BYTES", 4 * 8 * 4)
    path = Checkpoints(tmp_path).save(0, nn.Embedding(10, 8), None, {})
    chunks = shard_io.ShardReader(path).stored["model.weight"].chunks
    assert sorted(chunk.sizes[0] for chunk in chunks) == [2, 4, 4]
