"""Starting a run from the features, weights and optimizer state of a parent run."""

import logging
import re
from collections.abc import Collection
from pathlib import Path
from typing import Literal

from torch import nn
from torch.optim import Optimizer

from torchrec_ext.artifacts import compute_checksum
from torchrec_ext.config.data import DataConfig
from torchrec_ext.config.loading import find_differences
from torchrec_ext.config.run import Config
from torchrec_ext.config.stored import inherit_added_settings
from torchrec_ext.data.prepare import StoreSource
from torchrec_ext.distributed.checkpoints import MANIFEST, Checkpoints, verify
from torchrec_ext.distributed.ranks import Ranks
from torchrec_ext.distributed.snapshot import read_metadata
from torchrec_ext.distributed.tables import Table, TableKey
from torchrec_ext.errors import UserError
from torchrec_ext.training.run_directory import Parent, RunDirectory
from torchrec_ext.training.run_store import read_fitted_data

logger = logging.getLogger(__name__)

# The settings that affect neither the shape nor the meaning of a weight or of optimizer state.
_CHANGEABLE_SETTINGS = re.compile(
    r"""(
        data\.(dataset|simulator|root|cache|events|users|items|keep|split|allow_leakage)
        | data\.(max_candidates|weight|implicit|histories\.[^.]+\.(max_length|within))
        | data\.features\.\w+\.[^.]+\.min_count
        | model\.(search_backend|task_weights|serving_weights|product\.l2)
        | model\..+\.(dropout|top_k|refresh_every|recall_at)
        | train\.(?!table_optimizer)\w+ | sharding | sizes
    )(\..*)?""",
    re.VERBOSE,
)


def resolve_parent(
    run: RunDirectory, config: Config, init_from: Path | None
) -> tuple[Config, Parent | None]:
    """Returns the config to train with, and the parent of ``run``, which is new or resumes."""
    if run.has_started():
        parent = run.read_record().parent
        if init_from and (parent is None or parent.path != init_from.resolve()):
            origin = parent.path if parent else "random weights"
            raise UserError(
                f"Can't resume {run.path} with --init-from {init_from}: it started from {origin}."
            )
    elif init_from:
        parent_run = RunDirectory(init_from)
        parent_config = parent_run.load_config()
        config = inherit_added_settings(config, parent_config)
        _check_settings(parent_config, config, init_from)
        parent = _describe_parent(parent_run)
    else:
        parent = None
    if parent and config.data.split.by == "none" and parent.epochs < config.train.epochs:
        logger.info(
            "A final fit can't stop early, so it trains for %d epoch(s), as the best checkpoint of "
            "%s did.",
            parent.epochs,
            parent.path,
        )
        settings = config.train.model_copy(update={"epochs": parent.epochs})
        config = config.model_copy(update={"train": settings})
    return config, parent


def create_store_source(parent: Parent, config: DataConfig) -> StoreSource:
    """Returns ``config``'s inputs, with the parent's features and the rows that it trained on."""
    parent_run = RunDirectory(parent.path)
    parent_config = parent_run.load_config().data
    # These only locate the parent's data, in case it has no store of its own.
    locations = {"cache": config.cache or parent_config.cache}
    if not (parent_config.root or Path()).is_dir():
        locations["root"] = config.root
    try:
        fitted = read_fitted_data(parent_run, parent_config.model_copy(update=locations), ["train"])
    except UserError as error:
        raise UserError(
            f"{error}\nFor a warm start, first restore that run's store with "
            f"`torchrec-ext evaluate {parent.path} data.root=DIRECTORY`."
        ) from None
    return StoreSource(config, fitted.features, inherited_keys=fitted.row_keys, grow_features=True)


def load_parent_checkpoint(
    parent: Parent, model: nn.Module, optimizer: Optimizer, tables: dict[TableKey, Table]
) -> None:
    """Loads the parent's best checkpoint into a model whose ``tables`` may have more rows."""
    parent_run = RunDirectory(parent.path)

    def select_checkpoint() -> Literal["best", "latest"]:
        parent_run.read_record()
        if _compute_identity(parent_run.find_checkpoint()) != parent.checksum:
            raise UserError(
                f"The best checkpoint of {parent.path} has changed since the warm start began. "
                "Start again with another --out."
            )
        return parent_run.select_checkpoint()

    def list_collections(is_trained: bool) -> Collection[str]:
        return {key[0] for key, table in tables.items() if table.weight.requires_grad == is_trained}

    Checkpoints(parent_run.checkpoints).load(
        model,
        optimizer,
        Ranks().run_on_rank_zero(select_checkpoint),
        # Pretrained vectors come from the new store, and a key table refills as it is searched.
        skip=list_collections(is_trained=False),
        allow_growth=list_collections(is_trained=True),
        restore_settings=False,
    )
    logger.info("Starting from the weights and optimizer state of %s.", parent.path)


def _describe_parent(run: RunDirectory) -> Parent:
    verify(checkpoint := run.find_checkpoint())
    if not run.metrics.exists():
        logger.warning(
            "%s hasn't finished training, but all of its training rows count as trained on.",
            run.path,
        )
    state = read_metadata(checkpoint)["state"]
    epochs = state["epoch"] + (state["position"] > 0)
    return Parent(path=run.path.resolve(), checksum=_compute_identity(checkpoint), epochs=epochs)


def _compute_identity(checkpoint: Path) -> str:
    """A checkpoint's manifest has the checksums of all its files."""
    return compute_checksum(checkpoint / MANIFEST)


def _check_settings(parent_config: Config, config: Config, path: Path) -> None:
    def list_names(config: Config) -> list[str]:
        features = (name for _, name, _ in config.data.features.list_entries())
        return [*config.data.tasks, *features, *config.data.histories, *config.model.interests]

    keys = find_differences(parent_config.model_dump(), config.model_dump())
    changed = [key for key in keys if not _CHANGEABLE_SETTINGS.fullmatch(key)]
    # The dense layers' columns are in this order, and a permutation would keep their shapes.
    if not changed and list_names(parent_config) != list_names(config):
        changed = ["the order of tasks, features, histories or interests"]
    if changed:
        raise UserError(
            f"Can't start from {path} with changes to {', '.join(changed)}: its weights depend on "
            "those settings. Restore them, or train without --init-from."
        )
