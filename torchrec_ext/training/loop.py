"""The training loop, for one rank or many."""

import logging
import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from torchrec.distributed import DistributedModelParallel

from torchrec_ext.config.run import Config
from torchrec_ext.data.batches import Batches, Step
from torchrec_ext.data.store import Store
from torchrec_ext.distributed.checkpoints import Checkpoints
from torchrec_ext.distributed.ranks import Ranks
from torchrec_ext.errors import Preempted, UserError
from torchrec_ext.models.networks.autoint import AutoIntConfig
from torchrec_ext.ops.attention import get_attention_backend
from torchrec_ext.ops.search import get_default_backend
from torchrec_ext.ops.triton import supports_interaction
from torchrec_ext.training.bias_centering import center_bias_network
from torchrec_ext.training.checkpoint_trigger import CheckpointTrigger
from torchrec_ext.training.context import DistributedContext
from torchrec_ext.training.evaluation import predict_split
from torchrec_ext.training.monitor import Monitor
from torchrec_ext.training.pipeline import StepPipeline
from torchrec_ext.training.prefetch import prefetch_steps
from torchrec_ext.training.state import TrainState

logger = logging.getLogger(__name__)

# Steps between reads of the loss, each of which waits for the device.
_LOG_INTERVAL = 20
_INVERSE_DECAY_PER_EPOCH = 4


class _StepRecord(NamedTuple):
    """A step's results on this rank. ``hits`` has (retrieved, expected) counts for each search."""

    step: int
    global_rows: int
    loss: Tensor
    hits: list[int | Tensor]


class Trainer:
    """Trains a sharded ranker, from the latest of ``checkpoints`` if there is one."""

    def __init__(
        self,
        model: DistributedModelParallel,
        optimizer: torch.optim.Optimizer,
        config: Config,
        store: Store,
        checkpoints: Checkpoints,
        context: DistributedContext,
    ) -> None:
        self.model, self.optimizer, self.config = model, optimizer, config
        self.store, self.checkpoints, self.context = store, checkpoints, context
        self.batches = Batches(
            store,
            "train",
            config.train.batch_size,
            rank=context.rank,
            world_size=context.world_size,
            shuffle_seed=config.train.seed,
            histories=config.histories,
            bias=True,
            group_size=config.train.listwise.requests if config.train.listwise else None,
            negative_rate=config.train.negative_rate,
            in_batch=config.train.in_batch_softmax is not None,
        )
        self.searches = model.module.fields.get_searches()
        if config.train.compile:
            model.module.compile_dense_modules()
        self.pipeline = StepPipeline(model, optimizer, context, config.train.mixed_precision)

        # A checkpoint restores the decayed rates, which the scheduler must not take as its base.
        for group in optimizer.param_groups:
            group["initial_lr"] = group["lr"]
        self.state = TrainState()
        if Ranks().run_on_rank_zero(lambda: checkpoints.latest):
            self.state = TrainState(**checkpoints.load(model, optimizer))
            logger.info("Resuming from step %d.", self.state.step)
        # `build_optimizer` puts the dense layers' parameter group first.
        factors: list[Callable[[int], float]] = [
            partial(self._compute_lr_factor, i == 0) for i in range(len(optimizer.param_groups))
        ]
        self.scheduler = LambdaLR(optimizer, factors)

        self._unread_records: list[_StepRecord] = []
        self._last_read_time = time.monotonic()

    def fit(self, monitor: Monitor) -> TrainState:
        """Trains until the last epoch or early stopping.

        Raises:
            Preempted: After a SIGTERM to any rank, once a checkpoint is saved.
        """
        state, settings = self.state, self.config.train
        self._log_setup()
        self.model.train()
        self._last_read_time = time.monotonic()
        with (
            CheckpointTrigger(self.context, 60 * settings.checkpoint_minutes) as trigger,
            prefetch_steps(self._plan_steps(state.epoch, state.position), self.context) as steps,
        ):
            while state.epoch < settings.epochs and not state.should_stop_early(settings.patience):
                self._train_until_validation(steps, monitor, trigger)
                center_bias_network(self.model.module, self.config, self.store, self.context)
                # A final fit has no validation rows, so its latest checkpoint is its best.
                is_best = True
                if self.store.get_row_count("validation"):
                    self._validate()
                    monitor.log_validation(state.validations[-1])
                    is_best = state.best_validation is state.validations[-1]
                self._save_checkpoint(trigger, is_best)
        return state

    def _log_setup(self) -> None:
        model, device = self.config.model, self.context.device
        logger.info(
            "Training on %s rows with %d %s rank(s).",
            f"{self.store.get_row_count('train'):,}",
            self.context.world_size,
            device.type,
        )
        if model.interests:
            logger.info("Attention kernel: %s.", get_attention_backend(device))
        if self.searches:
            logger.info("Search kernel: %s.", model.search_backend or get_default_backend(device))
        if model.autoint:
            logger.info("AutoInt kernel: %s.", self._get_interaction_backends(model.autoint))

    def _get_interaction_backends(self, settings: AutoIntConfig) -> str:
        """Names the kernels of AutoInt's layers, whose input widths may select different ones."""
        field_count = len(self.model.module.fields.dims)
        widths = [settings.dim, settings.heads * settings.head_dim][: settings.layers]
        inputs = [torch.empty(0, field_count, w, device=self.context.device) for w in widths]
        with self.pipeline.autocast():
            supported = [supports_interaction(x, settings.head_dim) for x in inputs]
        return " and ".join(dict.fromkeys("triton" if flag else "torch" for flag in supported))

    def _plan_steps(self, first_epoch: int, position: int) -> Iterator[Callable[[], Step]]:
        for epoch in range(first_epoch, self.config.train.epochs):
            yield from self.batches.plan_steps(epoch, position if epoch == first_epoch else 0)

    def _train_until_validation(
        self, steps: Iterator[Step], monitor: Monitor, trigger: CheckpointTrigger
    ) -> None:
        state, request_count = self.state, self.batches.request_count
        validation_count = self.config.train.validations_per_epoch
        next_validation = state.position * validation_count // request_count + 1

        def is_last(step: Step) -> bool:
            return step.position * validation_count >= next_validation * request_count

        def take_steps() -> Iterator[Step]:
            # The pipeline reads ahead, and must be empty when validation calls the model.
            for step in steps:
                yield step
                if is_last(step):
                    return

        for step, loss in self.pipeline.run_steps(take_steps()):
            self._record_step(step, loss)
            self.scheduler.step()
            # A run that resumed from a checkpoint just before a validation would skip it.
            is_save_due = not is_last(step) and trigger.poll()
            if is_save_due or is_last(step) or state.step == 1 or state.step % _LOG_INTERVAL == 0:
                self._read_records(monitor)
            if is_save_due:
                self._save_checkpoint(trigger)

    def _record_step(self, step: Step, loss: Tensor) -> None:
        state = self.state
        state.step += 1
        state.epoch += step.position // self.batches.request_count
        state.position = step.position % self.batches.request_count
        hits = [
            count
            for search in self.searches.values()
            for count in (search.hits.popitem()[1] if search.hits else (0, 0))
        ]
        self._unread_records.append(_StepRecord(state.step, step.global_rows, loss, hits))

    def _read_records(self, monitor: Monitor) -> None:
        """Reads the latest steps' results from the device, sums them over the ranks and logs them.

        Raises:
            UserError: On every rank, if a loss is not finite.
        """
        state, records, self._unread_records = self.state, self._unread_records, []
        losses = torch.stack([record.loss for record in records]).tolist()
        totals = self.context.all_reduce_sum(
            [[loss, *map(int, record.hits)] for loss, record in zip(losses, records, strict=True)]
        )
        for record, (loss, *hits) in zip(records, totals, strict=True):
            if not math.isfinite(loss):
                raise UserError(
                    f"The loss is {loss} at step {record.step}, so training has stopped without "
                    "saving that step. Try a lower train.lr or train.table_lr."
                )
            state.loss_sum += loss
            state.loss_rows += record.global_rows
            for name, retrieved, expected in zip(self.searches, hits[::2], hits[1::2], strict=True):
                if expected:
                    state.hit_rates.setdefault(name, []).append((record.step, retrieved / expected))
                    monitor.log_hit_rate(name, record.step, retrieved / expected)
        if records[0].step == 2:
            # The first step compiled or loaded kernels, which would skew the throughput.
            state.rows, state.seconds = 0, 0.0
        row_count, now = sum(record.global_rows for record in records), time.monotonic()
        state.rows += row_count
        state.seconds += now - self._last_read_time
        self._last_read_time = now
        mean_loss = sum(total[0] for total in totals) / row_count
        monitor.log_training(state, self._get_fractional_epoch(), mean_loss)

    def _validate(self) -> None:
        state, ranker = self.state, self.model.module
        with predict_split(ranker, self.config, self.store, "validation", self.context) as outputs:
            tasks = Ranks().run_on_rank_zero(outputs.compute_metrics)
        names = dict.fromkeys(["auc", self.config.train.stopping_metric])
        if undefined := [task for task in tasks if any(tasks[task][n] is None for n in names)]:
            raise UserError(
                f"train.stopping_metric is undefined for {undefined}: no user has both classes in "
                "the validation rows."
            )
        state.validations.append(
            {
                "step": state.step,
                "epoch": self._get_fractional_epoch(),
                "train_loss": state.loss_sum / state.loss_rows,
                **{n: statistics.fmean(task[n] for task in tasks.values()) for n in names},
                "tasks": tasks,
            }
        )
        state.loss_sum, state.loss_rows = 0.0, 0

    def _save_checkpoint(self, trigger: CheckpointTrigger, is_best: bool = False) -> None:
        assert not self._unread_records, "every loss must be checked before a checkpoint"
        state = self.state
        self.checkpoints.save(state.step, self.model, self.optimizer, vars(state), best=is_best)
        trigger.reset()
        if trigger.is_preempted:
            raise Preempted(f"Saved step {state.step} on SIGTERM. Pass --resume to continue.")
        self._last_read_time = time.monotonic()

    def _get_fractional_epoch(self) -> float:
        return self.state.epoch + self.state.position / self.batches.request_count

    def _compute_lr_factor(self, is_dense: bool, _step: int) -> float:
        settings, epoch = self.config.train, self._get_fractional_epoch()
        if settings.schedule == "linear":
            return 1 - epoch / settings.epochs
        # Adagrad, the tables' default optimizer, decays each row's rate by itself.
        if settings.schedule == "inverse" and is_dense:
            return 1 / (1 + _INVERSE_DECAY_PER_EPOCH * epoch)
        return 1.0
