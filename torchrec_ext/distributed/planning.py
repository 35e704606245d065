"""Sharding plans from TorchRec's planner, for hardware that need not be present."""

import copy
import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType

from torch import nn
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.proposers import (
    GreedyProposer,
    GridSearchProposer,
    UniformProposer,
)
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import (
    CacheParams,
    EmbeddingModuleShardingPlan,
    ParameterSharding,
    ShardingPlan,
)

from torchrec_ext.config.sharding import TableConstraints
from torchrec_ext.distributed.plan_checks import (
    check_plan,
    find_table_mismatches,
    raise_if_mismatched,
)
from torchrec_ext.distributed.plan_memory import (
    HOST_MEMORY_ADVICE,
    check_host_memory,
    count_dense_bytes,
    count_shard_bytes,
    describe_plan,
    format_bytes,
    get_host_memory_per_rank,
    is_uvm_kernel,
    memory_per_rank,
)
from torchrec_ext.distributed.planner_stages import (
    FilteringEnumerator,
    PinningPartitioner,
    get_planner_sharders,
)
from torchrec_ext.distributed.tables import (
    Table,
    TableKey,
    find_tables,
    get_placements,
    match_tables,
)
from torchrec_ext.errors import UserError

__all__ = [
    "check_host_memory",
    "describe_plan",
    "get_host_memory_per_rank",
    "make_plan",
    "memory_per_rank",
]

# An H100, and TorchRec's own assumption for a rank's host memory.
_DEFAULT_GB = {"cuda": 80, "cpu": 128}
_MAX_GB = 2**20
_ACTIVATION_FRACTION = 0.15
# The planner's time grows faster than linearly in the world size.
MAX_WORLD_SIZE = 4096
# The stock limit of 10,000 costs every rank many seconds at each start.
_MAX_GRID_PROPOSALS = 256
# The planner's costs leave out the latency of a split table's own collectives. That outweighs any
# gain while sending the whole table to every rank would take no more than this many bytes.
_MAX_UNSPLIT_BYTES = 2**23


def make_plan(
    model: nn.Module,
    *,
    world_size: int,
    local_size: int,
    device_type: str,
    batch_size: int,
    lookups: Mapping[str, float],
    constraints: Mapping[str, TableConstraints] = MappingProxyType({}),
    hbm_gb: float | None = None,
    host_gb: float | None = None,
    reuse: ShardingPlan | None = None,
) -> ShardingPlan:
    """Places a model's tables. Equal arguments give equal plans, and no process group is needed.

    A table that has an optimizer applied in backward is replicated only if its constraints ask
    for that, because TorchRec doesn't run such an optimizer on replicas. Likewise a table with a
    row-wise optimizer is split by columns only on request, and a small table isn't split at all.

    Args:
        model: The unsharded model, usually on the meta device, with its tables' optimizers applied.
        world_size: The number of ranks.
        local_size: The number of ranks on each machine.
        device_type: ``"cpu"`` or ``"cuda"``.
        batch_size: Samples per rank and step.
        lookups: IDs looked up per sample, by table name, as from ``estimate_lookups``. The
            default for a table is 1.
        constraints: Limits on the planner's choice, by table name.
        hbm_gb: GiB of memory on each rank's device: by default 80 for CUDA, and 128 for CPU.
        host_gb: On CUDA, GiB of host memory per rank for ``uvm`` tables: by default 128.
        reuse: An earlier plan. The tables that it names stay exactly where they were.

    Raises:
        UserError: If the tables don't fit, or a constraint or the reused plan can't be met.
    """
    if device_type not in _DEFAULT_GB:
        raise UserError(f"device_type must be cpu or cuda; got {device_type!r}.")
    check_topology(world_size, local_size, hbm_gb, host_gb)
    if batch_size < 1:
        raise UserError(f"batch_size must be positive; got {batch_size}.")
    hbm_gb, host_gb = hbm_gb or _DEFAULT_GB[device_type], host_gb or _DEFAULT_GB["cpu"]
    if invalid := {name: count for name, count in lookups.items() if not 0 <= count < math.inf}:
        raise UserError(f"lookups must be non-negative and finite; got {invalid}.")
    tables = find_tables(model)
    names = sorted({table.name for table in tables.values()})
    if unknown := sorted({*constraints, *lookups}.difference(names)):
        raise UserError(f"The model has no tables named {unknown}. Its tables are {names}.")

    pinned = {} if reuse is None else _match_reused_tables(reuse, tables, constraints)
    raise_if_mismatched(
        (key, problem)
        for key, placement in pinned.items()
        for problem in find_table_mismatches(
            placement, tables[key], world_size, device_type, local_size
        )
    )
    allowed_options = {
        key: _get_allowed_options(
            table, constraints.get(table.name, TableConstraints()), device_type, world_size
        )
        for key, table in tables.items()
        if key not in pinned
    }
    usable_bytes = int(hbm_gb * 2**30 * (1 - _ACTIVATION_FRACTION))
    parameter_constraints = {
        name: _build_parameter_constraints(lookups.get(name, 1), constraints.get(name))
        for name in names
    }

    planner_keys = {key: (table.inner_path or key[0], table.name) for key, table in tables.items()}
    planner_options = {planner_keys[key]: options for key, options in allowed_options.items()}
    planner_pinned = {planner_keys[key]: placement for key, placement in pinned.items()}

    def run_planner(rank_host_gb: float) -> dict[TableKey, ParameterSharding]:
        # On CPU the device's memory is the host's, so it replaces the first entry.
        capacity = {"ddr_cap": int(rank_host_gb * 2**30)}
        capacity["hbm_cap" if device_type == "cuda" else "ddr_cap"] = (
            usable_bytes - count_dense_bytes(model)
        )
        topology = Topology(world_size, device_type, local_world_size=local_size, **capacity)
        enumerator = FilteringEnumerator(
            topology, batch_size, parameter_constraints, planner_options, planner_pinned
        )
        planner = EmbeddingShardingPlanner(
            topology,
            batch_size,
            enumerator,
            FixedPercentageStorageReservation(0),
            proposer=[
                GridSearchProposer(_MAX_GRID_PROPOSALS),
                GreedyProposer(),
                GreedyProposer(use_depth=False),
                UniformProposer(),
            ],
            partitioner=PinningPartitioner(planner_pinned),
            stats=[],
            constraints=parameter_constraints,
        )
        return get_placements(planner.plan(model, get_planner_sharders()))

    with _suppress_warnings():
        try:
            try:
                planned = run_planner(host_gb)
            except PlannerError:
                if device_type == "cpu":
                    raise
                # A machine's ranks pool their host memory, which `check_host_memory` verifies.
                planned = run_planner(host_gb * local_size)
        except PlannerError as error:
            raise _build_capacity_error(
                model, world_size, usable_bytes, host_gb, allowed_options, pinned
            ) from error

    plan = ShardingPlan({})
    for path, name in tables:
        placement = copy.deepcopy(pinned.get((path, name), planned[planner_keys[path, name]]))
        plan.plan.setdefault(path, EmbeddingModuleShardingPlan())[name] = placement
    # The planner counts optimizer state in the table's type, which is too little for 16-bit tables.
    if max(memory_per_rank(plan, model)) > usable_bytes:
        raise _build_capacity_error(
            model, world_size, usable_bytes, host_gb, allowed_options, pinned
        )
    check_host_memory(plan, model, local_size=local_size, host_gb=host_gb)
    check_plan(plan, model, world_size, device_type)
    return plan


def check_topology(
    world_size: int, local_size: int, hbm_gb: float | None, host_gb: float | None
) -> None:
    """Validates those arguments of :func:`make_plan`."""
    if not 1 <= world_size <= MAX_WORLD_SIZE:
        raise UserError(f"world_size must be from 1 to {MAX_WORLD_SIZE}; got {world_size}.")
    if local_size < 1 or world_size % local_size:
        raise UserError(f"world_size {world_size} must be a multiple of local_size {local_size}.")
    for argument, size in ("hbm_gb", hbm_gb), ("host_gb", host_gb):
        if size is not None and not 0 < size <= _MAX_GB:
            raise UserError(f"{argument} must be positive and at most {_MAX_GB:,}; got {size}.")


def _match_reused_tables(
    old: ShardingPlan, tables: dict[TableKey, Table], constraints: Mapping[str, TableConstraints]
) -> dict[TableKey, ParameterSharding]:
    """Finds the old plan's entry for each table that it has."""
    placements, pinned = get_placements(old), {}
    for key, old_key in match_tables(placements, tables).items():
        table = tables[key]
        pinned[key] = placement = placements[old_key]
        requested = constraints.get(table.name, TableConstraints())
        sharding, kernel = placement.sharding_type, placement.compute_kernel
        wrong_kernel = requested.kernel and kernel not in requested.kernel
        if wrong_kernel or (requested.sharding and sharding not in requested.sharding):
            problem = f"is {sharding} and {kernel} in the reused plan, against its constraints"
            raise_if_mismatched([(key, problem)])
    return pinned


def _get_allowed_options(
    table: Table, requested: TableConstraints, device_type: str, world_size: int
) -> set[tuple[str, str]]:
    """Returns the pairs of sharding type and kernel that are allowed and correct for a table."""
    supported = set(table.sharder.sharding_types(device_type))
    if table.is_sequence and device_type == "cpu":
        supported.discard("data_parallel")  # The dense CPU kernel sum-pools sequences.
    opt_in = table.opt_in_sharding_types | ({"data_parallel"} if requested.kernel else set())
    if table.weight.nbytes * world_size <= _MAX_UNSPLIT_BYTES:
        opt_in |= supported - {"table_wise", "data_parallel"}
    row_count = len(table.weight)
    if device_type == "cpu" and -(-row_count // world_size) * (world_size - 1) >= row_count:
        opt_in.add("row_wise")  # The last shard would be empty, which FBGEMM's CPU kernel rejects.
    if table.has_managed_collisions:
        supported, opt_in = {"row_wise"}, set()
    allowed_options = {
        (sharding, kernel)
        for sharding in (
            supported & set(requested.sharding) if requested.sharding else supported - opt_in
        )
        for kernel in table.sharder.compute_kernels(sharding, device_type)
        if kernel in (requested.kernel or ("fused", "quant")) or sharding == "data_parallel"
        if device_type == "cuda" or not is_uvm_kernel(kernel)
    }
    if not allowed_options:
        description = " with ".join(
            " or ".join(part) for part in (requested.sharding, requested.kernel) if part
        )
        raise UserError(
            f"Table {table.name!r} can't be {description} on {device_type}. There it can be "
            f"{', '.join(sorted(supported))}, and the uvm kernels need cuda."
        )
    return allowed_options


def _build_parameter_constraints(
    lookups: float, requested: TableConstraints | None
) -> ParameterConstraints:
    requested = requested or TableConstraints()
    load_factor = requested.cache_load_factor
    return ParameterConstraints(
        pooling_factors=[lookups],
        sharding_types=list(requested.sharding),
        min_partition=requested.column_width,
        cache_params=CacheParams(load_factor=load_factor) if load_factor else None,
    )


def _build_capacity_error(
    model: nn.Module,
    world_size: int,
    usable_bytes: int,
    host_gb: float,
    allowed_options: dict[TableKey, set[tuple[str, str]]],
    pinned: dict[TableKey, ParameterSharding],
) -> UserError:
    host_tables, device_tables = list[Table](), list[Table]()
    for key, table in find_tables(model).items():
        kernels = (
            [pinned[key].compute_kernel] if key in pinned else [k for _, k in allowed_options[key]]
        )
        (host_tables if all(map(is_uvm_kernel, kernels)) else device_tables).append(table)
    lines, is_exceeded = ["The tables don't fit."], False
    for tables, memory, capacity in (
        (device_tables, "device", max(usable_bytes - count_dense_bytes(model), 0)),
        (host_tables, "host", int(host_gb * 2**30)),
    ):
        if not tables:
            continue
        sizes = sorted(
            ((count_shard_bytes(t, *t.weight.shape), t.name) for t in tables), reverse=True
        )
        total = sum(size for size, _ in sizes)
        lines.append(f"With optimizer state, these need {format_bytes(total)} of {memory} memory:")
        lines += [f"  {name}: {format_bytes(size)}" for size, name in sizes[:10]]
        lines.append(f"Each of the {world_size} ranks has {format_bytes(capacity)} for them.")
        if total > capacity * world_size:
            lines[-1] += f" That is {format_bytes(total - capacity * world_size)} too little."
            is_exceeded = True
    if not is_exceeded:
        rules = "reused plan and constraints" if pinned else "constraints"
        lines.append(f"No placement within the {rules} fits every rank, with a batch's lookups.")
    advice = "Use more ranks, a smaller batch, or on GPUs the fused_uvm_caching kernel."
    return UserError("\n".join([*lines, HOST_MEMORY_ADVICE if host_tables else advice]))


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """Suppresses the planner's warnings, which it logs for every replicated table and topology."""
    previous = logging.root.manager.disable
    logging.disable(max(previous, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(previous)
