import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchrec_ext.config.loading import dump_config, load_config
from torchrec_ext.config.yaml_format import MAX_BYTES, format_yaml, parse_yaml
from torchrec_ext.errors import UserError

CONFIG = """\
data:
  events: events.csv
  user: user
  item: item
  time: time
  tasks: {click: click}
  features: {item: {item: {}}}
"""
ALIAS_BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{{', '.join(f'k{k}: *a{n}' for k in range(9))}}}\n" for n in range(12)
)
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{', '.join([f'*a{n}'] * 9)}]}}\n" for n in range(12)
)


def load_text(directory, text, *overrides):
    (directory / "config.yaml").write_text(text)
    return load_config(directory / "config.yaml", overrides)


def test_scalars_take_the_type_of_their_field(tmp_path):
    keep = "{column: 2024, not_one_of: [NO, 010, on, 1e5, 12:30, 2024-01-31, 10, 0.5, true, null]}"
    overrides = ["train.lr=1e-3", "train.epochs=010", "train.batch_size=1_024"]
    overrides += ["data.split={validation_from: 2024-01-31, test_from: 2024-02-01 12:00:00}"]
    from_file = load_text(tmp_path, f"{CONFIG}  keep: {keep}", *overrides)
    assert load_text(tmp_path, CONFIG, f"data.keep={keep}", *overrides) == from_file
    assert load_text(tmp_path, dump_config(from_file)) == from_file

    [condition], train = from_file.data.keep, from_file.train
    assert condition.column == "2024"
    expected = ("NO", "010", "on", "1e5", "12:30", "2024-01-31", 10, 0.5, True, None)
    assert repr(condition.not_one_of) == repr(expected)
    assert (train.lr, train.epochs, train.batch_size) == (0.001, 10, 1024)
    assert from_file.data.split.test_from.isoformat() == "2024-02-01T12:00:00"


def test_yaml_1_1_dumps_keep_their_meaning():
    # PyYAML's output for the expected values. The first five are numbers in YAML 1.2.
    text = "[1e5, 1.5e3, 08, 0o7, -.5, 'NO', '010', '1:30', 1.0e-05, 1.0e+17, -3, .inf, null]"
    expected = ["1e5", "1.5e3", "08", "0o7", "-.5", "NO", "010", "1:30", 1e-5, 1e17, -3]
    assert repr(parse_yaml(text, "dump")) == repr([*expected, float("inf"), None])


SCALARS = st.one_of(
    st.text(),
    st.text("0189eE.+-_:xo~=<,?# "),
    st.integers(),
    st.floats(allow_nan=False),
    st.booleans(),
    st.none(),
)


@given(st.dictionaries(st.text(), st.lists(SCALARS, max_size=4), max_size=2), st.booleans())
def test_values_round_trip(value, inline):
    assert repr(parse_yaml(format_yaml(value, inline=inline).encode(), "text")) == repr(value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CONFIG + "model: {}\nmodel: {}", "line 9, column 1: duplicate key 'model'"),
        ("a: &a {x: 1}\nb: {<<: *a, y: 1, y: 2}", "line 2.*duplicate key 'y'"),
        ("data: " + "[" * 5000, "32 levels"),
        ("data: &data {data: *data}", "32 levels"),
        (ALIAS_BOMB + "extends: *a12", "500,000 YAML values"),
        (MERGE_BOMB, "500,000 YAML values"),
        pytest.param("data: [" + "1," * 500_001, "500,000 YAML values", id="long_list"),
        ("#" * (MAX_BYTES + 1), "bytes"),
        ("extends: [a.yaml]", "`extends` must be the path of one file"),
        ("data:\n\tuser: user", "line 2, column 1"),
        ("data: !!int a", "not valid YAML"),
        ("data: !!python/object/apply:os.getcwd []", "not valid YAML"),
        (
            CONFIG + "  split: {validation_from: 2023-11-31, test_from: 2023-12-02}",
            r"data\.split\.validation_from: .*day value is outside",
        ),
    ],
    ids=lambda value: value[-20:],
)
def test_invalid_yaml_is_rejected_with_its_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load_text(tmp_path, text)


def test_limits_apply_through_extends_and_overrides(tmp_path):
    (tmp_path / "base.yaml").write_text(ALIAS_BOMB)
    with pytest.raises(UserError, match=r"base\.yaml exceeds the limit of 500,000"):
        load_text(tmp_path, "extends: base.yaml")
    for index in range(40):
        (tmp_path / f"{index}.yaml").write_text(f"extends: {index + 1}.yaml")
    with pytest.raises(UserError, match="32 levels of `extends`"):
        load_config(tmp_path / "0.yaml")
    with pytest.raises(UserError, match="32 levels"):
        load_text(tmp_path, CONFIG, "data." * 5000 + "user=a")
