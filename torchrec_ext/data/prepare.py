"""Builds a config's store, or reuses it while the input files and the settings are unchanged."""

import hashlib
import json
import logging
import shutil
import time
import weakref
from pathlib import Path
from typing import Any

import numpy as np

from torchrec_ext.artifacts import (
    compute_checksum,
    compute_checksums,
    write_atomically,
    write_manifest,
)
from torchrec_ext.config.data import DataConfig
from torchrec_ext.data.features import VERSION as FEATURES_VERSION
from torchrec_ext.data.features import Features
from torchrec_ext.data.inputs import Inputs, get_cache_directory, list_features
from torchrec_ext.data.preparation.builder import write_store
from torchrec_ext.data.preparation.scan import Scan
from torchrec_ext.data.splits import SPLITS
from torchrec_ext.data.store import VERSION, Store
from torchrec_ext.data.store_cache import KEY_LENGTH, MANIFEST, acquire_store
from torchrec_ext.errors import UserError

logger = logging.getLogger(__name__)

_PROGRESS_INTERVAL_SECONDS = 2.0


def prepare(config: DataConfig) -> Store:
    """Opens the config's cached store. One that is missing or corrupt is built first.

    Any number of processes may call this at once. One builds, and the others wait for it.
    """
    try:
        return StoreSource(config).open_cached()
    except OSError as error:
        directory = get_store_directory(config)
        raise UserError(f"Can't prepare a store in {directory}: {error}. Set data.cache.") from None


def get_store_directory(config: DataConfig) -> Path:
    """Returns the cache's directory of stores."""
    return get_cache_directory(config) / "stores"


def get_store_settings(config: DataConfig) -> dict[str, Any]:
    """Returns the settings that determine a store's contents, given its input files."""
    locations = {"dataset", "simulator", "root", "cache"}
    excluded = {*locations, "allow_leakage", "features", "histories", "bias", "implicit"}
    settings = config.model_dump(mode="json", exclude=excluded)
    for source in ("events", "users", "items"):
        (settings[source] or {}).pop("path", None)
    # Widths, history lengths and neighbours are applied per batch.
    settings["features"] = [
        (side, name, spec.model_dump(mode="json", exclude={"dim"}))
        for side, name, spec in list_features(config)
    ]
    settings["histories"] = [
        (index, history.where.model_dump(mode="json"))
        for index, history in enumerate(config.histories.values())
        if history.where
    ]
    settings["histories"] += [
        (index, history.model_dump(mode="json", exclude={"max_length", "within"}))
        for index, history in enumerate(config.histories.values())
        if history.lists
    ]
    return settings


class StoreSource:
    """A config's input files. The constructor reads them in full, to hash them.

    Args:
        features_directory: Fitted features that the store must use.
        features_version: Otherwise, the format version of the features to fit.
        inherited_keys: For a warm start, the sorted keys of the rows that its ancestors trained on.
        grow_features: Whether to add the new training rows' values to the fitted vocabularies.

    Attributes:
        files: The files of the log, and then of each side table.
        checksums: The SHA-256 of each of ``files``.
        key: The name in the cache of the store that they produce.
    """

    def __init__(
        self,
        config: DataConfig,
        features_directory: Path | None = None,
        features_version: int = FEATURES_VERSION,
        *,
        inherited_keys: np.ndarray | None = None,
        grow_features: bool = False,
    ) -> None:
        self._inherited_keys, self._grow_features = inherited_keys, grow_features
        self._features_version = features_version
        self._inputs, self._features_directory = Inputs(config), features_directory
        # Checks that postdate a trained model must not prevent rebuilding its store.
        if features_directory is None and features_version == FEATURES_VERSION:
            self._inputs.validate_aggregate_keys()
        self.files = [reader.files for reader in self._inputs.readers.values()]
        self._modification_times = self._get_modification_times()
        self.checksums = [[compute_checksum(file) for file in files] for files in self.files]
        # A directory such as date=2024-01-01 may add a column to the files in it.
        partitions = [get_partitions(file.parent) for files in self.files for file in files]
        features = compute_checksums(features_directory) if features_directory else features_version
        identity = [VERSION, get_store_settings(config), self.checksums, partitions, features]
        if inherited_keys is not None:
            identity += [hashlib.sha256(inherited_keys.data).hexdigest(), grow_features]
        self.key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:KEY_LENGTH]

    def open_cached(self) -> Store:
        """Opens the store in the cache, which keeps it for as long as the result is referenced."""
        config = self._inputs.config
        path = get_store_directory(config) / self.key
        lease = acquire_store(path, self.build)
        store = Store(path, config)
        weakref.finalize(store, lease.close)
        return store

    def build(self, path: Path) -> None:
        """Writes the store to ``path``, replacing any store that is there."""
        progress, fitted = _ProgressLogger(), None
        if self._features_directory:
            fitted = Features.load(self._features_directory, self._inputs.config)
        logger.info("Preparing %s", self._inputs.readers["event"].path)
        # A store is verified whenever it is opened, so it needn't wait for the disk.
        with write_atomically(path, overwrite=True, sync=False) as directory:
            (spill_directory := directory / "spill").mkdir(parents=True)
            scan = Scan(
                self._inputs,
                spill_directory,
                lambda rows: progress(f"read {rows:,} events"),
                fitted,
                self._features_version,
                self._grow_features,
            )
            write_store(scan, directory, progress, self._inherited_keys)
            shutil.rmtree(spill_directory)
            for file, modification_time in self._get_modification_times().items():
                if modification_time != self._modification_times[file]:
                    raise UserError(f"{file} changed while it was being read; run again")
            write_manifest(directory / MANIFEST, VERSION, key=self.key, inputs=self.checksums)
            store = Store(directory, self._inputs.config)
            row_counts = ", ".join(f"{store.get_row_count(split):,} {split}" for split in SPLITS)
            messages = [*store.notes, f"{row_counts} rows in {path}"]
        for message in messages:
            logger.info("  %s", message)

    def _get_modification_times(self) -> dict[Path, int]:
        return {file: file.stat().st_mtime_ns for files in self.files for file in files}


def get_partitions(directory: Path) -> list[str]:
    """Returns the ``name=value`` components of a path."""
    return [part for part in directory.parts if "=" in part]


class _ProgressLogger:
    """Logs at most one line per interval, which suits both a terminal and a scheduler's log."""

    def __init__(self) -> None:
        self._last_log_time = time.monotonic()

    def __call__(self, message: str) -> None:
        if time.monotonic() - self._last_log_time > _PROGRESS_INTERVAL_SECONDS:
            self._last_log_time = time.monotonic()
            logger.info("  %s", message)
