"""Maps pretrained vectors to the rows of a frozen table."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from torchrec_ext.batch import ABSENT
from torchrec_ext.data.dictionary import compute_fingerprints
from torchrec_ext.data.encoders import FIRST_ID, MAX_SCALED_VALUE
from torchrec_ext.data.events import Column
from torchrec_ext.data.vector_parsing import BLOCK_ROWS, ParsedVectors, parse_vectors


@dataclass(frozen=True)
class Vectors:
    """Identifies a vector by its elements, so that an ID never denotes two vectors.

    The table has a row for each distinct vector of the catalogue, whether or not its item is in a
    training row. The rows are centered, so the zero row ``ABSENT`` is the mean vector.

    Attributes:
        rows: The number of IDs, ``ABSENT`` and ``UNKNOWN`` included.
        mean: The mean vector of the training rows' items.
        spread: The root mean square of those vectors' distances from ``mean``.
        vocabulary: The fingerprints of the IDs from ``FIRST_ID`` on, ascending.
    """

    rows: int
    mean: list[float]
    spread: float
    vocabulary: pa.Array

    @classmethod
    def fit(cls, vectors: ParsedVectors, is_train: np.ndarray) -> "Vectors":
        """Fits on the catalogue, of which the entries ``is_train`` occur in training rows."""
        keys = np.unique(_fingerprint_rows(vectors.matrix))
        training = vectors.matrix[is_train[vectors.is_present]]
        count = max(len(training), 1)
        mean = training.sum(0, dtype=np.float64) / count
        training -= mean
        spread = np.sqrt(np.einsum("ij,ij->", training, training, dtype=np.float64) / count)
        return cls(FIRST_ID + len(keys), mean.tolist(), float(spread) or 1.0, pa.array(keys))

    def replace_catalogue(self, vectors: ParsedVectors) -> "Vectors":
        """Returns an encoder with this scale, whose table has a row for each of ``vectors``."""
        keys = np.unique(_fingerprint_rows(vectors.matrix))
        return replace(self, rows=FIRST_ID + len(keys), vocabulary=pa.array(keys))

    @property
    def length(self) -> int:
        """The number of elements of a vector."""
        return len(self.mean)

    @property
    def table_width(self) -> int:
        """``length``, rounded up to the multiple of 4 that FBGEMM requires."""
        return -(-self.length // 4) * 4

    def encode(self, values: pa.Array) -> Column:
        """Parses and encodes raw values."""
        return self.encode_parsed(parse_vectors(values, self.length))

    def encode_parsed(self, vectors: ParsedVectors) -> Column:
        """Returns each value's ID. The column itself holds the vectors that the table lacks."""
        known_keys, keys = self.vocabulary.to_numpy(), _fingerprint_rows(vectors.matrix)
        indices = known_keys.searchsorted(keys)
        is_new = known_keys.searchsorted(keys, side="right") == indices
        _, first, inverse = np.unique(keys[is_new], return_index=True, return_inverse=True)
        indices += FIRST_ID
        indices[is_new] = ~inverse
        ids = np.full(len(vectors.is_present), ABSENT, np.int32)
        ids[vectors.is_present] = indices
        new_vectors = vectors.matrix[np.flatnonzero(is_new)[first]]
        return Column(ids, extra_rows=self._scale(new_vectors) if len(first) else None)

    def build_table(self, vectors: ParsedVectors, column: Column) -> np.ndarray:
        """Returns the ``[rows, table_width]`` table, given the catalogue and its encoding."""
        table = np.zeros((self.rows, self.table_width), np.float32)
        ids = column.values[vectors.is_present]
        for start in range(0, len(ids), BLOCK_ROWS):
            block = start + np.flatnonzero(ids[start : start + BLOCK_ROWS] >= FIRST_ID)
            table[ids[block]] = self._scale(vectors.matrix[block])
        return table

    def _scale(self, matrix: np.ndarray) -> np.ndarray:
        rows = np.zeros((len(matrix), self.table_width), np.float32)
        with np.errstate(over="ignore"):
            np.subtract(matrix, np.array(self.mean, np.float32), out=rows[:, : self.length])
            rows /= self.spread
        return rows.clip(-MAX_SCALED_VALUE, MAX_SCALED_VALUE, out=rows)


def _fingerprint_rows(matrix: np.ndarray) -> np.ndarray:
    offsets = np.arange(len(matrix) + 1) * matrix.shape[1] * matrix.itemsize
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(matrix)]
    return compute_fingerprints(pa.Array.from_buffers(pa.large_binary(), len(matrix), buffers))
