"""The trainer's pinned memory, streams and NCCL collectives."""

import logging
import os
import signal
import warnings
from itertools import islice
from unittest import mock

import pytest
import torch

from tests.ranks import run_ranks
from tests.runs import build_tiny_config, read_metrics, train_tiny
from tests.sharding import gather_state
from torchrec_ext.data.batches import Batches
from torchrec_ext.data.prepare import prepare
from torchrec_ext.errors import Preempted
from torchrec_ext.training import assembly
from torchrec_ext.training.context import init_distributed
from torchrec_ext.training.loop import Trainer
from torchrec_ext.training.pipeline import StepPipeline
from torchrec_ext.training.prefetch import prefetch_steps

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

STEP_COUNT = 12


def build_model(config, store, context):
    """Returns the sharded ranker, and an SGD optimizer, which doesn't amplify rounding errors."""
    ranker = assembly.build_meta_ranker(config, store.schema)
    plan = assembly.load_or_create_plan(ranker, config, context)
    model = assembly.shard_ranker(ranker, plan, context, 0)
    return model, torch.optim.SGD(list(model.parameters()), config.train.table_lr)


def delay_device(device):
    """Queues enough work on the current stream for the host and other streams to run ahead."""
    matrix = torch.ones(4096, 4096, device=device)
    for _ in range(10):
        matrix @ matrix


def compare_pipelined_to_synchronous(name):
    settings = (
        "train={table_optimizer: sgd, table_lr: 0.05}",
        "sharding.user_id.sharding=table_wise",
    )
    config = build_tiny_config(name, *settings)
    with init_distributed(config.train) as context:
        store, device = prepare(config.data), context.device
        ranks = {"rank": context.rank, "world_size": context.world_size}
        batches = Batches(store, "train", 128, shuffle_seed=0, bias=True, **ranks)

        expected, optimizer = build_model(config, store, context)
        expected_losses = []
        for step in islice(batches.iterate(), STEP_COUNT):
            optimizer.zero_grad()
            loss = expected(step.batch.to(device))
            (loss * (context.world_size / step.global_rows)).backward()
            optimizer.step()
            expected_losses.append(loss.item())

        actual, optimizer = build_model(config, store, context)
        pipeline, losses = StepPipeline(actual, optimizer, context, mixed_precision=False), []
        with prefetch_steps(batches.plan_steps(), context) as steps:
            # The pipeline drains and restarts, as it does around a validation.
            for _ in range(2):
                for _, loss in pipeline.run_steps(islice(steps, STEP_COUNT // 2)):
                    losses.append(loss)
                    delay_device(device)
        assert torch.stack(losses).tolist() == pytest.approx(expected_losses, rel=1e-3)
        states = [gather_state(model, device) for model in (actual, expected)]
        torch.testing.assert_close(*states, rtol=1e-3, atol=1e-3)


def compare_presets():
    # AutoInt's host runs furthest ahead. DMT adds sequences and the bias tables.
    for name in "autoint", "dmt":
        compare_pipelined_to_synchronous(name)


@pytest.mark.parametrize("world_size", [1, 2])
def test_pipelined_steps_match_synchronous_steps(world_size):
    prepare(build_tiny_config("autoint").data), prepare(build_tiny_config("dmt").data)
    run_ranks(compare_presets, world_size, backend="nccl")


def test_prefetched_batches_are_pinned():
    config = build_tiny_config("dmt")
    batches = Batches(prepare(config.data), "train", 128, bias=True)
    with (
        init_distributed(config.train) as context,
        prefetch_steps(batches.plan_steps(), context) as steps,
    ):
        batch = next(steps).batch
    tensors = [batch.numbers, batch.labels, batch.candidates, *batch.time_gaps.values()]
    for features in batch.fields, batch.items, batch.bias:
        tensors += [features.values(), features.lengths()]
    assert all(tensor.is_pinned() for tensor in tensors)


def test_trainer_does_not_synchronize_between_log_steps(tmp_path):
    record_step = Trainer._record_step

    def report_synchronizations(trainer, step, loss):
        torch.cuda.set_sync_debug_mode("warn" if 3 <= trainer.state.step < 10 else "default")
        record_step(trainer, step, loss)
        if trainer.state.step == 5:
            loss.item()  # A control, which must be reported.

    with (
        mock.patch.object(Trainer, "_record_step", report_synchronizations),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        train_tiny(tmp_path, "autoint", "model.adaf2m2=true")
    sources = {(w.filename, w.lineno) for w in caught if "synchronizing CUDA" in str(w.message)}
    assert any(path == __file__ for path, _ in sources)
    assert not [source for source in sources if "/torchrec_ext/" in source[0]]


def train_with_preemption(run, *settings):
    record_step = Trainer._record_step

    def record_and_signal(trainer, step, loss):
        record_step(trainer, step, loss)
        if trainer.state.step == 5 and trainer.context.rank == 0:
            os.kill(os.getpid(), signal.SIGTERM)

    with mock.patch.object(Trainer, "_record_step", record_and_signal):
        with pytest.raises(Preempted, match="step 6"):
            train_tiny(run, *settings)
        train_tiny(run, *settings, resume=True)


def test_preempted_twin_on_two_ranks_matches_cpu_accuracy(tmp_path):
    settings = "twin", "train={epochs: 2, validations_per_epoch: 2, patience: 9}"
    expected = train_tiny(tmp_path / "cpu", *settings, "train.device=cpu")
    run_ranks(train_with_preemption, 2, tmp_path / "cuda", *settings, backend="nccl")
    actual = read_metrics(tmp_path / "cuda")
    assert actual["steps"] == expected["steps"]
    assert actual["test"]["click"]["auc"] == pytest.approx(
        expected["test"]["click"]["auc"], abs=0.05
    )


@pytest.mark.timeout(400)
def test_compiled_training_matches_eager(tmp_path, caplog):
    caplog.set_level(logging.INFO, "torchrec_ext")
    eager, compiled = (
        train_tiny(tmp_path / value, "twin", f"train.compile={value}")["test"]["click"]["logloss"]
        for value in ("false", "true")
    )
    assert compiled == pytest.approx(eager, abs=0.01)
    assert "with 1 cuda rank(s)" in caplog.text
