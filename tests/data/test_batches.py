import pickle
import random

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.logs import START, load_examples, make_config, unpack_batch, unpack_kjt
from torchrec_ext.data.assemble import Assembler, Sequences
from torchrec_ext.data.batches import Batches
from torchrec_ext.data.events import Events
from torchrec_ext.data.features import Features
from torchrec_ext.data.prepare import prepare
from torchrec_ext.errors import UserError

SETTINGS = {
    "request": "request",
    "max_candidates": 5,
    "features": {
        "user": {"user": {}},
        "item": {"tags": {"separator": "|"}, "item": {}},
        "context": {"position": {"kind": "numeric"}},
        "outcome": {"click": {}, "recency": {"kind": "recency"}},
    },
    "bias": {"position": "position", "neighbours": {"feature": "item", "count": 2}},
}


@pytest.fixture(scope="module")
def rows():
    generator, rows = random.Random(0), []
    for request in range(120):
        # Two requests share each time, and user 0 has most of the events.
        shared = {"user": generator.choice([0, 0, 0, 1, 2, 3]), "time": START + request // 2}
        for position, item in enumerate(generator.sample(range(30), generator.randint(1, 7))):
            displayed = {"item": item, "tags": "|".join("abcdef"[: item % 7]), "position": position}
            rows.append(shared | displayed | {"request": request, "click": generator.randint(0, 1)})
    generator.shuffle(rows)
    return rows


@pytest.fixture(scope="module")
def store(rows, tmp_path_factory):
    return prepare(make_config(tmp_path_factory.mktemp("log"), rows, **SETTINGS))


def collect_steps(store, split, batch_size, world_size, seed, epoch=0, start=0):
    """For each step, every rank's part."""
    ranks = [
        Batches(store, split, batch_size, rank=rank, world_size=world_size, shuffle_seed=seed)
        for rank in range(world_size)
    ]
    return list(zip(*(batches.iterate(epoch, start) for batches in ranks), strict=True))


def get_global_batches(steps):
    return [
        sorted(row for local_step in step for row in local_step.rows.tolist()) for step in steps
    ]


@given(
    split=st.sampled_from(["train", "validation", "test"]),
    batch_size=st.integers(3, 200),
    world_size=st.integers(1, 5),
    seed=st.none() | st.integers(0, 3),
)
def test_each_row_is_batched_once_on_any_world_size(store, split, batch_size, world_size, seed):
    steps = collect_steps(store, split, batch_size, world_size, seed)
    batches = get_global_batches(steps)
    assert sorted(row for batch in batches for row in batch) == store.get_split(split)[0].tolist()
    assert batches == get_global_batches(collect_steps(store, split, batch_size, 1, seed))
    assert max(map(len, batches)) <= max(batch_size, 5)
    assert steps[-1][0].position == Batches(store, split, 1).request_count
    for step, batch in zip(steps, batches, strict=True):
        assert {(local_step.global_rows, local_step.position) for local_step in step} == {
            (len(batch), step[0].position)
        }


def test_resumes_from_a_position_on_another_world_size(store):
    all_steps = collect_steps(store, "train", 32, 2, seed=1, epoch=3)
    resumed = collect_steps(store, "train", 32, 3, seed=1, epoch=3, start=all_steps[4][0].position)
    assert get_global_batches(resumed) == get_global_batches(all_steps[5:])
    assert collect_steps(store, "train", 32, 3, seed=1, start=all_steps[-1][0].position) == []


def test_shuffles_are_uncorrelated_across_seeds_and_epochs(store):
    orders = [
        np.concatenate([step.rows for (step,) in collect_steps(store, "train", 64, 1, seed, epoch)])
        for seed, epoch in [(None, 0), (0, 0), (0, 1), (1, 0)]
    ]
    assert np.abs(np.corrcoef(orders) - np.eye(4)).max() < 0.3


def test_inputs_are_batch_invariant(store):
    def collect_inputs(steps):
        local_steps = [local_step for step in steps for local_step in step]
        return {
            row: example
            for local_step in local_steps
            for row, example in zip(
                local_step.rows, unpack_batch(local_step.batch, store.schema), strict=True
            )
        }

    assert collect_inputs(collect_steps(store, "train", 1, 1, None)) == collect_inputs(
        collect_steps(store, "train", 50, 3, 0)
    )


def test_ranks_are_balanced_by_events_and_rows(store):
    (step,) = collect_steps(store, "train", 10_000, 3, seed=0)
    for sizes in ([len(s.batch.time_gaps["all"]) for s in step], [len(s.rows) for s in step]):
        assert max(sizes) < 1.25 * np.mean(sizes)


def test_an_empty_rank_gets_the_same_keys_and_layout(store):
    full, empty = (
        next(Batches(store, "test", 1, rank=rank, world_size=2, bias=True).iterate()).batch
        for rank in (0, 1)
    )
    assert empty.numbers.shape == empty.labels.shape == (0, 1)
    for name in ("fields", "items", "cross", "bias"):
        some, none = getattr(full, name), getattr(empty, name)
        assert unpack_kjt(none) == {key: [] for key in unpack_kjt(some)}
        assert none.variable_stride_per_key() == some.variable_stride_per_key() == (name == "items")


def test_histories_can_be_omitted(store):
    batch = next(Batches(store, "test", 8, histories=()).iterate()).batch
    assert batch.items.keys() == ["target__item", "target__tags"]
    assert (batch.cross, batch.bias, batch.time_gaps) == (None, None, {})
    with pytest.raises(UserError, match="no 'carts'"):
        Batches(store, "test", 8, histories=["carts"])


def test_neighbours_are_the_nearest_rows_of_the_whole_request(store, rows):
    vocabulary = [None, None, *map(int, store.features.encoders["item"].vocabulary.to_pylist())]
    displayed = {(row["request"], row["position"]): row["item"] for row in rows}
    expected = []
    for row in rows:
        others = [
            p for request, p in displayed if request == row["request"] and p != row["position"]
        ]
        nearest = sorted(sorted(others, key=lambda p: abs(p - row["position"]))[:2])
        near = [displayed[row["request"], position] for position in nearest]
        expected.append((row["time"], row["item"], row["position"] + 2, near))
    actual = [
        (e["raw"][2], vocabulary[e["bias_target"][0]], *e["bias_position"], near)
        for e in load_examples(store)
        for near in [[vocabulary[item] for item in e["bias_neighbours"]]]
    ]
    assert sorted(actual) == sorted(expected)


def test_request_codes_follow_the_request_column(store, rows):
    sizes = np.bincount(store.get_request_codes(np.arange(len(rows))))
    assert sorted(sizes) == sorted(np.bincount([row["request"] for row in rows]))


def test_the_catalogue_has_each_item_once_with_its_features(store):
    listed = [
        pair
        for items in map(unpack_kjt, store.iterate_item_features(7))
        for pair in zip(items["target__item"][0], items["target__tags"], strict=True)
    ]
    assert len(listed) == 30
    assert dict(listed) == {e["target__item"]: e["target__tags"] for e in load_examples(store)}


def test_saved_features_turn_a_raw_request_into_the_same_batch(store, rows, tmp_path):
    store.features.save(tmp_path / "features")
    features = Features.load(tmp_path / "features", store.config)
    step = next(Batches(store, "test", 1).iterate())

    def encode(store_rows, sides, hidden):
        raw = {(row["user"], row["item"], row["time"]): row for row in rows}
        keys = zip(*store.get_raw_rows(store_rows).to_pydict().values(), strict=True)
        table = pa.Table.from_pylist([raw[key] for key in keys]).drop_columns(hidden)
        times = features.time_parser.parse(table["time"].combine_chunks())
        columns = {
            name: features.encode(name, table[spec.column or name].combine_chunks())
            for side, name, spec in store.config.features.list_entries()
            if side in sides and hasattr(spec, "column")
        }
        return Events(times, columns)

    def to_single_request(events):
        return Sequences(np.arange(len(events.times)), np.array([len(events.times)]))

    history = store.histories["all"].read(store.get_history_ranges("all", step.rows[:1]))
    past = encode(history.rows, ["item", "outcome"], ["position"])
    candidates = encode(step.rows, ["user", "item", "context"], ["click"])
    batch = Assembler(features)(
        candidates, to_single_request(candidates), {"all": to_single_request(past)}, past
    )
    assert len(past.times) > 10
    assert unpack_batch(batch, store.schema) == unpack_batch(step.batch, store.schema)


def test_a_pickled_store_holds_no_events(store):
    pickled = pickle.dumps(store)
    assert b"numpy" not in pickled
    assert pickle.loads(pickled).schema == store.schema
