"""Target attention over the latest events, or over the results of a search."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torchrec_ext.modules.defaults import TargetAttentionDefaults, TWINDefaults
from torchrec_ext.modules.ids import ItemIds
from torchrec_ext.modules.key_table import Keys, SearchRequest
from torchrec_ext.modules.layers.sizes import check_positive
from torchrec_ext.modules.layers.target_attention import TargetAttention
from torchrec_ext.modules.sequence_layer import (
    History,
    HistoryIds,
    LookupCount,
    Selection,
    SequenceLayer,
    select_latest,
)
from torchrec_ext.ops import jagged
from torchrec_ext.ops.search import check_options
from torchrec_ext.ops.tokens import Tokens

# The hit rate is measured at this interval in steps, on long histories of about this total length.
_PROBE_INTERVAL, _PROBE_EVENT_COUNT = 32, 10_000
_MAX_PROBE_RESULTS = 1000


class TargetAttentionLayer(SequenceLayer):
    """A layer whose dense part is a `TargetAttention`."""

    def __init__(
        self,
        item_dim: int,
        heads: int = TargetAttentionDefaults.heads,
        *,
        cross_dims: Sequence[int] = (),
        head_dim: int | None = None,
        history: str | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__(item_dim, cross_dims, history)
        self.attention = TargetAttention(item_dim, cross_dims, heads, head_dim, device)
        self.output_dim = item_dim

    def attend_to_clusters(self, *arguments: Any) -> Tensor:
        return self.attend(*arguments)


class RecentLayer(TargetAttentionLayer):
    """Target attention over each request's last ``length`` events: TWIN's short-term interest.

    Args:
        item_dim: The total width of the item tables.
        length: The number of latest events to read.
        options: ``heads``, ``head_dim``, ``cross_dims``, ``history`` and ``device``, as for
            `TWINLayer`.
    """

    def __init__(
        self, item_dim: int, length: int = TargetAttentionDefaults.recent_length, **options: Any
    ) -> None:
        super().__init__(item_dim, **options)
        check_positive(length=length)
        self.length = length

    def select(self, history: History) -> Selection:
        return select_latest(history, self.length)

    def attend(
        self,
        target: Tensor,
        events: Tokens,
        time_gaps: Tensor | None,
        offsets: Tensor,
        candidate_offsets: Tensor,
        cluster_sizes: Tensor | None = None,
    ) -> Tensor:
        return self.attention(
            target,
            events,
            offsets,
            candidate_offsets,
            max_length=self.length,
            cluster_sizes=cluster_sizes,
        )


class SearchLayer(TargetAttentionLayer):
    """Target attention over the ``top_k`` events that `search` retrieves for each candidate.

    Attributes:
        hits: By training step, how many of the exact top events the search retrieved on this rank,
            and how many there were. The caller may clear it. It keeps the last thousand entries.
    """

    is_search = True
    # Whether `build_request` adds ``ln(cluster size)`` to the scores.
    search_cluster_sizes = True

    def __init__(
        self,
        item_dim: int,
        heads: int = TargetAttentionDefaults.heads,
        top_k: int = TWINDefaults.top_k,
        *,
        search_backend: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(item_dim, heads, **options)
        check_options(top_k, search_backend)
        self.top_k, self.search_backend = top_k, search_backend
        self.hits: dict[int, tuple[Tensor, Tensor]] = {}
        self._step = 0

    @property
    def hit_rate(self) -> float | None:
        """The fraction of the exact top events that this rank retrieved, when last measured."""
        results = reversed(self.hits.values())
        return next((int(hits) / int(total) for hits, total in results if total), None)

    @property
    def is_exact(self) -> bool:
        """Whether `search` is `search_exact`."""
        return False

    @abstractmethod
    def search(self, history: History) -> Tensor:
        """``[C, top_k]`` positions of events, followed by -1 in unused slots."""

    def search_exact(self, history: History) -> Tensor:
        """The attention's own top events, from freshly projected keys."""
        target, events = history.embed_all()
        vectors, rows = _merge_tables(events)
        keys = Keys(self.attention.project_keys(vectors), rows)
        return self.build_request(history).run(self.attention.project_queries(target), keys)

    def build_request(self, history: History) -> SearchRequest:
        """All the inputs of a search by the attention's scores, except its queries and keys."""
        bias = bias_rows = None
        if history.cross is not None:
            vectors, bias_rows = _merge_tables(history.cross)
            bias = self.attention.compute_bias(vectors)
        if history.cluster_sizes is not None and self.search_cluster_sizes:
            log_sizes = history.cluster_sizes.float().log()[:, None]
            if bias is None or bias_rows is None:
                bias = log_sizes.repeat(1, self.attention.heads)
            else:
                bias = bias.index_select(0, bias_rows) + log_sizes
            bias_rows = torch.arange(history.event_count, device=bias.device)
        offsets = history.offsets, history.candidate_offsets
        return SearchRequest(*offsets, self.top_k, self.search_backend, bias, bias_rows)

    def select(self, history: History) -> Selection:
        # Rounding to 16 bits would make a candidate's events depend on the choice of kernel.
        with disable_autocast(history.offsets.device):
            positions = self.search(history)
            if self.training and history.ids is not None:
                if self._step % _PROBE_INTERVAL == 0:
                    self.hits[self._step] = self._count_hits(positions, history)
                    self.hits.pop(self._step - _MAX_PROBE_RESULTS * _PROBE_INTERVAL, None)
                self._step += 1
        candidate_count = positions.shape[0]
        starts = torch.arange(candidate_count + 1, device=positions.device) * self.top_k
        # With long histories, no slot is unused.
        if jagged.is_host_readable(positions) and (positions[:, -1] >= 0).all():
            return Selection(positions.flatten(), starts)
        bound = candidate_count * min(self.top_k, history.event_count)
        slots, offsets = jagged.concat_ranges(starts[:-1], (positions >= 0).sum(1), bound)
        return Selection(positions.flatten().index_select(0, slots).clamp(min=0), offsets)

    def attend(
        self,
        target: Tensor,
        events: Tokens,
        time_gaps: Tensor | None,
        offsets: Tensor,
        candidate_offsets: Tensor,
        cluster_sizes: Tensor | None = None,
    ) -> Tensor:
        return self.attention(
            target, events, offsets, max_length=self.top_k, cluster_sizes=cluster_sizes
        )

    def warm_up(self, length: int, candidate_count: int) -> None:
        """Compiles the search kernels for a request of this size, which a small one doesn't use."""
        attention, device = self.attention, self.attention.Wq.weight.device
        queries = torch.ones(candidate_count, attention.heads, attention.head_dim, device=device)
        offsets = torch.tensor([[0, length], [0, candidate_count]], device=device)
        keys = Keys(queries.flatten(1), offsets.new_zeros(length))
        SearchRequest(offsets[0], offsets[1], self.top_k, self.search_backend).run(queries, keys)

    def count_selected_events(self, history: History) -> float:
        """The size of the selection, without making it."""
        lengths, candidates = history.offsets.diff(), history.candidate_offsets.diff()
        return float((lengths.clamp(max=self.top_k) * candidates).sum())

    def count_lookups(self, history: History) -> LookupCount:
        searched = history.event_count if self.embeds_whole_history else 0
        return LookupCount(self.count_selected_events(history) + searched, {})

    def _count_hits(self, positions: Tensor, history: History) -> tuple[Tensor, Tensor]:
        # Any search retrieves all of a history of top_k events or fewer, so those are excluded.
        lengths = history.offsets.diff()
        is_long = lengths > self.top_k
        if self.is_exact:
            total = (is_long * history.candidate_offsets.diff()).sum() * self.top_k
            return total, total
        requests = is_long.nonzero().flatten()
        requests = requests[jagged.to_offsets(lengths[requests])[:-1] < _PROBE_EVENT_COUNT]
        events, offsets = jagged.take(history.offsets, requests)
        candidates, candidate_offsets = jagged.take(history.candidate_offsets, requests)
        cross = None if history.cross is None else history.cross.take(events)
        event_ids, target_ids, lookup = history.get_ids()
        ids = HistoryIds(event_ids.take(events), target_ids.take(candidates), lookup)
        sizes = None if history.cluster_sizes is None else history.cluster_sizes[events]
        sample = History(
            offsets, candidate_offsets, len(events), cross, ids=ids, cluster_sizes=sizes
        )
        expected = events[self.search_exact(sample)]
        actual = positions[candidates].sort().values
        nearest = torch.searchsorted(actual, expected).clamp(max=self.top_k - 1)
        return (actual.gather(1, nearest) == expected).sum(), (expected >= 0).sum()


class SimSoftLayer(SearchLayer):
    """SIM-soft, which searches by the inner product of item embeddings."""

    @property
    def embeds_whole_history(self) -> bool:
        return True

    def search(self, history: History) -> Tensor:
        target, events = history.embed_all()
        offsets = history.offsets, history.candidate_offsets
        request = SearchRequest(*offsets, self.top_k, self.search_backend)
        return request.run(target[:, None], Keys(*_merge_tables(events)))


class SimHardLayer(SearchLayer):
    """SIM-hard, which keeps the latest events with the candidate's ID in one item table.

    Args:
        category_index: That table's index among the item tables.
    """

    def __init__(self, item_dim: int, category_index: int, **options: Any) -> None:
        super().__init__(item_dim, **options)
        self.category_index = category_index

    def search(self, history: History) -> Tensor:
        def compute_groups(ids: ItemIds, offsets: Tensor) -> Tensor:
            requests = jagged.get_segment_ids(offsets, ids.item_count)
            return requests << 40 | ids.columns[self.category_index].values & (1 << 40) - 1

        events, targets, _ = history.get_ids()
        groups, order = compute_groups(events, history.offsets).sort(stable=True)
        target_groups = compute_groups(targets, history.candidate_offsets)
        starts = torch.searchsorted(groups, target_groups)
        ends = torch.searchsorted(groups, target_groups, right=True)
        slots = starts.maximum(ends - self.top_k)[:, None] + torch.arange(
            self.top_k, device=ends.device
        )
        return F.pad(order, (0, 1), value=-1)[slots.where(slots < ends[:, None], -1)]


def _merge_tables(tokens: Tokens) -> tuple[Tensor, Tensor]:
    """One table with all the tokens' columns, and each token's row in it."""
    if len(tokens.tables) > 1:
        tokens = Tokens.from_dense(tokens.to_dense())
    return tokens.tables[0], tokens.get_indices()[0]


def disable_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Turns autocast off, on any device."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()
