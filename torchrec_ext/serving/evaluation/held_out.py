"""Scores the rows of a labelled file that a model was neither trained nor validated on."""

import logging
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa

from torchrec_ext.artifacts import compute_checksum
from torchrec_ext.data.conditions import evaluate_condition
from torchrec_ext.data.ordering import align_request_times
from torchrec_ext.data.reader import Reader, add_error_context
from torchrec_ext.data.store import Store
from torchrec_ext.errors import UserError
from torchrec_ext.serving.encoding import Encoding
from torchrec_ext.serving.engine import Engine, split_candidates
from torchrec_ext.serving.evaluation.catalogue import InputCatalogue
from torchrec_ext.serving.evaluation.labelled_input import LabelledInput
from torchrec_ext.serving.export_files import read_log_summary
from torchrec_ext.serving.id_coverage import IdCoverage
from torchrec_ext.serving.rows import Rows
from torchrec_ext.training.run_directory import RunDirectory
from torchrec_ext.training.run_store import read_fitted_data

logger = logging.getLogger(__name__)


class HeldOutRows:
    """A model with the rows of ``reader`` that it may be scored on. Every rank makes each call.

    Args:
        store: A run's store, or ``None`` for an export.
        history: The log that precedes the rows. By default, it is the store.
        catalogue_positions: The rows whose items are the catalogue. By default, those that pass
            this model's ``data.keep``.

    Attributes:
        positions: The `LabelledInput.positions` of the held-out rows.
        index: The events of both the input and the history.
    """

    def __init__(
        self,
        model: Path,
        engine: Engine,
        store: Store | None,
        reader: Reader,
        history: Reader | None,
        catalogue_positions: np.ndarray | None = None,
    ) -> None:
        self._catalogue_positions = catalogue_positions
        self.engine, self._model, self._store, self._reader = engine, model, store, reader
        encoding, ranks, earlier = engine.encoding, engine.ranks, history or store
        self.labelled = labelled = ranks.run_locally(lambda: LabelledInput(encoding, reader, store))
        self._is_fitted = is_fitted = ranks.run_on_rank_zero(self._find_fitted_rows)
        self.positions = labelled.positions[~is_fitted]
        self._lacks_history = not (earlier or encoding.config.data.is_table) and (
            not is_fitted.any()
            or labelled.times.min() > read_log_summary(model).get("log_start", np.inf)
        )
        self.index = ranks.run_locally(lambda: labelled.build_index(earlier))

    @cached_property
    def catalogue(self) -> InputCatalogue:
        """The items of an implicit-feedback input."""
        chunks = (rows for _, rows, _ in self.labelled.read_rows(self._catalogue_positions))
        return InputCatalogue(self.engine.encoding, chunks)

    def report_omissions(self) -> None:
        """Logs the rows and histories that are left out, and raises if no row can be scored."""
        is_export, source = self._store is None, self._reader.path
        _report_fitted_rows(self._model, source, self._is_fitted, is_export)
        if self._lacks_history:
            times = self.labelled.times[~self._is_fitted]
            _report_missing_history(source, self.engine.encoding, times)

    def score(self, positions: np.ndarray, allow_unknown_ids: bool) -> Iterator[pa.Table]:
        """Scores the rows at ``positions``, and yields tables on rank 0.

        They have each row's ``position`` and ``user_code``, and ``label_INDEX`` and ``score_INDEX``
        for each task. With implicit feedback, a row's negatives have its ``position``, and
        ``candidate`` distinguishes them.
        """
        coverage = IdCoverage(self.engine.encoding)
        for file, rows, chunk_positions in self.labelled.read_rows(positions):
            with add_error_context(file):
                coverage.update(rows)
                table = self._score_chunk(rows, chunk_positions)
            if table is not None:
                yield table
        with add_error_context(self._reader.path):
            coverage.report(allow_unknown_ids)

    def identify_requests(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's user key and request time."""
        encoding, data = self.engine.encoding, self.engine.encoding.config.data
        users, requests = (
            encoding.fingerprint_ids(rows, data.user),
            encoding.fingerprint_requests(rows),
        )
        times = self.index.align_request_times(users, requests, encoding.parse_times(rows))
        if data.is_table and requests is not None:
            times = align_request_times(users, requests, times)
        return users, times

    def _find_fitted_rows(self) -> np.ndarray:
        encoding, labelled = self.engine.encoding, self.labelled
        if self._store is not None:
            run, splits = RunDirectory(self._model), ["train", "validation"]
            fitted = read_fitted_data(run, encoding.config.data, splits, self._store)
            return labelled.match_rows(fitted.row_keys)
        if encoding.config.data.time is None:
            _report_unidentifiable_rows(self._model, self._reader)
            return np.zeros(len(labelled.positions), bool)
        summary = read_log_summary(self._model)
        return labelled.times <= summary.get("fitted_until", encoding.entities.until)

    def _score_chunk(self, rows: Rows, positions: np.ndarray) -> pa.Table | None:
        """Each rank scores a shard of the same rows. Rank 0 returns the table."""
        encoding, ranks = self.engine.encoding, self.engine.ranks
        data, (users, times) = encoding.config.data, self.identify_requests(rows)
        if data.user is None:
            # As in training, each request then counts as a user.
            requests = encoding.fingerprint_requests(rows)
            users = positions if requests is None else np.where(requests == 0, positions, requests)
        columns = {"candidate": np.zeros_like(positions)}
        if data.implicit:
            rows, parents, keys, labels = self.catalogue.add_negatives(
                rows, users, times, positions
            )
            users, times, positions = users[parents], times[parents], positions[parents]
            columns = {"candidate": keys, "label_0": labels.astype(np.int8)}
        columns |= {"position": positions, "user_code": users.view(np.uint64)}
        for task_index, condition in enumerate(data.tasks.values()):
            with add_error_context(f"column {condition.column!r}"):
                labels = evaluate_condition(
                    condition,
                    rows[condition.column],
                    allow_empty=False,
                    version=encoding.features.version,
                )
            columns[f"label_{task_index}"] = labels.astype(np.int8)
        shard = split_candidates(rows, users, times, ranks.size)[ranks.rank]
        if not (by_rank := ranks.gather(self.engine.score(shard, self.index)[0])):
            return None
        scores = np.concatenate(by_rank)[: len(positions)]
        return pa.table(columns | {f"score_{i}": column for i, column in enumerate(scores.T)})


def _report_unidentifiable_rows(export: Path, reader: Reader) -> None:
    """Rejects any file of the log of an export with no time column, and warns about the others."""
    cause = (
        f"{export} is an export with no time column, so rows that it was trained on can't be "
        "left out"
    )
    log_checksums = read_log_summary(export).get("log_checksums", [])
    for file in reader.files:
        if compute_checksum(file) in log_checksums:
            raise UserError(f"{cause}, and {file} is in its log. Use its run, or only new files.")
    logger.warning("%s. Evaluate its run if the input may have any.", cause)


def _report_fitted_rows(model: Path, source: Path, is_fitted: np.ndarray, is_export: bool) -> None:
    reason = f"trained or validated {model}"
    if is_export:
        reason = f"are no later than the last row that {reason}"
    if is_fitted.all():
        raise UserError(
            f"All {len(is_fitted):,} rows of {source} {reason}, so none is held out. Pass newer "
            "rows as --input."
        )
    if is_fitted.any():
        logger.info("Leaving out %s rows that %s.", f"{np.count_nonzero(is_fitted):,}", reason)


def _report_missing_history(source: Path, encoding: Encoding, times: np.ndarray) -> None:
    """Reports the effect of an input that lacks the start of an export's log."""
    has_totals = any(not grouping.per_user for grouping in encoding.aggregates)
    if has_totals and times.min() <= encoding.entities.until:
        conflict = encoding.entities.describe_time_conflict()
        raise UserError(
            f"{source}: {conflict}. Pass that log as --history, or only later rows as --input."
        )
    if encoding.reads_user_events():
        logger.warning(
            "An export holds no events, so histories have only the rows of %s. Pass the earlier "
            "log as --history.",
            source,
        )
