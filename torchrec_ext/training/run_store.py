"""The store that a run keeps, which makes it independent of its log and of the cache."""

import logging
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from torchrec_ext.artifacts import read_manifest, write_atomically
from torchrec_ext.config.data import DataConfig
from torchrec_ext.data.prepare import StoreSource, get_store_directory
from torchrec_ext.data.store import VERSION, Store
from torchrec_ext.data.store_cache import MANIFEST, find_store_error
from torchrec_ext.distributed.ranks import Ranks
from torchrec_ext.errors import UserError
from torchrec_ext.training.run_directory import RunDirectory
from torchrec_ext.training.run_migration import (
    compute_v1_data_keys,
    find_v1_features,
    read_v1_row_keys,
)

logger = logging.getLogger(__name__)


class FittedData(NamedTuple):
    """The directory of a run's fitted features, and the sorted keys of some of its rows."""

    features: Path
    row_keys: np.ndarray


def read_fitted_data(
    run: RunDirectory, config: DataConfig, splits: Sequence[str], store: Store | None = None
) -> FittedData:
    """Reads the keys of a run's ``splits`` and of its ancestors' training rows, on one rank.

    Args:
        store: An open store, which is used if it is the run's own.
    """
    if run.read_record().version == 1 and (features := find_v1_features(run, config)):
        # The log may have grown, and then only the old store shows which rows were trained on.
        keys = read_v1_row_keys(features.parent, splits)
    else:
        if store is None or store.path != run.store:
            store = open_run_store(run, config, Ranks(is_collective=False))
        features = store.path / "features"
        rows = np.concatenate([store.get_split(split)[0] for split in splits])
        keys = np.concatenate([store.inherited_keys, store.get_row_keys(rows)])
    keys.sort()
    return FittedData(features, keys)


def open_run_store(
    run: RunDirectory,
    config: DataConfig,
    ranks: Ranks,
    *,
    needs_splits: bool = True,
    create_source: Callable[[DataConfig], StoreSource] = StoreSource,
) -> Store:
    """Opens a run's store on every rank. Only rank 0 reads the log, and only if it must.

    Args:
        needs_splits: Whether the caller needs the rows that the run was trained and tested on. If
            not, a store that must be rebuilt may come from a log that has changed since.
        create_source: Returns the inputs of a run that hasn't started.
    """

    def prepare_on_rank_zero() -> Path:
        try:
            if run.has_started():
                return _restore_store(run, config, needs_splits)
            return _create_store(run, config, create_source(config))
        except OSError as error:
            raise UserError(f"Can't prepare the data of {run.path}: {error}") from None

    path = ranks.run_on_rank_zero(prepare_on_rank_zero)
    return ranks.run_locally(lambda: Store(path, config))


def _create_store(run: RunDirectory, config: DataConfig, source: StoreSource) -> Path:
    # An attempt that failed before its first step may have left this store.
    with suppress(UserError):
        if read_manifest(run.store / MANIFEST, VERSION)["key"] == source.key:
            return run.store
    _install_store(run, config, source)
    return run.store


def _restore_store(run: RunDirectory, config: DataConfig, needs_splits: bool) -> Path:
    """Verifies the store of a run that has started, or rebuilds it with the run's features."""
    record = run.read_record()
    is_v1 = record.version == 1
    store_error = "Its format version 1 has none." if is_v1 else find_store_error(run.store)
    changed_message = f"The data has changed since {run.path} was trained on it."
    if not store_error:
        is_redirected = _get_input_names(config) != _get_input_names(run.load_config().data)
        if is_redirected and StoreSource(config).checksums != record.inputs:
            raise UserError(changed_message)
        logger.info("Using the data that the run was trained on, from %s.", run.store)
        return run.store

    try:
        features = find_v1_features(run, config) if is_v1 else run.verify_features()
        inherited_keys = np.load(run.inherited_keys) if record.parent else None
        # Only a version 1 run may lack its features. The identical log then reproduces them.
        source = StoreSource(config, features, features_version=1, inherited_keys=inherited_keys)
        if is_v1:
            is_unchanged = str(record.data) in compute_v1_data_keys(run, config, source)
        else:
            is_unchanged = source.checksums == record.inputs
        if not is_unchanged and (needs_splits or not features):
            raise UserError(changed_message)
    except UserError as error:
        raise UserError(
            f"{run.path} needs the files that it was trained on, to rebuild its store. "
            f"{store_error}\n{error}\nIf the original files are elsewhere, add data.root=DIRECTORY."
        ) from None
    logger.info("Rebuilding the store of %s. %s", run.path, store_error)
    if not is_unchanged:
        logger.warning("%s Its vocabularies are applied to the current files.", changed_message)
    if not (is_unchanged and os.access(run.path, os.W_OK)):
        return source.open_cached().path
    _install_store(run, config, source)
    if is_v1:
        run.record_data(record.job)
    return run.store


def _get_input_names(config: DataConfig) -> list[object]:
    """Returns the settings that select the input files, other than their root directory."""
    sources = config.events, config.users, config.items
    return [config.dataset, config.simulator, *(source and source.path for source in sources)]


def _install_store(run: RunDirectory, config: DataConfig, source: StoreSource) -> None:
    """Links the cached store into the run, or builds it there if the cache is of no use."""
    cache_directory = get_store_directory(config)
    is_ephemeral = config.cache is None and "TORCHREC_EXT_EPHEMERAL_HOME" in os.environ
    if not (cache_directory / source.key).exists() and (
        is_ephemeral or not _is_writable(cache_directory)
    ):
        source.build(run.store)
        return
    cached_store = source.open_cached()
    with write_atomically(run.store, overwrite=True) as directory:
        shutil.copytree(cached_store.path, directory, copy_function=_link_or_copy)


def _is_writable(directory: Path) -> bool:
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    return directory.is_dir() and os.access(directory, os.W_OK)


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:  # They are on different file systems, or on one without hard links.
        shutil.copyfile(source, destination)
