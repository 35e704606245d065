"""Compiles what each operation would launch on a GPU, with the same specialization."""

from types import SimpleNamespace

import pytest
import torch

from tests.ops import triton_cases
from tests.ops.search_cases import make_case
from tests.runs import mark_slow
from torchrec_ext.ops import triton as dispatch
from torchrec_ext.ops.search import search

triton = pytest.importorskip("triton")

# The shared memory that a thread block may use, by compute capability.
SHARED_BYTES = {80: 163 * 1024, 90: 227 * 1024, 100: 227 * 1024}


@pytest.fixture
def compiled_kernels(monkeypatch, capability):
    """Turns each launch into a compilation for ``capability``, and collects the results."""
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    run, kernels = triton.JITFunction.run, []

    def compile_kernel(function, *args, warmup, **kwargs):
        kernels.append(run(function, *args, warmup=True, **kwargs))
        assert f".target sm_{capability}" in kernels[-1].asm["ptx"]
        assert kernels[-1].metadata.shared <= SHARED_BYTES[capability]

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_kernel)
    monkeypatch.setattr(dispatch, "supports_device", lambda *_: True)
    monkeypatch.setattr("torchrec_ext.ops.triton.search._check_devices", lambda *_: None)
    return kernels


@pytest.mark.parametrize("capability", [90, *mark_slow(80, 100)])
def test_attention_and_interaction_compile(compiled_kernels):
    triton_cases.compute_target_attention("cpu", torch.bfloat16, [20], [2], 8, 16, True)
    triton_cases.compute_self_attention("cpu", torch.bfloat16, [5], 2, 8)
    triton_cases.compute_interaction("cpu", torch.bfloat16, 2, 39, 16, 2, 16, False)
    expected = ["attend_forward", "attend_backward"] * 2 + ["_interact"] * 2
    assert [kernel.name for kernel in compiled_kernels] == expected


@pytest.mark.parametrize(
    ("capability", "candidates", "dtype"),
    [(90, 1, torch.float16), pytest.param(80, 500, torch.bfloat16, marks=pytest.mark.slow)],
)
def test_search_compiles_to_vector_loads_without_tf32(compiled_kernels, candidates, dtype):
    case = make_case([200], [candidates], dtype=dtype, extra_columns=8, extra_rows=3)
    search(**case, backend="triton")
    assert len(compiled_kernels) == 3
    assert not any("tf32" in kernel.asm["ptx"] for kernel in compiled_kernels)
    assert any("ld.global.v4.b32" in kernel.asm["ptx"] for kernel in compiled_kernels)
