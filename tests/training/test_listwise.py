import numpy as np
import pytest
import torch

from tests.runs import build_tiny_config
from torchrec_ext.data.batches import Batches
from torchrec_ext.data.prepare import prepare
from torchrec_ext.modules.layers.loss import compute_listwise_loss


@pytest.mark.parametrize("scale", [1, 200])
def test_loss_matches_its_equation(scale):
    torch.manual_seed(0)
    logits, labels = scale * torch.randn(9, 2), torch.rand(9, 2).round()
    groups = torch.tensor([0, 0, 0, 1, 2, 2, 2, 2, 3])
    p = logits.double().sigmoid()
    expected = -(labels * (p / ((groups[:, None] == groups).double() @ p)).log()).sum(0)
    torch.testing.assert_close(compute_listwise_loss(logits, labels, groups), expected.float())
    assert compute_listwise_loss(logits[:0], labels[:0], groups[:0]).tolist() == [0, 0]


def test_expected_gradient_is_zero_at_the_true_probabilities():
    logits = torch.tensor([[-2.0], [0.5], [3.0], [1.0], [-1.0]], requires_grad=True)
    # The loss is linear in the labels, so their expectations give the expected loss.
    loss = compute_listwise_loss(logits, logits.detach().sigmoid(), torch.tensor([0, 0, 0, 1, 1]))
    torch.testing.assert_close(torch.autograd.grad(loss, logits)[0], torch.zeros(5, 1))


@pytest.mark.parametrize("group_size", [1, 5])
def test_lists_are_one_users_consecutive_requests_on_any_world_size(group_size):
    store = prepare(build_tiny_config("twin").data)

    def collect_lists(world_size):
        options = {"shuffle_seed": 0, "group_size": group_size, "world_size": world_size}
        return sorted(
            step.rows[step.batch.groups.numpy() == group].tolist()
            for rank in range(world_size)
            for step in Batches(store, "train", 300, rank=rank, histories=(), **options).iterate()
            for group in step.batch.groups.unique().tolist()
        )

    lists = collect_lists(1)
    assert lists == collect_lists(3)
    assert np.concatenate(lists).tolist() == store.get_split("train")[0].tolist()
    assert {len(set(store.get_user_codes(rows))) for rows in lists} == {1}
    assert max(len(set(store.get_request_codes(rows))) for rows in lists) == group_size
