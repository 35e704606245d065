"""Training steps on TorchRec's pipeline, which overlaps each with the next ones' transfers."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.streamable import Pipelineable

from torchrec_ext.data.batches import Step
from torchrec_ext.training.context import DistributedContext


class StepPipeline:
    """Runs forward, backward and the optimizer, and reads nothing back from the device.

    During step ``i``, the pooled features of batch ``i + 1`` are sent to the ranks that own their
    tables, and batch ``i + 2`` is copied to the device, each on its own CUDA stream.
    """

    def __init__(
        self,
        model: DistributedModelParallel,
        optimizer: torch.optim.Optimizer,
        context: DistributedContext,
        mixed_precision: bool,
    ) -> None:
        self._model, self._context = model, context
        self._use_autocast = mixed_precision and context.device.type == "cuda"
        # One rank has nothing to send, and would only pay for the pipeline's collectives.
        collections = model.module.get_pooled_collections() if context.world_size > 1 else {}
        self._pipeline = TrainPipelineSparseDist(
            _PooledLookups(collections),
            optimizer,
            context.device,
            custom_model_fwd=self._compute_loss,
        )

    def run_steps(self, steps: Iterable[Step]) -> Iterator[tuple[Step, Tensor]]:
        """Trains on each step, and yields it with this rank's loss, summed over its candidates.

        The model can't be called otherwise until the iterator is exhausted.
        """
        inputs = (_PipelineableStep(**vars(step)) for step in steps)
        while True:
            try:
                result = self._pipeline.progress(inputs)
            except StopIteration:
                break
            yield result
        self._pipeline.detach()

    def autocast(self) -> torch.autocast:
        """Returns the context in which a step's forward pass runs."""
        return torch.autocast(self._context.device.type, torch.bfloat16, enabled=self._use_autocast)

    def _compute_loss(self, step: Step) -> tuple[Tensor, tuple[Step, Tensor]]:
        with self.autocast():
            loss = self._model(step.batch)
        # Gradients are averaged over the ranks, which may hold different numbers of rows.
        return loss * (self._context.world_size / step.global_rows), (step, loss.detach())


class _PipelineableStep(Step, Pipelineable):
    def to(self, device: torch.device, non_blocking: bool) -> Self:
        return replace(self, batch=self.batch.to(device, non_blocking))

    def record_stream(self, stream: torch.Stream) -> None:
        self.batch.record_stream(stream)


class _PooledLookups(nn.Module):
    """The calls whose inputs come directly from the batch, for the pipeline's FX trace.

    The pipeline replaces each traced collection's ``forward``, which also takes effect in the
    ranker. The rest of the ranker therefore needn't be traceable.
    """

    def __init__(self, collections: dict[str, nn.Module]) -> None:
        super().__init__()
        self.collections = nn.ModuleDict(collections)

    def forward(self, step: Step) -> list[Any]:
        return [lookup(getattr(step.batch, name)) for name, lookup in self.collections.items()]
