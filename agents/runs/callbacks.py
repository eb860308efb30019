"""Tells a user's objects of each episode and iteration, and hears if they want the run to stop."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from replay.util import checks

_EVENTS = ("on_start", "on_episode", "on_iteration", "on_end")

_log = logging.getLogger(__name__)


class Callbacks:
    """Each callback has any of the methods in `_EVENTS`. One that returns True stops the run."""

    def __init__(self, callbacks: Sequence[Any], info_keys: Sequence[str]) -> None:
        for name, value in ("callbacks", callbacks), ("info_keys", info_keys):
            if not isinstance(value, list | tuple):
                raise ValueError(f"{name} must be a list, got {value!r}.")
        for callback in callbacks:
            _check(callback)
        self.stopped_by: str | None = None
        self.info_keys = tuple(info_keys)
        self._callbacks = callbacks
        self._missed: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def tell(self, event: str, *arguments: dict[str, Any]) -> None:
        """Calls the method `event` of each callback that has it."""
        for callback in self._callbacks:
            method = getattr(callback, event, None)
            # Only True counts, since a logger's own call may return anything.
            if method and checks.plain(method(*map(dict, arguments))) is True:
                self.stopped_by = type(callback).__name__

    def chosen(self, info: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the values of `info_keys` in an episode's last `info`."""
        for key in self.info_keys:
            if key not in info and key not in self._missed:
                self._missed.add(key)
                hint = checks.suggestion(key, map(str, info))
                _log.warning("info_keys has %r, which an episode's last info lacks.%s", key, hint)
        return {key: checks.plain(info[key]) for key in self.info_keys if key in info}


def _check(callback: Any) -> None:
    if inspect.isclass(callback):
        raise ValueError(
            f"callbacks holds the class {callback.__name__}, and needs an object of it. In gin, "
            f"write @{callback.__name__}(), with the parentheses."
        )
    methods = [name for name in dir(callback) if name.startswith("on_")]
    if not methods:
        raise ValueError(f"A callback needs one of {', '.join(_EVENTS)}, got {callback!r}.")
    for name in methods:
        if callable(getattr(callback, name)):
            checks.one_of(f"A method on_... of {type(callback).__name__}", name, _EVENTS)
