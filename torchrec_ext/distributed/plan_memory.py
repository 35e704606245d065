"""The memory that a plan needs on each rank, in bytes and as a printable table."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import batched, groupby

from rich.console import Group, RenderableType
from rich.table import Table as RichTable
from rich.text import Text
from torch import nn
from torchrec.distributed.planner.constants import UVM_CACHING_RATIO
from torchrec.distributed.types import ParameterSharding, ShardingPlan

from torchrec_ext.distributed.tables import Table, find_tables, get_placements, get_shard_shapes
from torchrec_ext.errors import UserError

# A dense weight comes with its gradient and Adam's two moments.
_DENSE_COPIES = 4
# FBGEMM's optimizer state is FP32 whatever the table's type: values per weight, and per row.
_OPTIMIZER_STATE = {
    "SGD": (0, 0),
    "RowWiseAdagrad": (0, 1),
    "Adam": (2, 0),
    "LAMB": (2, 0),
    "PartialRowWiseAdam": (1, 1),
    "PartialRowWiseLAMB": (1, 1),
}
# A raw ID, its row and up to two eviction statistics.
_MANAGED_COLLISION_BYTES_PER_ROW = 32
_MEMORY_ROWS = 8
HOST_MEMORY_ADVICE = "Use more machines or more host memory (plan --host-gb, torchx --memMB)."


def memory_per_rank(
    plan: ShardingPlan, model: nn.Module, world_size: int | None = None
) -> list[int]:
    """Returns the bytes that each rank's device holds between steps.

    That is its tables, their optimizer state and the dense layers, without activations.

    Args:
        plan: A plan that fits the model.
        model: The unsharded model, with its tables' optimizers applied.
        world_size: The number of ranks. By default, as far as the last rank that has a table.
    """
    dense = count_dense_bytes(model)
    return [
        dense + size for size in _sum_shard_bytes(plan, model, world_size, _get_device_fraction)
    ]


def get_host_memory_per_rank(
    plan: ShardingPlan, model: nn.Module, world_size: int | None = None
) -> list[int]:
    """Returns the bytes that each rank's ``uvm`` tables and their optimizer state take on the host.

    The arguments are those of :func:`memory_per_rank`.
    """
    return _sum_shard_bytes(
        plan, model, world_size, lambda entry: is_uvm_kernel(entry.compute_kernel)
    )


def check_host_memory(
    plan: ShardingPlan, model: nn.Module, *, local_size: int, host_gb: float
) -> None:
    """Checks that the ``uvm`` tables of each machine fit in its host memory.

    Args:
        plan: A plan that fits the model.
        model: The unsharded model, with its tables' optimizers applied.
        local_size: The number of ranks on each machine.
        host_gb: GiB of host memory per rank. The ranks of a machine pool theirs.

    Raises:
        UserError: Naming the first machine whose tables don't fit.
    """
    limit = host_gb * 2**30 * local_size
    for machine, sizes in enumerate(batched(get_host_memory_per_rank(plan, model), local_size)):
        if sum(sizes) > limit:
            raise UserError(
                f"The uvm tables need {format_bytes(sum(sizes))} of host memory on machine "
                f"{machine}, which has {format_bytes(limit)}. {HOST_MEMORY_ADVICE}"
            )


def describe_plan(
    plan: ShardingPlan, model: nn.Module, world_size: int | None = None
) -> RenderableType:
    """Shows where each table is, and each rank's memory. See :func:`memory_per_rank`."""
    tables = find_tables(model)
    placement_table = RichTable(box=None)
    for title in ("table", "rows x width", "sharding", "kernel", "ranks", "size"):
        placement_table.add_column(title, overflow="fold")
    for key, placement in sorted(get_placements(plan).items()):
        table = tables[key]
        rows, width = table.weight.shape
        placement_table.add_row(
            Text(table.name),
            f"{rows:,} x {width}",
            placement.sharding_type,
            placement.compute_kernel,
            _format_ranges(placement.ranks),
            format_bytes(count_shard_bytes(table, rows, width)),
        )

    parts: list[RenderableType] = [
        placement_table,
        Text(),
        _tabulate_memory("memory per rank", memory_per_rank(plan, model, world_size)),
    ]
    if any(host_memory := get_host_memory_per_rank(plan, model, world_size)):
        parts += [Text(), _tabulate_memory("host memory per rank", host_memory)]
        parts.append(Text(f" {format_bytes(sum(host_memory))} of host memory on all ranks"))
    return Group(*parts)


def is_uvm_kernel(kernel: str) -> bool:
    """Whether a kernel keeps its whole table in host memory, with or without a device cache."""
    return "uvm" in kernel


def count_shard_bytes(table: Table, rows: int, width: int) -> int:
    """Returns the bytes of a part of a table, with its optimizer state."""
    optimizer = table.optimizer.__name__ if table.optimizer else "SGD"
    per_weight, per_row = _OPTIMIZER_STATE.get(optimizer, (1, 0))
    row_bytes = width * table.weight.element_size() + 4 * (width * per_weight + per_row)
    return rows * (row_bytes + _MANAGED_COLLISION_BYTES_PER_ROW * table.has_managed_collisions)


def count_dense_bytes(model: nn.Module) -> int:
    """Returns the bytes that every rank needs to train what is not a table."""
    sharded = tuple({f"{path}." if path else "" for path, _ in find_tables(model)})
    weights, buffers = (
        sum(tensor.nbytes for name, tensor in tensors if not name.startswith(sharded))
        for tensors in (model.named_parameters(), model.named_buffers())
    )
    return _DENSE_COPIES * weights + buffers


def format_bytes(size: float) -> str:
    """Formats a size in binary units, such as ``1.5 GiB``."""
    units = ("B", "KiB", "MiB", "GiB", "TiB")
    power = sum(size >= 1024**power for power in range(1, len(units)))
    return f"{size / 1024**power:,.1f} {units[power]}"


def _sum_shard_bytes(
    plan: ShardingPlan,
    model: nn.Module,
    world_size: int | None,
    get_fraction: Callable[[ParameterSharding], float],
) -> list[int]:
    tables, placements = find_tables(model), get_placements(plan)
    last_rank = max((rank for entry in placements.values() for rank in entry.ranks), default=0)
    memory = [0] * (world_size or last_rank + 1)
    for key, placement in placements.items():
        for rank, (rows, width) in get_shard_shapes(tables[key], placement):
            memory[rank] += round(
                get_fraction(placement) * count_shard_bytes(tables[key], rows, width)
            )
    return memory


def _tabulate_memory(title: str, memory: list[int]) -> RichTable:
    """Groups the ranks by their bytes in ``memory``, largest first."""
    ranks_by_memory = defaultdict(list)
    for rank in sorted(range(len(memory)), key=lambda rank: -memory[rank]):
        ranks_by_memory[format_bytes(memory[rank])].append(rank)
    groups = list(ranks_by_memory.items())
    if rest := groups[_MEMORY_ROWS:]:
        groups[_MEMORY_ROWS:] = [(f"up to {rest[0][0]}", [r for _, ranks in rest for r in ranks])]
    table = RichTable(title, "ranks", box=None)
    for size, ranks in groups:
        table.add_row(size, _format_ranges(ranks))
    return table


def _get_device_fraction(placement: ParameterSharding) -> float:
    kernel = placement.compute_kernel
    if kernel.endswith("uvm"):
        return 0
    if kernel.endswith(("caching", "key_value", "virtual_table")):
        return (placement.cache_params and placement.cache_params.load_factor) or UVM_CACHING_RATIO
    return 1


def _format_ranges(ranks: Iterable[int]) -> str:
    """Formats ranks as ``0-3, 7``."""
    runs = groupby(enumerate(sorted(set(ranks))), key=lambda pair: pair[1] - pair[0])
    spans = [[rank for _, rank in run] for _, run in runs]
    return ", ".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
