import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.config_generator.shop import ROLES, init_shop, shop, write_csv
from torchrec_ext.config.loading import load_config
from torchrec_ext.config.yaml_format import parse_yaml
from torchrec_ext.config_generator import builder
from torchrec_ext.config_generator.command import init
from torchrec_ext.config_generator.layout import format_settings
from torchrec_ext.data.inputs import Inputs
from torchrec_ext.errors import UserError


def index_by_column(features):
    """Returns the features that read a column, by that column."""
    return {s.column or name: s for name, s in features.items() if hasattr(s, "column")}


def test_each_column_is_a_feature_or_omitted_with_a_reason(tmp_path):
    config = init_shop(tmp_path, labels=["bought?", "rated.5"])
    features, text = config.data.features, (tmp_path / "shop.yaml").read_text()
    assert list(config.data.tasks) == ["bought?", "rated.5"]
    assert list(index_by_column(features.user)) == ["Shopper ID", "type"]
    assert list(index_by_column(features.item)) == ["sku", "売り場", "tags", "price"]
    assert list(index_by_column(features.context)) == ["device"]
    assert list(index_by_column(features.outcome)) == ["bought?", "rated.5", "dwell (s)"]
    assert (features.item["sku"].min_count, features.item["tags"].separator) == (5, "|")
    assert features.item["price"].buckets == 32
    assert features.context["user_売り場_bought_rate"].by == ("user", "売り場")
    assert config.data.histories["history"].max_length == 500
    assert "for 3,000 events over 20.0 days" in text
    assert "title (items): free text" in text
    assert "event_id (events): different in nearly every row" in text


def test_command_prints_a_relocatable_config_without_importing_torch(tmp_path):
    directory, log = tmp_path / "first", shop(300)[0]
    (directory / "logs").mkdir(parents=True)
    write_csv(directory / "logs" / "a.csv", log)
    pq.write_table(pa.table(log | {"extra": [1] * 300}), directory / "logs" / "b.parquet")
    script = "import sys; sys.modules['torch'] = None; from torchrec_ext.cli import main; main()"
    arguments = [argument for role, column in ROLES.items() for argument in (f"--{role}", column)]
    arguments += ["--label", "bought?", "--model", "bst", "--adaf2m2", "--out", "configs/my.yaml"]
    printed = subprocess.check_output(
        [sys.executable, "-c", script, "init", "logs", *arguments], cwd=directory, text=True
    )

    file = shutil.move(directory, tmp_path / "second") / "configs" / "my.yaml"
    config = load_config(file)
    Inputs(config.data)
    assert file.read_text() in printed
    assert "600 events" in printed
    assert "extra (events): not in every file" in printed
    assert config.model.interests["bst"].kind == "bst"
    assert config.model.adaf2m2


def test_existing_file_is_replaced_only_with_overwrite(tmp_path):
    (tmp_path / "shop.yaml").write_text("mine")
    with pytest.raises(UserError, match="exists"):
        init_shop(tmp_path)
    assert (tmp_path / "shop.yaml").read_text() == "mine"
    assert init_shop(tmp_path, overwrite=True).data.item == "sku"


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"labels": ["sold"]}, "has no column 'sold'"),
        ({}, {"context": ["Bought?"]}, "is a label"),
        ({}, {"context": ["sku"]}, "not among the log's other columns"),
        ({}, {"labels": ["dwell (s)"]}, r"log.csv: column 'dwell \(s\)'.*not 0/1"),
        ({}, {"overrides": ["train.epoch=2"]}, r"shop.yaml can't be used:\n.*epochs\?"),
        ({"device": [*range(299), "1,5"]}, {}, "log.csv: column 'device' .*'1,5' is not a number"),
        ({"bought?": [0] * 300}, {}, r"no split by time .* 'bought\?' is 1"),
        ({"Shopper ID": ["7.12346E+18"] * 300}, {}, "column 'Shopper ID'.*lost precision"),
        ({"sku": 2.0**60 + np.arange(300)}, {}, "column 'sku'.*lost precision"),
        ({"sku": ["p1"] * 299 + ["NULL"]}, {}, "column 'sku': a value is missing"),
        ({}, {"request": "page"}, "data.request: .*has no column 'page'"),
        ({"sku": ["p1"] * 299 + [""]}, {}, "column 'sku': a value is missing"),
        ({"seen at": ["01/02/2024", "02/03/2024"] * 150}, {}, "ambiguous; set data.time_format"),
        ({name: [] for name in shop(1)[0]}, {}, "no rows"),
    ],
)
def test_invalid_input_is_named_and_writes_nothing(tmp_path, change, options, message):
    with pytest.raises(UserError, match=message):
        init_shop(tmp_path, shop(300)[0] | change, **options)
    assert not (tmp_path / "shop.yaml").exists()


def test_overrides_apply_to_reading_and_to_the_config(tmp_path):
    days = [f"0{day}/02/2024" for day in range(1, 6)] * 60
    log = shop(300)[0] | {"seen at": days, "stars": [1, 4, 5, ""] * 75}
    overrides = [
        "data.time_format=day-first",
        "data.tasks.stars.at_least=4",
        "data.keep=[{column: stars, not_one_of: [null]}]",
        "data.features.item.price=null",
        "model.interests.twin.top_k=7",
    ]
    config = init_shop(tmp_path, log, labels=["stars"], overrides=overrides)
    text = (tmp_path / "shop.yaml").read_text()
    assert "225 events over 4.0 days" in text
    assert "66.7% positive" in text
    assert config.data.keep[0].not_one_of == (None,)
    assert "price" not in config.data.features.item
    assert config.model.interests["twin"].top_k == 7
    # Of five days, a tenth of the rows would leave the test none.
    assert config.data.split.test == 0.2


def test_huge_id_columns_are_hashed(tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "_MAX_VOCABULARY_SIZE", 100)
    features = init_shop(tmp_path).data.features
    assert (features.item["sku"].hash, features.user["Shopper_ID"].hash) == (256, None)


def test_no_rate_is_grouped_by_an_outcome_named_like_an_item_attribute(tmp_path):
    log = shop()[0]
    features = init_shop(tmp_path, log | {"Tags": log["bought?"]}).data.features
    groups = {spec.by[1] for spec in features.context.values() if spec.kind == "mean"}
    assert groups == {"売り場", "device"}


def test_any_column_name_gets_a_unique_feature_name(tmp_path):
    names = ["a.b", "a__b", "a b", "bias_x", "no", "1", "#: {x}", "two\nlines", "twin", "recency"]
    log = shop(300)[0] | {name: np.arange(300) % 3 for name in names}
    nested = {"point": [{"x": 1}] * 300}
    pq.write_table(pa.table(log | nested), tmp_path / "log.parquet")
    text = init(tmp_path / "log.parquet", tmp_path / "odd.yaml", **ROLES, labels=["bought?"])
    data = load_config(tmp_path / "odd.yaml").data
    Inputs(data)
    assert set(names) < set(index_by_column(data.features.outcome))
    assert "point (events): of the type struct" in text


@settings(max_examples=40)
@given(st.text(), st.text(), st.text())
def test_formatted_settings_round_trip(key, value, comment):
    expected = {"data": {key: {key: {"column": value}}, "by": [value]}}
    assert (
        parse_yaml(format_settings(expected, {("data", key): comment}).encode(), "text") == expected
    )
