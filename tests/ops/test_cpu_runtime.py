"""The Numba kernels in forked processes, on old CPUs and without a cache directory."""

import os
import subprocess
import sys

from torchrec_ext.ops.cpu.jit import jit_kernel

SCRIPT = """
import os, signal, sys
import numpy as np, torch
import torchrec_ext.modules.layers.autoint, torchrec_ext.modules.layers.bst, torchrec_ext.ops.search
# torch._dynamo imports Triton itself.
assert not [name for name in sys.modules if name.startswith(("numba", "torchrec_ext.ops.triton."))]

from numba import prange
from torchrec_ext.ops.cpu import simd
from torchrec_ext.ops.cpu.jit import jit_kernel, sync_thread_count, to_numpy

@jit_kernel(parallel=True)
def convert_values(source, target):
    for block in prange(len(source) // simd.LANES):
        simd.store(target, block * simd.LANES, simd.load(source, block * simd.LANES))

def check_conversion():
    values = torch.arange(-2**15, 2**15).short().view(torch.float16)
    converted = torch.empty(2**16)
    sync_thread_count()
    convert_values(to_numpy(values), to_numpy(converted))
    np.testing.assert_array_equal(converted, values.float())

torch.set_num_threads(2)
check_conversion()
if (child := os.fork()) == 0:
    signal.alarm(60)
    check_conversion()
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
check_conversion()
"""


def test_kernels_load_lazily_and_run_after_fork_on_a_cpu_without_f16c():
    environment = os.environ | {"NUMBA_CPU_NAME": "generic"}
    subprocess.run([sys.executable, "-c", SCRIPT], check=True, env=environment, timeout=120)


def test_kernel_compiles_where_numba_has_no_cache_directory():
    # Numba raises the same error for a function without a source file as for a read-only one.
    assert jit_kernel(eval("lambda x: x + 1"))(1) == 2
