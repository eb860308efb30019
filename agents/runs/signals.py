"""Turns the first SIGINT or SIGTERM into a request to stop."""

import os
import signal
import threading
from typing import Any, Self

_NOTICE = b"\nStopping with a checkpoint. Signal again to stop without one.\n"


class StopRequest:
    """While entered, notes the first signal in `signal_number`, and lets a second one through."""

    def __init__(self) -> None:
        self.signal_number: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in signal.SIGINT, signal.SIGTERM:
                self._previous[number] = signal.signal(number, self._note) or signal.SIG_DFL
        return self

    def __exit__(self, *exception: object) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())

    def _note(self, number: int, frame: object) -> None:
        self.signal_number = number
        self.__exit__()
        try:
            os.write(2, _NOTICE)  # `print` is not safe in a handler.
        except OSError:
            return  # The reader of a pipe got the same signal, which must not cost the checkpoint.
