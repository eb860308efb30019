"""Batches that are gathered ahead of time on a worker thread, for any framework."""

import collections
import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from replay.buffer.source import Areas, Request, Source, request_for
from replay.buffer.worker import Job, Worker
from replay.core.outputs import aligned_copies
from replay.util import forks, nest
from replay.util.checks import whole_number

Convert = Callable[[Any], Any]


class _Staged(NamedTuple):
    arrays: Any  # What a checkpoint saves.
    converted: Any  # What the caller gets.
    convert: Convert | None  # What made the second from the first.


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
        # A checkpoint needs the arrays as they were drawn. So unless `convert` is known to leave
        # them alone, the worker keeps a copy.
        self._convert_only_reads = getattr(convert, "__name__", None) == "from_dlpack"
        self._source = memory if isinstance(memory, Source) else None
        self._areas = Areas() if self._source is None else self._source._areas
        self._queues: dict[Request, collections.deque[Job]] = {}
        self._last_unplanned: Job | None = None
        self._worker: Worker | None = None
        self._closed = False
        self._areas.attach(self)
        forks.on_fork(self._forget_worker)

    def sample(self, batch_size: int | None = None) -> dict[str, Any]:
        """The next batch of `memory.sample`."""
        return self._take(request_for(self.memory, "sample", batch_size))

    def sample_sequences(self, batch_size: int | None, length: int) -> dict[str, Any]:
        """The next batch of `memory.sample_sequences`."""
        return self._take(request_for(self.memory, "sample_sequences", batch_size, length))

    def sample_transition_batch(self, batch_size: int | None = None) -> tuple[Any, ...]:
        """The next batch of `memory.sample_transition_batch`."""
        return self._take(request_for(self.memory, "sample_transition_batch", batch_size))

    def wait(self) -> None:
        """Waits until the worker has left a foreign `memory` alone. Call it before changing one.

        A buffer of this package needs no such care, unless a subclass replaces its sampling.
        """
        if (job := self._last_unplanned) is not None:
            job.wait()

    def close(self) -> None:
        """Stops the worker and drops the staged batches. `memory` stays usable."""
        with self._areas.lock:
            self._closed = True
            self._areas.detach(self)
            if self._worker is not None:
                self._worker.stop()
            self._forget_worker()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _forget_worker(self) -> None:
        """A forked child has no worker, and must not serve its parent's batches."""
        self._queues = {}
        self._worker = None
        self._last_unplanned = None

    def _take(self, request: Request, convert: Convert | None = None) -> Any:
        """The next batch. A `convert` takes the place of the area's own, here and ahead."""
        convert = convert or self._convert
        with self._areas.lock:
            jobs = self._queues.setdefault(request, collections.deque())
            if not jobs:
                jobs.append(self._start(request, convert))
            staged = _first_result(jobs)
            jobs.popleft()
            # A draw that fails now is tried again by the next call, which reports it.
            with contextlib.suppress(Exception):
                self._refill(request, convert)
        if staged.convert is convert:
            return staged.converted
        return _stage(lambda: staged.arrays, convert, False).converted

    def _prefetch(self, request: Request, convert: Convert) -> None:
        """Fills the queue, and raises if its first batch cannot be had."""
        with self._areas.lock:
            _first_result(self._refill(request, convert))

    def _refill(self, request: Request, convert: Convert | None) -> collections.deque[Job]:
        jobs = self._queues.setdefault(request, collections.deque())
        while len(jobs) < self._depth:
            jobs.append(self._start(request, convert))
        return jobs

    def _start(self, request: Request, convert: Convert | None) -> Job:
        if self._closed:
            raise RuntimeError("This staging area is closed.")
        if self._source is not None and self._source._can_plan():
            return self._submit(self._source._plan_request(request), convert)
        sample = functools.partial(getattr(self.memory, request.method), *request.args)
        # A foreign sampler may write its next batch into the same arrays.
        self._last_unplanned = self._submit(lambda: aligned_copies(sample()), convert)
        return self._last_unplanned

    def _submit(self, produce: Callable[[], Any], convert: Convert | None) -> Job:
        if self._worker is None:
            self._worker = Worker(self)
        keeps_copy = self._source is not None and not self._convert_only_reads
        return self._worker.submit(functools.partial(_stage, produce, convert, keeps_copy))

    def _snapshot(self) -> tuple[Any, ...]:
        return tuple(
            (*request, tuple(job.value.arrays for job in jobs if job.wait().error is None))
            for request, jobs in self._queues.items()
        )

    def _restore(self, snapshot: tuple[Any, ...]) -> None:
        self._queues = {
            Request(method, args): collections.deque(
                self._submit(functools.partial(aligned_copies, batch), self._convert)
                for batch in batches
            )
            for method, args, batches in snapshot
        }


def _stage(produce: Callable[[], Any], convert: Convert | None, keeps_copy: bool) -> _Staged:
    arrays = produce()
    if convert is None:
        return _Staged(arrays, arrays, None)
    kept = aligned_copies(arrays) if keeps_copy else arrays
    return _Staged(kept, nest.map_leaves(convert, arrays), convert)


def _first_result(jobs: collections.deque[Job]) -> _Staged:
    error = jobs[0].wait().error
    if error is None:
        return jobs[0].value
    # Later jobs that failed too did so before the caller could mend the cause.
    for job in [job for job in jobs if job.wait().error is not None]:
        jobs.remove(job)
    raise error
