"""The search over a key table whose rows are partitioned among ranks.

Each rank first sends its distinct items to the ranks that own their rows, which recompute any
expired keys. One of two strategies follows, and both select the same events:

- **fetch**: the owners return the keys, and each rank searches its own requests.
- **owner**: each rank sends its queries, and the owners return their best events with the scores.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor

from torchrec_ext.modules.ids import IdColumn, ItemIds
from torchrec_ext.modules.key_table.exchange import exchange_counts, exchange_tensors
from torchrec_ext.modules.key_table.placement import RowPartition
from torchrec_ext.modules.key_table.search_request import Keys, SearchRequest
from torchrec_ext.modules.key_table.table import KeyTable
from torchrec_ext.ops import jagged
from torchrec_ext.ops.distinct import find_distinct
from torchrec_ext.ops.search import MAX_TOP_K

type SearchStrategy = Literal["auto", "fetch", "owner"]
type _Counts = dict[str, list[int]]

# An owner searches for every rank's candidates, with about 200 bytes of GPU scratch per result.
_MAX_OWNER_RESULTS = 2**24


def get_owner_top_k(heads: int, top_k: int) -> int:
    """How many events an owner must select, to include its part of the whole history's selection.

    By the end of its last round, the whole history's merge has read at most ``total`` events, of
    which the owner has ``u``. The owner's merge has read those once it is as deep as the head that
    has the most of them. Each other head is then at most ``min(u, total - u)`` ranks too deep.
    """
    total = top_k + heads - 1
    return min(max(heads * total // 2, total), heads * top_k)


@dataclass(frozen=True)
class _Routing:
    """A batch's items and events, grouped by the rank that owns their keys.

    Attributes:
        items: The distinct items, by owner.
        item_counts: ``[ranks]``, how many of them each rank owns.
        event_order: ``[N]``, the events' positions by owner, and ascending within each owner.
        event_items: ``[N]``, the index in ``items`` of each event of ``event_order``.
        lengths: ``[ranks, R]``, how many of each request's events each rank owns.
    """

    items: ItemIds
    item_counts: Tensor
    event_order: Tensor
    event_items: Tensor
    lengths: Tensor


class DistributedSearch:
    """One batch's search. Every rank must construct and `run` it, with the same settings.

    Args:
        key_table: The cache, whose placement has a `RowPartition`.
        request: This rank's batch.
        heads: The number of attention heads.
        id_dtype: The dtype in which IDs are sent.
    """

    def __init__(
        self, key_table: KeyTable, request: SearchRequest, heads: int, id_dtype: torch.dtype
    ) -> None:
        assert key_table.placement.partition is not None
        self._partition: RowPartition = key_table.placement.partition
        self._key_table, self._request, self._heads = key_table, request, heads
        self._group, self._id_dtype = self._partition.group, id_dtype
        self._owner_top_k = get_owner_top_k(heads, request.top_k)

    def run(
        self,
        events: ItemIds,
        compute_queries_and_keys: Callable[[ItemIds], tuple[Tensor, Keys]],
        strategy: SearchStrategy,
    ) -> Tensor:
        """Returns what `SearchRequest.run` would with the whole table.

        Args:
            events: This rank's events.
            compute_queries_and_keys: Gives this rank's queries, and the keys of items that it owns.
            strategy: "auto" takes the one that sends fewer bytes, summed over all ranks.
        """
        routing = self._route(events)
        counts = self._count_messages(routing)
        stacked = torch.stack(list(counts.values()))
        sent, received = (
            dict(zip(counts, side, strict=True)) for side in exchange_counts(stacked, self._group)
        )
        queries, keys = compute_queries_and_keys(self._send_items(routing.items, sent, received))
        if strategy == "auto":
            is_smaller = sum(received["owner_bytes"]) < sum(received["fetch_bytes"])
            result_count = sum(received["all_candidates"]) * self._owner_top_k
            fits = self._owner_top_k <= MAX_TOP_K and result_count <= _MAX_OWNER_RESULTS
            strategy = "owner" if is_smaller and fits else "fetch"
        if strategy == "owner":
            return self._search_on_owners(queries, keys, routing, sent, received)
        table = self._fetch_keys(keys, sent, received)
        order = routing.event_order
        rows = torch.empty_like(order).scatter_(0, order, routing.event_items)
        return self._request.run(queries, Keys(table, rows))

    def _route(self, events: ItemIds) -> _Routing:
        owners = self._partition.find_owners(self._key_table.get_rows(events))
        owners, order = owners.sort(stable=True)
        # Distinct items are listed by their first occurrence, so these are grouped by owner too.
        first, event_items = find_distinct(events.hashes.index_select(0, order))
        ranks = torch.arange(self._group.size() + 1, dtype=owners.dtype, device=owners.device)
        # These codes ascend, so a binary search finds where each owner's requests begin.
        codes = order.add(owners, alpha=events.item_count)
        bounds = self._request.offsets.add(ranks[:-1, None], alpha=events.item_count)
        return _Routing(
            events.take(order.index_select(0, first)),
            torch.searchsorted(first, torch.searchsorted(owners, ranks)).diff(),
            order,
            event_items,
            torch.searchsorted(codes, bounds).diff(),
        )

    def _count_messages(self, routing: _Routing) -> dict[str, Tensor]:
        """The sizes of all that either strategy would send to each rank, or get back from it."""
        request, key_dim = self._request, self._key_table.key_dim
        candidates, events = request.candidate_offsets.diff(), routing.lengths.sum(1)
        has_events = events > 0
        counts = {
            "items": routing.item_counts,
            "events": events,
            "requests": has_events * len(candidates),
            "candidates": has_events * request.candidate_offsets[-1],
            "bias": has_events * (0 if request.bias is None else len(request.bias)),
            "results": (routing.lengths.clamp(max=self._owner_top_k) * candidates).sum(1),
        }
        item_offsets = jagged.to_offsets(routing.item_counts)
        counts["first_item"] = item_offsets[:-1]
        for index, column in enumerate(routing.items.columns):
            if column.offsets is not None:
                counts[f"bag_{index}"] = column.offsets[item_offsets].diff()

        sizes = {
            "fetch_bytes": counts["items"] * (key_dim * self._key_table.dtype.itemsize + 1),
            "owner_bytes": 4
            * (
                counts["events"] * (1 if request.bias is None else 2)
                + counts["requests"] * 2
                + counts["candidates"] * key_dim
                + counts["bias"] * self._heads
                + counts["results"] * (1 + self._heads)
            ),
        }
        # Every rank receives every rank's totals, so that all choose the same strategy.
        totals = {name: size.sum() - size[self._group.rank()] for name, size in sizes.items()}
        totals["all_candidates"] = request.candidate_offsets[-1]
        return counts | {name: total.expand_as(events) for name, total in totals.items()}

    def _send_items(self, items: ItemIds, sent: _Counts, received: _Counts) -> ItemIds:
        fields = []
        for index, column in enumerate(items.columns):
            name = "items" if column.offsets is None else f"bag_{index}"
            fields.append((column.values.to(self._id_dtype).split(sent[name]), received[name]))
            if column.offsets is not None:
                fields.append((column.offsets.diff().int().split(sent["items"]), received["items"]))
        tensors = (tensor.long() for tensor in exchange_tensors(fields, self._group))
        return ItemIds(
            [
                IdColumn(
                    next(tensors), None if c.offsets is None else jagged.to_offsets(next(tensors))
                )
                for c in items.columns
            ]
        )

    def _fetch_keys(self, keys: Keys, sent: _Counts, received: _Counts) -> Tensor:
        dtype, indices = (
            self._key_table.dtype,
            torch.arange(len(keys.rows), device=keys.rows.device),
        )
        values = keys.gather(indices, self._key_table.key_dim)
        # A key that overflows the dtype is sent with a power of two to multiply it by.
        ratios = values.abs().amax(1, keepdim=True) / torch.finfo(dtype).max
        exponents = ratios.clamp(min=1).log2().ceil().to(torch.uint8)
        parts = (values / exponents.float().exp2()).to(dtype), exponents
        fields = [(part.split(received["items"]), sent["items"]) for part in parts]
        values, exponents = exchange_tensors(fields, self._group)
        return values * exponents.float().exp2()

    def _search_on_owners(
        self, queries: Tensor, keys: Keys, routing: _Routing, sent: _Counts, received: _Counts
    ) -> Tensor:
        request, candidates = self._request, self._request.candidate_offsets.diff()
        order = routing.event_order

        def broadcast(name: str, parts: Sequence[Tensor]) -> tuple[list[Tensor], list[int]]:
            return [p[:count] for p, count in zip(parts, sent[name], strict=True)], received[name]

        rank_count = self._group.size()
        fields = [
            broadcast("candidates", [queries.float()] * rank_count),
            broadcast("requests", [candidates.int()] * rank_count),
            broadcast("requests", routing.lengths.int().unbind()),
            (list(routing.event_items.int().split(sent["events"])), received["events"]),
        ]
        if request.bias is not None and request.bias_rows is not None:
            bias_rows = request.bias_rows.index_select(0, order).int().split(sent["events"])
            fields.append(broadcast("bias", [request.bias.float()] * rank_count))
            fields.append((list(bias_rows), received["events"]))
        results = self._score(keys, received, *exchange_tensors(fields, self._group))
        fields = [(list(part.split(received["results"])), sent["results"]) for part in results]
        positions, scores = exchange_tensors(fields, self._group)

        events = order[positions + _repeat(_get_starts(sent["events"]), sent["results"], order)]
        requests = jagged.get_segment_ids(request.candidate_offsets, len(queries))
        return self._merge(
            events, scores, routing.lengths.clamp(max=self._owner_top_k)[:, requests]
        )

    def _score(
        self,
        keys: Keys,
        received: _Counts,
        queries: Tensor,
        candidates: Tensor,
        lengths: Tensor,
        event_items: Tensor,
        bias: Tensor | None = None,
        bias_rows: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Searches the received events. Returns the results' positions and every head's score."""
        # A sender's indices count from its own first item, whoever owns that.
        shifts = map(operator.sub, _get_starts(received["items"]), received["first_item"])
        event_items += _repeat(shifts, received["events"], event_items)
        keys = Keys(keys.table, keys.rows.index_select(0, event_items), keys.extra)
        if bias_rows is not None:
            bias_rows += _repeat(_get_starts(received["bias"]), received["events"], bias_rows)
        offsets = jagged.to_offsets(lengths), jagged.to_offsets(candidates)
        request = SearchRequest(*offsets, self._owner_top_k, self._request.backend, bias, bias_rows)
        selected = request.run(queries, keys).flatten()
        slots = torch.nonzero_static(selected >= 0, size=sum(received["results"])).flatten()
        events = selected.index_select(0, slots)
        vectors = keys.gather(events, self._key_table.key_dim).view(-1, *queries.shape[1:])
        scores = vectors.mul_(queries.index_select(0, slots // self._owner_top_k)).sum(2)
        if bias is not None and bias_rows is not None:
            scores += bias.index_select(0, bias_rows.index_select(0, events))
        starts = _repeat(_get_starts(received["events"]), received["results"], events)
        return (events - starts).int(), scores

    def _merge(self, events: Tensor, scores: Tensor, lengths: Tensor) -> Tensor:
        """Selects among the owners' results, of which ``lengths`` has the ``[ranks, C]`` counts."""
        candidate_count = lengths.shape[1]
        candidates = torch.arange(candidate_count + 1, device=events.device)
        entries = candidates[:-1].repeat(len(lengths))
        entries = entries.repeat_interleave(lengths.flatten(), output_size=len(events))
        order = (entries << 32 | events).argsort()
        # With a query of ones, a head's score is its one-column key.
        offsets = jagged.to_offsets(lengths.sum(0))
        request = SearchRequest(offsets, candidates, self._request.top_k, self._request.backend)
        selected = request.run(
            scores.new_ones(candidate_count, self._heads, 1), Keys(scores, order)
        )
        return torch.cat([events[order], events.new_full((1,), -1)])[selected]


def _get_starts(counts: list[int]) -> list[int]:
    return [0, *accumulate(counts[:-1])]


def _repeat(values: Iterable[int], counts: list[int], like: Tensor) -> Tensor:
    """Each of ``values``, ``counts`` times, with the dtype and device of ``like``."""
    pairs = torch.tensor([list(values), counts], dtype=like.dtype).to(
        like.device, non_blocking=True
    )
    return pairs[0].repeat_interleave(pairs[1], output_size=sum(counts))
