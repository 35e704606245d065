"""Samples one table, and profiles each of its columns."""

from collections.abc import Collection, Sequence

import pyarrow as pa

from torchrec_ext.config.conditions import Condition
from torchrec_ext.config_generator.columns import (
    ColumnProfile,
    profile_column,
    profile_vectors,
)
from torchrec_ext.config_generator.sample import Sample, draw_sample
from torchrec_ext.data import parsing
from torchrec_ext.data.csv_header import is_unnamed
from torchrec_ext.data.reader import Reader, find_column

type ColumnProfiles = dict[str, ColumnProfile]


def profile_table(
    reader: Reader,
    required: list[str],
    id_columns: Collection[str],
    keep: Sequence[Condition] = (),
    context: Collection[str] = (),
    ignored: Collection[str] = (),
) -> tuple[Sample, ColumnProfiles]:
    """Returns a sample and its profiles. ``required`` columns keep their names as given."""
    headers = [header.names for header in reader.headers.values()]
    first_names = set(headers[0])
    omitted, columns = {}, list(required)
    skipped = {find_column(c, header) for c in (*required, *ignored) for header in headers}
    for name in reader.list_columns():
        if name in skipped or (name not in first_names and find_column(name, first_names)):
            continue
        if not reader.is_in_every_file(name):
            omitted[name] = ColumnProfile(None, "not in every file")
        elif not _is_supported(reader.get_column_type(name)):
            omitted[name] = ColumnProfile(None, f"of the type {reader.get_column_type(name)}")
        elif is_unnamed(name) and name not in context:
            omitted[name] = ColumnProfile(None, "unnamed, like a data frame's index")
        else:
            columns.append(name)
    # The sample is text, which for vectors would be too large, so the first rows identify them.
    head = reader.read_head(columns)
    vectors = {
        name: profile
        for name in columns
        if head and name not in required and (profile := profile_vectors(head[name]))
    }
    columns = [name for name in columns if name not in vectors]
    sample = draw_sample(reader, columns, keep, id_columns)
    profiles = {
        name: profile_column(sample, name, reader.get_column_type(name)) for name in columns
    }
    return sample, profiles | vectors | omitted


def _is_supported(data_type: pa.DataType) -> bool:
    data_type = data_type.value_type if parsing.is_list(data_type) else data_type
    return not (pa.types.is_nested(data_type) or pa.types.is_interval(data_type))
