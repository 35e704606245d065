"""The contents of a checkpoint: what is read from a model and its optimizer, and restored."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.checkpoint import TensorStorageMetadata
from torch.optim import Optimizer
from torchrec.distributed.model_parallel import DistributedModelParallel, get_unwrapped_module

from torchrec_ext._torchrec_compat import SHARD_BOUNDARIES_KEY
from torchrec_ext.distributed.name_mapping import NameMapping
from torchrec_ext.distributed.optimizer_state import (
    Record,
    find_optimizer_mismatches,
    find_parameter_states,
)
from torchrec_ext.distributed.shard_io import LocalShards, ShardReader
from torchrec_ext.errors import UserError

MODEL, OPTIMIZER = "model.", "optimizer."
METADATA_FILE = "state.pt"
_MAX_LISTED_MISMATCHES = 40


def read_metadata(checkpoint: Path) -> dict[str, Any]:
    """Reads everything of a checkpoint but its tensors."""
    return torch.load(checkpoint / METADATA_FILE, "cpu", weights_only=False)


class StoredSnapshot:
    """A checkpoint's contents, under the names that ``mapping`` gives them in the model.

    Attributes:
        stored_names: The keys of the saved state dict.
        tensors: The shape and type of each tensor to load.
        objects: The entries to load that aren't tensors.
        records: The optimizer's record of each parameter, if an optimizer was saved.
    """

    def __init__(self, path: Path, mapping: NameMapping) -> None:
        self.path, self.mapping, self._reader = path, mapping, ShardReader(path)
        metadata, stored = read_metadata(path), self._reader.stored
        self.state: dict[str, Any] = metadata["state"]
        self.random_states: list[dict[str, Tensor]] = metadata["random"]
        objects, records = metadata["objects"], metadata["records"] or {}
        weight_names = {name.removeprefix(MODEL) for name in stored if name.startswith(MODEL)}
        self.stored_names = weight_names | set(objects)
        sources = mapping.map_names(self.stored_names)
        self.objects = {name: objects[old] for name, old in sources.items() if old in objects}
        self._sources = {MODEL + name: MODEL + old for name, old in sources.items()}
        # An optimizer's own parameters, such as WarmupOptimizer's counter, are in no state dict.
        sources |= {name: name for name in records if name not in self.stored_names}
        renamed_records = {name: records[old] for name, old in sources.items() if old in records}
        self.records: dict[str, Record] | None = (
            None if metadata["records"] is None else renamed_records
        )
        self._sources |= {
            f"{OPTIMIZER}{name}.{key}": f"{OPTIMIZER}{sources[name]}.{key}"
            for name, record in renamed_records.items()
            for key in record["tensors"]
        }
        self.tensors: dict[str, TensorStorageMetadata] = {
            name: stored[old] for name, old in self._sources.items() if old in stored
        }

    def discard_settings(self) -> None:
        """Omits the optimizers' hyperparameters and the random states from what is restored."""
        self.random_states = []
        for record in (self.records or {}).values():
            record["settings"] = {}
            record["values"].pop("kernel_lr", None)

    def read(self, tensors: dict[str, LocalShards]) -> None:
        """Fills ``tensors`` in place."""
        self._reader.read({self._sources[name]: shards for name, shards in tensors.items()})


class Snapshot:
    """One rank's view of a live model and optimizer. It copies no tensor."""

    def __init__(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        # DistributedModelParallel hides its wrappers in names, and DistributedDataParallel doesn't.
        is_sharded = isinstance(model, DistributedModelParallel)
        self._model = model if is_sharded else get_unwrapped_module(model)
        self._optimizer = optimizer
        self._state_dict = self._model.state_dict()
        self._weights = {
            name: LocalShards.from_tensor(name, value)
            for name, value in self._state_dict.items()
            if isinstance(value, Tensor) and not name.endswith("_extra_state")
        }
        self._objects = {k: v for k, v in self._state_dict.items() if k not in self._weights}
        self._parameter_states = (
            find_parameter_states(self._model, optimizer, self._state_dict) if optimizer else {}
        )

    def get_tensors(self) -> dict[str, LocalShards]:
        """Returns the weights and the optimizer's tensors, by their names in the checkpoint."""
        tensors = {MODEL + name: shards for name, shards in self._weights.items()}
        for name, state in self._parameter_states.items():
            for key, shards in state.get_tensors().items():
                tensors[f"{OPTIMIZER}{name}.{key}"] = shards
        return tensors

    def get_metadata(self) -> dict[str, Any]:
        """Returns everything else that this rank contributes."""
        random = {"cpu": torch.get_rng_state()}
        if torch.cuda.is_initialized():
            random["cuda"] = torch.cuda.get_rng_state()
        records = {name: state.get_record() for name, state in self._parameter_states.items()}
        return {"random": random, "records": records, "objects": self._objects}

    def check_finite(self) -> None:
        """Raises on NaN and infinity, except in buffers, where masks hold them by design."""
        buffers = {MODEL + name for name, _ in self._model.named_buffers(remove_duplicate=False)}
        tensors = self.get_tensors()
        if names := [
            name for name in tensors if not (name in buffers or tensors[name].is_finite())
        ]:
            raise UserError(f"Not saving a checkpoint with NaN or infinity in {', '.join(names)}.")

    def check_compatible(self, stored: StoredSnapshot) -> None:
        """Raises if a checkpoint is of another model or optimizer. It changes nothing."""
        problems = list(stored.mapping.find_mismatches(stored.stored_names, self._state_dict))
        advice = ["To load part of it, pass rename, skip or allow_missing."] if problems else []
        problems += self._find_weight_mismatches(stored)
        if self._optimizer and not problems:
            problems += self._find_optimizer_mismatches(stored)
        if (omitted_count := len(problems) - _MAX_LISTED_MISMATCHES) > 0:
            problems[_MAX_LISTED_MISMATCHES:] = [f"and {omitted_count} more"]
        if problems:
            heading = f"The checkpoint {stored.path} doesn't match the model:"
            raise UserError("\n".join([heading, *(f"  {line}" for line in problems), *advice]))

    def restore(self, stored: StoredSnapshot) -> None:
        """Loads a checkpoint that has passed ``check_compatible``."""
        for name, state in self._parameter_states.items():
            record = (stored.records or {}).get(name)
            if record and record["algorithm"] == state.algorithm:
                for key in [key for key in record["tensors"] if key not in state.get_tensors()]:
                    entry = stored.tensors[f"{OPTIMIZER}{name}.{key}"]
                    shape = self._get_state_shape(name, entry.size, stored)
                    state.allocate_tensor(key, shape, entry.properties.dtype)
                state.load_record(record)
        # Shard boundaries describe the model's own layout, which the next checkpoint must record.
        stored.read(
            {
                name: shards
                for name, shards in self.get_tensors().items()
                if name in stored.tensors and not name.endswith(SHARD_BOUNDARIES_KEY)
            }
        )
        # The weights are in place. This runs the modules' hooks, which invalidate their caches.
        self._state_dict.update(stored.objects)
        self._model.load_state_dict(self._state_dict)

        rank = dist.get_rank() if dist.is_initialized() else 0
        if self._optimizer and rank < len(stored.random_states):
            random = stored.random_states[rank]
            torch.set_rng_state(random["cpu"])
            if "cuda" in random and torch.cuda.is_initialized():
                torch.cuda.set_rng_state(random["cuda"])

    def _get_state_shape(self, name: str, shape: torch.Size, stored: StoredSnapshot) -> torch.Size:
        """Returns the shape of stored optimizer state, with any rows that its weight has gained."""
        entry = stored.tensors.get(MODEL + name)
        if entry is None or shape[:1] != entry.size[:1]:
            return shape
        return self._weights[name].shape[:1] + shape[1:]

    def _find_weight_mismatches(self, stored: StoredSnapshot) -> Iterator[str]:
        for name, shards in self._weights.items():
            if (entry := stored.tensors.get(MODEL + name)) is None:
                continue
            dtype = entry.properties.dtype
            if not stored.mapping.is_loadable(name, entry.size, shards.shape):
                yield f"{name} was {list(entry.size)}, but is {list(shards.shape)} in the model"
            elif torch.promote_types(dtype, shards.dtype) != shards.dtype:
                yield f"{name} was {dtype}, and would lose precision as {shards.dtype}"
            elif name.endswith(SHARD_BOUNDARIES_KEY):
                yield from self._find_boundary_mismatch(name, stored)

    def _find_boundary_mismatch(self, name: str, stored: StoredSnapshot) -> Iterator[str]:
        """A managed-collision shard owns a range of raw IDs, so shards can merge but not split."""
        boundaries = self._state_dict[name].cpu()
        stored_boundaries = torch.empty_like(boundaries)
        stored.read({MODEL + name: LocalShards.from_tensor(name, stored_boundaries)})
        # Both start with 0 and are padded with -1.
        if not torch.isin(boundaries[boundaries > 0], stored_boundaries).all():
            yield (
                f"{name.removesuffix(f'.{SHARD_BOUNDARIES_KEY}')} was saved with "
                f"{int((stored_boundaries > 0).sum())} managed-collision shard(s), which can't "
                f"be merged into {int((boundaries > 0).sum())}: use a world size whose shard "
                "boundaries are among the saved ones, or 1"
            )

    def _find_optimizer_mismatches(self, stored: StoredSnapshot) -> Iterator[str]:
        if stored.records is None:
            yield "it was saved without an optimizer"
            return
        states = {
            name: state
            for name, state in self._parameter_states.items()
            if name not in self._weights or MODEL + name in stored.tensors
        }
        yield from find_optimizer_mismatches(states, stored.records)
        for name, record in stored.records.items():
            state, weight = states.get(name), self._weights.get(name)
            if state is None:
                if record["tensors"] and weight and weight.by_offset:
                    yield f"{name} was trained with {record['algorithm']}, but now has no optimizer"
                continue
            for key, shards in state.get_tensors().items():
                entry = stored.tensors.get(f"{OPTIMIZER}{name}.{key}")
                if entry is None or record["algorithm"] != state.algorithm:
                    continue
                if self._get_state_shape(name, entry.size, stored) != shards.shape:
                    yield (
                        f"{name} has row-wise optimizer state for {entry.size[-1]} column "
                        f"shards, but now has {shards.shape[-1]}: keep its column width"
                    )
