"""The parity tests. `python -m benchmarks.gpu` runs them, and supplies `device` and `tiny`."""

import pytest
import torch

from benchmarks.gpu.layers import LAYERS, make_training_step
from benchmarks.gpu.workloads import TAG_COLUMNS, draw_heavy_tailed_lengths, draw_search_inputs
from torchrec_ext.ops.search import search

CPU = torch.device("cpu")
backends = pytest.mark.parametrize("backend", ["torch", "triton"])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def full_size(tiny):
    if tiny:
        pytest.skip("needs the full sizes")


def move_inputs(inputs, device):
    return {name: x.to(device) if torch.is_tensor(x) else x for name, x in inputs.items()}


def assert_matches_reference(inputs, backend, runs=1):
    expected = search(**move_inputs(inputs, CPU), backend="reference")
    for _ in range(runs):
        assert torch.equal(search(**inputs, backend=backend).cpu(), expected)


@backends
@pytest.mark.parametrize(
    ("lengths", "candidates", "options"),
    [
        ([0, 1, 100, 101, 300], [1, 1, 1, 1, 1], {}),
        ([70, 9], [3, 0], {"heads": 5, "head_dim": 21, "top_k": 8, "dtype": torch.bfloat16}),
        ([200], [1], {"heads": 3, "head_dim": 3, "top_k": 1, "dtype": torch.float32}),
        ([150], [9], {"heads": 1, "top_k": 7, "items": 3, "bias": False}),
        ([0], [2], {}),
    ],
    ids=["short", "odd-widths", "top-1", "repeated-items", "no-events"],
)
def test_search_edge_cases(device, backend, lengths, candidates, options):
    inputs = draw_search_inputs(lengths, candidates, device, max_value=8, **options)
    assert_matches_reference(inputs, backend)


@backends
@pytest.mark.parametrize("candidates", [1, 4])
def test_search_keeps_float32_where_tf32_is_allowed(request, device, backend, candidates):
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    inputs = draw_search_inputs(
        [200], [candidates], device, top_k=9, max_value=2, dtype=torch.float32
    )
    inputs["keys"] += 2**14
    assert_matches_reference(inputs, backend)


@backends
def test_search_ranks_non_finite_scores(device, backend):
    inputs = draw_search_inputs([90], [2], device, top_k=60, items=20, skew=1, max_value=8)
    inputs["keys"][:8, 0], inputs["keys"][8:12, 20] = torch.nan, torch.inf
    assert_matches_reference(inputs, backend)


@backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", ["many", "shared", "mixed", "ties", "largest-k"])
def test_search_at_scale(full_size, device, backend, dtype, shape):
    lengths, candidates, options = {
        "many": (draw_heavy_tailed_lengths(2000, 500, 100_000), [1] * 2000, {}),
        "shared": ([10_000], [500], {}),
        "mixed": (
            draw_heavy_tailed_lengths(100, 1000, 100_000),
            draw_heavy_tailed_lengths(100, 2, 40),
            {},
        ),
        "ties": ([100_000, 5000], [1, 3], {"items": 3, "bias": False}),
        "largest-k": ([30_000, 1025], [2, 1], {"top_k": 1024}),
    }[shape]
    inputs = draw_search_inputs(lengths, candidates, device, max_value=8, dtype=dtype, **options)
    # A race between threads would show as runs that differ.
    assert_matches_reference(inputs, backend, runs=20)


@backends
@pytest.mark.parametrize("candidates", [1, 8])
def test_search_reads_recomputed_keys(full_size, device, backend, candidates):
    inputs = draw_search_inputs([10_000, 50, 700], [candidates] * 3, device, max_value=8)
    inputs["keys"], recomputed = inputs["keys"].split([4000, 1000])
    inputs["extra_keys"] = recomputed[:, :-TAG_COLUMNS].float()
    assert_matches_reference(inputs, backend, runs=20)


@backends
@pytest.mark.parametrize("head_dim", [16, 21])
@pytest.mark.parametrize("candidates", [1, 8])
def test_search_on_inexact_scores(full_size, device, backend, head_dim, candidates):
    inputs = draw_search_inputs([10_000] * 32, [candidates] * 32, device, head_dim=head_dim)
    expected = search(**move_inputs(inputs, CPU), backend="reference")
    # Rounding may swap two nearly equal scores, but seldom at the edge of a selection.
    assert (search(**inputs, backend=backend).cpu() != expected).any(1).sum() <= 2


@backends
def test_search_reads_past_two_billion_elements(full_size, device, backend):
    inputs = draw_search_inputs([3000], [2], device, max_value=8)
    expected = search(**inputs, backend="reference")
    keys = inputs["keys"]
    skipped = 2**31 // keys.shape[1] + 1
    inputs["keys"] = keys.new_zeros(skipped + len(keys), keys.shape[1])
    inputs["keys"][skipped:] = keys
    inputs["key_rows"] += skipped
    assert torch.equal(search(**inputs, backend=backend), expected)


def test_triton_search_never_synchronizes(request, full_size, device):
    inputs = draw_search_inputs([3000, 50], [2, 1], device)
    request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
    torch.cuda.set_sync_debug_mode("error")
    search(**inputs, backend="triton")


def compute_actual_and_expected(name, device, tiny, autocast=None):
    rows = 16 if tiny else 128
    results = make_training_step(name, rows, device, autocast=autocast)()
    expected = make_training_step(name, rows, CPU, torch.float64)()
    return ([x.detach().cpu().double().flatten() for x in side] for side in (results, expected))


def compute_relative_error(result, expected):
    return float((result - expected).norm() / (expected.norm() + 1e-9))


@pytest.mark.parametrize("name", LAYERS)
def test_layer_matches_float64(device, tiny, name):
    results, expected = compute_actual_and_expected(name, device, tiny)
    assert compute_relative_error(results[0], expected[0]) < 1e-4
    # Rounding can move a ReLU's input across zero, and one such input changes a gradient by 1%.
    for gradient, expected_gradient in zip(results[1:], expected[1:], strict=True):
        assert compute_relative_error(gradient, expected_gradient) < 3e-2


@pytest.mark.parametrize(
    ("autocast", "limit"), [(torch.float16, 0.01), (torch.bfloat16, 0.04)], ids=str
)
@pytest.mark.parametrize("name", LAYERS)
def test_layer_under_autocast(device, tiny, name, autocast, limit):
    results, expected = compute_actual_and_expected(name, device, tiny, autocast)
    assert compute_relative_error(results[0], expected[0]) < limit
    # In 16 bits a small gradient can be mostly rounding, so they are judged together.
    assert compute_relative_error(torch.cat(results[1:]), torch.cat(expected[1:])) < 5 * limit
