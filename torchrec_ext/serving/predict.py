"""Streams a file of candidates through a run or an export."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from torchrec_ext.artifacts import Overwrite, check_output_path
from torchrec_ext.data.ordering import RequestTimes, combine_keys
from torchrec_ext.data.reader import Reader, add_error_context
from torchrec_ext.errors import UserError
from torchrec_ext.serving.encoding import Encoding
from torchrec_ext.serving.engine import Candidates, split_candidates
from torchrec_ext.serving.event_index import EventIndex
from torchrec_ext.serving.history import EncodedEvents, HistoryEncoder
from torchrec_ext.serving.history_coverage import HistoryCoverage
from torchrec_ext.serving.id_coverage import IdCoverage
from torchrec_ext.serving.input_files import (
    open_history,
    open_reader,
    read_chunks,
    require_file_columns,
)
from torchrec_ext.serving.model_loading import open_model
from torchrec_ext.serving.prediction_file import (
    SUFFIXES,
    build_output_table,
    is_prediction_file,
    open_output,
)
from torchrec_ext.serving.rows import Rows, count_rows, repeat_value
from torchrec_ext.serving.uuid_case import UuidCase

logger = logging.getLogger(__name__)


def predict(
    model: Path,
    source: Path,
    output: Path,
    history: Path | None = None,
    overrides: Sequence[str] = (),
    *,
    overwrite: bool = False,
    allow_unknown_ids: bool = False,
) -> None:
    """Writes a row of scores for each row of ``source``, in order. Every rank calls it.

    Args:
        model: A run or an export.
        history: The log to take histories from. A run uses its training log by default.
        overrides: For a run, settings such as ``train.device``.
        overwrite: Whether to replace an ``output`` that is not an earlier output of this function.
        allow_unknown_ids: Whether to accept an input with no known user ID or no known item ID,
            and a history with no known item ID or none of the input's users.
    """
    if output.suffix.lower() not in SUFFIXES:
        raise UserError(f"The output {output} must end in .parquet or .csv.")
    if output.exists() and model.resolve() in output.resolve().parents:
        raise UserError(f"The output {output} would replace a file of {model}.")
    with open_model(model, overrides) as (engine, store):
        encoding, ranks = engine.encoding, engine.ranks
        data = encoding.config.data
        may_replace = overwrite or partial(is_prediction_file, data)
        open_input = cache(lambda: open_reader(source, data, output))

        def validate_paths() -> None:
            open_input()
            check_output_path(output, may_replace)

        log = ranks.run_locally(lambda: open_history(model, history, data, output))
        ranks.run_on_rank_zero(validate_paths)
        if data.is_table:
            index = engine.list_encoder.build_index({})
        elif store and not log:
            index = EventIndex.from_store(store)
        else:
            index = ranks.run_locally(lambda: _read_history(encoding, log, allow_unknown_ids))
        try:
            with _ChunkStream(encoding, index, ranks.size) as stream:
                ranks.run_on_rank_zero(lambda: stream.open(open_input(), output, may_replace))
                while shard := ranks.scatter(stream.read_shards):
                    file, candidates = shard
                    with add_error_context(file):
                        scores = engine.score(candidates, index)
                    ranks.run_on_rank_zero(partial(stream.write_scores, ranks.gather(scores)))
                ranks.run_on_rank_zero(lambda: stream.finish(log, allow_unknown_ids))
        except OSError as error:
            raise UserError(f"Can't write {output}: {error}") from None


def _read_history(encoding: Encoding, reader: Reader | None, allow_unknown_ids: bool) -> EventIndex:
    encoder = HistoryEncoder(encoding, has_all_users=reader is not None)
    if reader is None:
        return encoder.build_index([])
    require_file_columns(reader, encoder.required_columns)
    chunks: list[EncodedEvents] = []
    uuid_case = UuidCase(encoding)
    # Its users may be new to the model. They are compared with the input's instead.
    coverage = IdCoverage(encoding, levels=["item"], row_name="events of --history")
    for file, rows, _ in read_chunks(reader, encoder.columns):
        with add_error_context(file):
            chunks.append(encoder.encode(converted := uuid_case.convert(rows)))
            coverage.update(converted)
    with add_error_context(reader.path):
        coverage.report(allow_unknown_ids)
        return encoder.build_index(chunks)


def _read_request_times(
    encoding: Encoding, reader: Reader, uuid_case: UuidCase
) -> RequestTimes | None:
    """Makes a first pass over the input, because a request's rows may be in several chunks."""
    data = encoding.config.data
    if not all(column and reader.has_column(column) for column in (data.request, data.time)):
        return None
    keys, times = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    columns = [*filter(None, (data.user, data.request, data.time))]
    for file, given_rows, _ in read_chunks(reader, columns):
        with add_error_context(file):
            rows = uuid_case.convert(given_rows)
            users, requests = (encoding.fingerprint_ids(rows, c) for c in (data.user, data.request))
            chunk = RequestTimes(combine_keys(users, requests), encoding.parse_times(rows))
        keys.append(chunk.keys)
        times.append(chunk.times)
    return RequestTimes(np.concatenate(keys), np.concatenate(times))


class _ChunkStream(ExitStack):
    """Rank 0's input and output. Each chunk is split into a shard for every rank."""

    def __init__(self, encoding: Encoding, index: EventIndex, shard_count: int) -> None:
        super().__init__()
        self._encoding, self._index, self._data = encoding, index, encoding.config.data
        self._shard_count, self._row_count, self._coverage = shard_count, 0, IdCoverage(encoding)
        self._build_table = partial(build_output_table, self._data, encoding.features.version)
        reads_history = encoding.reads_user_events() and not self._data.is_table
        self._lacks_history = reads_history and not index.has_all_users
        self._history_coverage = HistoryCoverage(index) if reads_history else None
        self._uuid_case = UuidCase(encoding)

    def open(self, reader: Reader, output: Path, overwrite: Overwrite) -> None:
        """Validates the input's columns, and creates the output."""
        encoding, data, self._input, self._output = self._encoding, self._data, reader.path, output
        labels = [condition.column for condition in data.tasks.values()]
        columns = dict.fromkeys([*encoding.list_candidate_columns(), *labels])
        required = [data.user, *encoding.list_required_columns(encoding.candidate_names)]
        required += encoding.list_columns
        require_file_columns(reader, [c for c in dict.fromkeys(required) if c and c != data.time])
        no_rows = {
            name: pa.array([], reader.get_column_type(name))
            for name in columns
            if reader.has_column(name)
        }
        if data.time and data.time not in no_rows:
            with add_error_context(f"{reader.path} has no column {data.time!r}"):
                self._current_time = self._index.get_current_time()
            logger.info("%s has no column %r, so it is scored as of now.", reader.path, data.time)
        self._request_times = _read_request_times(encoding, reader, self._uuid_case)
        self._no_scores = [np.zeros(shape, np.float32) for shape in ((0, len(data.task_names)), 0)]
        self._schema = self._build_table(no_rows, *self._no_scores).schema
        self._chunks = read_chunks(reader, columns)
        self._write_table = self.enter_context(open_output(output, self._schema, overwrite))

    def read_shards(self) -> list[tuple[Path, Candidates] | None]:
        """Splits the next chunk into shards of equal size. At the end, each shard is ``None``."""
        for chunk in self._chunks:
            file, rows, _ = self._chunk = chunk
            if not (row_count := count_rows(rows)):
                self.write_scores([self._no_scores])
                continue
            if self._data.time and self._data.time not in rows:
                rows = rows | {self._data.time: repeat_value(self._current_time, row_count)}
            with add_error_context(file):
                rows = self._uuid_case.convert(rows)
                users, times = self._identify_requests(rows)
                self._coverage.update(rows)
            if self._history_coverage:
                self._history_coverage.update(users, times)
            shards = split_candidates(rows, users, times, self._shard_count)
            return [(file, shard) for shard in shards]
        return [None] * self._shard_count

    def write_scores(self, scores_by_shard: list[list[np.ndarray]]) -> None:
        """Writes the current chunk, with the outputs of `Engine.score` for each of its shards."""
        file, rows, mask = self._chunk
        row_count = count_rows(rows)
        scores = (np.concatenate(parts)[:row_count] for parts in zip(*scores_by_shard, strict=True))
        # A blank row keeps its position, with no score.
        indices = pa.array(mask.cumsum() - 1, mask=~mask)
        with add_error_context(file):
            self._write_table(self._build_table(rows, *scores).cast(self._schema).take(indices))
        self._row_count += len(mask)

    def finish(self, history: Reader | None, allow_unknown_ids: bool) -> None:
        """Validates the input's IDs, and gives the output its name."""
        with add_error_context(self._input):
            self._coverage.report(allow_unknown_ids)
            if self._history_coverage and not self._lacks_history:
                self._history_coverage.report(
                    str(self._data.user), allow_unknown_ids or not history
                )
        self.close()
        suffix = ", with empty histories because there is no --history" * self._lacks_history
        logger.info("Wrote %s rows to %s%s", f"{self._row_count:,}", self._output, suffix)

    def _identify_requests(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """Returns each row's user key and request time."""
        encoding = self._encoding
        encoding.fingerprint_ids(rows, self._data.item)
        users, times = encoding.fingerprint_ids(rows, self._data.user), encoding.parse_times(rows)
        request_keys = encoding.fingerprint_requests(rows)
        if self._request_times and request_keys is not None:
            times = self._request_times.align(combine_keys(users, request_keys), times)
        times = self._index.align_request_times(users, request_keys, times)
        if self._lacks_history and (times <= encoding.entities.until).any():
            raise UserError(f"{encoding.entities.describe_time_conflict()}. Pass it as --history.")
        return users, times
