import os
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.ranks import run_ranks
from tests.runs import build_tiny_config, load_final_weights, read_metrics, train_tiny
from torchrec_ext.data.prepare import prepare
from torchrec_ext.distributed import checkpoints
from torchrec_ext.errors import Preempted
from torchrec_ext.training import loop

# Dropout and masks draw random numbers, and step 16 is partway through a key refresh period.
SETTINGS = (
    "twin",
    "model={adaf2m2: true, mlp: {dropout: 0.2}, interests: {twin: {top_k: 16}}}",
    "train={epochs: 2, validations_per_epoch: 3, patience: 9}",
    "sharding={twin_keys: {sharding: row_wise}}",
)


def train_until(out, last_step=None, signal_number=signal.SIGTERM):
    """Resumes training, and signals the last rank at a step. Returns the rows trained on."""
    record_step, rows = loop.Trainer._record_step, []

    def record_and_signal(trainer, step, loss):
        record_step(trainer, step, loss)
        rows.extend(step.rows)
        if trainer.state.step == last_step and dist.get_rank() + 1 == dist.get_world_size():
            os.kill(os.getpid(), signal_number)

    loop.Trainer._record_step = record_and_signal
    try:
        train_tiny(out, *SETTINGS, resume=True)
    except Preempted:
        saved_step = int(checkpoints.Checkpoints(out / "checkpoints").latest.name.split("-")[2])
        assert saved_step - last_step in (0, 1)
    else:
        assert last_step is None
    return rows


def kill_while_saving(out):
    # The shards are written by then, but the manifest isn't.
    checkpoints.write_json = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    train_until(out)


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    uninterrupted, interrupted = tmp_path / "uninterrupted", tmp_path / "interrupted"
    run_ranks(train_until, 2, uninterrupted)
    exit_errors = (
        torch.multiprocessing.ProcessExitedException,
        torch.multiprocessing.ProcessRaisedException,
    )
    for arguments in (
        (train_until, 2, interrupted, 14, signal.SIGKILL),
        (kill_while_saving, 2, interrupted),
    ):
        with pytest.raises(exit_errors):
            run_ranks(*arguments)
    run_ranks(train_until, 2, interrupted, 25)
    run_ranks(train_until, 2, interrupted)
    torch.testing.assert_close(
        load_final_weights(interrupted), load_final_weights(uninterrupted), rtol=0, atol=0
    )
    assert read_metrics(interrupted)["test"] == read_metrics(uninterrupted)["test"]


def test_resuming_on_2_then_1_then_3_ranks_skips_and_repeats_no_row(tmp_path):
    parts = [
        run_ranks(train_until, *args)
        for args in ((2, tmp_path, 5), (1, tmp_path, 21), (3, tmp_path))
    ]
    rows, counts = np.unique(
        [row for part in parts for rank in part for row in rank], return_counts=True
    )
    assert (
        rows.tolist() == prepare(build_tiny_config(*SETTINGS).data).get_split("train")[0].tolist()
    )
    assert set(counts) == {2}
    assert len(read_metrics(tmp_path)["curves"]["validations"]) == 6
