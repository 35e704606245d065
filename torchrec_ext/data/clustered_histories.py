"""Histories whose older events are replaced with clusters.

A user's events form blocks of ``block_size``, counted from their first. A request reads the
clusters of the blocks that lie wholly inside its history, and its other events as they are. A
cluster therefore never depends on an event that the request may not see.
"""

from threading import Lock

import numpy as np

from torchrec_ext.config.histories import HistoryConfig
from torchrec_ext.data.assemble import Sequences
from torchrec_ext.data.clustered_blocks import BlockClusterer
from torchrec_ext.data.events import Events, concat_ranges
from torchrec_ext.data.features import Features
from torchrec_ext.data.histories import HistoryIndex
from torchrec_ext.ops.cpu.jit import jit_kernel

_EVENTS_PER_CALL = 2**19


class HistoryIndexer:
    """Builds the indexes of a config's histories. Its indexes share one cache of clusters."""

    def __init__(self, features: Features) -> None:
        self._specs = features.config.histories
        self._clusterers = {
            name: BlockClusterer(spec.cluster, features)
            for name, spec in self._specs.items()
            if spec.cluster
        }

    def build_index(
        self, name: str, events: Events, user_offsets: np.ndarray, filtered_rows: np.ndarray | None
    ) -> HistoryIndex:
        """Indexes the history ``name`` over ``events``, which are sorted by user and time."""
        spec, clusterer = self._specs[name], self._clusterers.get(name)
        if clusterer is None:
            return HistoryIndex(spec, events.times, filtered_rows)
        return ClusteredHistoryIndex(spec, events, user_offsets, filtered_rows, clusterer)


class ClusteredHistoryIndex(HistoryIndex):
    """Clusters each block when a request first reads it. It is thread-safe.

    `get_ranges` counts events, as it does without clustering.
    """

    def __init__(
        self,
        spec: HistoryConfig,
        events: Events,
        user_offsets: np.ndarray,
        filtered_rows: np.ndarray | None,
        clusterer: BlockClusterer,
    ) -> None:
        super().__init__(spec, events.times, filtered_rows)
        self._events, self._clusterer, self._lock = events, clusterer, Lock()
        if filtered_rows is not None:
            user_offsets = np.searchsorted(filtered_rows, user_offsets)
        self._user_offsets = user_offsets.astype(np.int64, copy=False)
        # For each filtered row, the size of the cluster that it represents, or 0.
        self._sizes = np.zeros(user_offsets[-1], np.uint16)
        # Blocks don't overlap, so no two have the same ``start // block_size``.
        self._is_clustered = np.zeros(len(self._sizes) // clusterer.settings.block_size, bool)

    def read(self, history_ranges: np.ndarray) -> Sequences:
        """Returns the rows that represent each history's events, and their cluster sizes."""
        settings, (starts, lengths) = self._clusterer.settings, np.ascontiguousarray(history_ranges)
        block_size, ends = settings.block_size, starts + lengths
        origins = self._user_offsets[self._user_offsets.searchsorted(starts, "right") - 1]
        first = np.minimum(starts + (origins - starts) % block_size, ends)
        block_counts = np.maximum(ends - settings.recent - first, 0) // block_size
        blocks = concat_ranges(first // block_size, block_counts)
        block_starts = blocks * block_size + (first % block_size).repeat(block_counts)
        with self._lock:
            self._cluster_blocks(np.unique(block_starts[~self._is_clustered[blocks]]))
        last = first + block_counts * block_size
        positions, sizes, lengths = _read_clusters(self._sizes, starts, first, last, ends)
        return Sequences(self.get_rows(positions), lengths, sizes)

    def _cluster_blocks(self, block_starts: np.ndarray) -> None:
        block_size = self._clusterer.settings.block_size
        blocks_per_call = _EVENTS_PER_CALL // block_size
        for index in range(0, len(block_starts), blocks_per_call):
            starts = block_starts[index : index + blocks_per_call]
            positions = starts[:, None] + np.arange(block_size)
            rows = self.get_rows(positions)
            self._sizes[positions] = self._clusterer.compute_sizes(self._events, rows)
            self._is_clustered[starts // block_size] = True


@jit_kernel
def _read_clusters(
    sizes: np.ndarray, starts: np.ndarray, first: np.ndarray, last: np.ndarray, ends: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns positions, sizes and lengths. Clusters replace the events from first up to last."""
    lengths = ends - starts - (last - first)
    for request in range(len(starts)):
        lengths[request] += np.count_nonzero(sizes[first[request] : last[request]])
    # Every position is written, and kept only if its size is positive, which avoids a branch.
    capacity = lengths.sum() + 1
    positions, cluster_sizes = np.empty(capacity, np.int64), np.empty(capacity, np.int32)
    written = 0
    for request in range(len(starts)):
        low, high = first[request], last[request]
        for position in range(starts[request], ends[request]):
            size = np.int32(sizes[np.uint64(position)] if low <= position < high else 1)
            positions[np.uint64(written)], cluster_sizes[np.uint64(written)] = position, size
            written += int(size > 0)
    return positions[:written], cluster_sizes[:written], lengths
