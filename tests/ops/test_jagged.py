from unittest import mock

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from torchrec_ext.ops import jagged


@given(st.lists(st.integers(0, 6), max_size=5), st.integers(0, 4), st.integers(0, 3))
@example(lengths=[0, 0], count=2, padding=3)
def test_static_shapes_match_exact_ones_and_padding_repeats_indices(lengths, count, padding):
    offsets = jagged.to_offsets(torch.tensor(lengths, dtype=torch.int64))
    value_count = sum(lengths) + padding * bool(lengths)
    segments = torch.arange(sum(lengths)).split(lengths) if lengths else []
    expected = [index for segment in segments for index in segment.tolist()[::-1][:count][::-1]]
    exact, exact_offsets = jagged.take_last(offsets, count, value_count)
    assert exact.tolist() == expected
    with mock.patch.object(jagged, "is_host_readable", return_value=False):
        padded, padded_offsets = jagged.take_last(offsets, count, value_count)
        get_segment_ids = jagged.get_segment_ids(offsets, value_count)
    assert len(expected) <= len(padded) <= min(value_count * 9 / 8, len(lengths) * count)
    assert padded[: len(expected)].tolist() == expected
    assert set(padded.tolist()) <= set(expected or [0])
    assert torch.equal(padded_offsets, exact_offsets)
    assert torch.equal(get_segment_ids[: sum(lengths)], jagged.get_segment_ids(offsets))
    assert (get_segment_ids[sum(lengths) :] == len(lengths) - 1).all()


def test_similar_batches_get_equal_shapes():
    offsets = torch.empty(4097, dtype=torch.int64, device="meta")
    sizes = {len(jagged.take_last(offsets, 50, count)[0]) for count in range(54_000, 61_000, 500)}
    assert sizes == {57_344, 61_440}


def test_capacity_is_exact_on_cpu_and_the_bound_elsewhere():
    offsets = torch.tensor([0, 2, 5])
    assert jagged.get_capacity(offsets, 9) == 5
    assert jagged.get_capacity(offsets.to("meta"), 9) == 9
    with pytest.raises(ValueError, match="exceeds the bound 4"):
        jagged.get_capacity(offsets, 4)
