"""The ways to add, which a `ReplayBuffer` and its writers in other processes share."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from replay.buffer.intake import Intake
from replay.core.ring import StreamNumbers


class Destination(Protocol):
    """Where checked transitions go: a `TransitionWriter`, or a queue that leads to one."""

    def add(self, stream: int, transition: Sequence[Any]) -> None: ...

    def add_batch(self, streams: np.ndarray, transitions: Sequence[np.ndarray]) -> None: ...

    def extend(self, stream: int, transitions: Sequence[np.ndarray]) -> None: ...

    def cut(self, stream: int) -> None: ...


class Adding:
    """Checks what it is given, and only then passes it on."""

    _streams: StreamNumbers
    _intake: Intake
    _writer: Destination

    def add(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        next_observation: Any,
        terminated: Any,
        truncated: Any,
        *,
        stream: int = 0,
        priority: Any = None,
        **extras: Any,
    ) -> None:
        """Stores one step. Without a `priority`, a prioritized buffer gives it the largest so far.

        If `observation` is not the stream's last `next_observation`, the open episode ends there
        as at a time limit, and this step starts a new one.
        """
        if stream or type(stream) is not int:
            stream = self._streams.check_stream(stream)
        given = observation, next_observation, action, reward, terminated, truncated
        self._writer.add(stream, self._intake.one(given, extras, priority))

    def add_batch(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        next_observation: Any,
        terminated: Any,
        truncated: Any,
        *,
        streams: Any = None,
        priority: Any = None,
        **extras: Any,
    ) -> None:
        """Stores one step for each stream, or for each of `streams`. Values are `[N, ...]`."""
        streams = self._streams.check_streams(streams)
        given = observation, next_observation, action, reward, terminated, truncated
        self._writer.add_batch(streams, self._intake.many(given, extras, priority, len(streams)))

    def extend(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        next_observation: Any,
        terminated: Any,
        truncated: Any,
        *,
        stream: int = 0,
        priority: Any = None,
        **extras: Any,
    ) -> None:
        """Stores consecutive steps of one stream, as `add` would. Values are `[T, ...]`."""
        stream = self._streams.check_stream(stream)
        given = observation, next_observation, action, reward, terminated, truncated
        self._writer.extend(stream, self._intake.many(given, extras, priority, None))

    def end_episode(self, *, stream: int = 0) -> None:
        """Ends a stream's open episode as a time limit would, such as before a reset."""
        self._writer.cut(self._streams.check_stream(stream))
