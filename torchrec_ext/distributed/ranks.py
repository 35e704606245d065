"""Functions that run on the ranks of a job, which all raise if one of them fails."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch.distributed as dist

from torchrec_ext.errors import UserError

# Ranks wait this long for one that is preparing data, computing metrics or writing a shard. A rank
# that dies breaks its connections, so failures don't wait for it.
_HOST_GROUP_TIMEOUT = timedelta(hours=24)
_HOST_GROUPS: WeakKeyDictionary[Any, dist.ProcessGroup] = WeakKeyDictionary()


def get_host_group() -> dist.ProcessGroup:
    """Returns a gloo group of all ranks, for long waits. The first call is collective."""
    if dist.group.WORLD not in _HOST_GROUPS:
        group = dist.new_group(backend="gloo", timeout=_HOST_GROUP_TIMEOUT)
        _HOST_GROUPS[dist.group.WORLD] = cast(dist.ProcessGroup, group)
    return _HOST_GROUPS[dist.group.WORLD]


class Ranks:
    """The default process group or, without one or without ``is_collective``, only this process."""

    def __init__(self, is_collective: bool = True) -> None:
        is_collective = is_collective and dist.is_initialized()
        self.rank = dist.get_rank() if is_collective else 0
        self.size = dist.get_world_size() if is_collective else 1
        self._group = get_host_group() if is_collective else None

    def run_and_gather[T](self, function: Callable[[], T]) -> list[T]:
        """Runs ``function`` on every rank, and returns all results. If one fails, all raise."""
        if self.size == 1:
            return [function()]
        result, error, outcomes = None, None, list[Any]([None] * self.size)
        try:
            result = function()
        except Exception as caught:
            error = caught
        # Not every exception pickles, so only its class and its message are sent.
        error_class = next((k for k in (UserError, OSError) if isinstance(error, k)), RuntimeError)
        dist.all_gather_object(outcomes, (result, error and (error_class, str(error))), self._group)
        if error:
            raise error
        for rank, (_, failure) in enumerate(outcomes):
            if failure:
                raise failure[0](f"On rank {rank}: {failure[1]}")
        return [result for result, _ in outcomes]

    def run_on_rank_zero[T](self, function: Callable[[], T]) -> T:
        """Runs ``function`` on rank 0, and gives every rank its result or its failure."""
        results: list[Any] = self.run_and_gather(function if self.rank == 0 else lambda: None)
        return results[0]

    def run_locally[T](self, function: Callable[[], T]) -> T:
        """Like :meth:`run_and_gather`, for a result that stays on its rank."""
        results: list[T] = []
        self.run_and_gather(lambda: results.append(function()))
        return results[0]

    def scatter[T](self, function: Callable[[], list[T]]) -> T:
        """Runs ``function`` on rank 0, and gives each rank its element of the result."""
        values: Any = self.run_locally(function if self.rank == 0 else lambda: None)
        if self.size == 1:
            return values[0]
        received: list[Any] = [None]
        dist.scatter_object_list(received, values, src=0, group=self._group)
        return received[0]

    def all_gather[T](self, value: T) -> list[T]:
        """Returns every rank's value on every rank."""
        return self.run_and_gather(lambda: value)

    def gather[T](self, value: T) -> list[T]:
        """Returns every rank's value on rank 0, and an empty list on the others."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.rank == 0 else []
        dist.gather_object(value, values or None, dst=0, group=self._group)
        return values
