import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from tests.data.tables import add_lists, simulate_criteo, simulate_log, write_columns, write_lists
from torchrec_ext.cli import app
from torchrec_ext.config.loading import load_config
from torchrec_ext.config_generator.command import init
from torchrec_ext.errors import UserError

CRITEO = simulate_criteo(300)
ROWS = add_lists(simulate_log(80), max_length=15)


def init_config(path, **options):
    text = init(path, path.with_name("config.yaml"), overwrite=True, **options)
    return load_config(path.with_name("config.yaml")), text


def select_columns(rows, *lists):
    return [
        {name: row[name] for name in ("user", "item", "topic", "click", *lists)} for row in rows
    ]


def test_criteo_file_needs_only_a_label(tmp_path):
    path = write_columns(tmp_path / "train.txt", CRITEO, "\t", has_header=False)
    arguments = ["--label", "1", "--numbers", "log_squared", "--out", str(tmp_path / "a.yaml")]
    result = CliRunner().invoke(app, ["init", str(path), *arguments], catch_exceptions=False)
    config = load_config(tmp_path / "a.yaml")
    assert "a table of 300 rows" in result.output
    assert config.data.events.columns == tuple(f"column_{n}" for n in range(1, 6))
    kinds = [getattr(spec, "scale", spec.kind) for spec in config.data.features.context.values()]
    assert kinds == ["log_squared", "log_squared", "categorical", "categorical"]
    assert config.model.autoint
    assert (list(config.data.tasks), config.data.split.by) == (["column_1"], "time")


def test_headerless_file_from_a_data_frame_is_recognized(tmp_path):
    columns = {n: [f"{v}.0" if v else "NaN" for v in CRITEO[n]] for n in ("I2", "I1", "label")}
    path = write_columns(tmp_path / "a.csv", columns, has_header=False)
    data = init_config(path, labels=["click"])[0].data
    assert data.events.columns == ("column_1", "column_2", "click")


def test_row_ids_and_leaking_columns_are_omitted(tmp_path):
    generator = np.random.default_rng(0)
    extra = {
        "n": range(10, 310),
        "shuffled": generator.permutation(300),
        "random": generator.integers(2**62, size=300),
        "token": [f"{value:08x}" for value in generator.integers(2**32, size=300)],
        "copy": CRITEO["label"],
    }
    path = write_columns(tmp_path / "table.csv", CRITEO | extra)
    config, text = init_config(path, labels=["label"])
    assert list(config.data.features.context) == ["I1", "I2", "C1", "C2"]
    assert "copy (events): leaks a label" in text
    assert text.count("a row ID or a counter") == 3
    assert list(init_config(path, labels=["label"], context=["n"])[0].data.features.context) == [
        "n"
    ]
    with pytest.raises(UserError, match="'copy' leaks a label"):
        init_config(path, labels=["label"], context=["copy"])


@pytest.mark.parametrize("omitted_role", ["user", "item", "time"])
def test_log_with_an_omitted_role_has_no_undeclared_context(tmp_path, omitted_role):
    rows = [row | {"watch": index % 7} for index, row in enumerate(select_columns(ROWS, "time"))]
    path, options = write_lists(tmp_path / "a.csv", rows), {"labels": ["click"]}
    options |= {role: role for role in ("user", "item", "time") if role != omitted_role}
    if omitted_role == "time":
        with pytest.raises(UserError, match=r"times in 'time'.*data\.time=null"):
            init_config(path, **options)
        options["overrides"] = ["data.time=null"]
    config, text = init_config(path, **options)
    assert not config.data.features.context
    assert "watch (events): not named with --context" in text


def test_rows_sorted_by_label_are_split_at_random(tmp_path):
    order = np.argsort(CRITEO["label"], kind="stable")
    columns = {name: np.array(values)[order] for name, values in CRITEO.items()}
    config = init_config(write_columns(tmp_path / "table.csv", columns), labels=["label"])[0]
    assert config.data.split.by == "random"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": ["0"]}, "has no header.*from 1 to 5"),
        ({"labels": ["1"], "model": "bst"}, "--model bst needs"),
        ({"labels": ["1"], "histories": ["4"]}, "--history needs --item"),
        (
            {"labels": ["1"], "item": "5", "histories": ["4"]},
            "none of the first 300 values is a list",
        ),
    ],
)
def test_unusable_arguments_are_rejected(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        init_config(write_columns(tmp_path / "a.tsv", CRITEO, "\t", has_header=False), **options)


def test_padded_lists_are_assigned_to_their_histories(tmp_path):
    lists = [
        f"{name}_{suffix}" for name in ("seen", "liked") for suffix in ("items", "topics", "gaps")
    ]
    rows = select_columns(ROWS, *lists, "seen_clicks")
    path = write_lists(
        tmp_path / "a.csv", rows, lambda v: "|".join(map(str, [*v[::-1], *[0] * 15][:15]))
    )
    config = init_config(
        path, item="item", labels=["click"], histories=["seen_items", "liked_items"], model="dmt"
    )[0]
    seen, liked = config.data.histories.values()
    assert seen.lists == {
        "item": "seen_items",
        "topic": "seen_topics",
        "seen_clicks": "seen_clicks",
    }
    assert liked.lists == {"item": "liked_items", "topic": "liked_topics"}
    assert (seen.gaps, liked.gaps) == ("seen_gaps", "liked_gaps")
    assert {(h.order, h.separator, h.padding) for h in (seen, liked)} == {("newest_first", "|", 0)}
    assert list(config.data.features.item) == ["item", "topic"]
    assert [(i.kind, i.history) for i in config.model.interests.values()] == [
        ("dmt", "seen_items"),
        ("dmt", "liked_items"),
    ]


def test_parquet_lists_of_times_are_detected(tmp_path):
    pq.write_table(
        pa.Table.from_pylist(select_columns(ROWS, "time", "seen_items", "seen_times")),
        tmp_path / "a.parquet",
    )
    roles = {role: role for role in ("user", "item", "time")}
    config = init_config(
        tmp_path / "a.parquet", **roles, labels=["click"], histories=["seen_items"]
    )[0]
    history = config.data.histories["seen_items"]
    assert (history.times, history.order, history.padding) == ("seen_times", "oldest_first", None)
    assert config.model.interests["twin_seen_items"].kind == "twin"


def test_order_is_inferred_from_the_lists_of_one_user(tmp_path):
    path = write_lists(
        tmp_path / "a.csv", select_columns(ROWS, "liked_items"), lambda v: repr(v[::-1])
    )
    options = {"user": "user", "item": "item", "labels": ["click"], "histories": ["liked_items"]}
    config, text = init_config(path, **options)
    assert config.data.histories["liked_items"].order == "newest_first"
    assert "assumed" not in text


def test_times_in_another_unit_are_rejected(tmp_path):
    rows = select_columns(ROWS, "time", "seen_items", "seen_times")
    path = write_lists(tmp_path / "a.csv", [row | {"time": row["time"] * 1000} for row in rows])
    with pytest.raises(UserError, match="'seen_times' appears to hold times"):
        init_config(path, item="item", time="time", labels=["click"], histories=["seen_items"])


def test_integer_attribute_with_a_list_is_categorical(tmp_path):
    items = np.random.default_rng(0).integers(1, 200, (200, 4))
    rows = [
        {
            "item": item,
            "cate": item // 2,
            "click": n % 2,
            "items": seen,
            "cates": [i // 2 for i in seen],
        }
        for n, (item, *seen) in enumerate(items.tolist())
    ]
    path = write_lists(tmp_path / "a.csv", rows)
    config, text = init_config(path, item="item", labels=["click"], histories=["items"])
    assert config.data.features.item["cate"].kind == "categorical"
    assert "order: oldest_first  # assumed" in text


def test_list_of_unequal_length_is_reported(tmp_path):
    rows = select_columns(ROWS, "seen_items", "seen_topics")
    rows[99]["seen_topics"] = ["t0", "t1"]
    path = write_lists(tmp_path / "a.csv", rows)
    with pytest.raises(UserError, match="row 100: the list 'seen_topics' has 2 elements"):
        init_config(path, item="item", labels=["click"], histories=["seen_items"])


def test_blank_line_in_a_headerless_file_is_ignored(tmp_path):
    lines = [f"{n % 3 % 2}\t{n % 7}" for n in range(60)]
    (tmp_path / "log.tsv").write_text("\n".join([lines[0], "   ", *lines[1:]]))
    text = init(tmp_path / "log.tsv", tmp_path / "config.yaml", labels=["click"])
    assert "columns: [click, column_2]" in text
    assert "a table of 60 rows" in text
