"""Pooling factors for the planner, measured on sample batches."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor, nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed.planner import ParameterConstraints

from torchrec_ext.distributed.tables import find_table_configs, find_tables
from torchrec_ext.errors import UserError

logger = logging.getLogger(__name__)


def estimate_constraints(
    model: nn.Module, sample_batches: Iterable[object]
) -> dict[str, ParameterConstraints]:
    """Returns constraints that give TorchRec's planner each table's true pooling factors.

    Without them, the planner assumes one ID per sample for every table. The constraints also rule
    out the sharding types that would change how a table trains, as ``make_plan`` does.

    Args:
        model: The unsharded model, with its tables' optimizers applied. It may be on the meta
            device, because no lookup runs.
        sample_batches: Typical batches. Each is a ``KeyedJaggedTensor``, or an object, tuple or
            dict that holds some. A sample is one of their rows.

    Returns:
        ``ParameterConstraints`` by table name.

    Example::

        constraints = estimate_constraints(model, itertools.islice(loader, 8))
        planner = EmbeddingShardingPlanner(topology, batch_size, constraints=constraints)
    """
    pooling_factors = _estimate_pooling_factors(model, sample_batches)
    constraints = {}
    for table in find_tables(model).values():
        constraints[table.name] = constraint = ParameterConstraints()
        if table.name in pooling_factors:
            constraint.pooling_factors = pooling_factors[table.name]
        # Other collections have rules of their own in the planner, which a list would override.
        if not table.may_have_buckets:
            # The device is unknown here, and the dense CPU kernel sum-pools sequences.
            excluded = table.opt_in_sharding_types | (
                {"data_parallel"} if table.is_sequence else set()
            )
            constraint.sharding_types = sorted(set(table.sharder.sharding_types("cuda")) - excluded)
    return constraints


def estimate_lookups(model: nn.Module, sample_batches: Iterable[object]) -> dict[str, float]:
    """Returns the mean IDs per sample by table name, which is ``make_plan``'s ``lookups``.

    The arguments are those of :func:`estimate_constraints`.
    """
    pooling_factors = _estimate_pooling_factors(model, sample_batches)
    return {name: sum(factors) for name, factors in pooling_factors.items()}


def _estimate_pooling_factors(
    model: nn.Module, sample_batches: Iterable[object]
) -> dict[str, list[float]]:
    """Returns a factor for each feature of a table, or one total for a sequence module's table."""
    if isinstance(sample_batches, KeyedJaggedTensor):
        raise UserError("sample_batches must be an iterable of batches; got one KeyedJaggedTensor.")
    table_names = sorted({table.name for table in find_tables(model).values()})
    module_features = {
        module: {name for names in _get_feature_names(module).values() for name in names}
        for module in _find_sequence_modules(model)
    }
    sample_count, ids_by_feature = 0, Counter[str]()
    ids_by_table: dict[str, float] = defaultdict(float)
    for index, batch in enumerate(sample_batches):
        if not (inputs := list(_find_sparse_inputs(batch))):
            raise UserError(
                f"sample_batches[{index}] is a {type(batch).__name__} with no KeyedJaggedTensor."
            )
        sample_count += max(map(_count_samples, inputs))
        for features in inputs:
            ids_by_feature.update(
                dict(zip(features.keys(), features.length_per_key(), strict=True))
            )
        for module, feature_names in module_features.items():
            overlaps = [len(feature_names.intersection(features.keys())) for features in inputs]
            counts = module.count_lookups(inputs[overlaps.index(max(overlaps))])  # type: ignore[operator]
            for name, count in counts.items():
                ids_by_table[name] += count
    if not sample_count:
        raise UserError("sample_batches has no samples.")

    pooling_factors, features_by_table = {}, _get_feature_names(model)
    for name in table_names:
        table_features = features_by_table.get(name, [])
        if name in ids_by_table:
            pooling_factors[name] = [ids_by_table[name] / sample_count]
        elif any(feature in ids_by_feature for feature in table_features):
            pooling_factors[name] = [ids_by_feature[f] / sample_count for f in table_features]
        else:
            logger.warning(
                "No sample batch has a feature of table %r, so it counts as one ID per sample.",
                name,
            )
    return pooling_factors


def _get_feature_names(module: nn.Module) -> dict[str, list[str]]:
    return {c.name: c.feature_names or [c.name] for c in find_table_configs(module)}


def _find_sequence_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the outermost modules whose lookups differ from their input's lengths."""
    # A layer outside an encoder has a method of this name too, but no tables.
    if hasattr(module, "count_lookups") and find_table_configs(module):
        yield module
    else:
        for child in module.children():
            yield from _find_sequence_modules(child)


def _find_sparse_inputs(
    value: object, ancestors: tuple[int, ...] = ()
) -> Iterator[KeyedJaggedTensor]:
    if isinstance(value, KeyedJaggedTensor):
        yield value
        return
    if isinstance(value, Tensor | type) or id(value) in ancestors:
        return
    children: Iterable[object]
    if isinstance(value, Mapping):
        children = value.values()
    elif isinstance(value, list | tuple):
        children = value
    else:
        names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
        children = [getattr(value, name, None) for name in names]
    for child in children:
        yield from _find_sparse_inputs(child, (*ancestors, id(value)))


def _count_samples(features: KeyedJaggedTensor) -> int:
    inverse_indices = features.inverse_indices_or_none()
    return features.stride() if inverse_indices is None else inverse_indices[1].size(1)
