"""The benchmark's baselines do the same work as our modules."""

import pytest
import torch
from torchrec import KeyedJaggedTensor

from benchmarks.docs_tables import PAGE, update_tables
from benchmarks.workloads import AutoIntWorkload, BSTWorkload, DMTWorkload, TWINWorkload

CPU = torch.device("cpu")
SIZES = CPU, 1000, 6
WORKLOADS = {
    "twin": TWINWorkload(*SIZES, length=150, candidates=2, heads=1),
    "bst": BSTWorkload(*SIZES, length=20),
    "bst-pooled": BSTWorkload(*SIZES, length=20, readout="pooled"),
    "dmt": DMTWorkload(*SIZES),
    "autoint": AutoIntWorkload(*SIZES),
}


@pytest.mark.parametrize("workload", WORKLOADS.values(), ids=WORKLOADS)
def test_baseline_matches_our_module(workload):
    model = workload.build_model(CPU).eval()
    baseline = workload.build_baseline(model).eval()
    features, options = workload.draw_batch()
    actual = baseline(KeyedJaggedTensor(**features), **options)
    expected = model(KeyedJaggedTensor(**features), **options)[:2]
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def test_docs_table_is_updated_for_one_device():
    page, row = PAGE.read_text(), {"name": "dmt", "ours": 1.234, "baseline": 2468, "unit": "ms"}
    updated = update_tables(page, "cuda", [row | {"ratio": 2000}], "a card")
    changed = [
        new for old, new in zip(page.splitlines(), updated.splitlines(), strict=True) if old != new
    ]
    assert changed[0] == "Measured on a card."
    assert [line.split(" | ", 2)[2] for line in changed[1:]] == ["1.23 ms | 2,470 ms | 2,000× |"]
