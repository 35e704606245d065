"""Scores raw requests with an export."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from os import PathLike
from pathlib import Path
from time import time_ns
from typing import Any, Literal, overload

import numpy as np
import pyarrow as pa
import torch

from torchrec_ext.data.reader import add_error_context
from torchrec_ext.errors import UserError
from torchrec_ext.serving.engine import EncodedCandidates, Engine
from torchrec_ext.serving.export_files import read_export
from torchrec_ext.serving.item_search import ItemVectorIndex, list_item_ids
from torchrec_ext.serving.request_encoder import MAX_CANDIDATES, RequestEncoder

type Requests = Iterable[Mapping[str, Any]]

_WARM_UP_LENGTH, _WARM_UP_CANDIDATES = 16_384, 64

_REQUEST_KEYS = ("user", "history", "candidates", "time", "context")


class Scores(dict[str, np.ndarray]):
    """Each task's probabilities, in the order of the candidates.

    Attributes:
        combined: Their mean under ``model.serving_weights``, to rank by.
    """

    combined: np.ndarray


class Scorer:
    """An exported ranker. It is thread-safe. Create one with `load`.

    Example::

        scorer = Scorer.load("export")
        history = [{"item_id": 12, "timestamp": 1700000000, "click": 1}]
        scores = scorer.score(7, history, [3, 4, {"item_id": "new", "topic": 5}])
        scores["click"]  # [3]

    Attributes:
        tasks: The tasks' names.
        has_towers: Whether the model has user and item vectors, and so can retrieve.
        history_columns: The columns that past events must have.
        candidate_columns: The columns that the candidates, or else the context, must have.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._encoder = engine, RequestEncoder(engine)
        self.tasks = engine.encoding.config.data.task_names
        self.has_towers = bool(engine.encoding.config.model.towers)
        self.history_columns = self._encoder.history_columns
        self.candidate_columns = self._encoder.candidate_columns

    @classmethod
    def load(cls, path: str | PathLike[str], device: str | torch.device = "cpu") -> "Scorer":
        """Opens an export, and scores a warm-up request so that the first real one isn't slow."""
        scorer = cls(engine := read_export(Path(path), torch.device(device)))
        config = engine.encoding.config
        for name, layer in engine.ranker.fields.get_searches().items():
            history = config.data.histories[config.get_history_name(config.model.interests[name])]
            layer.warm_up(min(history.max_length, _WARM_UP_LENGTH), _WARM_UP_CANDIDATES)
        scores = scorer.score(None, None, [dict.fromkeys(scorer.candidate_columns)])
        if not np.isfinite(scores.combined).all():
            raise UserError(f"The export {path} can't be used: its scores are NaN.")
        return scorer

    def score(
        self,
        user: Any,
        history: Any,
        candidates: Any,
        *,
        time: Any = None,
        context: Mapping[str, Any] | None = None,
    ) -> Scores:
        """Scores one user's candidates. Values are raw, under the log's column names.

        Args:
            user: An ID, a dict of the ID and attributes, or ``None`` for an anonymous user.
            history: The user's events in any order, or ``None``. Only those of strictly earlier
                requests count. A list of IDs or dicts, a dict of arrays, or a table. For a model
                that was trained on list columns, a dict of those lists.
            candidates: In the same forms. Omitted attributes come from the export.
            time: A ``datetime``, or a time in the log's format. By default, the candidates' time
                column if they have one, and otherwise now.
            context: Columns that all the candidates share.
        """
        encoded, count = self._encoder.encode(user, history, candidates, time, context)
        return self._to_scores(*(array[:count] for array in self._engine.score_many([encoded])[0]))

    @overload
    def score_many(
        self, requests: Requests, *, return_errors: Literal[False] = False
    ) -> list[Scores]: ...

    @overload
    def score_many(
        self, requests: Requests, *, return_errors: bool
    ) -> list[Scores | UserError]: ...

    def score_many(self, requests: Requests, *, return_errors: bool = False) -> list[Any]:
        """Scores several requests in shared batches. Each gets the scores that `score` gives it.

        Args:
            requests: Dicts of the arguments of `score`. Only ``candidates`` is required.
            return_errors: Whether an invalid request's result is its ``UserError``. By default,
                the first one is raised, with the request's index.
        """
        if isinstance(requests, Mapping | str) or not isinstance(requests, Iterable):
            raise UserError(f"requests: expected a list of dicts; got {requests!r:.200}")
        results: dict[int, Scores | UserError] = {}
        encoded_requests, candidate_counts = [], {}
        for index, request in enumerate(requests):
            try:
                encoded, candidate_counts[index] = self._encode_request(request)
                encoded_requests.append(encoded)
            except UserError as error:
                if not return_errors:
                    raise UserError(f"requests[{index}]: {error}") from None
                results[index] = error
        outputs = self._engine.score_many(encoded_requests)
        for (index, count), arrays in zip(candidate_counts.items(), outputs, strict=True):
            results[index] = self._to_scores(*(array[:count] for array in arrays))
        return [results[index] for index in range(len(results))]

    def retrieve(
        self, user: Any, history: Any, k: int = 10, *, time: Any = None, exclude: Any = None
    ) -> tuple[list[str], Scores]:
        """Returns a two-tower model's ``k`` best items, in descending order, and their scores.

        The search is exact, over all the export's items. The first call computes their vectors.
        The IDs are text. See `score` for the other arguments.

        Args:
            exclude: Items to omit, in any form that ``history`` may have.
        """
        if isinstance(k, bool) or not isinstance(k, int | np.integer) or k < 1:
            raise UserError(f"k: expected a positive integer; got {k!r:.200}")
        encoded, _ = self._encode_for_towers(user, history, [None], time)
        self._validate_retrieval_time(encoded.events.times[0])
        user_vectors = self._compute_user_vectors(encoded)
        with add_error_context("exclude"):
            excluded_ids = self._encoder.format_item_ids([] if exclude is None else exclude)
        item_ids, by_task, combined = self._item_index.search(user_vectors, int(k), excluded_ids)
        return item_ids, self._to_scores(by_task, combined)

    def user_vector(self, user: Any, history: Any, *, time: Any = None) -> dict[str, np.ndarray]:
        """Returns a two-tower model's ``[dim]`` vector for each task. See `score`."""
        encoded, _ = self._encode_for_towers(user, history, [None], time)
        return dict(zip(self.tasks, self._compute_user_vectors(encoded), strict=True))

    def item_vectors(self, items: Any) -> dict[str, np.ndarray]:
        """Returns each task's ``[items, dim]`` vectors. Their products with a user's are logits."""
        vectors = self._compute_item_vectors(items)
        return dict(zip(self.tasks, vectors.swapaxes(0, 1).copy(), strict=True))

    @cached_property
    def _item_index(self) -> ItemVectorIndex:
        engine = self._engine
        ids = list_item_ids(engine.encoding)
        chunks = (ids.slice(start, MAX_CANDIDATES) for start in range(0, len(ids), MAX_CANDIDATES))
        vectors = np.concatenate([self._compute_item_vectors(chunk) for chunk in chunks])
        return ItemVectorIndex(ids, vectors, engine.ranker.serving_weights, engine.device)

    def _compute_user_vectors(self, encoded: EncodedCandidates) -> np.ndarray:
        return self._engine.score_many([encoded], towers=True)[0][2][0]

    def _compute_item_vectors(self, items: Any) -> np.ndarray:
        time = None
        if time_ns() <= (until := self._engine.encoding.entities.until):
            time = pa.scalar(until + 1, pa.timestamp("ns", "UTC"))
        encoded, count = self._encode_for_towers(None, None, items, time)
        return self._engine.score_many([encoded], towers=True)[0][3][:count]

    def _encode_for_towers(
        self, user: Any, history: Any, items: Any, time: Any
    ) -> tuple[EncodedCandidates, int]:
        if not self.has_towers:
            raise UserError("Only a model with model.towers has user and item vectors.")
        return self._encoder.encode(user, history, items, time, None, towers=True)

    def _validate_retrieval_time(self, time: int) -> None:
        """The item vectors are computed once, from the values at the end of the training log."""
        encoding = self._engine.encoding
        entities, config = encoding.entities, encoding.config
        names = config.list_item_aggregates()
        names += [name for name in config.data.features.item if name in entities.mutable]
        if names and time <= entities.until:
            raise UserError(
                f"time: {entities.describe_time_conflict()}, so the items' "
                f"{', '.join(map(repr, names))} would include later events. Pass a later time."
            )

    def _encode_request(self, request: Any) -> tuple[EncodedCandidates, int]:
        if not isinstance(request, Mapping):
            raise UserError(f"expected a dict of the arguments of score; got {request!r:.200}")
        for key in request:
            if key not in _REQUEST_KEYS:
                raise UserError(f"unknown key {key!r:.200}; expected {', '.join(_REQUEST_KEYS)}")
        return self._encoder.encode(*map(request.get, _REQUEST_KEYS))

    def _to_scores(self, by_task: np.ndarray, combined: np.ndarray) -> Scores:
        scores = Scores(zip(self.tasks, by_task.T.copy(), strict=True))
        scores.combined = combined
        return scores
