"""Merges requests that were encoded separately, so that they share one forward pass."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from torchrec_ext.data.assemble import Sequences
from torchrec_ext.data.events import Column, Events, to_offsets


@dataclass(frozen=True)
class BatchPart:
    """The arguments of `Assembler` for some requests.

    Attributes:
        output_rows: Each candidate's row in the results.
        cost: The size, as a fraction of a full batch.
    """

    events: Events
    candidates: Sequences
    histories: dict[str, Sequences]
    history_events: Events
    output_rows: np.ndarray
    cost: float


def merge_parts(parts: Iterable[BatchPart]) -> Iterator[BatchPart]:
    """Concatenates consecutive parts while their total cost is at most 1."""
    group, group_cost = list[BatchPart](), 0.0
    for part in parts:
        if group and group_cost + part.cost > 1:
            yield _concatenate_parts(group)
            group, group_cost = [], 0.0
        group.append(part)
        group_cost += part.cost
    if group:
        yield _concatenate_parts(group)


def _concatenate_parts(parts: list[BatchPart]) -> BatchPart:
    if len(parts) == 1:
        return parts[0]
    events, offsets = _concatenate_events([part.events for part in parts])
    history_events, history_offsets = _concatenate_events([part.history_events for part in parts])
    histories = {
        name: _concatenate_sequences([part.histories[name] for part in parts], history_offsets)
        for name in parts[0].histories
    }
    return BatchPart(
        events,
        _concatenate_sequences([part.candidates for part in parts], offsets),
        histories,
        history_events,
        np.concatenate([part.output_rows for part in parts]),
        sum(part.cost for part in parts),
    )


def _concatenate_events(parts: list[Events]) -> tuple[Events, np.ndarray]:
    """Returns the events, whose columns must have an entry per row, and each part's first row."""
    columns = {
        name: Column.concatenate([part.columns[name] for part in parts])
        for name in parts[0].columns
    }
    offsets = to_offsets(np.array([len(part.times) for part in parts]))
    return Events(np.concatenate([part.times for part in parts]), columns), offsets[:-1]


def _concatenate_sequences(parts: list[Sequences], row_offsets: np.ndarray) -> Sequences:
    events = None
    if list_events := [part.events for part in parts if part.events]:
        events, row_offsets = _concatenate_events(list_events)
    sizes = [part.cluster_sizes for part in parts if part.cluster_sizes is not None]
    return Sequences(
        np.concatenate([part.rows + start for part, start in zip(parts, row_offsets, strict=True)]),
        np.concatenate([part.lengths for part in parts]),
        np.concatenate(sizes) if sizes else None,
        events,
        parts[0].has_relative_times,
    )
