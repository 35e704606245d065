"""Sharding plans as readable JSON. Opening one runs no code."""

import dataclasses
import json
import re
from enum import Enum
from os import PathLike
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

import torch
from torch import nn
from torchrec.distributed.types import (
    EmbeddingModuleShardingPlan,
    EnumerableShardingSpec,
    ObjectPoolShardingPlan,
    ParameterSharding,
    ShardingPlan,
    ShardMetadata,
)

from torchrec_ext.artifacts import check_output_path, read_versioned_json, write_text
from torchrec_ext.distributed.plan_checks import (
    check_plan,
    find_shape_mismatch,
    raise_if_mismatched,
)
from torchrec_ext.distributed.tables import TableKey, find_tables, get_placements, match_tables
from torchrec_ext.errors import UserError

__all__ = ["check_plan", "load_plan", "save_plan"]

FORMAT = "torchrec-ext sharding plan"
VERSION = 1


def save_plan(
    plan: ShardingPlan,
    path: str | PathLike[str],
    model: nn.Module | None = None,
    *,
    world_size: int | None = None,
    overwrite: bool = False,
) -> None:
    """Writes any TorchRec sharding plan to a JSON file.

    A plan alone doesn't say how large its replicated tables are, or whether ranks without a table
    exist. Pass ``model`` and ``world_size`` to have :func:`load_plan` check those as well.

    Args:
        plan: The plan, such as ``DistributedModelParallel.plan``.
        path: The file, which is written atomically. An earlier plan there is replaced.
        model: The unsharded model that the plan is for.
        world_size: The number of ranks that the plan is for.
        overwrite: Whether to replace a file that is not a plan.
    """
    check_plan_path(Path(path), overwrite)
    check_plan(plan, model, world_size)
    tables = {} if model is None else find_tables(model)
    modules: dict[str, Any] = {}
    document = {"format": FORMAT, "version": VERSION, "world_size": world_size, "modules": modules}
    for module, module_plan in plan.plan.items():
        if isinstance(module_plan, EmbeddingModuleShardingPlan):
            modules[module] = {"tables": {}}
        elif isinstance(module_plan, ObjectPoolShardingPlan):
            modules[module] = {"pool": _encode(module_plan)}
        else:
            raise UserError(f"A plan file can't hold the {type(module_plan).__name__} {module!r}.")
    for (module, name), placement in get_placements(plan).items():
        table = tables.get((module, name))
        shape = {"shape": list(table.weight.shape)} if table else {}
        modules[module]["tables"][name] = shape | _encode_table(name, placement)
    # Lists of numbers go on one line. JSON escapes newlines in strings, so none can match.
    text = json.dumps(document, indent=2)
    text = re.sub(r"\[\n[\d,\s]+\]", lambda match: str(json.loads(match[0])), text)
    write_text(Path(path), text + "\n", overwrite=True)


def check_plan_path(path: Path, overwrite: bool) -> None:
    """Raises ``UserError`` if :func:`save_plan` must not replace what is at ``path``."""
    if path.is_dir():
        raise UserError(f"{path} is a directory, and a plan is a file.")
    check_output_path(path, overwrite or _is_plan_file)


def _is_plan_file(path: Path) -> bool:
    # The file may be a large log, and a plan states its format first.
    with path.open("rb") as file:
        pattern = rf'\s*{{\s*"format"\s*:\s*"{FORMAT}"'
        return re.match(pattern.encode(), file.read(256)) is not None


def load_plan(
    path: str | PathLike[str],
    model: nn.Module | None = None,
    *,
    world_size: int | None = None,
    device: torch.device | str | None = None,
    local_size: int | None = None,
) -> ShardingPlan:
    """Reads a plan, and checks it against whichever of the other arguments are given.

    Args:
        path: A file that :func:`save_plan` wrote.
        model: The unsharded model, which may be on the meta device. A table that has moved to
            another collection is matched by name, and the returned plan has its new path.
        world_size: The number of ranks.
        device: This rank's device, or its type.
        local_size: The number of ranks on each machine.

    Raises:
        UserError: If the file isn't a plan, or the plan doesn't match an argument.
    """
    document = read_versioned_json(Path(path), VERSION)
    tables = {} if model is None else find_tables(model)
    try:
        if document.get("format") != FORMAT:
            raise ValueError(f"it is not a {FORMAT}")
        plan, shapes, planned_ranks = ShardingPlan({}), {}, document["world_size"]
        for module, entry in document["modules"].items():
            if "pool" in entry:
                plan.plan[module] = _decode(ObjectPoolShardingPlan, entry["pool"])
                continue
            plan.plan[module] = EmbeddingModuleShardingPlan()
            for name, fields in entry["tables"].items():
                shapes[module, name] = _decode(list[int], fields.pop("shape", []))
                plan.plan[module][name] = _decode_table(fields)
    except (OSError, ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        cause = f"unknown or missing {error}" if isinstance(error, KeyError) else error
        raise UserError(f"Can't read the plan {path}: {cause}") from error

    matches = match_tables(get_placements(plan), tables)
    _move_tables(plan, matches)
    device_type = None if device is None else torch.device(device).type
    check_plan(plan, model, world_size, device_type, local_size=local_size)
    raise_if_mismatched(
        (key, problem)
        for key, stored_key in matches.items()
        if shapes[stored_key]
        for problem in find_shape_mismatch(shapes[stored_key], tables[key])
    )
    if None not in (world_size, planned_ranks) and world_size != planned_ranks:
        raise UserError(f"The plan {path} is for {planned_ranks} ranks, not {world_size}.")
    return plan


def _move_tables(plan: ShardingPlan, matches: dict[TableKey, TableKey]) -> None:
    """Moves each table from its stored module path to its path in the model."""
    placements = get_placements(plan)
    for (path, name), (stored_path, _) in matches.items():
        if path != stored_path:
            module_plan = plan.plan.setdefault(path, EmbeddingModuleShardingPlan())
            module_plan[name] = placements[stored_path, name]
            plan.plan[stored_path].pop(name, None)
    for path in {path for path, _ in placements if not plan.plan[path]}:
        del plan.plan[path]


def _encode_table(name: str, placement: ParameterSharding) -> dict[str, Any]:
    # Cache statistics are an input of the planner, and nothing reads them afterwards.
    cache = placement.cache_params and dataclasses.replace(placement.cache_params, stats=None)
    settings = dataclasses.replace(placement, sharding_spec=None, cache_params=cache)
    fields = _encode(settings)
    try:
        stored_exactly = _decode(ParameterSharding, fields) == settings
    except (TypeError, LookupError):
        stored_exactly = False
    if not stored_exactly:
        raise UserError(f"Table {name!r} has settings of custom classes, which a file can't hold.")
    if placement.sharding_spec is not None:
        fields["shards"] = [
            {"offsets": s.shard_offsets, "sizes": s.shard_sizes, "placement": str(s.placement)}
            for s in placement.sharding_spec.shards
        ]
    return fields


def _decode_table(fields: dict[str, Any]) -> ParameterSharding:
    shards = [
        ShardMetadata(
            list(_decode(tuple[int, int], shard["offsets"])),
            list(_decode(tuple[int, int], shard["sizes"])),
            _decode(str, shard["placement"]),
        )
        for shard in fields.pop("shards", [])
    ]
    placement = _decode(ParameterSharding, fields)
    placement.sharding_spec = EnumerableShardingSpec(shards) if shards else None
    return placement


def _is_record(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")


def _encode(value: Any) -> Any:
    """Turns TorchRec's settings into JSON values, with enumerations by name."""
    if isinstance(value, Enum):
        return value.name
    if _is_record(type(value)):
        fields = value._asdict() if hasattr(value, "_asdict") else vars(value)
        return {name: _encode(field) for name, field in fields.items() if field is not None}
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    return value


def _decode(kind: Any, value: Any) -> Any:
    """Inverts :func:`_encode`. Classes come from TorchRec's annotations, never from the file."""
    origin, args = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return None if value is None else _decode(next(a for a in args if a is not NoneType), value)
    if origin is tuple and ... not in args:
        return tuple(_decode(arg, item) for arg, item in zip(args, value, strict=True))
    if origin in (list, tuple):
        return origin(_decode(args[0], item) for item in value)
    if _is_record(kind):
        hints = get_type_hints(kind)
        return kind(**{name: _decode(hints[name], field) for name, field in value.items()})
    if issubclass(kind, Enum):
        return kind[value]
    if kind in (bool, int, float, str) and isinstance(
        value, int | float if kind is float else kind
    ):
        return value
    raise TypeError(f"expected {kind.__name__}; got {value!r}")
