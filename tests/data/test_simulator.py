import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from torchrec_ext.config.simulator import SimulatorConfig
from torchrec_ext.data.simulator import DAY_SECONDS, START, position_offset, simulate


@pytest.fixture(scope="module")
def log():
    """The default events, joined with their items."""
    tables = simulate(SimulatorConfig())
    events = tables["events"]
    return events | {name: column[events["item_id"]] for name, column in tables["items"].items()}


def select_last_fifth(log):
    return log["timestamp"] > START + 48 * DAY_SECONDS


def sum_earlier(log, values, within=None, last=10**9):
    """Sums ``values`` over the user's ``last`` strictly earlier events with the same ``within``."""
    group = log["user_id"] * 1000 + (log[within] if within else 0)
    order = np.argsort(group, kind="stable")
    request_keys = (group * 10**7 + log["request_id"])[order]
    end = np.searchsorted(request_keys, request_keys)
    start = np.maximum(np.searchsorted(group[order], group[order]), end - last)
    cumulative = np.concatenate([[0], values[order].cumsum()])
    sums = np.empty(len(order))
    sums[order] = cumulative[end] - cumulative[start]
    return sums


def compute_oracle_auc(log, match, label="click", **window):
    """The AUC, on the last fifth of the log, of the label's earlier rate among matching items."""
    positives, event_counts = np.zeros((2, len(log[label])))
    for value in np.unique(log[match]):
        same = log[match] == value
        positives += same * sum_earlier(log, same * log[label], **window)
        event_counts += same * sum_earlier(log, same, **window)
    rate = (positives + log[label].mean()) / (event_counts + 1)
    is_late = select_last_fifth(log)
    return roc_auc_score(log[label][is_late], rate[is_late])


def test_only_a_search_of_the_whole_history_reveals_long_term_interests(log):
    log = {name: column[log["user_id"] < 60] for name, column in log.items()}
    whole = compute_oracle_auc(log, "topic")
    assert whole > 0.8
    assert whole > compute_oracle_auc(log, "topic", last=50) + 0.1
    assert whole > compute_oracle_auc(log, "topic", within="category", last=32) + 0.05
    assert compute_oracle_auc(log, "category") < 0.6


def logit(probability):
    return np.log(probability / (1 - probability))


def test_recent_events_of_a_category_reveal_the_drift(log):
    preference = logit(log["true_preference"].astype(float))
    for column in (log["user_id"] * 1000 + log["topic"], log["item_id"]):
        means = np.bincount(column, preference) / np.bincount(column).clip(1)
        preference = preference - means[column]

    def compute_correlation(**window):
        is_late = select_last_fifth(log)
        return np.corrcoef(preference[is_late], sum_earlier(log, preference, **window)[is_late])[
            0, 1
        ]

    # The whole history includes the recent events, so it keeps a diluted part of their signal.
    assert (
        compute_correlation(within="category", last=5)
        > 2 * compute_correlation(within="category")
        > 0
    )


def test_likes_and_shares_depend_on_attributes_that_clicks_do_not(log):
    clicked = {name: column[log["click"] == 1] for name, column in log.items()}
    assert clicked["like"].sum() == log["like"].sum() > log["share"].sum() == clicked["share"].sum()
    for label, attribute in ("like", "style"), ("share", "music"):
        assert compute_oracle_auc(clicked, attribute, label) > 0.7
        groups = log["user_id"] * 1000 + log[attribute]
        other_rates = np.bincount(groups, log[label])[groups] - log[label]
        other_rates /= np.bincount(groups, log["click"])[groups].clip(1)
        assert abs(np.corrcoef(other_rates, log["true_preference"])[0, 1]) < 0.05
    assert clicked["watch_time"].mean() > 2 * log["watch_time"].mean()


def test_clicks_follow_true_preference_and_the_position_curve(log):
    position = log["position"]
    expected = 1 / (1 + np.exp(-logit(log["true_preference"]) - position_offset(position)))
    errors = np.bincount(position, log["click"] - expected) / np.bincount(position)
    assert np.abs(errors).max() < 0.01


def test_promotion_affects_clicks_only_through_position(log):
    def compute_lift(column):
        return log[column][log["promotion"] == 3].mean() - log[column][log["promotion"] == 0].mean()

    assert compute_lift("click") > 0.12
    assert abs(compute_lift("true_preference")) < 0.02


def test_activity_and_popularity_are_skewed_and_some_arrive_late(log):
    assert 150_000 < len(log["click"]) < 250_000
    is_late = select_last_fifth(log)
    for column in "user_id", "item_id":
        counts = np.bincount(log[column])
        assert np.quantile(counts, 0.9) > 3 * np.quantile(counts, 0.1)
        assert np.isin(log[column][is_late], log[column][~is_late], invert=True).mean() > 0.02


SIZES = dict.fromkeys(["users", "topics", "categories", "candidates", "days"], st.integers(1, 6))


@given(
    st.builds(
        SimulatorConfig, events_per_user=st.integers(1, 99), items=st.integers(6, 40), **SIZES
    )
)
def test_request_has_one_user_and_time_and_distinct_items(config):
    events = simulate(config)["events"]
    assert set(events["user_id"]) == set(range(config.users))
    requests = np.unique(events["request_id"])
    assert len(set(zip(events["user_id"], events["timestamp"], strict=True))) == len(requests)
    for request in requests:
        rows = events["request_id"] == request
        assert len(set(events["timestamp"][rows])) == len(set(events["user_id"][rows])) == 1
        assert events["position"][rows].tolist() == list(range(len(set(events["item_id"][rows]))))
    assert events["position"].max() < config.candidates


def test_log_is_deterministic_for_a_seed():
    first, again, other = (simulate(SimulatorConfig(users=5, seed=seed)) for seed in (0, 0, 1))
    np.testing.assert_equal(first, again)
    assert not np.array_equal(first["events"]["click"], other["events"]["click"])


def test_too_few_items_are_rejected():
    with pytest.raises(ValueError, match="at least topics"):
        SimulatorConfig(items=3)
