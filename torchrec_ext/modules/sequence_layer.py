"""The interface between `SequenceEncoder` and a model that reads a history."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchrec_ext.modules.features import check_size
from torchrec_ext.modules.ids import ItemIds
from torchrec_ext.modules.layers.sizes import check_positive
from torchrec_ext.modules.lookup import Lookup
from torchrec_ext.ops import jagged
from torchrec_ext.ops.tokens import Tokens
from torchrec_ext.ops.validation import assert_on_device


class HistoryIds(NamedTuple):
    """The IDs of a history's events and of its candidates, and the tables that embed them."""

    events: ItemIds
    targets: ItemIds
    lookup: Lookup


@dataclass(frozen=True)
class History:
    """One history of each of ``R`` requests, ``N`` events in all, and their ``C`` candidates.

    Attributes:
        offsets: ``[R + 1]``, the requests' events, oldest first.
        candidate_offsets: ``[R + 1]``, the requests' candidates.
        event_count: ``N``.
        cross: The events' embedded cross features, if there are any.
        time_gaps: ``[N]``, seconds from each event to its request, if given.
        ids: The IDs, unless the caller did the lookup.
        vectors: The candidates' and all events' item vectors, if they have been looked up.
        cluster_sizes: ``[N]``, the number of original events that each represents, if given.
    """

    offsets: Tensor
    candidate_offsets: Tensor
    event_count: int
    cross: Tokens | None = None
    time_gaps: Tensor | None = None
    ids: HistoryIds | None = None
    vectors: tuple[Tensor, Tokens] | None = None
    cluster_sizes: Tensor | None = None

    def embed_all(self) -> tuple[Tensor, Tokens]:
        """The candidates' and all events' item vectors. It makes a lookup if necessary."""
        if self.vectors is not None:
            return self.vectors
        events, targets, lookup = self.get_ids()
        target_tokens, event_tokens = lookup.embed(targets, events, has_many_repeats=True).groups
        return target_tokens.to_dense(), event_tokens

    def get_ids(self) -> HistoryIds:
        """``ids``, for a layer that can't work without them."""
        if self.ids is None:
            raise ValueError("This layer needs IDs, so it must be called through SequenceEncoder.")
        return self.ids


class Selection(NamedTuple):
    """Positions among a history's ``N`` events, grouped by request or by candidate.

    On a GPU, ``events`` has a static size, and its entries from ``offsets[-1]`` on are padding.
    """

    events: Tensor
    offsets: Tensor


class LookupCount(NamedTuple):
    """The items that a layer looks up for a batch, and the IDs in its own tables by name."""

    items: float
    own_tables: dict[str, float]


class LayerContext(NamedTuple):
    """What an encoder tells a layer when it takes the layer on.

    Attributes:
        name: The layer's name.
        lookup: The item tables.
        multi_valued: Whether each item table has a bag of IDs per item.
        table_device: Where to build any table of the layer's own.
        siblings: The encoder's earlier layers.
    """

    name: str
    lookup: Lookup
    multi_valued: Sequence[bool]
    table_device: torch.device
    siblings: Sequence["SequenceLayer"]


class SequenceLayer(nn.Module, ABC):
    """Turns a history into one vector per candidate, in two stages: `select`, then `attend`.

    In between, `SequenceEncoder` looks up the selections of all its layers at once.

    Args:
        item_dim: The total width of the item tables.
        cross_dims: The width of each cross table.
        history: A feature of the history to read, if the encoder has several histories.
    """

    output_dim: int
    # Whether `select` groups events by candidate, as opposed to by request.
    is_search = False

    def __init__(self, item_dim: int, cross_dims: Sequence[int], history: str | None) -> None:
        super().__init__()
        check_positive(item_dim=item_dim)
        self.item_dim, self.cross_dims, self.history = item_dim, list(cross_dims), history

    @property
    def embeds_whole_history(self) -> bool:
        """Whether `select` calls `History.embed_all`."""
        return False

    @property
    def has_cache(self) -> bool:
        """Whether `reset_cache` and `fill_cache` do anything."""
        return False

    def attach(self, context: LayerContext) -> None:
        """Builds whatever depends on the encoder's tables."""

    def reset_cache(self, freeze: bool) -> None:
        """The start of `SequenceEncoder.refresh_keys`."""

    def fill_cache(self, items: ItemIds, lookup: Lookup) -> None:
        """One batch of `SequenceEncoder.refresh_keys`."""

    @abstractmethod
    def select(self, history: History) -> Selection:
        """Chooses events, without gradient. Every rank must make the same lookups in doing so."""

    @abstractmethod
    def attend(
        self,
        target: Tensor,
        events: Tokens,
        time_gaps: Tensor | None,
        offsets: Tensor,
        candidate_offsets: Tensor,
    ) -> Tensor:
        """The dense part, which gives ``[C, output_dim]`` and never reads the device.

        Args:
            target: ``[C, item_dim]``, the candidates.
            events: The selected events' item vectors, followed by their cross vectors.
            time_gaps: The selected events' time gaps, if given.
            offsets: The selection's offsets.
            candidate_offsets: ``[R + 1]``, the requests' candidates.
        """

    def attend_to_clusters(
        self,
        target: Tensor,
        events: Tokens,
        time_gaps: Tensor | None,
        offsets: Tensor,
        candidate_offsets: Tensor,
        cluster_sizes: Tensor,
    ) -> Tensor:
        """`attend`, given the selected events' cluster sizes. By default, all must be 1."""
        is_padding = torch.arange(cluster_sizes.shape[0], device=offsets.device) >= offsets[-1]
        assert_on_device(
            ((cluster_sizes == 1) | is_padding).all(),
            f"{type(self).__name__} reads single events, but cluster_sizes is not 1 for one of "
            "them. Leave its last `length` events unclustered (in a config, with cluster.recent).",
        )
        return self.attend(target, events, time_gaps, offsets, candidate_offsets)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compiles `attend` in place, with the arguments of ``torch.compile``."""
        self.attend = torch.compile(self.attend, *args, **kwargs)  # type: ignore[method-assign]

    def __getstate__(self) -> dict[str, Any]:
        # A compiled `attend` is bound to this instance, so a copy must not keep it.
        return {key: value for key, value in super().__getstate__().items() if key != "attend"}

    def count_lookups(self, history: History) -> LookupCount:
        """Estimates a training step's lookups, apart from the candidates' own."""
        return LookupCount(float(self.select(history).offsets[-1]), {})

    def attend_to_selection(
        self, target: Tensor, items: Tokens, selection: Selection, history: History
    ) -> Tensor:
        """Calls `attend`, given the item vectors of the selected events."""
        if history.cross is not None:
            items = items.concat_features(history.cross.take(selection.events))
        time_gaps = history.time_gaps
        time_gaps = None if time_gaps is None else time_gaps.index_select(0, selection.events)
        arguments = target, items, time_gaps, selection.offsets, history.candidate_offsets
        if history.cluster_sizes is None:
            return self.attend(*arguments)
        cluster_sizes = history.cluster_sizes.index_select(0, selection.events)
        return self.attend_to_clusters(*arguments, cluster_sizes)

    def forward(
        self,
        target: Tensor,
        events: Tensor,
        offsets: Tensor,
        candidate_offsets: Tensor | None = None,
        *,
        cross: Tensor | None = None,
        time_gaps: Tensor | None = None,
        cluster_sizes: Tensor | None = None,
    ) -> Tensor:
        """Encodes embeddings that the caller has looked up.

        Args:
            target: ``[C, item_dim]``, the candidates.
            events: ``[N, item_dim]``, the events of ``R`` requests, oldest first.
            offsets: ``[R + 1]``, the requests' events.
            candidate_offsets: ``[R + 1]``, the requests' candidates. By default, one each.
            cross: ``[N, sum(cross_dims)]``, the events' cross features.
            time_gaps: ``[N]``, seconds from each event to its request.
            cluster_sizes: ``[N]``, the number of original events that each event represents.

        Returns:
            ``[C, output_dim]``.
        """
        event_count, offsets = events.shape[0], offsets.long()
        request_count = offsets.shape[0] - 1
        _check_shape("events", events, (event_count, self.item_dim))
        if candidate_offsets is None:
            _check_shape("target", target, (request_count, self.item_dim))
            candidate_offsets = torch.arange(request_count + 1, device=offsets.device)
        else:
            _check_shape("target", target, (target.shape[0], self.item_dim))
            _check_shape("candidate_offsets", candidate_offsets, (request_count + 1,))
            _check_offsets("candidate_offsets", candidate_offsets, target.shape[0])
        _check_offsets("offsets", offsets, event_count)
        if cross is not None or self.cross_dims:
            _check_shape("cross", cross, (event_count, sum(self.cross_dims)))
        check_time_gaps("time_gaps", time_gaps, event_count)
        check_cluster_sizes("cluster_sizes", cluster_sizes, event_count)

        dtype = next(self.parameters()).dtype
        target, tokens = target.to(dtype), Tokens.from_dense(events.to(dtype))
        cross_tokens = None if cross is None else Tokens.from_dense(cross.to(dtype))
        inputs = offsets, candidate_offsets.long(), event_count, cross_tokens, time_gaps
        history = History(*inputs, vectors=(target, tokens), cluster_sizes=cluster_sizes)
        with torch.no_grad():
            selection = self.select(history)
        return self.attend_to_selection(target, tokens.take(selection.events), selection, history)


def select_latest(history: History, count: int) -> Selection:
    """Selects the last ``count`` events of each request."""
    return Selection(*jagged.take_last(history.offsets, count, history.event_count))


def check_time_gaps(name: str, time_gaps: Tensor | None, event_count: int) -> None:
    """Checks that there is one non-negative time gap for each event, if there are any."""
    if time_gaps is not None:
        _check_shape(name, time_gaps, (event_count,))
        assert_on_device((time_gaps >= 0).all(), f"{name} has a value that is negative or NaN.")


def check_cluster_sizes(name: str, cluster_sizes: Tensor | None, event_count: int) -> None:
    """Checks that there is one finite size of at least 1 for each event, if there are any."""
    if cluster_sizes is not None:
        _check_shape(name, cluster_sizes, (event_count,))
        is_valid = (cluster_sizes >= 1) & cluster_sizes.isfinite()
        assert_on_device(is_valid.all(), f"{name} has a value that is below 1, infinite or NaN.")


def _check_shape(name: str, tensor: Tensor | None, expected: tuple[int, ...]) -> None:
    def describe() -> str:
        actual = None if tensor is None else list(tensor.shape)
        return f"{name} must have the shape {list(expected)}; got {actual}."

    if tensor is None or tensor.ndim != len(expected):
        raise ValueError(describe())
    for size, expected_size in zip(tensor.shape, expected, strict=True):
        check_size(size, expected_size, describe)


def _check_offsets(name: str, offsets: Tensor, total: int) -> None:
    assert_on_device(
        (offsets[0] == 0) & (offsets[-1] == total) & (offsets.diff() >= 0).all(),
        f"{name} must be non-decreasing from 0 to the number of rows.",
    )
