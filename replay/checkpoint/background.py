"""Saves that run on a thread of their own: who waits for them, and who hears of their errors."""

import concurrent.futures.thread
import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from replay.util import forks
from replay.util.folders import Folder, RemoteFolder

_log = logging.getLogger(__name__)
_running: set["_Save"] = set()  # Those of all buffers.


class Saves:
    """A buffer's saves, of which one runs at a time."""

    def __init__(self) -> None:
        self._last: _Save | None = None

    def wait(self) -> None:
        """Waits for the save that is running, if any."""
        if (last := self._last) is not None:
            last.wait()

    def settle(self) -> None:
        """Waits, and raises the last save's error unless somebody has had it from its future."""
        if (last := self._last) is not None:
            last.wait()
            if not last.is_reported:
                last.result()

    @contextlib.contextmanager
    def closing(self) -> Iterator[None]:
        """Waits before the block and settles after it, so that an error leaves nothing open."""
        self.wait()
        yield
        self.settle()

    def start(
        self, folder: Folder, write: Callable[[], None], then: Callable[[], None] = lambda: None
    ) -> Future[None]:
        """Starts `write`, and calls `then` beside it. Call `settle` first."""
        save = _Save(folder)
        thread = threading.Thread(target=save.run, args=[write], name="replay-save", daemon=False)
        try:
            self._last = save
            save.add_done_callback(_running.discard)
            _running.add(save)
            thread.start()
            then()
        except BaseException:  # The caller has this error, and needs no other.
            save.is_reported = True
            Future.cancel(save)
            raise
        if not threading.main_thread().is_alive():  # It is too late for the exit to wait.
            save.wait()
        return save


class _Save(Future[None]):
    """A future that knows whether its outcome has been asked for."""

    def __init__(self, folder: Folder) -> None:
        super().__init__()
        self.is_reported = False
        self.place = _place_of(folder)
        self.thread: threading.Thread | None = None
        forks.on_fork(self._after_fork)

    def run(self, write: Callable[[], None]) -> None:
        self.thread = threading.current_thread()
        if not self.set_running_or_notify_cancel():
            return
        try:
            write()
        except BaseException as error:
            error.add_note(f"It stopped a save to {self.place} that ran in the background.")
            if not self.is_reported:  # The program may end without another call to the buffer.
                _log.error("The save to %s has failed: %r", self.place, error)
            self.set_exception(error)
        else:
            self.set_result(None)

    def wait(self) -> None:
        with contextlib.suppress(concurrent.futures.CancelledError):
            super().exception()

    def cancel(self) -> bool:
        """A save is under way from the start, and cannot be cancelled."""
        return False

    def result(self, timeout: float | None = None) -> None:
        if (error := self.exception(timeout)) is not None:
            raise error

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_reported = True
        return error

    def _after_fork(self) -> None:
        """The thread is gone, and may have held the future's lock."""
        self.is_reported = True
        self._condition = threading.Condition()
        _running.discard(self)
        if not self.done():
            Future.__init__(self)
            self.set_exception(RuntimeError("This save is the parent process's. Wait there."))


def finished() -> Future[None]:
    """The future of a save that is over already."""
    future: Future[None] = Future()
    future.set_result(None)
    return future


def wait_for(folder: Folder) -> None:
    """Waits until no other thread of this process is saving to a folder in the background."""
    for save in list(_running):
        if save.place == _place_of(folder) and save.thread is not threading.current_thread():
            save.wait()


def _place_of(folder: Folder) -> str:
    is_url = isinstance(folder, RemoteFolder)
    return folder.location if is_url else os.path.realpath(folder.location)


def _wait_for_all() -> None:
    for save in list(_running):
        save.wait()


# Python joins its threads at exit by itself, but first it stops all thread pools, which a save may
# need. That is done by this same hook, whose functions run last to first.
_exit_hooks: Any = threading
with contextlib.suppress(RuntimeError):  # It is exiting already.
    _exit_hooks._register_atexit(_wait_for_all)
