"""Meta tensors have no values, so any read of the device raises."""

from unittest import mock

import pytest
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

from tests.modules.shared_tables import (
    ITEM_DIM,
    build_collection,
    build_encoder,
    compute_loss,
    draw_requests,
    encode,
)
from torchrec_ext import BST, DMT, TWIN
from torchrec_ext.ops import cache_tags

META = torch.device("meta")
PRESETS = {
    "twin": (TWIN, {"keys": "fresh", "recent": 5}),
    "bst": (BST, {}),
    "bst-pooled": (BST, {"readout": "pooled"}),
    "bst-deep": (BST, {"blocks": 2}),
    "dmt": (DMT, {"windows": {"history_item": 60}}),
}


def build_preset(preset, **options):
    def build_tables(row_counts, prefixes):
        tables = [
            EmbeddingBagConfig(rows, 8, name, feature_names=[f"{p}_{name}" for p in prefixes])
            for name, rows in row_counts.items()
        ]
        return EmbeddingBagCollection(tables, device=META)

    items = build_tables({"item": 1000, "topic": 5}, ["history", "target"])
    return preset(items, build_tables({"watch": 4}, ["history"]), device=META, **options)


def run_step(module):
    def build_features(counts):
        values, lengths = (
            torch.empty(n, dtype=torch.int64, device=META)
            for n in (sum(counts.values()), 3 * len(counts))
        )
        return KeyedJaggedTensor(
            list(counts), values, lengths=lengths, length_per_key=list(counts.values())
        )

    counts = {"history_item": 400, "history_topic": 400, "target_item": 7, "target_topic": 7}
    time_gaps = {"history_item": torch.empty(400, device=META)}
    output = module.encode(
        build_features(counts), build_features({"history_watch": 400}), time_gaps
    )
    compute_loss({"target": output.target, **output.interests}).backward()
    assert all(parameter.grad.is_meta for parameter in module.parameters())


@pytest.mark.parametrize(("preset", "options"), PRESETS.values(), ids=PRESETS)
def test_preset_trains_without_device_reads(preset, options):
    run_step(build_preset(preset, **options))


def test_key_table_reads_only_the_number_of_expired_keys():
    twin, expired = build_preset(TWIN), torch.empty(13, dtype=torch.int64, device=META)
    twin.long_term._step = 1  # Every 32nd step, the first included, also measures the hit rate.
    with mock.patch.object(cache_tags, "find_expired", return_value=expired) as find_expired:
        run_step(twin)
    assert find_expired.call_count == 1


@pytest.mark.parametrize("kind", ["bag", "sequence"])
def test_encoder_trains_without_device_reads(kind):
    with META:
        encoder = build_encoder(build_collection(kind, META), keys="fresh")
    outputs = encode(encoder, draw_requests(), META)
    compute_loss(outputs).backward()
    assert outputs["long"].shape == (6, ITEM_DIM)
    assert all(parameter.grad.is_meta for parameter in encoder.parameters())
