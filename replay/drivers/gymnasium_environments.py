"""Gymnasium's `Env` and `VectorEnv` behind the time-step protocol."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from replay.drivers.environments import PyEnvironment
from replay.drivers.specs import BoundedArraySpec
from replay.drivers.time_steps import FIRST, LAST, MID, TimeStep, restart
from replay.util.nest import flatten, flatten_like, is_leaf, map_structure

_ZERO, _ONE = np.float32(0), np.float32(1)


def spec_of_space(space: spaces.Space[Any], name: str) -> Any:
    """The nested array specs of a space."""
    if isinstance(space, spaces.Dict):
        return {key: spec_of_space(part, f"{name}/{key}") for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(spec_of_space(part, f"{name}/{i}") for i, part in enumerate(space))
    low: Any
    high: Any
    if isinstance(space, spaces.Box):
        low, high = _simplest(space.low), _simplest(space.high)
    elif isinstance(space, spaces.Discrete):
        low, high = space.start, space.start + (space.n - 1)
    elif isinstance(space, spaces.MultiDiscrete):
        low, high = space.start, space.start + (space.nvec - 1)
    elif isinstance(space, spaces.MultiBinary):
        low, high = 0, 1
    else:
        raise TypeError(
            f"The {name} space is {space}, which has no fixed shape. Spaces must be Box, "
            "Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of those."
        )
    return BoundedArraySpec(space.shape or (), space.dtype, low, high, name)


def _simplest(bound: np.ndarray) -> Any:
    return bound.flat[0] if bound.size and (bound == bound.flat[0]).all() else bound


def _copier(spec: Any) -> Callable[[Any], Any]:
    """Environments reuse the arrays that they return, and may clip an action in place."""
    if is_leaf(spec):
        return _array_copier(spec.dtype)
    return functools.partial(map_structure, lambda leaf, value: np.array(value, leaf.dtype), spec)


def _action_copier(space: spaces.Space[Any]) -> Callable[[Any], Any]:
    """A discrete action becomes an int, which environments can use as a key."""
    if isinstance(space, spaces.Discrete):
        return operator.index
    if isinstance(space, spaces.Dict):
        by_key = {key: _action_copier(part) for key, part in space.items()}
        return lambda action: {key: copy(action[key]) for key, copy in by_key.items()}
    if isinstance(space, spaces.Tuple):
        copies = list(map(_action_copier, space))
        return lambda action: tuple(copy(x) for copy, x in zip(copies, action, strict=True))
    return _array_copier(space.dtype)


def _array_copier(dtype: Any) -> Callable[[Any], np.ndarray]:
    return lambda value: np.array(value, dtype)


class _Adapter(PyEnvironment):
    def __init__(self, env: Any, observations: Any, actions: Any, seed: Any) -> None:
        self.gym = env
        self._observation_spec = spec_of_space(observations, "observation")
        self._action_spec = spec_of_space(actions, "action")
        self._copy = _copier(self._observation_spec)
        self._seed = seed
        self._info: dict[str, Any] = {}

    def observation_spec(self) -> Any:
        return self._observation_spec

    def action_spec(self) -> Any:
        return self._action_spec

    def get_info(self) -> dict[str, Any]:
        return self._info

    def close(self) -> None:
        self.gym.close()

    def _first_observation(self) -> Any:
        observation, self._info = self.gym.reset(seed=self._seed)
        self._seed = None
        return self._copy(observation)


class GymnasiumEnvironment(_Adapter):
    """A Gymnasium `Env`, kept as `gym`. `seed` goes to its first reset."""

    def __init__(self, env: gymnasium.Env, seed: int | None = None) -> None:
        if not isinstance(env, gymnasium.Env):
            raise TypeError(
                f"Expected a gymnasium.Env, got {env!r}. A VectorEnv goes into "
                "GymnasiumVectorEnvironment."
            )
        super().__init__(env, env.observation_space, env.action_space, seed)
        self._copy_action = _action_copier(env.action_space)

    def _reset(self) -> TimeStep:
        return TimeStep(FIRST, _ZERO, _ONE, self._first_observation())

    def _step(self, action: Any) -> TimeStep:
        result = self.gym.step(self._copy_action(action))
        observation, reward, terminated, truncated, self._info = result
        return TimeStep(
            LAST if terminated or truncated else MID,
            np.float32(reward),
            _ZERO if terminated else _ONE,
            self._copy(observation),
        )


class GymnasiumVectorEnvironment(_Adapter):
    """A Gymnasium `VectorEnv` in any autoreset mode, with a lane for each of its environments.

    Only next-step autoreset, the default, spends a step on a reset as the protocol does. In the
    other modes a lane at LAST takes a step that nobody sees, and is then reset by `reset_mask`.
    """

    def __init__(self, env: gymnasium.vector.VectorEnv, seed: Any = None) -> None:
        if not isinstance(env, gymnasium.vector.VectorEnv):
            raise TypeError(
                f"Expected a gymnasium.vector.VectorEnv, got {env!r}. A single Env goes into "
                "GymnasiumEnvironment."
            )
        super().__init__(env, env.single_observation_space, env.single_action_space, seed)
        self._copy_action = _copier(self._action_spec)
        # Several vector environments can share one metadata dict, so their own word comes first.
        own = getattr(env.unwrapped, "autoreset_mode", None)
        self._mode = AutoresetMode(
            own or env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        )
        self._ended = np.zeros(env.num_envs, bool)

    @property
    def batch_size(self) -> int:
        return self.gym.num_envs

    def _reset(self) -> TimeStep:
        self._ended = np.zeros(self.batch_size, bool)
        return restart(self._first_observation(), self.batch_size)

    def _step(self, action: Any) -> TimeStep:
        starting = self._ended
        if self._mode is AutoresetMode.DISABLED and starting.any():
            self.gym.reset(options={"reset_mask": starting.copy()})  # Or it refuses to step.
        result = self.gym.step(self._copy_action(action))
        observation, reward, terminated, truncated, self._info = result
        observation = self._copy(observation)
        self._ended = (terminated | truncated) & ~starting
        if self._mode is not AutoresetMode.NEXT_STEP and starting.any():
            observation = self._restart(starting, observation)
        if self._mode is AutoresetMode.SAME_STEP:
            self._put_back_final_observations(observation)
        return TimeStep(
            np.where(starting, FIRST, np.where(self._ended, LAST, MID)),
            np.where(starting, _ZERO, reward).astype(np.float32),
            np.where(terminated & ~starting, _ZERO, _ONE),
            observation,
        )

    def _restart(self, lanes: np.ndarray, before: Any) -> Any:
        after = self._copy(self.gym.reset(options={"reset_mask": lanes.copy()})[0])
        for old, new in zip(flatten(before), flatten(after), strict=True):
            if not np.array_equal(old[~lanes], new[~lanes], equal_nan=True):
                raise ValueError(
                    f"{self.gym} cannot reset single lanes by reset_mask, which {self._mode} "
                    "needs here. Make it with AutoresetMode.NEXT_STEP."
                )
        return after

    def _put_back_final_observations(self, observation: Any) -> None:
        for lane in np.flatnonzero(self._ended):
            final = flatten_like(self._observation_spec, self._info["final_obs"][lane])
            for leaf, value in zip(flatten(observation), final, strict=True):
                leaf[lane] = value
