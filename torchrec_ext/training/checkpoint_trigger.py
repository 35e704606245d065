"""Agreement between the ranks on when to save a checkpoint outside of validation."""

import signal
import time
from contextlib import ExitStack

import torch
import torch.distributed as dist

from torchrec_ext.training.context import DistributedContext


class CheckpointTrigger(ExitStack):
    """Requests a checkpoint on all ranks after a SIGTERM to any, or every ``interval_seconds``.

    It handles SIGTERM during its ``with`` block. Every rank must make the same calls.

    Attributes:
        is_preempted: Whether all ranks know of a SIGTERM, and so should exit after saving.
    """

    def __init__(self, context: DistributedContext, interval_seconds: float) -> None:
        super().__init__()
        self._context, self._interval_seconds = context, interval_seconds
        self._has_received_sigterm = self.is_preempted = False
        self._deadline = time.monotonic() + interval_seconds
        self._pending: tuple[dist.Work, torch.Tensor] | None = None
        previous_handler = signal.signal(signal.SIGTERM, self._handle_sigterm)
        self.callback(signal.signal, signal.SIGTERM, previous_handler)

    def poll(self) -> bool:
        """Returns whether a checkpoint was due at the previous call.

        The all-reduce runs on the host during the step in between, so no step waits for it.
        """
        is_due = self._finish_all_reduce()
        self._start_all_reduce()
        return is_due

    def reset(self) -> None:
        """Restarts the interval after a checkpoint, and brings `is_preempted` up to date."""
        self._finish_all_reduce()
        self._start_all_reduce()
        self._finish_all_reduce()
        self._deadline = time.monotonic() + self._interval_seconds

    def _handle_sigterm(self, *_: object) -> None:
        self._has_received_sigterm = True

    def _start_all_reduce(self) -> None:
        is_overdue = time.monotonic() > self._deadline
        flags = torch.tensor([self._has_received_sigterm, is_overdue], dtype=torch.int32)
        self._pending = dist.all_reduce(flags, group=self._context.host_group, async_op=True), flags

    def _finish_all_reduce(self) -> bool:
        if self._pending is None:
            return False
        (work, flags), self._pending = self._pending, None
        work.wait()
        sigterm_count, overdue_count = flags.tolist()
        self.is_preempted = sigterm_count > 0
        return self.is_preempted or overdue_count > 0
