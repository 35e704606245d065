import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchrec_ext.ops.attention import attend, compute_attention_weights
from torchrec_ext.ops.jagged import to_offsets
from torchrec_ext.ops.tokens import Tokens


def compute_output_and_gradients(dtype, lengths, heads, widths, scale=1.0, function=attend):
    torch.manual_seed(1)
    queries = (torch.randn(len(lengths), heads, sum(widths)) * scale).to(dtype).requires_grad_()
    tables = tuple(torch.randn(20, width).to(dtype).requires_grad_() for width in widths)
    rows = tuple(torch.randint(20, (sum(lengths),)) for _ in widths)
    offsets = to_offsets(torch.tensor(lengths, dtype=torch.int64))
    pooled = function(queries, Tokens(tables, rows), offsets)
    grads = torch.autograd.grad(pooled, (queries, *tables), torch.randn(pooled.shape).to(dtype))
    return [tensor.double() for tensor in (pooled, *grads)]


@given(
    lengths=st.lists(st.integers(0, 40), max_size=6),
    heads=st.integers(1, 9),
    widths=st.lists(st.integers(1, 40), min_size=1, max_size=3),
    scale=st.sampled_from([0.1, 1.0, 30.0]),
)
def test_kernel_matches_float64_reference(lengths, heads, widths, scale):
    actual = compute_output_and_gradients(torch.float32, lengths, heads, widths, scale)
    expected = compute_output_and_gradients(torch.float64, lengths, heads, widths, scale)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4 * max(scale, 1) ** 2)


def test_weights_are_softmax_per_candidate():
    queries, vectors = torch.randn(3, 2, 4), torch.randn(5, 4)
    arguments = queries, Tokens.from_dense(vectors), torch.tensor([0, 2, 2, 5])
    weights = compute_attention_weights(*arguments)
    torch.testing.assert_close(weights[2:], (vectors[2:] @ queries[2].T).softmax(0))
    torch.testing.assert_close(attend(*arguments)[0], weights[:2].T @ vectors[:2])
    assert attend(*arguments)[1].count_nonzero() == 0


def test_compiles_without_a_graph_break():
    case = torch.float32, [3, 0, 20], 2, [8, 5]
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        compute_output_and_gradients(*case, function=compiled),
        compute_output_and_gradients(*case),
        rtol=1e-4,
        atol=1e-5,
    )


def test_out_of_range_row_is_rejected():
    tokens = Tokens((torch.zeros(2, 4),), (torch.tensor([2]),))
    with pytest.raises(ValueError, match=r"indices in \[0, 2\)"):
        attend(torch.zeros(1, 1, 4), tokens, torch.tensor([0, 1]))
