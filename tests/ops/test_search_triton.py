import sys

import pytest
import torch
from hypothesis import given, settings

from tests.ops.search_cases import draw_case, make_case
from torchrec_ext.ops.search import search

pytest.importorskip("triton")


@pytest.fixture(scope="module")
def run_interpreted(interpreter):
    return lambda case: interpreter(search, **case, backend="triton")


@settings(max_examples=20)
@given(draw_case(max_length=500, max_candidates=5, max_top_k=20))
def test_matches_the_reference(run_interpreted, case):
    assert torch.equal(run_interpreted(case), search(**case, backend="reference"))


@pytest.mark.parametrize(
    "case",
    [
        make_case([2500, 0, 100, 101], [1, 1, 1, 1], dtype=torch.float16, extra_columns=8),
        make_case([40, 9], [19, 0], 2, 21, top_k=8, dtype=torch.bfloat16, items=5),
        make_case([6000], [1], 1, 3, top_k=64, items=5000, max_value=100),
        make_case([0] * 5 + [300, 20], [0] * 5 + [1, 1], 5, 2, top_k=16, max_value=0),
        make_case([1100], [1], 2, 2, top_k=1024),
    ],
    ids=["default", "shared", "long", "all-tied", "largest-k"],
)
def test_each_tiling_matches_reference(run_interpreted, case):
    assert torch.equal(run_interpreted(case), search(**case, backend="reference"))


def test_monotonic_scores(run_interpreted):
    case = make_case([4000], [2], 1, 1, top_k=16, bias=False)
    case["keys"], case["key_rows"] = torch.arange(4000.0)[:, None], torch.arange(4000)
    case["queries"] = torch.tensor([-1.0, 1.0]).view(2, 1, 1)
    assert run_interpreted(case).tolist() == [list(range(16)), list(range(3984, 4000))]


@pytest.mark.parametrize("candidates", [1, 3])
def test_non_finite_scores_and_signed_zeros(run_interpreted, candidates):
    case = make_case([60], [candidates], heads=2, head_dim=1, top_k=45, items=8, bias=False)
    limit = torch.finfo().max
    values = torch.tensor([torch.nan, torch.inf, -torch.inf, limit, -limit, 0.0, -0.0, 1.0])
    case["keys"] = torch.stack([values, values.flip(0)]).T
    case["queries"] = torch.tensor([[1.0, 1], [-1, 1], [0, -1]])[:candidates, :, None]
    assert torch.equal(run_interpreted(case), search(**case, backend="reference"))


@pytest.mark.parametrize(
    "change",
    [
        {"key_rows": torch.full((30,), 500)},
        {"key_rows": torch.full((30,), 1 << 50)},
        {"bias_rows": torch.full((30,), -1)},
        {"history_offsets": torch.tensor([0, 20, 31])},
        {"history_offsets": torch.tensor([0, 1 << 20, 30])},
        {"candidate_offsets": torch.tensor([0, 1, 3])},
        {"candidate_offsets": torch.tensor([0, 9, 2])},
    ],
)
def test_invalid_indices_are_rejected(run_interpreted, change):
    with pytest.raises(RuntimeError, match="out of range"):
        run_interpreted(make_case([20, 10], [1, 1], top_k=4) | change)


def test_cpu_tensors_are_rejected():
    with pytest.raises(ValueError, match="runs on CUDA, not on cpu"):
        search(**make_case([5], [1]), backend="triton")


def test_missing_triton_gives_install_hint(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "torchrec_ext.ops.triton.search", raising=False)
    with pytest.raises(ValueError, match="pip install triton"):
        search(**make_case([5], [1]), backend="triton")
