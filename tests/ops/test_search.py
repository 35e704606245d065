import pytest
import torch
from hypothesis import given, settings

from tests.ops.search_cases import draw_case, make_case
from torchrec_ext.ops.pytorch.search_padded import search_padded
from torchrec_ext.ops.search import search


@pytest.mark.parametrize("backend", ["reference", "numba"])
def test_rankings_merge_round_robin_and_later_event_wins_ties(backend):
    # Head 0 ranks the events 0, 1, 4, 3, 2 and head 1 ranks them 0, 3, 2, 4, 1.
    keys = torch.tensor([[9.0, 9], [8, 0], [1, 5], [1, 5], [1, 1]])
    offsets = torch.tensor([0, 5]), torch.tensor([0, 1])

    def select_top(k):
        return search(torch.ones(1, 2, 1), keys, torch.arange(5), *offsets, k, backend=backend)

    assert select_top(2).tolist() == [[0, 1]]
    assert select_top(3).tolist() == [[0, 1, 3]]
    assert select_top(4).tolist() == [[0, 1, 3, 4]]
    assert select_top(7).tolist() == [[0, 1, 2, 3, 4, -1, -1]]


@settings(max_examples=150)
@given(draw_case())
def test_numba_matches_the_reference(case):
    assert torch.equal(search(**case), search(**case, backend="reference"))


@pytest.mark.parametrize(("items", "heads", "top_k"), [(50_000, 4, 100), (3, 18, 1024)])
@pytest.mark.slow
def test_history_of_100_000_events(items, heads, top_k):
    case = make_case([100_000, 0, 101], [5, 1, 2], heads, 4, top_k, items=items)
    assert torch.equal(search(**case), search(**case, backend="reference"))


def run_padded_search(**case):
    return search_padded(**dict.fromkeys(["bias", "bias_rows", "extra_keys"]) | case)


@pytest.mark.parametrize("run_search", [search, run_padded_search])
def test_non_finite_scores_have_fixed_rank(run_search):
    case = make_case([400], [3], head_dim=1, top_k=30, items=20, bias=False)
    case["keys"][:18] = torch.nan
    case["keys"][18] = torch.inf
    assert torch.equal(run_search(**case), search(**case, backend="reference"))


def test_cpu_kernel_preserves_thread_count():
    before = torch.get_num_threads()
    search(**make_case([300], [1]))
    assert torch.get_num_threads() == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key_rows": torch.full((300,), 500)}, "out of range"),
        ({"bias_rows": torch.full((300,), -1)}, "out of range"),
        ({"history_offsets": torch.tensor([0, 301])}, "history_offsets"),
        ({"candidate_offsets": torch.tensor([0, 2])}, "candidate_offsets"),
        ({"keys": torch.zeros(500, 63)}, "heads \\* head_dim"),
        ({"top_k": 0}, "top_k"),
        ({"backend": "fast"}, "Unknown search backend"),
    ],
)
def test_invalid_arguments_are_rejected_by_name(change, message):
    with pytest.raises(ValueError, match=message):
        search(**make_case([300], [1]) | change)


def test_compiles_without_a_graph_break():
    case = make_case([300, 20], [2, 1])
    compiled = torch.compile(search, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(**case), search(**case))


def test_ranking_depth_adapts_between_candidates():
    queries, keys = torch.randn(12, 4, 8), torch.randn(900, 8).repeat(1, 4)
    queries[1::3] = queries[1::3, :1]
    inputs = queries, keys, torch.arange(900), torch.tensor([0, 900]), torch.tensor([0, 12]), 100
    assert torch.equal(search(*inputs), search(*inputs, backend="reference"))


def test_extra_keys_are_the_rows_after_the_keys():
    expected = search(**make_case([300, 50], [2, 1], top_k=9), backend="reference")
    for backend in "reference", "numba", "torch":
        case = make_case([300, 50], [2, 1], top_k=9, extra_rows=200)
        assert torch.equal(search(**case, backend=backend), expected)


@given(draw_case(max_length=900))
def test_padded_search_matches_the_reference(case):
    assert torch.equal(run_padded_search(**case), search(**case, backend="reference"))
