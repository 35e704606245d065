import logging
from unittest import mock

import pytest
import torch

from tests.runs import load_final_weights, train_tiny
from torchrec_ext.distributed.checkpoints import Checkpoints
from torchrec_ext.errors import UserError
from torchrec_ext.training import loop, predictions
from torchrec_ext.training.metrics.exact import compute_binary_metrics
from torchrec_ext.training.pipeline import StepPipeline


@pytest.mark.parametrize("checkpoint_minutes", [10, 1e-9])
@pytest.mark.parametrize("corrupt", ["inputs", "loss only"])
def test_non_finite_loss_never_reaches_a_checkpoint(
    corrupt, checkpoint_minutes, tmp_path, monkeypatch
):
    compute_loss, steps = StepPipeline._compute_loss, []

    def diverge_at_step_5(pipeline, step):
        steps.append(step)
        if len(steps) == 5 and corrupt == "inputs":
            step.batch.numbers.fill_(torch.nan)
        scaled_loss, (_, loss) = compute_loss(pipeline, step)
        return scaled_loss, (step, loss * torch.nan if len(steps) == 5 else loss)

    monkeypatch.setattr(StepPipeline, "_compute_loss", diverge_at_step_5)
    with pytest.raises(UserError, match="loss is nan at step 5"):
        train_tiny(tmp_path, "twin", f"train.checkpoint_minutes={checkpoint_minutes}")
    latest = Checkpoints(tmp_path / "checkpoints").latest
    assert latest is None if checkpoint_minutes == 10 else latest.name.endswith("step-4")


def test_loss_is_read_only_to_log_it_and_the_log_names_the_kernels(tmp_path, caplog):
    caplog.set_level(logging.INFO, "torchrec_ext")
    read_steps, read_records = [], loop.Trainer._read_records

    def record_read(trainer, monitor):
        read_steps.append(trainer.state.step)
        read_records(trainer, monitor)

    with mock.patch.object(loop.Trainer, "_read_records", record_read):
        metrics = train_tiny(tmp_path, "twin", "train.batch_size=100", "model.autoint.layers=1")
    assert read_steps == [1, *range(20, metrics["steps"], 20), metrics["steps"]]
    assert [step for step, _ in metrics["curves"]["hit_rates"]["twin"]][:2] == [1, 33]
    expected = {"Attention kernel: numba.", "Search kernel: numba.", "AutoInt kernel: torch."}
    assert expected <= set(caplog.messages)


def test_learning_rates_decay_linearly_and_follow_more_epochs_on_resume(tmp_path, monkeypatch):
    record_step, epochs, rates = loop.Trainer._record_step, [], []

    def record_rates(trainer, step, loss):
        epochs.append(trainer._get_fractional_epoch())
        rates.append(sorted({group["lr"] for group in trainer.optimizer.param_groups}))
        record_step(trainer, step, loss)

    monkeypatch.setattr(loop.Trainer, "_record_step", record_rates)
    for epoch_count in 1, 2:
        settings = f"train={{epochs: {epoch_count}, lr: 0.01, table_lr: 0.1, batch_size: 1024}}"
        train_tiny(tmp_path, "autoint", settings, resume=True)
    assert epochs[0] == 0 and 1 in epochs
    factors = [1 - epoch / (1 if epoch < 1 else 2) for epoch in epochs]
    torch.testing.assert_close(rates, [[0.01 * factor, 0.1 * factor] for factor in factors])


def test_inverse_schedule_decays_dense_layers_only_and_gauc_selects_the_checkpoint(
    tmp_path, monkeypatch
):
    rates, gaucs = [], iter([0.5, 0.7, 0.6, 0.65, 0.9])

    def compute_metrics(database):
        return compute_binary_metrics(database) | {"gauc": next(gaucs, 0.5)}

    def record_rates(trainer):
        rates.append([group["lr"] for group in trainer.optimizer.param_groups[:2]])
        validate(trainer)

    validate = loop.Trainer._validate
    monkeypatch.setattr(loop.Trainer, "_validate", record_rates)
    monkeypatch.setattr(predictions, "compute_binary_metrics", compute_metrics)
    settings = "train={epochs: 9, lr: 0.01, table_lr: 0.1, batch_size: 2048, patience: 2}"
    options = "train={schedule: inverse, stopping_metric: gauc}"
    metrics = train_tiny(tmp_path, "short_term", settings, options)
    torch.testing.assert_close(rates, [[0.01 / (1 + 4 * epoch), 0.1] for epoch in (1, 2, 3, 4)])
    assert metrics["best_step"] == metrics["curves"]["validations"][1]["step"]
    assert metrics["test"]["click"]["baseline"]["metric"] == "gauc"


@pytest.mark.slow
def test_compile_covers_dense_layers_only_and_matches_eager(tmp_path):
    operators = set()

    def record_graph(graph, _):
        operators.update(
            getattr(node.target, "__name__", node.target) for node in graph.graph.nodes
        )
        return graph

    settings = (
        "twin",
        "model={adaf2m2: true, interests: {recent: null, bst: {kind: bst, heads: 2}}}",
        "train.batch_size=2048",
    )
    train_tiny(tmp_path / "eager", *settings)
    with torch.compiler.set_stance(force_backend=record_graph):
        train_tiny(tmp_path / "compiled", *settings, "train.compile=true")
    assert {"linear", "layer_norm", "sigmoid"} <= operators
    assert not any("lookup" in name or "embedding_bag" in name for name in operators)
    weights = [load_final_weights(tmp_path / name) for name in ("compiled", "eager")]
    torch.testing.assert_close(*weights, rtol=0, atol=5e-3)
