"""BST (Chen et al., 2019): a Transformer over the latest events and the candidate."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor

from torchrec_ext.modules.defaults import BSTDefaults
from torchrec_ext.modules.encoder import SequenceEncoder
from torchrec_ext.modules.features import OutOfRange
from torchrec_ext.modules.layers.bst import BSTTransformer, Readout
from torchrec_ext.modules.layers.sizes import check_positive
from torchrec_ext.modules.ownership import Embeddings
from torchrec_ext.modules.sequence_layer import History, Selection, SequenceLayer, select_latest
from torchrec_ext.modules.tracing import trace_as_leaf
from torchrec_ext.ops.tokens import Tokens


class BSTLayer(SequenceLayer):
    """The Behavior Sequence Transformer. It needs the events' time gaps.

    A token's width, ``output_dim``, is ``item_dim + sum(cross_dims) + position_dim``.

    Args:
        item_dim: The total width of the item tables.
        heads: The number of attention heads.
        length: The number of latest events to read.
        cross_dims: The width of each cross table.
        blocks: The number of Transformer blocks.
        readout: "target" reads the candidate's row, and "pooled" the mean of all rows.
        position_dim: The width of a time gap's embedding.
        head_dim: By default a token's width over ``heads``, which must then be whole.
        ffn_dim: The feed-forward layers' hidden width. By default four times a token's.
        dropout: The probability of dropout on each sublayer's output.
        max_candidates: An upper bound on a request's candidates. With the pooled readout or
            several blocks, each candidate has its own copy of the events, and on a GPU the bound
            reduces how many rows are allocated for those.
        history: A feature of the history to read, if the encoder has several histories.
        device: Where to build the parameters.

    Example::

        layer = BSTLayer(56, heads=8, length=20)
        embedded = embedding_collection(features)
        target, history = embedded["target"].values(), embedded["history"]
        interest = layer(target, history.values(), history.offsets(), time_gaps=time_gaps)
    """

    def __init__(
        self,
        item_dim: int,
        heads: int = BSTDefaults.heads,
        length: int = BSTDefaults.length,
        *,
        cross_dims: Sequence[int] = (),
        blocks: int = BSTDefaults.blocks,
        readout: Readout = BSTDefaults.readout,
        position_dim: int = BSTDefaults.position_dim,
        head_dim: int | None = None,
        ffn_dim: int | None = None,
        dropout: float = BSTDefaults.dropout,
        max_candidates: int | None = None,
        history: str | None = None,
        device: torch.device | None = None,
    ) -> None:
        super().__init__(item_dim, cross_dims, history)
        check_positive(length=length, max_candidates=max_candidates)
        self.transformer = BSTTransformer(
            item_dim,
            sum(cross_dims),
            heads,
            blocks=blocks,
            readout=readout,
            position_dim=position_dim,
            head_dim=head_dim,
            ffn_dim=ffn_dim,
            dropout=dropout,
            device=device,
        )
        self.length, self.max_candidates = length, max_candidates
        self.output_dim = self.transformer.output_dim

    def select(self, history: History) -> Selection:
        return select_latest(history, self.length)

    def attend(
        self,
        target: Tensor,
        events: Tokens,
        time_gaps: Tensor | None,
        offsets: Tensor,
        candidate_offsets: Tensor,
    ) -> Tensor:
        if time_gaps is None:
            raise ValueError("BST's positions need time_gaps.")
        bounds = {"max_length": self.length, "max_candidates": self.max_candidates}
        return self.transformer(target, events, time_gaps, offsets, candidate_offsets, **bounds)


class BSTOutput(NamedTuple):
    """One row for each of the ``C`` candidates.

    Attributes:
        interest: ``[C, output_dim]``, the Transformer's readout.
        target: ``[C, target_dim]``, the candidates' embeddings, concatenated.
    """

    interest: Tensor
    target: Tensor


class BST(SequenceEncoder):
    """A `SequenceEncoder` with one `BSTLayer`, for collections that serve only BST.

    Args:
        item_embeddings: The collections. Each table has a history feature and a target feature.
        cross_embeddings: Collections for past events' outcomes, with a history feature only.
        target_features: See `SequenceEncoder`, also for ``multi_valued`` and ``out_of_range``.
        options: The arguments of `BSTLayer`, such as ``heads`` and ``length``.

    Example::

        bst = BST(EmbeddingBagCollection([
            EmbeddingBagConfig(100_000, 56, "item", feature_names=["clicked", "target"]),
        ]))
        # One request, with three clicks and two candidates.
        items = KeyedJaggedTensor(
            ["clicked", "target"], torch.tensor([7, 0, 9, 5, 8]), lengths=torch.tensor([3, 2])
        )
        bst(items, time_gaps=torch.tensor([86_400, 600, 5])).interest  # [2, 64]
    """

    def __init__(
        self,
        item_embeddings: Embeddings,
        cross_embeddings: Embeddings | None = None,
        *,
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
        device = self.get_dense_device(device)
        layer = BSTLayer(sum(self.item_dims), cross_dims=self.cross_dims, device=device, **options)
        self.interest, self.output_dim = self.attach_layer("interest", layer), layer.output_dim

    @trace_as_leaf
    def forward(  # type: ignore[override]
        self, items: KeyedJaggedTensor, cross: KeyedJaggedTensor | None = None, *, time_gaps: Tensor
    ) -> BSTOutput:
        """Encodes a batch of requests. See `SequenceEncoder.forward` for the arguments."""
        output = self.encode(items, cross, time_gaps)
        return BSTOutput(output.interests["interest"], output.target)
