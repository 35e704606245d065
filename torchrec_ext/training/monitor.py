"""Rank 0's output during a run: a progress bar, log lines and TensorBoard curves."""

import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rich.progress import BarColumn, Progress, TimeRemainingColumn
from torch.utils.tensorboard import SummaryWriter

from torchrec_ext.reporting.console import MAIN_METRICS
from torchrec_ext.training.context import DistributedContext
from torchrec_ext.training.state import TrainState

logger = logging.getLogger(__name__)

_STATUS_INTERVAL_SECONDS = 10


class Monitor(ExitStack):
    """Reports the steps after ``start_step``, and validations, during its ``with`` block."""

    def __init__(
        self, context: DistributedContext, directory: Path, epoch_count: int, start_step: int
    ) -> None:
        super().__init__()
        self._epoch_count, self._last_status_time = epoch_count, time.monotonic()
        self._writer = None
        if context.rank == 0:
            writer = SummaryWriter(str(directory), purge_step=start_step + 1)
            self._writer = self.enter_context(writer)
        columns = "{task.description}", BarColumn(), TimeRemainingColumn()
        is_hidden = context.rank > 0 or not context.console.is_terminal
        bar = Progress(*columns, console=context.console, transient=True, disable=is_hidden)
        self._bar, self._task = self.enter_context(bar), bar.add_task("training", total=epoch_count)

    def log_training(self, state: TrainState, epoch: float, loss: float) -> None:
        """Reports the mean ``loss`` of the steps since the last call."""
        self._write_scalar("train/loss", loss, state.step)
        status = f"epoch {epoch:.2f}/{self._epoch_count}  loss {loss:.4f}"
        status += f"  {state.rows / state.seconds:,.0f} rows/s"
        for name, rates in state.hit_rates.items():
            status += f"  {name} hit rate {rates[-1][1]:.3f}"
        self._bar.update(self._task, completed=epoch, description=status)
        now = time.monotonic()
        if self._bar.disable and now - self._last_status_time > _STATUS_INTERVAL_SECONDS:
            # A log file can't be redrawn, so it gets the bar as a periodic line.
            logger.info(
                "[%s] %s", ("#" * int(20 * epoch / self._epoch_count)).ljust(20, "."), status
            )
            self._last_status_time = now

    def log_hit_rate(self, name: str, step: int, hit_rate: float) -> None:
        """Reports a measurement of the search called ``name``."""
        self._write_scalar(f"hit_rate/{name}", hit_rate, step)

    def log_validation(self, validation: Mapping[str, Any]) -> None:
        """Reports an entry of `TrainState.validations`."""
        message = "epoch %(epoch).2f: train loss %(train_loss).4f, validation AUC %(auc).4f"
        logger.info(message + (", GAUC %(gauc).4f" if "gauc" in validation else ""), validation)
        for task, metrics in validation["tasks"].items():
            for name in MAIN_METRICS:
                if metrics[name] is not None:
                    self._write_scalar(f"{task}/{name}", metrics[name], validation["step"])

    def _write_scalar(self, tag: str, value: float, step: int) -> None:
        if self._writer is not None:
            self._writer.add_scalar(tag, value, step)
