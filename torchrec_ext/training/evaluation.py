"""Scoring a split on any number of ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import batched, chain
from typing import Any

import numpy as np
import torch

from torchrec_ext.batch import TARGET, UNKNOWN, Batch, Schema, get_sequence_key
from torchrec_ext.config.run import Config
from torchrec_ext.data.batches import Batches, Step
from torchrec_ext.data.store import Store
from torchrec_ext.distributed.ranks import Ranks
from torchrec_ext.models.ranker import Ranker
from torchrec_ext.modules.features import split_by_key
from torchrec_ext.modules.layers.mmoe import serving_score
from torchrec_ext.training.context import DistributedContext
from torchrec_ext.training.predictions import Predictions
from torchrec_ext.training.prefetch import prefetch_steps
from torchrec_ext.training.split_ranking import compute_catalogue_metrics

# Without gradients, a batch can be this much larger.
_BATCH_SIZE_FACTOR = 4
# Rank 0 receives about this many rows at a time, or one batch if that is larger.
_GATHER_ROWS = 2**16


@contextmanager
def predict_split(
    ranker: Ranker,
    config: Config,
    store: Store,
    split: str,
    context: DistributedContext,
    *,
    without_ids: bool = False,
    is_final: bool = False,
) -> Iterator[Predictions]:
    """Scores every row once, in float32. Rank 0 gets all rows in order, and the others none.

    Args:
        is_final: Whether an implicit-feedback model also ranks the catalogue, which costs more.
    """
    batches, ranks = build_evaluation_batches(config, store, split, context), Ranks()

    def score_step(step: Step) -> list[np.ndarray]:
        if without_ids:
            _replace_ids_with_unknown(step.batch, store.schema)
        logits, towers = ranker.predict(step.batch.to(context.device, non_blocking=True))
        outputs = logits.sigmoid(), serving_score(logits, ranker.serving_weights), *towers
        assert step.batch.labels is not None
        keys = step.rows, step.items, step.batch.labels.numpy()
        return [*keys, *(output.cpu().numpy() for output in outputs)]

    steps_per_gather = max(_GATHER_ROWS // batches.batch_size, 1)
    with Predictions(
        store, config, has_baseline=split == "test" and not without_ids
    ) as predictions:
        with evaluation_mode(ranker), prefetch_steps(batches.plan_steps(), context) as steps:
            for parts in batched(map(score_step, steps), steps_per_gather):
                if by_rank := ranks.gather(parts):
                    columns = list(map(np.concatenate, zip(*chain(*by_rank), strict=True)))
                    # Global batches are consecutive, so sorting each gather sorts the whole split.
                    order = columns[0].argsort(kind="stable")
                    predictions.append(*(column[order] for column in columns))
            if config.data.implicit and is_final and not without_ids:
                predictions.catalogue_metrics = compute_catalogue_metrics(
                    ranker, config, store, split, context.device
                )
        yield predictions


def build_evaluation_batches(
    config: Config, store: Store, split: str, context: DistributedContext, **options: Any
) -> Batches:
    """Builds this rank's batches for scoring. ``options`` go to `Batches`."""
    return Batches(
        store,
        split,
        config.train.batch_size * _BATCH_SIZE_FACTOR,
        rank=context.rank,
        world_size=context.world_size,
        histories=config.histories,
        **options,
    )


@contextmanager
def evaluation_mode(ranker: Ranker) -> Iterator[None]:
    """Runs ``ranker`` in evaluation mode, without gradients, and without compiling it again."""
    was_training = ranker.training
    ranker.eval()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield
    ranker.train(was_training)


def _replace_ids_with_unknown(batch: Batch, schema: Schema) -> None:
    """Sets the user's and the candidates' IDs to `UNKNOWN`, in place."""
    if batch.fields is not None and schema.user_id:
        split_by_key(batch.fields)[schema.user_id][0].fill_(UNKNOWN)
    if batch.items is not None and schema.item_id:
        split_by_key(batch.items)[get_sequence_key(TARGET, schema.item_id)][0].fill_(UNKNOWN)
