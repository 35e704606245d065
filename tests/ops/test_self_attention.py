import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from torchrec_ext.ops.jagged import to_offsets
from torchrec_ext.ops.self_attention import self_attend


def attend_each_sequence(qkv, offsets):
    outputs = []
    for sequence in qkv.tensor_split(offsets[1:-1]):
        q, k, v = sequence.permute(1, 2, 0, 3)
        outputs.append(((q @ k.mT / q.shape[2] ** 0.5).softmax(2) @ v).transpose(0, 1))
    return torch.cat(outputs)


def compute_output_and_gradient(function, dtype, lengths, heads, head_dim, size=1.0):
    torch.manual_seed(1)
    qkv = (torch.randn(sum(lengths), 3, heads, head_dim) * size).to(dtype).requires_grad_()
    out = function(qkv, to_offsets(torch.tensor(lengths, dtype=torch.int64)))
    (grad,) = torch.autograd.grad(out, qkv, torch.randn(out.shape).to(dtype))
    return out.double(), grad.double()


# Float32 runs the Numba kernel, and float64 the PyTorch fallback.
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.float64, 1e-10)])
@example(lengths=[], heads=2, head_dim=8, size=1.0)
@example(lengths=[0, 16, 1, 32, 201, 17], heads=2, head_dim=16, size=1.0)
@given(
    lengths=st.lists(st.integers(0, 70), max_size=6),
    heads=st.integers(1, 4),
    head_dim=st.integers(1, 40),
    size=st.sampled_from([0.1, 1.0, 8.0]),
)
def test_matches_attention_on_each_sequence_alone(dtype, error, lengths, heads, head_dim, size):
    case = lengths, heads, head_dim, size
    actual = compute_output_and_gradient(self_attend, dtype, *case)
    expected = compute_output_and_gradient(attend_each_sequence, torch.float64, *case)
    torch.testing.assert_close(actual, expected, rtol=10 * error, atol=error * max(size, 1) ** 2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nan_stays_in_its_sequence(dtype):
    def attend_with_nan(qkv, offsets):
        return self_attend(torch.cat([qkv[:40] * torch.nan, qkv[40:]]), offsets)

    case = dtype, [40, 3, 20], 2, 5
    results = (
        compute_output_and_gradient(attend_with_nan, *case),
        compute_output_and_gradient(self_attend, *case),
    )
    for actual, expected in zip(*results, strict=True):
        assert actual[:40].isnan().all()
        assert torch.equal(actual[40:], expected[40:])


def test_results_are_independent_of_thread_count():
    before, results = torch.get_num_threads(), []
    for threads in 1, 2:
        torch.set_num_threads(threads)
        results.append(
            compute_output_and_gradient(self_attend, torch.float32, [30, 5, 0, 41, 9], 2, 8)
        )
    torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("offsets", [[0, 5], [1, 4], [0, 5, 4]])
def test_invalid_offsets_are_rejected(dtype, offsets):
    with pytest.raises(ValueError, match="offsets must be non-decreasing"):
        self_attend(torch.zeros(4, 3, 1, 8, dtype=dtype), torch.tensor(offsets))
