"""Sharing a large gather with a second core."""

import contextlib
import os
import queue
import threading
import weakref
from collections.abc import Callable


class Helper:
    """A thread that takes half of the work, if it gets to it in time.

    It starts on first use, and ends with `close` or when this object is collected. Handing
    work to a `ThreadPoolExecutor` instead takes some 40 µs longer.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_Once | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._unstarted = threading.Lock()  # Taken once, for good.

    def run(self, half: Callable[[int], None]) -> None:
        """Calls `half(0)` and `half(1)`, side by side where that is possible."""
        if self._unstarted.acquire(blocking=False) and _cores() > 1:
            self._start()
        job = _Once(half)
        try:
            if self._thread and self._thread.is_alive():  # A fork leaves it behind.
                self._jobs.put(job)
            half(0)
            job.run()
        except BaseException:
            job.run()  # The thread must not go on reading rows that the caller may now overwrite.
            raise

    def _start(self) -> None:
        thread = threading.Thread(None, _work, "replay-gather", (self._jobs,), daemon=True)
        with contextlib.suppress(RuntimeError):  # Python is exiting, or has no thread to spare.
            thread.start()
            self._thread = thread
            weakref.finalize(self, self._jobs.put, None)

    def close(self) -> None:
        """Ends the thread. From now on the caller does both halves."""
        self._unstarted.acquire(blocking=False)
        if self._thread:
            self._jobs.put(None)
            self._thread.join()


class _Once:
    """The second half: whoever comes first does it, and the other waits."""

    def __init__(self, half: Callable[[int], None]) -> None:
        self._half: Callable[[int], None] | None = half
        self._lock = threading.RLock()

    def run(self) -> None:
        with self._lock:
            if self._half:
                self._half(1)
                self._half = None  # An idle helper holds no batch.


def _work(jobs: "queue.SimpleQueue[_Once | None]") -> None:
    while job := jobs.get():
        job.run()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
