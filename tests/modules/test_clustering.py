from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchrec_ext import cluster_history
from torchrec_ext.modules import clustering
from torchrec_ext.ops.jagged import get_segment_ids, to_offsets


def cluster_one_history(vectors, **options):
    return cluster_history(vectors, torch.tensor([0, len(vectors)]), **options)


@settings(max_examples=12)
@given(
    lengths=st.lists(st.integers(0, 300), max_size=4),
    item_count=st.sampled_from([1, 5, 1000]),
    max_cluster_size=st.sampled_from([1, 4, 20]),
    seed=st.integers(0, 9),
)
def test_clusters_partition_each_history_independently(lengths, item_count, max_cluster_size, seed):
    torch.manual_seed(seed)
    offsets = to_offsets(torch.tensor(lengths, dtype=torch.int64))
    vectors = torch.randn(item_count, 6)[torch.randint(item_count, (sum(lengths),))]
    groups = torch.randint(-1, 1, (sum(lengths),))
    options = {"max_cluster_size": max_cluster_size, "seed": seed}
    clusters = cluster_history(vectors, offsets, groups=groups, **options)

    assert clusters.assignments[clusters.indices].tolist() == list(range(len(clusters.sizes)))
    assert torch.equal(clusters.assignments.bincount(), clusters.sizes)
    assert (clusters.indices.diff() > 0).all()
    assert torch.equal(
        get_segment_ids(clusters.offsets)[clusters.assignments], get_segment_ids(offsets)
    )
    representatives = clusters.indices[clusters.assignments]
    assert torch.equal(groups[representatives], groups)
    is_large = clusters.sizes[clusters.assignments] > max_cluster_size
    assert torch.equal(vectors[representatives][is_large], vectors[is_large])
    for start, end in pairwise(offsets.tolist()):
        alone = cluster_one_history(vectors[start:end], groups=groups[start:end], **options)
        assert torch.equal(alone.indices[alone.assignments] + start, representatives[start:end])


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e30])
def test_clusters_follow_the_vectors_despite_an_outlier(scale):
    topics = torch.randint(10, (3000,))
    vectors = torch.randn(10, 16)[topics] + 0.1 * torch.randn(3000, 16)
    vectors[0] = 1e5
    clusters = cluster_one_history(vectors * scale)
    assert (topics[clusters.indices][clusters.assignments] == topics).float().mean() > 0.99
    assert 200 < len(clusters.sizes) < 450


def test_representative_is_nearest_to_the_centroid_and_means_are_per_cluster():
    vectors = torch.tensor([[0.0], [4.0], [10.0], [100.0], [103.0], [102.0]])
    clusters = cluster_one_history(vectors, max_cluster_size=3)
    assert clusters.indices.tolist() == [1, 5]
    assert clusters.compute_means(torch.tensor([1, 2, 6, 0, 0, 3])).tolist() == [3, 1]
    expected = torch.stack([vectors[:3].mean(0), vectors[3:].mean(0)])
    torch.testing.assert_close(clusters.compute_means(vectors), expected)


def test_result_depends_on_the_seed_and_not_on_chunking_or_autocast(monkeypatch):
    vectors = torch.randn(1000, 8)
    expected = cluster_one_history(vectors)
    assert not torch.equal(cluster_one_history(vectors, seed=1).assignments, expected.assignments)
    monkeypatch.setattr(clustering, "_CHUNK_ELEMENTS", 1000)
    with torch.autocast("cpu"):
        torch.testing.assert_close(cluster_one_history(vectors), expected)


def test_depth_is_bounded_when_each_split_separates_few_events(monkeypatch):
    monkeypatch.setattr(clustering, "_MAX_KMEANS_DEPTH", 2)
    clusters = cluster_one_history(4.0 ** torch.arange(60.0)[:, None], max_cluster_size=5)
    assert clusters.sizes.max() <= 5
    assert len(clusters.sizes) < 25


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vectors": torch.zeros(3)}, r"vectors must be floating-point \[N, width\]"),
        ({"vectors": torch.full((3, 2), torch.nan)}, "vectors has a value that is NaN"),
        ({"offsets": torch.tensor([0, 2])}, "offsets must be non-decreasing integers from 0 to 3"),
        ({"groups": torch.zeros(3)}, "groups must be 3 integers"),
        ({"max_cluster_size": 0}, "max_cluster_size"),
    ],
)
def test_invalid_input_is_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        cluster_history(**{"vectors": torch.zeros(3, 2), "offsets": torch.tensor([0, 3])} | options)
