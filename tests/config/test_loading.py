from pathlib import Path

import pytest

from tests.runs import CONFIGS, build_tiny_config
from torchrec_ext.config.loading import dump_config, load_config
from torchrec_ext.errors import UserError
from torchrec_ext.training.assembly import check_model

SHIPPED = sorted(str(path.relative_to(CONFIGS)) for path in CONFIGS.glob("*/*.yaml"))


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_config_builds_its_model_and_round_trips(name, tmp_path):
    config = load_config(CONFIGS / name)
    check_model(config)
    (tmp_path / "config.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "config.yaml") == config


def test_overrides_set_add_and_remove():
    config = build_tiny_config(
        "twin",
        "train.lr=1e-2",
        "model.adaf2m2=true",
        "model.interests.recent=null",
        "model.interests.twin.kind=sim_soft",
    )
    assert (config.train.lr, config.train.batch_size, config.model.adaf2m2.k) == (0.01, 256, 1)
    assert {name: part.kind for name, part in config.model.interests.items()} == {
        "twin": "sim_soft"
    }


def test_paths_are_relative_to_the_file_or_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "configs").mkdir()
    path = tmp_path / "configs" / "mine.yaml"
    path.write_text(f"extends: {CONFIGS}/simulator/twin.yaml\ndata: {{root: logs}}")
    monkeypatch.chdir(tmp_path)
    assert load_config(path).data.root == tmp_path / "configs" / "logs"
    assert load_config(path, ["data.root=a: #b"]).data.root == tmp_path / "a: #b"
    assert load_config(Path("configs/simulator/demo.yaml")).train.epochs == 1


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=2", r"train\.epoch: unknown key\. Did you mean epochs\?"),
        ("model.interests.twin.topk=2", r"model\.interests\.twin\.topk: unknown key.*top_k"),
        ("train.epochs=0", r"train\.epochs: .*greater than 0"),
        ("model.mlp.hidden=[1000000]", r"model\.mlp\.hidden.*less than or equal to 65536"),
        ("data.features.dim=10", r"data\.features\.dim: .*multiple of 4"),
        ("train.epochs", "KEY=VALUE"),
        ("train.epochs=[", "not valid YAML"),
        ("model.interests.twin.history=clicks", r"must be one of data\.histories"),
        ("model.interests.sim={kind: sim_hard, category: hue}", "single-valued item feature"),
        (
            "model.interests.sim={kind: sim_hard}",
            r"model\.interests\.sim\.category: Field required",
        ),
        ("model.task_weights.buy=1", "which are not tasks"),
        ("model.towers=true", "take no interests"),
        ("model.interests.bst={kind: bst, heads: 7}", "heads"),
        ("model.adaf2m2.id_fields=[author]", "author"),
        ("sharding.video.sharding=row_wise", r"sharding names \['video'\]"),
    ],
)
def test_invalid_setting_is_named_without_reading_data(override, message):
    with pytest.raises(UserError, match=message):
        check_model(build_tiny_config("twin", override))


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "Can't read"), ("- a", "must map sections"), ("extends: c.yaml", "extends itself")],
)
def test_invalid_file_is_named(text, message, tmp_path):
    if text:
        (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "c.yaml")
