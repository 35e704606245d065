"""The prefilter must select exactly what the general CPU kernel selects."""

from unittest import mock

import numba
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops.search_cases import make_case
from torchrec_ext.ops.cpu import search_estimates, search_prefilter
from torchrec_ext.ops.cpu.search_estimates import CHUNK, GROUP
from torchrec_ext.ops.search import search

pytestmark = pytest.mark.skipif(not search_prefilter.IS_SUPPORTED, reason="needs AVX2")


# Python can't call a `jit_helper`.
@numba.njit
def quantize_query(query, steps, key_norm, member, out):
    return search_estimates.quantize_query(query, steps, key_norm, member, out)


@numba.njit
def compute_maxima(queries, tiles, maxima):
    search_estimates.compute_maxima(queries, tiles, maxima)


def make_real_case(lengths=(3300,), candidates=(70,), seed=0, **options):
    case = make_case(list(lengths), list(candidates), items=3000, seed=seed, **options)
    generator = torch.Generator().manual_seed(seed)
    for name in {"queries", "keys", "bias", "extra_keys"} & case.keys():
        case[name].normal_(generator=generator)
    return case


def compare_kernels(case):
    """Asserts equal selections, and returns the fraction of candidates that were prefiltered."""
    flags, kernel = [], search_prefilter.search_blocks

    def record_flags(*arguments):
        flags.append(kernel(*arguments))
        return flags[-1]

    with mock.patch.object(search_prefilter, "search_blocks", record_flags):
        actual = search(**case)
    with mock.patch.object(search_prefilter, "_MIN_CANDIDATES", np.inf):
        assert torch.equal(actual, search(**case))
    return np.concatenate(flags).mean()


@settings(max_examples=30)
@given(
    st.fixed_dictionaries(
        {
            "lengths": st.tuples(st.integers(2048, 2600), st.sampled_from([0, 300, 2049])),
            "candidates": st.tuples(st.integers(64, 70), st.sampled_from([0, 3, 65])),
            "heads": st.integers(1, 5),
            "head_dim": st.sampled_from([1, 3, 16, 21]),
            "top_k": st.integers(1, 64),
            "bias": st.booleans(),
            "extra_columns": st.sampled_from([0, 8]),
            "extra_rows": st.sampled_from([None, 3, 3000]),
            "seed": st.integers(0, 1000),
        }
    )
)
def test_prefilter_matches_the_general_kernel(options):
    counts = options["candidates"]
    suitable_count = counts[0] + counts[1] * (options["lengths"][1] > 2048 and counts[1] >= 64)
    assert compare_kernels(make_real_case(**options)) == suitable_count / sum(counts)


@settings(max_examples=60)
@given(
    st.integers(0, 1000),
    st.integers(1, 33),
    st.sampled_from(["normal", "heavy tails", "signs", "unequal columns"]),
)
def test_estimates_are_within_their_error_bound(seed, width, kind):
    generator = np.random.default_rng(seed)
    keys, queries = (generator.standard_normal((count, width), np.float32) for count in (4, CHUNK))
    if kind == "heavy tails":
        keys, queries = keys**5, queries**5
    elif kind == "signs":
        keys, queries = np.sign(keys), np.sign(queries)
    elif kind == "unequal columns":
        keys *= 10 ** generator.uniform(-6, 6, width)
    # Parallel vectors give the largest estimates. Each group repeats one key.
    queries[:4] = keys
    tiles = np.ascontiguousarray(keys.repeat(GROUP, axis=0).T[None])
    key_bytes, steps = np.empty((1, -(-width // 2), len(tiles[0, 0])), np.int32), np.empty(width)
    key_norm = search_estimates.quantize_keys(tiles, key_bytes, steps)
    query_bytes, maxima = (np.empty((n, CHUNK), np.int16) for n in (1 + key_bytes.shape[1], 4))
    units, errors = np.array(
        [quantize_query(q, steps, key_norm, i, query_bytes) for i, q in enumerate(queries)]
    ).T
    compute_maxima(query_bytes, key_bytes, maxima)
    assert (abs(maxima - keys.astype(float) @ queries.T / units) <= errors).all()


def test_agreeing_heads_are_searched_to_the_full_depth():
    case = make_real_case(bias=False, heads=4, head_dim=16)
    case["queries"][:] = case["queries"][:, :1].clone()
    case["keys"][:] = case["keys"][:, :16].repeat(1, 4)
    assert compare_kernels(case) == 1


def test_tied_scores_match_the_reference():
    case = make_case([3300], [64], head_dim=4, max_value=3)
    assert compare_kernels(case) == 1
    assert torch.equal(search(**case), search(**case, backend="reference"))


def test_differences_below_the_quantization_step_are_resolved():
    case = make_real_case(bias=False, top_k=20)
    case["keys"] = case["keys"][:60].repeat(50, 1) + 1e-4 * torch.randn(3000, 64)
    assert compare_kernels(case) == 1


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30, 1e6])
def test_extreme_key_falls_back_to_the_general_kernel(value):
    case = make_real_case()
    case["keys"][case["key_rows"][5]] = value
    assert compare_kernels(case) == 0


def test_non_finite_query_falls_back_to_the_general_kernel():
    case = make_real_case()
    case["queries"][-1] = torch.nan
    assert compare_kernels(case) < 1


@pytest.mark.parametrize("name", ["key_rows", "bias_rows"])
def test_out_of_range_row_is_rejected(name):
    case = make_real_case()
    case[name][2000] = 3000
    with pytest.raises(ValueError, match="out of range"):
        search(**case)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_keys_match_the_general_kernel(dtype):
    assert compare_kernels(make_real_case(dtype=dtype)) == 1
