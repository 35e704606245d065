"""Sets up the process that runs a command: its logging, its imports and its ranks."""

import gc
import logging
import os
import sys
import uuid
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from torchrec_ext import environment_check
from torchrec_ext.errors import UserError


class _MessageFormatter(logging.Formatter):
    """Formats INFO records as plain text, and prefixes the others with their level."""

    def format(self, record: logging.LogRecord) -> str:
        prefix = "" if record.levelno == logging.INFO else f"{record.levelname.lower()}: "
        return prefix + super().format(record)


@contextmanager
def log_to_stderr() -> Iterator[None]:
    """Prints the package's log records. Ranks other than 0 print only errors."""
    logger, handler = logging.getLogger("torchrec_ext"), logging.StreamHandler()
    handler.setFormatter(_MessageFormatter())
    level, propagate = logger.level, logger.propagate
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    # Libraries add handlers to the root logger, which would print each record again.
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def launch_ranks(rank_count: int) -> None:
    """Runs this command on ``rank_count`` ranks and exits. In a rank, it returns instead."""
    if rank_count == 1 or "RANK" in os.environ:
        return load_torchrec()
    if (report := environment_check.check_environment()).problems:
        raise UserError(str(report))
    with pause_garbage_collection():
        from torchrec_ext.distributed.launcher import launch

    os.environ.setdefault(
        "OMP_NUM_THREADS", str(max(len(os.sched_getaffinity(0)) // rank_count, 1))
    )
    os.environ["TORCHREC_EXT_JOB"] = uuid.uuid4().hex
    # torchrun fills in templates of its own, where $$ is a dollar sign.
    arguments = [argument.replace("$", "$$") for argument in sys.argv[1:]]
    options = ["--standalone", "--local-addr=localhost", f"--nproc-per-node={rank_count}"]
    raise typer.Exit(launch([*options, "-m", "--", "torchrec_ext", *arguments]))


def load_torchrec() -> None:
    """Imports TorchRec without its warnings, or raises a `UserError` that says what is missing."""
    # TorchRec warns of its own use of deprecated PyTorch, which our users can do nothing about.
    warnings.filterwarnings("ignore", module=r"(torch|torchrec|fbgemm_gpu)\.")
    try:
        with pause_garbage_collection():
            environment_check.require_torchrec()
    except ImportError as error:
        raise UserError(str(error)) from None
    for name in ("torchrec", "fbgemm_gpu", "torch.fx._symbolic_trace"):
        logging.getLogger(name).setLevel(logging.ERROR)


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Keeps the garbage collector off PyTorch's modules, which saves a third of the start-up."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
