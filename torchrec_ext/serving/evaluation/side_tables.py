"""Gives an older model the attributes of the users and items that are new to it."""

import logging
from dataclasses import replace

import numpy as np
import pyarrow as pa

from torchrec_ext.data.dictionary import compute_fingerprints
from torchrec_ext.data.events import Column, Level
from torchrec_ext.data.inputs import Inputs
from torchrec_ext.data.parsing import to_text
from torchrec_ext.data.reader import Reader
from torchrec_ext.errors import UserError
from torchrec_ext.serving.encoding import Encoding
from torchrec_ext.serving.input_files import read_chunks
from torchrec_ext.serving.rows import Rows, concatenate_rows, count_rows, filter_rows
from torchrec_ext.serving.uuid_case import UuidCase

logger = logging.getLogger(__name__)


def add_side_tables(encoding: Encoding, inputs: Inputs) -> Encoding:
    """Returns an encoding that also has the IDs of the side tables of ``inputs``.

    Known IDs keep their attributes, because models may have been trained on different tables with
    equal column names.
    """
    for level, key in inputs.keys.items():
        if getattr(encoding.config.data, level) == getattr(inputs.config, level):
            encoding = _add_side_table(encoding, level, inputs.readers[level], key)
    return encoding


def _add_side_table(encoding: Encoding, level: Level, reader: Reader, key: str) -> Encoding:
    entities, version = encoding.entities, encoding.features.version
    names = [name for name, column in entities.attributes.items() if column.level == level]
    if not names:
        return encoding
    id_column, uuid_case, chunks = getattr(encoding.config.data, level), UuidCase(encoding), []
    for _, rows, _ in read_chunks(reader, {key, *(encoding.sources[name] for name in names)}):
        rows = uuid_case.convert(rows | {id_column: rows[key]})
        ids = rows[id_column] = to_text(rows[id_column], version)
        chunks.append(filter_rows(rows, entities.find_entries(level, ids, version) == 0))
    if not any(map(count_rows, chunks)):
        return encoding
    rows = concatenate_rows(chunks)
    ids = pa.concat_arrays([entities.ids[level], rows[id_column]])
    # Entries must equal their codes in a `Dictionary`, which skips a repeated or empty ID.
    entries = np.sort(np.unique(compute_fingerprints(ids), return_index=True)[1])
    attributes = dict(entities.attributes)
    for name in names:
        columns = [attributes[name], _encode_attribute(encoding, name, rows, reader)]
        attributes[name] = Column.concatenate(columns).take(entries, level)
    extended = replace(
        entities, ids=entities.ids | {level: ids.take(entries)}, attributes=attributes
    )
    return Encoding(encoding.config, encoding.features, extended)


def _encode_attribute(encoding: Encoding, name: str, rows: Rows, reader: Reader) -> Column:
    """Returns missing values if the table lacks the column, or has it in another format."""
    if (values := rows.get(encoding.sources[name])) is not None:
        try:
            return encoding.encode_column(name, values)
        except UserError as error:
            logger.warning("A model lacks %r for the new IDs of %s: %s", name, reader.path, error)
    return encoding.entities.attributes[name].take(np.zeros(count_rows(rows), np.int64))
