"""From raw candidates and earlier events to a ranker's outputs, in batches of bounded size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, pairwise

import numpy as np
import torch

from torchrec_ext.data.assemble import Assembler, Sequences
from torchrec_ext.data.events import Events, to_offsets
from torchrec_ext.data.ordering import find_run_offsets
from torchrec_ext.data.splits import split_large_requests
from torchrec_ext.distributed.ranks import Ranks
from torchrec_ext.models.ranker import Ranker
from torchrec_ext.modules.layers.mmoe import serving_score
from torchrec_ext.serving.batch_parts import BatchPart, merge_parts
from torchrec_ext.serving.candidate_aggregates import encode_aggregates
from torchrec_ext.serving.encoding import Encoding
from torchrec_ext.serving.event_index import EventIndex
from torchrec_ext.serving.list_histories import ListEncoder
from torchrec_ext.serving.rows import Rows, take_rows

# A batch ends at about this many candidates or history events, whichever comes first.
_BATCH_CANDIDATES, _BATCH_EVENTS = 2048, 2**20


@dataclass(frozen=True)
class Candidates:
    """At least one raw row to score.

    Attributes:
        users: Each row's user key in the `EventIndex`.
        times: Each row's request time.
        is_log: See `Encoding.encode`.
    """

    rows: Rows
    users: np.ndarray
    times: np.ndarray
    is_log: bool


@dataclass(frozen=True)
class EncodedCandidates:
    """Candidates' features, with each one's user key in the index of earlier events."""

    events: Events
    users: np.ndarray
    index: EventIndex


@dataclass(frozen=True)
class Engine:
    """A ranker in evaluation mode with its features. It keeps no state between calls.

    If the ranker is sharded, all ``ranks`` make the same calls, each with its own rows.
    """

    ranker: Ranker
    encoding: Encoding
    device: torch.device
    ranks: Ranks = field(default_factory=lambda: Ranks(is_collective=False))

    def score(
        self, candidates: Candidates, index: EventIndex, *, towers: bool = False
    ) -> list[np.ndarray]:
        """Returns ``[n, tasks]`` probabilities and their ``[n]`` weighted mean.

        With ``towers``, the users' and the items' ``[n, tasks, dim]`` vectors follow the scores.
        """
        encoded = self.ranks.run_locally(lambda: self.encode(candidates, index))
        return self.score_many([encoded], towers=towers)[0]

    def encode(self, candidates: Candidates, index: EventIndex) -> EncodedCandidates:
        """Computes the candidates' features. An invalid value is rejected here."""
        encoding, rows, times = self.encoding, candidates.rows, candidates.times
        is_log, users = candidates.is_log, candidates.users
        if not rows.keys().isdisjoint(encoding.list_columns):
            users, index = self.list_encoder.index_candidates(rows)
        columns = encoding.encode(rows, encoding.candidate_names, is_log=is_log, times=times)
        events = Events(times, columns)
        aggregates = encode_aggregates(encoding, rows, users, events, index, is_log)
        return EncodedCandidates(Events(times, columns | aggregates), users, index)

    @torch.no_grad()
    def score_many(
        self, inputs: Sequence[EncodedCandidates], *, towers: bool = False
    ) -> list[list[np.ndarray]]:
        """Returns the result of `score` for each input. Small inputs share a batch.

        Several inputs require an unsharded ranker, and indexes that were built from raw rows.
        """
        if not inputs:
            return []
        offsets = to_offsets(np.array([len(encoded.users) for encoded in inputs]))
        results: list[np.ndarray] = []
        parts = chain.from_iterable(map(self._split_into_parts, inputs, offsets))
        for part in merge_parts(parts) if len(inputs) > 1 else parts:
            outputs = self._predict(part, towers)
            if not results:
                results = [np.zeros((offsets[-1], *o.shape[1:]), np.float32) for o in outputs]
            for result, output in zip(results, outputs, strict=True):
                result[part.output_rows] = output.cpu().numpy()
        return [[result[start:end] for result in results] for start, end in pairwise(offsets)]

    @cached_property
    def list_encoder(self) -> ListEncoder:
        """The encoder of the histories of a model that was trained on a table."""
        return ListEncoder(self.encoding)

    @cached_property
    def _assembler(self) -> Assembler:
        return Assembler(self.encoding.features)

    def _predict(self, part: BatchPart, towers: bool) -> list[torch.Tensor]:
        batch = self._assembler(part.events, part.candidates, part.histories, part.history_events)
        logits, vectors = self.ranker.predict(batch.to(self.device))
        scores = [logits.sigmoid(), serving_score(logits, self.ranker.serving_weights)]
        return [*scores, *(vectors if towers else ())]

    def _split_into_parts(
        self, encoded: EncodedCandidates, first_output_row: int
    ) -> Iterator[BatchPart]:
        candidates, users, index = encoded.events, encoded.users, encoded.index
        order = np.lexsort((candidates.times, users))
        offsets = find_run_offsets(users[order], candidates.times[order])
        _, offsets = split_large_requests(np.ones(len(order), bool), offsets, _BATCH_CANDIDATES)
        first_rows, sizes = order[offsets[:-1]], np.diff(offsets).astype(np.int64)
        user_ranges, times = index.get_user_ranges(users[first_rows]), candidates.times[first_rows]
        history_ranges = {
            name: index.histories[name].get_ranges(*user_ranges, times)
            for name in self.encoding.config.histories
        }
        event_counts = sum(lengths for _, lengths in history_ranges.values())
        costs = np.maximum(sizes / _BATCH_CANDIDATES, event_counts / _BATCH_EVENTS)
        batches = list(pairwise(find_run_offsets((costs.cumsum() - costs).astype(np.int64))))
        # Every rank makes the same number of lookups, empty ones included.
        batches += [(0, 0)] * (max(self.ranks.all_gather(len(batches))) - len(batches))
        for start, end in batches:
            rows = order[offsets[start] : offsets[end]]
            histories = {
                name: index.histories[name].read(ranges[:, start:end])
                for name, ranges in history_ranges.items()
            }
            requests, output_rows = Sequences(rows, sizes[start:end]), first_output_row + rows
            cost = costs[start:end].sum()
            yield BatchPart(candidates, requests, histories, index.events, output_rows, cost)


def split_candidates(
    rows: Rows, users: np.ndarray, times: np.ndarray, shard_count: int
) -> list[Candidates]:
    """Splits rows of a log into equal shards. Repeating the last row leaves no shard empty."""
    indices = np.arange(len(users) + -len(users) % shard_count).clip(max=len(users) - 1)
    return [
        Candidates(take_rows(rows, shard), users[shard], times[shard], is_log=True)
        for shard in np.split(indices, shard_count)
    ]
