"""This process as one rank of a distributed job."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from rich.console import Console

from torchrec_ext.config.train import TrainConfig
from torchrec_ext.distributed.ranks import get_host_group
from torchrec_ext.errors import UserError
from torchrec_ext.reporting.console import create_console


@dataclass(frozen=True)
class DistributedContext:
    """This rank's indices, device and process group.

    Attributes:
        host_group: A gloo group of all ranks, for small messages that must not synchronize a GPU.
        console: Renders tables and the progress bar, on rank 0 only.
    """

    rank: int
    world_size: int
    local_size: int
    device: torch.device
    host_group: dist.ProcessGroup
    console: Console

    def barrier(self) -> None:
        """Waits for all ranks, with the host group's long timeout."""
        dist.barrier(self.host_group)

    def all_reduce_sum(self, values: list[list[float]]) -> list[list[float]]:
        """Returns the elementwise sum of a matrix over the ranks, computed on the host."""
        total = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(total, group=self.host_group)
        return total.tolist()


@contextmanager
def init_distributed(settings: TrainConfig) -> Iterator[DistributedContext]:
    """Joins the job that torchrun describes in the environment, or else starts a single rank."""
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
    owns_group = not dist.is_initialized()
    device = choose_device(settings, int(os.environ.get("LOCAL_RANK", 0)), local_size)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if owns_group:
        backend = "nccl" if device.type == "cuda" else "gloo"
        store = dist.HashStore() if world_size == 1 else None
        dist.init_process_group(backend, rank=rank, world_size=world_size, store=store)
    console = create_console(is_quiet=rank > 0)
    try:
        yield DistributedContext(rank, world_size, local_size, device, get_host_group(), console)
    except BaseException:
        # With several ranks, this error must be reported before the others' connections fail.
        owns_group &= world_size == 1
        raise
    finally:
        if owns_group:
            dist.destroy_process_group()


def choose_device(settings: TrainConfig, local_rank: int, local_size: int) -> torch.device:
    """Returns a rank's device. Raises `UserError` if this machine doesn't support ``settings``."""
    gpu_count = torch.cuda.device_count()
    if settings.device == "cpu" or (settings.device == "auto" and not gpu_count):
        if settings.table_optimizer == "adam":
            raise UserError("train.table_optimizer is adam, which FBGEMM has only for CUDA.")
        return torch.device("cpu")
    if gpu_count < local_size:
        raise UserError(
            f"{local_size} ranks on this machine need one GPU each; PyTorch reports {gpu_count}. "
            "Start fewer ranks, or set train.device=cpu."
        )
    return torch.device("cuda", local_rank)
