"""The other buffers behind the calls of Dopamine's, which are what `ReplayObserver` makes."""

import copy
import operator
import sys
from typing import Any

import numpy as np

from replay import keyed
from replay.buffer.adding import Adding
from replay.buffer.hindsight import innermost
from replay.frame_memory import ActionReplayMemory
from replay.util.nest import map_structure

_STEP_FIELDS = ("obs", "act", "rew", "done")


class _Sink:
    """Takes steps of many lanes one at a time."""

    num_streams = 1

    def add(self, *step: Any, stream: int) -> None:
        raise NotImplementedError

    def add_batch(self, *steps: Any, streams: np.ndarray) -> None:
        arrays = map_structure(np.asarray, steps)
        for lane, stream in enumerate(streams.tolist()):
            self.add(*map_structure(operator.itemgetter(lane), arrays), stream=stream)


class _HoldingSink(_Sink):
    """Holds each lane's step back until its next observation arrives."""

    def __init__(self, extras: list[str]) -> None:
        self._extras = extras
        self._held: dict[int, tuple[Any, ...]] = {}

    def add(self, *step: Any, stream: int) -> None:
        if len(step) != 4 + len(self._extras):
            raise ValueError(
                f"extras must give a value for each of {self._extras}, got {len(step) - 4}."
            )
        following = copy.deepcopy(step)  # An environment may reuse its arrays.
        if stream in self._held:
            self._store(self._held.pop(stream), following[0], stream)
        self._held[stream] = following

    def end_episode(self, final_observation: Any, stream: int) -> None:
        if (step := self._held.pop(stream, None)) is not None:
            observation, _, _, terminal, *_ = step
            if terminal and final_observation is None:
                final_observation = observation  # As in a bandit. Nothing is learnt from it.
            if final_observation is not None:
                self._store(step, final_observation, stream)
        self._end(stream)

    def _store(self, step: tuple[Any, ...], next_observation: Any, stream: int) -> None:
        raise NotImplementedError

    def _end(self, stream: int) -> None:
        raise NotImplementedError


class _PlainSink(_HoldingSink):
    def __init__(self, buffer: Adding) -> None:
        super().__init__(buffer._intake.extras)
        self._buffer = buffer
        self.num_streams = buffer._streams.num_streams

    def _store(self, step: tuple[Any, ...], next_observation: Any, stream: int) -> None:
        observation, action, reward, terminal, *values = step
        extras = dict(zip(self._extras, values, strict=True))
        transition = observation, action, reward, next_observation, terminal, False
        self._buffer.add(*transition, stream=stream, **extras)

    def _end(self, stream: int) -> None:
        self._buffer.end_episode(stream=stream)


class _KeyedSink(_HoldingSink):
    def __init__(self, buffer: keyed.ReplayBuffer) -> None:
        fields = buffer._layout.fields
        needed = (*_STEP_FIELDS, "next_obs")
        if missing := [name for name in needed if name not in fields]:
            raise ValueError(f"To be fed by a driver, a keyed buffer needs {', '.join(missing)}.")
        super().__init__([name for name in fields if name not in needed])
        self._buffer = buffer
        # An n-step window would run from one lane into another.
        self.num_streams = 1 if buffer.is_Nstep() else sys.maxsize

    def _store(self, step: tuple[Any, ...], next_observation: Any, stream: int) -> None:
        fields = dict(zip((*_STEP_FIELDS, *self._extras), step, strict=True))
        self._buffer.add(**fields, next_obs=next_observation)

    def _end(self, stream: int) -> None:
        self._buffer.on_episode_end()


class _FrameSink(_Sink):
    def __init__(self, memory: ActionReplayMemory) -> None:
        self._memory = memory
        self._terminal = False

    def add(self, *step: Any, stream: int) -> None:
        state, action, reward, self._terminal = step
        self._memory.append(state, action, reward)

    def end_episode(self, final_observation: Any, stream: int) -> None:
        self._memory.end_episode(
            final_observation, final_observation is not None and self._terminal
        )


def sink_for(buffer: Any, first_stream: int) -> Any:
    """`buffer` itself if it takes rows as Dopamine's classes do, or else an adapter."""
    if isinstance(memory := innermost(buffer), Adding):
        return _PlainSink(memory)
    if not isinstance(buffer, keyed.ReplayBuffer | ActionReplayMemory):
        return buffer
    if first_stream:
        raise ValueError(f"{type(buffer).__name__} has no streams, so first_stream must be 0.")
    return _KeyedSink(buffer) if isinstance(buffer, keyed.ReplayBuffer) else _FrameSink(buffer)
