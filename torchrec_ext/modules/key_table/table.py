"""TWIN's cache of projected item keys, as a TorchRec table."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchrec_ext import _torchrec_compat as compat
from torchrec_ext.modules.collection_call import CollectionCall
from torchrec_ext.modules.defaults import TWINDefaults
from torchrec_ext.modules.host_state import HostStateModule
from torchrec_ext.modules.ids import ItemIds, deduplicate_items
from torchrec_ext.modules.key_table.frozen_collection import build_frozen_collection
from torchrec_ext.modules.key_table.placement import get_placement
from torchrec_ext.modules.key_table.search_request import Keys
from torchrec_ext.modules.key_table.shard_writer import ShardWriter, get_table_shards
from torchrec_ext.modules.tables import describe_collection, get_world_size
from torchrec_ext.ops import cache_tags, jagged
from torchrec_ext.ops.cache_tags import TAG_COLUMNS, TICKS_PER_PERIOD
from torchrec_ext.ops.distinct import find_distinct
from torchrec_ext.ops.rows import write_rows

type ProjectKeys = Callable[[ItemIds], Tensor]

# Weights change fastest at first, so a refresh period is at most this fraction of the steps so far.
_WARM_UP_FRACTION = 1 / 32
# With fewer expired keys than this, deduplicating them isn't worth a second device read.
_MIN_DEDUPLICATED_COUNT = 2**20


class KeyTable(HostStateModule):
    """One key per item, in an ``EmbeddingCollection`` that shards like any other.

    Each row is tagged with a hash of its item's features and the refresh period in which it was
    computed. A key is used only if its tag matches, so an item that is new, has changed attributes
    or shares its row is projected again. Each tag expires once per period, at a step that depends
    only on its row, and the key is recomputed when it is next needed.

    Args:
        num_items: The number of rows, as in the table of item IDs.
        key_dim: The width of a key.
        dtype: ``torch.float16`` or ``torch.float32``.
        refresh_every: The steps in a refresh period, which bounds a key's age.
        name: The table's name in sharding plans.
        row_column: The index of the column of `ItemIds` that holds an item's row.

    Attributes:
        steps: The number of training steps so far. Like ``tick``, it always stays on the host.
        tick: The time, of which a refresh period has ``TICKS_PER_PERIOD``.
    """

    def __init__(
        self,
        num_items: int,
        key_dim: int,
        *,
        dtype: torch.dtype = torch.float16,
        refresh_every: int = TWINDefaults.refresh_every,
        name: str = "twin_keys",
        row_column: int = 0,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        if not 1 <= refresh_every <= TICKS_PER_PERIOD:
            raise ValueError(
                f"refresh_every must be from 1 to {TICKS_PER_PERIOD}; got {refresh_every}."
            )
        self.name, self.dtype, self.refresh_every = name, dtype, refresh_every
        self.key_dim, self.row_column = key_dim, row_column
        # A multiple of 8, so that two column shards are each the multiple of 4 that FBGEMM needs.
        self._width = -(-key_dim // 8) * 8 + TAG_COLUMNS
        self.collection: Any = build_frozen_collection(name, num_items, self._width, dtype, device)
        self._call = CollectionCall(describe_collection(self.collection), {name: frozenset([name])})
        self.steps, self.tick = map(self.register_host_counter, ["steps", "clock"])

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "collection":
            self._adopt_collection()

    def add_module(self, name: str, module: nn.Module | None) -> None:
        super().add_module(name, module)
        self._adopt_collection()

    def reset_parameters(self) -> None:
        """Empties the table, and restarts the refresh schedule."""
        for shard, _, _ in get_table_shards(self.collection):
            shard.detach().zero_()
        compat.purge_row_caches(self.collection)
        self.steps.zero_()
        self.tick.zero_()

    def advance_step(self) -> None:
        """Moves the rolling refresh on by one training step."""
        period = min(max(int(self.steps) * _WARM_UP_FRACTION, 1), self.refresh_every)
        self.steps += 1
        self.tick += int(-(-TICKS_PER_PERIOD // period))

    def get_rows(self, items: ItemIds) -> Tensor:
        """Each item's row."""
        return items.columns[self.row_column].values

    def expire_all(self) -> None:
        """Invalidates every key."""
        self.tick += TICKS_PER_PERIOD

    @torch.no_grad()
    def write(self, items: ItemIds, project: ProjectKeys) -> None:
        """Stores the keys of ``items``, whichever ranks own their rows. It is collective."""
        items, _ = deduplicate_items(items)
        rows = self.get_rows(items)
        tags = cache_tags.make_tags(rows, items.hashes, int(self.tick))
        is_local = self.placement.is_exclusive and self.placement.partition is None
        write = self._write_local if is_local else self._write_to_owners
        write(
            rows,
            self._build_rows(*self._round(project(items).float()), tags),
            torch.ones_like(rows, dtype=torch.bool),
        )

    @torch.no_grad()
    def forward(self, items: ItemIds, project: ProjectKeys) -> Keys:
        """Returns a valid key for each item. Under a `RowPartition`, this rank must own them all.

        Keys that are missing or expired come from ``project``, and are stored in training.
        """
        tick, item_indices = int(self.tick), None
        if self.placement.is_local:
            table, first_row = self._get_weight(items.empty_ids.device), self.placement.first_row
            rows = self.get_rows(items)
            indices = rows - first_row if first_row else rows
            expired = cache_tags.find_expired(table, rows, items.hashes, tick, first_row)
        else:
            items, (item_indices,) = deduplicate_items(items)
            rows = self.get_rows(items)
            table, indices = self._fetch_rows(rows), torch.arange(len(rows), device=rows.device)
            tags = cache_tags.make_tags(rows, items.hashes, tick)
            expired = (cache_tags.read_tags(table) != tags).nonzero().flatten()

        positions, inverse = self._deduplicate(items, expired)
        missing = items.take(positions)
        keys = project(missing).float()
        # Rounded like a stored key, so that a score doesn't depend on whether its key was cached.
        rounded, fits = self._round(keys)
        if self.training:
            self._store(missing, rounded, fits, table, indices.index_select(0, positions))
            if self._is_uncontested(missing) and jagged.is_host_readable(fits) and fits.all():
                return Keys(table, indices)
        keys = torch.where(fits[:, None], rounded, keys)
        indices = indices.index_copy(0, expired, inverse + len(table))
        return Keys(table, indices if item_indices is None else indices[item_indices], keys)

    def _adopt_collection(self) -> None:
        self.placement = get_placement(self.collection, self.name, self._width)
        self._writer: ShardWriter | None = None
        # Sharding makes a data-parallel table a parameter.
        for weight in self.collection.parameters():
            compat.exclude_from_dense_optimizer(weight)

    def _deduplicate(self, items: ItemIds, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Drops repeated items from ``positions`` where that pays, and indexes what remains."""
        is_large = len(positions) >= _MIN_DEDUPLICATED_COUNT
        if is_large or jagged.is_host_readable(positions) or get_world_size(self.collection) > 1:
            first, inverse = find_distinct(items.hashes.index_select(0, positions))
            return positions.index_select(0, first), inverse
        return positions, torch.arange(len(positions), device=positions.device)

    def _fetch_rows(self, rows: Tensor) -> Tensor:
        compat.set_empty_output_dtype(self.collection, self.dtype)
        get_result = self._call.start(self.collection, [rows], {}, rows[:0])
        return get_result().rows[self.name].to(self.dtype)

    def _round(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """The keys in the table's dtype, and whether each is within that dtype's range."""
        return keys.to(self.dtype), keys.abs().amax(1) <= torch.finfo(self.dtype).max

    def _is_uncontested(self, items: ItemIds) -> bool:
        """Without attributes an item is its row, so no other item can claim that row."""
        return self.placement.is_exclusive and len(items.columns) == 1

    def _store(
        self, items: ItemIds, keys: Tensor, fits: Tensor, table: Tensor, indices: Tensor
    ) -> None:
        rows = self.get_rows(items)
        tags = cache_tags.make_tags(rows, items.hashes, int(self.tick))
        values = self._build_rows(keys, fits, tags)
        if self._is_uncontested(items):
            write_rows(table, indices, values)
            return
        # A row whose tag hasn't expired belongs to another item, which keeps it.
        is_free = ~cache_tags.is_same_period(cache_tags.read_tags(table, indices), tags)
        write = self._write_local if self.placement.is_exclusive else self._write_to_owners
        write(rows, values, is_free)

    def _build_rows(self, keys: Tensor, fits: Tensor, tags: Tensor) -> Tensor:
        padding = keys.new_zeros(1).expand(len(keys), self._width - TAG_COLUMNS - self.key_dim)
        # A key that overflows the table's dtype gets the tag 0, so it is never used from there.
        return torch.cat([keys, padding, cache_tags.encode_tags(tags * fits).to(self.dtype)], dim=1)

    def _write_local(self, rows: Tensor, values: Tensor, is_free: Tensor) -> None:
        weight, indices = self._get_weight(rows.device), rows - self.placement.first_row
        # The other rows are rewritten unchanged, because filtering them would read the device.
        is_written = is_free & ~_flag_contested(rows, cache_tags.read_tags(values))
        write_rows(weight, indices, values.where(is_written[:, None], weight[indices]))

    def _write_to_owners(self, rows: Tensor, values: Tensor, is_free: Tensor) -> None:
        self._writer = self._writer or ShardWriter(self.collection)
        rows, values = self._writer.send_to_owners(rows[is_free], values[is_free])
        is_written = ~_flag_contested(rows, cache_tags.read_tags(values))
        self._writer.write_local(rows[is_written], values[is_written])

    def _get_weight(self, device: torch.device) -> Tensor:
        weight = self.collection.embeddings[self.name].weight.detach()
        # A rank without a shard has a placeholder of another shape, on the CPU.
        return (
            weight if len(weight) else torch.empty(0, self._width, dtype=self.dtype, device=device)
        )


def _flag_contested(rows: Tensor, tags: Tensor) -> Tensor:
    """Flags the entries whose row is also claimed with another tag. None of those gets the row."""
    groups = torch.searchsorted(rows.sort().values, rows)
    any_tag = torch.empty_like(tags).scatter_(0, groups, tags)
    return (
        torch.zeros_like(tags).index_add_(0, groups, (tags != any_tag[groups]).long())[groups] > 0
    )
