"""Projected tables in `SequenceEncoder`, and rows that such a table lacks."""

import pytest
import torch
from torch import nn
from torchrec import EmbeddingCollection, EmbeddingConfig, KeyedJaggedTensor

from torchrec_ext import SequenceEncoder, TWINLayer


def build_encoder(vectors, projected_width=12, **options):
    torch.manual_seed(0)
    layer, projection = TWINLayer(8, heads=2, top_k=2, **options), nn.Linear(projected_width, 4)
    collections = [
        EmbeddingCollection([EmbeddingConfig(*shape, name, feature_names=[name, f"target_{name}"])])
        for name, shape in {"item": (3, 4), "vector": vectors.shape}.items()
    ]
    collections[1].requires_grad_(False).embeddings["vector"].weight.copy_(vectors)
    return SequenceEncoder(collections, {"twin": layer}, projections={"vector": projection})


def build_features(history=(0, 6, 7, 5), targets=(7, 1)):
    return KeyedJaggedTensor(
        ["item", "vector", "target_item", "target_vector"],
        torch.tensor([0, 1, 1, 2, *history, 1, 2, *targets]),
        lengths=torch.tensor([4, 4, 2, 2]),
    )


def test_projection_is_applied_and_trained():
    vectors = torch.randn(8, 12)
    encoder = build_encoder(vectors)
    output, projection = encoder(build_features()), encoder.projections["vector"]
    torch.testing.assert_close(output.target[:, 4:], projection(vectors[[7, 1]]))
    output.interests["twin"].sum().backward()
    assert projection.weight.grad.any()


@pytest.mark.parametrize("freeze", [False, True])
def test_extra_rows_equal_rows_of_a_larger_table(freeze):
    vectors = torch.randn(8, 12)
    encoder = build_encoder(vectors[:6], key_dtype=torch.float32).eval()
    encoder.refresh_keys([build_features(targets=(5, 1), history=(0, 0, 0, 0))], freeze=freeze)
    with torch.no_grad():
        actual = encoder(build_features(), extra_rows={"vector": vectors[6:]})
        expected = build_encoder(vectors).eval()(build_features())
    torch.testing.assert_close(actual[:2], expected[:2])


def test_invalid_projections_and_extra_rows_are_rejected():
    vectors = torch.randn(6, 12)
    with pytest.raises(ValueError, match="in_features=8"):
        build_encoder(vectors, projected_width=8)
    encoder = build_encoder(vectors)
    with pytest.raises(ValueError, match="evaluation mode"):
        encoder(build_features(), extra_rows={"vector": vectors})
    for extra_rows, message in [
        ({"item": vectors}, "not a projected table"),
        ({"vector": vectors[:, :4]}, r"shape \[n, 12\]"),
        ({"vector": vectors[:1]}, "has ID 7"),
    ]:
        with pytest.raises(ValueError, match=message):
            encoder.eval()(build_features(), extra_rows=extra_rows)
