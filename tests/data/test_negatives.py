from itertools import chain

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from tests.data.logs import START, log_rows, make_config, unpack_batch, write_csv
from tests.data.purchases import ITEM_COUNT, make_implicit_config, simulate_purchases, write_items
from torchrec_ext.config.loading import load_config
from torchrec_ext.config_generator.command import init
from torchrec_ext.data.batches import Batches
from torchrec_ext.data.item_dependence import raise_if_negatives_are_identifiable
from torchrec_ext.data.negatives import sample_items
from torchrec_ext.data.prepare import prepare
from torchrec_ext.errors import UserError

ROWS = simulate_purchases(300)
# The last item is bought only after the training period.
ROWS[-1] |= {"item": "new", "category": "c0"}
AGGREGATES = {
    "user_events": ["user"],
    "item_events": ["item"],
    "category_events": ["category"],
    "user_item_events": ["user", "item"],
    "user_category_events": ["user", "category"],
    "user_device_events": ["user", "device"],
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    write_items(directory := tmp_path_factory.mktemp("purchases"))
    counts = {name: {"kind": "count", "by": by} for name, by in AGGREGATES.items()}
    features = {
        "user": {"user": {}, "user_events": counts.pop("user_events")},
        "item": {"item": {}, "category": {}, "topic": {}},
        "context": {"device": {}, **counts},
    }
    return prepare(make_implicit_config(directory, ROWS, features=features, items="items.csv"))


def list_candidates(store, split, batch_size, epoch=0, start=0, world_size=1, **options):
    """Returns each step's sorted (row, item, label) triples, over all ranks."""
    by_rank = [
        Batches(store, split, batch_size, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]
    return [
        sorted(
            triple
            for step in steps
            for triple in zip(step.rows, step.items, step.batch.labels[:, 0].tolist(), strict=True)
        )
        for steps in zip(*(batches.iterate(epoch, start) for batches in by_rank), strict=True)
    ]


@given(st.lists(st.lists(st.integers(0, 4), min_size=1, max_size=7), max_size=5), st.integers(0))
def test_sampled_items_are_uniform_over_those_outside_the_request(requests, seed):
    items, sizes = (np.array(v, np.int64) for v in ([*chain(*requests)], list(map(len, requests))))
    sampled = sample_items(items, sizes, np.arange(len(items)), 5, 1000, seed)
    for draws, request in zip(sampled, (r for r in requests for _ in r), strict=True):
        eligible = set(range(5)) - set(request) or set(range(5))
        expected = [(item in eligible) / len(eligible) for item in range(5)]
        assert set(draws) == eligible
        np.testing.assert_allclose(np.bincount(draws, minlength=5) / 1000, expected, atol=0.07)


@pytest.mark.parametrize("split", ["train", "test"])
def test_candidates_have_their_own_items_inputs_at_the_request_time(store, split):
    def encode(name, value):
        return store.features.encode(name, pa.array([value])).values.tolist()[0]

    categories = {row["item"]: row["category"] for row in ROWS}
    devices = {row["time"]: row["device"] for row in ROWS}
    step = next(Batches(store, split, 80, shuffle_seed=0).iterate())
    items = store.get_raw_ids("item").take(step.items).to_pylist()
    raw_rows = store.get_raw_rows(step.rows).to_pylist()
    assert step.batch.labels[:, 0].tolist() == [1, 0, 0, 0] * (len(items) // 4)
    for actual, row, item in zip(
        unpack_batch(step.batch, store.schema), raw_rows, items, strict=True
    ):
        row |= {"item": item, "category": categories[item], "device": devices[row["time"]]}
        earlier = [other for other in ROWS if other["time"] < row["time"]]
        for name, by in AGGREGATES.items():
            count = sum(all(other[key] == row[key] for key in by) for other in earlier)
            expected = store.features.encoders[name].encode(np.array([count])).values[0]
            assert actual[name] == pytest.approx(expected), name
        assert actual["target__category"] == encode("category", row["category"])
        assert actual["device"] == [encode("device", row["device"])]
        assert len(actual["all__item"]) == sum(other["user"] == row["user"] for other in earlier)


def test_training_negatives_are_items_with_a_training_row(store):
    def list_negatives(split):
        steps = list_candidates(store, split, 4096)
        codes = [item for step in steps for _, item, label in step if not label]
        return set(store.get_raw_ids("item").take(codes).to_pylist())

    training_items = set(store.get_raw_rows(store.get_split("train")[0])["item"].to_pylist())
    assert list_negatives("train") == training_items
    assert "new" in (held_out := list_negatives("validation") | list_negatives("test"))
    assert f"i{ITEM_COUNT}" not in held_out


def test_negatives_depend_on_the_epoch_and_not_on_the_world_size_or_the_start(store):
    steps = list_candidates(store, "train", 256, shuffle_seed=1)
    assert list_candidates(store, "train", 256, shuffle_seed=1, world_size=3) == steps
    position = next(Batches(store, "train", 256, shuffle_seed=1).iterate()).position
    assert list_candidates(store, "train", 256, shuffle_seed=1, start=position) == steps[1:]
    next_epoch = list_candidates(store, "train", 256, shuffle_seed=1, epoch=1)
    assert sorted(chain(*next_epoch)) != sorted(chain(*steps))
    assert max(map(len, steps)) <= 256


def test_evaluation_negatives_are_independent_of_the_batch_size(store):
    small, large = ([*chain(*list_candidates(store, "test", size))] for size in (24, 4096))
    assert small == large


@pytest.mark.parametrize(
    ("side", "feature", "message"),
    [
        ("item", {"price": {"kind": "numeric"}}, "a sampled negative has no value"),
        ("context", {"price": {"kind": "numeric"}}, "'price', whose value follows the row's item"),
        ("context", {"category": {}}, "'category', whose value follows the row's item"),
    ],
)
def test_item_columns_that_negatives_would_inherit_are_rejected(tmp_path, side, feature, message):
    config = make_implicit_config(tmp_path, ROWS, features={side: feature}, histories={})
    with pytest.raises(UserError, match=message):
        raise_if_negatives_are_identifiable(prepare(config))


def test_context_of_the_request_and_allowed_columns_are_accepted(tmp_path):
    context = {"device": {}, "time": {"kind": "numeric"}, "category": {}}
    settings = {"features": {"context": context}, "histories": {}, "allow_leakage": "category"}
    raise_if_negatives_are_identifiable(prepare(make_implicit_config(tmp_path, ROWS, **settings)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"implicit": None}, "if every row is a positive, set implicit"),
        ({"tasks": {"click": "click"}}, "implicit takes no tasks"),
        ({"bias": {"position": "rank"}}, "and no bias"),
        ({"features": {"item": {"item": {}, "rate": {"kind": "mean"}}}}, "rate.kind must be count"),
    ],
)
def test_settings_that_need_labels_are_rejected(tmp_path, settings, message):
    with pytest.raises(ValidationError, match=message):
        make_implicit_config(tmp_path, None, **settings)


def test_init_omits_item_totals_of_an_implicit_log_and_keeps_true_popularity(tmp_path):
    generator = np.random.default_rng(0)
    odds = generator.lognormal(size=600)
    items = generator.choice(600, 5000, p=odds / odds.sum())
    rows = [{"user": n % 50, "item": item, "time": START + 60 * n} for n, item in enumerate(items)]
    write_csv(tmp_path / "events.csv", rows)
    totals = np.bincount(items, minlength=600)
    table = [{"item": n, "sales": totals[n], "demand": round(odds[n], 3)} for n in range(600)]
    write_csv(tmp_path / "items.csv", table)
    roles = {"user": "user", "item": "item", "time": "time", "items": tmp_path / "items.csv"}
    text = init(tmp_path / "events.csv", tmp_path / "config.yaml", labels=[], **roles)
    assert "sales (items): leaks a label" in text
    assert "demand" in load_config(tmp_path / "config.yaml").data.features.item


def test_down_sampling_keeps_positives_and_the_expected_weight_of_negatives(tmp_path):
    rows = [
        row | {"click": int(n % 10 == 0), "like": int(n % 10 == 1), "weight": 2 + 4 * (n % 2)}
        for n, row in enumerate(log_rows(2000))
    ]
    tasks = {"click": "click", "like": "like"}
    store = prepare(make_config(tmp_path, rows, tasks=tasks, weight="weight", histories={}))
    options = {"shuffle_seed": 0, "negative_rate": 0.25}
    steps = list(Batches(store, "train", 64, **options).iterate())
    weights = np.concatenate([step.batch.weights for step in steps])
    is_positive = np.concatenate([step.batch.labels.any(1) for step in steps])
    assert is_positive.sum() == 320
    assert (set(weights[is_positive]), set(weights[~is_positive])) == ({0.5, 1.5}, {2, 6})
    assert weights[~is_positive].sum() == pytest.approx(1280, rel=0.15)
    assert len(weights) / len(steps) == pytest.approx(64, rel=0.15)
    assert sum(step.global_rows for step in steps) == 1600
    one_rank = list_candidates(store, "train", 64, **options)
    assert list_candidates(store, "train", 64, world_size=3, **options) == one_rank
    assert list_candidates(store, "train", 64, epoch=1, **options) != one_rank
    # A small batch may lose every row.
    options |= {"world_size": 2, "group_size": 2, "start": 760, "negative_rate": 0.01}
    assert [] in list_candidates(store, "train", 1, **options)


@pytest.mark.parametrize(
    ("weight", "message"),
    [(-1, "-1.* is not a weight"), ("", "is not a weight"), (0, "mean weight is 0")],
)
def test_invalid_weights_are_rejected(tmp_path, weight, message):
    rows = [row | {"weight": weight} for row in log_rows()]
    with pytest.raises(UserError, match=f"'weight'.*{message}"):
        prepare(make_config(tmp_path, rows, weight="weight"))
