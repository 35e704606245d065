"""Dense layers that are built on the meta device, or traced, as TorchRec does with them."""

import pytest
import torch
from torch import nn

from torchrec_ext.modules.layers.adaf2m2 import AdaF2M2
from torchrec_ext.modules.layers.mmoe import serving_score
from torchrec_ext.modules.layers.target_attention import TargetAttention
from torchrec_ext.modules.layers.transformer import TransformerBlock

META = torch.device("meta")


def materialize(module):
    """Resets only the modules that own a parameter, as ``DistributedModelParallel`` does."""

    def reset(part):
        if list(part.parameters(recurse=False)):
            part.reset_parameters()

    return module.to_empty(device="cpu").apply(reset)


def test_materialized_attention_has_tied_orthogonal_projections():
    attention = materialize(TargetAttention(16, device=META))
    assert torch.equal(attention.Wq.weight, attention.Wh.weight)
    queries, keys, _ = materialize(TransformerBlock(16, 2, device=META)).Wqkv.weight.chunk(3)
    torch.testing.assert_close(queries @ keys.T, torch.eye(16))


@pytest.mark.parametrize("k", [0, 1])
def test_adaf2m2_needs_only_its_state_dict(k):
    def build():
        return AdaF2M2(nn.Linear(12, 1), {"user": 8, "item": 4}, id_fields=["user"], k=k).eval()

    trained, fields = build(), torch.randn(5, 12)
    with META:
        loaded = build()
    loaded.to_empty(device="cpu").load_state_dict(trained.state_dict())
    for withhold in [], ["item"]:
        expected = trained(fields, withhold=withhold).logits
        assert torch.equal(loaded(fields, withhold=withhold).logits, expected)


def test_serving_score_is_traceable():
    traced, logits = torch.fx.symbolic_trace(lambda x: serving_score(x, (1, 3))), torch.randn(4, 2)
    torch.testing.assert_close(traced(logits), logits.sigmoid() @ torch.tensor([0.25, 0.75]))
