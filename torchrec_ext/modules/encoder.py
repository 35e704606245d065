"""Any number of sequence layers over the caller's collections, with one lookup per step."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from torchrec_ext.modules.encoder_inputs import EncoderInputs, EventValues, InputReader
from torchrec_ext.modules.feature_roles import FeatureRoles, assign_feature_roles
from torchrec_ext.modules.features import FeatureReader, OutOfRange
from torchrec_ext.modules.ids import IdColumn, ItemIds
from torchrec_ext.modules.lookup import Lookup, LookupResult
from torchrec_ext.modules.ownership import CollectionOwner, Embeddings, claim_collections
from torchrec_ext.modules.projections import TableProjections
from torchrec_ext.modules.sequence_layer import (
    History,
    HistoryIds,
    LayerContext,
    Selection,
    SequenceLayer,
)
from torchrec_ext.modules.tables import (
    describe_collection,
    get_collection_device,
    get_process_group,
    list_collections,
)
from torchrec_ext.modules.tracing import trace_as_leaf
from torchrec_ext.modules.variable_batch import Regrouping
from torchrec_ext.modules.wide_collection_call import build_collection_call
from torchrec_ext.ops import jagged
from torchrec_ext.ops.tokens import Tokens
from torchrec_ext.ops.validation import is_exporting


class EncoderOutput(NamedTuple):
    """The result of `SequenceEncoder` for ``C`` candidates.

    Attributes:
        target: ``[C, target_dim]``, the candidates' embeddings: those of the item tables, then
            those of the tables that have only a target feature.
        interests: Each layer's ``[C, output_dim]`` vectors, by name.
        pooled: What the bag collections give for their other features, if they have any.
        sequences: What the ``EmbeddingCollection``s give for their other features.
        selections: The events that each search layer retrieved for each candidate, by name.
    """

    target: Tensor
    interests: dict[str, Tensor]
    pooled: KeyedTensor | None
    sequences: dict[str, JaggedTensor]
    selections: dict[str, Selection]


class SequenceEncoder(CollectionOwner):
    """Runs sequence layers over a model's own embedding collections.

    A fused table takes an optimizer step for each lookup with gradient. The encoder therefore
    makes the step's only such lookup, and returns the collections' other features too.

    Args:
        embeddings: An ``EmbeddingBagCollection``, an ``EmbeddingCollection``, a managed-collision
            form of either, or a list of them. A table with history features and a target feature
            is an *item table*. There may be any other tables and features.
        layers: The layers, by name.
        cross_embeddings: Collections for user-item features of past events, such as watch time.
            Each table has one feature for each history, and no other.
        history_features: The item tables' history features. Each table lists its histories in
            the same order. By default, all features that aren't target features.
        target_features: The candidates' features. By default, those with "target" in their names.
        multi_valued: The tables whose history and target features have a bag of IDs per item.
        out_of_range: For an ID outside its table, "error" raises. "zero" gives it a zero vector,
            and adds it to ``out_of_range_count``.
        projections: By table name, a layer that maps the table's rows to another width, such as
            wide pretrained vectors to a narrow one. ``item_dims`` has the projected widths.

    Attributes:
        item_dims: The width of each item table.
        cross_dims: The width of each cross table.
        target_dim: The width of ``output.target``.

    Example::

        encoder = SequenceEncoder(
            embedding_bag_collection,
            {"long": TWINLayer(64, top_k=100), "short": BSTLayer(64, length=20)},
            history_features=["history"],
            target_features=["target"],
        )
        output = encoder(features, time_gaps=time_gaps)
        output.pooled, output.target, output.interests["long"]
    """

    def __init__(
        self,
        embeddings: Embeddings,
        layers: Mapping[str, SequenceLayer],
        cross_embeddings: Embeddings | None = None,
        *,
        history_features: Collection[str] | None = None,
        target_features: Collection[str] | None = None,
        multi_valued: Collection[str] = (),
        out_of_range: OutOfRange = "error",
        projections: Mapping[str, nn.Linear] | None = None,
    ) -> None:
        super().__init__()
        self.item_embeddings = claim_collections(embeddings)
        self.cross_embeddings = claim_collections(cross_embeddings) if cross_embeddings else None
        specs, cross_specs = (
            [describe_collection(collection) for collection in list_collections(part)]
            for part in (self.item_embeddings, self.cross_embeddings or nn.ModuleList())
        )
        tables = [table for spec in specs for table in spec.tables]
        self._cross_tables = [table for spec in cross_specs for table in spec.tables]
        roles = assign_feature_roles(
            tables, self._cross_tables, history_features, target_features, multi_valued
        )
        self._calls, self._cross_calls = (
            [
                build_collection_call(spec, roles.sequence_features, out_of_range == "zero")
                for spec in part
            ]
            for part in (specs, cross_specs)
        )
        self._roles, self._reader = roles, self._build_reader(roles, out_of_range, {})
        self.projections = TableProjections(roles.item_tables, projections or {})
        self.item_dims = self.projections.output_dims
        self.cross_dims = [table.width for table in self._cross_tables]
        self.target_dim = sum(self.item_dims) + sum(t.width for t in roles.target_only_tables)
        self.history_names = [history.names[0] for history in roles.histories]

        self._attached: dict[str, tuple[SequenceLayer, int]] = {}
        self.layers = nn.ModuleDict({n: self.attach_layer(n, layer) for n, layer in layers.items()})

    @property
    def out_of_range_count(self) -> int:
        """How many IDs this rank has replaced with zero vectors. It reads the device."""
        return int(self._reader.feature_reader.out_of_range_count)

    def get_table_device(self) -> torch.device:
        """The device of the tables, which before sharding is often the meta device."""
        return get_collection_device(list_collections(self.item_embeddings)[0])

    def get_dense_device(self, device: torch.device | None) -> torch.device | None:
        """Where a preset builds its layers: on ``device``, or else beside materialized tables."""
        table_device = self.get_table_device()
        return device or (None if table_device.type == "meta" else table_device)

    def check_single_history(self) -> None:
        """For presets that read exactly one history."""
        if len(self.history_names) != 1:
            table = self._roles.item_tables[0]
            raise ValueError(
                f"Table {table.name!r} needs a target feature and one history feature; got "
                f"{list(table.features)}. SequenceEncoder takes tables with other features."
            )

    def attach_layer[Layer: SequenceLayer](self, name: str, layer: Layer) -> Layer:
        """Makes the encoder run ``layer``, which the caller must register as a submodule."""
        expected, actual = (
            (sum(self.item_dims), self.cross_dims),
            (layer.item_dim, layer.cross_dims),
        )
        if actual != expected:
            raise ValueError(
                f"Layer {name!r} has item_dim={actual[0]} and cross_dims={actual[1]}, but the "
                f"tables need item_dim={expected[0]} and cross_dims={expected[1]}."
            )
        index = self._reader.find_history(layer.history, f"The `history` of layer {name!r}")
        lookup, multi_valued = self._get_lookup(), self._roles.targets.multi_valued
        siblings = [sibling for sibling, _ in self._attached.values()]
        layer.attach(LayerContext(name, lookup, multi_valued, self.get_table_device(), siblings))
        self._attached[name] = layer, index
        return layer

    def compile_layers(self, **options: Any) -> None:
        """Compiles each layer's dense part in place, with the options of ``torch.compile``."""
        for layer, _ in self._attached.values():
            layer.compile(**options)

    @trace_as_leaf
    def forward(
        self,
        features: KeyedJaggedTensor,
        cross: KeyedJaggedTensor | None = None,
        *,
        time_gaps: EventValues = None,
        cluster_sizes: EventValues = None,
        extra_rows: Mapping[str, Tensor] | None = None,
    ) -> EncoderOutput:
        """Encodes ``R`` requests. Every rank must call it equally often.

        Args:
            features: ``R`` lengths for each history feature, whose events are oldest first, and
                for each target feature. A multi-valued feature has a length per item instead.
                The other pooled features have any one batch size. With ``inverse_indices``, the
                batch is flat rows, and rows with the same histories are encoded as one request.
            cross: The histories' cross features, likewise.
            time_gaps: The seconds from each event to its request. With several histories, a
                mapping from a feature of each history that needs them.
            cluster_sizes: In the same form, the number of original events that each event
                represents, as `cluster_history` gives. Target attention adds its logarithm to the
                score. Either all ranks pass it for a history, or none does.
            extra_rows: In evaluation, by name of a projected table, vectors that it lacks. For
                this call, the ID ``num_embeddings + k`` denotes vector ``k``.
        """
        return self.encode(features, cross, time_gaps, cluster_sizes, extra_rows)

    def encode(
        self,
        features: KeyedJaggedTensor,
        cross: KeyedJaggedTensor | None,
        time_gaps: EventValues,
        cluster_sizes: EventValues = None,
        extra_rows: Mapping[str, Tensor] | None = None,
    ) -> EncoderOutput:
        """`forward`, for presets that have another signature."""
        if (cross is None) == bool(self._cross_tables):
            raise ValueError("Pass cross features if, and only if, there are cross_embeddings.")
        self._check_layers()
        reader, lookup = self._reader, self._get_lookup()
        if extra_rows:
            self._check_extra_rows(extra_rows, lookup)
            reader = self._build_reader(self._roles, "error", extra_rows)
            lookup = replace(lookup, extra_rows=extra_rows)
        inputs = reader.read(features, cross, time_gaps, cluster_sizes)
        histories, layers = self._build_histories(inputs, lookup), self._attached
        # Without a gradient, the lookup that a search needs can serve the attention too.
        is_inference = not torch.is_grad_enabled() or is_exporting()
        if is_inference and any(layer.embeds_whole_history for layer, _ in layers.values()):
            result, histories = self._embed_histories(inputs, histories, lookup)
            selections = self._select_events(histories)
            tokens = [
                histories[index].embed_all()[1].take(selections[name].events)
                for name, (_, index) in layers.items()
            ]
        else:
            selections = self._select_events(histories)
            selected = [
                inputs.histories[index].items.take(selections[name].events)
                for name, (_, index) in layers.items()
            ]
            result = lookup.embed(inputs.targets, *selected, extra=inputs.extra)
            tokens = result.groups[1:]

        target = result.groups[0].to_dense()
        interests = {
            name: layer.attend_to_selection(target, items, selections[name], histories[index])
            for (name, (layer, index)), items in zip(layers.items(), tokens, strict=True)
        }
        target = torch.cat([target, *result.columns], dim=1) if result.columns else target
        retrieved = {name: selections[name] for name in layers if layers[name][0].is_search}
        output = EncoderOutput(target, interests, result.pooled, result.sequences, retrieved)
        return (
            output if inputs.regrouping is None else self._restore_rows(output, inputs.regrouping)
        )

    @torch.no_grad()
    def refresh_keys(self, catalogue: Iterable[KeyedJaggedTensor], *, freeze: bool = False) -> None:
        """Recomputes the key table of each `TWINLayer`. Call it on every rank.

        Args:
            catalogue: Batches of items, under the target features or else a history's features.
                Ranks may divide it in any way. An item that it omits is projected when needed.
            freeze: Whether evaluation then uses the cached keys, until the next training step.
                By passing it, the caller promises not to modify the item tables or the layers.
        """
        layers = [layer for layer, _ in self._attached.values() if layer.has_cache]
        if not layers:
            return
        lookup = self._get_lookup()
        for layer in layers:
            layer.reset_cache(freeze)
        for items in self._read_catalogue(catalogue):
            for layer in layers:
                layer.fill_cache(items, lookup)

    @torch.no_grad()
    def count_lookups(self, features: KeyedJaggedTensor) -> dict[str, float]:
        """Estimates a training step's IDs by table name, for a planner. It makes no lookup."""
        inputs, lookup = self._reader.read(features, None), self._get_lookup()
        counts: defaultdict[str, float] = defaultdict(float)

        def add_items(items: ItemIds, count: float) -> None:
            for table, column in zip(lookup.tables, items.columns, strict=True):
                counts[table.name] += count * len(column.values) / max(items.item_count, 1)

        add_items(inputs.targets, inputs.targets.item_count)
        histories = self._build_histories(inputs, lookup, has_cross=False)
        for layer, index in self._attached.values():
            item_count, own_tables = layer.count_lookups(histories[index])
            add_items(inputs.histories[index].items, item_count)
            counts |= own_tables
        for table in self._cross_tables:
            counts[table.name] = sum(history.event_count for history in histories)
        for name, column in inputs.extra.columns.items():
            counts[name] += len(column.values)
        for table, key in (pair for call in self._calls for pair in call.other_outputs.values()):
            counts[table.name] += len(inputs.extra.features[key].values)
        return dict(counts)

    def _build_reader(
        self, roles: FeatureRoles, out_of_range: OutOfRange, extra_rows: Mapping[str, Tensor]
    ) -> InputReader:
        tables = [
            replace(table, row_count=table.row_count + len(extra_rows.get(table.name, ())))
            for call in (*self._calls, *self._cross_calls)
            for table in call.tables
        ]
        other_keys = [key for call in self._calls for key in call.other_keys]
        return InputReader(roles, other_keys, FeatureReader(tables, out_of_range))

    def _check_extra_rows(self, extra_rows: Mapping[str, Tensor], lookup: Lookup) -> None:
        self.projections.check_extra_rows(extra_rows)
        # Such an ID has a meaning in this call only, so no cache may store it or receive it.
        layers = (layer for layer, _ in self._attached.values())
        uses_cache = any(layer.has_cache and not layer.embeds_whole_history for layer in layers)
        if self.training or (uses_cache and lookup.is_distributed):
            raise ValueError("extra_rows needs evaluation mode, and no frozen sharded key table.")
        if self._reader.feature_reader.out_of_range != "error":
            raise ValueError("extra_rows needs out_of_range='error'.")

    def _check_layers(self) -> None:
        attached = [layer for layer, _ in self._attached.values()]
        children = ((n, c) for n, c in self.named_children() if isinstance(c, SequenceLayer))
        for name, layer in (*self.layers.items(), *children):
            if not any(layer is other for other in attached):
                raise ValueError(
                    f"Layer {name!r} was added, replaced or wrapped after construction. Pass it to "
                    "the constructor, or first to `attach_layer`."
                )

    def _get_lookup(self) -> Lookup:
        # Built for each call, because sharding and quantization replace the collections.
        parameters = (next(layer.parameters()) for layer, _ in self._attached.values())
        dtype = next((parameter.dtype for parameter in parameters), None)
        collections = list_collections(self.item_embeddings)
        projections = self.projections.get_layers()
        return Lookup(collections, self._calls, self._roles.item_tables, dtype, projections)

    def _build_histories(
        self, inputs: EncoderInputs, lookup: Lookup, has_cross: bool = True
    ) -> list[History]:
        cross: Sequence[Tokens | None] = [None] * len(inputs.histories)
        if has_cross and self.cross_embeddings is not None and inputs.histories:
            collections = list_collections(self.cross_embeddings)
            cross_lookup = Lookup(collections, self._cross_calls, self._cross_tables, lookup.dtype)
            groups = (history.cross for history in inputs.histories)
            cross = cross_lookup.embed(*groups, has_many_repeats=True).groups
        return [
            History(
                history.offsets,
                inputs.candidate_offsets,
                history.items.item_count,
                tokens,
                history.time_gaps,
                HistoryIds(history.items, inputs.targets, lookup),
                cluster_sizes=history.cluster_sizes,
            )
            for history, tokens in zip(inputs.histories, cross, strict=True)
        ]

    def _embed_histories(
        self, inputs: EncoderInputs, histories: list[History], lookup: Lookup
    ) -> tuple[LookupResult, list[History]]:
        groups = inputs.targets, *(history.items for history in inputs.histories)
        result = lookup.embed(*groups, extra=inputs.extra, has_many_repeats=True)
        target, pairs = result.groups[0].to_dense(), zip(histories, result.groups[1:], strict=True)
        return result, [replace(history, vectors=(target, tokens)) for history, tokens in pairs]

    @torch.no_grad()
    def _select_events(self, histories: list[History]) -> dict[str, Selection]:
        return {name: layer.select(histories[i]) for name, (layer, i) in self._attached.items()}

    def _restore_rows(self, output: EncoderOutput, regrouping: Regrouping) -> EncoderOutput:
        order, selections = regrouping.candidate_indices, {}
        for name, (events, offsets) in output.selections.items():
            slots, offsets = jagged.take(offsets, order)
            original_events = regrouping.event_indices[self._attached[name][1]]
            selections[name] = Selection(original_events[events[slots]], offsets)
        interests = {name: vectors[order] for name, vectors in output.interests.items()}
        target = output.target[order]
        return EncoderOutput(target, interests, output.pooled, output.sequences, selections)

    def _read_catalogue(self, catalogue: Iterable[KeyedJaggedTensor]) -> Iterator[ItemIds]:
        """Yields equally many batches on every rank, adding empty ones where necessary."""
        device = next(next(iter(self._attached.values()))[0].parameters()).device
        group = next(filter(None, map(get_process_group, self.modules())), None)
        offsets = torch.zeros(1, dtype=torch.int64, device=device)
        is_bag = self._roles.targets.multi_valued[: len(self.item_dims)]
        empty = ItemIds([IdColumn(offsets[:0], offsets if flag else None) for flag in is_bag])
        batches = iter(catalogue)
        while True:
            batch = next(batches, None)
            active_ranks = torch.tensor(int(batch is not None), device=device)
            if group is not None:
                dist.all_reduce(active_ranks, group=group)
            if not active_ranks:
                return
            yield empty if batch is None else self._reader.read_items(batch.to(device))
