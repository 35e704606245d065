"""Groups concurrent requests into batches for one worker thread."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor

# These bound the time that a request spends on the others of its batch.
_MAX_BATCH_REQUESTS, _MAX_BATCH_BYTES = 32, 2**20

# Returns a response body or an exception for each request body.
type BatchHandler = Callable[[list[bytes]], Sequence[bytes | Exception]]


class OverloadedError(Exception):
    """The queue is full."""


class Batcher:
    """A batch is the requests that arrived during the previous one, so none waits for a timer.

    It belongs to one event loop.
    """

    def __init__(self, handler: BatchHandler, executor: Executor, max_pending: int) -> None:
        self._handler, self._executor, self._max_pending = handler, executor, max_pending
        self._queue: deque[tuple[bytes, asyncio.Future[bytes | Exception]]] = deque()
        self._task: asyncio.Task[None] | None = None

    def get_pending_count(self) -> int:
        """Returns the number of requests that wait for a batch."""
        return len(self._queue)

    async def submit(self, body: bytes) -> bytes:
        """Returns the response body, or raises the handler's exception for this request."""
        if len(self._queue) >= self._max_pending:
            raise OverloadedError(f"{len(self._queue):,} requests are pending; retry later")
        future: asyncio.Future[bytes | Exception] = asyncio.get_running_loop().create_future()
        self._queue.append((body, future))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain_queue())
        if isinstance(result := await future, Exception):
            raise result
        return result

    async def _drain_queue(self) -> None:
        loop = asyncio.get_running_loop()
        while self._queue:
            bodies, futures, byte_count = list[bytes](), [], 0
            while self._queue and len(bodies) < _MAX_BATCH_REQUESTS:
                body, future = self._queue[0]
                if (byte_count := byte_count + len(body)) > _MAX_BATCH_BYTES and bodies:
                    break
                self._queue.popleft()
                bodies.append(body)
                futures.append(future)
            results = await loop.run_in_executor(self._executor, self._run_batch, bodies)
            for future, result in zip(futures, results, strict=True):
                if not future.cancelled():
                    future.set_result(result)

    def _run_batch(self, bodies: list[bytes]) -> Sequence[bytes | Exception]:
        try:
            return self._handler(bodies)
        except Exception as error:
            if len(bodies) == 1:
                return [error]
        # One request's unexpected failure must not fail the others.
        return [self._run_batch([body])[0] for body in bodies]
