"""Reports a rank's failure to the launcher."""

import json
import os
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchrec_ext.artifacts import write_text
from torchrec_ext.errors import Preempted, UserError

_ERROR_FILE = "TORCHELASTIC_ERROR_FILE"


def is_error_printed_by_launcher() -> bool:
    """Whether this is a rank under our launcher, which prints the first rank's error once."""
    return {"TORCHREC_EXT_JOB", _ERROR_FILE} <= os.environ.keys()


@contextmanager
def reporting_failure() -> Iterator[None]:
    """Reports an exception that leaves the block to the launcher, if there is one.

    The block must end before the process group is destroyed, which makes the other ranks fail.
    """
    try:
        yield
    except Exception as error:
        expected = isinstance(error, UserError | Preempted)
        write_error_file(str(error) if expected else traceback.format_exc().rstrip())
        raise


def write_error_file(message: str) -> None:
    """Writes a message for whichever launcher started this process."""
    if path := os.environ.get(_ERROR_FILE):
        # The layout that torchrun and torchx both read.
        details = {"py_callstack": "", "timestamp": str(int(time.time()))}
        report = {"message": {"message": message, "extraInfo": details}}
        with suppress(OSError):  # A full disk must not hide the error itself.
            write_text(Path(path), json.dumps(report), overwrite=True)
