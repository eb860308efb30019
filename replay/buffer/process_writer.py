"""An actor's end of the way into a `ReplayBuffer` in another process."""

import contextlib
import math
import os
import time
from collections.abc import Sequence
from multiprocessing import util
from typing import Any, Self

import numpy as np

from replay.buffer.adding import Adding
from replay.buffer.intake import Intake
from replay.buffer.schema import Schema
from replay.buffer.shared_queue import SharedQueue
from replay.core.priorities import PriorityChecks
from replay.core.ring import StreamNumbers
from replay.core.transitions import Part, SlideCheck
from replay.util import forks

_PAUSE = 0.001  # Seconds between two looks at a queue that is waited for.
_CLAIM_SECONDS = 1.0  # A pool's worker lets go of its copy only after it has sent its result.


def record_dtype(schema: Schema) -> np.dtype:
    """A queue's record: a checked transition and its stream, or with `is_cut` an episode's end."""
    fields = Intake(schema, None).fields
    values = [(str(place), field.dtype, field.shape) for place, field in enumerate(fields)]
    rest = [("priority", np.float64), ("stream", np.int64), ("is_cut", np.bool_)]
    return np.dtype([*values, *rest], align=True)


class ProcessWriter(Adding):
    """Adds to some streams of a `ReplayBuffer`, whose `writer` method makes it.

    Pass it to a `multiprocessing` child. It checks each step at once, as the buffer would, and
    numbers its own streams from 0. One process at a time can add with it.

    Args:
        alpha: That of the buffer's priorities, or None.
        learner: The id of the buffer's process.
    """

    _writer: "_Sender"

    def __init__(
        self,
        queue: SharedQueue,
        schema: Schema,
        alpha: float | None,
        num_streams: int,
        timeout: float | None,
        learner: int,
    ) -> None:
        self._arguments = queue, schema, alpha, num_streams, timeout, learner
        self._streams = StreamNumbers(num_streams)
        self._intake = Intake(schema, None if alpha is None else PriorityChecks(alpha))
        self._writer = _Sender(queue, schema.parts(), num_streams, timeout, learner)

    def __reduce__(self) -> tuple[Any, ...]:
        return ProcessWriter, self._arguments

    @property
    def num_streams(self) -> int:
        """How many of the buffer's streams it adds to."""
        return self._streams.num_streams

    def flush(self) -> None:
        """Returns once the buffer has stored every step that was added."""
        self._writer.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.flush()


class _Sender:
    """Puts checked transitions into the queue. They count once they are published."""

    def __init__(
        self,
        queue: SharedQueue,
        parts: Sequence[Part],
        num_streams: int,
        timeout: float | None,
        learner: int,
    ) -> None:
        self._queue = queue
        self._num_streams = num_streams
        self._timeout = timeout
        self._learner = learner
        # For each part that is a stack: its check, and its two places in a transition.
        self._stacks = [
            (SlideCheck(part), place, len(parts) + place)
            for place, part in enumerate(parts)
            if part.depth > 1
        ]
        self._lock = forks.new_lock()
        self._has_claim = False
        forks.on_fork(self._after_fork)

    def add(self, stream: int, transition: Sequence[Any]) -> None:
        for check, now, after in self._stacks:
            check(transition[now], transition[after])
        with self._lock:
            self._queue.records[self._room_for(1)] = (*transition, stream, False)
            self._queue.publish(1)

    def add_batch(self, streams: np.ndarray, transitions: Sequence[np.ndarray]) -> None:
        for check, now, after in self._stacks:
            for stacks in zip(transitions[now], transitions[after], strict=True):
                check(*stacks)
        columns = [*transitions, streams, np.zeros(len(streams), np.bool_)]
        with self._lock:
            for start in range(0, len(streams), self._queue.size):
                try:
                    self._put([column[start : start + self._queue.size] for column in columns])
                except TimeoutError as error:
                    error.add_note(f"{start} of this call's {len(streams)} steps were added.")
                    raise

    def extend(self, stream: int, transitions: Sequence[np.ndarray]) -> None:
        self.add_batch(np.full(len(transitions[0]), stream), transitions)

    def cut(self, stream: int) -> None:
        # A copy that has added nothing has no episode to end, and must not take the streams over:
        # Gymnasium's AsyncVectorEnv builds and closes one environment in the parent process.
        with self._lock:
            if self._has_claim:
                self._put_cut(self._room_for(1), stream)

    def flush(self) -> None:
        _wait(self._queue, self._queue.put, self._timeout)

    def _put(self, columns: Sequence[np.ndarray]) -> None:
        records = self._queue.records
        count = len(columns[0])
        places = (self._room_for(count) + np.arange(count)) % len(records)
        for name, column in zip(records.dtype.names or (), columns, strict=True):
            records[name][places] = column
        self._queue.publish(count)

    def _put_cut(self, place: int, stream: int) -> None:
        self._queue.records["stream"][place] = stream
        self._queue.records["is_cut"][place] = True
        self._queue.publish(1)

    def _room_for(self, count: int) -> int:
        """Waits until so many records are free, and returns the place of the first."""
        if self._queue.is_shut():
            raise _shut_error(self._queue)
        if not self._has_claim:
            self._claim()
        return self._free_place(count)

    def _free_place(self, count: int) -> int:
        queue = self._queue
        put = queue.put
        if queue.taken < put + count - queue.size:
            _wait(queue, put + count - queue.size, self._timeout)
        return put % queue.size

    def _claim(self) -> None:
        """Takes the streams over, and ends the episodes that an earlier actor left open."""
        deadline = time.monotonic() + _CLAIM_SECONDS
        while not self._queue.claim():
            if time.monotonic() >= deadline:
                raise RuntimeError(
                    "Another process is adding with this writer. Give each actor a writer of its "
                    "own, from buffer.writer(stream)."
                )
            time.sleep(_PAUSE)
        for stream in range(self._num_streams):
            self._put_cut(self._free_place(1), stream)
        # The learner's own copy must not wait for a thread that it may be holding up.
        patience = 0 if os.getpid() == self._learner else self._timeout
        util.Finalize(self, _leave, (self._queue, patience), exitpriority=0)
        self._has_claim = True

    def _after_fork(self) -> None:
        self._has_claim = False


def _leave(queue: SharedQueue, timeout: float | None) -> None:
    """Flushes when a writer is dropped or its process exits, so `join` finds every step stored."""
    put = queue.put
    queue.release()
    with contextlib.suppress(TimeoutError, RuntimeError):  # Nobody is left to tell.
        _wait(queue, put, timeout)


def _wait(queue: SharedQueue, taken: int, timeout: float | None) -> None:
    """Returns once the buffer has taken so many records."""
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    while queue.taken < taken:
        if time.monotonic() >= deadline:
            raise TimeoutError(
                f"The buffer did not take this writer's steps in {timeout:g} s: its process is "
                "busy or stopped. Those of earlier calls are still queued; try again."
            )
        if queue.is_shut(_PAUSE) and queue.taken < taken:
            raise _shut_error(queue)


def _shut_error(queue: SharedQueue) -> RuntimeError:
    return RuntimeError(queue.reason or "The learner has gone: the buffer's process has ended.")
