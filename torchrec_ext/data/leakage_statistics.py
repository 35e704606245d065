"""The statistical tests of `leakage`, on a column's sort keys and a sample's label counts."""

from dataclasses import dataclass

import numpy as np

_MAX_SAMPLE_SIZE = 2**15  # For each class of rows, and for users or items.
_BIN_COUNT = 256

_MIN_CLASS_SIZE = 20
# A copy with 1% of its values flipped explains 96%, and categories with rates of 2% and 98%, 92%.
_MAX_EXPLAINED_VARIANCE = 0.95
_WARNING_EXPLAINED_VARIANCE = 0.5
_INCONCLUSIVE_PREFIX = "it alone explains"

# A bin is pure from this positive rate, which tolerates logging errors.
_PURE_RATE = 0.995
_MAX_EXCEPTION_RATE = 0.01
_MIN_PURE_COVERAGE = 0.25
_MAX_IMPURE_RATE = 0.75

# The mean and standard deviation of z² / (1 + z²) for a standard normal z.
_NOISE_MEAN, _NOISE_DEVIATION = 0.344, 0.28
# This fraction of the mean corresponds to a little over half of the binomial variance.
_MAX_NOISE_FRACTION = 0.75
_MIN_Z_SCORE = 4.5


@dataclass(frozen=True)
class LabelCounts:
    """One task's labels, summed over a sample of groups. A group is a row, a user or an item.

    Attributes:
        index: Each group's index among all groups. The sample is in random order.
        weights: The inverse of each group's sampling probability, up to a constant factor.
    """

    index: np.ndarray
    row_counts: np.ndarray
    positive_counts: np.ndarray
    weights: np.ndarray

    @classmethod
    def sample_rows(cls, labels: np.ndarray, mask: np.ndarray) -> "LabelCounts":
        """Samples the rows in ``mask`` by class, so that a rare label is represented."""
        generator = np.random.default_rng(0)
        classes = [np.flatnonzero(mask & (labels == value)) for value in (False, True)]
        index = generator.permutation(np.concatenate([_draw_sample(rows) for rows in classes]))
        weights = np.array([max(1.0, len(rows) / _MAX_SAMPLE_SIZE) for rows in classes])
        positives = labels[index].astype(np.int64)
        return cls(index, np.ones(len(index)), positives.astype(np.float64), weights[positives])

    @classmethod
    def sample_entities(cls, counts: np.ndarray) -> "LabelCounts":
        """Samples users or items, from their ``[entities, 2]`` negative and positive row counts."""
        index = _draw_sample(np.flatnonzero(counts.any(axis=1)))
        counts = counts[index].astype(np.float64)
        return cls(index, counts.sum(axis=1), counts[:, 1], np.ones(len(index)))


def count_labels(
    codes: np.ndarray, labels: np.ndarray, is_train: np.ndarray, entity_count: int
) -> np.ndarray:
    """Returns row counts as ``[entity_count, 2, 2]``, indexed by code, ``is_train`` and label."""
    keys = np.left_shift(codes, 2, dtype=np.int64)
    keys += is_train * np.uint8(2) + labels.astype(bool, copy=False)
    return np.bincount(keys, minlength=4 * entity_count).reshape(-1, 2, 2)


def is_conclusive(evidence: str | None) -> bool:
    """Returns whether the evidence rules out a legitimate feature, however strong."""
    return evidence is not None and not evidence.startswith(_INCONCLUSIVE_PREFIX)


def find_determined_label(keys: np.ndarray, sample: LabelCounts, task: str) -> str | None:
    """Returns the evidence that ``keys`` determine all or some of a task's labels, or ``None``."""
    has_positives = sample.positive_counts > 0
    has_negatives = sample.positive_counts < sample.row_counts
    if min(has_positives.sum(), has_negatives.sum()) < _MIN_CLASS_SIZE:
        return None
    rows, positives = sample.row_counts * sample.weights, sample.positive_counts * sample.weights
    base_rate = positives.sum() / rows.sum()
    max_explained = 0.0
    for bins in _assign_bins(keys):
        # A group is predicted from the others in its bin, so a unique value predicts nothing.
        other_rows = np.bincount(bins, rows)[bins] - rows
        other_positives = np.bincount(bins, positives)[bins] - positives
        other_group_counts = np.bincount(bins)[bins] - 1
        rates = np.full(len(rows), base_rate)
        np.divide(other_positives, other_rows, out=rates, where=other_group_counts > 0)

        squared_error = positives @ (1 - rates) ** 2 + (rows - positives) @ rates**2
        explained = 1 - squared_error / (positives.sum() * (1 - base_rate))
        if explained > _MAX_EXPLAINED_VARIANCE:
            return f"it determines {explained:.0%} of the variance of {task!r} on the training rows"
        max_explained = max(max_explained, explained)

        is_pure = (rates >= _PURE_RATE) & (other_group_counts >= _MIN_CLASS_SIZE)
        coverage = positives[is_pure].sum() / positives.sum()
        exception_count = has_negatives[is_pure].sum()
        upper_bound = exception_count + 3 * np.sqrt(exception_count + 1)
        if (
            upper_bound < _MAX_EXCEPTION_RATE * is_pure.sum()
            and coverage >= _MIN_PURE_COVERAGE
            and positives[~is_pure].sum() < _MAX_IMPURE_RATE * rows[~is_pure].sum()
        ):
            return (
                f"some of its values occur only where {task!r} is positive, and they identify "
                f"{coverage:.0%} of the positive training rows"
            )
    if max_explained > _WARNING_EXPLAINED_VARIANCE:
        return f"{_INCONCLUSIVE_PREFIX} {max_explained:.0%} of the variance of {task!r}"
    return None


def estimate_noise_mean(counts: np.ndarray) -> float:
    """Returns the mean of `_measure_noise` that a column without leakage can reach on this log.

    A log's design can remove noise, as at most one click per request does. That also brings each
    entity's training and held-out rates closer together, which no column affects.
    """
    is_informative = counts.sum(axis=1).all(axis=1) & counts.sum(axis=2).all(axis=1)
    tables = counts[_draw_sample(np.flatnonzero(is_informative))].astype(np.float64)
    if len(tables) < _MIN_CLASS_SIZE:
        return _NOISE_MEAN
    margins = tables.sum(axis=1).prod(axis=1) * tables.sum(axis=2).prod(axis=1)
    chi_squares = (tables.sum(axis=(1, 2)) - 1) * np.linalg.det(tables) ** 2 / margins
    return min(_NOISE_MEAN, float(np.mean(chi_squares / (1 + chi_squares))))


def is_underdispersed(
    keys: np.ndarray, sample: LabelCounts, noise_mean: float, max_row_count: float
) -> bool:
    """Whether entities with similar keys have more similar labels than independent rows allow."""
    is_selected = (sample.row_counts > 1) & (sample.row_counts <= max_row_count)
    keys, rows = keys[is_selected], sample.row_counts[is_selected]
    positives = sample.positive_counts[is_selected]
    # Unbiased for the variance of `positives`, whatever the entity's own rate is.
    variances = positives * (rows - positives) / (rows - 1)
    magnitudes, unstratified = np.floor(np.log2(rows)), np.zeros(len(rows))
    for totals, total_variances, strata in (
        (positives, variances, unstratified),
        (rows - positives, variances, unstratified),
        (positives / rows, variances / rows**2, magnitudes),
    ):
        noise = _measure_noise(keys, totals, total_variances, strata)
        # What the row counts alone determine isn't attributed to the column.
        reference = _measure_noise(rows, totals, total_variances, strata)
        if not len(noise) or not len(reference):
            continue
        expected = min(noise_mean, reference.mean())
        # Overlapping residuals are correlated, which costs about a third of the sample size.
        z_score = (expected - noise.mean()) * np.sqrt(len(noise) / 1.5) / _NOISE_DEVIATION
        if noise.mean() < _MAX_NOISE_FRACTION * expected and z_score > _MIN_Z_SCORE:
            return True
    return False


def _draw_sample(index: np.ndarray) -> np.ndarray:
    size = min(len(index), _MAX_SAMPLE_SIZE)
    return index[np.random.default_rng(0).choice(len(index), size, replace=False)]


def _assign_bins(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each key's bin by value, and by quantile. A frequent value has a bin of its own."""
    _, codes, counts = np.unique(keys, return_inverse=True, return_counts=True)
    bin_size = max(len(keys) // _BIN_COUNT, min(2 * _MIN_CLASS_SIZE, len(keys) // 32), 1)
    quantiles = (counts.cumsum() - counts) // bin_size
    return codes, (2 * quantiles + (counts >= bin_size))[codes]


def _measure_noise(
    keys: np.ndarray, totals: np.ndarray, variances: np.ndarray, strata: np.ndarray
) -> np.ndarray:
    """Returns ``z² / (1 + z²)`` for each total's residual from its two neighbors in key order.

    If the keys are independent of the totals' sampling noise, a residual's variance is at least
    that of the noise. The bounded form keeps a few popular items from deciding the mean.
    """
    order = np.lexsort((keys, strata))
    keys, totals, variances = keys[order], totals[order], variances[order]
    spans = keys[2:] - keys[:-2]
    left = np.divide(keys[2:] - keys[1:-1], spans, out=np.full(len(spans), 0.5), where=spans > 0)
    left = left.clip(0, 1)  # Neighbors in different strata aren't in key order.
    right = 1 - left
    squares = (totals[1:-1] - left * totals[:-2] - right * totals[2:]) ** 2
    noise = variances[1:-1] + left**2 * variances[:-2] + right**2 * variances[2:]
    is_informative = (noise > 0) | (squares > 1e-12)
    return squares[is_informative] / (squares + noise)[is_informative]
