"""TWIN (Chang et al., KDD 2023): search and attention with one score function."""

from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor

from torchrec_ext import _torchrec_compat as compat
from torchrec_ext.modules.defaults import TargetAttentionDefaults, TWINDefaults
from torchrec_ext.modules.encoder import SequenceEncoder
from torchrec_ext.modules.features import OutOfRange
from torchrec_ext.modules.host_state import HostStateModule
from torchrec_ext.modules.ids import ItemIds
from torchrec_ext.modules.key_table import Keys, KeyTable
from torchrec_ext.modules.key_table.distributed_search import (
    DistributedSearch,
    SearchStrategy,
    get_owner_top_k,
)
from torchrec_ext.modules.lookup import Lookup
from torchrec_ext.modules.ownership import Embeddings
from torchrec_ext.modules.search_layers import RecentLayer, SearchLayer, disable_autocast
from torchrec_ext.modules.sequence_layer import History, LayerContext, LookupCount, Selection
from torchrec_ext.modules.tracing import trace_as_leaf
from torchrec_ext.ops.search import MAX_TOP_K
from torchrec_ext.ops.validation import is_exporting

_DEFAULT_TABLE_NAME = "twin_keys"
_DEFAULT_KEY_DTYPE = getattr(torch, TWINDefaults.key_dtype)
# Checkpoints of version 1 may hold any odd number in its place, which means not frozen.
_FROZEN = 2


class TWINLayer(SearchLayer, HostStateModule):
    """Attention over the ``top_k`` events that its own scores retrieve from a lifelong history.

    In a `SequenceEncoder`, training searches a `KeyTable`. Called directly on embeddings, the
    layer projects their keys and needs no table.

    Args:
        item_dim: The total width of the item tables, and the width of the output.
        heads: The number of attention heads.
        top_k: The size of the one set of events that the heads share.
        cross_dims: The width of each cross table.
        head_dim: By default ``item_dim / heads``, rounded up.
        keys: "cached" searches a key table. "fresh" projects the batch's items at every step.
        key_dtype: The key table's dtype.
        refresh_every: The most training steps for which a cached key is used.
        key_table_name: The key table's name in sharding plans. By default "twin_keys", or for a
            further layer of the same encoder, the layer's name followed by "_keys".
        sharded_search: Over a table-wise or row-wise key table, "fetch" brings the keys to the
            requests, and "owner" sends the queries to the keys. "auto" sends the fewer bytes.
        search_cluster_sizes: Whether the search's score has ``ln(cluster size)``, as in TWIN-V2.
            The attention's score always has it.
        search_backend: One of `torchrec_ext.ops.search.BACKENDS`. The default follows the device.
        history: A feature of the history to read, if the encoder has several histories.
        device: Where to build the dense layers. The key table is built beside the item tables.

    Example::

        layer = TWINLayer(64, heads=4, top_k=100)
        embedded = embedding_collection(features)
        history = embedded["history"]
        interest = layer(embedded["target"].values(), history.values(), history.offsets())
    """

    def __init__(
        self,
        item_dim: int,
        heads: int = TargetAttentionDefaults.heads,
        top_k: int = TWINDefaults.top_k,
        *,
        cross_dims: Sequence[int] = (),
        head_dim: int | None = None,
        keys: Literal["cached", "fresh"] = TWINDefaults.keys,
        key_dtype: torch.dtype = _DEFAULT_KEY_DTYPE,
        refresh_every: int = TWINDefaults.refresh_every,
        key_table_name: str | None = None,
        sharded_search: SearchStrategy = "auto",
        search_cluster_sizes: bool = True,
        search_backend: str | None = None,
        history: str | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__(
            item_dim,
            heads,
            top_k,
            search_backend=search_backend,
            cross_dims=cross_dims,
            head_dim=head_dim,
            history=history,
            device=device,
        )
        if keys not in ("cached", "fresh"):
            raise ValueError(f"keys must be 'cached' or 'fresh'; got {keys!r}.")
        if sharded_search not in (strategies := get_args(SearchStrategy.__value__)):
            raise ValueError(f"sharded_search must be one of {strategies}; got {sharded_search!r}.")
        if sharded_search == "owner" and get_owner_top_k(heads, top_k) > MAX_TOP_K:
            raise ValueError(
                f"sharded_search='owner' needs heads * (top_k + heads - 1) / 2 <= {MAX_TOP_K}; "
                f"got heads={heads} and top_k={top_k}."
            )
        self.sharded_search, self._is_cached = sharded_search, keys == "cached"
        self.search_cluster_sizes, self._table_name = search_cluster_sizes, key_table_name
        self._table_options: Any = {"dtype": key_dtype, "refresh_every": refresh_every}
        self.key_table: KeyTable | None = None
        self._key_state = self.register_host_counter("refreshed_for")

    @property
    def has_cache(self) -> bool:
        return self.key_table is not None

    @property
    def is_exact(self) -> bool:
        # Nothing reveals an edit of an item's row, so evaluation needs the caller's promise.
        if self.key_table is None or is_exporting():
            return True
        return not self.training and int(self._key_state) != _FROZEN

    @property
    def embeds_whole_history(self) -> bool:
        return self.is_exact

    def freeze_keys(self) -> None:
        """Makes evaluation use the key table as it is. See `SequenceEncoder.refresh_keys`."""
        self._key_state.fill_(_FROZEN)

    def reset_parameters(self) -> None:
        """Unfreezes the keys. The submodules initialize themselves."""
        self._key_state.zero_()

    def attach(self, context: LayerContext) -> None:
        if not self._is_cached:
            return
        tables, is_bag = context.lookup.tables, context.multi_valued
        # The ID of a projected table's extra row would be outside the key table.
        projected = context.lookup.projections
        columns = [i for i, t in enumerate(tables) if not (is_bag[i] or t.name in projected)]
        if not columns:
            raise ValueError("keys='cached' needs a single-valued item table with no projection.")
        column = max(columns, key=lambda i: tables[i].row_count)
        others = [getattr(layer, "key_table", None) for layer in context.siblings]
        names = [table.name for table in (*tables, *others) if table is not None]
        name = self._table_name or (
            f"{context.name}_keys" if _DEFAULT_TABLE_NAME in names else _DEFAULT_TABLE_NAME
        )
        if name in names:
            raise ValueError(f"key_table_name must be unique; {name!r} is already a table.")
        self.key_table = KeyTable(
            tables[column].row_count,
            self.attention.Wh.out_features,
            name=name,
            row_column=column + len(tables) * context.lookup.appends_rows,
            device=context.table_device,
            **self._table_options,
        )

    def search(self, history: History) -> Tensor:
        if self.key_table is None or self.is_exact or history.ids is None:
            return self.search_exact(history)
        key_table, (events, targets, lookup) = self.key_table, history.ids
        if self.training:
            if compat.get_backward_pass_id() >= 0:
                raise RuntimeError(
                    "Activation checkpointing repeats TWIN's search after its keys have changed, "
                    "so the gradient would be for other events. Pass keys='fresh'."
                )
            self._key_state.zero_()
            key_table.advance_step()

        def compute_queries_and_keys(items: ItemIds) -> tuple[Tensor, Keys]:
            queries = []

            def project(missing: ItemIds) -> Tensor:
                # One lookup serves the targets too.
                vectors = lookup.embed_dense(ItemIds.cat(targets, missing))
                target, rows = vectors.split([targets.item_count, missing.item_count])
                queries.append(self.attention.project_queries(target))
                return self.attention.project_keys(rows)

            keys = key_table(items, project)
            return queries[0], keys

        request, events = self.build_request(history), lookup.append_rows(events)
        if key_table.placement.partition is None:
            return request.run(*compute_queries_and_keys(events))
        search = DistributedSearch(key_table, request, self.attention.heads, lookup.message_dtype)
        return search.run(events, compute_queries_and_keys, self.sharded_search)

    def reset_cache(self, freeze: bool) -> None:
        assert self.key_table is not None
        self.key_table.expire_all()
        self._key_state.fill_(_FROZEN if freeze else 0)

    def fill_cache(self, items: ItemIds, lookup: Lookup) -> None:
        assert self.key_table is not None
        with disable_autocast(items.empty_ids.device):
            self.key_table.write(
                lookup.append_rows(items),
                lambda distinct: self.attention.project_keys(lookup.embed_dense(distinct)),
            )

    def count_lookups(self, history: History) -> LookupCount:
        selected = self.count_selected_events(history)
        targets = history.get_ids().targets.item_count
        if self.key_table is None:
            return LookupCount(selected + targets + history.event_count, {})
        distinct = len(history.get_ids().events.hashes.unique())
        # No key expires more than once per period.
        rows = max(table.row_count for table in history.get_ids().lookup.tables)
        expired = min(distinct, rows / self.key_table.refresh_every)
        return LookupCount(selected + targets + expired, {self.key_table.name: distinct})


class TWINOutput(NamedTuple):
    """One row for each of the ``C`` candidates.

    Attributes:
        interest: ``[C, output_dim]``, the long-term interest. Zeros for an empty history.
        target: ``[C, target_dim]``, the candidates' embeddings, concatenated.
        recent: ``[C, output_dim]``, the short-term interest, if ``recent`` is positive.
        selection: The positions of each candidate's events among the history's values.
    """

    interest: Tensor
    target: Tensor
    recent: Tensor | None
    selection: Selection


class TWIN(SequenceEncoder):
    """A `SequenceEncoder` with one `TWINLayer`, for collections that serve only TWIN.

    Args:
        item_embeddings: The collections. Each table has a history feature and a target feature.
        cross_embeddings: Collections for user-item features, with a history feature only.
        recent: If positive, a `RecentLayer` also attends to this many of the latest events.
        target_features: See `SequenceEncoder`, also for ``multi_valued`` and ``out_of_range``.
        options: The other arguments of `TWINLayer`.

    Example::

        items = EmbeddingBagCollection([
            EmbeddingBagConfig(100_000, 64, "video", feature_names=["video", "target_video"]),
        ])
        twin = TWIN(items, heads=4, top_k=100)
        # Two requests, with histories of 3 and 0 events, and 1 and 2 candidates.
        output = twin(KeyedJaggedTensor(
            keys=["video", "target_video"],
            values=torch.tensor([7, 0, 9, 5, 7, 8]),
            lengths=torch.tensor([3, 0, 1, 2]),
        ))
        output.interest  # [3, 64]
    """

    def __init__(
        self,
        item_embeddings: Embeddings,
        cross_embeddings: Embeddings | None = None,
        heads: int = TargetAttentionDefaults.heads,
        top_k: int = TWINDefaults.top_k,
        *,
        head_dim: int | None = None,
        recent: int = 0,
        target_features: Collection[str] | None = None,
        multi_valued: Collection[str] = (),
        out_of_range: OutOfRange = "error",
        device: torch.device | None = None,
        **options: Any,
    ) -> None:
        super().__init__(
            item_embeddings,
            {},
            cross_embeddings,
            target_features=target_features,
            multi_valued=multi_valued,
            out_of_range=out_of_range,
        )
        self.check_single_history()
        self.output_dim = sum(self.item_dims)
        shared: Any = {"heads": heads, "head_dim": head_dim, "cross_dims": self.cross_dims}
        shared["device"] = self.get_dense_device(device)
        long_term = TWINLayer(self.output_dim, top_k=top_k, **shared, **options)
        self.long_term, self.short_term = self.attach_layer("long_term", long_term), None
        if recent > 0:
            short_term = RecentLayer(self.output_dim, recent, **shared)
            self.short_term = self.attach_layer("short_term", short_term)

    @property
    def key_table(self) -> KeyTable | None:
        """The cache of keys, unless ``keys="fresh"``."""
        return self.long_term.key_table

    @property
    def hit_rate(self) -> float | None:
        """The fraction of the exact top events that this rank retrieved, when last measured."""
        return self.long_term.hit_rate

    @trace_as_leaf
    def forward(  # type: ignore[override]
        self,
        items: KeyedJaggedTensor,
        cross: KeyedJaggedTensor | None = None,
        *,
        cluster_sizes: Tensor | None = None,
    ) -> TWINOutput:
        """Encodes a batch of requests. See `SequenceEncoder.forward` for the arguments."""
        output = self.encode(items, cross, None, cluster_sizes)
        interests, selection = output.interests, output.selections["long_term"]
        return TWINOutput(
            interests["long_term"], output.target, interests.get("short_term"), selection
        )
