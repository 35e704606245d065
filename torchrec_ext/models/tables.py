"""A ranker's embedding collections, built from a schema."""

from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Any

import torch
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    PoolingType,
)

from torchrec_ext.batch import Categorical, get_sequence_key

# Near zero, a product's strongest directions grow first, before it can fit label noise.
_PRODUCT_INIT_BOUND = 0.01
_PROJECTION_INIT_STD = 0.5


def sort_by_width(features: Sequence[Categorical]) -> list[Categorical]:
    """Returns the features in the order of `build_sequence_collections`' tables."""
    return sorted(features, key=_get_collection_key)


def _get_collection_key(feature: Categorical) -> tuple[int, int]:
    # Frozen tables have collections of their own, whose lookups need no backward pass.
    return (feature.vector_length, 0) if feature.vector_length else (0, -feature.dim)


def build_sequence_collections(
    features: Sequence[Categorical],
    sequences: Sequence[str],
    device: torch.device,
    product_fields: Collection[str] = (),
) -> list[EmbeddingCollection]:
    """Builds a collection per width. Its row-wise traffic doesn't grow with the world size."""

    def build_table_config(feature: Categorical) -> EmbeddingConfig:
        keys = [get_sequence_key(sequence, feature.name) for sequence in sequences]
        return EmbeddingConfig(**_get_table_options(feature, product_fields), feature_names=keys)

    return [
        EmbeddingCollection(list(map(build_table_config, group)), device).requires_grad_(
            not vector_length
        )
        for (vector_length, _), group in groupby(sort_by_width(features), _get_collection_key)
    ]


def build_projections(features: Sequence[Categorical]) -> dict[str, torch.nn.Linear]:
    """Builds a projection for the table of each vector feature, by table name."""
    projections = {}
    for feature in (feature for feature in features if feature.vector_length):
        layer = torch.nn.Linear(feature.vector_length, feature.dim, bias=False)
        # The rows have unit norm, so this is the output's scale for any `vector_length`.
        torch.nn.init.normal_(layer.weight, std=_PROJECTION_INIT_STD)
        projections[get_table_name(feature.name)] = layer
    return projections


def build_pooled_collection(
    features: Sequence[Categorical], device: torch.device, product_fields: Collection[str] = ()
) -> EmbeddingBagCollection:
    """Builds one mean-pooled table for each feature."""
    tables = [
        EmbeddingBagConfig(
            **_get_table_options(feature, product_fields),
            feature_names=[feature.name],
            pooling=PoolingType.MEAN if feature.multi_valued else PoolingType.SUM,
        )
        for feature in features
    ]
    return EmbeddingBagCollection(tables, device=device)


def _get_table_options(feature: Categorical, product_fields: Collection[str]) -> dict[str, Any]:
    # A small table's rows are updated often, and start large so that attention distinguishes them
    # from the first step. A large table's rows start near zero, as many are rarely updated.
    bound = min(
        4 / feature.rows**0.5, _PRODUCT_INIT_BOUND if feature.name in product_fields else 1.0
    )
    return {
        "name": get_table_name(feature.name),
        "num_embeddings": feature.rows,
        "embedding_dim": feature.vector_length or feature.dim,
        "weight_init_min": -bound,
        "weight_init_max": bound,
    }


def get_table_name(feature: str) -> str:
    """Returns the feature's name, with a suffix if it is a module attribute such as "type"."""
    return f"{feature}_" if hasattr(torch.nn.ModuleDict(), feature) else feature
