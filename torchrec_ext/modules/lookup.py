"""Embedding events and candidates, whichever kinds of collection hold the tables."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchrec import JaggedTensor, KeyedTensor

from torchrec_ext.modules.collection_call import CollectionCall
from torchrec_ext.modules.features import Feature
from torchrec_ext.modules.ids import IdColumn, ItemIds, deduplicate_items
from torchrec_ext.modules.tables import TableSpec, get_world_size
from torchrec_ext.ops import jagged
from torchrec_ext.ops.distinct import find_distinct
from torchrec_ext.ops.tokens import Tokens
from torchrec_ext.ops.validation import is_exporting

# Maps a table's IDs to the IDs to look up, and the index of each original among those.
type _Compress = Callable[[Tensor, int], tuple[Tensor, Tensor | None]]


@dataclass(frozen=True)
class ExtraInputs:
    """What a step's main lookup embeds besides items.

    Attributes:
        columns: The candidates' IDs in the target-only tables, by table name.
        features: The features that belong to no sequence.
    """

    columns: Mapping[str, IdColumn] = field(default_factory=dict)
    features: Mapping[str, Feature] = field(default_factory=dict)


class LookupResult(NamedTuple):
    """The tokens of each group of items, and the outputs for `ExtraInputs`."""

    groups: list[Tokens]
    columns: list[Tensor]
    pooled: KeyedTensor | None
    sequences: dict[str, JaggedTensor]


@dataclass(frozen=True)
class Lookup:
    """Collections, and the tables among them that describe an item.

    A fused table takes an optimizer step for each lookup with gradient, so a step must make only
    one. Every rank must make the same lookups.

    Attributes:
        tables: The table of each column of the `ItemIds` that the methods take.
        dtype: The dtype of the tokens, or None to keep that of the collections.
        projections: By table name, a layer that is applied to the rows that are looked up.
        extra_rows: By name of a projected table, the vectors of the IDs after its last row.
    """

    collections: Sequence[nn.Module]
    calls: Sequence[CollectionCall]
    tables: Sequence[TableSpec]
    dtype: torch.dtype | None
    projections: Mapping[str, nn.Module] = field(default_factory=dict)
    extra_rows: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def is_distributed(self) -> bool:
        """Whether a lookup sends IDs to other ranks."""
        return any(get_world_size(collection) > 1 for collection in self.collections)

    @property
    def message_dtype(self) -> torch.dtype:
        """The smallest dtype that holds the IDs of all collections."""
        return max((call.message_dtype for call in self.calls), key=lambda dtype: dtype.itemsize)

    @property
    def appends_rows(self) -> bool:
        """Whether some IDs aren't rows, so that `append_rows` adds columns."""
        return any(call.allows_missing or call.is_managed for call in self.calls)

    def embed(
        self, *groups: ItemIds, extra: ExtraInputs | None = None, has_many_repeats: bool = False
    ) -> LookupResult:
        """Embeds groups of items with one call of each collection.

        Deduplication waits for the device, so a GPU does it only where it saves communication:
        on several ranks, if the caller expects that the groups ``has_many_repeats``.
        """
        # A managed-collision module ranks IDs for eviction by how often it sees them.
        is_managed = any(call.is_managed for call in self.calls)
        is_counting = is_managed and torch.is_grad_enabled()
        is_readable = jagged.is_host_readable(groups[0].empty_ids)
        if not is_counting and (is_readable or (has_many_repeats and self.is_distributed)):
            items, indices = deduplicate_items(*groups)
            # Items share attributes, and a lookup on CPU costs more per ID than a hash table does.
            compress = _deduplicate_ids if is_readable and len(self.tables) > 1 else _keep_ids
            result = self._embed(items, extra, compress)
            vectors = result.groups[0].to_dense()
            return LookupResult([Tokens((vectors,), (index,)) for index in indices], *result[1:])

        compress = _enumerate_small_table if has_many_repeats and not is_managed else _keep_ids
        result = self._embed(ItemIds.cat(*groups), extra, compress)
        sizes = [group.item_count for group in groups]
        return LookupResult(_split_tokens(result.groups[0], sizes), *result[1:])

    def embed_dense(self, items: ItemIds) -> Tensor:
        """``[n, total width]``: the vectors of items that are known to have few repeats."""
        return self._embed(items, None, _keep_ids).groups[0].to_dense()

    def append_rows(self, items: ItemIds) -> ItemIds:
        """Adds a column per table with the items' current rows, unless IDs are rows already."""
        if not self.appends_rows:
            return items
        columns = {t.name: column for t, column in zip(self.tables, items.columns, strict=True)}
        rows = {name: column.values.clamp(min=0) for name, column in columns.items()}
        for collection, call in zip(self.collections, self.calls, strict=True):
            if call.is_managed and call.channels:
                names = [channel.tables[0].name for channel in call.channels]
                ids = [
                    columns[name].values if name in columns else items.empty_ids for name in names
                ]
                remapped = call.remap_ids(collection, ids)
                for channel, values in zip(call.channels, remapped, strict=True):
                    rows |= {table.name: values for table in channel.tables}
        appended = [IdColumn(rows[name], column.offsets) for name, column in columns.items()]
        return ItemIds([*items.columns, *appended])

    def _embed(
        self, items: ItemIds, extra: ExtraInputs | None, compress: _Compress
    ) -> LookupResult:
        extra, empty = extra or ExtraInputs(), IdColumn(items.empty_ids)
        columns = {t.name: column for t, column in zip(self.tables, items.columns, strict=False)}
        columns |= extra.columns
        # All collections are called before any is awaited, so that their communication overlaps.
        pending, indices = [], dict[str, tuple[TableSpec, Tensor | None]]()
        for collection, call in zip(self.collections, self.calls, strict=True):
            ids = []
            for channel in call.channels:
                values = columns.get(channel.tables[0].name, empty).values
                row_count = min(table.row_count for table in channel.tables)
                if channel.tables[0].name in self.extra_rows:
                    values = values.clamp(max=row_count - 1)
                values, index = compress(values, row_count)
                ids.append(values)
                indices |= {table.name: (table, index) for table in channel.tables}
            if extra.features or any(table.name in columns for table in call.tables):
                pending.append((call, call.start(collection, ids, extra.features, empty.values)))

        tokens, pooled, sequences = {}, {}, {}
        for call, get_result in pending:
            result = get_result()
            for name in result.rows.keys() & columns.keys():
                rows, (table, index) = self._cast(result.rows[name]), indices[name]
                if name in self.projections:
                    rows, index = self._project(table, rows, index, columns[name].values)
                tokens[name] = _pool(rows, table, index, columns[name])
            for name, values in result.others.items():
                if call.is_pooled:
                    pooled[name] = self._cast(values)
                else:
                    lengths = extra.features[call.other_outputs[name][1]].lengths
                    sequences[name] = JaggedTensor(self._cast(values), lengths=lengths)
        return LookupResult(
            [reduce(Tokens.concat_features, (tokens[table.name] for table in self.tables))],
            [tokens[name].to_dense() for name in extra.columns],
            _concat_pooled(pooled),
            sequences,
        )

    def _project(
        self, table: TableSpec, rows: Tensor, index: Tensor | None, ids: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the projected rows and extra rows, and the index of each of ``ids`` in them."""
        projection = self.projections[table.name]
        if (extra_rows := self.extra_rows.get(table.name)) is not None:
            (index,) = Tokens((rows,), (index,)).get_indices()
            index = index.where(ids < table.row_count, ids - table.row_count + rows.shape[0])
            rows = torch.cat([rows, extra_rows.to(rows.dtype)])
        # Under autocast, the result would have another dtype than the other tables' rows.
        return projection(rows).to(rows.dtype), index

    def _cast(self, values: Tensor) -> Tensor:
        return values.to(self.dtype or values.dtype)


def _keep_ids(ids: Tensor, row_count: int) -> tuple[Tensor, Tensor | None]:
    return ids, None


def _deduplicate_ids(ids: Tensor, row_count: int) -> tuple[Tensor, Tensor | None]:
    first, inverse = find_distinct(ids)
    return ids.index_select(0, first), inverse


def _enumerate_small_table(ids: Tensor, row_count: int) -> tuple[Tensor, Tensor | None]:
    """Deduplicates without reading the device, by giving each row of the table a slot."""
    if is_exporting() or ids.shape[0] < 4 * row_count:
        return ids, None
    # An unused slot repeats the first ID, so that no optimizer touches a row that isn't in `ids`.
    slots = ids + 1
    return ids[:1].repeat(row_count + 1).scatter_(0, slots, ids), slots


def _pool(rows: Tensor, table: TableSpec, index: Tensor | None, column: IdColumn) -> Tokens:
    tokens = Tokens((rows,), (index,))
    if column.offsets is None:
        return tokens
    (index,) = tokens.get_indices()
    options: Any = {"mode": table.pooling, "include_last_offset": True}
    return Tokens.from_dense(F.embedding_bag(index, rows, column.offsets, **options))


def _split_tokens(tokens: Tokens, sizes: list[int]) -> list[Tokens]:
    per_table = [
        [(part, None) for part in table.split(sizes)]
        if rows is None
        else [(table, part) for part in rows.split(sizes)]
        for table, rows in zip(tokens.tables, tokens.rows, strict=True)
    ]
    return [Tokens(*zip(*pairs, strict=True)) for pairs in zip(*per_table, strict=True)]


def _concat_pooled(values: Mapping[str, Tensor]) -> KeyedTensor | None:
    if not values:
        return None
    widths = [part.shape[1] for part in values.values()]
    return KeyedTensor(list(values), widths, torch.cat(list(values.values()), dim=1))
