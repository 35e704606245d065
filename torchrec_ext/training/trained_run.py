"""Opens a trained run, and scores its held-out splits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from torchrec_ext.config.run import Config
from torchrec_ext.data.store import Store
from torchrec_ext.distributed.checkpoints import Checkpoints
from torchrec_ext.distributed.ranks import Ranks
from torchrec_ext.errors import UserError
from torchrec_ext.models.ranker import Ranker
from torchrec_ext.reporting.console import build_metrics_table
from torchrec_ext.training import assembly
from torchrec_ext.training.context import DistributedContext, init_distributed
from torchrec_ext.training.evaluation import predict_split
from torchrec_ext.training.predictions import Predictions
from torchrec_ext.training.run_directory import RunDirectory
from torchrec_ext.training.run_store import open_run_store


class TrainedRun(NamedTuple):
    """A run's best weights in evaluation mode, sharded over the ranks of this job."""

    ranker: Ranker
    config: Config
    store: Store
    context: DistributedContext


@contextmanager
def open_run(
    path: Path, overrides: Sequence[str], *, needs_splits: bool = True
) -> Iterator[TrainedRun]:
    """Loads a run's best checkpoint. Every rank calls it.

    Args:
        needs_splits: See ``open_run_store``.
    """
    run = RunDirectory(path)
    config = run.load_config(overrides)
    with init_distributed(config.train) as context:
        store = open_store(config, run, context, needs_splits=needs_splits)
        ranker = assembly.build_meta_ranker(config, store.schema)
        plan = assembly.load_or_create_plan(ranker, config, context)
        model = assembly.shard_ranker(ranker, plan, context, config.train.seed)
        load_best_weights(run, model)
        yield TrainedRun(ranker.eval(), config, store, context)


def evaluate(path: Path, overrides: Sequence[str]) -> None:
    """Computes a run's validation and test metrics again, and prints them."""
    if RunDirectory(path).load_config().data.split.by == "none":
        raise UserError(
            f"{path} is a final fit, which holds out no rows. Pass new ones as --input."
        )
    with open_run(path, overrides) as (ranker, config, store, context):
        splits = predict_splits(ranker, config, store, context)
        results = {
            name: Ranks().run_on_rank_zero(predictions.compute_metrics)
            for name, predictions in splits
        }
        context.console.print(build_metrics_table(results))


def load_best_weights(run: RunDirectory, model: nn.Module) -> int:
    """Returns the step of the checkpoint that was loaded."""
    which = Ranks().run_on_rank_zero(run.select_checkpoint)
    return Checkpoints(run.checkpoints).load(model, which=which)["step"]


def open_store(
    config: Config,
    run: RunDirectory,
    context: DistributedContext,
    needs_splits: bool = True,
    **options: Any,
) -> Store:
    """Calls `open_run_store` on every rank, and prints the store's notes."""
    store = open_run_store(run, config.data, Ranks(), needs_splits=needs_splits, **options)
    # The notes are about the run's own rows, and would be mistaken for another input's.
    for note in store.notes if needs_splits else ():
        context.console.print(note)
    return store


def predict_splits(
    ranker: Ranker, config: Config, store: Store, context: DistributedContext
) -> Iterator[tuple[str, Predictions]]:
    """Yields each evaluation's name and predictions, which are deleted before the next."""
    if config.data.split.by == "none":
        return
    evaluations = [("validation", "validation", False), ("test", "test", False)]
    if config.train.test_without_ids:
        evaluations.append(("test_without_ids", "test", True))
    for name, split, without_ids in evaluations:
        with predict_split(
            ranker, config, store, split, context, without_ids=without_ids, is_final=True
        ) as outputs:
            yield name, outputs
