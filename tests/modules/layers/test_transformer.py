import pytest
import torch

from torchrec_ext.modules.layers.transformer import TransformerBlock
from torchrec_ext.ops.tokens import Tokens


@pytest.mark.parametrize("memory", [False, True])
def test_block_with_dropout_compiles_to_one_graph(memory):
    block, x = TransformerBlock(16, 2, dropout=0.3), torch.randn(3, 16)
    arguments = (
        torch.tensor([0, 1, 1, 3]),
        Tokens.from_dense(torch.randn(3, 16)) if memory else None,
    )
    results = []
    for function in block, torch.compile(block, fullgraph=True, backend="aot_eager"):
        torch.manual_seed(1)
        out = function(x, *arguments)
        results.append([out, *torch.autograd.grad(out[:, 0].sum(), list(block.parameters()))])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("p", [0.0, 0.01, 0.2, 0.9, 1.0])
def test_dropout_zeroes_a_fraction_p_and_scales_the_rest(p):
    dropout, x = TransformerBlock(16, 2, dropout=p).dropout, torch.rand(501, 403) + 1
    output = dropout(x)
    is_kept = output != 0
    assert is_kept.float().mean().item() == pytest.approx(1 - p, abs=0.004)
    both_kept = is_kept[:, 1:] & is_kept[:, :-1]
    assert both_kept.float().mean().item() == pytest.approx((1 - p) ** 2, abs=0.006)
    torch.testing.assert_close(output, x * is_kept / (1 - p or 1), rtol=1e-4, atol=0)
    assert torch.equal(dropout.eval()(x), x)
