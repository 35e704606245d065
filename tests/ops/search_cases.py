"""Inputs for the search. Their values are small integers, so scores are exact and often tie."""

import torch
from hypothesis import strategies as st

from torchrec_ext.ops.jagged import to_offsets


def make_case(lengths, candidates, heads=4, head_dim=16, top_k=100, *, items=500, max_value=8,
              dtype=torch.float32, bias=True, extra_columns=0, extra_rows=None,
              seed=0):  # fmt: skip
    generator = torch.Generator().manual_seed(seed)

    def integers(*shape):
        return torch.randint(-max_value, max_value + 1, shape, generator=generator).float()

    case = {
        "queries": integers(sum(candidates), heads, head_dim),
        "keys": integers(items, heads * head_dim + extra_columns).to(dtype),
        "key_rows": torch.randint(items, (sum(lengths),), generator=generator),
        "history_offsets": to_offsets(torch.tensor(lengths, dtype=torch.int64)),
        "candidate_offsets": to_offsets(torch.tensor(candidates, dtype=torch.int64)),
        "top_k": top_k,
    }
    if bias:
        case["bias"] = integers(7, heads)
        case["bias_rows"] = torch.randint(7, (sum(lengths),), generator=generator)
    if extra_rows is not None:
        split = max(items - extra_rows, 0)
        case["extra_keys"] = case["keys"][split:, : heads * head_dim].float()
        case["keys"] = case["keys"][:split]
    return case


@st.composite
def draw_case(draw, max_length=700, max_candidates=20, max_top_k=40):
    lengths = draw(st.lists(st.integers(0, 6) | st.integers(0, max_length), max_size=4))
    return make_case(
        lengths,
        [draw(st.integers(0, 2) | st.integers(0, max_candidates)) for _ in lengths],
        heads=draw(st.integers(1, 5)),
        head_dim=draw(st.sampled_from([1, 3, 8, 16, 21])),
        top_k=draw(st.integers(1, max_top_k)),
        items=draw(st.sampled_from([1, 5, 500])),
        max_value=draw(st.sampled_from([0, 1, 8])),
        dtype=draw(st.sampled_from([torch.float32, torch.float16, torch.bfloat16])),
        bias=draw(st.booleans()),
        extra_columns=draw(st.sampled_from([0, 8])),
        extra_rows=draw(st.sampled_from([None, 0, 3, 500])),
        seed=draw(st.integers(0, 1000)),
    )
