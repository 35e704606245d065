from functools import reduce

import pytest

from tests.runs import build_tiny_config
from torchrec_ext.config.loading import load_config
from torchrec_ext.config.stored import LEGACY_VALUES, inherit_added_settings
from torchrec_ext.config.yaml_format import format_yaml


def get_added_settings(config):
    settings = config.model_dump(mode="json")
    return {key: reduce(dict.get, key.split("."), settings) for key in LEGACY_VALUES}


@pytest.fixture
def old_config_path(tmp_path):
    settings = build_tiny_config("twin").model_dump(mode="json")
    for *parents, name in (key.split(".") for key in LEGACY_VALUES):
        del reduce(dict.get, parents, settings)[name]
    (tmp_path / "config.yaml").write_text(format_yaml(settings))
    return tmp_path / "config.yaml"


@pytest.mark.parametrize("manifest", ["run.json", "export.json"])
def test_only_a_stored_config_gets_legacy_values(old_config_path, manifest):
    defaults = get_added_settings(load_config(old_config_path))
    assert all(defaults[key] != value for key, value in LEGACY_VALUES.items())
    old_config_path.with_name(manifest).touch()
    assert get_added_settings(load_config(old_config_path)) == LEGACY_VALUES


def test_resumed_config_inherits_only_the_settings_that_it_omits(old_config_path):
    omitting = load_config(old_config_path)
    explicit = load_config(old_config_path, ["train.center_bias=true"])
    old_config_path.with_name("run.json").touch()
    stored = load_config(old_config_path)
    assert inherit_added_settings(omitting, stored) == stored
    assert inherit_added_settings(explicit, stored).train.center_bias
