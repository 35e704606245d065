"""The IDs that describe events and candidates, before any lookup."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from torchrec_ext.ops import jagged
from torchrec_ext.ops.distinct import find_distinct, fold_hash


@dataclass(frozen=True)
class IdColumn:
    """One table's IDs for ``n`` items: one each, or with ``[n + 1]`` offsets, a bag each."""

    values: Tensor
    offsets: Tensor | None = None

    @property
    def item_count(self) -> int:
        """``n``."""
        return self.values.shape[0] if self.offsets is None else self.offsets.shape[0] - 1

    def take(self, index: Tensor) -> "IdColumn":
        """The items at ``index``. For bags, it reads the device for their total size."""
        offsets = None
        if self.offsets is not None:
            index, offsets = jagged.take(self.offsets, index)
        return IdColumn(self.values.index_select(0, index), offsets)

    @staticmethod
    def cat(columns: Sequence["IdColumn"]) -> "IdColumn":
        """Concatenates the columns' items."""
        if len(columns) == 1:
            return columns[0]
        lengths = [column.offsets.diff() for column in columns if column.offsets is not None]
        offsets = jagged.to_offsets(torch.cat(lengths)) if lengths else None
        return IdColumn(torch.cat([column.values for column in columns]), offsets)


class ItemIds:
    """``n`` items, each with IDs in several tables.

    `take` is lazy, so that deduplicating a selection never copies the IDs of its repeats.
    """

    def __init__(self, columns: Sequence[IdColumn]) -> None:
        self._columns = columns

    @property
    def item_count(self) -> int:
        """``n``."""
        return self._columns[0].item_count

    @property
    def empty_ids(self) -> Tensor:
        """An empty int64 vector on the items' device."""
        return self._columns[0].values[:0]

    @property
    def columns(self) -> Sequence[IdColumn]:
        """The items' IDs in each table."""
        return self._columns

    @property
    def has_single_ids(self) -> bool:
        """Whether each item is one ID, which is then its hash."""
        return len(self._columns) == 1 and self._columns[0].offsets is None

    @cached_property
    def hashes(self) -> Tensor:
        """``[n]``, a 64-bit hash of each item's IDs. That of a single ID is the ID itself."""
        initial: Any = None
        return reduce(lambda h, c: fold_hash(h, c.values, c.offsets), self.columns, initial)

    def take(self, index: Tensor) -> "ItemIds":
        """The items at ``index``."""
        return _ItemSubset(self, index)

    @staticmethod
    def cat(*groups: "ItemIds") -> "ItemIds":
        """Concatenates the groups' items, in the columns that all of them have."""
        columns = zip(*(group.columns for group in groups), strict=False)
        return ItemIds([IdColumn.cat(parts) for parts in columns])


class _ItemSubset(ItemIds):
    def __init__(self, source: ItemIds, index: Tensor) -> None:
        self._source, self._index = source, index

    @property
    def item_count(self) -> int:
        return self._index.shape[0]

    @property
    def empty_ids(self) -> Tensor:
        return self._source.empty_ids

    @property
    def has_single_ids(self) -> bool:
        return self._source.has_single_ids

    @cached_property
    def columns(self) -> Sequence[IdColumn]:
        return [column.take(self._index) for column in self._source.columns]

    @cached_property
    def hashes(self) -> Tensor:
        return self._source.hashes.index_select(0, self._index)

    def take(self, index: Tensor) -> ItemIds:
        return _ItemSubset(self._source, self._index.index_select(0, index))


def deduplicate_items(*groups: ItemIds) -> tuple[ItemIds, Sequence[Tensor]]:
    """Returns the distinct items of all groups, and each group's indices among them."""
    if len(groups) == 1:
        first, inverse = find_distinct(groups[0].hashes)
        return groups[0].take(first), [inverse]
    sizes = [group.item_count for group in groups]
    hashes = torch.cat([group.hashes for group in groups])
    first, inverse = find_distinct(hashes)
    if all(group.has_single_ids for group in groups):
        return ItemIds([IdColumn(hashes.index_select(0, first))]), inverse.split(sizes)
    starts = [0, *accumulate(sizes[:-1])]
    indices = first.tensor_split(torch.searchsorted(first, first.new_tensor(starts[1:])).tolist())
    parts = zip(groups, indices, starts, strict=True)
    distinct = ItemIds.cat(*(group.take(index - start) for group, index, start in parts))
    return distinct, inverse.split(sizes)
