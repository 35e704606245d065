"""A seeded short-video log with known effects, which ``docs/simulator.md`` describes."""

import hashlib
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.random import Generator
from numpy.typing import ArrayLike

from torchrec_ext.config.simulator import SimulatorConfig

Columns = dict[str, np.ndarray]

# Part of a cached log's name. Increment it whenever equal settings would give other rows.
VERSION = 1

START = 1_704_067_200  # 1 January 2024, in Unix seconds.
DAY_SECONDS = 86_400
PAGE_SECONDS = 120
MAX_PAGES = 5
TOPICS_PER_REQUEST = 2
DRIFT_REQUESTS = 16
ATTRIBUTE_VALUES = 5  # The number of styles, and of kinds of music.
ITEMS_PER_AUTHOR = 10
LATE_FRACTION = 0.15


def position_offset(position: ArrayLike) -> np.ndarray:
    """Returns the simulated position bias: each 0-based position's term in the click logit."""
    return 1.5 - 1.2 * np.log1p(position)


def get_log_name(config: SimulatorConfig) -> str:
    """Returns a directory name that differs whenever the log does."""
    digest = hashlib.sha256(config.model_dump_json().encode()).hexdigest()
    return f"simulator-v{VERSION}-{digest[:12]}"


def write_log(config: SimulatorConfig, directory: Path) -> None:
    """Writes ``events.parquet``, ``users.parquet`` and ``items.parquet``."""
    for name, columns in simulate(config).items():
        pq.write_table(pa.table(columns), directory / f"{name}.parquet")


def simulate(config: SimulatorConfig) -> dict[str, Columns]:
    """Returns the tables ``events``, ``users`` and ``items``. Events are by user and time."""
    rng = np.random.default_rng(config.seed)
    users = _simulate_users(config, rng)
    items = _simulate_items(config, rng)
    requests = _simulate_requests(config, users.pop("joined"), rng)
    request, item = _draw_candidates(config, requests["timestamp"], items, rng)
    del items["released"]

    preference = _compute_preference(
        config, requests["user_id"], request, _take_rows(items, item), rng
    )
    # The feed mostly follows promotion, which has no effect on preference: a confounder.
    priority = items["promotion"][item] + 0.2 * preference + rng.normal(size=len(item))
    order = np.lexsort((-priority, request))
    item, preference = item[order], preference[order]
    position = np.arange(len(request)) - np.searchsorted(request, request)

    events = _take_rows(requests, request) | {"item_id": item, "position": position}
    click_logit = preference + position_offset(position)
    events |= _draw_outcomes(config, click_logit, events["user_id"], _take_rows(items, item), rng)
    events["true_preference"] = _sigmoid(preference).astype(np.float32)
    del items["quality"]
    return {"events": events, "users": users, "items": items}


def _simulate_users(config: SimulatorConfig, rng: Generator) -> Columns:
    return {
        "user_id": np.arange(config.users),
        "age_group": rng.integers(6, size=config.users),
        "region": rng.integers(8, size=config.users),
        "joined": _draw_arrival_times(config, config.users, rng),
    }


def _simulate_items(config: SimulatorConfig, rng: Generator) -> Columns:
    count = config.items
    released = _draw_arrival_times(config, count, rng)
    released[: config.topics] = 0  # Every topic has an item from the start.
    authors = -(-count // ITEMS_PER_AUTHOR)
    author = rng.integers(authors, size=count)
    return {
        "item_id": np.arange(count),
        "topic": np.arange(count) % config.topics,
        "category": rng.integers(config.categories, size=count),
        "author_id": author,
        "style": rng.integers(ATTRIBUTE_VALUES, size=count),
        "music": rng.integers(ATTRIBUTE_VALUES, size=count),
        "promotion": rng.integers(4, size=count),
        "duration": rng.lognormal(3.3, 0.5, count).round(1),
        "quality": rng.normal(0, 0.4, authors)[author] + rng.normal(0, 0.3, count),
        "released": released,
    }


def _draw_arrival_times(config: SimulatorConfig, count: int, rng: Generator) -> np.ndarray:
    """Returns seconds from the log's start: 0 for most, and in its last 30% for the rest."""
    late = rng.random(count) < LATE_FRACTION
    return (late * rng.uniform(0.7, 1, count) * config.days * DAY_SECONDS).astype(np.int64)


def _simulate_requests(config: SimulatorConfig, joined: np.ndarray, rng: Generator) -> Columns:
    """Returns one request per page of each session. A user's sessions never overlap."""
    slot_seconds = MAX_PAGES * PAGE_SECONDS
    slots = config.days * DAY_SECONDS // slot_seconds
    first_slot = joined // slot_seconds
    events_per_session = config.candidates * (MAX_PAGES + 1) / 2
    activity = rng.lognormal(-0.1, 0.45, config.users) * (1 - first_slot / slots)
    sessions = np.ceil(activity * config.events_per_user / events_per_session).astype(np.int64)

    user = np.repeat(np.arange(config.users), sessions)
    user, slot = np.divmod(np.unique(user * slots + rng.integers(first_slot[user], slots)), slots)
    session, page = np.nonzero(np.arange(MAX_PAGES) <= rng.integers(MAX_PAGES, size=(len(user), 1)))
    seconds = page * PAGE_SECONDS + rng.integers(PAGE_SECONDS, size=len(page))
    return {
        "request_id": np.arange(len(page)),
        "user_id": user[session],
        "timestamp": START + slot[session] * slot_seconds + seconds,
        "page": page,
    }


def _draw_candidates(
    config: SimulatorConfig, timestamp: np.ndarray, items: Columns, rng: Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Returns distinct ``(request, item)`` pairs by request. Items are drawn by popularity."""
    # With few topics in a request, recent events cover few topics and whole histories cover all.
    topics = rng.integers(config.topics, size=(len(timestamp), TOPICS_PER_REQUEST))
    topic = topics[:, np.arange(config.candidates) % TOPICS_PER_REQUEST]

    # In order of topic and release, what a request may show of one topic is one range of items.
    span = config.days * DAY_SECONDS
    key = items["topic"] * span + items["released"]
    order = np.argsort(key, kind="stable")
    first = np.searchsorted(key[order], topic * span)
    end = np.searchsorted(key[order], topic * span + (timestamp - START)[:, None], side="right")
    popularity = np.ceil(100 * rng.lognormal(0, 1.2, config.items)).astype(np.int64)
    cumulative_popularity = np.concatenate([[0], popularity.cumsum()])
    drawn = rng.integers(cumulative_popularity[first], cumulative_popularity[end])
    item = order[np.searchsorted(cumulative_popularity, drawn, side="right") - 1]

    item.sort(axis=1)
    request, column = np.nonzero(np.diff(item, axis=1, prepend=-1))
    return request, item[request, column]


def _compute_preference(
    config: SimulatorConfig,
    request_user: np.ndarray,
    request: np.ndarray,
    candidates: Columns,
    rng: Generator,
) -> np.ndarray:
    """Returns each event's click logit, without the position bias."""
    # Independent draws have no low-rank structure for a user's ID embedding to pick up quickly.
    interested = rng.random((config.users, config.topics)) < 0.4
    long_term = np.where(interested[request_user[request], candidates["topic"]], 1.5, -2.7)

    # A user's requests are consecutive, so the affinity is interpolated between random knots.
    knot, fraction = np.divmod(request / DRIFT_REQUESTS, 1)
    knot, category = knot.astype(np.int64), candidates["category"]
    affinities = rng.normal(0, 0.9, (knot[-1] + 2, config.categories))
    drift = (1 - fraction) * affinities[knot, category] + fraction * affinities[knot + 1, category]
    return long_term + drift + candidates["quality"]


def _draw_outcomes(
    config: SimulatorConfig,
    click_logit: np.ndarray,
    user: np.ndarray,
    candidates: Columns,
    rng: Generator,
) -> Columns:
    """Likes and shares follow a click, and depend on attributes that clicks don't."""

    def draw_labels(logit: np.ndarray) -> np.ndarray:
        return (rng.random(len(user)) < _sigmoid(logit)).astype(np.int8)

    style, music = (
        rng.integers(ATTRIBUTE_VALUES, size=config.users)[user] == candidates[attribute]
        for attribute in ("style", "music")
    )
    click = draw_labels(click_logit)
    watched = rng.beta(np.where(click, 4, 1), np.where(click, 2, 12))
    return {
        "click": click,
        "like": click * draw_labels(-3.0 + 3.5 * style),
        "share": click * draw_labels(-4.5 + 1.5 * style + 3.0 * music),
        "watch_time": (watched * candidates["duration"]).round(1),
    }


def _take_rows(table: Columns, rows: np.ndarray) -> Columns:
    return {name: column[rows] for name, column in table.items()}


def _sigmoid(logit: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-logit))
