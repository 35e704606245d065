"""Loads the export at one path, and loads it again when its files change."""

import gc
import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event

import torch

from torchrec_ext.artifacts import compute_checksum
from torchrec_ext.errors import UserError
from torchrec_ext.serving.export_files import MANIFEST
from torchrec_ext.serving.http.metrics import Metrics
from torchrec_ext.serving.item_search import MissingItemListError
from torchrec_ext.serving.scorer import Scorer

logger = logging.getLogger(__name__)

type Signature = list[tuple[str, int, int, int]]

_ID_LENGTH = 16


@dataclass(frozen=True)
class LoadedExport:
    """A scorer, and a prefix of the SHA-256 of its manifest, which lists every file's checksum."""

    scorer: Scorer
    id: str


class ExportWatcher:
    """Holds the last valid export at ``path``, so only a writer of that path can cause a swap.

    Attributes:
        current: A reader takes it once for each batch, and is then unaffected by a swap.
        error: Why the files that are now at ``path`` were rejected, if they were.
    """

    def __init__(self, path: Path, device: torch.device, metrics: Metrics) -> None:
        self._path, self._device, self._metrics = path, device, metrics
        self.error: str | None = None
        self._signature, self._has_garbage = _read_signature(path), False
        self._activate(self._load())

    def watch(self, interval: float, stop: Event) -> None:
        """Calls `reload_if_changed` every ``interval`` seconds, until ``stop`` is set."""
        while not stop.wait(interval):
            self.reload_if_changed()

    def reload_if_changed(self) -> None:
        """Swaps to new files if they are valid. Rejected files are retried when they change."""
        if self._has_garbage:
            # A model has reference cycles. This waits one interval, for its last batch to finish.
            gc.collect()
        signature = _read_signature(self._path)
        self._has_garbage = signature != self._signature
        if signature != self._signature:
            self._signature = signature
            self._reload()

    def _reload(self) -> None:
        try:
            loaded = self._load()
            _validate_interface(self.current.scorer, loaded.scorer)
        except Exception as error:
            is_expected = isinstance(error, UserError)
            self.error = str(error) if is_expected else f"{type(error).__name__}: {error}"
            self._metrics.reload_failed.set(1)
            message = "Still serving the export %s. %s"
            logger.warning(message, self.current.id, self.error, exc_info=not is_expected)
        else:
            self._activate(loaded)
            logger.info("Swapped to the export %s", loaded.id)

    def _load(self) -> LoadedExport:
        scorer = Scorer.load(self._path, self._device)
        export_id = compute_checksum(self._path / MANIFEST)[:_ID_LENGTH]
        if scorer.has_towers:
            # This computes the item vectors, for which no request should wait.
            with suppress(MissingItemListError):
                scorer.retrieve(None, None)
        # The checksums are verified first, so a later write could mix the files of two exports.
        if _read_signature(self._path) != self._signature:
            raise UserError(f"{self._path} changed while it was being loaded.")
        return LoadedExport(scorer, export_id)

    def _activate(self, loaded: LoadedExport) -> None:
        self._metrics.export.info({"id": loaded.id})
        self._metrics.loaded_time.set_to_current_time()
        self._metrics.reload_failed.set(0)
        self.current, self.error = loaded, None


def _read_signature(path: Path) -> Signature:
    """Returns a value that changes whenever a file of the export does."""
    try:
        stats = {str(file): file.stat() for file in (*path.glob("*"), *path.glob("*/*"))}
    except OSError:  # A file was removed after it was listed.
        return []
    return sorted((name, s.st_ino, s.st_size, s.st_ctime_ns) for name, s in stats.items())


def _validate_interface(old: Scorer, new: Scorer) -> None:
    """Raises ``UserError`` if clients of ``old`` could fail with ``new``."""
    differences = {
        "lacks the tasks": set(old.tasks) - set(new.tasks),
        "lacks the endpoints": {"/retrieve"} if old.has_towers > new.has_towers else set(),
        "requires the history columns": set(new.history_columns) - set(old.history_columns),
        "requires the candidate columns": set(new.candidate_columns) - set(old.candidate_columns),
    }
    if reasons := [f"{text} {sorted(names)}" for text, names in differences.items() if names]:
        raise UserError(
            f"The new export {' and '.join(reasons)}, so current requests could fail. "
            "Update the clients, then restart the server."
        )
