"""Checkpoints that are written atomically, and load under any sharding plan."""

import io
import re
import shutil
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torchrec.distributed.model_parallel import DistributedModelParallel

from torchrec_ext.artifacts import (
    compute_checksums,
    find_corrupt_files,
    read_manifest,
    remove_atomically,
    write_atomically,
    write_json,
)
from torchrec_ext.distributed.name_mapping import NameMapping
from torchrec_ext.distributed.ranks import Ranks
from torchrec_ext.distributed.shard_io import LocalShards, ShardReader, write_shards
from torchrec_ext.distributed.snapshot import METADATA_FILE, MODEL, Snapshot, StoredSnapshot
from torchrec_ext.errors import UnsupportedVersionError, UserError

VERSION = 1
MANIFEST = "manifest.json"
# The name holds all the bookkeeping, so one rename publishes a checkpoint and makes it the best.
_NAME_PATTERN = re.compile(r"(?P<serial>\d+)-step-\d+(-best)?")


class Checkpoints:
    """A directory of checkpoints, which all ranks can reach.

    Checkpoints unpickle, like all of PyTorch's. Open only your own.

    Example::

        checkpoints = Checkpoints("run/checkpoints")
        state = checkpoints.load(model, optimizer) if checkpoints.latest else {"step": 0}
        ...
        checkpoints.save(step, model, optimizer, {"step": step})

    Args:
        directory: Where they are stored.
        keep: How many of the latest to keep. The best is kept as well.
    """

    def __init__(self, directory: str | PathLike[str], keep: int = 2) -> None:
        if keep < 1:
            raise UserError(f"keep must be at least 1; got {keep}.")
        self.directory, self.keep = Path(directory), keep

    @property
    def latest(self) -> Path | None:
        """The checkpoint that was saved last."""
        return next(reversed(self._list_checkpoints().values()), None)

    @property
    def best(self) -> Path | None:
        """The last checkpoint that was saved with ``best=True``."""
        paths = reversed(self._list_checkpoints().values())
        return next((path for path in paths if path.name.endswith("best")), None)

    def save(
        self,
        step: int,
        model: nn.Module,
        optimizer: Optimizer | None,
        state: dict[str, Any],
        *,
        best: bool = False,
    ) -> Path:
        """Saves a checkpoint and prunes old ones. Every rank calls it.

        Args:
            step: The training step, which goes in the checkpoint's name.
            model: A ``DistributedModelParallel``, or a plain module.
            optimizer: Any PyTorch or TorchRec optimizer. The state of optimizers that run in
                backward, fused or not, is saved with it.
            state: Anything else that pickles, such as the position in the data. Rank 0's is saved.
            best: Whether this is the best checkpoint so far.

        Raises:
            UserError: On every rank, if a weight isn't finite or a write fails. The
                earlier checkpoints are then untouched.
        """
        if not isinstance(step, int) or step < 0:
            raise UserError(f"step must be a non-negative integer; got {step!r}.")
        ranks = Ranks()
        snapshot = ranks.run_locally(lambda: Snapshot(model, optimizer))
        ranks.run_and_gather(snapshot.check_finite)
        by_rank = ranks.run_and_gather(snapshot.get_metadata)
        records = {k: v for each in reversed(by_rank) for k, v in each["records"].items()}
        metadata = {
            "state": state,
            "objects": by_rank[0]["objects"],
            "random": [each["random"] for each in by_rank],
            "records": records if optimizer else None,
        }
        label = f"step-{step}-best" if best else f"step-{step}"
        try:
            name = ranks.run_on_rank_zero(lambda: self._get_next_name(label))
            self._write(name, snapshot, metadata, ranks)
            ranks.run_on_rank_zero(self._prune)
        except OSError as error:
            raise UserError(f"Can't save a checkpoint in {self.directory}. {error}") from error
        return self.directory / name

    def load(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        which: Literal["latest", "best"] = "latest",
        *,
        rename: Mapping[str, str] | None = None,
        skip: Collection[str] = (),
        allow_missing: Collection[str] = (),
        allow_growth: Collection[str] = (),
        restore_settings: bool = True,
    ) -> dict[str, Any]:
        """Loads a checkpoint in place, whatever the ranks and the plan it was saved with.

        Every rank of a sharded model calls it. A plain module loads without the other ranks.
        The arguments from ``rename`` to ``allow_growth`` take module paths or state-dict keys.

        Args:
            model: A ``DistributedModelParallel``, or a plain module.
            optimizer: To resume training. Its state and learning rates are restored, and so is
                PyTorch's random state.
            which: ``"latest"`` or ``"best"``.
            rename: The path in the model of each module that has moved, by its saved path.
            skip: What not to load. Either side may lack it, and the model keeps its own values.
            allow_missing: Where the model may have entries that the checkpoint lacks. Those keep
                their values, and the others are loaded.
            allow_growth: Where the model's tables may have more rows than the checkpoint's. The
                further rows keep their values and their optimizer state.
            restore_settings: Whether to restore the optimizer's hyperparameters, such as learning
                rates, and the random state. A warm start keeps its own.

        Returns:
            The ``state`` that was saved.

        Raises:
            UserError: If the checkpoint is missing, is corrupt or doesn't match, or a path matches
                nothing. Nothing has then been changed.
        """
        mapping = NameMapping(rename or {}, skip, allow_missing, allow_growth)
        ranks = Ranks(is_collective=isinstance(model, DistributedModelParallel))
        path = self.directory / ranks.run_on_rank_zero(lambda: self._select(which).name)
        verify(path, ranks)
        stored = ranks.run_locally(lambda: StoredSnapshot(path, mapping))
        if not restore_settings:
            stored.discard_settings()
        snapshot = ranks.run_locally(lambda: Snapshot(model, optimizer))
        ranks.run_and_gather(lambda: snapshot.check_compatible(stored))
        ranks.run_and_gather(lambda: snapshot.restore(stored))
        return stored.state

    def _list_checkpoints(self) -> dict[int, Path]:
        """Returns the checkpoints by serial number, oldest first."""
        matches = ((_NAME_PATTERN.fullmatch(path.name), path) for path in self.directory.glob("*"))
        return dict(sorted((int(match["serial"]), path) for match, path in matches if match))

    def _select(self, which: str) -> Path:
        if path := {"latest": self.latest, "best": self.best}.get(which):
            return path
        advice = f' which="latest" loads {self.latest.name}.' if self.latest else ""
        raise UserError(f"There is no {which} checkpoint in {self.directory}.{advice}")

    def _get_next_name(self, label: str) -> str:
        return f"{max(self._list_checkpoints(), default=0) + 1:04}-{label}"

    def _write(self, name: str, snapshot: Snapshot, metadata: dict[str, Any], ranks: Ranks) -> None:
        """Every rank writes to rank 0's temporary directory, which rank 0 then renames."""

        def create_directory() -> Path:
            # This is the only writer, so these are from killed saves, and may fill the disk.
            for pattern in (".*-step-*.partial", ".partial-*"):
                for path in self.directory.glob(pattern):
                    shutil.rmtree(path, ignore_errors=True)
            path = stack.enter_context(write_atomically(self.directory / name))
            path.mkdir()
            # torch.save itself would report a full disk as RuntimeError.
            torch.save(metadata, buffer := io.BytesIO())
            (path / METADATA_FILE).write_bytes(buffer.getvalue())
            return path.relative_to(self.directory.resolve())

        def publish() -> None:
            checksums = {file: value for part in by_rank for file, value in part.items()}
            write_json(directory / MANIFEST, {"version": VERSION, "sha256": checksums})
            stack.close()

        with ExitStack() as stack:
            directory = self.directory / ranks.run_on_rank_zero(create_directory)
            files = [*write_shards(directory, snapshot.get_tensors()), METADATA_FILE]
            by_rank = ranks.run_and_gather(
                lambda: compute_checksums(directory, files[ranks.rank :: ranks.size])
            )
            ranks.run_on_rank_zero(publish)

    def _prune(self) -> None:
        best = self.best
        for path in list(self._list_checkpoints().values())[: -self.keep]:
            if path != best:
                remove_atomically(path)


def verify(checkpoint: Path, ranks: Ranks | None = None) -> None:
    """Raises ``UserError`` if a file is missing or modified. ``ranks`` divide the files."""
    ranks = ranks or Ranks(is_collective=False)

    def build_error(cause: object) -> UserError:
        has_others = any(
            path != checkpoint and _NAME_PATTERN.fullmatch(path.name)
            for path in checkpoint.parent.glob("*")
        )
        advice = "to use another checkpoint" if has_others else "and train again: there is no other"
        return UserError(f"The checkpoint {checkpoint} is damaged. {cause} Delete it {advice}.")

    def read_checksums() -> dict[str, str]:
        try:
            return read_manifest(checkpoint / MANIFEST, VERSION, verify=False)["sha256"]
        except UnsupportedVersionError:
            raise
        except UserError as error:
            raise build_error(error) from None

    checksums = list(ranks.run_on_rank_zero(read_checksums).items())
    by_rank = ranks.run_and_gather(
        lambda: find_corrupt_files(checkpoint, dict(checksums[ranks.rank :: ranks.size]))
    )
    if names := sorted(name for part in by_rank for name in part):
        raise build_error(f"Missing or modified: {', '.join(names)}.")


def read_rows(checkpoint: Path, name: str, start: int, stop: int) -> Tensor:
    """Returns ``state_dict[name][start:stop]``, without a model or a process group.

    It reads only the blocks that it needs, so :func:`verify` the checkpoint once beforehand.
    """
    reader = ShardReader(checkpoint)
    if (stored := reader.stored.get(MODEL + name)) is None:
        raise UserError(f"The checkpoint {checkpoint} has no {name}.")
    span = range(stored.size[0])[start:stop]
    rows = torch.empty(len(span), *stored.size[1:], dtype=stored.properties.dtype)
    offsets = (span.start, *[0] * (rows.dim() - 1))
    reader.read({MODEL + name: LocalShards(stored.size, rows.dtype, {offsets: rows})})
    return rows
