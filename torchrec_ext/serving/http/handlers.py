"""From a batch of request bodies to their response bodies, on the worker thread."""

from typing import Any

from pydantic_core import to_json

from torchrec_ext.errors import UserError
from torchrec_ext.serving.http.export_watcher import ExportWatcher
from torchrec_ext.serving.http.limits import validate_sizes
from torchrec_ext.serving.http.messages import (
    RetrieveRequest,
    ScoreRequest,
    UserRequest,
    parse_request,
)
from torchrec_ext.serving.http.metrics import Metrics
from torchrec_ext.serving.http.settings import ServerSettings
from torchrec_ext.serving.scorer import Scores


class Handlers:
    """Each method returns a response body, or else a ``UserError``, for each request body."""

    def __init__(self, watcher: ExportWatcher, settings: ServerSettings, metrics: Metrics) -> None:
        self._watcher, self._settings, self._metrics = watcher, settings, metrics

    def score_batch(self, bodies: list[bytes]) -> list[bytes | UserError]:
        """Scores the valid requests together."""
        export, requests, results = self._watcher.current, {}, dict[int, bytes | UserError]()
        for index, body in enumerate(bodies):
            try:
                requests[index] = self._parse_arguments(ScoreRequest, body)
            except UserError as error:
                results[index] = error
        self._metrics.batch_size.observe(len(bodies))
        outputs = export.scorer.score_many(requests.values(), return_errors=True)
        for index, output in zip(requests, outputs, strict=True):
            if isinstance(output, UserError):
                results[index] = output
            else:
                self._metrics.candidates.inc(len(output.combined))
                results[index] = _serialize_scores(output, export=export.id)
        return [results[index] for index in range(len(bodies))]

    def retrieve_batch(self, bodies: list[bytes]) -> list[bytes | UserError]:
        """Searches the catalogue for each request."""
        export, results = self._watcher.current, list[bytes | UserError]()
        for body in bodies:
            try:
                arguments = self._parse_arguments(RetrieveRequest, body)
                item_ids, scores = export.scorer.retrieve(**arguments)
                results.append(_serialize_scores(scores, items=item_ids, export=export.id))
            except UserError as error:
                results.append(error)
        return results

    def _parse_arguments(self, request_type: type[UserRequest], body: bytes) -> dict[str, Any]:
        request = parse_request(request_type, body)
        validate_sizes(request, self._settings)
        return dict(request)


def _serialize_scores(scores: Scores, **fields: object) -> bytes:
    by_task = {task: values.tolist() for task, values in scores.items()}
    document = {**fields, "scores": by_task, "combined": scores.combined.tolist()}
    return to_json(document, inf_nan_mode="null")
