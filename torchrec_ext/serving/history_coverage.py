"""Counts the rows of an input whose user has no earlier event."""

import logging

import numpy as np

from torchrec_ext.errors import UserError
from torchrec_ext.serving.event_index import EventIndex

logger = logging.getLogger(__name__)


class HistoryCoverage:
    """Compares an input's users with those of an index."""

    def __init__(self, index: EventIndex) -> None:
        self._index = index
        self._row_count = self._matched_count = self._nonempty_count = 0

    def update(self, users: np.ndarray, times: np.ndarray) -> None:
        """Counts a chunk, given each row's user key and request time."""
        starts, ends = self._index.get_user_ranges(users)
        is_matched = starts < ends
        first_times = self._index.events.times[starts[is_matched]]
        self._row_count += len(users)
        self._matched_count += len(first_times)
        self._nonempty_count += int(np.count_nonzero(first_times < times[is_matched]))

    def report(self, user_column: str, allow_unmatched: bool) -> None:
        """Logs the fraction of empty histories. Raises ``UserError`` if no user has any event."""
        if not self._row_count:
            return
        if not self._matched_count and not allow_unmatched:
            raise UserError(
                f"none of the {self._row_count:,} values of column {user_column!r} occurs in "
                "--history. Check that both files spell the IDs alike or, if none of these users "
                "has events, pass --allow-unknown-ids."
            )
        fraction = 1 - self._nonempty_count / self._row_count
        logger.info("The history is empty in %.1f%% of the rows", 100 * fraction)
