"""Each model at its paper's size, with its padded baseline and simulated batches."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import torch
import torchrec
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor

from benchmarks import padded
from torchrec_ext import BST, DMT, TWIN, AutoInt

# The arguments of a KeyedJaggedTensor, and the model's further keyword arguments.
type Batch = tuple[dict[str, Any], dict[str, Tensor]]

DMT_LENGTHS = {"click": 50, "cart": 10, "order": 10}
AUTOINT_FIELDS = [f"field_{index}" for index in range(39)]


def draw_lengths(count: int, longest: int, device: torch.device) -> Tensor:
    """Log-normal lengths from 1 to ``longest``, which fill about 28% of the padding."""
    lengths = torch.empty(count, device=device)
    return lengths.log_normal_(math.log(0.2 * longest), 0.85).ceil().clamp(max=longest).long()


def draw_features(lengths: dict[str, Tensor], row_count: int) -> dict[str, Any]:
    """IDs whose popularity rank is ``row_count * uniform ** 4``, scattered over the table."""
    counts = [int(feature_lengths.sum()) for feature_lengths in lengths.values()]
    all_lengths = torch.cat(list(lengths.values()))
    ranks = row_count * torch.rand(sum(counts), dtype=torch.float64, device=all_lengths.device) ** 4
    return {
        "keys": list(lengths),
        "values": ranks.long() * 7919 % row_count,
        "lengths": all_lengths,
        "length_per_key": counts,
    }


@dataclass(frozen=True)
class Workload(ABC):
    """Batches of ``requests`` requests on ``device``, over ``item_count`` table rows in all."""

    device: torch.device
    item_count: int
    requests: int

    @abstractmethod
    def build_model(self, table_device: torch.device) -> nn.Module:
        """Our module, with its tables on ``table_device``."""

    @abstractmethod
    def build_baseline(self, model: Any) -> nn.Module:
        """The padded equivalent of ``model``, which takes over its tables and weights."""

    @abstractmethod
    def draw_batch(self) -> Batch:
        """A random batch."""

    def _build_items(self, width: int, histories: list[str], device: torch.device) -> nn.Module:
        options = {"feature_names": [*histories, "target"], "weight_init_min": -1}
        table = torchrec.EmbeddingConfig(
            self.item_count, width, "item", weight_init_max=1, **options
        )
        return torchrec.EmbeddingCollection([table], device)

    def _repeat_length(self, length: int) -> Tensor:
        return torch.full((self.requests,), length, device=self.device)


@dataclass(frozen=True)
class TWINWorkload(Workload):
    length: int
    candidates: int = 1
    heads: int = 4

    def build_model(self, table_device: torch.device) -> nn.Module:
        items = self._build_items(64, ["history"], table_device)
        twin = TWIN(items, heads=self.heads, top_k=100, device=self.device)
        # Trained weights have lost the symmetry of the initial ones.
        for parameter in twin.long_term.attention.parameters():
            nn.init.normal_(parameter, std=64**-0.5)
        return twin

    def build_baseline(self, model: TWIN) -> nn.Module:
        return padded.PaddedTWIN(model)

    def draw_batch(self) -> Batch:
        history, target = map(self._repeat_length, (self.length, self.candidates))
        return draw_features({"history": history, "target": target}, self.item_count), {}


@dataclass(frozen=True)
class BSTWorkload(Workload):
    length: int
    readout: str = "target"

    def build_model(self, table_device: torch.device) -> nn.Module:
        items = self._build_items(56, ["history"], table_device)
        options = {"length": self.length, "readout": self.readout, "max_candidates": 1}
        return BST(items, device=self.device, **options)

    def build_baseline(self, model: BST) -> nn.Module:
        return padded.PaddedBST(model)

    def draw_batch(self) -> Batch:
        lengths = {
            "history": draw_lengths(self.requests, self.length, self.device),
            "target": self._repeat_length(1),
        }
        features = draw_features(lengths, self.item_count)
        time_gaps = 10 ** (7 * torch.rand(features["length_per_key"][0], device=self.device))
        return features, {"time_gaps": time_gaps}


@dataclass(frozen=True)
class DMTWorkload(Workload):
    def build_model(self, table_device: torch.device) -> nn.Module:
        items = self._build_items(80, list(DMT_LENGTHS), table_device)
        return DMT(items, lengths=DMT_LENGTHS, device=self.device)

    def build_baseline(self, model: DMT) -> nn.Module:
        return padded.PaddedDMT(model)

    def draw_batch(self) -> Batch:
        lengths = {
            name: draw_lengths(self.requests, longest, self.device)
            for name, longest in DMT_LENGTHS.items()
        }
        return draw_features(lengths | {"target": self._repeat_length(1)}, self.item_count), {}


class PooledModel(nn.Module):
    """A pooled lookup, and a network over its output."""

    def __init__(self, embeddings: nn.Module, network: nn.Module) -> None:
        super().__init__()
        self.embeddings, self.network = embeddings, network

    def forward(self, features: KeyedJaggedTensor) -> tuple[Tensor]:
        return (self.network(self.embeddings(features)),)


@dataclass(frozen=True)
class AutoIntWorkload(Workload):
    def build_model(self, table_device: torch.device) -> nn.Module:
        row_count = self.item_count // len(AUTOINT_FIELDS)
        limits = {"weight_init_min": -1, "weight_init_max": 1}
        tables = [
            torchrec.EmbeddingBagConfig(row_count, 16, name, feature_names=[name], **limits)
            for name in AUTOINT_FIELDS
        ]
        embeddings = torchrec.EmbeddingBagCollection(tables, device=table_device)
        return PooledModel(embeddings, AutoInt(embeddings, device=self.device))

    def build_baseline(self, model: PooledModel) -> nn.Module:
        return PooledModel(model.embeddings, padded.PaddedAutoInt(model.network))

    def draw_batch(self) -> Batch:
        lengths = dict.fromkeys(AUTOINT_FIELDS, self._repeat_length(1))
        return draw_features(lengths, self.item_count // len(AUTOINT_FIELDS)), {}
