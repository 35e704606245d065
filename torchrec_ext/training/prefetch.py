"""Loading batches on background threads."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import torch

from torchrec_ext.data.batches import Step
from torchrec_ext.training.context import DistributedContext

_MAX_THREAD_COUNT = 8


@contextmanager
def prefetch_steps(
    loaders: Iterable[Callable[[], Step]], context: DistributedContext
) -> Iterator[Iterator[Step]]:
    """Calls ``loaders`` ahead of their use, and yields an iterator over the steps in order.

    For a CUDA device, the batches are in pinned memory. A loader's exception is raised by the
    iterator, at that loader's step.
    """
    device, thread_count = context.device, _choose_thread_count(context)

    def load_step(loader: Callable[[], Step]) -> Step:
        step = loader()
        if device.type != "cuda":
            return step
        # A new thread's current device is GPU 0, on which pinning would create a CUDA context.
        torch.cuda.set_device(device)
        return replace(step, batch=step.batch.pin_memory())

    def iterate_steps() -> Iterator[Step]:
        pending: deque[Future[Step]] = deque()
        for loader in loaders:
            pending.append(executor.submit(load_step, loader))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    # Assembly releases the GIL, and worker processes would have to copy every batch once more.
    executor = ThreadPoolExecutor(thread_count, thread_name_prefix="batch-loader")
    try:
        yield iterate_steps()
    finally:
        executor.shutdown(cancel_futures=True)


def _choose_thread_count(context: DistributedContext) -> int:
    if context.device.type == "cpu":
        return 1  # The step itself needs the cores.
    cores_per_rank = len(os.sched_getaffinity(0)) // context.local_size
    return max(1, min(cores_per_rank - 1, _MAX_THREAD_COUNT))
