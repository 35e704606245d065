"""A uniform sample of a table's rows, and estimates for the whole table."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchrec_ext.config.conditions import Condition
from torchrec_ext.data import parsing
from torchrec_ext.data.conditions import filter_rows
from torchrec_ext.data.reader import Reader, add_error_context
from torchrec_ext.errors import UserError

MAX_SAMPLE_ROWS, MAX_SAMPLE_VALUES = 2**18, 2**24


@dataclass(frozen=True)
class Sample:
    """The canonical text of some rows of a table that has ``row_count`` rows."""

    columns: dict[str, pa.Array]
    row_count: int

    @property
    def fraction(self) -> float:
        """The probability that a row is in the sample."""
        return len(next(iter(self.columns.values()))) / self.row_count

    def estimate_distinct_count(self, column: str) -> int:
        """Estimates the whole column's number of distinct values. It is exact for a full sample.

        Chao and Lin's estimator infers the unseen values from those that occur once and twice.
        """
        counts, fraction = self._count_values(column), self.fraction
        once, twice = np.count_nonzero(counts == 1), np.count_nonzero(counts == 2)
        if not once or fraction == 1:
            return len(counts)
        return len(counts) + round(once**2 / (2 * twice + once * fraction / (1 - fraction)))

    def estimate_group_size(self, column: str) -> float:
        """Estimates the number of rows that have a row's value, averaged over the rows."""
        counts = self._count_values(column)
        return 1 + float((counts * (counts - 1)).sum() / counts.sum() / self.fraction)

    def drop_missing(self, column: str) -> pa.Array:
        """Returns the column without its missing values."""
        return self.columns[column].filter(pc.not_equal(self.columns[column], ""))

    def _count_values(self, column: str) -> np.ndarray:
        return pc.value_counts(self.drop_missing(column)).field("counts").to_numpy()


def iterate_kept_rows(
    reader: Reader, columns: Collection[str], keep: Sequence[Condition]
) -> Iterator[tuple[Path, pa.RecordBatch]]:
    """Yields `Reader.iterate_batches` without blank rows and rows that fail ``keep``."""
    for file, chunk in reader.iterate_batches(columns):
        yield file, filter_rows(parsing.drop_blank_rows(chunk), keep, file)


def draw_sample(
    reader: Reader,
    columns: Sequence[str],
    keep: Sequence[Condition] = (),
    id_columns: Collection[str] = (),
) -> Sample:
    """Samples the kept rows in one pass and in bounded memory, and validates ``id_columns``.

    The first rows would be a biased sample, because logs are sorted by time or by user.
    """
    generator, fraction, row_count = np.random.default_rng(0), 1.0, 0
    max_size, size = min(MAX_SAMPLE_ROWS, MAX_SAMPLE_VALUES // len(columns)), 0
    parts: list[pa.Table] = []
    for file, chunk in iterate_kept_rows(reader, columns, keep):
        row_count += len(chunk)
        chunk = chunk.filter(generator.random(len(chunk)) < fraction)
        text = {}
        for name in columns:
            with add_error_context(file, name):
                if name in id_columns:
                    parsing.validate_ids(chunk[name])
                text[name] = parsing.to_text(chunk[name])
        parts.append(pa.table(text))
        size += len(chunk)
        while size > max_size:
            parts = [part.filter(generator.random(len(part)) < 0.5) for part in parts]
            fraction, size = fraction / 2, sum(map(len, parts))
    if not row_count:
        raise UserError(f"{reader.path}: it has no rows{' that pass data.keep' if keep else ''}")
    table = pa.concat_tables(parts)
    return Sample({name: table[name].combine_chunks() for name in columns}, row_count)
