"""Where the rows of a key table are, given its sharding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchrec.distributed.types import ShardingEnv2D

from torchrec_ext import _torchrec_compat as compat
from torchrec_ext.modules.tables import is_sharded

_WRITABLE_KERNELS = "dense", "fused", "fused_uvm", "fused_uvm_caching"


class RowPartition:
    """A table of which each row is whole, in device memory, on exactly one of several ranks.

    Args:
        spans: The first row, the end and the rank of each shard that has rows, in order.
    """

    def __init__(
        self, group: dist.ProcessGroup, spans: Sequence[tuple[int, int, int]], device: torch.device
    ) -> None:
        self.group = group
        _, self._ends, ranks = torch.tensor(spans, device=device).T.contiguous()
        # A radix sort by rank takes one pass per byte.
        self._ranks = ranks.to(torch.uint8 if group.size() < 256 else torch.int16)
        sizes = [end - start for start, end, _ in spans]
        # Shards are usually equal except for the last, and a division is faster than a search.
        self._shard_size = sizes[0] if set(sizes[:-1]) <= {max(sizes)} else None

    def find_owners(self, rows: Tensor) -> Tensor:
        """The rank that holds each of ``rows``."""
        if self._shard_size is None:
            shards = torch.bucketize(rows, self._ends, right=True)
        else:
            shards = rows.div(self._shard_size, rounding_mode="trunc")
        return self._ranks.index_select(0, shards)


@dataclass(frozen=True)
class Placement:
    """How this rank reaches the rows that it is responsible for.

    Attributes:
        is_local: Whether they are in one tensor of this rank, as opposed to needing a lookup.
        is_exclusive: Whether that tensor is also their only copy.
        first_row: The row with which that tensor starts.
        partition: Set if this rank is responsible only for the rows of its own shard.
    """

    is_local: bool = True
    is_exclusive: bool = True
    first_row: int = 0
    partition: RowPartition | None = None


def get_placement(collection: Any, name: str, width: int) -> Placement:
    """The placement of the table ``name``. Rejects a sharding that would corrupt its tags."""
    if not is_sharded(collection):
        return Placement()
    env, plan = compat.get_sharding_env(collection), collection.module_sharding_plan[name]
    if isinstance(env, ShardingEnv2D):
        raise ValueError(
            f"DMPCollection averages the replicas of the key table {name!r}, which invalidates "
            "its keys. Construct TWIN with keys='fresh'."
        )
    if plan.compute_kernel not in _WRITABLE_KERNELS:
        raise ValueError(
            f"The key table {name!r} needs a compute kernel among {_WRITABLE_KERNELS}; got "
            f"{plan.compute_kernel!r}."
        )
    if plan.sharding_type == "data_parallel":
        return Placement(is_exclusive=False)
    shards = plan.sharding_spec.shards
    if plan.compute_kernel != "fused" or any(shard.shard_sizes[1] != width for shard in shards):
        _check_codecs(collection, name)
        return Placement(is_local=False, is_exclusive=False)
    if env.world_size == 1:
        return Placement()

    spans = sorted(
        (shard.shard_offsets[0], shard.shard_offsets[0] + shard.shard_sizes[0], rank)
        for shard, rank in zip(shards, plan.ranks, strict=True)
        if shard.shard_sizes[0]
    )
    first_row = next((start for start, _, rank in spans if rank == env.rank), 0)
    group: Any = env.process_group
    partition = RowPartition(group, spans, compat.get_sharded_device(collection))
    return Placement(first_row=first_row, partition=partition)


def _check_codecs(collection: Any, name: str) -> None:
    for codecs in (collection.qcomm_codecs_registry or {}).values():
        if codecs.forward.quantized_dtype.itemsize < 2:
            raise ValueError(
                f"8-bit quantized communication would corrupt the tags of the key table {name!r}. "
                "Shard it table-wise or row-wise on the 'fused' kernel, or use 16 bits or more."
            )
