"""Calibration of served scores, which exclude the bias network.

The loss sees only the sum of the head's logit and the bias network's, so it doesn't determine which
of them holds a constant. Whatever the bias network holds would be missing from every served score.
"""

import torch
from torch import Tensor

from torchrec_ext.config.run import Config
from torchrec_ext.data.store import Store
from torchrec_ext.distributed.ranks import Ranks
from torchrec_ext.models.ranker import Ranker
from torchrec_ext.training.context import DistributedContext
from torchrec_ext.training.evaluation import build_evaluation_batches, evaluation_mode

_BISECTION_STEPS = 32


def center_bias_network(
    ranker: Ranker, config: Config, store: Store, context: DistributedContext
) -> None:
    """Moves a constant from the bias network to the head, which leaves the loss unchanged.

    Afterwards, a sample of training rows has the same mean score with and without the bias network.
    Every rank must call it.
    """
    # The inner product of two towers has no bias term to receive the constant.
    if ranker.display is None or config.model.towers or not config.train.center_bias:
        return
    batches = build_evaluation_batches(config, store, "train", context, shuffle_seed=0, bias=True)
    batch = next(batches.iterate()).batch.to(context.device)
    with evaluation_mode(ranker):
        outputs = ranker.predict(batch)[0].cpu(), ranker.display(batch).cpu()
    by_rank = Ranks().all_gather(outputs)
    logits, bias = (torch.cat(parts).double() for parts in zip(*by_rank, strict=True))
    ranker.move_offset_to_head(_find_equivalent_offset(logits, bias))


def _find_equivalent_offset(logits: Tensor, bias: Tensor) -> float:
    """Solves ``mean(sigmoid(logits + offset)) = mean(sigmoid(logits + bias))`` by bisection."""
    expected, low, high = (logits + bias).sigmoid().mean(), bias.min().item(), bias.max().item()
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        is_too_low = (logits + middle).sigmoid().mean() < expected
        low, high = (middle, high) if is_too_low else (low, middle)
    return (low + high) / 2
