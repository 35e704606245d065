"""Fits and encodes the histories that a scan has read from list columns."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa

from torchrec_ext.config.features import CategoricalFeature, ColumnFeature
from torchrec_ext.config.histories import HistoryConfig
from torchrec_ext.data import parsing
from torchrec_ext.data.dictionary import Dictionary, encode_distinct
from torchrec_ext.data.events import Column, concat_ranges, take, to_offsets
from torchrec_ext.data.histories import search_sorted_ranges
from torchrec_ext.data.ordering import EventOrder
from torchrec_ext.data.preparation.scan import Scan
from torchrec_ext.errors import UserError

# Users do repeat items, but not in nearly every positive row.
_MAX_REPEAT_RATE, _MIN_POSITIVE_COUNT = 0.9, 20


class ScannedHistory:
    """The events of one history, in input order.

    Attributes:
        offsets: The range of events of each row, in input order.
        starts: The first event of each row, in the store's order.
        lengths: The number of its events that are earlier than the row's request.
    """

    def __init__(self, scan: Scan, name: str, order: EventOrder, is_train: np.ndarray) -> None:
        self._scan, self._name, self._is_train, self._users = scan, name, is_train, order.users
        self.spec: HistoryConfig = scan.config.histories[name]
        self.offsets = to_offsets(scan.load("list_lengths", name))
        self.times = scan.load("list_times", name)
        self.starts, ends = self.offsets[order.rows], self.offsets[order.rows + 1]
        if self.spec.times:
            parser, latest = scan.features.time_parser, int(order.times_ascending[-1])
            if parser.has_larger_unit(self.times, latest).any() and not scan.config.time_format:
                raise UserError(
                    f"the times in the list {self.spec.times!r} are too small for the unit of "
                    f"{scan.config.time!r}, {parser.format}. Give both columns the same unit."
                )
            ends = search_sorted_ranges(self.times, self.starts, ends, order.times)
        self.lengths = ends - self.starts

    def load_text(self, column: str) -> tuple[pa.Array, np.ndarray]:
        """Returns distinct values and each event's code. With no such list, all are missing."""
        if column in self.spec.lists:
            return self._scan.load_list(self._name, column)
        return pa.array([""], pa.large_string()), np.zeros(len(self.times), np.int32)

    def load_training_text(self, column: str) -> tuple[pa.Array, np.ndarray]:
        """Like `load_text`, for the events that training rows read."""
        values, codes = self.load_text(column)
        return values, take(codes, self._training_events)

    def find_training_owners(self) -> np.ndarray:
        """Returns a code for each event of `load_training_text`, which its copies share.

        It is the user's or, without users, that of the preceding item in the list.
        """
        config, lengths = self._scan.config, self.lengths[self._is_train]
        if config.user:
            return self._users[self._is_train].repeat(lengths)
        preceding = np.roll(self.load_training_text(str(config.item))[1], 1)
        preceding[to_offsets(lengths)[:-1][lengths > 0]] = 0
        return preceding

    def encode_features(self) -> Iterator[tuple[str, Column]]:
        """Yields the outcomes, and the item features that have a list."""
        features = self._scan.features
        for name, column in features.config.get_list_features(self.spec).items():
            values, codes = self.load_text(column)
            yield name, features.encode(name, values).take(codes)

    def find_item_codes(self, item_ids: pa.Array) -> np.ndarray:
        """Returns each event's index in ``item_ids``, which is 0 for any other item."""
        (dictionary := Dictionary()).add(item_ids)
        values, codes = self.load_text(str(self._scan.config.item))
        return take(dictionary.find(values).clip(min=0), codes)

    def find_leakage(self, labels: np.ndarray, items: np.ndarray, codes: np.ndarray) -> str | None:
        """Returns the evidence that lists include their own row's event if it is positive.

        Args:
            labels: ``[rows, tasks]``, boolean.
            items: Each row's item code.
            codes: The result of `find_item_codes`.
        """
        rows = np.flatnonzero(self._is_train & (self.lengths > 0))
        is_own = codes[self.starts[rows] + self.lengths[rows] - 1] == items[rows]
        for task, is_positive in zip(self._scan.config.tasks, labels[rows].T, strict=True):
            if is_positive.sum() >= _MIN_POSITIVE_COUNT:
                positive_rate = is_own[is_positive].mean()
                negative_rate = is_own[~is_positive].sum() / max((~is_positive).sum(), 1)
                if positive_rate > _MAX_REPEAT_RATE and negative_rate < positive_rate / 2:
                    return (
                        f"its latest item is the row's own in {positive_rate:.0%} of the rows "
                        f"where {task!r} is positive, and in {negative_rate:.0%} of the others"
                    )
        return None

    @cached_property
    def _training_events(self) -> np.ndarray:
        return concat_ranges(self.starts[self._is_train], self.lengths[self._is_train])


def add_list_counts(
    histories: list[ScannedHistory],
    column: str,
    spec: CategoricalFeature,
    values: pa.Array,
    counts: np.ndarray,
) -> tuple[pa.Array, np.ndarray]:
    """Extends a column's ``values`` and training ``counts`` with those of the lists.

    A value counts once for each user who has it in a list, if they outnumber its rows. A sum would
    count a click again in each later history, and being in the vocabulary would reveal the label.
    """
    parts = [history.load_training_text(column) for history in histories]
    text = [
        parsing.to_text(values),
        *(parsing.to_text(parsing.extract_group(spec, v)) for v, _ in parts),
    ]
    distinct, codes = encode_distinct(pa.concat_arrays(text))
    row_codes, *list_codes = np.split(codes, np.cumsum([len(part) for part in text[:-1]]))
    keys = np.concatenate([take(c, part[1]) for c, part in zip(list_codes, parts, strict=True)])
    if spec.min_count > 1:
        pairs = np.concatenate([h.find_training_owners() for h in histories], dtype=np.int64)
        pairs *= len(distinct)
        pairs += keys
        # `np.unique` hashes, which for this many distinct keys is far slower than sorting.
        pairs.sort()
        is_first = np.ones(len(pairs), bool)
        np.not_equal(pairs[1:], pairs[:-1], out=is_first[1:])
        pairs %= len(distinct)
        keys = pairs[is_first]
    row_counts = np.bincount(row_codes, counts, len(distinct)).astype(np.int64)
    return distinct, np.maximum(row_counts, np.bincount(keys, minlength=len(distinct)))


def load_training_numbers(
    histories: list[ScannedHistory], scan: Scan, name: str, spec: ColumnFeature
) -> np.ndarray:
    """Returns a numeric feature's value for each event that training rows read."""
    parts = (history.load_training_text(spec.column or name) for history in histories)
    return np.concatenate([take(scan.features.parse_numbers(name, v), c) for v, c in parts])
