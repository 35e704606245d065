"""Batches of requests from a store, in an order that doesn't depend on the number of ranks."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torchrec import KeyedJaggedTensor

from torchrec_ext.batch import Batch
from torchrec_ext.data.assemble import Assembler, KeyInput, Sequences, build_kjt
from torchrec_ext.data.dictionary import mix_bits
from torchrec_ext.data.events import EventSubset, as_read_only, concat_ranges, to_offsets
from torchrec_ext.data.features import BIAS_TARGET, NEIGHBOURS
from torchrec_ext.data.negatives import DownSampler, NegativeSampler
from torchrec_ext.data.store import Store
from torchrec_ext.errors import UserError
from torchrec_ext.ops.cpu.jit import jit_kernel

_FEISTEL_ROUNDS = 6


@dataclass(frozen=True)
class Step:
    """One rank's part of a global batch.

    Attributes:
        rows: The store's row of each candidate. A sampled negative has its positive's row.
        items: Each candidate's item code.
        global_rows: The candidates on all ranks together, before any down-sampling.
        position: The requests consumed after this step. Pass it as ``start`` to resume.
    """

    batch: Batch
    rows: np.ndarray
    items: np.ndarray
    global_rows: int
    position: int


class Batches:
    """One rank's view of a split.

    Global batches depend only on the seed, the epoch and the position, so a run can resume on any
    number of ranks. Every rank gets the same number of steps, some of which may be empty.

    With ``data.implicit``, each row is followed by its sampled negatives. Without ``shuffle_seed``,
    those depend only on the row.

    Args:
        batch_size: The maximum number of candidates in a global batch. A larger request is a batch
            by itself.
        shuffle_seed: ``None`` keeps the store's order.
        histories: The histories to include. By default, all.
        bias: Whether to include the display features.
        group_size: If set, this many consecutive requests are shuffled, counted and assigned to a
            rank as one, and `Batch.groups` gives each user's rows among them.
        negative_rate: The probability of keeping a row without a positive label, in each epoch. A
            batch then has about ``batch_size`` candidates.
        in_batch: Whether to include the targets of the in-batch softmax.

    Attributes:
        request_count: The position at the end of an epoch.
    """

    def __init__(
        self,
        store: Store,
        split: str,
        batch_size: int,
        *,
        rank: int = 0,
        world_size: int = 1,
        shuffle_seed: int | None = None,
        histories: Collection[str] | None = None,
        bias: bool = False,
        group_size: int | None = None,
        negative_rate: float = 1.0,
        in_batch: bool = False,
    ) -> None:
        if batch_size < 1 or not 0 <= rank < world_size:
            raise UserError(
                "expected batch_size >= 1 and 0 <= rank < world_size; "
                f"got batch_size={batch_size}, rank={rank} and world_size={world_size}"
            )
        for name in histories or ():
            if name not in store.histories:
                raise UserError(f"data.histories has no {name!r}; it has {list(store.histories)}")
        self.store, self.batch_size, self.shuffle_seed = store, batch_size, shuffle_seed
        self.rank, self.world_size, self.bias = rank, world_size, bias
        self.histories = [
            name for name in store.histories if histories is None or name in histories
        ]
        self._rows, self._request_offsets = store.get_split(split)
        self.group_size, self._offsets = group_size, self._request_offsets
        if group_size and group_size > 1:
            self._offsets = np.append(self._offsets[:-1:group_size], self._offsets[-1])
        self.request_count = len(self._offsets) - 1
        self._assemble = Assembler(store.features)
        self._sampler = NegativeSampler(store, split, in_batch) if store.config.implicit else None
        self._down_sampler = DownSampler(store, split, negative_rate) if negative_rate < 1 else None
        self._candidates_per_row = self._sampler.candidates_per_row if self._sampler else 1
        kept_fraction = self._down_sampler.kept_fraction if self._down_sampler else 1
        self._rows_per_step = max(int(batch_size / self._candidates_per_row / kept_fraction), 1)

    def iterate(self, epoch: int = 0, start: int = 0) -> Iterator[Step]:
        """Yields the steps of an epoch, from the position ``start``."""
        return (load_step() for load_step in self.plan_steps(epoch, start))

    def plan_steps(self, epoch: int = 0, start: int = 0) -> Iterator[Callable[[], Step]]:
        """Yields a function that assembles each step. Threads may call them concurrently."""
        if not 0 <= start <= self.request_count:
            raise UserError(f"start must be from 0 to {self.request_count}; got {start}")
        keys: np.ndarray = np.empty(0, np.uint64)
        sampling_seed = 0
        if self.shuffle_seed is not None:
            seed = np.random.SeedSequence([self.shuffle_seed % 2**64, epoch])
            keys = seed.generate_state(_FEISTEL_ROUNDS, np.uint64)
            sampling_seed = int(keys[0])
        while start < self.request_count:
            starts, sizes = _take_requests(
                as_read_only(self._offsets), keys, start, self._rows_per_step
            )
            start += len(sizes)
            yield partial(self._load_step, starts, sizes, start, sampling_seed)

    def _load_step(self, starts: np.ndarray, sizes: np.ndarray, position: int, seed: int) -> Step:
        store, global_row_count = self.store, int(sizes.sum()) * self._candidates_per_row
        global_rows, sizes, groups = self._list_requests(starts, sizes, seed)
        first_rows = global_rows[to_offsets(sizes)[:-1]]
        ranges = {name: store.get_history_ranges(name, first_rows) for name in self.histories}
        rows = global_rows
        if self.world_size > 1:
            events = sum((lengths for _, lengths in ranges.values()), np.zeros_like(sizes))
            costs = np.bincount(groups, sizes / sizes.sum() + events / max(events.sum(), 1))
            order = np.argsort(-costs, kind="stable")
            ranks = _assign_requests_to_ranks(costs.astype(np.float64), order, self.world_size)
            is_local = ranks[groups] == self.rank
            rows, sizes, groups = rows[is_local.repeat(sizes)], sizes[is_local], groups[is_local]
            ranges = {name: bounds[:, is_local] for name, bounds in ranges.items()}
        histories = {name: store.histories[name].read(bounds) for name, bounds in ranges.items()}

        if self._sampler:
            candidates = self._sampler.build_candidates(rows, sizes, seed)
            in_batch = self._sampler.build_in_batch_items(rows, sizes, global_rows)
            rows, sizes = rows.repeat(self._candidates_per_row), sizes * self._candidates_per_row
            requests, items = Sequences(np.arange(len(rows)), sizes), candidates.codes["item"]
            batch = self._assemble(candidates, requests, histories, store.events)
            batch.in_batch = in_batch
        else:
            batch = self._assemble(store.events, Sequences(rows, sizes), histories)
            items = store.events.codes["item"][rows]
        batch.weights = self._compute_weights(rows)
        if self.bias:
            batch.bias = self._build_bias_features(rows)
        if self.group_size:
            keys = np.stack([groups.repeat(sizes), store.get_user_codes(rows)])
            batch.groups = torch.from_numpy(np.diff(keys, prepend=keys[:, :1]).any(0).cumsum())
        return Step(batch, rows, items, global_row_count, position)

    def _list_requests(
        self, starts: np.ndarray, sizes: np.ndarray, seed: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns a global batch's rows, and each of its requests' size and group."""
        rows, groups = self._rows[concat_ranges(starts, sizes)], np.arange(len(starts))
        if self._offsets is not self._request_offsets:
            offsets = self._request_offsets
            bounds = np.stack([starts, starts + sizes]).astype(offsets.dtype)
            first, end = np.searchsorted(offsets, bounds)
            requests, groups = concat_ranges(first, end - first), groups.repeat(end - first)
            sizes = (offsets[requests + 1] - offsets[requests]).astype(np.int64)
        if self._down_sampler:
            is_kept = self._down_sampler.sample_rows(rows, seed)
            sizes = np.add.reduceat(is_kept, to_offsets(sizes)[:-1], dtype=np.int64)
            rows, sizes, groups = rows[is_kept], sizes[sizes > 0], groups[sizes > 0]
        return rows.astype(np.int64), sizes, groups

    def _compute_weights(self, rows: np.ndarray) -> torch.Tensor | None:
        factors = [] if self.store.weights is None else [self.store.weights[rows]]
        factors += [self._down_sampler.compute_weights(rows)] if self._down_sampler else []
        return torch.from_numpy(np.prod(factors, axis=0, dtype=np.float32)) if factors else None

    def _build_bias_features(self, rows: np.ndarray) -> KeyedJaggedTensor | None:
        store, bias = self.store, self.store.config.bias
        neighbours, subset, parts = bias and bias.neighbours, EventSubset(store.events, rows), []
        for feature in store.schema.bias:
            if neighbours and feature.name == NEIGHBOURS:
                neighbour_rows = _find_neighbours(
                    rows, *store.get_request_bounds(rows), neighbours.count
                )
                entries = EventSubset(store.events, neighbour_rows.rows)[neighbours.feature]
                parts.append(KeyInput(feature.name, *entries, groups=neighbour_rows.lengths))
            elif neighbours and feature.name == BIAS_TARGET:
                parts.append(KeyInput(feature.name, *subset[neighbours.feature]))
            else:
                parts.append(KeyInput(feature.name, *subset[feature.name]))
        return build_kjt(parts)


def _find_neighbours(rows: np.ndarray, first: np.ndarray, end: np.ndarray, count: int) -> Sequences:
    """Returns the ``count`` other rows nearest to each row, from ``first`` up to ``end``."""
    widths = np.minimum(end - first, count + 1)
    window = concat_ranges(np.clip(rows - (count + 1) // 2, first, end - widths), widths)
    return Sequences(window[window != rows.repeat(widths)], widths - 1)


@jit_kernel
def _take_requests(
    offsets: np.ndarray, keys: np.ndarray, position: int, batch_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the starts and sizes of the requests from ``position`` on that fit a batch.

    The order is a Feistel network over the next power of four, applied again to any result that is
    past the end. That is a permutation which needs no memory. With no keys it is the identity.
    """
    count = len(offsets) - 1
    half = np.uint64(1)
    while 1 << (2 * np.int64(half)) < count:
        half += np.uint64(1)
    mask = (np.uint64(1) << half) - np.uint64(1)
    max_count = min(batch_size, count - position)
    starts, sizes = np.empty(max_count, np.int64), np.empty(max_count, np.int64)
    taken = rows = 0
    while taken < max_count:
        request = np.uint64(position + taken)
        while True:
            left, right = request >> half, request & mask
            for key in keys:
                left, right = right, left ^ (mix_bits(right ^ key) & mask)
            request = (left << half) | right
            if request < np.uint64(count):
                break
        starts[taken] = offsets[request]
        sizes[taken] = offsets[request + np.uint64(1)] - starts[taken]
        rows += sizes[taken]
        if taken and rows > batch_size:
            break
        taken += 1
    return starts[:taken], sizes[:taken]


@jit_kernel
def _assign_requests_to_ranks(costs: np.ndarray, order: np.ndarray, world_size: int) -> np.ndarray:
    """Assigns each request, in descending order of cost, to the least loaded rank."""
    ranks, loads = np.empty(len(costs), np.int64), np.zeros(world_size)
    for request in order:
        least_loaded_rank = 0
        for rank in range(world_size):
            if loads[rank] < loads[least_loaded_rank]:
                least_loaded_rank = rank
        ranks[request] = least_loaded_rank
        loads[least_loaded_rank] += costs[request]
    return ranks
