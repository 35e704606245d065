"""Vocabularies, hashing, buckets and scalers. Each is fitted on training rows."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchrec_ext.batch import ABSENT, UNKNOWN
from torchrec_ext.config.features import CategoricalFeature
from torchrec_ext.data.dictionary import MISSING, Dictionary, compute_fingerprints, encode_distinct
from torchrec_ext.data.events import Column, as_read_only, to_offsets
from torchrec_ext.data.parsing import (
    LIST_SEPARATOR,
    VERSION,
    Normalization,
    choose_normalization,
    normalize,
    to_text,
    widen_lower_bound,
)
from torchrec_ext.ops.cpu.jit import jit_kernel

FIRST_ID = UNKNOWN + 1

_QUANTILE_SAMPLE_SIZE = 2**20
# Keeps an outlier finite, in half precision too.
MAX_SCALED_VALUE = 1e4


@dataclass(frozen=True)
class Categories:
    """Maps text to IDs by a vocabulary or, without one, by hashing.

    Attributes:
        rows: The number of IDs, ``ABSENT`` and ``UNKNOWN`` included.
        separator: The delimiter of a multi-valued feature's values.
        ids_per_value: The mean size of a bag over the training rows.
        vocabulary: The values of the IDs from ``FIRST_ID`` on.
        version: The version of the canonical text.
        normalization: What is applied to that text before it is looked up or hashed.
    """

    rows: int
    separator: str | None
    ids_per_value: float
    vocabulary: pa.Array | None = None
    version: int = VERSION
    normalization: Normalization = "none"

    @classmethod
    def fit(
        cls,
        spec: CategoricalFeature,
        values: pa.Array,
        counts: np.ndarray,
        is_list: bool,
        version: int = VERSION,
    ) -> "Categories":
        """Fits on ``values``, each of which occurs in ``counts`` training rows."""
        separator = LIST_SEPARATOR if is_list else spec.separator
        tokens, token_counts = _count_tokens(values, counts, separator, version)
        ids_per_value = float(token_counts.sum() / counts.sum())
        if spec.hash:
            training_tokens = pc.unique(tokens.filter(token_counts > 0))
            normalization = choose_normalization(training_tokens) if version > 1 else "none"
            return cls(spec.hash, separator, ids_per_value, None, version, normalization)
        values, codes = encode_distinct(tokens)
        totals = np.bincount(codes, token_counts, len(values))
        vocabulary = values[1:].filter(totals[1:] >= spec.min_count)
        rows, normalization = FIRST_ID + len(vocabulary), choose_normalization(vocabulary)
        return cls(rows, separator, ids_per_value, vocabulary, version, normalization)

    def grow(self, spec: CategoricalFeature, values: pa.Array, counts: np.ndarray) -> "Categories":
        """Appends IDs for the unknown values that `fit` would list. Known values keep theirs."""
        if self.vocabulary is None:
            return self
        tokens, token_counts = _count_tokens(values, counts, self.separator, self.version)
        # Two formats of one value must share an ID, as they do in `encode`.
        values, codes = encode_distinct(normalize(tokens, self.normalization))
        is_frequent = np.bincount(codes, token_counts, len(values)) >= spec.min_count
        new_values = values.filter(is_frequent & (self._dictionary.find(values) == MISSING))
        vocabulary = pa.concat_arrays([self.vocabulary, new_values])
        return replace(self, rows=FIRST_ID + len(vocabulary), vocabulary=vocabulary)

    def encode(self, values: pa.Array) -> Column:
        """Returns each value's IDs. A missing value is one ``ABSENT``, so no bag is empty."""
        tokens, offsets = _tokenize(values, self.separator, self.version)
        tokens = normalize(tokens, self.normalization)
        if self.vocabulary is None:
            keys = compute_fingerprints(tokens)
            ids = np.where(keys == 0, ABSENT, FIRST_ID + keys % np.uint64(self.rows - FIRST_ID))
        else:
            codes = self._dictionary.find(tokens)
            ids = np.select([codes == 0, codes == MISSING], [ABSENT, UNKNOWN], codes + FIRST_ID - 1)
        return Column(ids.astype(np.int32), offsets)

    @cached_property
    def _dictionary(self) -> Dictionary:
        dictionary = Dictionary()
        dictionary.add(normalize(self.vocabulary, self.normalization))
        return dictionary


def _count_tokens(
    values: pa.Array, counts: np.ndarray, separator: str | None, version: int
) -> tuple[pa.Array, np.ndarray]:
    """Returns the tokens of ``values``, each with the count of its value."""
    tokens, offsets = _tokenize(values, separator, version)
    return tokens, counts if offsets is None else np.repeat(counts, np.diff(offsets))


def _tokenize(
    values: pa.Array, separator: str | None, version: int
) -> tuple[pa.Array, np.ndarray | None]:
    text = to_text(values, version)
    if separator is None:
        return text, None
    # A served request may have a list where the log had separators.
    bags = pc.split_pattern(pc.replace_substring(text, LIST_SEPARATOR, separator), separator)
    tokens, parent_indices = (
        to_text(bags.flatten(), version),
        pc.list_parent_indices(bags).to_numpy(),
    )
    kept = np.array(pc.not_equal(tokens, ""))
    sizes = np.bincount(parent_indices[kept], minlength=len(bags))
    kept[bags.offsets.to_numpy()[:-1][sizes == 0]] = True
    return tokens.filter(kept), to_offsets(np.maximum(sizes, 1))


@dataclass(frozen=True)
class Buckets:
    """Maps numbers to ascending IDs. ``boundaries`` start each bucket but the first."""

    boundaries: list[float]

    @classmethod
    def from_boundaries(cls, boundaries: Iterable[float], version: int = VERSION) -> "Buckets":
        """Returns buckets in which a boundary's value starts its bucket, even as float32."""
        return cls(sorted(set(map(widen_lower_bound, boundaries) if version > 1 else boundaries)))

    @classmethod
    def fit(cls, numbers: np.ndarray, count: int) -> "Buckets":
        """Fits a bucket for each value if there are at most ``count``, and quantiles otherwise."""
        numbers = _drop_nans(numbers)
        sample = np.sort(numbers[:: 1 + len(numbers) // _QUANTILE_SAMPLE_SIZE])
        values = np.unique(sample)
        if len(values) <= count:
            starts = np.arange(1, len(values))
        else:
            quantiles = sample[np.arange(1, count) * len(sample) // count]
            # A quantile at the minimum, such as a run of zeros, gives that value its own bucket.
            starts = np.unique(np.searchsorted(values, quantiles).clip(min=1))
        # Halfway boundaries put a value in the same bucket whether it comes as float32 or float64.
        return cls(((values[starts - 1] + values[starts]) / 2).tolist())

    @property
    def rows(self) -> int:
        """The number of IDs, ``ABSENT`` and ``UNKNOWN`` included."""
        return FIRST_ID + len(self.boundaries) + 1

    def encode(self, numbers: np.ndarray) -> Column:
        """Returns the ID of each number, and ``ABSENT`` for NaN."""
        starts = np.array([-np.inf, *self.boundaries])
        return Column(_find_bucket_ids(starts, as_read_only(np.asarray(numbers, np.float64))))


@jit_kernel
def _find_bucket_ids(starts: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """A branchless binary search. NumPy's search mispredicts its branches on unsorted numbers."""
    ids = np.empty(len(numbers), np.int32)
    for row, number in enumerate(numbers):
        bucket, span = 0, len(starts)
        while span > 1:
            half = span // 2
            bucket += half * (starts[bucket + half] <= number)
            span -= half
        ids[row] = ABSENT if np.isnan(number) else FIRST_ID + bucket
    return ids


@dataclass(frozen=True)
class Scaler:
    """Maps a number ``x`` to ``(x - shift) / spread``. NaN becomes the mean.

    Attributes:
        log: Whether ``x`` is the number's signed ``log1p``.
        log_squared: Whether it is ``log(number) ** 2`` for a number above 2, as in AutoInt.
    """

    log: bool
    shift: float
    spread: float
    mean: float
    log_squared: bool = False

    @classmethod
    def fit(cls, numbers: np.ndarray, scale: str) -> "Scaler":
        """Fits one of the scales of `NumericFeature`."""
        numbers = _drop_nans(numbers)
        if not len(numbers):
            numbers = np.zeros(1)
        if scale == "log":
            numbers = _compute_signed_logs(numbers)
        elif scale == "log_squared":
            numbers = _square_large_logs(numbers)
        mean, extent = float(numbers.mean()), float(np.ptp(numbers))
        if scale == "minmax":
            return cls(False, float(numbers.min()), extent or 1.0, mean)
        spread = float(numbers.std()) if extent else 1.0
        return cls(scale == "log", mean, spread, mean, scale == "log_squared")

    def encode(self, numbers: np.ndarray) -> Column:
        """Returns the scaled numbers, as finite float32."""
        scaled = _compute_signed_logs(numbers) if self.log else numbers.astype(np.float64)
        if self.log_squared:
            scaled = _square_large_logs(scaled)
        scaled[np.isnan(scaled)] = self.mean
        scaled -= self.shift
        scaled /= self.spread
        return Column(
            scaled.clip(-MAX_SCALED_VALUE, MAX_SCALED_VALUE, out=scaled).astype(np.float32)
        )


def _drop_nans(numbers: np.ndarray) -> np.ndarray:
    missing = np.isnan(numbers)
    return numbers[~missing] if missing.any() else numbers


def _square_large_logs(numbers: np.ndarray) -> np.ndarray:
    return np.where(numbers > 2, np.log(np.maximum(numbers, 2)) ** 2, numbers)


def _compute_signed_logs(numbers: np.ndarray) -> np.ndarray:
    logs = np.abs(numbers, dtype=np.float64)
    return np.copysign(np.log1p(logs, out=logs), numbers, out=logs)
