"""The learner's end of its writers' queues: a thread that stores what they hold.

It adds as any thread of the learner might. So storage, priorities and checkpoints need to know
nothing of other processes.
"""

import logging
import os
import threading
import time
from multiprocessing import util
from typing import Any, NamedTuple

import numpy as np

from replay.buffer.process_writer import ProcessWriter, record_dtype
from replay.buffer.schema import Schema
from replay.buffer.shared_queue import SharedQueue
from replay.core.engine import Engine
from replay.core.transitions import TransitionWriter
from replay.util import forks
from replay.util.checks import optional_seconds, whole_number

_QUEUE_BYTES = 16 << 20
_MOST_QUEUED = 8192  # However small a step is.
_BLOCK_BYTES = 1 << 20  # Stored at a time, so that the copies stay in the cache.
_PAUSE = 0.002  # Seconds between rounds, in which steps gather and the learner has the lock.

_log = logging.getLogger(__name__)


class Drain:
    """Makes a buffer's writers and stores their steps, until the buffer is closed or dropped."""

    def __init__(
        self, buffer: object, engine: Engine, schema: Schema, target: TransitionWriter
    ) -> None:
        self.is_open = True
        self._engine = engine  # Hold its lock to store steps, or to replace the list of feeds.
        self._schema = schema
        self._target = target
        self._dtype = record_dtype(schema)
        self._feeds: list[_Feed] = []
        forks.on_fork(self._after_fork)
        # At exit it runs before multiprocessing joins the actors, which would else add for ever.
        self._shut = util.Finalize(buffer, self._shut_all, exitpriority=1)
        self._thread = threading.Thread(target=self._run, name="replay-writers", daemon=True)
        self._thread.start()

    def new_writer(self, streams: list[int], size: Any, timeout: Any) -> ProcessWriter:
        """A writer with a queue of its own. Earlier ones for these streams are shut out."""
        if not streams:
            raise ValueError("A writer needs at least one stream.")
        if size is None:
            size = max(2 * len(streams), min(_MOST_QUEUED, _QUEUE_BYTES // self._dtype.itemsize))
        size = whole_number("queue_size", size, len(streams))
        timeout = optional_seconds("timeout", timeout)
        with self._engine.lock:
            feed = _Feed(streams, *SharedQueue.create(self._dtype, size))
            for earlier in self._feeds:
                if not set(streams).isdisjoint(earlier.streams):
                    earlier.shut("Another writer has taken over this stream. Use only the newest.")
            self._feeds = [*self._feeds, feed]
        alpha = self._engine.priorities.alpha if self._engine.priorities else None
        return ProcessWriter(feed.queue, self._schema, alpha, len(streams), timeout, os.getpid())

    def close(self) -> None:
        """Shuts every writer out, and returns once their last steps are stored."""
        self._shut()
        self._round()
        self._thread.join(1)  # Not for ever: a signal handler may call this with the lock held.

    def _shut_all(self) -> None:
        """It takes no lock, since the garbage collector may call it anywhere."""
        for feed in self._feeds:
            feed.shut("The learner has gone: it closed or dropped its buffer, or it is exiting.")
        self.is_open = False

    def _after_fork(self) -> None:
        """A child that kept the lifelines would hide the learner's death from the actors."""
        for feed in self._feeds:
            feed.lifeline.close()
        self._feeds = []
        self.is_open = False

    def _run(self) -> None:
        while self.is_open:
            time.sleep(_PAUSE)
            self._round()

    def _round(self) -> None:
        # Oldest first, so the last steps of a writer come before those of its successor.
        for feed in self._feeds:
            if feed.queue.taken < feed.queue.put or feed.lifeline.closed:
                with self._engine.lock:
                    self._serve(feed)

    def _serve(self, feed: "_Feed") -> None:
        is_last_time = feed.lifeline.closed
        try:
            self._empty(feed)
        except Exception as error:  # Such as a lack of memory. The other feeds may still work.
            reason = f"The buffer could not store the steps of streams {feed.streams}: {error!r}"
            _log.exception(reason)
            feed.shut(reason)
            is_last_time = True
        if is_last_time:
            self._feeds = [other for other in self._feeds if other is not feed]

    def _empty(self, feed: "_Feed") -> None:
        """Stores what is waiting now. A quick actor must not keep the lock from the learner."""
        queue = feed.queue
        end = queue.put
        most = max(len(feed.streams), _BLOCK_BYTES // self._dtype.itemsize)
        while queue.taken < end:
            block = queue.oldest(min(most, end - queue.taken))
            for number, stream in enumerate(feed.streams):
                own = block if len(feed.streams) == 1 else block[block["stream"] == number]
                self._store(stream, own)
            queue.discard(len(block))

    def _store(self, stream: int, records: np.ndarray) -> None:
        start = 0
        for cut in np.flatnonzero(records["is_cut"]).tolist():
            self._extend(stream, records[start:cut])
            self._target.cut(stream)
            start = cut + 1
        self._extend(stream, records[start:])

    def _extend(self, stream: int, records: np.ndarray) -> None:
        *values, priorities, _, _ = (records[name] for name in self._dtype.names or ())
        if self._engine.priorities is not None:
            priorities = self._engine.priorities.resolve(priorities)
        self._target.extend(stream, [*values, priorities])


class _Feed(NamedTuple):
    """One writer's queue, and the buffer's streams that its own stand for."""

    streams: list[int]
    queue: SharedQueue
    lifeline: Any

    def shut(self, reason: str) -> None:
        """Has the writer raise with this reason from now on."""
        if not self.lifeline.closed:
            self.queue.reason = reason
            self.lifeline.close()
