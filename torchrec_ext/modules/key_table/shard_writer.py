"""Writing rows into a sharded table, which TorchRec offers only for its key-value kernels."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torchrec_ext import _torchrec_compat as compat
from torchrec_ext.modules.key_table.exchange import exchange_counts, exchange_tensors
from torchrec_ext.modules.tables import get_local_shards
from torchrec_ext.ops.rows import write_rows


class ShardWriter:
    """Writes to the one table of a sharded collection. Its constructor is collective."""

    def __init__(self, collection: Any) -> None:
        self._collection = collection
        self._group: Any = compat.get_sharding_env(collection).process_group
        spans = [(row, row + len(shard)) for shard, row, _ in get_table_shards(collection)]
        span = [min(spans)[0], max(spans)[1]] if spans else [0, 0]
        local_span = torch.tensor(span, device=compat.get_sharded_device(collection))
        self._spans = local_span.new_empty(self._group.size(), 2)
        dist.all_gather(list(self._spans), local_span, self._group)

    def send_to_owners(self, rows: Tensor, values: Tensor) -> list[Tensor]:
        """Returns the rows and values, from all ranks, that belong to this rank's shards."""
        is_owned = (self._spans[:, :1] <= rows) & (rows < self._spans[:, 1:])
        (sent,), (received,) = exchange_counts(is_owned.sum(1)[None], self._group)
        order = is_owned.nonzero()[:, 1]
        fields = [(part.index_select(0, order).split(sent), received) for part in (rows, values)]
        return exchange_tensors(fields, self._group)

    def write_local(self, rows: Tensor, values: Tensor) -> None:
        """Copies full-width values into whichever parts of their rows this rank holds."""
        for shard, row, column in get_table_shards(self._collection):
            indices = ((row <= rows) & (rows < row + len(shard))).nonzero().flatten()
            part = values[:, column : column + shard.shape[1]].index_select(0, indices)
            write_rows(shard, (rows[indices] - row).to(shard.device), part.to(shard.device))
        compat.purge_row_caches(self._collection)


def get_table_shards(collection: Any) -> Iterator[tuple[Tensor, int, int]]:
    """`get_local_shards` for a collection with one table, sharded or not."""
    (weight,) = collection.state_dict().values()
    return get_local_shards(weight)
