import pytest
import torch

from torchrec_ext.ops import interaction
from torchrec_ext.ops.interaction import interact


def test_large_scores_stay_finite_and_nan_stays_in_its_sample():
    x, weight = 100 * torch.randn(5, 7, 8), torch.randn(32, 8)
    x[2, 3, 0] = torch.nan
    output = interact(x, weight, None, 2, 1.0, None)
    assert output[2].isnan().any()
    assert output[[0, 1, 3, 4]].isfinite().all()


def test_fused_attention_matches_explicit_weights():
    arguments = torch.randn(5, 7, 8), torch.randn(32, 8), torch.randn(32), 2, 0.6
    torch.testing.assert_close(
        interact(*arguments, None),
        interact(*arguments, torch.ones(5, 2, 7, 7)),
        rtol=1e-4,
        atol=1e-4,
    )


@pytest.mark.parametrize("has_dropout", [False, True])
def test_chunks_give_the_same_outputs_and_gradients(has_dropout, monkeypatch):
    shapes = (5, 7, 8), (32, 8), (32,)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    mask = torch.rand(5, 2, 7, 7).round().double() if has_dropout else None

    def run_layer():
        output = interact(*inputs, 2, 0.6, mask)
        return output, torch.autograd.grad(output.sin().sum(), inputs)

    expected = run_layer()
    monkeypatch.setattr(interaction, "_CPU_CHUNK_ELEMENTS", 2 * 7 * 32)
    torch.testing.assert_close(run_layer(), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.ones(2, 3, 5)}, "x and weight must be"),
        ({"heads": 3}, "heads=3"),
        ({"bias": torch.ones(8)}, "bias must be"),
        ({"dropout_mask": torch.ones(2, 1, 3, 3)}, "dropout_mask must be"),
    ],
)
def test_invalid_shapes_are_rejected(change, message):
    valid = {"x": torch.ones(2, 3, 4), "weight": torch.ones(16, 4), "heads": 2, "scale": 1.0}
    with pytest.raises(ValueError, match=message):
        interact(**valid | {"bias": None, "dropout_mask": None} | change)
