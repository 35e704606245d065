"""TWIN-V2 (Kuaishou, CIKM 2024): compression of histories by hierarchical k-means.

Each set of events is quantized to 8-bit integers before k-means. Every sum is then exact in any
order, so the result depends neither on the rest of the batch nor on the order of a reduction.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from torchrec_ext.modules.layers.sizes import check_positive
from torchrec_ext.ops import jagged

_BRANCHING_EXPONENT = 0.3
_ITERATION_COUNT = 4
# Centroids are fitted on a sample of this size for each, and all events are then assigned.
_SAMPLES_PER_CENTROID = 32
# From this depth on, sets are split by position. This bounds the time for any input.
_MAX_KMEANS_DEPTH = 16
_CHUNK_ELEMENTS = 2**22
# Up to this width, the squared distance of two quantized vectors is exact in float32.
_MAX_FLOAT32_WIDTH = 256


class Clusters(NamedTuple):
    """``M`` clusters of the ``N`` events of ``R`` histories.

    Attributes:
        indices: ``[M]``, ascending: the event that is nearest to each cluster's centroid.
        sizes: ``[M]``, the number of events in each cluster.
        offsets: ``[R + 1]``, the histories' clusters.
        assignments: ``[N]``, each event's cluster.
    """

    indices: Tensor
    sizes: Tensor
    offsets: Tensor
    assignments: Tensor

    def compute_means(self, values: Tensor) -> Tensor:
        """Averages a numeric ``[N, ...]`` feature over each cluster, giving ``[M, ...]``."""
        dtype = values.dtype if values.is_floating_point() else torch.float32
        sums = values.new_zeros((len(self.sizes), *values.shape[1:]), dtype=torch.float64)
        sums = sums.index_add(0, self.assignments, values.double())
        return (sums / self.sizes.view(-1, *[1] * (values.ndim - 1))).to(dtype)


@torch.no_grad()
def cluster_history(
    vectors: Tensor,
    offsets: Tensor,
    *,
    groups: Tensor | None = None,
    max_cluster_size: int = 20,
    seed: int = 0,
) -> Clusters:
    """Compresses each history, to about a tenth by default. It reads the device.

    A set of ``n > max_cluster_size`` events is split by k-means into ``floor(n ** 0.3)`` sets, and
    at least 2, recursively. A set of identical vectors is one cluster, whatever its size.

    Args:
        vectors: ``[N, width]``, each event's item vector.
        offsets: ``[R + 1]``, the histories' events, oldest first.
        groups: ``[N]`` integers, such as a click or a bucket of the play completion ratio. Events
            of different groups never share a cluster.
        max_cluster_size: The largest set that is not split.
        seed: The seed of the sampling and of the initial centroids.

    Example::

        clusters = cluster_history(item_vectors[ids], offsets)
        ids, lengths = ids[clusters.indices], clusters.offsets.diff()
        watch_times = clusters.compute_means(watch_times)
        twin(build_features(ids, lengths), cluster_sizes=clusters.sizes)
    """
    check_positive(max_cluster_size=max_cluster_size)
    _check_inputs(vectors, offsets, groups)
    offsets = offsets.long().to(vectors.device)
    # The events of the sets that may still be split, and their sets' keys.
    events = torch.arange(len(vectors), device=vectors.device)
    keys = jagged.get_segment_ids(offsets)
    if groups is not None:
        keys = keys * len(vectors) + groups.to(keys).unique(return_inverse=True)[1]
    representatives, depth = torch.empty_like(events), 0
    with torch.autocast(vectors.device.type, enabled=False):
        while len(events):
            keys, order = keys.sort(stable=True)
            events, sizes = events[order], keys.unique_consecutive(return_counts=True)[1]
            starts = jagged.to_offsets(sizes)[:-1]
            child_counts = (sizes.double() ** _BRANCHING_EXPONENT + 1e-9).long().clamp(min=2)
            child_counts[sizes <= max_cluster_size] = 1
            for sets, child_count in _iterate_chunks(sizes, child_counts, vectors.shape[1]):
                columns = torch.arange(int(sizes[sets[-1]]), device=sets.device)
                mask = columns < sizes[sets, None]
                # Padding repeats a set's first event, which leaves its range unchanged.
                slots = starts[sets, None] + columns * mask
                members = events[slots]
                points, is_constant = _quantize(vectors, members)
                if child_count == 1:
                    labels = torch.full_like(slots, -1)
                    nearest = _find_nearest_to_mean(points, mask)
                    representatives[members] = members.gather(1, nearest[:, None])
                else:
                    labels = _split(points, mask, child_count, seed, depth < _MAX_KMEANS_DEPTH)
                    labels[is_constant] = -1
                    representatives[members] = members.amax(1, keepdim=True)
                # A set has no more children than events, so these keys are unique to it.
                keys[slots[mask]] = torch.where(labels < 0, -1, starts[sets, None] + labels)[mask]
            events, keys, depth = events[keys >= 0], keys[keys >= 0], depth + 1
    indices, assignments, sizes = representatives.unique(return_inverse=True, return_counts=True)
    return Clusters(indices, sizes, torch.searchsorted(indices, offsets), assignments)


def _check_inputs(vectors: Tensor, offsets: Tensor, groups: Tensor | None) -> None:
    if vectors.ndim != 2 or not vectors.shape[1] or not vectors.is_floating_point():
        raise ValueError(
            f"vectors must be floating-point [N, width]; got {vectors.dtype} {list(vectors.shape)}."
        )
    event_count = len(vectors)
    if event_count and not torch.stack(vectors.aminmax()).float().isfinite().all():
        raise ValueError("vectors has a value that is NaN, or infinite in float32.")
    is_index = offsets.ndim == 1 and len(offsets) and not offsets.is_floating_point()
    if not is_index or offsets[0] != 0 or offsets[-1] != event_count or (offsets.diff() < 0).any():
        raise ValueError(
            f"offsets must be non-decreasing integers from 0 to {event_count}; got {offsets}."
        )
    if groups is not None and (groups.shape != (event_count,) or groups.is_floating_point()):
        raise ValueError(
            f"groups must be {event_count} integers; got {groups.dtype} {list(groups.shape)}."
        )


def _iterate_chunks(
    sizes: Tensor, child_counts: Tensor, width: int
) -> Iterator[tuple[Tensor, int]]:
    """Yields sets that have one child count and sizes within 50%, in ascending order of size."""
    sizes, order = sizes.sort(stable=True)
    classes = torch.stack([child_counts[order], (sizes.double().log2() * 2).long()]).cpu()
    boundaries = (classes.diff().any(0).nonzero().flatten() + 1).tolist()
    for start, end in pairwise([0, *boundaries, len(sizes)]):
        chunk_size = max(1, _CHUNK_ELEMENTS // (int(sizes[end - 1]) * width))
        for sets in order[start:end].split(chunk_size):
            yield sets, int(classes[0, start])


def _quantize(vectors: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
    """Maps each set's ``[sets, length]`` members to integers from -127 to 127, keeping its shape.

    Returns the ``[sets, length, width]`` points, and whether each set's vectors are identical.
    """
    dtype = torch.float32 if vectors.shape[1] <= _MAX_FLOAT32_WIDTH else torch.float64
    points = vectors.index_select(0, members.flatten()).unflatten(0, members.shape).to(dtype)
    low, high = points.amin(1, keepdim=True), points.amax(1, keepdim=True)
    center = low / 2 + high / 2
    radius = torch.maximum(high - center, center - low).amax(2, keepdim=True)
    points = points.sub_(center).div_(radius.where(radius > 0, 1)).mul_(127).round_()
    return points, (low == high).flatten(1).all(1)


def _find_nearest_to_mean(points: Tensor, mask: Tensor) -> Tensor:
    """Each set's member that is nearest to its mean. The latest wins a tie."""
    weights = mask[:, None].to(points.dtype)
    means = (weights @ points / weights.sum(2, keepdim=True)).round_()
    distances = (points - means).square_().sum(2).masked_fill_(~mask, torch.inf)
    return mask.shape[1] - 1 - distances.flip(1).argmin(1)


def _split(points: Tensor, mask: Tensor, child_count: int, seed: int, use_kmeans: bool) -> Tensor:
    """``[sets, length]`` labels below ``child_count``, of which each set has at least two."""
    columns = torch.arange(mask.shape[1], device=mask.device)
    by_position = columns * child_count // mask.sum(1, keepdim=True)
    if not use_kmeans:
        return by_position
    centroids = _fit_centroids(points, mask.sum(1, keepdim=True), child_count, seed)
    parts = points.split(max(1, _CHUNK_ELEMENTS // child_count), dim=1)
    labels = torch.cat([_assign(part, centroids) for part in parts], dim=1)
    return torch.where((labels == labels[:, :1]).all(1, keepdim=True), by_position, labels)


def _fit_centroids(points: Tensor, sizes: Tensor, count: int, seed: int) -> Tensor:
    """``[sets, count, width]`` centroids: k-means++, then Lloyd's algorithm, on a sample."""
    device, limit = points.device, count * _SAMPLES_PER_CENTROID
    generator = torch.Generator().manual_seed(seed)
    draws = torch.randint(2**31, (count + limit,), generator=generator, device="cpu").to(device)
    sets = torch.arange(len(points), device=device)[:, None]
    # A stratified sample, which is the whole of a set of at most `limit` events.
    columns = torch.arange(min(limit, points.shape[1]), device=device)
    sample_sizes = sizes.clamp(max=limit)
    mask = columns < sample_sizes
    if points.shape[1] > limit:
        strata = sizes // sample_sizes
        points = points[sets, (columns * sizes // sample_sizes + draws[count:] % strata) * mask]

    norms = points.square().sum(2)
    choices, weights = [], mask.long()
    for draw in draws[:count]:
        totals = weights.cumsum(1)
        thresholds = (totals[:, -1:].double() * draw / 2**31).long()
        choice = torch.searchsorted(totals, thresholds, right=True).minimum(sample_sizes - 1)
        choices.append(points[sets, choice])
        products = (choices[-1] @ points.mT).squeeze(1)
        distances = (norms + norms.gather(1, choice) - 2 * products).long()
        weights = distances * mask if len(choices) == 1 else weights.minimum(distances)

    centroids, labels = torch.cat(choices, dim=1), torch.arange(count, device=device)[:, None]
    for _ in range(_ITERATION_COUNT):
        members = ((_assign(points, centroids)[:, None] == labels) & mask[:, None]).to(points.dtype)
        counts = members.sum(2, keepdim=True)
        centroids = torch.where(counts > 0, (members @ points / counts).round_(), centroids)
    return centroids


def _assign(points: Tensor, centroids: Tensor) -> Tensor:
    """Each point's nearest centroid. The first wins a tie."""
    norms = centroids.square().sum(2)[:, None]
    return torch.baddbmm(norms, points, centroids.mT, alpha=-2).argmin(2)
