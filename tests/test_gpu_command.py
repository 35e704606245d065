import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

# As on a bare GPU machine: the ops take their CUDA paths, and little else can be imported.
COMMAND = """
import runpy, sys, torch
sys.modules.update(dict.fromkeys(["numba", "hypothesis", "torchrec", "fbgemm_gpu", "pydantic"]))
torch.Tensor.is_cpu = property(lambda self: False)
runpy.run_module("benchmarks.gpu", run_name="__main__")
"""


@pytest.mark.slow
def test_the_gpu_command_runs_on_a_bare_machine():
    command = sys.executable, "-c", COMMAND, "--device", "cpu", "--tiny"
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for expected in " passed", "Copy bandwidth", "target-attention":
        assert expected in done.stdout
