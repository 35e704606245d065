"""Validates a sharding plan against a model and the ranks that will run it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator

from torch import nn
from torchrec.distributed.embedding_types import EmbeddingComputeKernel
from torchrec.distributed.types import ParameterSharding, ShardingPlan, ShardingType

from torchrec_ext.distributed.tables import Table, TableKey, find_tables, get_placements
from torchrec_ext.errors import UserError

_CPU_KERNELS = {"dense", "fused", "quant", "customized_kernel"}
_SPANS_ALL_RANKS = {"row_wise", "data_parallel"}


def check_plan(
    plan: ShardingPlan,
    model: nn.Module | None = None,
    world_size: int | None = None,
    device_type: str | None = None,
    *,
    local_size: int | None = None,
) -> None:
    """Validates a plan against each argument that isn't ``None``.

    Args:
        plan: Any TorchRec sharding plan.
        model: The unsharded model, which may be on the meta device.
        world_size: The number of ranks.
        device_type: ``"cpu"`` or ``"cuda"``.
        local_size: The number of ranks on each machine.

    Raises:
        UserError: Naming each table that doesn't match, and the difference.
    """
    placements = get_placements(plan)
    tables = {} if model is None else find_tables(model)
    problems = [
        (key, "is not in the plan; `make_plan(reuse=...)` or `plan --reuse` adds it")
        for key in tables
        if key not in placements
    ]
    for key, placement in placements.items():
        if model is not None and key not in tables:
            problems.append((key, "is not in the model"))
        mismatches = find_table_mismatches(
            placement, tables.get(key), world_size, device_type, local_size
        )
        problems += [(key, problem) for problem in mismatches]
    raise_if_mismatched(
        [
            *problems,
            *_find_mixed_column_widths(placements, tables),
            *_find_empty_row_shards(placements),
        ]
    )


def find_table_mismatches(
    placement: ParameterSharding,
    table: Table | None,
    world_size: int | None,
    device_type: str | None,
    local_size: int | None,
) -> list[str]:
    """Returns the problems of one entry of a plan."""
    return list(_find_format_errors(placement)) or [
        *_find_topology_mismatches(placement, world_size, device_type, local_size),
        *(_find_model_mismatches(placement, table, device_type) if table else ()),
    ]


def raise_if_mismatched(problems: Iterable[tuple[TableKey, str]]) -> None:
    """Raises one error for all the problems, if there are any."""
    if lines := [f"  table {name!r} of {path!r} {problem}" for (path, name), problem in problems]:
        raise UserError(
            "\n".join(["The sharding plan is invalid for this model or topology:", *lines])
        )


def find_shape_mismatch(planned: Iterable[int], table: Table) -> Iterator[str]:
    """Yields a message if a table's shape differs from its planned one."""
    if list(planned) != list(table.weight.shape):
        planned_text, actual_text = (
            " x ".join(map(str, shape)) for shape in (planned, table.weight.shape)
        )
        yield f"is {planned_text} in the plan, but {actual_text} in the model"


def get_planned_shape(placement: ParameterSharding) -> list[int]:
    """Returns the ``[rows, width]`` that a sharded table's shards span."""
    shards = placement.sharding_spec.shards
    return [max(s.shard_offsets[dim] + s.shard_sizes[dim] for s in shards) for dim in (0, 1)]


def _find_format_errors(placement: ParameterSharding) -> Iterator[str]:
    if placement.sharding_type not in {kind.value for kind in ShardingType}:
        yield f"has the unknown sharding type {placement.sharding_type!r}"
    if placement.compute_kernel not in {kernel.value for kernel in EmbeddingComputeKernel}:
        yield f"has the unknown kernel {placement.compute_kernel!r}"
    if placement.sharding_spec is None:
        if placement.sharding_type != "data_parallel":
            yield f"is {placement.sharding_type}, but has no shards"
        return
    shards = placement.sharding_spec.shards
    if len(placement.ranks or []) != len(shards):
        yield f"has {len(shards)} shards for the ranks {placement.ranks}"
    elif sum(math.prod(s.shard_sizes) for s in shards) != math.prod(get_planned_shape(placement)):
        yield "has gaps between its shards"
    elif placement.sharding_type == "table_wise" and len(shards) > 1:
        yield f"is table_wise, but has {len(shards)} shards"
    elif "column" in placement.sharding_type and any(s.shard_offsets[0] for s in shards):
        yield f"is {placement.sharding_type}, but its shards don't span its rows"
    elif "row" in placement.sharding_type and any(s.shard_offsets[1] for s in shards):
        yield f"is {placement.sharding_type}, but its shards don't span its columns"
    # Inference plans put every shard in one process, whatever their ranks.
    elif not placement.compute_kernel.startswith("quant"):
        shard_ranks = [shard.placement.rank() for shard in shards]
        if shard_ranks != list(placement.ranks):
            yield f"lists the ranks {placement.ranks}, but its shards are on {shard_ranks}"


def _find_topology_mismatches(
    placement: ParameterSharding,
    world_size: int | None,
    device_type: str | None,
    local_size: int | None,
) -> Iterator[str]:
    ranks = placement.ranks or []
    if world_size is not None and ranks:
        if placement.sharding_type in _SPANS_ALL_RANKS and len(ranks) != world_size:
            yield f"is {placement.sharding_type} over {len(ranks)} ranks, not {world_size}"
        elif max(ranks) >= world_size:
            yield f"is on rank {max(ranks)}, but the world size is {world_size}"
    shards = placement.sharding_spec.shards if placement.sharding_spec else []
    for rank, shard in zip(ranks, shards, strict=False):
        device = shard.placement.device()
        if device_type is not None and device.type != device_type:
            yield f"is on {device.type}, not {device_type}"
            return
        if local_size is not None and device.index not in (None, rank % local_size):
            yield f"has rank {rank} on {device}, which contradicts local_size={local_size}"
            return
    if device_type == "cpu" and placement.compute_kernel not in _CPU_KERNELS:
        yield f"uses the {placement.compute_kernel} kernel, which needs a GPU"


def _find_model_mismatches(
    placement: ParameterSharding, table: Table, device_type: str | None
) -> Iterator[str]:
    if placement.sharding_spec is not None:
        yield from find_shape_mismatch(get_planned_shape(placement), table)
        if not (table.may_have_buckets or placement.compute_kernel.startswith("quant")):
            yield from _find_uneven_row_shards(placement)
        if table.has_managed_collisions:
            yield from _find_managed_collision_mismatches(placement)
        device_type = device_type or placement.sharding_spec.shards[0].placement.device().type
    if not table.is_sequence:
        return
    if placement.sharding_type not in table.sharder.sharding_types("cuda"):
        yield f"is {placement.sharding_type}, which an EmbeddingCollection doesn't support"
    if placement.compute_kernel == "dense" and device_type == "cpu":
        yield (
            "is in an EmbeddingCollection on the dense CPU kernel, which returns wrong rows: "
            "shard it with the fused kernel"
        )


def _find_managed_collision_mismatches(placement: ParameterSharding) -> Iterator[str]:
    shards = placement.sharding_spec.shards
    if placement.sharding_type != "row_wise":
        yield f"is {placement.sharding_type}, but managed collisions need row_wise"
    elif min(shard.shard_sizes[0] for shard in shards) < 1:
        yield f"has too few rows to give each of {len(shards)} ranks a managed-collision shard"


def _find_uneven_row_shards(placement: ParameterSharding) -> Iterator[str]:
    """In training, TorchRec finds a row's shard by division, whatever the plan's offsets are."""
    shards, rows = placement.sharding_spec.shards, get_planned_shape(placement)[0]
    sizes = [shard.shard_sizes[0] for shard in shards if shard.shard_offsets[1] == 0]
    block = -(-rows // len(sizes))
    expected_sizes = [min(max(rows - index * block, 0), block) for index in range(len(sizes))]
    if sizes != expected_sizes:
        yield f"has shards of {sizes} rows, but TorchRec's lookups assume {expected_sizes}"


def _find_empty_row_shards(
    placements: dict[TableKey, ParameterSharding],
) -> Iterator[tuple[TableKey, str]]:
    """FBGEMM's CPU kernel fails on a rank where a collection's row-wise shards are all empty."""
    split = {
        key: placement.sharding_spec.shards
        for key, placement in placements.items()
        if (placement.sharding_type, placement.compute_kernel) == ("row_wise", "fused")
        and placement.sharding_spec is not None
    }
    # The last shard is the smallest.
    nonempty_collections = {
        path for (path, _), shards in split.items() if shards[-1].shard_sizes[0]
    }
    for key, shards in split.items():
        if key[0] not in nonempty_collections and shards[-1].placement.device().type == "cpu":
            yield key, f"has too few rows for {len(shards)} row_wise shards on CPU: use table_wise"


def _find_mixed_column_widths(
    placements: dict[TableKey, ParameterSharding], tables: dict[TableKey, Table]
) -> Iterator[tuple[TableKey, str]]:
    """TorchRec reads all of an ``EmbeddingCollection``'s column shards at its first's width."""
    widths: dict[str, list[int]] = defaultdict(list)
    for key, table in tables.items():
        placement = placements.get(key)
        if not (table.is_sequence and placement and placement.sharding_spec):
            continue
        if placement.sharding_type == "column_wise":
            seen = widths[key[0]]
            seen += [shard.shard_sizes[1] for shard in placement.sharding_spec.shards]
            if len(set(seen)) > 1:
                yield key, f"mixes column widths {sorted(set(seen))} in one EmbeddingCollection"
