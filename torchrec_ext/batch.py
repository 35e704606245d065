"""The interface between the data layer and a ranker: a schema once, then batches of requests."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.streamable import Pipelineable

# The first two rows of every table. The vocabulary follows them.
ABSENT, UNKNOWN = 0, 1

TARGET = "target"

type Side = Literal["user", "item", "context"]


def get_sequence_key(sequence: str, feature: str) -> str:
    """The key of ``feature`` in a history, or in the candidates when ``sequence`` is ``TARGET``."""
    return f"{sequence}__{feature}"


@dataclass(frozen=True)
class Categorical:
    """A feature with an embedding table of ``rows`` rows, which gives vectors of width ``dim``.

    Attributes:
        vector_length: For pretrained vectors, the width of their frozen table, whose rows are
            projected to ``dim``. Otherwise 0.
    """

    name: str
    rows: int
    dim: int
    side: Side
    multi_valued: bool = False
    ids_per_value: float = 1.0
    vector_length: int = 0


@dataclass(frozen=True)
class Numeric:
    """A scaled number. With ``state``, it is a count or rate of strictly earlier events."""

    name: str
    side: Side
    state: bool = False


@dataclass(frozen=True)
class Schema:
    """The features of a batch, in order.

    Attributes:
        fields: User and context features.
        items: Item features, the item's ID first if it is one. Histories and candidates share them.
        cross: User-item features of past events: outcomes and recency.
        bias: Display features, read in training only.
        numbers: The columns of ``Batch.numbers``.
        histories: Each history's mean length over the training requests.
        tasks: The columns of ``Batch.labels``.
        user_id: The name of the feature that is the user's ID, if any.
        item_id: Likewise for the item.
        candidates_per_request: The mean over the training requests.
    """

    fields: tuple[Categorical, ...]
    items: tuple[Categorical, ...]
    cross: tuple[Categorical, ...]
    bias: tuple[Categorical, ...]
    numbers: tuple[Numeric, ...]
    histories: dict[str, float]
    tasks: tuple[str, ...]
    user_id: str | None
    item_id: str | None
    candidates_per_request: float = 1.0


class InBatchItems(NamedTuple):
    """A rank's ``P`` positives, and the ``D`` distinct items of all ranks' positives.

    Attributes:
        rows: ``[P]``, each positive's index among the candidates.
        requests: ``[P]``, the index of its request.
        columns: ``[P]``, the index of its item among the distinct ones.
        counts: ``[D]``, each item's number of positives.
        log_probabilities: ``[D]``, the log probability that a batch contains the item.
    """

    rows: Tensor
    requests: Tensor
    columns: Tensor
    counts: Tensor
    log_probabilities: Tensor


@dataclass
class Batch(Pipelineable):
    """``R`` requests with ``C`` candidates in all. Either may be 0.

    Attributes:
        fields: One bag per candidate, keyed by feature name.
        numbers: ``[C, len(schema.numbers)]``, float32 and finite.
        items: Item features of each history, oldest event first, and of the candidates, keyed by
            ``get_sequence_key``. A single-valued feature has ``R`` lengths. A multi-valued one has
            a length per event or candidate, so strides vary by key.
        cross: Cross features of each history, in the same layout.
        time_gaps: For each history, the seconds from every event to its request, as float32.
        candidates: ``[R]``, the number of candidates in each request.
        bias: One bag per candidate. Training batches only.
        labels: ``[C, len(schema.tasks)]``, float32. Absent when scoring unlabelled requests.
        cluster_sizes: For each clustered history, the number of events that each entry represents.
        extra_rows: By vector feature, the vectors that its table lacks. The ID ``rows + k`` denotes
            vector ``k``. Served batches only.
        groups: ``[C]``, each candidate's list for the listwise loss, as an index below ``C``.
        weights: ``[C]``, float32, each candidate's weight in the loss, unless all are 1.
        in_batch: The targets of the in-batch softmax.
    """

    fields: KeyedJaggedTensor | None
    numbers: Tensor
    items: KeyedJaggedTensor | None
    cross: KeyedJaggedTensor | None
    time_gaps: dict[str, Tensor]
    candidates: Tensor
    bias: KeyedJaggedTensor | None = None
    labels: Tensor | None = None
    cluster_sizes: dict[str, Tensor] = field(default_factory=dict)
    extra_rows: dict[str, Tensor] = field(default_factory=dict)
    groups: Tensor | None = None
    weights: Tensor | None = None
    in_batch: InBatchItems | None = None

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        """Returns the batch on ``device``."""
        return self._map_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> "Batch":
        """Returns the batch in pinned memory, from which a copy to a GPU can be asynchronous."""
        return self._map_tensors(lambda tensor: tensor.pin_memory())

    def record_stream(self, stream: torch.Stream) -> None:
        """Prevents the reuse of the batch's device memory until ``stream`` is done with it."""
        self._map_tensors(lambda tensor: tensor.record_stream(stream))

    def _map_tensors(self, function: Callable[[Any], Any]) -> "Batch":
        def apply(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: apply(entry) for name, entry in value.items()}
            if isinstance(value, InBatchItems):
                return InBatchItems(*map(function, value))
            return None if value is None else function(value)

        return Batch(**apply(vars(self)))
