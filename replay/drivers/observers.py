"""Observers that are written for arrays, and work under every driver."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from replay.drivers.bridge import is_tracing, on_host, to_numpy, untraced
from replay.drivers.other_buffers import sink_for
from replay.drivers.time_steps import FIRST, LAST, TimeStep
from replay.drivers.trajectories import Trajectory, from_transition
from replay.util.nest import map_structure


@untraced
class NumpyObserver:
    """Calls `function` with arrays on every iteration, even inside a `tf.function`."""

    def __init__(self, function: Callable[[Any], object]) -> None:
        self._function = function

    def __call__(self, record: Any) -> None:
        on_host(self._function, (record,))


@untraced
class RowObserver:
    """Hands `_observe` each row as arrays. It may be given transitions instead of rows."""

    def __call__(self, record: Any) -> None:
        row = from_transition(*record) if len(record) == 3 else record
        if is_tracing():
            on_host(self._observe, (row,))
        elif isinstance(row.step_type, _NUMPY):
            self._observe(row)
        else:
            self._observe(to_numpy(row))

    def _observe(self, row: Trajectory) -> None:
        raise NotImplementedError


_NUMPY = np.generic, np.ndarray


class ReplayObserver(RowObserver):
    """Feeds any buffer but a trajectory buffer. Lane i is stream `first_stream + i`.

    A discount of 0 is a terminal, and the boundary row after a time limit is the final row. A
    prioritized buffer gets `priority="max"`. `extras` takes the row, and returns the values of the
    buffer's `extras` or `extra_storage_types`, in order.
    """

    def __init__(
        self,
        buffer: Any,
        extras: Callable[[Trajectory], Sequence[Any]] | None = None,
        first_stream: int = 0,
    ) -> None:
        self._sink = sink_for(buffer, first_stream)
        if not hasattr(self._sink, "end_episode"):
            raise TypeError(
                f"ReplayObserver feeds buffers with add and end_episode, got {buffer!r}. For a "
                "trajectory buffer, the observer is its add_batch."
            )
        self.buffer = buffer
        self._extras = extras
        self._first_stream = first_stream
        self._options = {"priority": "max"} if hasattr(self._sink, "update_priorities") else {}

    def end_episodes(self, time_step: TimeStep) -> None:
        """Closes open episodes at the time step that a run returned, before a reset or a save.

        A reset without it costs each lane its last step, whose next observation no row holds.
        """
        step_type, observation = to_numpy((time_step.step_type, time_step.observation))
        if np.ndim(step_type) == 0:
            self._sink.end_episode(observation, self._first_stream)
        else:
            self._end(np.arange(len(step_type)), observation)

    def _observe(self, row: Trajectory) -> None:
        step_type = row.step_type
        stream = self._first_stream
        if getattr(step_type, "ndim", 0):
            self._observe_lanes(row)
        elif step_type == LAST:
            self._sink.end_episode(row.observation, stream)
        else:
            if step_type == FIRST:  # The episode before may have been abandoned.
                self._sink.end_episode(None, stream)
            extras = self._extras(row) if self._extras else ()
            terminal = not row.discount
            self._sink.add(
                row.observation, row.action, row.reward, terminal, *extras,
                stream=stream, **self._options,
            )  # fmt: skip

    def _observe_lanes(self, row: Trajectory) -> None:
        if (needed := self._first_stream + len(row.step_type)) > self._sink.num_streams:
            raise ValueError(
                f"{len(row.step_type)} lanes need a buffer with num_streams={needed}, but it has "
                f"{self._sink.num_streams}."
            )
        self._end(np.flatnonzero(row.step_type == FIRST), None)
        extras = self._extras(row) if self._extras else ()
        values = (row.observation, row.action, row.reward, row.discount == 0, *extras)
        lanes = np.flatnonzero(row.step_type != LAST)
        if len(lanes) < len(row.step_type):
            values = _select(values, lanes)
            self._end(np.flatnonzero(row.step_type == LAST), row.observation)
        if len(lanes):
            self._sink.add_batch(*values, streams=self._first_stream + lanes, **self._options)

    def _end(self, lanes: np.ndarray, observations: Any) -> None:
        for lane in lanes.tolist():
            self._sink.end_episode(_select(observations, lane), self._first_stream + lane)


def _select(tree: Any, lanes: Any) -> Any:
    return map_structure(lambda leaf: np.asarray(leaf)[lanes], tree)
