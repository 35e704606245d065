"""Warm starts and held-out rows of simulated tables, which have no user, item or time to go by."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.tables import add_lists, simulate_criteo, simulate_log, write_columns, write_lists
from tests.runs import read_metrics
from tests.training.daily_log import open_store, train_run
from torchrec_ext.data.row_keys import compute_table_keys, match_table_rows
from torchrec_ext.data.splits import SPLITS
from torchrec_ext.serving.evaluation.comparison import evaluate_models

COMMON = """
model: {mlp: {hidden: [4]}%s}
train: {epochs: 1}
data:
  root: .
  events: rows.csv
  split: {by: random, test: 0.3}
"""
PLAIN = """
  tasks: {click: label}
  features: {context: {I1: {kind: numeric}, I2: {kind: numeric}, C1: {}, C2: {}}}
"""
LISTED = """
  item: item
  tasks: {click: click}
  features: {item: {item: {}}}
  histories: {seen: {lists: {item: seen_items}, order: oldest_first, separator: ^}}
"""


def list_row_indices(run, *splits):
    store = open_store(run)
    rows = np.concatenate([store.get_split(split)[0] for split in splits])
    return sorted(store.get_raw_rows(rows)["row_index"].to_pylist())


def assert_evaluation_matches_test(run, path, names=("rows", "auc", "logloss")):
    [results], expected = evaluate_models([run], path), read_metrics(run)["test"]["click"]
    for name in names:
        assert results["click"][name] == pytest.approx(expected[name], abs=1e-5)


@pytest.mark.slow
def test_plain_table_grows_and_its_rows_are_recognized_in_another_format(tmp_path):
    (tmp_path / "config.yaml").write_text(COMMON % "" + PLAIN)
    columns = simulate_criteo(600)
    write_columns(tmp_path / "rows.csv", {name: v[:400] for name, v in columns.items()})
    parent = train_run(tmp_path, "parent")
    write_columns(tmp_path / "rows.csv", columns)
    child = train_run(tmp_path, "child", init_from=parent)
    trained = list_row_indices(parent, "train")
    assert sorted(trained + list_row_indices(child, *SPLITS)) == list(range(600))

    floats = {n: [float(v) if v else None for v in columns[n]] for n in ("label", "I1", "I2")}
    pq.write_table(pa.table(columns | floats), tmp_path / "rows.parquet")
    assert_evaluation_matches_test(child, tmp_path / "rows.parquet")

    # New rows don't count as trained on for having the positions of rows that were.
    write_columns(tmp_path / "new.csv", columns | {"I2": [1000] * 600})
    assert evaluate_models([child], tmp_path / "new.csv")[0]["click"]["rows"] == 600


@pytest.mark.slow
def test_list_histories_are_evaluated_as_in_training(tmp_path):
    interests = ", interests: {recent: {kind: recent}}"
    (tmp_path / "config.yaml").write_text(COMMON % interests + LISTED)
    path = write_lists(tmp_path / "rows.csv", add_lists(simulate_log(), max_length=5))
    assert_evaluation_matches_test(train_run(tmp_path, "run"), path)


def test_dropping_a_file_holds_out_no_trained_row_and_loses_no_new_one(tmp_path):
    """The table has only 12 distinct rows."""
    (tmp_path / "config.yaml").write_text(COMMON.replace("rows.csv", "day-*.csv") % "" + PLAIN)
    for day in 0, 1, 2:
        values = np.random.default_rng(day).integers([2, 2, 1, 3, 2], size=(200, 5)).T
        columns = dict(zip(["label", "I1", "I2", "C1", "C2"], values, strict=True))
        write_columns(tmp_path / f"day-{day}.csv", columns)
        if day == 1:
            parent = train_run(tmp_path, "parent")
    (tmp_path / "day-0.csv").unlink()
    trained = [index - 200 for index in list_row_indices(parent, "train") if index >= 200]
    child = train_run(tmp_path, "child", init_from=parent)
    assert sorted(trained + list_row_indices(child, *SPLITS)) == list(range(400))
    # Rounding breaks the ties between equal rows, which changes the AUC.
    assert_evaluation_matches_test(child, tmp_path / "day-*.csv", ["rows", "logloss"])
    assert evaluate_models([parent], tmp_path / "day-2.csv")[0]["click"]["rows"] == 200


@given(st.sampled_from([3, 100, 10**9]), st.integers(0, 150), st.integers(0, 1000))
def test_rows_are_matched_after_appending_and_after_trimming(value_count, trimmed_count, seed):
    generator = np.random.default_rng(seed)
    values, is_trained = generator.integers(value_count, size=400), np.zeros(400, bool)
    is_trained[:300] = generator.random(300) < 0.8
    trained_keys = np.sort(compute_table_keys(values[:300], [0])[is_trained[:300]])
    keys = compute_table_keys(values[trimmed_count:], [0])
    is_matched, expected = match_table_rows(keys, [0], trained_keys), is_trained[trimmed_count:]
    assert is_matched[expected].all()
    if not trimmed_count or value_count != 100:
        # Only the first rows of a trimmed file are ambiguous.
        start = 32 + np.flatnonzero(expected[32:])[1] if trimmed_count else 0
        assert is_matched[start:].tolist() == expected[start:].tolist()


def test_shuffled_rows_are_matched_by_their_values():
    values = np.arange(300) % 200
    keys = compute_table_keys(shuffled := np.random.default_rng(0).permutation(values), [0])
    is_matched = match_table_rows(keys, [0], np.sort(compute_table_keys(values[:150], [0])))
    assert is_matched.tolist() == (shuffled < 150).tolist()


@pytest.mark.parametrize("collision", [102, 117, 127])
def test_merged_rows_are_matched_around_a_hash_collision(collision):
    values = np.random.default_rng(0).integers(3, size=300)
    keys = compute_table_keys(values, [0])
    trained_keys = np.sort([*compute_table_keys(values[100:250], [0]), keys[collision]])
    assert match_table_rows(keys, [0], trained_keys)[100:250].all()


def test_merged_row_is_matched_although_a_new_row_has_its_key():
    values = np.random.default_rng(0).integers(1, 4, size=300)
    # The first trained row, the first new row and a later new row are equal.
    values[[0, 100, 299]] = 0
    trained_keys = np.sort(compute_table_keys(values[100:250], [0]))
    is_matched = match_table_rows(compute_table_keys(values, [0]), [0], trained_keys)
    assert is_matched[100:250].all() and not is_matched[250:].any()


@given(st.sampled_from([3, 20]), st.integers(1, 150), st.integers(0, 1000))
def test_trained_rows_are_matched_after_files_are_merged(value_count, new_count, seed):
    """New rows precede the two files, so the first rows of both lose their context."""
    generator = np.random.default_rng(seed)
    values, is_trained = generator.integers(value_count, size=600), generator.random(600) < 0.8
    is_trained[:new_count] = is_trained[500:] = False
    keys = compute_table_keys(values[new_count:], [0, 300 - new_count])
    trained_keys = np.sort(keys[is_trained[new_count:]])
    is_matched = match_table_rows(compute_table_keys(values, [0]), [0], trained_keys)
    assert is_matched[is_trained].all() and not is_matched[500:].any()
