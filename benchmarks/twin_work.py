"""TWIN's simulated work on CPU, for the rows that count bytes or run the trainer or `Scorer`."""

import importlib
import sys
import types
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.harness import use_peers

ITEMS, WIDTH, HEADS, TOP_K = 1_000_000, 64, 4, 100


@dataclass(frozen=True)
class Work:
    """A batch's shape. Every history has ``length`` events."""

    length: int
    requests: int
    candidates: int = 1

    def batches(self, count: int, seed: int = 0) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Each batch's history IDs, history lengths and target IDs."""
        scatter = torch.randperm(ITEMS, generator=torch.Generator().manual_seed(0))
        torch.manual_seed(seed)

        def items(number: int) -> Tensor:
            return scatter[(ITEMS * torch.rand(number, dtype=torch.float64) ** 4).long()]

        batches = []
        for _ in range(count):
            lengths = torch.full((self.requests,), self.length)
            targets = items(self.requests * self.candidates)
            batches.append((items(int(lengths.sum())), lengths, targets))
        return batches


def import_fuxictr_twin() -> types.ModuleType:
    """The module that holds FuxiCTR's TWIN."""
    use_peers()
    # This part of FuxiCTR needs Ray, and no benchmark runs it.
    unused = types.ModuleType("fuxictr.preprocess.build_dataset")
    sys.modules.setdefault(unused.__name__, unused)
    return importlib.import_module("model_zoo.LongCTR.TWIN.TWIN")
