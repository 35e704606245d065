"""Stages of TorchRec's planner that make it deterministic and pin tables to ranks."""

import copy

from torch import nn
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.mc_embedding_modules import BaseManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.partitioners import GreedyPerfPartitioner
from torchrec.distributed.planner.types import PlannerError, Shard, ShardingOption
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ModuleSharder, ParameterSharding

from torchrec_ext.distributed.tables import TableKey


def get_planner_sharders() -> list[ModuleSharder]:
    """Returns sharders with which a managed-collision collection is planned as the one it wraps.

    With its own sharder, TorchRec's planner fails on CPU, and on a module's default of one bucket.
    """
    replaced = BaseManagedCollisionEmbeddingCollectionSharder, EmbeddingBagCollectionSharder
    sharders = [sharder for sharder in get_default_sharders() if not isinstance(sharder, replaced)]
    return [*sharders, _BagSharder()]


class _BagSharder(EmbeddingBagCollectionSharder):
    """Offers row-wise shards on CPU too, because managed collisions allow nothing else."""

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return sorted({*super().sharding_types(compute_device_type), "row_wise"})


class FilteringEnumerator(EmbeddingEnumerator):
    """Offers each table its allowed options in a fixed order, and a pinned table only its own."""

    def __init__(
        self,
        topology: Topology,
        batch_size: int,
        parameter_constraints: dict[str, ParameterConstraints],
        allowed_options: dict[TableKey, set[tuple[str, str]]],
        pinned: dict[TableKey, ParameterSharding],
    ) -> None:
        super().__init__(topology, batch_size, parameter_constraints)
        self.allowed_options, self.pinned = allowed_options, pinned

    def enumerate(self, module: nn.Module, sharders: list[ModuleSharder]) -> list[ShardingOption]:
        # TorchRec's order comes from sets of strings, so it differs between processes.
        options = sorted(
            super().enumerate(module, sharders),
            key=lambda option: (option.fqn, option.sharding_type, option.compute_kernel),
        )
        by_table: dict[TableKey, list[ShardingOption]] = {}
        for option in options:
            key = option.path, option.name
            if key in self.pinned:
                by_table[key] = [option]
            elif (option.sharding_type, option.compute_kernel) in self.allowed_options[key]:
                # A single shard of another type is table-wise with more overhead.
                is_redundant = (
                    option.num_shards == 1
                    and option.sharding_type not in ("table_wise", "data_parallel")
                    and ("table_wise", option.compute_kernel) in self.allowed_options[key]
                )
                if not is_redundant:
                    by_table.setdefault(key, []).append(option)
        for key, placement in self.pinned.items():
            self._pin(by_table[key][0], placement)
        return [option for table_options in by_table.values() for option in table_options]

    def _pin(self, option: ShardingOption, placement: ParameterSharding) -> None:
        """Makes an option cost what the placement does. The plan gets the placement itself."""
        option.sharding_type, option.cache_params = placement.sharding_type, placement.cache_params
        # The planner rejects the dense kernel on shards, and the fused one costs about the same.
        dense_shards = placement.compute_kernel == "dense" and placement.sharding_spec is not None
        option.compute_kernel = "fused" if dense_shards else placement.compute_kernel
        if spec := placement.sharding_spec:
            option.shards = [Shard(s.shard_sizes, s.shard_offsets) for s in spec.shards]
        else:
            option.shards = [Shard(list(option.tensor.shape), [0, 0]) for _ in placement.ranks]
        self.populate_estimates([option])


class PinningPartitioner(GreedyPerfPartitioner):
    """Charges pinned shards to their ranks, and places the others around them."""

    def __init__(self, pinned: dict[TableKey, ParameterSharding]) -> None:
        super().__init__()
        self.pinned = pinned

    def partition(
        self, proposal: list[ShardingOption], storage_constraint: Topology
    ) -> list[ShardingOption]:
        topology = copy.deepcopy(storage_constraint) if self.pinned else storage_constraint
        unpinned = []
        for option in proposal:
            placement = self.pinned.get((option.path, option.name))
            if placement is None:
                unpinned.append(option)
                continue
            for shard, rank in zip(option.shards, placement.ranks, strict=True):
                device = topology.devices[rank]
                if not shard.storage.fits_in(device.storage):
                    raise PlannerError(f"Table {option.name!r} doesn't fit on rank {rank}.")
                shard.rank = rank
                device.storage -= shard.storage
                device.perf += shard.perf
        super().partition(unpinned, topology)
        return proposal
