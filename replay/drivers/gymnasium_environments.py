"""Gymnasium's `Env` and `VectorEnv` behind the time-step protocol."""

import functools
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from replay.buffer import vector_envs
from replay.buffer.spaces import unsupported
from replay.drivers.environments import PyEnvironment
from replay.drivers.specs import BoundedArraySpec
from replay.drivers.time_steps import FIRST, LAST, MID, TimeStep, restart
from replay.util.nest import flatten, flatten_like, is_leaf, map_structure

_ZERO = np.float32(0)
_ONE = np.float32(1)


def spec_of_space(space: spaces.Space[Any], name: str) -> Any:
    """The nested array specs of a space."""
    if isinstance(space, spaces.Dict):
        return {key: spec_of_space(part, f"{name}/{key}") for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(spec_of_space(part, f"{name}/{i}") for i, part in enumerate(space))
    low: Any
    high: Any
    if isinstance(space, spaces.Box):
        low = _simplest(space.low)
        high = _simplest(space.high)
    elif isinstance(space, spaces.Discrete):
        low = space.start
        high = space.start + (space.n - 1)
    elif isinstance(space, spaces.MultiDiscrete):
        low = space.start
        high = space.start + (space.nvec - 1)
    elif isinstance(space, spaces.MultiBinary):
        low = 0
        high = 1
    else:
        raise unsupported(name, space, "of fixed size")
    return BoundedArraySpec(space.shape or (), space.dtype, low, high, name)


def _simplest(bound: np.ndarray) -> Any:
    return bound.flat[0] if bound.size and (bound == bound.flat[0]).all() else bound


def _copier(spec: Any, leading: tuple[int, ...] = ()) -> Callable[[Any], Any]:
    """Environments reuse the arrays that they return, and may clip an action in place."""
    if is_leaf(spec):
        return _array_copier(spec, leading)
    copiers = map_structure(lambda leaf: _array_copier(leaf, leading), spec)
    return functools.partial(map_structure, lambda copy, value: copy(value), copiers)


def _action_copier(space: spaces.Space[Any]) -> Callable[[Any], Any]:
    """A discrete action becomes an int, which environments can use as a key."""
    if isinstance(space, spaces.Discrete):
        return lambda action: operator.index(np.asarray(action).item())
    if isinstance(space, spaces.Dict):
        by_key = {key: _action_copier(part) for key, part in space.items()}
        return lambda action: {key: copy(action[key]) for key, copy in by_key.items()}
    if isinstance(space, spaces.Tuple):
        copies = list(map(_action_copier, space))
        return lambda action: tuple(copy(x) for copy, x in zip(copies, action, strict=True))
    return _array_copier(space)


def _array_copier(like: Any, leading: tuple[int, ...] = ()) -> Callable[[Any], np.ndarray]:
    """Copies into the dtype of a spec or space. A number and an array of one are the same value."""
    dtype = like.dtype
    shape = (*leading, *like.shape)
    # Not `np.array`, whose `copy` argument the `__array__` of PyTorch's tensors does not take.
    if math.prod(like.shape) == 1:
        return lambda value: np.asarray(value).astype(dtype).reshape(shape)
    return lambda value: np.asarray(value).astype(dtype)


class _Adapter(PyEnvironment):
    def __init__(
        self, env: Any, observations: Any, actions: Any, seed: Any, leading: tuple[int, ...] = ()
    ) -> None:
        self.gym = env
        self._observation_spec = spec_of_space(observations, "observation")
        self._action_spec = spec_of_space(actions, "action")
        self._copy = _copier(self._observation_spec, leading)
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
        """It is the environment's own array."""
        observation, self._info = self.gym.reset(seed=self._seed)
        self._seed = None
        return observation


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
        return TimeStep(FIRST, _ZERO, _ONE, self._copy(self._first_observation()))

    def _step(self, action: Any) -> TimeStep:
        result = self.gym.step(self._copy_action(action))
        observation, reward, terminated, truncated, self._info = result
        return TimeStep(
            LAST if terminated or truncated else MID,
            np.float32(reward if type(reward) is float else np.asarray(reward).item()),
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
        lanes = (env.num_envs,)
        super().__init__(env, env.single_observation_space, env.single_action_space, seed, lanes)
        self._copy_action = _copier(self._action_spec, lanes)
        self._mode = vector_envs.autoreset_mode(env)
        self._ended = np.zeros(env.num_envs, bool)
        self._warned = False

    @property
    def batch_size(self) -> int:
        return self.gym.num_envs

    def _reset(self) -> TimeStep:
        self._ended = np.zeros(self.batch_size, bool)
        observation = self._first_observation()
        self._require_lanes_in_order()
        return restart(self._copy(observation), self.batch_size)

    def _step(self, action: Any) -> TimeStep:
        starting = self._ended
        if self._mode is AutoresetMode.DISABLED and starting.any():
            self.gym.reset(options={"reset_mask": starting.copy()})  # Or it refuses to step.
        began = vector_envs.episode_starts(self._info)
        observation, *outcome, self._info = self.gym.step(self._copy_action(action))
        self._require_lanes_in_order()
        observation = self._copy(observation)
        reward, terminated, truncated = (np.asarray(x).reshape(self.batch_size) for x in outcome)
        terminated = terminated.astype(bool)
        self._ended = np.logical_or(terminated, truncated) & ~starting
        if self._mode is AutoresetMode.NEXT_STEP and began is not None:
            self._require_resets(starting & (began == vector_envs.episode_starts(self._info)))
        if self._mode is not AutoresetMode.NEXT_STEP and starting.any():
            observation = self._restart(starting, observation)
        if self._mode is AutoresetMode.SAME_STEP:
            self._put_back_final_observations(observation, terminated)
        return TimeStep(
            np.where(starting, FIRST, np.where(self._ended, LAST, MID)),
            np.where(starting, _ZERO, reward).astype(np.float32),
            np.where(terminated & ~starting, _ZERO, _ONE),
            observation,
        )

    def _require_lanes_in_order(self) -> None:
        ids = vector_envs.lanes_of(self._info, self.batch_size)
        if not np.array_equal(ids, np.arange(self.batch_size)):
            raise ValueError(
                f"{self.gym} is asynchronous: it answered for env_id {ids}, but a driver steps all "
                f"{self.batch_size} lanes together, in order. Make it with batch_size=num_envs."
            )

    def _require_resets(self, played_on: np.ndarray) -> None:
        if played_on.any():
            raise ValueError(
                f"{self.gym} ended an episode and played on without a reset, as it does with "
                "life_loss_info=True. Time steps cannot express that: use episodic_life=True."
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

    def _put_back_final_observations(self, observation: Any, terminated: np.ndarray) -> None:
        finals = self._info.get("final_obs")
        for lane in np.flatnonzero(self._ended):
            if finals is None or finals[lane] is None:
                self._do_without_final_observation(terminated[lane])
                continue
            final = flatten_like(self._observation_spec, finals[lane])
            for leaf, value in zip(flatten(observation), final, strict=True):
                leaf[lane] = np.reshape(value, leaf.shape[1:])

    def _do_without_final_observation(self, terminated: bool) -> None:
        """After a terminal nothing is learnt from it, but a time limit bootstraps from it."""
        problem = f"{self.gym} has same-step autoreset, but its info has no final_obs"
        if not terminated:
            raise ValueError(
                f"{problem}, which a time limit needs. Make it with AutoresetMode.NEXT_STEP."
            )
        if not self._warned:
            self._warned = True
            warnings.warn(f"{problem}. The next episode's first one stands in.", stacklevel=2)
