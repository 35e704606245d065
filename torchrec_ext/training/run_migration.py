"""Runs of format version 1, which hold no store and no fitted features.

Their ``run.json`` has only a key: a hash of the input files and of the settings, as release 0.1.0
dumped them. It is computed here from the run's own ``config.yaml``, so that it is independent of
today's config classes and store version.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchrec_ext.config.data import DataConfig
from torchrec_ext.config.yaml_format import parse_yaml
from torchrec_ext.data.events import ENTITIES
from torchrec_ext.data.features import read_values
from torchrec_ext.data.parsing import to_keys
from torchrec_ext.data.prepare import StoreSource, get_partitions, get_store_directory
from torchrec_ext.data.row_keys import compute_row_keys
from torchrec_ext.errors import UserError
from torchrec_ext.training.run_directory import RunDirectory

_STORE_VERSION, _KEY_LENGTH = 2, 24


def find_v1_features(run: RunDirectory, config: DataConfig) -> Path | None:
    """Returns the directory of the features that a run was trained with, if it still exists."""
    key = str(run.read_record().data)
    directories = run.path / "stores", get_store_directory(config)
    candidates = (directory / key / "features" for directory in directories)
    return next((path for path in candidates if path.is_dir()), None)


def read_v1_row_keys(store: Path, splits: Sequence[str]) -> np.ndarray:
    """Returns `Store.get_row_keys` for ``splits`` of the store that release 0.1.0 cached."""

    def map_array(name: str) -> np.ndarray:
        return np.load(store / f"{name}.npy", mmap_mode="r")

    try:
        rows = np.concatenate([map_array(f"{split}_rows") for split in splits])
        users, items = (
            to_keys(read_values(store / f"{level}_ids.arrow"), 1)[map_array(f"{level}s")[rows]]
            for level in ENTITIES
        )
        return compute_row_keys(users, items, map_array("times")[rows])
    except (OSError, ValueError, IndexError) as error:
        raise UserError(
            f"The store {store} is damaged ({error}). Delete it, and it is rebuilt from the files "
            "that its run was trained on."
        ) from None


def compute_v1_data_keys(
    run: RunDirectory, config: DataConfig, source: StoreSource
) -> Iterator[str]:
    """Yields the keys that ``source`` would have had in the run's original root, and in its own.

    A key covers each ``name=value`` directory in a file's path, even one above the root.
    """
    data = parse_yaml(run.config.read_bytes(), run.config)["data"]
    root = (config.root or Path()).expanduser().absolute()
    for original_root in Path(data["root"] or ""), root:
        files = [
            [
                [checksum, *get_partitions(_replace_root(file, root, original_root).parent)]
                for file, checksum in zip(paths, checksums, strict=True)
            ]
            for paths, checksums in zip(source.files, source.checksums, strict=True)
        ]
        identity = json.dumps([_STORE_VERSION, _get_v1_settings(data), files])
        yield hashlib.sha256(identity.encode()).hexdigest()[:_KEY_LENGTH]


def _replace_root(file: Path, root: Path, new_root: Path) -> Path:
    return new_root / file.relative_to(root) if file.is_relative_to(root) else file


def _get_v1_settings(data: dict[str, Any]) -> dict[str, Any]:
    settings = _omit_keys(
        data, "dataset", "simulator", "root", "cache", "features", "histories", "bias"
    )
    for source in ("events", "users", "items"):
        settings[source] = data[source] and _omit_keys(data[source], "path")
    features = [
        (side, name, _omit_keys(spec, "dim"))
        for side in ("user", "item", "context", "outcome")
        for name, spec in data["features"][side].items()
    ]
    bucketized = {"kind": "numeric", "scale": "zscore", "buckets": 256, "boundaries": None}
    features += [
        ("bias", f"bias_{name}", {"column": column, "extract": None, **bucketized})
        for name in ("position", "page")
        if (column := (data["bias"] or {}).get(name))
    ]
    histories = [
        (index, history["where"])
        for index, history in enumerate(data["histories"].values())
        if history["where"]
    ]
    return settings | {"features": features, "histories": histories}


def _omit_keys(mapping: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key not in keys}
