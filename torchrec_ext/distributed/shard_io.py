"""A rank's shards of global tensors, written and read through ``torch.distributed.checkpoint``."""

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torchrec.distributed.types import ShardedTensor

from torchrec_ext.distributed.ranks import Ranks, get_host_group
from torchrec_ext.errors import UserError

# PyTorch copies a stored block whole, to write it and to read any part of it. Small blocks keep a
# rank from ever holding more than its own shards and two blocks.
BLOCK_BYTES = 64 * 2**20

Offsets = tuple[int, ...]


@dataclass
class LocalShards:
    """This rank's shards of one tensor, by their offsets. They share its memory."""

    shape: torch.Size
    dtype: torch.dtype
    by_offset: dict[Offsets, Tensor]

    @classmethod
    def from_tensor(cls, name: str, tensor: Tensor) -> "LocalShards":
        """Wraps an entry of a state dict."""
        if isinstance(tensor, ShardedTensor):
            parts = {tuple(s.metadata.shard_offsets): s.tensor for s in tensor.local_shards()}
            metadata = tensor.metadata()
            return cls(metadata.size, metadata.tensor_properties.dtype, parts)
        if hasattr(tensor, "device_mesh"):
            raise UserError(f"{name} is a DTensor. Checkpoints take TorchRec's ShardedTensors.")
        if tensor.is_meta:
            raise UserError(f"{name} is on the meta device. Shard the model, or use `to_empty`.")
        return cls(tensor.shape, tensor.dtype, {(0,) * tensor.dim(): tensor})

    def iter_blocks(self) -> Iterator[tuple[Offsets, Tensor]]:
        """Splits the shards into ranges of rows of at most ``BLOCK_BYTES``."""
        for offsets, part in self.by_offset.items():
            part = part.detach()
            if part.dim() == 0 or self.shape.numel() == 0:
                yield offsets, part
            elif part.numel():
                rows = max(BLOCK_BYTES // (math.prod(part.shape[1:]) * part.element_size()), 1)
                for start in range(0, len(part), rows):
                    yield (offsets[0] + start, *offsets[1:]), part[start : start + rows]

    def is_finite(self) -> bool:
        """Whether this rank's shards are free of NaN and infinity."""
        if not self.dtype.is_floating_point or self.shape.numel() == 0:
            return True
        return all(math.isfinite(end) for _, block in self.iter_blocks() for end in block.aminmax())


def write_shards(directory: Path, tensors: Mapping[str, LocalShards]) -> list[str]:
    """Writes every rank's shards, and returns the names of the files. All ranks call it."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            dcp.save(
                {},
                storage_writer=dcp.FileSystemWriter(directory),
                planner=_SavePlanner(tensors),
                process_group=get_host_group() if dist.is_initialized() else None,
            )
    except dcp.CheckpointException as error:
        # It is a BaseException, which callers' handlers would miss.
        rank, (cause, _) = min(error.failures.items())
        raise OSError(f"On rank {rank}: {cause}") from error
    # The metadata that `dcp.save` returns has no file names in PyTorch 2.11.
    return Ranks().run_on_rank_zero(lambda: _list_files(directory))


def _list_files(directory: Path) -> list[str]:
    items = dcp.FileSystemReader(directory).read_metadata().storage_data.values()
    return [".metadata", *sorted({item.relative_path for item in items})]


class ShardReader:
    """Reads any parts of a checkpoint's tensors, without communication between ranks."""

    def __init__(self, directory: Path) -> None:
        self._reader = dcp.FileSystemReader(directory)
        metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(metadata, is_coordinator=True)
        self.stored = {
            name: entry
            for name, entry in metadata.state_dict_metadata.items()
            if isinstance(entry, dcp.TensorStorageMetadata)
        }

    def read(self, tensors: Mapping[str, LocalShards]) -> None:
        """Fills the shards in place."""
        items = []
        for name, shards in tensors.items():
            chunks = [
                _get_chunk_metadata(offsets, part)
                for offsets, part in shards.by_offset.items()
                if part.numel()
            ]
            items += create_read_items_for_chunk_list(name, self.stored[name], chunks)
        self._reader.read_data(dcp.LoadPlan(items), _LoadPlanner(tensors)).wait()


def _get_chunk_metadata(offsets: Offsets, part: Tensor) -> dcp.ChunkStorageMetadata:
    return dcp.ChunkStorageMetadata(torch.Size(offsets), part.shape)


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, tensors: Mapping[str, LocalShards]) -> None:
        # Every rank offers its replicas, and rank 0's are written.
        super().__init__(flatten_state_dict=False, dedup_save_to_lowest_rank=True)
        self._blocks, self._items = {}, []
        for name, shards in tensors.items():
            for offsets, block in shards.iter_blocks():
                index = MetadataIndex(name, offsets)
                properties = TensorProperties(dtype=shards.dtype)
                data = TensorWriteData(
                    _get_chunk_metadata(offsets, block), properties, shards.shape
                )
                self._items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
                self._blocks[index] = block

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan(self._items)

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return self._blocks[index]


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, tensors: Mapping[str, LocalShards]) -> None:
        super().__init__()
        self._parts = {
            MetadataIndex(name, offsets): part.detach()
            for name, shards in tensors.items()
            for offsets, part in shards.by_offset.items()
        }

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self._parts[index]
