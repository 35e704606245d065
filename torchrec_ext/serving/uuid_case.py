"""Converts the UUIDs of a request to the letter case that a model was trained on.

The canonical text keeps its case, because it is also the ID that a run's predictions contain.
"""

import pyarrow as pa
import pyarrow.compute as pc

from torchrec_ext.data import parsing
from torchrec_ext.data.encoders import Categories
from torchrec_ext.serving.encoding import Encoding
from torchrec_ext.serving.rows import Rows

_UUID_PATTERN = f"(?i)^{parsing.UUID_PATTERN.pattern}$"


class UuidCase:
    """Knows the case of each column whose listed values are UUIDs in a single case."""

    def __init__(self, encoding: Encoding) -> None:
        self._version, data = encoding.features.version, encoding.config.data
        listed = [
            (encoding.sources[name], encoder.vocabulary)
            for name, encoder in encoding.features.encoders.items()
            if isinstance(encoder, Categories) and encoder.vocabulary and name in encoding.sources
        ]
        listed += [(getattr(data, level), ids[1:]) for level, ids in encoding.entities.ids.items()]
        self._converters = {
            column: convert
            for column, values in listed
            if pc.match_substring_regex(values[:100], _UUID_PATTERN).true_count
            for convert in (pc.ascii_upper, pc.ascii_lower)
            if convert(uuids := values.filter(_is_uuid(values))).equals(uuids)
        }

    def convert(self, rows: Rows) -> Rows:
        """Returns ``rows`` with the UUIDs of those columns in the training case."""
        rows = dict(rows)
        for column in self._converters.keys() & rows.keys():
            if parsing.is_text(rows[column].type) or parsing.is_binary(rows[column].type):
                text = parsing.to_text(rows[column], self._version)
                text = pc.if_else(_is_uuid(text), self._converters[column](text), text)
                rows[column] = pc.if_else(rows[column].is_valid(), text, None)
        return rows


def _is_uuid(text: pa.Array) -> pa.Array:
    return pc.match_substring_regex(text, _UUID_PATTERN)
