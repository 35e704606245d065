"""Infers the settings of histories that are list columns, from the first rows of a file."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchrec_ext.config.data import DataConfig
from torchrec_ext.config.histories import HistoryConfig
from torchrec_ext.config_generator.columns import (
    MIN_EPOCH_SECONDS,
    ColumnProfile,
    profile_column,
    split_words,
)
from torchrec_ext.config_generator.sample import Sample
from torchrec_ext.data import parsing
from torchrec_ext.data.list_parsing import ParsedLists, parse_lists, split_lists
from torchrec_ext.data.reader import Reader, add_error_context, find_column
from torchrec_ext.data.timestamps import TimestampParser
from torchrec_ext.errors import UserError

# In order of precedence, because a list of dates also contains spaces.
_SEPARATORS = "^|;,\x02# "
_PADDING_VALUES = "0", "-1", "[PAD]", "<PAD>", "<pad>", "PAD", "pad"
_GAP_NAME = re.compile(r"gap|delta|diff|ago|elapsed|since|(?<![a-z])ages?(?![a-z])", re.IGNORECASE)
_GAP_UNIT_NAMES = {
    "milliseconds": {"ms", "millis", "milliseconds"},
    "minutes": {"min", "mins", "minute", "minutes"},
    "hours": {"hour", "hours"},
    "days": {"day", "days"},
}
_MIN_MATCH_COUNT, _MIN_AGREEMENT = 20, 0.9


@dataclass
class ListProfile:
    """One history.

    Attributes:
        settings: Its entry in ``data.histories``.
        parallel_lists: The columns whose elements correspond to those of its item IDs.
        outcomes: The profiles of those that describe neither the items nor their times.
        order_evidence: Why ``order`` was chosen.
    """

    id_list: str
    settings: dict[str, Any]
    max_length: int
    parallel_lists: list[str] = field(default_factory=list)
    outcomes: dict[str, ColumnProfile] = field(default_factory=dict)
    order_evidence: str = "assumed: change it if each list starts with its latest event"


class ListProfiler:
    """Finds the lists that are parallel to each of ``id_lists``, and then what each one holds.

    Attributes:
        profiles: One for each of ``id_lists``. `assign_lists` completes them.
    """

    def __init__(self, data: DataConfig, reader: Reader, id_lists: Sequence[str]) -> None:
        if data.item is None:
            raise UserError("--history needs --item, the column of each row's candidate item.")
        self._data, self._item, self._path = data, data.item, reader.path
        for name in id_lists:
            with add_error_context("--history"):
                reader.require_column(name)
        names = list(filter(reader.is_in_every_file, reader.headers[reader.files[0]].names))
        if (head := reader.read_head(names)) is None:
            raise UserError(f"{reader.path}: it has no rows")
        self._row_numbers = 1 + np.flatnonzero(~parsing.find_blank_rows(head))
        self._rows = head.take(self._row_numbers - 1)
        id_lists = list(dict.fromkeys(str(find_column(name, names)) for name in id_lists))
        self.profiles = [self._profile_ids(name) for name in id_lists]
        for name in (name for name in names if name not in id_lists):
            scores = [self._score_parallel(profile, name) for profile in self.profiles]
            if (best := max(scores))[0]:
                self.profiles[scores.index(best)].parallel_lists.append(name)

    def get_columns(self) -> list[str]:
        """Returns the names of all lists."""
        return [name for p in self.profiles for name in (p.id_list, *p.parallel_lists)]

    def assign_lists(
        self, attributes: Mapping[str, tuple[pa.Array, pa.Array]], parser: TimestampParser
    ) -> None:
        """Makes each parallel list an item attribute, the times, the gaps or an outcome.

        Args:
            attributes: For each column that could describe items, some item IDs and their values.
        """
        for profile in self.profiles:
            settings = profile.settings
            self._detect_order_by_user(profile)
            events = self._parse(profile, {name: name for name in profile.parallel_lists})
            for name in profile.parallel_lists:
                unused = {c: pair for c, pair in attributes.items() if c not in settings["lists"]}
                values = events.values[name]
                if column := _find_attribute(events.values[self._item], values, unused):
                    settings["lists"][column] = name
                elif reason := self._assign_times(profile, name, values, events.lengths, parser):
                    if name not in (settings.get("times"), settings.get("gaps")):
                        profile.outcomes[name] = ColumnProfile(None, reason)
                else:
                    sample = Sample({name: values}, max(len(values), 1))
                    profile.outcomes[name] = profile_column(sample, name, values.type)
                    if profile.outcomes[name].kind not in (None, "vectors"):
                        settings["lists"][name] = name
            self._parse(profile, parser=parser)

    def _parse(
        self,
        profile: ListProfile,
        lists: Mapping[str, str] | None = None,
        parser: TimestampParser = TimestampParser("seconds"),  # noqa: B008
    ) -> ParsedLists:
        """Parses the history or, in the order of the file, its item IDs and ``lists``."""
        spec = HistoryConfig(**profile.settings)
        if lists is not None:
            changes = {"lists": {self._item: profile.id_list, **lists}, "order": "oldest_first"}
            spec = spec.model_copy(update=changes)
        with add_error_context(self._path):
            return parse_lists(spec, self._item, self._rows, parser.parse, self._row_numbers)

    def _get_text(self, column: str) -> pa.Array:
        return parsing.to_text(self._rows[find_column(column, self._rows.column_names)])

    def _profile_ids(self, name: str) -> ListProfile:
        values = self._rows[name]
        settings: dict[str, Any] = {"lists": {self._item: name}, "order": "oldest_first"}
        if parsing.is_text(values.type):
            counts = {s: pc.match_substring(values, s).true_count for s in _SEPARATORS}
            max_count = max(counts.values())
            settings["separator"] = next(s for s, count in counts.items() if 2 * count >= max_count)
        separator = settings.get("separator", ",")
        for padding in _PADDING_VALUES:
            with add_error_context(self._path, name):
                lists = split_lists(values, separator, padding)
                is_padding = np.asarray(pc.equal(parsing.to_text(lists.flatten()), padding))
            lengths = parsing.get_list_lengths(lists)
            counts_by_row = np.bincount(np.arange(len(lists)).repeat(lengths), is_padding)
            # A real item is seldom repeated, or the only element, unless it is also a candidate.
            is_candidate = pc.equal(self._get_text(self._item), padding).true_count > 0
            is_fixed_length = lengths.min() == lengths.max()
            if (is_fixed_length and (counts_by_row > 2).mean() > 0.01) or (
                is_padding.any() and not is_candidate and _is_only_at_list_ends(is_padding, lengths)
            ):
                settings["padding"] = int(padding) if padding[-1].isdigit() else padding
                break
        profile = ListProfile(name, settings, 0)
        profile.max_length = int(self._parse(profile).lengths.max(initial=0))
        if lengths.max(initial=0) < 2 and not parsing.is_list(values.type):
            raise UserError(
                f"--history {name}: none of the first {len(values):,} values is a list. Expected "
                f"a Parquet list, brackets, or item IDs joined by one of {_SEPARATORS!r}."
            )
        return profile

    def _score_parallel(self, profile: ListProfile, name: str) -> tuple[float, float]:
        """Returns how well a column's lengths and padding match a history's, and then its name."""
        values, settings = self._rows[name], profile.settings
        element_type = values.type.value_type if parsing.is_list(values.type) else None
        if not (parsing.is_text(values.type) or element_type) or (
            element_type and pa.types.is_struct(element_type)
        ):
            return 0, 0
        options = settings.get("separator", ","), settings.get("padding")
        ids, lists = (split_lists(self._rows[n], *options) for n in (profile.id_list, name))
        lengths = parsing.get_list_lengths(ids)
        is_equal = parsing.get_list_lengths(lists) == lengths
        # A few rows may differ, so that they are reported, and the list isn't taken for a bag.
        if is_equal[lengths > 1].sum() <= 0.8 * (lengths > 1).sum():
            return 0, 0
        ids, elements = (parsing.to_text(part.filter(is_equal).flatten()) for part in (ids, lists))
        is_padding = np.asarray(pc.is_in(ids, pa.array(["", str(options[1])], ids.type)))
        agreement = 1.0
        if is_padding.any():
            padding_values = pc.unique(elements.filter(is_padding))
            has_padding_value = np.asarray(pc.is_in(elements, padding_values))
            agreement = float((has_padding_value == is_padding).mean()) + (len(padding_values) == 1)
        return agreement + is_equal.mean(), SequenceMatcher(None, name, profile.id_list).ratio()

    def _detect_order_by_user(self, profile: ListProfile) -> None:
        """A user's shorter list starts their longer one if new events are appended."""
        if self._data.user is None:
            return
        events = self._parse(profile, {})
        keys = np.split(parsing.to_keys(events.values[self._item]), events.lengths.cumsum()[:-1])
        users = parsing.to_keys(self._get_text(self._data.user))
        votes: Counter[str] = Counter()
        for short, long in pairwise(np.lexsort((events.lengths, users))):
            if users[short] == users[long] and 0 < (size := len(keys[short])) < len(keys[long]):
                votes["oldest_first"] += np.array_equal(keys[short], keys[long][:size])
                votes["newest_first"] += np.array_equal(keys[short], keys[long][-size:])
        for order, count in votes.items():
            if count > max(4, 0.75 * votes.total()):
                profile.settings["order"] = order
                profile.order_evidence = "as in the lists that extend a user's earlier ones"

    def _assign_times(
        self,
        profile: ListProfile,
        name: str,
        values: pa.Array,
        lengths: np.ndarray,
        parser: TimestampParser,
    ) -> str | None:
        """Uses sorted lists as times or gaps. Returns what they hold, or ``None`` if unsorted."""
        settings, is_time = profile.settings, False
        try:
            numbers: np.ndarray = parsing.to_numbers(values)
        except UserError:
            numbers = np.full(len(values), np.nan)
        if self._data.time and not _GAP_NAME.search(name):
            try:
                times, row_times = (
                    parser.parse(values),
                    parser.parse(self._get_text(self._data.time)),
                )
                # Gaps would be times near 0.
                is_time = bool(len(times)) and np.median(times) > np.median(row_times) / 4
                numbers = times if is_time else numbers
            except UserError:
                pass
        steps = np.diff(numbers)[np.diff(np.arange(len(lengths)).repeat(lengths)) == 0]
        increase_count, decrease_count = int((steps > 0).sum()), int((steps < 0).sum())
        if max(increase_count, decrease_count) <= max(
            _MIN_MATCH_COUNT, 100 * min(increase_count, decrease_count)
        ):
            return None
        if not is_time and (np.abs(steps) == 1).all():
            return "positions in the list"
        if "times" in settings or "gaps" in settings:
            return "further times"
        is_gap = not is_time and (_GAP_NAME.search(name) or np.median(numbers) < MIN_EPOCH_SECONDS)
        if self._data.time and not (is_time or is_gap):
            raise UserError(
                f"{self._path}: the list {name!r} appears to hold times, such as {values[0]}, in "
                f"another format than {self._data.time!r} has. Give both columns one format or, if "
                "they are gaps, add 'gap' to the list's name."
            )
        is_oldest_first = (increase_count > decrease_count) != bool(is_gap)
        settings["order"] = "oldest_first" if is_oldest_first else "newest_first"
        profile.order_evidence = f"as {name} shows"
        if is_gap:
            words = set(split_words(name))
            units = (unit for unit, names in _GAP_UNIT_NAMES.items() if words & names)
            settings |= {"gaps": name, "gap_unit": next(units, "seconds")}
        elif is_time:
            settings["times"] = name
        return "times, which need a --time column"


def _is_only_at_list_ends(is_padding: np.ndarray, lengths: np.ndarray) -> bool:
    """Returns whether a value is only at the ends of lists, or in runs that reach an end."""
    rows = np.arange(len(lengths)).repeat(lengths)
    changes = (np.diff(rows) == 0) & (is_padding[1:] != is_padding[:-1])
    return bool(np.bincount(rows[1:][changes]).max(initial=0) <= 1)


def _find_attribute(
    ids: pa.Array, values: pa.Array, attributes: Mapping[str, tuple[pa.Array, pa.Array]]
) -> str | None:
    """Returns the column that gives the items ``ids`` the same ``values``, if there is one."""
    agreements = {}
    for column, (known_ids, known_values) in attributes.items():
        expected = known_values.take(pc.index_in(ids, known_ids))
        is_equal, matched = pc.equal(expected, values), expected.drop_null()
        if len(matched) >= _MIN_MATCH_COUNT:
            # A value that nearly all items have agrees by chance.
            mode_count = pc.max(pc.value_counts(matched).field("counts")).as_py()
            excess = max(len(matched) - mode_count, 1)
            agreements[column] = (is_equal.true_count - mode_count) / excess
    best = max(agreements, key=agreements.__getitem__, default=None)
    return best if best is not None and agreements[best] >= _MIN_AGREEMENT else None
