"""Descriptions of TorchRec's collections that outlast their sharding and quantization."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor
from torchrec import PoolingType
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.types import ShardedModule
from torchrec.modules.embedding_modules import (
    EmbeddingBagCollectionInterface,
    EmbeddingCollectionInterface,
    get_embedding_names_by_table,
)

from torchrec_ext import _torchrec_compat as compat


@dataclass(frozen=True)
class TableSpec:
    """One embedding table.

    Attributes:
        features: The features that index it, each with its name in the collection's output.
        pooling: How a bag of its IDs is pooled. An ``EmbeddingCollection``'s is "mean".
        is_managed: Whether its features hold raw IDs, which a managed-collision module remaps.
    """

    name: str
    row_count: int
    width: int
    features: dict[str, str]
    pooling: Literal["sum", "mean"]
    is_managed: bool


@dataclass(frozen=True)
class CollectionSpec:
    """A collection's tables, and whether it is a collection of bags."""

    tables: tuple[TableSpec, ...]
    is_pooled: bool


def list_collections(embeddings: nn.Module) -> list[Any]:
    """The collections of a ``ModuleList``, or else ``[embeddings]``."""
    if isinstance(embeddings, nn.ModuleList):
        return [collection for child in embeddings for collection in list_collections(child)]
    return [embeddings]


def is_sharded(collection: object) -> bool:
    """Whether ``collection`` is sharded for training, as opposed to unsharded or quantized."""
    module = compat.get_embedding_module(collection)
    if not isinstance(module, ShardedEmbeddingBagCollection | ShardedEmbeddingCollection):
        return False
    if not isinstance(collection, ShardedModule):
        raise ValueError(
            f"The tables of a {type(collection).__name__} were sharded without its ID mapping, so "
            "ranks would disagree about an ID's row. Plan and shard that collection as a whole."
        )
    return True


def get_process_group(collection: nn.Module) -> dist.ProcessGroup | None:
    """The ranks over which ``collection`` is sharded for training, if it is."""
    return compat.get_sharding_env(collection).process_group if is_sharded(collection) else None


def get_world_size(collection: nn.Module) -> int:
    """The number of ranks over which ``collection`` is sharded for training, or else 1."""
    return compat.get_sharding_env(collection).world_size if is_sharded(collection) else 1


def get_collection_device(collection: nn.Module) -> torch.device:
    """The device of a collection's tables."""
    module = compat.get_embedding_module(collection)
    if is_sharded(module):
        return compat.get_sharded_device(module)
    return next(iter(module.state_dict().values())).device


def get_frozen_tables(collection: nn.Module) -> frozenset[str]:
    """The tables of an encoder's sharded collection that were frozen before it was sharded."""
    return getattr(collection, "_frozen_tables", frozenset())


def get_table_configs(collection: nn.Module) -> list[Any]:
    """The table configs of a collection, which may be sharded, quantized or managed-collision."""
    module = compat.get_embedding_module(collection)
    if is_sharded(module):
        return compat.get_sharded_configs(module)
    if isinstance(module, EmbeddingBagCollectionInterface):
        return module.embedding_bag_configs()
    if isinstance(module, EmbeddingCollectionInterface):
        return module.embedding_configs()
    raise ValueError(
        "Expected an EmbeddingBagCollection, an EmbeddingCollection, a managed-collision "
        f"collection or a list of them; got {type(collection).__name__}."
    )


def describe_collection(collection: nn.Module) -> CollectionSpec:
    """Records what a lookup needs to know of ``collection``."""
    configs, module = get_table_configs(collection), compat.get_embedding_module(collection)
    is_pooled = isinstance(module, EmbeddingBagCollectionInterface | ShardedEmbeddingBagCollection)
    if is_pooled and compat.is_weighted(module):
        raise ValueError("Weighted collections are not supported; pass one with is_weighted=False.")
    tables = (
        TableSpec(
            config.name,
            config.num_embeddings,
            config.embedding_dim,
            dict(zip(config.feature_names, output_names, strict=True)),
            "sum" if getattr(config, "pooling", None) == PoolingType.SUM else "mean",
            compat.get_id_remapper(collection) is not None,
        )
        for config, output_names in zip(configs, get_embedding_names_by_table(configs), strict=True)
    )
    return CollectionSpec(tuple(tables), is_pooled)


def get_local_shards(weight: Any) -> Iterator[tuple[Tensor, int, int]]:
    """Yields this rank's shards of a state-dict entry, each with its first row and column."""
    if isinstance(weight, ShardedTensor):
        for shard in weight.local_shards():
            first_row, first_column = shard.metadata.shard_offsets
            yield shard.tensor, first_row, first_column
    elif isinstance(weight, DTensor):
        local: Any = weight.to_local()
        for tensor, offsets in zip(local.local_shards(), local.local_offsets(), strict=True):
            yield tensor, offsets[0], offsets[1]
    else:
        yield weight, 0, 0
