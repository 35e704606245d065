import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from tests.config_generator.shop import init_shop, shop
from tests.runs import read_metrics
from torchrec_ext import Scorer
from torchrec_ext.config.loading import dump_config, load_config
from torchrec_ext.errors import UserError
from torchrec_ext.serving.export import export
from torchrec_ext.training.run import train


@pytest.mark.parametrize(
    ("model", "adaf2m2", "labels"),
    [
        ("twin", False, ["bought?"]),
        pytest.param("bst", True, ["bought?"], marks=pytest.mark.slow),
        pytest.param("dmt", False, ["bought?", "rated.5"], marks=pytest.mark.slow),
        pytest.param("autoint", True, ["bought?", "rated.5"], marks=pytest.mark.slow),
    ],
)
def test_generated_config_trains_and_serves(tmp_path, model, adaf2m2, labels):
    train(init_shop(tmp_path, model=model, adaf2m2=adaf2m2, labels=labels), tmp_path / "run")
    results = read_metrics(tmp_path / "run")["test"]
    assert list(results) == labels
    # Knowing each shopper's aisle gives about 0.84.
    assert results["bought?"]["auc"] > 0.78

    export(tmp_path / "run", tmp_path / "export")
    scorer, log = Scorer.load(tmp_path / "export"), pa.table(shop()[0])
    products = [f"p{number}" for number in range(120)]
    for shopper in range(4):
        user = f"{shopper:05}"
        history = log.filter(pc.field("Shopper ID") == user)
        scores = scorer.score(user, history, products, time="2024-03-21", context={"device": "web"})
        assert scores["bought?"].reshape(30, 4).mean(0).argmax() == shopper


def test_label_copy_is_harmless_as_an_outcome(tmp_path):
    labels = np.random.default_rng(1).integers(2, size=3000)
    log = shop()[0] | {"bought?": labels, "copy": labels}
    overrides = ["data.split.test=0.3", "train={epochs: 2, validations_per_epoch: 1}"]
    config = init_shop(tmp_path, log, overrides=overrides)
    train(config, tmp_path / "run")
    assert "copy" in config.data.features.outcome
    assert 0.42 <= read_metrics(tmp_path / "run")["test"]["bought?"]["auc"] <= 0.58


def test_train_rejects_a_leaking_feature_only_in_a_new_run(tmp_path):
    log = shop(600)[0]
    init_shop(tmp_path, log | {"copy": log["bought?"]}, model="autoint")
    overrides = ["data.features.context.copy={}", "train={epochs: 1, validations_per_epoch: 1}"]
    config = load_config(tmp_path / "shop.yaml", overrides)
    with pytest.raises(UserError, match="column 'copy' leaks a label"):
        train(config, tmp_path / "run")

    allowed = load_config(tmp_path / "shop.yaml", [*overrides, "data.allow_leakage=copy"])
    train(allowed, tmp_path / "run")
    # A run from before the screen existed has no such setting.
    (tmp_path / "run" / "config.yaml").write_text(dump_config(config))
    train(config, tmp_path / "run", resume=True)
    export(tmp_path / "run", tmp_path / "export")
    assert Scorer.load(tmp_path / "export")
