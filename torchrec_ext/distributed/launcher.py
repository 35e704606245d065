"""``torchrun`` with timeouts for clusters, ending with the error of the rank that failed first.

When one rank fails, the others then fail with broken connections. ``torchrun`` orders
failures by the second, so it often reports one of those. Run this module with ``torchrun``'s
arguments. Ranks report their errors through `failures.reporting_failure`.
"""

import math
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch.distributed import run as torchrun
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure
from torch.distributed.launcher import api as launcher_api

from torchrec_ext.distributed.failures import write_error_file
from torchrec_ext.distributed.timeouts import (
    RENDEZVOUS_TIMEOUT,
    SHUTDOWN_TIMEOUT,
    SHUTDOWN_TIMEOUT_VARIABLE,
)

# A rank that writes no error file is detected late, and its time is rounded down to the second.
_DETECTION_DELAY_SECONDS = 2


def launch(arguments: Sequence[str]) -> int:
    """Runs ``torchrun`` with these arguments, and returns the exit status."""
    options = torchrun.parse_args(arguments)
    _set_default_timeouts(options)
    if options.max_restarts:
        # In torchrun's own store, restarted ranks would find their predecessors' addresses.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    try:
        torchrun.run(options)
    except ChildFailedError as error:
        rank, failure = min(error.failures.items(), key=lambda item: _get_failure_time(item[1]))
        message = f"Rank {rank} failed first: {_describe_failure(failure)}"
        write_error_file(message)
        print(message, file=sys.stderr)
        return 1
    except SignalException as stop:
        return 128 + stop.sigval
    return 0


def _set_default_timeouts(options: Namespace) -> None:
    # read_timeout limits the wait for the node that hosts the rendezvous, and join_timeout the wait
    # for the others. The caller's own values come last, and so take precedence.
    defaults = f"read_timeout={RENDEZVOUS_TIMEOUT},join_timeout={RENDEZVOUS_TIMEOUT}"
    options.rdzv_conf = ",".join(filter(None, [defaults, options.rdzv_conf]))
    os.environ.setdefault(SHUTDOWN_TIMEOUT_VARIABLE, str(SHUTDOWN_TIMEOUT))
    if "shutdown_timeout" not in options:
        vars(launcher_api)["LocalElasticAgent"] = _AgentWithShutdownTimeout


class _AgentWithShutdownTimeout(LocalElasticAgent):
    """For PyTorch 2.11, whose agent ignores the variable and sends SIGKILL after 30 seconds."""

    def _shutdown(self, death_sig: signal.Signals | None = None, timeout: int = 30) -> None:
        # `death_sig` is None when a rank has failed, and then no checkpoint can be saved.
        if death_sig and self._pcontext:
            self._pcontext.close(death_sig, int(os.environ[SHUTDOWN_TIMEOUT_VARIABLE]))
        super()._shutdown()


def _get_failure_time(failure: ProcessFailure) -> float:
    if Path(failure.error_file).is_file():
        return Path(failure.error_file).stat().st_mtime
    was_terminated = failure.exitcode in (-signal.SIGTERM, 128 + signal.SIGTERM)
    return math.inf if was_terminated else failure.timestamp - _DETECTION_DELAY_SECONDS


def _describe_failure(failure: ProcessFailure) -> str:
    message: Any = failure.message
    if isinstance(message, dict):
        return message["message"]
    if failure.exitcode < 0:
        return f"it was killed by {failure.signal_name()}."
    return f"it exited with status {failure.exitcode}."


if __name__ == "__main__":
    sys.exit(launch(sys.argv[1:]))
