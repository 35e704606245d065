import threading
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.runs import build_tiny_config
from torchrec_ext.data.batches import Batches
from torchrec_ext.data.prepare import prepare
from torchrec_ext.training import prefetch

CONTEXT = SimpleNamespace(device=torch.device("cpu"), local_size=1)


def test_steps_keep_their_order_when_threads_finish_out_of_order(monkeypatch):
    monkeypatch.setattr(prefetch, "_choose_thread_count", lambda _: 2)
    is_loaded = [threading.Event() for _ in range(6)]

    def load(index):
        # Each even step waits for its successor, which another thread must load.
        assert index % 2 or is_loaded[index + 1].wait(timeout=30)
        is_loaded[index].set()
        return index

    with prefetch.prefetch_steps([partial(load, i) for i in range(6)], CONTEXT) as steps:
        assert list(steps) == list(range(6))


def test_threads_assemble_the_same_batches_as_the_main_thread(monkeypatch):
    monkeypatch.setattr(prefetch, "_choose_thread_count", lambda _: 4)
    batches = Batches(
        prepare(build_tiny_config("dmt").data), "train", 64, shuffle_seed=0, bias=True
    )

    def get_tensors(step):
        batch = step.batch
        ids = [features.values() for features in (batch.fields, batch.items, batch.bias)]
        return [*ids, batch.numbers, batch.time_gaps, batch.labels]

    with prefetch.prefetch_steps(batches.plan_steps(), CONTEXT) as steps:
        actual = list(map(get_tensors, steps))
    torch.testing.assert_close(actual, list(map(get_tensors, batches.iterate())), rtol=0, atol=0)


def test_read_ahead_is_bounded_and_an_error_surfaces_at_its_step():
    started = []

    def load(index):
        started.append(index)
        if index == 2:
            raise OSError("unreadable batch")
        return index

    with prefetch.prefetch_steps([partial(load, i) for i in range(100)], CONTEXT) as steps:
        assert [next(steps), next(steps)] == [0, 1]
        with pytest.raises(OSError, match="unreadable batch"):
            next(steps)
    assert max(started) <= 3
    assert not any(thread.name.startswith("batch-loader") for thread in threading.enumerate())
