import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchrec_ext.ops import cache_tags
from torchrec_ext.ops.distinct import find_distinct, fold_hash
from torchrec_ext.ops.jagged import to_offsets
from torchrec_ext.ops.pytorch import cache_tags as reference_tags
from torchrec_ext.ops.pytorch import distinct as reference
from torchrec_ext.ops.time_gaps import bucket_time_gaps


@given(st.sampled_from([0, 1, 50, 30_000]), st.sampled_from([1, 40, 50_000, 2**62]), st.booleans())
def test_distinct_matches_the_reference(count, values, is_signed):
    codes = torch.randint(-values * is_signed, values, (count,))
    first, inverse = find_distinct(codes)
    assert torch.equal(codes[first][inverse], codes)
    torch.testing.assert_close((first, inverse), reference.find_distinct(codes))


@given(st.lists(st.tuples(st.integers(0, 3), st.lists(st.integers(0, 3), max_size=3))))
def test_items_share_a_hash_only_if_they_are_equal(items):
    ids = torch.tensor([item for item, _ in items], dtype=torch.int64)
    values = torch.tensor([value for _, bag in items for value in bag], dtype=torch.int64)
    offsets = to_offsets(torch.tensor([len(bag) for _, bag in items], dtype=torch.int64))
    hashes = fold_hash(fold_hash(None, ids), values, offsets)
    assert torch.equal(hashes, reference.fold_hash(ids, values, offsets))
    assert torch.equal(fold_hash(hashes, ids), reference.fold_hash(hashes, ids, None))
    assert len(hashes.unique()) == len({(item, *sorted(bag)) for item, bag in items})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_each_tag_expires_once_per_period(dtype):
    rows, hashes = torch.arange(4000) + 13, torch.randint(-(2**62), 2**62, (4000,))
    table, tags = torch.zeros(4000, 24, dtype=dtype), cache_tags.make_tags(rows, hashes, 77)
    assert len(cache_tags.find_expired(table, rows, hashes, 0, 13)) == 4000
    table[:, -8:] = cache_tags.encode_tags(tags)
    assert len(cache_tags.find_expired(table, rows, hashes + 1, 77, 13)) == 4000
    assert torch.equal(cache_tags.read_tags(table), tags)
    for quarters in range(5):
        arguments = table, rows, hashes, 77 + quarters * cache_tags.TICKS_PER_PERIOD // 4, 13
        expired = cache_tags.find_expired(*arguments)
        assert torch.equal(expired, reference_tags.flag_expired(*arguments).nonzero().flatten())
        assert len(expired) == pytest.approx(1000 * quarters, abs=5 if quarters % 4 else 0)


def test_time_gaps_fall_into_powers_of_two():
    gaps = torch.tensor([0, 0.9, 1, 1.9, 2, 4, 7, 1e12])
    assert bucket_time_gaps(gaps).tolist() == [0, 0, 1, 1, 2, 3, 3, 31]


def test_swapping_an_id_with_a_bag_member_changes_the_hash():
    ids, tags, offsets = torch.tensor([3, 5]), torch.tensor([5, 7, 3, 7]), torch.tensor([0, 2, 4])
    assert len(fold_hash(fold_hash(None, ids), tags, offsets).unique()) == 2
