"""The owners' results must be enough to select what one search of the whole history selects."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchrec_ext.modules.key_table.distributed_search import get_owner_top_k
from torchrec_ext.ops.search import search


def select_events(scores, events, top_k):
    offsets = torch.tensor([0, len(events)]), torch.tensor([0, 1])
    (selected,) = search(torch.ones(1, scores.shape[1], 1), scores, events, *offsets, top_k)
    return events[selected[selected >= 0]]


def matches_single_search(scores, owners, top_k, owner_top_k):
    events = torch.arange(len(scores))
    results = [select_events(scores, events[owners == r], owner_top_k) for r in owners.unique()]
    actual = select_events(scores, torch.cat(results).sort().values, top_k)
    return torch.equal(actual, select_events(scores, events, top_k))


@settings(max_examples=300)
@given(st.integers(1, 6), st.integers(1, 16), st.integers(1, 3), st.integers(0, 2**32))
def test_owner_results_include_the_selection(heads, top_k, rank_count, seed):
    torch.manual_seed(seed)
    owners = torch.randint(rank_count, (150,))
    # Heads prefer different owners, and agree on the events of some owners only.
    preferences = torch.randint(3, (rank_count, heads))
    agreements = torch.randint(2, (rank_count, 1))
    noise = torch.rand(150, 1).where(agreements[owners] == 1, torch.rand(150, heads))
    scores = (preferences[owners] + noise).round(decimals=2)
    assert matches_single_search(scores, owners, top_k, get_owner_top_k(heads, top_k))


@pytest.mark.parametrize(("heads", "top_k"), [(3, 20), (4, 100), (8, 51)])
def test_bound_is_nearly_tight(heads, top_k):
    # Head 0 prefers owner 0, where all heads disagree. The others prefer owner 1, and agree there.
    blocks = torch.eye(heads + 1, heads)
    blocks[heads, 1:] = 1000
    scores = torch.kron(blocks, torch.arange(1.0, top_k + 1)[:, None])
    owners = torch.arange(len(scores)) // (heads * top_k)
    bound = get_owner_top_k(heads, top_k)
    assert matches_single_search(scores, owners, top_k, bound)
    assert not matches_single_search(scores, owners, top_k, bound - heads**2)
