"""Whole transitions, for a buffer that takes Dopamine's rows; and such rows for a writer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from replay.buffer.environments import as_arrays
from replay.buffer.sink import each_flag, in_order
from replay.buffer.writers import Handle, Outbox
from replay.core.priorities import Priorities
from replay.core.ring import check_stream, check_streams
from replay.dopamine.rows import RowIntake, RowSchema, of_lane
from replay.util import nest


class RowSink:
    """A `Sink` that calls `add`, `add_batch` and `end_episode` of `buffer`, overridden or not.

    Args:
        upcoming: Where to keep the observation that each stream's last step led to, for the final
            row that `end_episode` may have to write. See `Rows`.
    """

    def __init__(
        self, buffer: Any, extras: Sequence[str], prioritized: bool, upcoming: dict[int, Any]
    ) -> None:
        self.buffer = buffer
        self.extras = extras
        self._prioritized = prioritized
        self._upcoming = upcoming

    @property
    def num_streams(self) -> int:
        return self.buffer.num_streams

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
        autoreset: Any = False,
        **extras: Any,
    ) -> None:
        if truncated and autoreset and not terminated:
            self.buffer.end_episode(observation, stream)
            return
        values, options = self._further(extras, priority)
        if stream:  # An override may be older than this keyword.
            options["stream"] = stream
        self.buffer.add(observation, action, reward, terminated, *values, **options)
        if not terminated:
            self._upcoming[stream] = _copy(next_observation), ...
            if truncated:
                self.end_episode(stream=stream)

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
        autoreset: Any = False,
        **extras: Any,
    ) -> None:
        streams = check_streams(streams, self.num_streams)
        terminated = each_flag("terminated", terminated, len(streams))
        is_cut = each_flag("truncated", truncated, len(streams)) & ~terminated
        is_lost = is_cut & each_flag("autoreset", autoreset, len(streams))
        values, options = self._further(extras, priority)
        rows = [observation, action, reward, terminated, *values]
        if is_lost.any():
            rows = [of_lane(as_arrays(value), ~is_lost) for value in rows]
            options = of_lane(options, ~is_lost)
        self.buffer.add_batch(*rows, streams=streams[~is_lost], **options)
        after = _copy(next_observation)
        before = as_arrays(observation)
        for lane in np.flatnonzero(~terminated).tolist():
            self._upcoming[streams.item(lane)] = before if is_lost[lane] else after, lane
        for stream in streams[is_cut].tolist():
            self.end_episode(stream=stream)

    def end_episode(self, *, stream: int = 0) -> None:
        upcoming = self._upcoming.pop(stream, None)
        self.buffer.end_episode(upcoming and of_lane(*upcoming), stream)

    def _further(
        self, extras: Mapping[str, Any], priority: Any
    ) -> tuple[list[Any], dict[str, Any]]:
        """The extras in order, unless they are left to an override of `add`; and any priority."""
        values = in_order(self.extras, extras) if extras else []
        if priority is None and not self._prioritized:
            return values, {}
        return values, {"priority": "max" if priority is None else priority}


def _copy(observation: Any) -> Any:
    if type(observation) is np.ndarray:  # Walking a nest takes longer than the add itself.
        return observation.copy()
    return nest.map_leaves(np.array, as_arrays(observation))


class RowWriter(Handle):
    """A `Writer` with the ways to add that Dopamine's classes have."""

    def __init__(self, outbox: Outbox, schema: RowSchema, alpha: float | None) -> None:
        super().__init__(outbox, schema, alpha)
        self._prioritized = alpha is not None
        names = [*schema.nests, *["priority"] * self._prioritized]
        self._intake = RowIntake(schema, names, None if alpha is None else Priorities(1, alpha))
        self._upcoming: dict[int, Any] = {}

    @property
    def sink(self) -> RowSink:
        """Where recorders add whole transitions."""
        return RowSink(self, self.extras, self._prioritized, self._upcoming)

    def add(
        self, *args: Any, priority: Any = None, episode_end: bool = False, stream: int = 0
    ) -> None:
        """`OutOfGraphReplayBuffer.add`. After a TimeoutError the row is not added."""
        args = args if priority is None else self._intake.with_priority(args, priority)
        stream = check_stream(stream, self.num_streams)
        self._outbox.add(stream, *self._intake.row(args, episode_end))
        self._upcoming.pop(stream, None)

    def add_batch(
        self, *args: Any, priority: Any = None, episode_end: Any = False, streams: Any = None
    ) -> None:
        """`OutOfGraphReplayBuffer.add_batch`."""
        args = args if priority is None else self._intake.with_priority(args, priority)
        streams = check_streams(streams, self.num_streams)
        self._outbox.add_many(streams, *self._intake.rows(args, episode_end, len(streams)))
        for stream in streams.tolist():
            self._upcoming.pop(stream, None)

    def end_episode(self, final_observation: Any, stream: int = 0) -> None:
        """`OutOfGraphReplayBuffer.end_episode`."""
        stream = check_stream(stream, self.num_streams)
        if final_observation is None:
            self._outbox.cut(stream)
        elif self._outbox.is_open(stream):
            self.add(*self._intake.final_args(final_observation), episode_end=True, stream=stream)
