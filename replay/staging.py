"""Batches that are gathered ahead of time on a worker thread, for any framework."""

import collections
import concurrent.futures
import contextlib
import functools
import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

from replay.core.outputs import aligned_copies
from replay.util import nest
from replay.util.checks import whole_number

__all__ = ["StagingArea"]

_SECONDS_TO_WAIT_AT_EXIT = 5


class Request(NamedTuple):
    """A kind of batch: the buffer's method that gives it, and the arguments to call it with."""

    method: str
    args: tuple[int, ...] = ()


class _Staged(NamedTuple):
    arrays: Any  # What a checkpoint saves.
    converted: Any  # What the caller gets.


_Job = concurrent.futures.Future[_Staged]


class StagingArea:
    """Samples from `memory` while the learner is busy with the batch before.

    A batch's rows are drawn when an earlier batch is taken, and only their bytes move in the
    background, so a seeded buffer gives the same batches whatever the timing. `memory.save` and
    `memory.load` include the staged batches.

    Args:
        memory: A buffer of this package, or any object with the sampling methods that you call.
        depth: How many batches of each kind are kept ready.
        convert: Applied to each array on the worker, such as `torch.from_dlpack`.
    """

    def __init__(
        self, memory: Any, depth: int = 1, convert: Callable[[Any], Any] | None = None
    ) -> None:
        self.memory = memory
        self._depth = whole_number("depth", depth)
        self._convert = convert
        # Taken before the buffer's locks, and never by the worker.
        self._lock = threading.RLock()
        self._queues: dict[Request, collections.deque[_Job]] = {}
        self._last_unplanned: _Job | None = None
        self._worker: _Worker | None = None
        self._closed = False
        # Looked up on the class: a proxy that forwards attributes must not be bypassed.
        self._ours = hasattr(type(memory), "_stage")
        if self._ours:
            memory._attach(self)

    def sample(self, batch_size: int | None = None) -> dict[str, Any]:
        """The next batch of `memory.sample`."""
        return self._take(self._request("sample", batch_size))

    def sample_sequences(self, batch_size: int | None, length: int) -> dict[str, Any]:
        """The next batch of `memory.sample_sequences`."""
        return self._take(self._request("sample_sequences", batch_size, length))

    def sample_transition_batch(self, batch_size: int | None = None) -> tuple[Any, ...]:
        """The next batch of `memory.sample_transition_batch`."""
        return self._take(self._request("sample_transition_batch", batch_size))

    def wait(self) -> None:
        """Waits until the worker has left a foreign `memory` alone. Call it before changing one.

        A buffer of this package needs no such care, unless a subclass replaces its sampling.
        """
        if (job := self._last_unplanned) is not None:
            concurrent.futures.wait([job])

    def close(self) -> None:
        """Stops the worker and drops the staged batches. `memory` stays usable."""
        with self._lock:
            self._closed = True
            self._queues.clear()
            if self._worker is not None:
                self._worker.stop()
            self._last_unplanned = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _request(self, method: str, batch_size: int | None, *length: int) -> Request:
        if batch_size is None and not self._ours and not length:
            return Request(method)
        count = (
            self.memory._count(batch_size) if self._ours else whole_number("batch_size", batch_size)
        )
        return Request(method, (count, *(whole_number("length", value) for value in length)))

    def _take(self, request: Request) -> Any:
        with self._lock:
            jobs = self._queues.setdefault(request, collections.deque())
            if not jobs:
                jobs.append(self._start(request))
            batch = self._result(jobs).converted
            jobs.popleft()
            # A draw that fails now is tried again by the next call, which reports it.
            with contextlib.suppress(Exception):
                self._refill(request)
            return batch

    def _prefetch(self, request: Request) -> None:
        """Fills the queue, and raises if its first batch cannot be had."""
        with self._lock:
            self._result(self._refill(request))

    def _refill(self, request: Request) -> collections.deque[_Job]:
        jobs = self._queues.setdefault(request, collections.deque())
        while len(jobs) < self._depth:
            jobs.append(self._start(request))
        return jobs

    def _result(self, jobs: collections.deque[_Job]) -> _Staged:
        error = jobs[0].exception()
        if error is None:
            return jobs[0].result()
        # Later jobs that failed too did so before the caller could mend the cause.
        for job in [job for job in jobs if job.exception() is not None]:
            jobs.remove(job)
        raise error

    def _start(self, request: Request) -> _Job:
        if self._closed:
            raise RuntimeError("This staging area is closed.")
        planned = self.memory._stage(request) if self._ours else None
        if planned is not None:
            return self._submit(planned)
        sample = functools.partial(getattr(self.memory, request.method), *request.args)
        # A foreign sampler may write its next batch into the same arrays.
        self._last_unplanned = self._submit(lambda: aligned_copies(sample()))
        return self._last_unplanned

    def _submit(self, produce: Callable[[], Any]) -> _Job:
        if self._worker is None:
            self._worker = _Worker(self)
        return self._worker.submit(functools.partial(_produce, produce, self._convert))

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        """Keeps the queues as they are, with the worker idle, for a save or a load."""
        with self._lock:
            concurrent.futures.wait([job for jobs in self._queues.values() for job in jobs])
            yield

    def _snapshot(self) -> tuple[Any, ...]:
        return tuple(
            (*request, tuple(job.result().arrays for job in jobs if job.exception() is None))
            for request, jobs in self._queues.items()
        )

    def _restore(self, snapshot: tuple[Any, ...]) -> None:
        self._queues = {
            Request(method, args): collections.deque(
                self._submit(functools.partial(aligned_copies, batch)) for batch in batches
            )
            for method, args, batches in snapshot
        }


def _produce(produce: Callable[[], Any], convert: Callable[[Any], Any] | None) -> _Staged:
    arrays = produce()
    return _Staged(arrays, arrays if convert is None else nest.map_leaves(convert, arrays))


class _Worker:
    """One thread that runs jobs in order. It ends with its owner, and cannot block exit."""

    def __init__(self, owner: object) -> None:
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=_work, args=(self._jobs,), name="replay-staging", daemon=True
        )
        self._thread.start()
        self._finalizer = weakref.finalize(owner, self._stop, _SECONDS_TO_WAIT_AT_EXIT)

    def submit(self, function: Callable[[], _Staged]) -> _Job:
        job = _Job()
        self._jobs.put((job, function))
        return job

    def stop(self) -> None:
        self._finalizer.detach()
        self._stop(None)

    def _stop(self, timeout: float | None) -> None:
        self._jobs.put(None)
        if self._thread is not threading.current_thread():
            self._thread.join(timeout)


def _work(jobs: queue.SimpleQueue[Any]) -> None:
    while _run(jobs.get()):
        pass


def _run(item: tuple[_Job, Callable[[], _Staged]] | None) -> bool:
    """A function of its own, so that an idle worker holds no batch."""
    if item is None:
        return False
    job, function = item
    try:
        job.set_result(function())
    except BaseException as error:
        job.set_exception(error)
    return True
