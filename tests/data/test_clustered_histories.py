"""Clustered histories: no leakage (contract 4), one clustering per block, and serving."""

from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pydantic import ValidationError

from tests.data.logs import log_rows, make_config
from tests.runs import build_tiny_config
from tests.serving.served import Served, build_shop_config, get_scores, write_rows
from torchrec_ext.config.histories import HistoryConfig
from torchrec_ext.config.run import Config
from torchrec_ext.data import clustered_blocks
from torchrec_ext.data.batches import Batches
from torchrec_ext.data.clustered_histories import HistoryIndexer
from torchrec_ext.data.events import Column, Events, to_offsets
from torchrec_ext.data.prepare import prepare
from torchrec_ext.errors import UserError
from torchrec_ext.serving.export import export
from torchrec_ext.serving.predict import predict
from torchrec_ext.training.run import train

CLUSTER = {"block_size": 8, "max_cluster_size": 3, "recent": 3}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    directory, histories = tmp_path_factory.mktemp("log"), {"all": {"cluster": CLUSTER}}
    return prepare(make_config(directory, log_rows(120), histories=histories))


def spy_on_clustering():
    function = clustered_blocks.cluster_history
    return mock.patch.object(clustered_blocks, "cluster_history", wraps=function)


def read_histories(features, log, request_times, is_filtered):
    """Returns each (event, cluster size) for user 1's requests. An event is a row of ``log``."""
    users, times, items, clicks, passes_filter = np.array(log, np.int64).reshape(-1, 5).T.copy()
    columns = {"item": Column(items.astype(np.int32)), "click": Column(clicks.astype(np.int32))}
    offsets = to_offsets(np.bincount(users, minlength=3))
    filtered_rows = np.flatnonzero(passes_filter) if is_filtered else None
    indexer = HistoryIndexer(features)
    index = indexer.build_index("all", Events(times, columns), offsets, filtered_rows)
    first, last = (np.full(len(request_times), offset) for offset in offsets[1:3])
    result = index.read(index.get_ranges(first, last, np.array(request_times)))
    pairs = list(zip([log[row] for row in result.rows], result.cluster_sizes.tolist(), strict=True))
    return [
        pairs[end - n : end] for n, end in zip(result.lengths, result.lengths.cumsum(), strict=True)
    ]


@settings(max_examples=25)
@given(
    seed=st.integers(0, 1000),
    request_time=st.integers(0, 20),
    max_length=st.sampled_from([20, 100]),
    is_filtered=st.booleans(),
)
def test_clusters_depend_only_on_earlier_events(store, seed, request_time, max_length, is_filtered):
    histories = {"all": HistoryConfig(max_length=max_length, cluster=CLUSTER)}
    config = store.config.model_copy(update={"histories": histories})
    features = replace(store.features, config=config)
    # Few distinct times, so that blocks end between simultaneous events.
    rows = np.random.default_rng(seed).integers([3, 20, 6, 2, 4], size=(150, 5)).tolist()
    log = sorted(rows, key=lambda row: row[:2])
    earlier = [row for row in log if row[0] == 1 and row[1] < request_time]
    actual = read_histories(features, log, [20, request_time], is_filtered)[1]
    assert [actual] == read_histories(features, earlier, [request_time], is_filtered)

    visible = [row for row in earlier if row[4] or not is_filtered][-max_length:]
    assert all(row in visible for row, _ in actual)
    assert actual[-3:] == [(row, 1) for row in visible[-3:]]
    clicks = Counter(row[3] for row, size in actual for _ in range(size))
    assert clicks == Counter(row[3] for row in visible)


def test_each_block_is_clustered_once(store):
    batches = Batches(store, "train", 4, shuffle_seed=0)
    with spy_on_clustering() as spy:
        sizes = [step.batch.cluster_sizes["all"] for e in range(2) for step in batches.iterate(e)]
    # Each of 3 users has 32 training events, of which the last request reads 3 blocks.
    assert 0 < sum(len(call.args[0]) for call in spy.call_args_list) <= 3 * 3 * 8
    assert max(max(part.tolist(), default=0) for part in sizes) > 1


@pytest.mark.parametrize("key", ["features", "by"])
def test_unknown_feature_is_rejected(tmp_path, key):
    with pytest.raises(ValidationError, match=rf"histories.all.cluster.{key} must be .*'user'"):
        make_config(tmp_path, histories={"all": {"cluster": {key: "user"}}})


def test_serving_equals_training(tmp_path):
    values = build_shop_config(tmp_path).model_dump()
    for history in values["data"]["histories"].values():
        history["cluster"] = CLUSTER | {"block_size": 16}
    values["train"]["epochs"] = 1
    served = Served(Config(**values), tmp_path / "run", tmp_path / "export")
    train(served.config, served.run)
    export(served.run, served.export)
    candidates, output = (
        write_rows(tmp_path / "in.parquet", served.test_rows),
        tmp_path / "o.parquet",
    )
    predict(served.export, candidates, output, served.log_file)
    assert_allclose(get_scores(pq.read_table(output)), served.get_trainer_scores(), atol=1e-5)

    # A scorer can't recount item aggregates as of an earlier time, so both sides use a later one.
    row = served.test_rows[0] | {"time": max(row["time"] for row in served.log) + 1}
    history = served.history(row["user"])
    predict(served.export, write_rows(candidates, [row]), output, served.log_file)
    for expected_call_count in (1, 0):
        with spy_on_clustering() as spy:
            scores = served.scorer.score(row["user"], history, [row], time=row["time"])
        assert spy.call_count == expected_call_count
        assert_allclose(scores["click"], pq.read_table(output)["score_click"], atol=1e-5)
    request = {"user": row["user"], "history": history, "candidates": [row], "time": row["time"]}
    batch = served.scorer.score_many([request | {"history": history[:3]}, request])
    assert_allclose(batch[1]["click"], scores["click"], atol=1e-6)


def test_interest_over_the_latest_events_must_not_reach_the_clusters():
    with pytest.raises(UserError, match=r"length=\d+ exceeds its history's cluster.recent=3"):
        build_tiny_config("bst", "data.histories.history.cluster={recent: 3}")
