"""What an encoder does to its collections when a sharder replaces them."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torchrec.distributed.embedding import ShardedEmbeddingCollection

from torchrec_ext import _torchrec_compat as compat
from torchrec_ext.modules.collection_call import EncoderFeatures
from torchrec_ext.modules.tables import get_local_shards, get_table_configs, is_sharded

type Embeddings = nn.Module | Sequence[nn.Module]

_SHARING_ADVICE = (
    "A fused table takes an optimizer step for each lookup with gradient. Give the collection to "
    "one SequenceEncoder with all the layers, and read its other features from `output.pooled`."
)


class CollectionOwner(nn.Module):
    """A module that claims a child collection for itself when a sharder replaces it."""

    def __setattr__(self, name: str, value: Any) -> None:
        self._claim_if_sharded(name, value)
        super().__setattr__(name, value)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._claim_if_sharded(name, module)
        super().add_module(name, module)

    def _claim_if_sharded(self, name: str, value: Any) -> None:
        if is_sharded(value):
            previous = getattr(self, name, None)
            if previous is not value:
                _claim_sharded_collection(value, previous)


class CollectionList(CollectionOwner, nn.ModuleList):
    """Several collections of one owner."""


def claim_collections(embeddings: Embeddings) -> nn.Module:
    """Returns a collection, or a list of them, as a module for a `CollectionOwner`."""
    if isinstance(embeddings, Sequence | nn.ModuleList):
        return CollectionList([claim_collections(collection) for collection in embeddings])
    get_table_configs(embeddings)
    # Otherwise a frozen table would inherit the sharder's optimizer, with its state.
    for weight in {} if is_sharded(embeddings) else _get_frozen_weights(embeddings).values():
        compat.disable_fused_updates(weight)
    return embeddings


def _get_frozen_weights(collection: nn.Module) -> dict[str, nn.Parameter]:
    """The weights of an unsharded collection that don't require a gradient, by table name."""
    weights = compat.get_embedding_module(collection).named_parameters()
    return {
        name.split(".")[-2]: weight
        for name, weight in weights
        if not weight.requires_grad and weight.is_floating_point()
    }


def _claim_sharded_collection(sharded: Any, unsharded: nn.Module | None) -> None:
    """Makes ``sharded`` reject outside lookups, and keeps frozen tables frozen."""
    names = [config.name for config in get_table_configs(sharded)]
    if hasattr(sharded, "_frozen_tables"):
        raise ValueError(f"The tables {names} belong to two sequence modules. {_SHARING_ADVICE}")
    if compat.has_fixed_key_order(sharded):
        raise ValueError(f"The sharded tables {names} were looked up before an encoder got them.")
    module = compat.get_embedding_module(sharded)
    _check_kernels(module)
    compat.replace_cpu_sequence_kernel(sharded)
    sharded.register_forward_pre_hook(_reject_external_call)

    frozen = {} if unsharded is None else _get_frozen_weights(unsharded)
    sharded._frozen_tables = frozenset(frozen)
    if not frozen:
        return
    state = module.state_dict()
    for key, parameter in module.named_parameters():
        if (weight := frozen.get(key.split(".")[-2])) is not None:
            compat.exclude_from_dense_optimizer(parameter)
            # TorchRec reinitializes a bag collection that it shards from the CPU.
            for shard, row, column in () if weight.is_meta else get_local_shards(state[key]):
                shard.detach().copy_(weight[row:, column:][: shard.shape[0], : shard.shape[1]])


def _check_kernels(collection: Any) -> None:
    if not isinstance(collection, ShardedEmbeddingCollection):
        return
    is_cpu = compat.get_sharded_device(collection).type == "cpu"
    for name, sharding in collection.module_sharding_plan.items():
        if is_cpu and sharding.compute_kernel == "dense":
            raise ValueError(
                f"Table {name!r} is on the dense kernel, which returns wrong rows for an "
                "EmbeddingCollection on CPU. Use an EmbeddingBagCollection, or plan with "
                f"constraints={{{name!r}: ParameterConstraints(compute_kernels=['fused'])}}."
            )


def _reject_external_call(collection: nn.Module, args: Any) -> None:
    """A forward pre-hook. A sharded collection assumes that all calls are laid out alike."""
    if not (args and isinstance(args[0], EncoderFeatures)):
        names = [config.name for config in get_table_configs(collection)]
        raise RuntimeError(
            f"The tables {names} belong to a sequence module, but were also looked up outside it. "
            + _SHARING_ADVICE
        )
