"""Clusters blocks of one user's consecutive events, each from its own contents alone."""

from collections import OrderedDict
from hashlib import blake2b
from threading import Lock

import numpy as np
import torch

from torchrec_ext.config.histories import ClusteringConfig
from torchrec_ext.data.events import Column, Events, EventSubset
from torchrec_ext.data.features import Features
from torchrec_ext.modules.clustering import cluster_history

# The width of an event's vector, which has one element for each bit of a 32-bit hash.
_WIDTH = 32
# Distinct IDs say nothing about similarity, so the ID only separates otherwise equal items.
_ITEM_ID_WEIGHT = 0.25
# The cache takes two bytes for each event.
_CACHE_EVENT_COUNT = 2**25


class BlockClusterer:
    """Clusters by the items' feature values, and caches the results by content. It is thread-safe.

    An event's vector is the sum of a fixed random code for each value of its item's features. That
    needs no training and reads no label, and items that share values are near each other.
    """

    def __init__(self, settings: ClusteringConfig, features: Features) -> None:
        config, schema = features.config, features.build_schema({})
        self.settings, self._item_id = settings, schema.item_id
        item_features = [feature.name for feature in schema.items if not feature.vector_length]
        self._features = sorted(settings.features or item_features)
        self._group_features = sorted(config.list_cluster_groups(settings))
        self._cache: OrderedDict[bytes, np.ndarray] = OrderedDict()
        self._lock = Lock()

    def compute_sizes(self, events: Events, rows: np.ndarray) -> np.ndarray:
        """Clusters ``[blocks, block_size]`` rows.

        Returns:
            For each row, the size of the cluster that it represents, or 0.
        """
        blocks = [self._read_block(EventSubset(events, block_rows)) for block_rows in rows]
        keys = [_hash_block(block) for block in blocks]
        with self._lock:
            results = {key: self._cache[key] for key in keys if key in self._cache}
        if missing := {k: block for k, block in zip(keys, blocks, strict=True) if k not in results}:
            results |= zip(missing, self._cluster_blocks(list(missing.values())), strict=True)
        with self._lock:
            for key, sizes in results.items():
                self._cache[key] = sizes
                self._cache.move_to_end(key)
            while len(self._cache) * self.settings.block_size > _CACHE_EVENT_COUNT:
                self._cache.popitem(last=False)
        return np.stack([results[key] for key in keys])

    def _read_block(self, subset: EventSubset) -> dict[str, Column]:
        entries = {name: subset[name] for name in (*self._features, *self._group_features)}
        return {name: column.take(index) for name, (column, index) in entries.items()}

    def _cluster_blocks(self, blocks: list[dict[str, Column]]) -> list[np.ndarray]:
        clusters = cluster_history(
            torch.from_numpy(np.concatenate([self._build_vectors(block) for block in blocks])),
            torch.arange(len(blocks) + 1, device="cpu") * self.settings.block_size,
            groups=torch.from_numpy(np.concatenate([self._build_groups(b) for b in blocks])),
            max_cluster_size=self.settings.max_cluster_size,
        )
        sizes = np.zeros((len(blocks), self.settings.block_size), np.uint16)
        sizes.flat[clusters.indices.numpy()] = clusters.sizes.numpy()
        return [block_sizes.copy() for block_sizes in sizes]

    def _build_vectors(self, block: dict[str, Column]) -> np.ndarray:
        vectors = np.zeros((self.settings.block_size, _WIDTH), np.float32)
        for seed, name in enumerate(self._features):
            values, offsets = block[name].values, block[name].offsets
            # Codes follow first occurrences, because a vocabulary's order depends on later events.
            _, first_indices, inverse = np.unique(values, return_index=True, return_inverse=True)
            # NumPy guarantees this stream across its versions, unlike that of a `Generator`.
            hashes = np.random.PCG64(seed).random_raw(len(values))[first_indices].astype("<u4")
            bits = np.unpackbits(hashes.view(np.uint8)).reshape(-1, _WIDTH)
            codes = (2 * bits.astype(np.float32) - 1)[inverse]
            if offsets is not None:
                sums = np.pad(codes.cumsum(0, dtype=np.int32), ((1, 0), (0, 0)))[offsets]
                codes = np.diff(sums, axis=0) / np.sqrt(np.diff(offsets).clip(min=1))[:, None]
            vectors += codes * (_ITEM_ID_WEIGHT if name == self._item_id else 1)
        return vectors

    def _build_groups(self, block: dict[str, Column]) -> np.ndarray:
        groups = np.zeros(self.settings.block_size, np.int64)
        for name in self._group_features:
            groups = np.unique(groups << 32 | block[name].values, return_inverse=True)[1]
        return groups


def _hash_block(block: dict[str, Column]) -> bytes:
    digest = blake2b(digest_size=16)
    for column in block.values():
        if column.offsets is not None:
            digest.update(column.offsets.tobytes())
        digest.update(column.values.tobytes())
    return digest.digest()
