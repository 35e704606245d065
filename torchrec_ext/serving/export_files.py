"""An export's files. They are JSON, YAML, Arrow and safetensors, so opening them runs no code."""

from pathlib import Path, PurePath
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from torchrec_ext.artifacts import (
    check_output_path,
    read_manifest,
    write_atomically,
    write_manifest,
)
from torchrec_ext.config.loading import dump_config, parse_config
from torchrec_ext.config.run import Config
from torchrec_ext.config.stored import add_legacy_values
from torchrec_ext.config.yaml_format import parse_yaml
from torchrec_ext.data.features import Features
from torchrec_ext.data.store import Store
from torchrec_ext.data.store_cache import read_log_checksums
from torchrec_ext.errors import UserError
from torchrec_ext.serving.encoding import Encoding
from torchrec_ext.serving.engine import Engine
from torchrec_ext.serving.entity_features import EntityFeatureStore
from torchrec_ext.serving.weights import ReadRows, build_empty_ranker, build_ranker, load_weights

VERSION = 1
MANIFEST, _CONFIG, _WEIGHTS = "export.json", "config.yaml", "weights.safetensors"


def is_export(path: Path) -> bool:
    """Returns whether ``path`` is the directory of an export."""
    return (path / MANIFEST).is_file()


def check_export_path(path: Path, overwrite: bool) -> None:
    """Raises ``UserError`` unless ``path`` is unused, or is an export that may be replaced."""

    def can_replace(path: Path) -> bool:
        if not is_export(path):
            raise UserError(f"{path} already exists, and is not an export. Choose another --out.")
        return overwrite

    check_output_path(path, can_replace)


def write_export(
    out: Path, config: Config, store: Store, read: ReadRows, bits: int, *, overwrite: bool = False
) -> None:
    """Writes an export atomically."""
    check_export_path(out, overwrite)
    try:
        with write_atomically(out, overwrite=overwrite) as directory:
            directory.mkdir()
            (directory / _CONFIG).write_text(
                dump_config(_remove_local_paths(config)), encoding="utf-8"
            )
            store.features.save(directory / "features")
            entities = EntityFeatureStore.from_store(store)
            entities.save(directory / "known", keep_item_ids=bool(config.model.towers))
            save_file(build_ranker(config, store, read, bits).state_dict(), directory / _WEIGHTS)
            # safetensors writes files that only their owner can read, whatever the umask.
            for file in directory.rglob("*.safetensors"):
                file.chmod((directory / _CONFIG).stat().st_mode)
            fitted_rows = store.get_fitted_rows(), store.get_split("validation")[0]
            until = max(int(store.logged_times[rows].max()) for rows in fitted_rows if len(rows))
            write_manifest(
                directory / MANIFEST,
                VERSION,
                bits=bits,
                fitted_until=until,
                log_start=int(store.logged_times.min()),
                log_checksums=read_log_checksums(store.path) if config.data.time is None else [],
            )
    except (OSError, SafetensorError) as error:
        raise UserError(f"Can't write {out}: {error}") from None


def read_export(path: Path, device: torch.device) -> Engine:
    """Opens an export. It is read into memory, so its files may be replaced afterwards."""
    if not is_export(path):
        advice = "`torchrec-ext export RUN --out DIR` makes one."
        raise UserError(f"{path} is not an export: it has no {MANIFEST}. {advice}")
    manifest, part = read_manifest(path / MANIFEST, VERSION), MANIFEST
    try:
        bits = manifest["bits"]
        # `load_config` would follow `extends` to files outside the export.
        settings = parse_yaml((path / (part := _CONFIG)).read_bytes(), path / _CONFIG)
        config = parse_config(add_legacy_values(settings), path / _CONFIG)
        features = Features.load(path / (part := "features"), config.data)
        entities = EntityFeatureStore.load(path / (part := "known"), config.data)
        part = _WEIGHTS
        ranker = build_empty_ranker(config, features, bits)
        # safetensors maps the file, and a copy over a mapped file kills the process with SIGBUS.
        weights = load_file(path / _WEIGHTS)
        load_weights(ranker, {name: tensor.clone() for name, tensor in weights.items()})
    except (OSError, ValueError, LookupError, TypeError, SafetensorError) as error:
        raise UserError(f"The export {path} can't be used: {part}: {error}") from None
    return Engine(ranker.to(device), Encoding(config, features, entities), device)


def read_log_summary(path: Path) -> dict[str, Any]:
    """Returns the manifest, whose fields on the training log are absent in release 0.1.0.

    ``fitted_until`` is the time of the last training or validation row, and ``log_start`` that of
    the first row. If the log has no time column, ``log_checksums`` has the SHA-256 of each file.
    """
    return read_manifest(path / MANIFEST, VERSION, verify=False)


def _remove_local_paths(config: Config) -> Config:
    """Returns the config without the directories of the machine that trained it."""
    sources = {
        name: source.model_copy(update={"path": PurePath(source.path).name})
        for name in ("events", "users", "items")
        if (source := getattr(config.data, name))
    }
    data = config.data.model_copy(update={"root": None, "cache": None, **sources})
    return config.model_copy(update={"data": data})
