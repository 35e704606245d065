"""Which features of the caller's tables are histories, which are targets, and which are neither."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from torchrec_ext.modules.features import FeatureSet
from torchrec_ext.modules.tables import TableSpec


@dataclass(frozen=True)
class FeatureRoles:
    """The result of `assign_feature_roles`.

    Attributes:
        item_tables: The tables that embed both events and candidates.
        target_only_tables: The tables that embed only candidates.
        targets: The target features of the item tables, then those of the target-only tables.
        histories: For each history, its features in the item tables, then in the cross tables.
        sequence_features: By table name, its features among ``targets`` and ``histories``.
    """

    item_tables: list[TableSpec]
    target_only_tables: list[TableSpec]
    targets: FeatureSet
    histories: list[FeatureSet]
    sequence_features: dict[str, frozenset[str]]


def assign_feature_roles(
    tables: Sequence[TableSpec],
    cross_tables: Sequence[TableSpec],
    history_features: Collection[str] | None,
    target_features: Collection[str] | None,
    multi_valued: Collection[str],
) -> FeatureRoles:
    """See `torchrec_ext.SequenceEncoder` for the arguments."""
    _check_names(tables, cross_tables, history_features, target_features, multi_valued)
    targets, histories = {}, {}
    for table in tables:
        matches = _find_target_features(table, target_features)
        if len(matches) > 1 or not (matches or history_features is not None):
            raise ValueError(
                f"Table {table.name!r} needs exactly one target feature among "
                f"{list(table.features)}. Put 'target' in its name, or list it in "
                "`target_features`."
            )
        if matches:
            candidates = table.features if history_features is None else history_features
            targets[table.name] = matches[0]
            histories[table.name] = [
                name for name in table.features if name in candidates and name not in matches
            ]
    if not targets:
        raise ValueError("No table has a target feature. List one in `target_features`.")
    if unused := set(history_features or ()).difference(*histories.values()):
        raise ValueError(
            f"The history features {sorted(unused)} are in no table that has a separate target "
            "feature. Tables that describe only past events belong in `cross_embeddings`."
        )

    history_count = max(map(len, histories.values()))
    with_target = [table for table in tables if table.name in targets]
    target_only = [table for table in with_target if history_count and not histories[table.name]]
    items = [table for table in with_target if table not in target_only]
    histories |= {table.name: list(table.features) for table in cross_tables}
    for table in (*items, *cross_tables):
        if len(histories[table.name]) != history_count:
            raise ValueError(
                f"Table {table.name!r} needs one feature for each of {history_count} histories; "
                f"got {histories[table.name]}."
            )
    if all(table.name in multi_valued for table in items):
        raise ValueError(f"One of the item tables {[t.name for t in items]} must be single-valued.")

    def build_set(members: list[TableSpec], features: dict[str, str]) -> FeatureSet:
        names = tuple(features[table.name] for table in members)
        return FeatureSet(names, tuple(table.name in multi_valued for table in members))

    return FeatureRoles(
        items,
        target_only,
        build_set(items + target_only, targets),
        [
            build_set([*items, *cross_tables], {k: v[index] for k, v in histories.items() if v})
            for index in range(history_count)
        ],
        {
            name: frozenset([*features, targets[name]] if name in targets else features)
            for name, features in histories.items()
        },
    )


def _find_target_features(table: TableSpec, target_features: Collection[str] | None) -> list[str]:
    if target_features is not None:
        return [name for name in table.features if name in target_features]
    matches = [name for name in table.features if "target" in name.lower()]
    matches = [name for name in matches if name.lower().startswith("target")] or matches
    return matches or [name for name in table.features if "cand" in name.lower()]


def _check_names(
    tables: Sequence[TableSpec],
    cross_tables: Sequence[TableSpec],
    history_features: Collection[str] | None,
    target_features: Collection[str] | None,
    multi_valued: Collection[str],
) -> None:
    table_names = [table.name for table in (*tables, *cross_tables)]
    if repeated := {name for name in table_names if table_names.count(name) > 1}:
        raise ValueError(f"Table names must be unique; {sorted(repeated)} occur more than once.")
    features = {name for table in tables for name in table.features}
    if shared := {name for table in cross_tables for name in table.features} & features:
        raise ValueError(f"The features {sorted(shared)} are in both item and cross tables.")
    for option, names, known, kind in [
        ("history_features", history_features, features, "features of any table"),
        ("target_features", target_features, features, "features of any table"),
        ("multi_valued", multi_valued, set(table_names), "tables"),
    ]:
        if isinstance(names, str):
            raise ValueError(f"`{option}` must be a list of names; got {names!r}.")
        if unknown := set(names or ()) - known:
            raise ValueError(f"`{option}` lists {sorted(unknown)}, which are not {kind}.")
