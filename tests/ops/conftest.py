import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from torchrec_ext.ops import triton


def force_triton_paths():
    triton.supports_device = lambda *_: True
    # Fills new tensors with NaN, which exposes any row that a kernel doesn't write.
    torch.use_deterministic_algorithms(True)


@pytest.fixture(scope="session")
def interpreter():
    """A process that takes the Triton paths on CPU, which it chooses before importing Triton."""
    spawn = multiprocessing.get_context("spawn")
    setting = "TRITON_INTERPRET", "1"
    with ProcessPoolExecutor(1, spawn, initializer=os.putenv, initargs=setting) as worker:
        worker.submit(force_triton_paths).result()
        yield lambda function, *args, **kwargs: worker.submit(function, *args, **kwargs).result()


@pytest.fixture(scope="session")
def run_triton(request):
    """Calls ``function(device, *args)`` on a GPU if there is one, or else in the interpreter."""
    if torch.cuda.is_available():
        return lambda function, *args: function("cuda", *args)
    interpreter = request.getfixturevalue("interpreter")
    return lambda function, *args: interpreter(function, "cpu", *args)
