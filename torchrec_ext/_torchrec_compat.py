"""Every use of a private TorchRec, FBGEMM or PyTorch name.

None has a public equivalent. ``tests/test_torchrec_compat.py`` has a contract test for each.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from operator import itemgetter
from typing import Any

import torch
import torch.nn.functional as F
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    PoolingMode,
    SplitTableBatchedEmbeddingBagsCodegen,
)
from torch import Tensor, nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.optim import Optimizer
from torchrec import EmbeddingBagCollection, EmbeddingCollection, KeyedJaggedTensor
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.types import NoWait, ShardingEnv
from torchrec.optim.fused import EmptyFusedOptimizer

# TorchRec deprecates its own version in favour of this one.
apply_optimizer_in_backward = _apply_optimizer_in_backward
_VARIABLE_BATCH_OPTIMIZERS = (
    EmbOptimType.EXACT_SGD,
    EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    EmbOptimType.ADAM,
)
# The state-dict entry of a managed-collision module that lists its shards' row boundaries.
SHARD_BOUNDARIES_KEY = "_output_segments_tensor"


def get_backward_optimizer_class(parameter: nn.Parameter) -> type | None:
    """The optimizer class that ``apply_optimizer_in_backward`` gave a parameter, if any."""
    return getattr(parameter, "_optimizer_classes", [None])[0]


def get_backward_optimizers(parameter: nn.Parameter) -> list[Optimizer]:
    """The optimizers that update a parameter during the backward pass, fused or not."""
    return getattr(parameter, "_in_backward_optimizers", [])


def get_wrapped_optimizer(wrapper: Any) -> Optimizer:
    """The optimizer inside a ``KeyedOptimizerWrapper`` or an ``OptimizerWrapper``."""
    return wrapper._optimizer


def get_fused_kernel(optimizer: Any) -> Any:
    """The FBGEMM module that holds the state of an ``EmbeddingFusedOptimizer``."""
    return optimizer._emb_module


def get_embedding_module(collection: Any) -> Any:
    """The collection inside a managed-collision collection, or else ``collection`` itself."""
    return getattr(collection, "_embedding_module", collection)


def get_id_remapper(collection: Any) -> nn.Module | None:
    """The module that maps a managed-collision collection's raw IDs to rows, if it has one."""
    return getattr(collection, "_managed_collision_collection", None)


def get_sharded_configs(
    collection: ShardedEmbeddingBagCollection | ShardedEmbeddingCollection,
) -> list[Any]:
    """The table configs of a sharded collection."""
    if isinstance(collection, ShardedEmbeddingBagCollection):
        return collection._embedding_bag_configs
    return collection._embedding_configs


def is_weighted(collection: EmbeddingBagCollection | ShardedEmbeddingBagCollection) -> bool:
    """Whether a bag collection, sharded or not, expects per-ID weights."""
    return collection._is_weighted


def get_sharding_env(collection: Any) -> ShardingEnv:
    """The ranks over which a collection is sharded."""
    return collection._env


def get_sharded_device(collection: Any) -> torch.device:
    """The device of this rank's part of a sharded collection."""
    return collection._device


def has_fixed_key_order(collection: Any) -> bool:
    """Whether a sharded collection has been called, which fixes the order of its input's keys."""
    if (remapper := get_id_remapper(collection)) is not None:
        return not remapper._has_uninitialized_input_dists
    return not collection._has_uninitialized_input_dist


def set_collection_device(collection: EmbeddingCollection, device: torch.device) -> None:
    """Sets ``collection.device``. A sharder copies the weights unless it is the meta device."""
    collection._device = device


def disable_fused_updates(weight: Any, **fused_params: Any) -> None:
    """Makes a sharder give ``weight``'s table stateless SGD with a learning rate of 0."""
    weight._optimizer_classes = [torch.optim.SGD]
    weight._optimizer_kwargs = [{"lr": 0, **fused_params}]


def exclude_from_dense_optimizer(weight: Any) -> None:
    """Makes TorchRec's ``in_backward_optimizer_filter`` omit ``weight``."""
    weight._in_backward_optimizers = [EmptyFusedOptimizer()]


def supports_variable_batch(collection: Any) -> bool:
    """Whether FBGEMM lets a sharded bag collection have a batch size per key. All ranks agree."""
    is_cpu = get_sharded_device(collection).type == "cpu"
    # Gloo's collectives need equal sizes.
    if is_cpu and any(
        p.sharding_type == "row_wise" for p in collection.module_sharding_plan.values()
    ):
        return False

    def is_supported(group: Any) -> bool:
        if group.compute_kernel.value == "dense":
            return not is_cpu
        optimizer = (group.fused_params or {}).get("optimizer", EmbOptimType.EXACT_SGD)
        return optimizer in _VARIABLE_BATCH_OPTIMIZERS

    return all(
        all(map(is_supported, groups)) and not (is_cpu and len(groups) > 1)
        for sharding in collection._embedding_shardings
        for groups in sharding._grouped_embedding_configs_per_rank
    )


def wait_for_unexpanded_bags(collection: Any, output: Any, names: set[str]) -> dict[str, Tensor]:
    """A sharded bag collection's variable-batch ``output`` before ``inverse_indices`` expand it.

    ``output`` can still be awaited afterwards.
    """
    values = [awaitable.wait() for awaitable in output._awaitables]
    output._awaitables = [NoWait(part) for part in values]
    shapes = list(
        zip(output._batch_size_per_feature_pre_a2a, output._uncombined_embedding_dims, strict=True)
    )
    parts = torch.cat(values).split([rows * columns for rows, columns in shapes])
    shards = defaultdict(list)
    for name, offset, part, shape in zip(
        collection._uncombined_embedding_names,
        (
            metadata.shard_offsets[1] if metadata else 0
            for metadata in _get_shard_metadata(collection)
        ),
        parts,
        shapes,
        strict=True,
    ):
        shards[name].append((offset, part.view(shape)))
    return {
        name: torch.cat([part for _, part in sorted(columns, key=itemgetter(0))], dim=1)
        for name, columns in shards.items()
        if name in names
    }


def _get_shard_metadata(collection: Any) -> list[Any]:
    return [m for s in collection._embedding_shardings for m in s.embedding_shard_metadata()]


def set_empty_output_dtype(collection: ShardedEmbeddingCollection, dtype: torch.dtype) -> None:
    """Sets the dtype in which a rank without a shard receives rows, which defaults to float32."""
    for lookup in _get_lookups(collection):
        lookup._dummy_embs_tensor = lookup._dummy_embs_tensor.to(dtype)


def purge_row_caches(collection: ShardedEmbeddingCollection) -> None:
    """Empties any UVM cache, which would otherwise serve rows that have been overwritten."""
    for lookup in _get_lookups(collection):
        lookup.purge()


def has_optimizer_state(collection: Any) -> bool:
    """Whether a table of this rank has a fused optimizer other than SGD."""
    kernels = (group.emb_module for group in _get_fused_groups(collection))
    return any(kernel.optimizer != EmbOptimType.EXACT_SGD for kernel in kernels)


def get_backward_pass_id() -> int:
    """A number that identifies the running backward pass, or -1 outside of one."""
    return torch._C._current_graph_task_id()


@contextmanager
def preserve_optimizer_step(collection: Any) -> Iterator[None]:
    """Undoes one lookup's increment of the fused optimizers' step counts.

    FBGEMM counts forward passes, so a lookup without gradient would skew Adam's bias correction.
    """
    kernels = [group.emb_module for group in _get_fused_groups(collection)]
    counts = [int(kernel.iter_cpu) for kernel in kernels]
    yield
    for kernel, count in zip(kernels, counts, strict=True):
        if int(kernel.iter_cpu) != count:
            kernel.iter_cpu -= 1
            kernel.iter -= 1


def replace_cpu_sequence_kernel(collection: Any) -> None:
    """Gives a sharded ``EmbeddingCollection`` on CPU faster kernels, with the same results.

    With gradient, each ID is a bag of its own, because the backward pass of FBGEMM's kernel for
    bags is many times faster. Without, the rows are indexed. Other collections are left unchanged.
    """
    if isinstance(get_embedding_module(collection), ShardedEmbeddingCollection):
        for group in _get_fused_groups(collection):
            # The writeback hook depends on which feature an ID came from.
            if group.emb_module.use_cpu and not group.emb_module.use_writeback_bwd_prehook:
                group.forward = functools.partial(_look_up_sequences, group)


def _look_up_sequences(group: Any, features: KeyedJaggedTensor) -> Tensor:
    kernel, tables = group.emb_module, group.config.embedding_tables
    widths, key_sizes = [table.num_features() for table in tables], iter(features.length_per_key())
    ids = features.values().long().split([sum(islice(key_sizes, width)) for width in widths])
    if torch.is_grad_enabled():
        parts = _look_up_as_bags(kernel, ids, widths)
    else:
        dtype = SparseType.from_int(kernel.output_dtype).as_dtype()
        pairs = zip(kernel.split_embedding_weights(), ids, strict=True)
        parts = [weight.index_select(0, values).to(dtype) for weight, values in pairs]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _look_up_as_bags(kernel: Any, ids: Sequence[Tensor], widths: list[int]) -> list[Tensor]:
    """The rows of each table's ``ids``. ``widths`` has the tables' numbers of features."""
    pairs = list(zip(ids, widths, strict=True))
    bag_count = max(1, *(-(-len(values) // width) for values, width in pairs))
    # The kernel reads by feature and writes by bag, so a table's ID i goes to feature i % width.
    inputs = [values[feature::width] for values, width in pairs for feature in range(width)]
    is_filled = torch.arange(bag_count) < torch.tensor([len(part) for part in inputs])[:, None]
    kernel.pooling_mode = PoolingMode.SUM
    try:
        pooled = kernel(torch.cat(inputs), F.pad(is_filled.flatten().cumsum(0), (1, 0)))
    finally:
        kernel.pooling_mode = PoolingMode.NONE
    dim = pooled.shape[1] // sum(widths)
    if len(ids) == 1:
        return [pooled.view(-1, dim)[: len(ids[0])]]
    parts = zip(pooled.split([width * dim for width in widths], dim=1), ids, strict=True)
    return [part.reshape(-1, dim)[: len(values)] for part, values in parts]


def _get_lookups(collection: Any) -> list[Any]:
    lookups = getattr(get_embedding_module(collection), "_lookups", [])
    # A data-parallel lookup is wrapped in DistributedDataParallel.
    return [getattr(lookup, "module", lookup) for lookup in lookups]


def _get_fused_groups(collection: Any) -> list[Any]:
    return [
        group
        for lookup in _get_lookups(collection)
        for group in getattr(lookup, "_emb_modules", [])
        if isinstance(group.emb_module, SplitTableBatchedEmbeddingBagsCodegen)
    ]
