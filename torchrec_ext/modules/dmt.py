"""DMT (Gu et al., CIKM 2020): a Transformer for each kind of behaviour."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor

from torchrec_ext.modules.defaults import DMTDefaults
from torchrec_ext.modules.encoder import SequenceEncoder
from torchrec_ext.modules.features import OutOfRange
from torchrec_ext.modules.layers.dmt import DMTTransformer, Positions
from torchrec_ext.modules.layers.sizes import check_positive
from torchrec_ext.modules.ownership import Embeddings
from torchrec_ext.modules.sequence_layer import (
    History,
    LookupCount,
    Selection,
    SequenceLayer,
    select_latest,
)
from torchrec_ext.modules.tracing import trace_as_leaf
from torchrec_ext.ops import jagged
from torchrec_ext.ops.tokens import Tokens


class DMTLayer(SequenceLayer):
    """DMT's encoder-decoder Transformer for one behaviour.

    A token's width, ``output_dim``, is ``item_dim + sum(cross_dims)``.

    Args:
        item_dim: The total width of the item tables.
        heads: The number of attention heads.
        length: The number of latest events to read.
        window: The greatest age in seconds of an event that is read, if any. It needs time gaps.
        cross_dims: The width of each cross table.
        positions: "learned" or "sinusoidal".
        head_dim: By default a token's width over ``heads``, which must then be whole.
        ffn_dim: The feed-forward layers' hidden width. By default four times a token's.
        dropout: The probability of dropout on each sublayer's output.
        history: A feature of the behaviour to read, if the encoder has several histories.
        device: Where to build the parameters.

    Example::

        layer = DMTLayer(80, heads=4, length=50)
        embedded = embedding_collection(features)
        clicks = embedded["click"]
        interest = layer(embedded["target"].values(), clicks.values(), clicks.offsets())
    """

    def __init__(
        self,
        item_dim: int,
        heads: int = DMTDefaults.heads,
        length: int = DMTDefaults.length,
        window: float | None = None,
        *,
        cross_dims: Sequence[int] = (),
        positions: Positions = DMTDefaults.positions,
        head_dim: int | None = None,
        ffn_dim: int | None = None,
        dropout: float = DMTDefaults.dropout,
        history: str | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__(item_dim, cross_dims, history)
        check_positive(window=window)
        self.transformer = DMTTransformer(
            item_dim,
            sum(cross_dims),
            heads,
            length,
            positions=positions,
            head_dim=head_dim,
            ffn_dim=ffn_dim,
            dropout=dropout,
            device=device,
        )
        self.length, self.window, self.output_dim = length, window, self.transformer.output_dim

    def select(self, history: History) -> Selection:
        events, offsets = select_latest(history, self.length)
        if self.window is None:
            return Selection(events, offsets)
        if history.time_gaps is None:
            name = "The history" if self.history is None else repr(self.history)
            raise ValueError(f"{name} has a window, so it needs time_gaps.")
        kept = jagged.to_offsets(history.time_gaps.index_select(0, events) <= self.window)
        offsets = kept[offsets]
        slots = torch.arange(jagged.get_capacity(offsets, events.shape[0]), device=events.device)
        indices = torch.searchsorted(kept[1:], slots % offsets[-1].clamp(min=1), right=True)
        return Selection(events[indices.clamp(max=events.shape[0] - 1)], offsets)

    def attend(
        self,
        target: Tensor,
        events: Tokens,
        time_gaps: Tensor | None,
        offsets: Tensor,
        candidate_offsets: Tensor,
    ) -> Tensor:
        return self.transformer(target, events, offsets, candidate_offsets)

    def count_lookups(self, history: History) -> LookupCount:
        # An upper bound, because a planner's sample has no time gaps.
        return LookupCount(float(select_latest(history, self.length).offsets[-1]), {})


class DMTOutput(NamedTuple):
    """One row for each of the ``C`` candidates.

    Attributes:
        interest: ``[C, output_dim]``, the behaviours' interests, concatenated in their order.
        target: ``[C, target_dim]``, the candidates' embeddings, concatenated.
    """

    interest: Tensor
    target: Tensor


class DMT(SequenceEncoder):
    """A `SequenceEncoder` with a `DMTLayer` for each behaviour. `MMoE` is the paper's head.

    A behaviour is named by its feature in the first item table. ``output_dim`` is a token's width
    times the number of ``behaviours``.

    Args:
        item_embeddings: The collections. Each table has a target feature and a feature for each
            behaviour, with the behaviours in the same order.
        cross_embeddings: Collections for past events' outcomes, with no target feature.
        lengths: By behaviour, the number of latest events to read. By default 50.
        windows: By behaviour, the greatest age in seconds of an event that is read, if any.
        target_features: See `SequenceEncoder`, also for ``multi_valued`` and ``out_of_range``.
        options: The other arguments of `DMTLayer`, such as ``heads`` and ``positions``.

    Example::

        table = EmbeddingBagConfig(100_000, 80, "item", feature_names=["click", "cart", "target"])
        dmt = DMT(EmbeddingBagCollection([table]), lengths={"cart": 10})
        # One request, with three clicks, no carts and two candidates.
        items = KeyedJaggedTensor(
            table.feature_names, torch.tensor([7, 0, 9, 5, 8]), lengths=torch.tensor([3, 0, 2])
        )
        dmt(items).interest  # [2, 160]
    """

    def __init__(
        self,
        item_embeddings: Embeddings,
        cross_embeddings: Embeddings | None = None,
        *,
        lengths: Mapping[str, int] | None = None,
        windows: Mapping[str, float] | None = None,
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
        self.behaviours, lengths, windows = self.history_names, lengths or {}, windows or {}
        if not self.behaviours:
            raise ValueError("The tables have a target feature, but no behaviour.")
        for option, names in ("lengths", lengths), ("windows", windows):
            if unknown := set(names) - set(self.behaviours):
                raise ValueError(
                    f"`{option}` lists {sorted(unknown)}, but the behaviours are {self.behaviours}."
                )
        self.interests = nn.ModuleList()
        for name in self.behaviours:
            layer = DMTLayer(
                sum(self.item_dims),
                length=lengths.get(name, DMTDefaults.length),
                window=windows.get(name),
                cross_dims=self.cross_dims,
                history=name,
                device=self.get_dense_device(device),
                **options,
            )
            self.interests.append(self.attach_layer(name, layer))
        self.output_dim = len(self.behaviours) * layer.output_dim

    @trace_as_leaf
    def forward(  # type: ignore[override]
        self,
        items: KeyedJaggedTensor,
        cross: KeyedJaggedTensor | None = None,
        *,
        time_gaps: Mapping[str, Tensor] | None = None,
    ) -> DMTOutput:
        """Encodes a batch of requests. Only behaviours with a window need ``time_gaps``."""
        output = self.encode(items, cross, time_gaps)
        return DMTOutput(torch.cat(list(output.interests.values()), dim=1), output.target)
