from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.ops.search_cases import draw_case, make_case
from torchrec_ext.ops.pytorch import search as chunked
from torchrec_ext.ops.search import search


def assert_matches_reference(case):
    assert torch.equal(search(**case, backend="torch"), search(**case, backend="reference"))


@settings(max_examples=80)
@given(draw_case(), st.sampled_from([1 << 14, 1 << 18, 1 << 29]), st.sampled_from([3, 512]))
def test_matches_reference_for_any_chunk_size(case, chunk_bytes, block):
    limits = {"_CHUNK_BYTES": chunk_bytes, "_SMALL_CHUNK_BYTES": chunk_bytes // 8}
    with mock.patch.multiple(chunked, _MAX_BLOCK=block, **limits):
        assert_matches_reference(case)


def test_non_finite_scores_and_signed_zeros():
    case = make_case([60], [3], heads=2, head_dim=1, top_k=45, items=8, bias=False)
    limit = torch.finfo().max
    values = torch.tensor([torch.nan, torch.inf, -torch.inf, limit, -limit, 0.0, -0.0, 1.0])
    case["keys"] = torch.stack([values, values.flip(0)], dim=1)
    case["queries"] = torch.tensor([[1.0, 1], [-1, 1], [0, -1]])[:, :, None]
    assert_matches_reference(case)


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = self.max_bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        self.calls += 1
        self.max_bytes = max([self.max_bytes, *(tensor.nbytes for tensor in tensors)])
        return result


def record_operators(lengths, candidates):
    case = make_case(lengths, candidates, top_k=5)
    with OperatorRecorder() as recorder:
        chunked.search(**case, extra_keys=None)
    return recorder


def test_operator_count_is_independent_of_request_count():
    assert (
        record_operators([20] * 500, [1] * 500).calls == record_operators([20] * 5, [1] * 5).calls
    )


def test_memory_is_bounded_for_any_lengths(monkeypatch):
    monkeypatch.setattr(chunked, "_CHUNK_BYTES", 1 << 20)
    assert record_operators([20_000] + [30] * 300, [8] + [1] * 300).max_bytes < 1 << 20


def test_product_uses_float64_when_tf32_is_allowed(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    # In float32 the first event's score would round to 0, and the second would win.
    keys = torch.tensor([[2.0**30, 1, -(2.0**30)], [0, 0.5, 0]])
    offsets = torch.tensor([0, 2]), torch.tensor([0, 1])
    assert search(torch.ones(1, 1, 3), keys, torch.arange(2), *offsets, 1, backend="torch") == 0


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"key_rows": torch.full((300,), 500)}, IndexError, "out of range"),
        ({"bias_rows": torch.full((300,), -1)}, IndexError, "out of range"),
        ({"history_offsets": torch.tensor([0, 301])}, ValueError, "history_offsets"),
        ({"candidate_offsets": torch.tensor([0, 2])}, ValueError, "candidate_offsets"),
    ],
)
def test_invalid_indices_are_rejected(change, error, message):
    with pytest.raises(error, match=message):
        search(**make_case([300], [1]) | change, backend="torch")
