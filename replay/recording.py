"""Gymnasium wrappers that store every step of an environment in a buffer."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from replay.util import nest

__all__ = ["RecordReplay", "RecordVectorReplay"]


class RecordReplay(gymnasium.Wrapper):
    """Adds each step to `buffer`, and closes episodes that a time limit or a reset cuts short.

    A prioritized buffer gets `priority="max"`. Put it inside an `Autoreset` wrapper or outside.
    """

    def __init__(self, env: gymnasium.Env, buffer: Any, stream: int = 0) -> None:
        super().__init__(env)
        self.buffer, self._stream = buffer, stream
        self._options = _add_options(buffer) | {"stream": stream}
        self._observation: Any = None  # What the next action is taken on; None between episodes.

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._close_episode()
        self._observation = _copy(observation)
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        taken = np.array(action)  # An environment may clip its argument in place.
        result = observation, reward, terminated, truncated, _ = self.env.step(action)
        if self._observation is not None:  # Or else this step was only an automatic reset.
            self.buffer.add(self._observation, taken, reward, terminated, **self._options)
        self._observation = _copy(observation)
        if terminated or truncated:
            self._close_episode()
        return result

    def close(self) -> None:
        self._close_episode()
        super().close()

    def _close_episode(self) -> None:
        # Without an observation, this closes an episode that a checkpoint left open.
        self.buffer.end_episode(self._observation, self._stream)
        self._observation = None


class RecordVectorReplay(gymnasium.vector.VectorWrapper):
    """`RecordReplay` for a `VectorEnv`, in any autoreset mode. Environment i is stream i."""

    def __init__(self, env: gymnasium.vector.VectorEnv, buffer: Any) -> None:
        super().__init__(env)
        if buffer.num_streams < env.num_envs:
            raise ValueError(
                f"The buffer has num_streams={buffer.num_streams}, but there are "
                f"{env.num_envs} environments."
            )
        self.buffer, self._options = buffer, _add_options(buffer)
        # The metadata of vector environments can be shared between them, so it is asked second.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self._observations: Any = None
        self._playing = np.zeros(env.num_envs, bool)  # Whose next action is a real one.

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        # Read first: Gymnasium pops the mask from the options.
        lanes = np.array((options or {}).get("reset_mask", np.ones(self.num_envs)), bool)
        observations, info = self.env.reset(seed=seed, options=options)
        self._close_episodes(lanes)
        self._observations = _copy(observations)
        self._playing |= lanes
        return observations, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        taken = np.array(actions)
        result = observations, rewards, terminated, truncated, info = self.env.step(actions)
        lanes = np.flatnonzero(self._playing)
        if len(lanes):
            step = (self._observations, taken, rewards, terminated)
            self.buffer.add_batch(*_select(step, lanes), streams=lanes, **self._options)
        self._observations = _copy(observations)
        same_step = self._mode is AutoresetMode.SAME_STEP
        for lane in np.flatnonzero(self._playing & truncated & ~terminated).tolist():
            final = info["final_obs"][lane] if same_step else _select(observations, lane)
            self.buffer.end_episode(final, lane)
        self._playing = same_step | ~(terminated | truncated)
        return result

    def close(self, **options: Any) -> None:
        self._close_episodes(np.ones(self.num_envs, bool))
        self._playing[:] = False
        super().close(**options)

    def _close_episodes(self, lanes: np.ndarray) -> None:
        for lane in np.flatnonzero(lanes).tolist():
            final = _select(self._observations, lane) if self._playing[lane] else None
            self.buffer.end_episode(final, lane)


def _add_options(buffer: Any) -> dict[str, Any]:
    return {"priority": "max"} if hasattr(buffer, "update_priorities") else {}


def _copy(observation: Any) -> Any:
    """An environment may write its next observation into the same array."""
    return nest.map_leaves(np.array, observation)


def _select(tree: Any, lanes: Any) -> Any:
    return nest.map_leaves(lambda array: np.asarray(array)[lanes], tree)
