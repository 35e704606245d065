"""Turns rows of encoded events into a ``Batch``, for training and serving alike."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torchrec import KeyedJaggedTensor

from torchrec_ext.batch import TARGET, Batch, Categorical, get_sequence_key
from torchrec_ext.data.encoders import FIRST_ID
from torchrec_ext.data.events import Column, Events, EventSubset, as_read_only, to_offsets
from torchrec_ext.data.features import Features
from torchrec_ext.data.timestamps import SECOND
from torchrec_ext.ops.cpu.jit import jit_kernel
from torchrec_ext.ops.time_gaps import bucket_time_gaps

# A gap's bucket depends only on its float32 exponent, so recency is a lookup like any feature.
_EXPONENTS = torch.arange(255, dtype=torch.int32, device="cpu")
_RECENCY = Column(FIRST_ID + bucket_time_gaps((_EXPONENTS << 23).view(torch.float32)).int().numpy())


@dataclass(frozen=True)
class Sequences:
    """The int64 ``rows`` of several requests end to end, and their ``[R]`` ``lengths``.

    Attributes:
        cluster_sizes: In a clustered history, the number of events that each row represents.
        events: For a history from list columns, its own events, which ``rows`` points into.
        has_relative_times: Whether those events' times count from their request's.
    """

    rows: np.ndarray
    lengths: np.ndarray
    cluster_sizes: np.ndarray | None = None
    events: Events | None = None
    has_relative_times: bool = False


@dataclass(frozen=True)
class KeyInput:
    """One key of a ``KeyedJaggedTensor``: entries of a column, in ``groups`` or each by itself."""

    key: str
    column: Column
    index: np.ndarray
    groups: np.ndarray | None = None


class Assembler:
    """Builds batches for fitted features. It holds no events, and is thread-safe."""

    def __init__(self, features: Features) -> None:
        self._schema = features.build_schema({})
        self._recency = features.get_recency_features()

    def __call__(
        self,
        events: Events,
        candidates: Sequences,
        histories: dict[str, Sequences],
        history_events: Events | None = None,
    ) -> Batch:
        """Returns the batch of some requests, without its bias features.

        Args:
            events: The rows that ``candidates`` points into.
            candidates: At least one row for each request. Its first row gives a request its time.
            histories: Each request's earlier rows, oldest first.
            history_events: The rows that ``histories`` points into, if not ``events``.
        """
        schema, rows, history_events = self._schema, candidates.rows, history_events or events
        targets = EventSubset(events, rows)
        request_times = events.times[rows[to_offsets(candidates.lengths)[:-1]]]
        items, cross, time_gaps = [], [], {}
        for name, history in histories.items():
            subset = EventSubset(history.events or history_events, history.rows)
            origins = np.zeros_like(request_times) if history.has_relative_times else request_times
            gaps = _compute_time_gaps(
                as_read_only(subset.events.times), history.rows, history.lengths, origins
            )
            time_gaps[name] = torch.from_numpy(gaps)
            items += get_sequence_parts(name, schema.items, subset, history.lengths)
            for feature in schema.cross:
                if feature.name in self._recency:
                    key, exponents = get_sequence_key(name, feature.name), gaps.view(np.int32) >> 23
                    cross.append(KeyInput(key, _RECENCY, exponents, history.lengths))
                else:
                    cross += get_sequence_parts(name, [feature], subset, history.lengths)
        items += get_sequence_parts(TARGET, schema.items, targets, candidates.lengths)
        extra_rows = {}
        for feature in schema.items:
            keys = [get_sequence_key(name, feature.name) for name in (*histories, TARGET)]
            if feature.vector_length and len(vectors := _collect_extra_rows(feature, keys, items)):
                extra_rows[feature.name] = torch.from_numpy(vectors)

        numbers = np.empty((len(rows), len(schema.numbers)), np.float32)
        for position, number in enumerate(schema.numbers):
            column, index = targets[number.name]
            numbers[:, position] = column.values[index]
        return Batch(
            fields=build_kjt(
                [KeyInput(field.name, *targets[field.name]) for field in schema.fields]
            ),
            numbers=torch.from_numpy(numbers),
            items=build_sequence_kjt(items),
            cross=build_sequence_kjt(cross),
            time_gaps=time_gaps,
            cluster_sizes={
                name: torch.from_numpy(history.cluster_sizes)
                for name, history in histories.items()
                if history.cluster_sizes is not None
            },
            candidates=torch.from_numpy(candidates.lengths),
            labels=None if events.labels is None else torch.from_numpy(events.labels[rows]).float(),
            extra_rows=extra_rows,
        )


def _collect_extra_rows(feature: Categorical, keys: list[str], parts: list[KeyInput]) -> np.ndarray:
    """Returns the batch's vectors that the table lacks, and gives them their IDs in ``parts``."""
    vectors, next_id = [np.zeros((0, feature.vector_length), np.float32)], feature.rows
    for position, part in enumerate(parts):
        if part.key in keys and part.column.extra_rows is not None:
            ids = part.column.values[part.index]
            used, inverse = np.unique(~ids[ids < 0], return_inverse=True)
            ids[ids < 0] = next_id + inverse
            parts[position] = replace(part, column=Column(ids), index=np.arange(len(ids)))
            vectors.append(part.column.extra_rows[used])
            next_id += len(used)
    return np.concatenate(vectors)


def get_sequence_parts(
    sequence: str, features: Iterable[Categorical], rows: EventSubset, lengths: np.ndarray
) -> list[KeyInput]:
    """Returns a sequence's keys. Lengths are per row if multi-valued, and otherwise per request."""
    return [
        KeyInput(
            get_sequence_key(sequence, feature.name),
            *rows[feature.name],
            groups=None if feature.multi_valued else lengths,
        )
        for feature in features
    ]


def build_sequence_kjt(parts: list[KeyInput]) -> KeyedJaggedTensor | None:
    """Like `build_kjt`, with variable strides if any feature is multi-valued."""
    return build_kjt(parts, is_variable=any(part.groups is None for part in parts))


def build_kjt(parts: list[KeyInput], is_variable: bool = False) -> KeyedJaggedTensor | None:
    """Gathers every part directly into one tensor. Returns ``None`` if there are none."""
    if not parts:
        return None
    lengths = [_get_lengths(part) for part in parts]
    sizes = [int(part.sum()) for part in lengths]
    values, start = np.empty(sum(sizes), np.int64), 0
    for part, size in zip(parts, sizes, strict=True):
        part.column.gather(part.index, values[start : start + size])
        start += size
    return KeyedJaggedTensor(
        keys=[part.key for part in parts],
        values=torch.from_numpy(values),
        lengths=torch.from_numpy(np.concatenate(lengths, dtype=np.int64)),
        stride=None if is_variable else len(lengths[0]),
        stride_per_key_per_rank=[[len(part)] for part in lengths] if is_variable else None,
        length_per_key=sizes,
    )


def _get_lengths(part: KeyInput) -> np.ndarray:
    if part.groups is None:
        return part.column.get_lengths(part.index)
    if part.column.offsets is None:
        return part.groups
    return np.diff(to_offsets(part.column.get_lengths(part.index))[to_offsets(part.groups)])


@jit_kernel
def _compute_time_gaps(
    times: np.ndarray, rows: np.ndarray, lengths: np.ndarray, request_times: np.ndarray
) -> np.ndarray:
    out = np.empty(len(rows), np.float32)
    start = 0
    for request in range(len(lengths)):
        for index in range(start, start + lengths[request]):
            gap = request_times[request] - times[np.uint64(rows[np.uint64(index)])]
            out[np.uint64(index)] = gap * (1 / SECOND)
        start += lengths[request]
    return out
