"""The Triton kernels against float64 PyTorch: on a GPU, or else in Triton's interpreter."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.triton_cases import (
    compute_interaction,
    compute_self_attention,
    compute_target_attention,
)
from torchrec_ext.ops import cache_tags

pytest.importorskip("triton")

HAS_GPU = torch.cuda.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
# The interpreter has no bfloat16 arithmetic.
each_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=needs_gpu)], ids=str
)
RELATIVE_ERRORS = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


@pytest.fixture(scope="module")
def assert_matches_float64(run_triton):
    def check(function, dtype, *case, tolerance=1):
        results = run_triton(function, dtype, *case)
        for actual, expected in zip(results, function("cpu", torch.float64, *case), strict=True):
            assert actual.shape == expected.shape
            limit = tolerance * RELATIVE_ERRORS[dtype] * (expected.norm() + 1)
            assert (actual - expected).norm() <= limit
        return results

    return check


@each_dtype
@pytest.mark.parametrize(
    "case",
    [
        ([100, 0, 1, 33], None, 4, 64, False),
        ([20, 0, 70, 5], [3, 2, 0, 9], 8, 64, True),
        ([70], [20], 3, 21, False),
        ([40, 3], None, 5, 100, True),
        ([19, 40], [2, 1], 2, 256, True),
        ([5], None, 1, 300, True),
        ([0, 0], None, 4, 64, False),
        ([], [], 8, 64, True),
    ],
    ids=["twin", "bst", "split", "wide", "widest", "too-wide", "no-tokens", "no-requests"],
)
def test_target_attention(assert_matches_float64, dtype, case):
    assert_matches_float64(compute_target_attention, dtype, *case)


@each_dtype
@pytest.mark.parametrize(
    "case",
    [([33, 0, 1, 70], 2, 8), ([50, 10], 2, 20), ([150], 1, 3), ([40], 1, 64), ([20], 1, 256)],
    ids=["bst", "dmt", "split", "wide", "widest"],
)
def test_self_attention(assert_matches_float64, dtype, case):
    assert_matches_float64(compute_self_attention, dtype, *case)


@settings(max_examples=30 if HAS_GPU else 5)
@given(st.lists(st.tuples(st.integers(0, 70), st.integers(0, 5)), max_size=3))
def test_attention_on_any_lengths(assert_matches_float64, requests):
    lengths, candidates = [length for length, _ in requests], [count for _, count in requests]
    assert_matches_float64(
        compute_target_attention, torch.float32, lengths, candidates, 8, 64, True
    )
    assert_matches_float64(compute_self_attention, torch.float32, lengths, 2, 8)


def test_nan_stays_in_its_sequence(run_triton):
    case = compute_self_attention, torch.float32, [40, 3, 20], 2, 8
    for actual, expected in zip(run_triton(*case, 40), run_triton(*case), strict=True):
        assert actual[:40].isnan().all()
        assert torch.equal(actual[40:], expected[40:])


@each_dtype
@pytest.mark.parametrize(
    "case",
    [
        (9, 39, 16, 2, 32, False),
        (5, 39, 16, 2, 32, True),
        (6, 7, 12, 3, 5, True),
        (3, 64, 64, 1, 64, True),
        (2, 70, 8, 1, 8, False),
        (0, 39, 16, 2, 32, False),
    ],
    ids=["paper", "official", "odd-sizes", "largest", "too-many-fields", "no-samples"],
)
def test_interaction(assert_matches_float64, dtype, case):
    # Rounding moves a few ReLU inputs across zero, which changes their gradients entirely.
    assert_matches_float64(compute_interaction, dtype, *case, tolerance=10)


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["target", "self", "interaction"])
def test_large_batches_are_reproducible(assert_matches_float64, run_triton, dtype, name):
    lengths, candidates = torch.randint(150, (700,)).tolist(), torch.randint(5, (700,)).tolist()
    function, *case = {
        "target": (compute_target_attention, lengths, candidates, 8, 64, True),
        "self": (compute_self_attention, lengths, 2, 8),
        "interaction": (compute_interaction, 1500, 39, 64, 2, 32, True),
    }[name]
    # Among so many ReLU inputs, even float32 rounds some across zero.
    tolerance = {torch.float32: 300}.get(dtype, 5) if name == "interaction" else 1
    first = assert_matches_float64(function, dtype, *case, tolerance=tolerance)
    for _ in range(5):
        torch.testing.assert_close(run_triton(function, dtype, *case), first, rtol=0, atol=0)


def find_expired(device, table, rows, hashes, *arguments):
    tensors = (tensor.to(device) for tensor in (table, rows, hashes))
    return cache_tags.find_expired(*tensors, *arguments).cpu()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("tick", "first_row"), [(5000, 0), (2**40, 77)])
def test_tag_check(run_triton, dtype, tick, first_row):
    table, hashes = torch.randn(300, 24).to(dtype), torch.randint(-(2**62), 2**62, (300,))
    tags = cache_tags.make_tags(torch.arange(300) + first_row, hashes, tick)
    table[:, -cache_tags.TAG_COLUMNS :] = cache_tags.encode_tags(tags)
    indices, later = torch.randint(300, (1200,)), tick + cache_tags.TICKS_PER_PERIOD // 4
    rows, hashes = indices + first_row, hashes[indices] + (torch.rand(1200) < 0.2)
    (expected,) = (tags[indices] != cache_tags.make_tags(rows, hashes, later)).nonzero().T
    assert 300 < len(expected) < 700
    assert torch.equal(run_triton(find_expired, table, rows, hashes, later, first_row), expected)
