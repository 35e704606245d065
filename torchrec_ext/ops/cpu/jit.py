"""Compilation, argument conversion and threading for the Numba kernels.

Data preparation uses `jit_kernel` without PyTorch, so only the functions that need it import it.
"""

import ctypes
import functools
import os
import threading
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numba
import numpy as np

if TYPE_CHECKING:
    from torch import Tensor

_OMP_PAUSE_HARD = 2
_workqueue_lock = threading.Lock()
# Whether this process was forked after Numba had started its threads.
_must_run_serially = False


def jit_kernel(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Compiles a function with Numba, and caches the machine code if a directory is writable."""
    if function is None:
        return functools.partial(jit_kernel, **options)
    compiler = functools.partial(numba.njit, nogil=True, error_model="numpy", **options)
    try:
        compiled = compiler(cache=True)(function)
    except RuntimeError:  # Neither the package nor the user's cache directory is writable.
        compiled = compiler()(function)
    if not options.get("parallel"):
        return compiled
    serial = jit_kernel(_copy_function(function, "_serial"), **options | {"parallel": False})

    def run_kernel(*arguments: Any) -> Any:
        # Numba terminates a forked process that enters its parent's OpenMP runtime.
        if _must_run_serially:
            return serial(*arguments)
        numba.get_num_threads()  # Selects the threading layer on first use.
        if numba.threading_layer() != "workqueue":
            return compiled(*arguments)
        # This layer aborts the process if two threads run parallel loops at once.
        with _workqueue_lock:
            return compiled(*arguments)

    return run_kernel


# For inner functions that allocate nothing, which can then skip reference counting.
jit_helper = jit_kernel(_nrt=False, no_cpython_wrapper=True)


def to_numpy(tensor: "Tensor") -> np.ndarray:
    """The tensor as a C-ordered array, sharing its memory if it is contiguous."""
    import torch

    # Numba has no 16-bit floats, so they are passed as integers. See `simd.load`.
    storage_dtypes = {torch.float16: torch.uint16, torch.bfloat16: torch.int16}
    tensor = (tensor.detach() if tensor.requires_grad else tensor).contiguous()
    if tensor.dtype in storage_dtypes:
        tensor = tensor.view(storage_dtypes[tensor.dtype])
    return tensor.numpy()


def sync_thread_count() -> int:
    """Gives Numba's next parallel loop PyTorch's thread count, and returns that count."""
    import torch

    if _must_run_serially:
        return 1
    torch_count = torch.get_num_threads()
    count = min(torch_count, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(count)
    # Numba's initialization resets the OpenMP runtime that both libraries share to all cores.
    if torch.get_num_threads() != torch_count:
        torch.set_num_threads(torch_count)
    return count


def partition_work(cumulative_cost: np.ndarray) -> np.ndarray:
    """Divides tasks into one range of about equal cost per thread. Returns the ranges' offsets.

    Args:
        cumulative_cost: ``[tasks + 1]``, non-decreasing from 0.
    """
    count = sync_thread_count()
    offsets = cumulative_cost.searchsorted(np.arange(count + 1) * cumulative_cost[-1] // count)
    offsets[-1] = len(cumulative_cost) - 1
    return offsets


def check_offsets(name: str, offsets: np.ndarray, row_count: int, is_padded: bool = False) -> None:
    """Raises unless ``offsets`` span ``row_count`` rows, since kernels don't check bounds."""
    is_sorted = offsets[0] == 0 and (offsets[:-1] <= offsets[1:]).all()
    if not is_sorted or (offsets[-1] > row_count if is_padded else offsets[-1] != row_count):
        raise ValueError(
            f"{name} must be non-decreasing from 0 to {'at most ' * is_padded}{row_count}; "
            f"got {np.array2string(offsets, separator=', ', threshold=8)}"
        )


def _copy_function(function: Any, suffix: str) -> Callable[..., Any]:
    """Numba's cache ignores compiler options, so each variant needs its own qualified name."""
    copy = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__qualname__ = function.__qualname__ + suffix
    return copy


def _stop_openmp_threads() -> None:
    """A child inherits no threads, so PyTorch would wait forever for its parent's thread pool."""
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_HARD)


def _disable_inherited_threading() -> None:
    global _must_run_serially
    try:
        numba.threading_layer()
    except ValueError:  # The parent hasn't started one, so this process can.
        return
    _must_run_serially = True


os.register_at_fork(before=_stop_openmp_threads, after_in_child=_disable_inherited_threading)
