"""The events that a search retrieved for one request, with the log's raw values."""

import re
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes

from torchrec_ext.batch import ABSENT, UNKNOWN
from torchrec_ext.config.histories import HistoryConfig
from torchrec_ext.config.run import Config
from torchrec_ext.data.encoders import FIRST_ID, Categories
from torchrec_ext.data.events import Events, EventSubset
from torchrec_ext.data.store import Store
from torchrec_ext.data.timestamps import DAY, SECOND
from torchrec_ext.reporting.charts import render_chart
from torchrec_ext.reporting.page import Highlighted, ReportTable, Section, ShadedValue
from torchrec_ext.reporting.probes import Probe, RetrievedEvents

_MAX_ATTRIBUTE_COUNT = 4
_ZERO_FRACTION_PATTERN = r"\.0+(?!\d)"
_RESERVED_ID_LABELS = {ABSENT: "", UNKNOWN: "(rare)"}
_UNITS = {"d": DAY, "h": 3600 * SECOND, "min": 60 * SECOND, "s": SECOND}


def build_retrieval_sections(probe: Probe, config: Config, rows: np.ndarray) -> Iterator[Section]:
    """Yields a section per search, for the positive row of ``rows`` with the longest history."""
    store = probe.store
    for name, search in probe.ranker.fields.get_searches().items():
        history = config.get_history_name(config.model.interests[name])
        lengths = store.get_history_ranges(history, rows)[1]
        index = np.lexsort((lengths, store.get_labels(rows)[:, 0], lengths > 0))[-1]
        retrieved = probe.find_retrieved_events(search, history, rows[index])
        yield _build_section(
            store, name, config.data.histories[history], rows[index], lengths[index], retrieved
        )


def _build_section(
    store: Store, name: str, spec: HistoryConfig, row: int, length: int, retrieved: RetrievedEvents
) -> Section:
    ages, weights, has_labels = retrieved.ages, retrieved.weights, not spec.lists
    header, [candidate] = _describe_rows(store, store.events, np.array([row]), has_labels)
    events = _describe_rows(store, retrieved.events, retrieved.rows, has_labels)[1]
    has_times = not spec.lists or spec.times or spec.gaps
    unit, unit_name = (DAY, "days") if has_times else (SECOND, "events")
    table_rows = [
        [
            *map(_highlight_if_equal, event, candidate),
            _format_age(age) if has_times else int(age // SECOND),
            ShadedValue(weight, weight / weights.max()),
        ]
        for event, age, weight in zip(events, ages, weights, strict=True)
    ]

    def draw(axes: Axes) -> None:
        axes.vlines(ages / unit, 0, weights, linewidth=0.6)
        axes.plot(ages / unit, weights, "o")
        axes.invert_xaxis()

    raw = store.get_raw_rows(np.array([row]))
    user, time = (
        key and raw[key].cast("string")[0] for key in (store.config.user, store.config.time)
    )
    request = "" if user is None else f", for the user {user}"
    request += "" if time is None else f" at {re.sub(_ZERO_FRACTION_PATTERN, '', str(time))}"
    return Section(
        f"Events that {name} retrieved",
        f"Row {np.searchsorted(store.get_split('test')[0], row)} of predictions.parquet"
        f"{request}. The search kept "
        f"{len(events):,} of {length:,} earlier events. Weights are the attention's, averaged over "
        "its heads. Values that match the candidate are highlighted.",
        [
            render_chart(
                "Attention over the history", f"{unit_name} before the request", "weight", draw
            ),
            ReportTable(
                "The candidate, then its events",
                [*header, "age", "weight"],
                [[*candidate, "candidate", ""], *table_rows],
            ),
        ],
    )


def _describe_rows(
    store: Store, events: Events, rows: np.ndarray, has_labels: bool
) -> tuple[list[str], list[tuple[str | int, ...]]]:
    """Returns a header, and each row's item ID, first few item attributes and any labels."""
    schema, selection = store.schema, EventSubset(events, rows)
    vocabularies = {}
    for feature in schema.items:
        encoder = store.features.encoders[feature.name]
        vocabulary = encoder.vocabulary if isinstance(encoder, Categories) else None
        if vocabulary is not None:
            vocabularies[feature.name] = list(_decode_values(selection, feature.name, vocabulary))
    # An item that is only in list columns has no raw ID in the store, but may be in a vocabulary.
    fallbacks = vocabularies.pop(schema.item_id or "", [_RESERVED_ID_LABELS[UNKNOWN]] * len(rows))
    ids = store.get_raw_ids("item").take(events.codes["item"][rows]).to_pylist()
    attributes = list(vocabularies)[:_MAX_ATTRIBUTE_COUNT]
    columns = [
        [fallback if id is None else str(id) for id, fallback in zip(ids, fallbacks, strict=True)],
        *(vocabularies[name] for name in attributes),
        *(store.get_labels(rows).T.astype(int).tolist() if has_labels else ()),
    ]
    header = [str(store.config.item), *attributes, *(schema.tasks if has_labels else ())]
    return header, list(zip(*columns, strict=True))


def _decode_values(selection: EventSubset, feature: str, vocabulary: pa.Array) -> Iterator[str]:
    """Yields each row's values of a feature, decoded with its vocabulary."""
    column, entries = selection[feature]
    for entry in entries[:, None]:
        ids = column.take(entry).values.tolist()
        yield ", ".join(
            _RESERVED_ID_LABELS[id] if id < FIRST_ID else vocabulary[id - FIRST_ID].as_py()
            for id in ids
        )


def _highlight_if_equal(value: str | int, candidate_value: str | int) -> str | int | Highlighted:
    # Two unknown or missing values are not necessarily equal.
    is_value = isinstance(value, str) and value not in _RESERVED_ID_LABELS.values()
    return Highlighted(str(value)) if is_value and value == candidate_value else value


def _format_age(nanoseconds: int) -> str:
    unit = next((unit for unit, size in _UNITS.items() if nanoseconds >= size), "s")
    return f"{nanoseconds / _UNITS[unit]:.1f} {unit}"
