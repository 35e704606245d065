"""Contract 5 for features: absent, unknown and ID 0 are three things."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.logs import load_examples, log_rows, make_config, write_csv
from torchrec_ext.batch import ABSENT, UNKNOWN
from torchrec_ext.config.features import CategoricalFeature
from torchrec_ext.data.dictionary import MISSING, Dictionary, compute_fingerprints
from torchrec_ext.data.encoders import Buckets, Categories, Scaler
from torchrec_ext.data.features import Features
from torchrec_ext.data.prepare import StoreSource, prepare


def to_strings(values):
    return pa.array(values, pa.large_string())


def fit_categories(values, **spec):
    return Categories.fit(CategoricalFeature(**spec), pa.array(values), np.ones(len(values)), False)


def test_absent_unknown_and_zero_differ():
    encoder = fit_categories(["0", "0", "rare", None, ""], min_count=2)
    ids = encoder.encode(pa.array([None, "", " ", "rare", "new", "0", "00"])).values
    assert ids.tolist() == [ABSENT, ABSENT, ABSENT, UNKNOWN, UNKNOWN, 2, UNKNOWN]
    assert encoder.rows == 3


@pytest.mark.parametrize("spec", [{}, {"hash": 1000}])
def test_an_id_is_the_same_in_any_type(spec):
    encoder = fit_categories(["7", "9155697141000"], **spec)
    representations = [[7, 9155697141000], [7.0, 9155697141000.0], [" 7", "9155697141000.0"]]
    ids = [encoder.encode(pa.array(values)).values.tolist() for values in representations]
    assert ids[0] == ids[1] == ids[2]
    assert len({ABSENT, UNKNOWN, *ids[0]}) == 4


def test_hashing_is_stable_and_fills_the_table_evenly():
    # Exported models rely on these values.
    keys = compute_fingerprints(to_strings(["", "a", "longer than a word"]))
    assert keys.tolist() == [0, 0xFB761138E1E0A78C, 0xFEEB1D3855E4F830]
    ids = fit_categories(["a"], hash=12).encode(pa.array(np.arange(10_000) * 10)).values
    counts = np.bincount(ids)
    assert counts[:2].tolist() == [0, 0]
    assert counts[2:] == pytest.approx([1000] * 10, rel=0.15)


@given(st.lists(st.lists(st.text("ab\0é", max_size=10), max_size=20), max_size=5))
def test_the_dictionary_agrees_with_a_dict(chunks):
    dictionary, codes = Dictionary(), {"": 0}
    for chunk in chunks:
        sliced = to_strings(["skipped", *chunk])[1:]
        assert dictionary.find(sliced).tolist() == [codes.get(value, MISSING) for value in chunk]
        assert dictionary.add(sliced).tolist() == [codes.setdefault(v, len(codes)) for v in chunk]
    assert dictionary.get_values().to_pylist() == list(codes)


def test_bags_drop_empty_values_and_are_never_empty():
    encoder = fit_categories(["a"], separator="|")
    for values in (["a| b||a", "|", None], [["a", "b", None, "a"], [], None]):
        column = encoder.encode(pa.array(values))
        assert column.values.tolist() == [2, UNKNOWN, 2, ABSENT, ABSENT]
        assert column.offsets.tolist() == [0, 3, 4, 5]


def test_buckets():
    quartiles = Buckets.fit(np.arange(100.0), 4)
    assert quartiles.encode(np.array([np.nan, -5, 24, 25, 1e9])).values.tolist() == [0, 2, 2, 3, 5]
    assert quartiles.rows == 6
    mostly_zero = Buckets.fit(np.r_[np.zeros(90), np.arange(1, 11)], 4)
    assert mostly_zero.encode(np.array([0.0, 1.0])).values.tolist() == [2, 3]


@pytest.mark.parametrize(
    ("scale", "training", "expected"),
    [
        ("zscore", [1, 3, np.nan], [-2, 1, 0, 1e4]),
        ("minmax", [1, 5, 6], [-0.2, 0.4, 0.6, 1e4]),
        ("log", [0, 3], [-1, 1, 0, np.log2(1e300) - 1]),
        ("zscore", [0.1] * 3, [-0.1, 2.9, 0, 1e4]),
        ("zscore", [np.nan], [0, 3, 0, 1e4]),
    ],
)
def test_scalers(scale, training, expected):
    scaled = Scaler.fit(np.array(training, float), scale).encode(np.array([0, 3, np.nan, 1e300]))
    assert scaled.values == pytest.approx(expected, abs=1e-6, rel=1e-6)


def test_an_item_that_first_appears_later_keeps_the_attributes_known_from_training(tmp_path):
    rows = log_rows()
    for row, item in zip(rows[-3:], ["known topic", "new topic", "unlisted"], strict=True):
        row["item"] = item
    topics = {f"i{n}": [1] for n in range(7)} | {"known topic": [1], "new topic": [2, 1], "x": []}
    items = {"id": list(topics), "topics": list(topics.values()), "title": ["Up (2009)"] * 10}
    pq.write_table(pa.table(items), tmp_path / "items.parquet")
    year = {"kind": "numeric", "column": "title", "extract": r"\((\d+)\)", "boundaries": [2009]}
    config = make_config(
        tmp_path,
        rows,
        items={"path": "items.parquet", "key": "id"},
        features={"item": {"item": {}, "topics": {}, "year": year}},
    )
    store = prepare(config)
    actual = [
        [e[f"target__{k}"] for k in ("item", "topics", "year")] for e in load_examples(store)[-3:]
    ]
    assert actual == [[UNKNOWN, [2], 3], [UNKNOWN, [UNKNOWN, 2], 3], [UNKNOWN, [ABSENT], ABSENT]]
    assert store.notes == ["1 items of the log aren't in data.items"]
    assert (
        sum(items["target__item"].lengths().sum() for items in store.iterate_item_features(4)) == 11
    )


def test_user_attributes_are_scaled_over_training_rows(tmp_path):
    write_csv(tmp_path / "users.csv", [{"user": f"u{n}", "age": 10 * n} for n in (0, 1, 2, 50)])
    features = {"user": {"age": {"kind": "numeric", "scale": "minmax"}}}
    config = make_config(tmp_path, log_rows(), users="users.csv", features=features, histories={})
    assert [example["age"] for example in load_examples(prepare(config))[:3]] == [0, 0.5, 1]


def test_version_1_features_keep_their_vocabularies_and_ids(tmp_path):
    # Version 1 gave each of these its own table row.
    modes = ["true", "1", "NULL", "2.00"]
    rows = [row | {"mode": modes[n % 4]} for n, row in enumerate(log_rows())]
    config = make_config(tmp_path, rows, features={"context": {"mode": {}}}, histories={})
    store = StoreSource(config, features_version=1).open_cached()
    expected = [example["mode"][0] for example in load_examples(store)[:4]]
    assert sorted(expected) == [2, 3, 4, 5]

    features = Features.load(store.path / "features", config)
    assert features.encode("mode", pa.array(modes)).values.tolist() == expected
    rebuilt = StoreSource(config, store.path / "features").open_cached()
    assert load_examples(rebuilt) == load_examples(store)
    assert set(prepare(config).features.encoders["mode"].vocabulary.to_pylist()) == {"1", "2"}
