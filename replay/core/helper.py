"""Sharing a large gather among the cores."""

import contextlib
import functools
import os
import queue
import threading
import weakref
from collections.abc import Callable

_LIMIT = "REPLAY_MAX_THREADS"  # An environment variable, so that worker processes inherit it.
_DEFAULT_LIMIT = "8"  # A learner and its environments need cores too.


class Helper:
    """Threads that take parts of the work, if they get to them in time.

    They start as they are needed, and end with `close` or when this object is collected. Handing
    work to a `ThreadPoolExecutor` instead takes some 40 µs longer.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_Once | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._most_parts = min(_cores(), _limit())
        self._process = os.getpid()
        # None ends a thread, which passes it on to the next.
        weakref.finalize(self, self._jobs.put, None).atexit = False

    def run(self, work: Callable[[int, int], None], most_parts: int) -> None:
        """Calls `work(part, parts)` for each of up to `most_parts`, side by side if possible."""
        parts = 1 + self._start(min(most_parts, self._most_parts) - 1)
        jobs = [_Once(functools.partial(work, part, parts)) for part in range(1, parts)]
        try:
            for job in reversed(jobs):  # So the caller meets the ones that nobody took first.
                self._jobs.put(job)
            work(0, parts)
            for job in jobs:
                job.run()
        except BaseException:
            for job in jobs:  # No thread may go on reading rows that the caller can now overwrite.
                job.cancel()
            raise

    def _start(self, wanted: int) -> int:
        """Starts threads until there are so many, and returns how many can be used."""
        if os.getpid() != self._process:  # A fork leaves the threads behind.
            return 0
        with contextlib.suppress(RuntimeError):  # Python is exiting, or has no thread to spare.
            while len(self._threads) < wanted:
                thread = threading.Thread(None, _work, "replay-gather", (self._jobs,), daemon=True)
                thread.start()
                self._threads.append(thread)
        return min(wanted, len(self._threads))

    def close(self) -> None:
        """Ends the threads. From now on the caller does all the work."""
        self._most_parts = 1
        self._jobs.put(None)
        for thread in self._threads:
            thread.join()


class _Once:
    """A part of the work: whoever comes first does it, and the other waits."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work: Callable[[], None] | None = work
        self._lock = threading.RLock()

    def run(self) -> None:
        with self._lock:
            if self._work:
                self._work()
                self._work = None  # An idle thread holds no batch.

    def cancel(self) -> None:
        with self._lock:
            self._work = None


def _work(jobs: "queue.SimpleQueue[_Once | None]") -> None:
    while job := jobs.get():
        with contextlib.suppress(Exception):  # The caller then runs the job, and sees the error.
            job.run()
    jobs.put(None)


def _limit() -> int:
    text = os.environ.get(_LIMIT) or _DEFAULT_LIMIT
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"{_LIMIT} must be a whole number of 1 or more; got {text!r}.")
    return int(text)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
