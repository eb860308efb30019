"""Gymnasium wrappers that store every step of an environment in a buffer."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from replay.buffer import vector_envs
from replay.buffer.adding import Adding
from replay.buffer.hindsight import innermost
from replay.compat import adding
from replay.compat.base import DopamineBuffer
from replay.util import nest

__all__ = ["RecordReplay", "RecordVectorReplay"]


class RecordReplay(gymnasium.Wrapper):
    """Adds each step to `buffer`, and closes episodes that a time limit or a reset cuts short.

    A prioritized buffer gets `priority="max"`. Put it inside an `Autoreset` wrapper or outside.
    """

    def __init__(self, env: gymnasium.Env, buffer: Any, stream: int = 0) -> None:
        super().__init__(env)
        self.buffer = buffer
        self._stream = stream
        self._sink = _sink_for(buffer)
        self._observation: Any = None  # What the next action is taken on; None between episodes.

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        # Without an observation, this closes an episode that a checkpoint left open.
        self._sink.end_episode(self._observation, self._stream)
        self._observation = _copy(observation)
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        taken = _copy(action)  # An environment may clip its argument in place.
        result = observation, reward, terminated, truncated, _ = self.env.step(action)
        if self._observation is not None:  # Or else this step was only an automatic reset.
            step = self._observation, taken, reward, observation, terminated, truncated
            self._sink.add(*step, stream=self._stream)
        self._observation = None if terminated or truncated else _copy(observation)
        return result

    def close(self) -> None:
        self._sink.end_episode(self._observation, self._stream)
        self._observation = None
        super().close()


class RecordVectorReplay(gymnasium.vector.VectorWrapper):
    """`RecordReplay` for a `VectorEnv`, in any autoreset mode. Environment i is stream i."""

    def __init__(self, env: gymnasium.vector.VectorEnv, buffer: Any) -> None:
        super().__init__(env)
        if buffer.num_streams < env.num_envs:
            raise ValueError(
                f"The buffer has num_streams={buffer.num_streams}, but there are "
                f"{env.num_envs} environments."
            )
        self.buffer = buffer
        self._sink = _sink_for(buffer)
        self._same_step = vector_envs.autoreset_mode(env) is AutoresetMode.SAME_STEP
        self._warned = False
        self._lanes = np.arange(env.num_envs)  # Those that the next actions are for.
        # For each lane:
        self._observations: Any = None
        self._actions: Any = None
        self._playing = np.zeros(env.num_envs, bool)  # Whether its next action is a real one.
        self._episode_starts = np.full(env.num_envs, -1)

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        # Read first: Gymnasium pops the mask from the options.
        resets = np.array((options or {}).get("reset_mask", np.ones(self.num_envs)), bool)
        observations, info = self.env.reset(seed=seed, options=options)
        self._close_episodes(resets)
        self._note(observations, info)
        self._playing[self._lanes] |= resets[self._lanes]
        return observations, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        is_nested = isinstance(self.single_action_space, Mapping | Sequence)
        self._actions = self._placed(self._actions, actions if is_nested else np.asarray(actions))
        result = observations, rewards, terminated, truncated, info = self.env.step(actions)
        lanes = vector_envs.lanes_of(info, self.num_envs)
        ended = np.logical_or(terminated, truncated)
        real = self._playing[lanes]
        if (starts := vector_envs.episode_starts(info)) is not None:
            real |= starts == self._episode_starts[lanes]  # It was not reset after all.
        if self._same_step and ended.any():
            observations, real = self._with_finals(
                observations, info, ended, terminated, real, lanes
            )
        if real.any():
            before = _select((self._observations, self._actions), lanes[real])
            after = _select((rewards, observations, terminated, truncated), real)
            self._sink.add_batch(*before, *after, streams=lanes[real])
        self._note(result[0], info)
        self._playing[lanes] = self._same_step | ~ended
        return result

    def close(self, **options: Any) -> None:
        self._close_episodes(np.ones(self.num_envs, bool))
        super().close(**options)

    def _note(self, observations: Any, info: dict[str, Any]) -> None:
        self._lanes = vector_envs.lanes_of(info, self.num_envs)
        self._observations = self._placed(self._observations, observations)
        if (starts := vector_envs.episode_starts(info)) is not None:
            self._episode_starts[self._lanes] = starts

    def _placed(self, kept: Any, values: Any) -> Any:
        """What is `kept` for every lane, with copies of these values for `_lanes`."""
        values = nest.map_leaves(np.asarray, values)
        if np.array_equal(self._lanes, np.arange(self.num_envs)):
            return _copy(values)
        if kept is None:
            kept = _select(values, np.zeros(self.num_envs, int))
        for target, value in zip(nest.flatten(kept), nest.flatten_like(kept, values), strict=True):
            target[self._lanes] = value
        return kept

    def _with_finals(
        self,
        observations: Any,
        info: dict[str, Any],
        ended: np.ndarray,
        terminated: Any,
        real: np.ndarray,
        lanes: np.ndarray,
    ) -> tuple[Any, np.ndarray]:
        """The observations that the steps led to before any reset, and the steps to store."""
        observations = _copy(observations)
        finals = info.get("final_obs")
        for place in np.flatnonzero(ended & real).tolist():
            if finals is not None and finals[place] is not None:
                leaves = nest.flatten_like(observations, finals[place])
                for target, value in zip(nest.flatten(observations), leaves, strict=True):
                    target[place] = value
            elif not (terminated[place] and isinstance(self._sink, _RowSink)):  # Rows need none.
                real[place] = False
                self._sink.end_episode(_select(self._observations, lanes[place]), int(lanes[place]))
                self._warn_of_dropped_steps()
        return observations, real

    def _warn_of_dropped_steps(self) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"{self.env} resets in the same step and has no final_obs in its info, so the last "
                "step of such an episode is dropped. Use AutoresetMode.NEXT_STEP.",
                stacklevel=4,
            )

    def _close_episodes(self, closing: np.ndarray) -> None:
        for lane in np.flatnonzero(closing).tolist():
            final = _select(self._observations, lane) if self._playing[lane] else None
            self._sink.end_episode(final, lane)
        self._playing[closing] = False
        self._episode_starts[closing] = -1


class _TransitionSink:
    """A `ReplayBuffer`, its wrapper or its writer, behind the calls that the recorders make."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer
        self.add = buffer.add
        self.add_batch = buffer.add_batch

    def end_episode(self, final_observation: Any, stream: int) -> None:
        self._buffer.end_episode(stream=stream)  # It has the final observation already.


class _RowSink:
    """The same for a buffer that takes single rows, as Dopamine's do."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer
        self._options = {"priority": "max"} if hasattr(buffer, "update_priorities") else {}
        self.end_episode = buffer.end_episode

    def add(self, *step: Any, stream: int) -> None:
        *row, after, terminated, truncated = step
        self._buffer.add(*row, terminated, stream=stream, **self._options)
        if terminated or truncated:
            self.end_episode(after, stream)

    def add_batch(self, *steps: Any, streams: np.ndarray) -> None:
        *rows, after, terminated, truncated = steps
        self._buffer.add_batch(*rows, terminated, streams=streams, **self._options)
        cut = np.flatnonzero(np.logical_and(truncated, np.logical_not(terminated)))
        is_ours = isinstance(self._buffer, DopamineBuffer)
        if len(cut) and is_ours and adding.can_end_together(self._buffer):
            adding.end_together(self._buffer, _select(after, cut), streams[cut])
            return
        for place in cut.tolist():
            self.end_episode(_select(after, place), int(streams[place]))


def _sink_for(buffer: Any) -> _TransitionSink | _RowSink:
    if not (hasattr(buffer, "add") and hasattr(buffer, "end_episode")):
        raise TypeError(
            f"Recording needs a replay.ReplayBuffer or one of Dopamine's classes, got {buffer!r}."
        )
    return _TransitionSink(buffer) if isinstance(innermost(buffer), Adding) else _RowSink(buffer)


def _copy(values: Any) -> Any:
    """An environment may write its next observation into the same array."""
    return nest.map_leaves(np.array, values)


def _select(tree: Any, lanes: Any) -> Any:
    return nest.map_leaves(lambda array: np.asarray(array)[lanes], tree)
