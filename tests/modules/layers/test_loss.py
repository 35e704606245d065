import pytest
import torch

from torchrec_ext.modules.layers.loss import compute_task_loss


def test_loss_is_weighted_cross_entropy_per_pass():
    logits, labels, bias = torch.randn(3, 5, 2), torch.randint(2, (5, 2)), torch.randn(5)
    p = (logits.double() + bias[:, None]).sigmoid()
    elementwise = -(labels * p.log() + (1 - labels) * (1 - p).log())
    expected = (0.5 * elementwise[..., 0] + 2 * elementwise[..., 1]).sum(1).float()
    torch.testing.assert_close(compute_task_loss(logits, labels, [0.5, 2], bias, "sum"), expected)
    torch.testing.assert_close(
        compute_task_loss(logits, labels, [0.5, 2], bias[:, None]), expected / 5
    )


def test_one_task_needs_no_task_dimension():
    logits, labels = torch.randn(5), torch.rand(5).round()
    expected = torch.nn.functional.binary_cross_entropy_with_logits(logits, labels)
    for pair in (logits, labels), (logits[:, None], labels), (logits, labels[:, None]):
        torch.testing.assert_close(compute_task_loss(*pair), expected)


def test_empty_batch_has_zero_loss():
    assert compute_task_loss(torch.empty(0, 2), torch.empty(0, 2), bias=torch.empty(0)) == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": torch.ones(4)}, "don't match"),
        ({"task_weights": [1.0]}, "must have 2 entries; got 1"),
        ({"bias": torch.ones(4, 2)}, "bias must be"),
        ({"reduction": "none"}, "reduction"),
    ],
)
def test_mismatched_arguments_are_rejected(change, message):
    with pytest.raises(ValueError, match=message):
        compute_task_loss(**{"logits": torch.ones(4, 2), "labels": torch.ones(4, 2)} | change)
