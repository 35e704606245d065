"""Opens a run or an export as an `Engine`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from torchrec_ext.data.store import Store
from torchrec_ext.distributed.ranks import Ranks
from torchrec_ext.errors import UserError
from torchrec_ext.serving.encoding import Encoding
from torchrec_ext.serving.engine import Engine
from torchrec_ext.serving.entity_features import EntityFeatureStore
from torchrec_ext.serving.export_files import is_export, read_export
from torchrec_ext.training.trained_run import open_run


@contextmanager
def open_model(path: Path, overrides: Sequence[str]) -> Iterator[tuple[Engine, Store | None]]:
    """Yields the engine and, for a run, the store of its training log."""
    if not is_export(path):
        with open_run(path, overrides, needs_splits=False) as (ranker, config, store, context):
            encoding = Encoding(config, store.features, EntityFeatureStore.from_store(store))
            yield Engine(ranker, encoding, context.device, Ranks()), store
    elif overrides or int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError(f"{path} is an export, which takes no settings and no --nproc.")
    else:
        yield read_export(path, torch.device("cuda" if torch.cuda.is_available() else "cpu")), None
