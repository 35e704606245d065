"""AutoInt over the output of an ``EmbeddingBagCollection``."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.modules.embedding_modules import get_embedding_names_by_table

from torchrec_ext._torchrec_compat import get_embedding_module, get_sharded_configs
from torchrec_ext.modules.layers.autoint import AutoIntNetwork
from torchrec_ext.modules.layers.fields import FieldVectors, get_field_indices, join_fields


class AttentionMaps(NamedTuple):
    """``weights[row, layer, head, i, j]`` is how much ``fields[i]`` attends to ``fields[j]``."""

    fields: list[str]
    weights: Tensor


class AutoInt(nn.Module):
    """Self-attention among a collection's pooled features and numeric fields.

    The caller keeps the collection and makes the lookup, so it stays pipelined.

    Args:
        embeddings: The collection, of which only the features' names and widths are read, or a
            mapping from those names to their widths.
        numeric: Names of the numeric fields, each embedded as ``x · v``.
        features: The collection's features to use, all of one width. By default, all.
        options: Those of `AutoIntNetwork`, such as ``layers``, ``heads``, ``variant`` and ``mlp``.

    Attributes:
        features: Each feature's width, in the order in which the network reads them.
        output_dim: The width of what `forward` returns.

    Example::

        autoint = AutoInt(bags, numeric=["price"])
        logits = autoint(bags(batch.sparse_features), batch.dense_features)
    """

    def __init__(
        self,
        embeddings: nn.Module | Mapping[str, int],
        numeric: Sequence[str] = (),
        *,
        features: Sequence[str] | None = None,
        device: torch.device | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.features = _get_feature_widths(embeddings, features)
        if isinstance(numeric, (str, int)):
            raise ValueError(f"`numeric` takes a list of names; got {numeric!r}")
        self.fields = [*self.features, *numeric]
        if repeated := [name for name, count in Counter(self.fields).items() if count > 1]:
            raise ValueError(f"field names must be unique; got duplicates {repeated}")
        dim = next(iter(self.features.values()))
        self.v = nn.Parameter(torch.empty(len(numeric), dim, device=device)) if numeric else None
        self.network = AutoIntNetwork(len(self.fields), dim, device=device, **options)
        self.output_dim = self.network.output_dim
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initializes the numeric fields' vectors at the usual scale of embeddings."""
        if self.v is not None:
            nn.init.normal_(self.v, std=0.05)

    def forward(self, pooled: FieldVectors, numbers: Tensor | None = None) -> Tensor:
        """Returns ``[n, 1]`` logits, unless ``output_dim`` was set.

        Args:
            pooled: The collection's output, or a tensor of the features' vectors in order.
            numbers: ``[n, len(numeric)]``, already scaled.
        """
        return self.network(self._embed_fields(pooled, numbers))

    def attention(self, pooled: FieldVectors, numbers: Tensor | None = None) -> AttentionMaps:
        """Which fields interact, for the same arguments as `forward`."""
        return AttentionMaps(
            self.fields, self.network.attention(self._embed_fields(pooled, numbers))
        )

    def _embed_fields(self, pooled: FieldVectors, numbers: Tensor | None) -> Tensor:
        vectors = join_fields(pooled, self.features)
        return _append_numeric(vectors, numbers, self.v, self.fields[len(self.features) :])


@torch.fx.wrap
def _append_numeric(
    vectors: Tensor, numbers: Tensor | None, v: Tensor | None, names: list[str]
) -> Tensor:
    expected = vectors.shape[0], len(names)
    actual = (vectors.shape[0], 0) if numbers is None else numbers.shape
    if actual != expected:
        raise ValueError(
            f"numbers must be {list(expected)} for the numeric fields {names}; got {list(actual)}"
        )
    if numbers is None or v is None:
        return vectors
    return torch.cat([vectors, (numbers.to(v)[..., None] * v).flatten(1)], dim=1)


def _get_feature_widths(
    embeddings: nn.Module | Mapping[str, int], features: Sequence[str] | None
) -> dict[str, int]:
    widths = dict(embeddings) if isinstance(embeddings, Mapping) else _read_widths(embeddings)
    if features is not None:
        get_field_indices(features, widths, "features")
        widths = {name: widths[name] for name in features}
    if len(set(widths.values())) != 1:
        raise ValueError(f"AutoInt requires one or more features of one width; got {widths}")
    return widths


def _read_widths(embeddings: nn.Module) -> dict[str, int]:
    """The width of each key in the output of a bag collection."""
    collection = get_embedding_module(embeddings)
    if isinstance(collection, ShardedEmbeddingBagCollection):
        tables = get_sharded_configs(collection)
    elif hasattr(collection, "embedding_bag_configs"):
        tables = collection.embedding_bag_configs()
    else:
        raise ValueError(
            "embeddings must be an EmbeddingBagCollection or a mapping from names to widths; "
            f"got {type(embeddings).__name__}"
        )
    pairs = zip(tables, get_embedding_names_by_table(tables), strict=True)
    return {name: table.embedding_dim for table, names in pairs for name in names}
