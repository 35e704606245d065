"""The tables of a model, as TorchRec's sharders see them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed.planner.types import ShardingOption
from torchrec.distributed.sharding_plan import get_module_to_default_sharders
from torchrec.distributed.types import (
    EmbeddingModuleShardingPlan,
    ModuleSharder,
    ParameterSharding,
    ShardedModule,
    ShardingPlan,
)
from torchrec.modules.embedding_configs import BaseEmbeddingConfig
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection

from torchrec_ext._torchrec_compat import get_backward_optimizer_class
from torchrec_ext.errors import UserError

TableKey = tuple[str, str]
"""A collection's path in the model, and a table's name in that collection."""


@dataclass(frozen=True, eq=False)
class Table:
    """One embedding table of an unsharded model.

    Attributes:
        may_have_buckets: Whether its rows may be assigned to ranks in buckets, as those of virtual
            and managed-collision tables are, rather than in equal blocks.
        inner_path: For a managed-collision table, the path of the collection that is wrapped.
    """

    name: str
    weight: nn.Parameter
    sharder: ModuleSharder
    is_sequence: bool
    may_have_buckets: bool
    inner_path: str | None

    @property
    def has_managed_collisions(self) -> bool:
        """Whether raw IDs are remapped to its rows, which requires row-wise sharding."""
        return self.inner_path is not None

    @property
    def optimizer(self) -> type | None:
        """The optimizer class that ``apply_optimizer_in_backward`` tagged the table with."""
        return get_backward_optimizer_class(self.weight)

    @property
    def opt_in_sharding_types(self) -> set[str]:
        """The sharding types that a planner must not choose unless they are requested."""
        sharding_types = {"grid_shard"}
        if self.optimizer:
            # TorchRec doesn't run an optimizer in backward on replicas.
            sharding_types.add("data_parallel")
        if self.optimizer and "RowWise" in self.optimizer.__name__:
            # Each column shard would get its own accumulator, which would change the updates.
            sharding_types |= {"column_wise", "table_column_wise"}
        return sharding_types


def find_tables(model: nn.Module) -> dict[TableKey, Table]:
    """Returns the tables that TorchRec's default sharders would shard."""
    sharders = get_module_to_default_sharders()

    def visit(path: str, module: nn.Module) -> Iterator[tuple[TableKey, Table]]:
        if isinstance(module, ShardedModule):
            raise UserError("The model is already sharded. Pass it as it was before sharding.")
        if sharder := sharders.get(type(module)):
            is_sequence = not ShardingOption.module_pooled(module, path)
            inner_path = None
            if isinstance(module, BaseManagedCollisionEmbeddingCollection):
                inner_path = next(
                    p for p, m in module.named_modules(prefix=path) if _get_configs(m)
                )
            plain = {config.name for config in _get_configs(module) if not config.use_virtual_table}
            for name, weight in sharder.shardable_parameters(module).items():
                table = Table(name, weight, sharder, is_sequence, name not in plain, inner_path)
                yield (path, name), table
        else:
            for name, child in module.named_children():
                yield from visit(f"{path}.{name}" if path else name, child)

    return dict(visit("", model))


def find_table_configs(model: nn.Module) -> list[BaseEmbeddingConfig]:
    """Returns the config of every table, including those inside wrapper collections."""
    return [config for module in model.modules() for config in _get_configs(module)]


def _get_configs(module: nn.Module) -> list[BaseEmbeddingConfig]:
    if isinstance(module, EmbeddingBagCollection):
        return module.embedding_bag_configs()
    return module.embedding_configs() if isinstance(module, EmbeddingCollection) else []


def match_tables(
    plan_keys: Collection[TableKey], model_keys: Collection[TableKey]
) -> dict[TableKey, TableKey]:
    """Returns each model table's key in a plan: the same key, or else one with the same name."""
    matches = {key: key for key in model_keys if key in plan_keys}
    unmatched_plan_keys = [key for key in plan_keys if key not in matches]
    for key in [key for key in model_keys if key not in matches]:
        candidates = [other for other in unmatched_plan_keys if other[1] == key[1]]
        if len(candidates) > 1:
            raise UserError(
                f"The plan has several tables named {key[1]!r}, and none in {key[0]!r}."
            )
        if candidates:
            matches[key] = candidates[0]
    return matches


def get_placements(plan: ShardingPlan) -> dict[TableKey, ParameterSharding]:
    """Returns the plan's entry for each table."""
    return {
        (path, name): placement
        for path, module_plan in plan.plan.items()
        if isinstance(module_plan, EmbeddingModuleShardingPlan)
        for name, placement in module_plan.items()
    }


def get_shard_shapes(table: Table, placement: ParameterSharding) -> list[tuple[int, list[int]]]:
    """Returns the rank and the ``[rows, width]`` of each shard or replica of a table."""
    if placement.sharding_spec is None:
        return [(rank, list(table.weight.shape)) for rank in placement.ranks]
    shards = placement.sharding_spec.shards
    return [(rank, shard.shard_sizes) for rank, shard in zip(placement.ranks, shards, strict=True)]
