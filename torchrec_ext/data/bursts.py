"""Detects requests whose rows have different times, and no request ID that groups them."""

import numpy as np

from torchrec_ext.config.data import DataConfig
from torchrec_ext.data.reader import find_column
from torchrec_ext.data.timestamps import SECOND
from torchrec_ext.errors import UserError

_MIN_BURST_ROW_COUNT, _MAX_BURST_FRACTION = 20, 0.1


def raise_if_bursts_leak(
    config: DataConfig,
    users: np.ndarray,
    times: np.ndarray,
    requests: np.ndarray | None,
    sampling_rate: float = 1.0,
) -> None:
    """Raises ``UserError`` if many rows follow their user's previous row by under a second.

    Args:
        requests: Each row's request key, if the log has any. Only rows with key 0 are counted.
        sampling_rate: The probability that a row's predecessor is among the given rows.
    """
    if config.is_table or find_column(str(config.time), config.allow_leakage):
        return
    order = np.lexsort((times, users))
    gaps = np.diff(times[order])
    is_in_burst = (np.diff(users[order]) == 0) & (gaps > 0) & (gaps < SECOND)
    if requests is not None:
        is_in_burst &= requests[order[1:]] == 0
    row_count = np.count_nonzero(is_in_burst)
    fraction = min(1.0, row_count / sampling_rate / max(1, len(times)))
    if row_count < _MIN_BURST_ROW_COUNT or fraction <= _MAX_BURST_FRACTION:
        return
    remedy = "Name the column of request IDs with --request or data.request"
    if requests is not None:
        remedy = "Fill in their request IDs, drop them with data.keep"
    raise UserError(
        f"{fraction:.0%} of the rows have no request ID, and follow their user's previous row by "
        "less than a second. If such rows belong to one request, they would see each other's "
        f"labels. {remedy}, or give each request's rows one time. If each row's label is known "
        f"before the next row is scored, add {config.time!r} to data.allow_leakage."
    )
