from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.data.logs import log_rows, make_config
from torchrec_ext import Scorer
from torchrec_ext.config.run import Config
from torchrec_ext.data.batches import Batches
from torchrec_ext.data.prepare import prepare
from torchrec_ext.models.ranker import Ranker
from torchrec_ext.serving.export import export
from torchrec_ext.training.run import train

RATES = {"click": np.array([0.1, 0.2, 0.4]), "like": np.array([0.3, 0.2, 0.1])}


def test_served_scores_are_calibrated_after_down_sampling_and_weighting(tmp_path):
    generator, rows = np.random.default_rng(0), []
    for index, row in enumerate(log_rows(24_000)):
        labels = {task: int(generator.random() < r[index % 3]) for task, r in RATES.items()}
        # The log itself keeps half of the rows without a click, and its weights undo that.
        if labels["click"] or generator.random() < 0.5:
            rows.append(row | labels | {"item": f"i{index % 3}", "weight": 2 - labels["click"]})
    settings = {"features": {"item": {"item": {}}}, "histories": {}, "weight": "weight"}
    data = make_config(tmp_path, rows, tasks={task: task for task in RATES}, **settings)
    schedule = {"epochs": 1, "batch_size": 128, "lr": 0.02, "negative_rate": 0.25}
    train(Config(data=data, model={"mlp": {"hidden": []}}, train=schedule), tmp_path / "run")
    export(tmp_path / "run", tmp_path / "export")
    scores = Scorer.load(tmp_path / "export").score(None, None, ["i0", "i1", "i2"])
    for task, rates in RATES.items():
        np.testing.assert_allclose(scores[task], rates, rtol=0.2)


def test_a_weight_scales_every_term_of_its_rows_loss(tmp_path):
    data = make_config(tmp_path, log_rows(), histories={})
    config = Config(data=data, model={"adaf2m2": True}, train={"listwise": {"requests": 4}})
    store = prepare(data)
    ranker = Ranker(config, store.schema, torch.device("cpu"))
    batch = next(Batches(store, "train", 32, group_size=4).iterate()).batch

    def compute_loss(weights):
        torch.manual_seed(0)
        return ranker(replace(batch, weights=weights)).item()

    is_even = (batch.groups % 2 == 0).float()
    expected = compute_loss(None)
    assert compute_loss(3 * is_even) + compute_loss(3 - 3 * is_even) == pytest.approx(3 * expected)
    assert 0 < compute_loss(is_even) < expected
    assert compute_loss(0 * is_even) == 0
