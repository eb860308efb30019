"""The keyed buffer and the frame memory behind the calls that `ReplayObserver` makes."""

import sys
from typing import Any

import numpy as np

from replay import keyed
from replay.frame_memory import ActionReplayMemory

_STEP_FIELDS = ("obs", "act", "rew", "done")


class _Sink:
    """Takes steps of many lanes one at a time."""

    num_streams = 1

    def add(self, *step: Any, stream: int) -> None:
        raise NotImplementedError

    def add_batch(self, *steps: Any, streams: np.ndarray) -> None:
        for stream, *step in zip(streams.tolist(), *steps, strict=True):
            self.add(*step, stream=stream)


class _KeyedSink(_Sink):
    """Holds each lane's step back until its next observation arrives."""

    def __init__(self, buffer: keyed.ReplayBuffer) -> None:
        fields, needed = buffer._layout.fields, (*_STEP_FIELDS, "next_obs")
        if missing := [name for name in needed if name not in fields]:
            raise ValueError(f"To be fed by a driver, a keyed buffer needs {', '.join(missing)}.")
        self._buffer, self._held = buffer, dict[int, dict[str, np.ndarray]]()
        self._names = [*_STEP_FIELDS, *(name for name in fields if name not in needed)]
        # An n-step window would run from one lane into another.
        self.num_streams = 1 if buffer.is_Nstep() else sys.maxsize

    def add(self, *step: Any, stream: int) -> None:
        following = dict(zip(self._names, map(np.array, step), strict=True))
        if stream in self._held:
            self._buffer.add(**self._held[stream], next_obs=following["obs"])
        self._held[stream] = following

    def end_episode(self, final_observation: Any, stream: int) -> None:
        step = self._held.pop(stream, None)
        if step is not None and step["done"] and final_observation is None:
            final_observation = step["obs"]  # As in a bandit. Nothing is learnt from it.
        if step is not None and final_observation is not None:
            self._buffer.add(**step, next_obs=final_observation)
        self._buffer.on_episode_end()


class _FrameSink(_Sink):
    def __init__(self, memory: ActionReplayMemory) -> None:
        self._memory, self._terminal = memory, False

    def add(self, *step: Any, stream: int) -> None:
        state, action, reward, self._terminal = step
        self._memory.append(state, action, reward)

    def end_episode(self, final_observation: Any, stream: int) -> None:
        self._memory.end_episode(
            final_observation, final_observation is not None and self._terminal
        )


def as_main_api(buffer: Any, first_stream: int) -> Any:
    """`buffer` itself, or an adapter if it is of another front door."""
    if not isinstance(buffer, keyed.ReplayBuffer | ActionReplayMemory):
        return buffer
    if first_stream:
        raise ValueError(f"{type(buffer).__name__} has no streams, so first_stream must be 0.")
    return _KeyedSink(buffer) if isinstance(buffer, keyed.ReplayBuffer) else _FrameSink(buffer)
