"""Counts the user and item IDs of an input that a model doesn't know."""

import logging
from collections import Counter
from collections.abc import Sequence

import numpy as np

from torchrec_ext.batch import UNKNOWN
from torchrec_ext.data.encoders import Categories
from torchrec_ext.data.events import ENTITIES, Level
from torchrec_ext.data.parsing import is_empty
from torchrec_ext.errors import UserError
from torchrec_ext.serving.encoding import Encoding
from torchrec_ext.serving.rows import Rows, count_rows

logger = logging.getLogger(__name__)


class IdCoverage:
    """Tracks each level whose IDs the model lists, in a vocabulary or with its attributes."""

    def __init__(
        self, encoding: Encoding, levels: Sequence[Level] = ENTITIES, row_name: str = "rows"
    ) -> None:
        self._encoding, self._row_name, self._row_count = encoding, row_name, 0
        self._unknown_counts: Counter[Level] = Counter()
        self._matched_levels: set[Level] = set()
        self._vocabularies: dict[Level, Categories] = {}
        for level in ENTITIES:
            encoder = encoding.features.encoders.get(encoding.features.find_id_feature(level) or "")
            if isinstance(encoder, Categories) and encoder.vocabulary:
                self._vocabularies[level] = encoder
        listed = {column.level for column in encoding.entities.attributes.values()}
        self._levels = [level for level in levels if level in {*listed, *self._vocabularies}]

    def update(self, rows: Rows) -> None:
        """Counts a chunk."""
        encoding = self._encoding
        self._row_count += count_rows(rows)
        for source in map(encoding.sources.get, encoding.vector_names):
            # A file of new items with their vectors is the purpose of a vector feature.
            if source in rows and not is_empty(rows[source]).all():
                self._matched_levels.add("item")
        for level in self._levels:
            ids = rows[getattr(encoding.config.data, level)]
            is_known = is_listed = (
                encoding.entities.find_entries(level, ids, encoding.features.version) > 0
            )
            if level in self._vocabularies:
                is_known = self._vocabularies[level].encode(ids).values > UNKNOWN
            self._unknown_counts[level] += int(np.count_nonzero(~is_known))
            if is_known.any() or is_listed.any():
                self._matched_levels.add(level)

    def report(self, allow_unknown_ids: bool) -> None:
        """Logs the unknown fractions. Raises ``UserError`` if a level has no known ID."""
        for level in self._levels if self._row_count else ():
            column = getattr(self._encoding.config.data, level)
            if level not in self._matched_levels and not allow_unknown_ids:
                raise UserError(
                    f"none of the {self._row_count:,} values of column {column!r} is an ID that "
                    f"the model knows. Check their format or, if every {level} is new, pass "
                    "--allow-unknown-ids."
                )
            fraction = self._unknown_counts[level] / self._row_count
            logger.info("%s is unknown in %.1f%% of the %s", column, 100 * fraction, self._row_name)
