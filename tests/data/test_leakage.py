"""The leakage screen on simulated columns: leaks are detected, and strong features pass."""

import numpy as np
import pyarrow as pa
import pytest

from tests.data.logs import make_config
from torchrec_ext.data.leakage import LeakageScreen, raise_if_leaking
from torchrec_ext.data.leakage_statistics import is_conclusive

SEEDS = range(3)


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits))


def make_screen(labels, **codes):
    return LeakageScreen({"click": labels}, np.arange(len(labels)) < 0.8 * len(labels), codes)


def list_flagged(screen, columns, **options):
    return [
        name
        for name, values in columns.items()
        if is_conclusive(screen.find_leakage(values, **options))
    ]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(("row_count", "rate"), [(200, 0.3), (4000, 0.3), (200_000, 0.002)])
def test_log_columns_that_contain_the_label_are_flagged(row_count, rate, seed):
    generator = np.random.default_rng(seed)
    labels = generator.random(row_count) < rate
    uniform = generator.random(row_count)
    columns = {
        "copy": labels.astype(float),
        "inverse": pa.array(~labels),
        "exit_type": pa.array(["skip", "back", "open", "share"]).take(2 * labels + (uniform < 0.5)),
        "dwell": labels * (1 + uniform),
        "missing_unless_positive": np.where(labels, uniform, np.nan),
    }
    if row_count >= 4000:
        columns["noisy_copy"] = (labels ^ (uniform < rate / 100)).astype(float)
        columns["threshold"] = labels + uniform
    if labels.sum() > 1000:
        columns["later_outcome"] = pa.array(labels & (uniform < 0.5))
    assert list_flagged(make_screen(labels), columns) == list(columns)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("row_count", [200, 4000, 100_000])
def test_strong_log_columns_pass(row_count, seed):
    generator = np.random.default_rng(seed)
    category, score = generator.integers(50, size=row_count), generator.normal(size=row_count)
    for name, values, rates in [
        ("two_categories", category % 2, np.where(category % 2, 0.95, 0.05)),
        ("many_categories", category, np.linspace(0.01, 0.99, 50)[category]),
        ("only_clickable_slot", category, np.where(category < 3, 0.6, 0)),
        ("score", score, sigmoid(3 * score)),
        ("rare_label_score", score, sigmoid(3 * score - 7)),
        ("unique_text", pa.array([f"id{row}" for row in range(row_count)]), 0.5),
    ]:
        screen = make_screen(generator.random(row_count) < rates)
        assert not is_conclusive(screen.find_leakage(values)), name


def test_column_that_explains_most_of_a_label_is_reported_unless_allowed(tmp_path, caplog):
    generator = np.random.default_rng(0)
    labels, uniform = generator.random(4000) < 0.3, generator.random(4000)
    screen = make_screen(labels)
    assert screen.find_leakage(labels ^ (uniform < 0.2)) is None
    leakage = {"copy": screen.find_leakage(labels ^ (uniform < 0.02))}
    raise_if_leaking(leakage, make_config(tmp_path, allow_leakage="copy"))
    assert not caplog.text
    raise_if_leaking(leakage, make_config(tmp_path))
    assert "'copy' may leak a label: it alone explains 9" in caplog.text


def test_log_columns_are_screened_on_training_rows():
    generator = np.random.default_rng(0)
    labels, is_train = generator.random(1000) < 0.3, np.arange(1000) < 800
    screen = make_screen(labels)
    assert screen.find_leakage(np.where(is_train, labels, 0.0))
    assert screen.find_leakage(np.where(is_train, 0.0, labels)) is None


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("quality_scale", [0, 2])
@pytest.mark.parametrize(
    ("row_count", "item_count", "skew"),
    [(4000, 4000, 1), (4000, 200, 3), (50_000, 3000, 4), (100_000, 100, 1)],
)
def test_item_totals_are_flagged_and_item_quality_passes(
    row_count, item_count, skew, quality_scale, seed
):
    generator = np.random.default_rng(seed)
    items = (item_count * generator.random(row_count) ** skew).astype(np.int32)
    quality = generator.normal(size=item_count)
    rates = sigmoid(quality_scale * quality - 1)
    labels = generator.random(row_count) < rates[items]
    rows = np.bincount(items, minlength=item_count)
    clicks = np.bincount(items, labels, item_count)
    training = slice(int(0.8 * row_count))
    leaking = {
        "clicks": clicks,
        "clicks_as_text": pa.array(clicks).cast(pa.string()),
        "log_clicks": np.log1p(clicks),
        "skips": rows - clicks,
        "rate": clicks / rows.clip(min=1),
        "training_clicks": np.bincount(items[training], labels[training], item_count),
    }
    legitimate = {
        "quality": quality,
        "true_rate": rates,
        "expected_clicks": rows * rates,
        "impressions": rows,
        "clicks_in_another_period": generator.binomial(3 * rows, rates),
        "tier": pa.array(np.where(quality > 0, "good", "poor")),
        "title": pa.array([f"item {item}" for item in range(item_count)]),
    }
    screen = make_screen(labels, item=items)
    assert list_flagged(screen, leaking | legitimate, level="item") == list(leaking)
    joined = {"clicks": clicks, "quality": quality}
    assert list_flagged(screen, joined, index=items) == ["clicks"]


@pytest.mark.parametrize("item_count", [20_000, 100_000, 1_000_000])
def test_totals_of_items_with_about_one_row_are_flagged(item_count):
    generator = np.random.default_rng(0)
    items, labels = generator.integers(item_count, size=4000), generator.random(4000) < 0.3
    columns = {
        "clicks": np.bincount(items, labels, item_count),
        "noise": generator.random(item_count),
    }
    assert list_flagged(make_screen(labels, item=items), columns, level="item") == ["clicks"]


@pytest.mark.parametrize("seed", SEEDS)
def test_mean_rating_is_flagged_for_a_thresholded_label(seed):
    generator = np.random.default_rng(seed)
    items, quality = generator.integers(2000, size=40_000), generator.normal(3.5, 0.5, 2000)
    ratings = generator.normal(quality[items], 1).round().clip(1, 5)
    columns = {"mean_rating": np.bincount(items, ratings) / np.bincount(items), "quality": quality}
    screen = make_screen(ratings >= 4, item=items)
    assert list_flagged(screen, columns, level="item") == ["mean_rating"]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("user_count", [100, 1000, 5000])
@pytest.mark.parametrize("min_propensity", [0.2, 0.7, 1])
def test_user_columns_pass_if_a_request_has_at_most_one_click(min_propensity, user_count, seed):
    generator = np.random.default_rng(seed)
    users = generator.integers(user_count, size=10_000)
    propensity = generator.uniform(min_propensity, 1, user_count)
    has_click = generator.random(10_000) < propensity[users]
    labels = (np.arange(4) == generator.integers(4, size=(10_000, 1))) & has_click[:, None]
    columns = {"propensity": propensity, "activity": np.bincount(users, minlength=user_count)}
    screen = make_screen(labels.ravel(), user=users.repeat(4))
    assert list_flagged(screen, columns, level="user") == []
