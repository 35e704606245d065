"""Simulated clicks and TorchRec's own DLRM, for the examples that change that model."""

from dataclasses import dataclass

import torch
from common import Batch, build_kjt
from torch import Tensor
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM

ROW_COUNTS, DIM = {"user": 200, "item": 200, "topic": 8, "device": 3}, 16


@dataclass
class Clicks(Batch):
    dense: Tensor
    sparse: KeyedJaggedTensor
    counts: Tensor
    labels: Tensor


def build_dlrm() -> DLRM:
    """TorchRec's DLRM, with one feature per table and its tables on the meta device."""
    tables = [
        EmbeddingBagConfig(row_count, DIM, name, feature_names=[name])
        for name, row_count in ROW_COUNTS.items()
    ]
    bags = EmbeddingBagCollection(tables, device=torch.device("meta"))
    return DLRM(bags, 2, dense_arch_layer_sizes=[DIM], over_arch_layer_sizes=[32, 1])


def simulate_clicks(batch_size: int = 256) -> Clicks:
    """The label depends on a device-topic interaction, the user, and the first dense feature."""
    ids = {name: torch.randint(row_count, (batch_size,)) for name, row_count in ROW_COUNTS.items()}
    ids["topic"] = ids["item"] % ROW_COUNTS["topic"]
    dense = torch.randn(batch_size, 2)
    interaction, is_active = (ids["topic"] + ids["device"]) % 2, ids["user"] % 2
    logits = 4 * interaction + 2 * is_active - 3 - dense[:, 0]
    sparse = build_kjt(**{name: (values, torch.ones_like(values)) for name, values in ids.items()})
    click_counts = torch.poisson(5.0 + 20 * is_active[:, None])
    return Clicks(dense, sparse, click_counts, logits.sigmoid().bernoulli())
