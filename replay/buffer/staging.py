"""Batches that are gathered ahead of time on a worker thread, for any framework."""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from replay.buffer.requests import Readable, Request, get_each
from replay.buffer.source import Areas, Source
from replay.buffer.worker import Deferred, Job, Pace, Worker
from replay.core.outputs import aligned_copies
from replay.util import forks, nest
from replay.util.checks import whole_number
from replay.util.closing import Closing

_MOST_WITH_OPTIONS = 8  # Queues. Options that change with time would leave ever more behind.

Convert = Callable[[Any], Any]
Jobs = collections.deque[Job | Deferred]


class Converter:
    """A `convert` that leaves its arrays as they are, and hears when a batch is taken."""

    _is_quick = False  # Whether it takes too little time to be worth a thread.

    def __call__(self, array: Any) -> Any:
        """Converts one array, on any thread."""
        raise NotImplementedError

    def _hand_over(self, batch: Any) -> None:
        """Runs on the thread that takes a converted batch."""


class _Staged(NamedTuple):
    arrays: Any  # What a checkpoint saves.
    converted: Any  # What the caller gets.
    convert: Convert | None  # What made the second from the first.


class StagingArea(Readable, Closing):
    """Samples from `memory` while the learner is busy with the batch before.

    A batch's rows are drawn when an earlier batch is taken, and only their bytes move in the
    background, so a seeded buffer gives the same batches whatever the timing. `memory.save` and
    `memory.load` include the staged batches. Where a thread would save no time, the caller moves
    the bytes itself.

    Args:
        memory: A buffer of this package, or any object with the sampling methods that you call.
        depth: How many batches of each kind are kept ready.
        convert: Applied to each array on the worker, such as `replay.pytorch.ToDevice("cuda")`.
    """

    def __init__(self, memory: Any, depth: int = 1, convert: Convert | None = None) -> None:
        self.memory = memory
        self._depth = whole_number("depth", depth)
        self._convert = convert
        is_dlpack = getattr(convert, "__name__", None) == "from_dlpack"
        self._convert_only_reads = is_dlpack or isinstance(convert, Converter)
        self._convert_is_quick = is_dlpack or getattr(convert, "_is_quick", False)
        self._pace = Pace()
        self._source = memory if isinstance(memory, Source) else None
        self._areas = Areas() if self._source is None else self._source._areas
        staged_as = "" if self._source is None else self._source._staged_as
        self._mark = [("source", staged_as)] if staged_as else []  # On each queue in a checkpoint.
        self._queues: dict[Request, Jobs] = {}
        self._last_unplanned: Job | None = None
        self._worker: Worker | None = None
        self._closed = False
        self._areas.attach(self)
        forks.on_fork(self._forget_worker)

    def sample_transition_batch(self, batch_size: int | None = None) -> tuple[Any, ...]:
        """The next batch of `memory.sample_transition_batch`."""
        return self._serve(Request("sample_transition_batch", (batch_size,)))

    def epoch(self, batch_size: int | None = None) -> Iterator[dict[str, Any]]:
        """`memory.epoch`, with each batch gathered while the one before is in use."""
        return map(self._handed_over, self._ahead(self.memory._epoch_keys(batch_size)))

    def update(self, keys: Any, **values: Any) -> None:
        """`memory.update`. The batches that are staged stay as they are."""
        self.wait()
        self.memory.update(keys, **values)

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """`memory.update_priorities`. The batches that are staged keep their rows and weights."""
        self.wait()
        self.memory.update_priorities(keys, priorities)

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

    def _forget_worker(self) -> None:
        """A forked child has no worker, and must not serve its parent's batches."""
        self._queues = {}
        self._worker = None
        self._last_unplanned = None

    def _serve(self, request: Request) -> Any:
        default = None if self._source is None else self._source._batch_size
        return self._handed_over(self._take(request.checked(default), self._convert))

    def _handed_over(self, batch: Any) -> Any:
        if isinstance(self._convert, Converter):
            self._convert._hand_over(batch)
        return batch

    def _take(self, request: Request, convert: Convert | None) -> Any:
        """The next batch. `convert` is the area's own, or None for a caller that wants arrays."""
        with self._areas.lock:
            if not request.method.startswith("sample"):  # Nothing can be read ahead of its keys.
                self.wait()
                return _stage(lambda: request.call(self.memory), convert, False).converted
            self._pace.note_arrival()
            # An n or a gamma that is being annealed may never be asked for again.
            is_worth_staging = request in self._queues or not _has_own_window(request)
            jobs = self._queue_for(request)
            if not jobs:
                jobs.append(self._start(request, convert))
            staged = _next_result(jobs)
            if is_worth_staging:
                try:  # noqa: SIM105 (faster)
                    self._refill(request, jobs, convert)
                except Exception:  # The next call tries the draw again, and reports it.
                    pass
            self._pace.note_leaving()
        if staged.convert is convert:
            return staged.converted
        return _stage(lambda: staged.arrays, convert, False).converted

    def _prefetch(self, request: Request, convert: Convert | None) -> None:
        """Fills the queue, and raises if its first batch cannot be had."""
        with self._areas.lock:
            self._refill(request, jobs := self._queue_for(request), convert)
            _first_result(jobs)

    def _queue_for(self, request: Request) -> Jobs:
        jobs = self._queues.get(request)
        if jobs is None:
            for old in [known for known in self._queues if known.options][:-_MOST_WITH_OPTIONS]:
                del self._queues[old]
            jobs = self._queues[request] = collections.deque()
        return jobs

    def _refill(self, request: Request, jobs: Jobs, convert: Convert | None) -> None:
        while len(jobs) < self._depth:
            jobs.append(self._start(request, convert))

    def _ahead(self, batches_of_keys: Iterator[Any]) -> Iterator[dict[str, Any]]:
        def start(keys: Any) -> Job | Deferred:
            with self._areas.lock:
                return self._start(Request("get", (keys,)), self._convert)

        jobs: Jobs = collections.deque()
        for job in get_each(self.memory, batches_of_keys, start):
            jobs.append(job)
            if len(jobs) > self._depth:
                yield _next_result(jobs).converted
        while jobs:
            yield _next_result(jobs).converted

    def _start(self, request: Request, convert: Convert | None) -> Job | Deferred:
        if self._closed:
            raise RuntimeError("This staging area is closed.")
        if self._source is None or not self._source._can_plan():
            memory = self.memory  # Its sampler may write the next batch into the same arrays.
            job = self._last_unplanned = self._submit(
                lambda: aligned_copies(request.call(memory)), convert
            )
            return job
        plan = self._source._plan_request(request)
        if (plan.is_cheap or self._pace.is_hurried) and (convert is None or self._convert_is_quick):
            return Deferred(functools.partial(_stage, plan.finish, convert, False))
        return self._submit(plan.finish, convert)

    def _submit(self, produce: Callable[[], Any], convert: Convert | None) -> Job:
        if self._worker is None:
            self._worker = Worker(self)
        # A checkpoint needs the arrays as they were drawn, and `convert` might change them.
        keeps_copy = self._source is not None and not self._convert_only_reads
        return self._worker.submit(functools.partial(_stage, produce, convert, keeps_copy))

    def _snapshot(self) -> tuple[Any, ...]:
        """For each queue: its method, arguments and batches, and then any options."""
        queues = []
        for (method, args, options), jobs in self._queues.items():
            batches = tuple(job.value.arrays for job in jobs if job.wait().error is None)
            queues.append((method, args, batches, *self._mark, *options))
        return tuple(queues)

    def _restore(self, snapshot: tuple[Any, ...]) -> None:
        self._queues = {
            Request(method, args, tuple(options[len(self._mark) :])): collections.deque(
                self._submit(functools.partial(aligned_copies, batch), self._convert)
                for batch in batches
            )
            for method, args, batches, *options in snapshot
            if [item for item in options if item[0] == "source"] == self._mark
        }


def _has_own_window(request: Request) -> bool:
    return any(name in ("update_horizon", "gamma") for name, _ in request.options)


def _stage(produce: Callable[[], Any], convert: Convert | None, keeps_copy: bool) -> _Staged:
    arrays = produce()
    if convert is None:
        return _Staged(arrays, arrays, None)
    kept = aligned_copies(arrays) if keeps_copy else arrays
    return _Staged(kept, nest.map_leaves(convert, arrays), convert)


def _next_result(jobs: Jobs) -> _Staged:
    staged = _first_result(jobs)
    jobs.popleft()
    return staged


def _first_result(jobs: Jobs) -> _Staged:
    error = jobs[0].wait().error
    if error is None:
        return jobs[0].value
    # Later jobs that failed too did so before the caller could mend the cause.
    for job in [job for job in jobs if job.wait().error is not None]:
        jobs.remove(job)
    raise error
