import pytest
import torch

from tests.runs import build_tiny_config, train_tiny
from torchrec_ext.data.batches import Batches
from torchrec_ext.data.prepare import prepare
from torchrec_ext.models.ranker import Ranker
from torchrec_ext.training.trained_run import open_run


@pytest.mark.parametrize(
    "network",
    [
        "{mmoe: null}",
        "{adaf2m2: true, product: true}",
        "{mmoe: null, autoint: {mlp: [4], layers: 1}}",
    ],
)
def test_moving_an_offset_shifts_served_logits_and_keeps_the_loss(network):
    config = build_tiny_config("dmt", f"model={network}")
    store = prepare(config.data)
    ranker = Ranker(config, store.schema, torch.device("cpu")).eval()
    batch = next(Batches(store, "train", 32, bias=True).iterate()).batch
    logits, loss = ranker.predict(batch)[0], ranker(batch)
    ranker.move_offset_to_head(1.5)
    torch.testing.assert_close(ranker.predict(batch)[0], logits + 1.5)
    torch.testing.assert_close(ranker(batch), loss)


def test_excluding_the_bias_network_keeps_the_mean_score(tmp_path):
    train_tiny(tmp_path, "dmt", "model.interests={clicks: null, likes: null, shares: null}")
    with open_run(tmp_path, []) as (ranker, _, store, _), torch.no_grad():
        batch = next(Batches(store, "train", 10_000, bias=True).iterate()).batch
        logits, bias = ranker.predict(batch)[0], ranker.display(batch)
    served, trained = logits.sigmoid().mean(), (logits + bias).sigmoid().mean()
    torch.testing.assert_close(served, trained, rtol=0.03, atol=0)
