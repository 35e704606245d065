"""Parsing vectors, and the table that a store makes of them."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.data.logs import load_examples, log_rows, make_config, write_csv
from torchrec_ext.batch import ABSENT
from torchrec_ext.config_generator.command import init
from torchrec_ext.config_generator.vectors import detect_vector_length
from torchrec_ext.data import reader
from torchrec_ext.data.events import Column
from torchrec_ext.data.preparation import side_tables
from torchrec_ext.data.prepare import StoreSource, prepare
from torchrec_ext.data.vector_parsing import parse_vectors
from torchrec_ext.errors import UserError

FORMATS = {
    "float32": lambda row: row,
    "float64": lambda row: row.tolist(),
    "json": lambda row: json.dumps(row.tolist()),
    "numpy": lambda row: np.array2string(row, max_line_width=20, floatmode="unique"),
    "numpy_scalars": lambda row: str(list(row)),
    "postgres": lambda row: "{" + ",".join(map(str, row)) + "}",
    "pipes": lambda row: "|".join(map(str, row)),
    "semicolons": lambda row: "; ".join(map(str, row)),
}
# The log has the items i0 to i6.
VECTORS = {f"i{n}": [n / 7, n * n / 9, -1.5] for n in range(9)}


def build_config(directory, vectors, **options):
    items = pa.table({"item": list(vectors), "vector": list(vectors.values())})
    pq.write_table(items, directory / "items.parquet")
    features = {"item": {"item": {}, "vector": {"kind": "vector", **options}}}
    return make_config(directory, log_rows(), items="items.parquet", features=features)


def read_vectors(store):
    """Returns each item's vector, in the input's scale."""
    encoder, ids = store.features.encoders["vector"], store.events.columns["vector"].values
    rows = store.vectors["vector"][ids, : encoder.length] * encoder.spread + encoder.mean
    return dict(zip(store.get_raw_ids("item").to_pylist()[1:], rows[1:], strict=True))


@settings(max_examples=10)
@given(arrays(np.float32, (3, 5), elements=st.floats(-1e6, 1e6, width=32)))
def test_every_format_gives_the_same_vectors(matrix):
    for format_row in FORMATS.values():
        is_present, actual = parse_vectors(pa.array([None, *map(format_row, matrix)]))
        assert is_present.tolist() == [False, True, True, True]
        assert actual.tobytes() == (matrix + 0).tobytes()


@pytest.mark.parametrize("name", FORMATS)
def test_init_detects_every_format(name):
    matrix = np.random.default_rng(0).normal(size=(20, 5)).astype(np.float32)
    assert detect_vector_length(pa.array([None, *map(FORMATS[name], matrix)])) == 5


def test_init_uses_only_the_item_tables_vectors(tmp_path):
    matrix = np.random.default_rng(0).normal(size=(40, 5))
    rows = [row | {"query": vector} for row, vector in zip(log_rows(), matrix, strict=True)]
    write_csv(events := tmp_path / "events.csv", rows)
    write_csv(
        items := tmp_path / "items.csv", [{"item": f"i{n}", "cover": matrix[n]} for n in range(9)]
    )
    roles = {"user": "user", "item": "item", "time": "time", "labels": ["click"]}
    text = init(events, tmp_path / "config.yaml", items=items, **roles)
    assert "cover: {kind: vector, dim: 16, length: 5}" in text
    assert "query (events): vectors, which only the table of --items may have" in text


def test_init_distinguishes_quantized_vectors_from_bags_of_ids():
    generator = np.random.default_rng(0)
    assert detect_vector_length(pa.array(list(generator.integers(-127, 128, (50, 64))))) == 64
    assert detect_vector_length(pa.array(list(generator.integers(10_000, size=(50, 64))))) is None
    assert detect_vector_length(pa.array([[0.5, 1.5], [1.5, 2.5]])) is None


@pytest.mark.parametrize("values", [[None, [], [1, 2]], ["", "NULL", "1 2"], [" ", "[]", "1,2"]])
def test_nulls_and_empty_lists_are_missing(values):
    assert parse_vectors(pa.array(values)).is_present.tolist() == [False, False, True]


@pytest.mark.parametrize("text", ["0,5;1,5", "0,5 1,5", "[0.5 ... 1.5]", "0.5,,1.5", "1 inf"])
def test_malformed_text_is_rejected(text):
    with pytest.raises(UserError, match=r"the value .* not (a )?(finite|number)"):
        parse_vectors(pa.array([text]))


@pytest.mark.parametrize(
    ("vector", "message"),
    [
        ([1.0, 2.0], "has length 2; expected 3"),
        ([np.nan, 1.0, 2.0], "not a finite"),
        ([1.0, 2.0, None], "not a finite"),
        ([1.0, 2.0, 1e39], "not a finite"),
    ],
)
def test_invalid_vector_is_rejected_with_its_item(tmp_path, vector, message):
    with pytest.raises(UserError, match=f"items.parquet: column 'vector': .* 'i4' .*{message}"):
        prepare(build_config(tmp_path, VECTORS | {"i4": vector}))


def test_table_has_every_item_and_is_scaled_by_training_items(tmp_path):
    vectors = VECTORS | {"i2": None, "i8": [900.0, 0.0, 0.0]}
    store = prepare(build_config(tmp_path, vectors))

    mean = np.mean([VECTORS[f"i{n}"] for n in (0, 1, 3, 4, 5, 6)], axis=0)
    for item, actual in read_vectors(store).items():
        assert actual == pytest.approx(vectors[item] or mean, abs=1e-4)
    ids = {example["raw"][1]: example["target__vector"] for example in load_examples(store)}
    assert ids.pop("i2") == ABSENT
    rows = store.vectors["vector"][list(ids.values())]
    assert np.square(rows).sum(1).mean() == pytest.approx(1)
    assert "1 items have no vector, and get the mean vector" in store.notes


def test_log_column_gives_the_same_vectors_as_an_item_table(tmp_path):
    features = {"item": {"item": {}, "vector": {"kind": "vector"}}}
    rows = [row | {"vector": VECTORS[row["item"]]} for row in log_rows()]
    config = make_config(tmp_path, rows, features=features)
    for item, actual in read_vectors(prepare(config)).items():
        assert actual == pytest.approx(VECTORS[item], abs=1e-6)

    write_csv(tmp_path / "events.csv", [*rows, rows[0] | {"vector": [1, 2, 3]}])
    with pytest.raises(UserError, match="'i0' has different values"):
        prepare(config)


def test_rebuilt_store_keeps_the_vectors_that_a_trained_table_lacks(tmp_path):
    features = prepare(build_config(tmp_path, VECTORS)).path / "features"
    config = build_config(tmp_path, VECTORS | {"i8": [5.0, 5.0, 5.0]})
    store = StoreSource(config, features).open_cached()

    column, encoder = store.events.columns["vector"], store.features.encoders["vector"]
    row = column.extra_rows[~column.values[store.get_raw_ids("item").to_pylist().index("i8")]]
    assert row[:3] * encoder.spread + encoder.mean == pytest.approx([5, 5, 5])
    assert len(next(store.iterate_item_features(100))["target__item"].values()) == 8


def test_concatenated_columns_keep_their_own_extra_rows():
    first = Column(np.array([-2, 5, -1], np.int32), extra_rows=np.array([[10.0], [20.0]]))
    second = Column(np.array([-1], np.int32), extra_rows=np.array([[30.0]]))
    column = Column.concatenate([first, second]).take(np.array([3, 0, 2]))
    assert column.extra_rows[~column.values, 0].tolist() == [30, 20, 10]


def test_item_table_in_several_batches_keeps_each_items_vector(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_LONG_CHUNK_ROWS", 2)
    monkeypatch.setattr(side_tables, "BLOCK_ROWS", 4)
    text = {item: json.dumps(vector) for item, vector in VECTORS.items()}
    actual = read_vectors(prepare(build_config(tmp_path, text)))
    assert actual == {item: pytest.approx(vector, abs=1e-5) for item, vector in VECTORS.items()}


def test_vector_past_the_limit_is_rejected_before_the_later_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_LONG_CHUNK_ROWS", 1)
    text = {"i0": "0.5," * 2**14 + "0.5", "i1": "not a vector"}
    with pytest.raises(UserError, match=r"column 'vector'.*more than 16,384 elements"):
        prepare(build_config(tmp_path, text))
