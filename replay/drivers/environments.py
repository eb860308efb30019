"""The time-step protocol for Python environments, and several of them as one batch."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from replay.drivers import time_steps
from replay.drivers.time_steps import LAST, TimeStep
from replay.util.closing import Closing
from replay.util.nest import flatten_like, map_structure, pack


class PyEnvironment(Closing, abc.ABC):
    """An environment on arrays. A subclass gives the two specs, `_reset` and `_step`.

    It must not write into an observation that it has returned: the row that holds it is built
    after the next step.
    """

    _current_time_step: TimeStep | None = None
    _handle_auto_reset = True
    _is_bandit = False

    def __init__(self, handle_auto_reset: bool = True) -> None:
        """Without `handle_auto_reset`, or in a batch, `_step` itself restarts after LAST."""
        self._handle_auto_reset = handle_auto_reset

    @abc.abstractmethod
    def observation_spec(self) -> Any:
        """The spec of one lane's observation."""

    @abc.abstractmethod
    def action_spec(self) -> Any:
        """The spec of one lane's action."""

    @abc.abstractmethod
    def _reset(self) -> TimeStep:
        """Starts an episode, and gives its FIRST time step."""

    @abc.abstractmethod
    def _step(self, action: Any) -> TimeStep:
        """Takes an action, and gives the time step that follows."""

    def reward_spec(self) -> Any:
        """The spec of one lane's reward; by default a float32 scalar."""
        return time_steps.time_step_spec(()).reward

    def time_step_spec(self) -> TimeStep:
        """The spec of one lane's time step."""
        return time_steps.time_step_spec(self.observation_spec(), self.reward_spec())

    @property
    def batch_size(self) -> int | None:
        """The number of lanes, or None if values have no batch axis."""
        return None

    @property
    def batched(self) -> bool:
        return self.batch_size is not None

    def current_time_step(self) -> TimeStep | None:
        """The latest time step, or None before the first reset."""
        return self._current_time_step

    def reset(self) -> TimeStep:
        """Starts an episode in every lane."""
        self._current_time_step = time_step = self._reset()
        return time_step

    def step(self, action: Any) -> TimeStep:
        """Takes an action. At LAST, or before any reset, it ignores the action and resets."""
        current = self._current_time_step
        if current is None or (
            self._handle_auto_reset and self.batch_size is None and current.step_type == LAST
        ):
            return self.reset()
        self._current_time_step = time_step = self._step(action)
        return time_step

    def get_info(self) -> Any:
        """What the environment reported beside its latest time step."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_info().")

    def close(self) -> None:
        """Frees the environment."""


class BanditPyEnvironment(PyEnvironment):
    """An environment whose every step is an episode. A subclass gives the two abstract methods."""

    _is_bandit = True

    def __init__(
        self,
        observation_spec: Any,
        action_spec: Any,
        reward_spec: Any = None,
        name: str | None = None,
    ) -> None:
        super().__init__(handle_auto_reset=False)
        self._observation_spec = observation_spec
        self._action_spec = action_spec
        self._reward_spec = reward_spec
        self.name = name

    @abc.abstractmethod
    def _observe(self) -> Any:
        """The context for the next action."""

    @abc.abstractmethod
    def _apply_action(self, action: Any) -> Any:
        """The reward for an action on the latest context."""

    def observation_spec(self) -> Any:
        return self._observation_spec

    def action_spec(self) -> Any:
        return self._action_spec

    def reward_spec(self) -> Any:
        return super().reward_spec() if self._reward_spec is None else self._reward_spec

    def _reset(self) -> TimeStep:
        return time_steps.restart(self._observe(), self.batch_size, self.reward_spec())

    def _step(self, action: Any) -> TimeStep:
        reward = self._apply_action(action)
        lanes = (self.batch_size,) if self.batched else ()
        return time_steps.termination(self._observe(), reward, outer_dims=lanes)


class BatchedPyEnvironment(PyEnvironment):
    """Unbatched environments of equal specs, one to a lane.

    `multithreading` steps them at the same time, which pays only if they release the GIL.
    """

    def __init__(self, envs: Sequence[PyEnvironment], multithreading: bool = False) -> None:
        self.envs = list(envs)
        if not self.envs:
            raise ValueError("envs must hold at least one environment.")
        specs = [(env.time_step_spec(), env.action_spec()) for env in self.envs]
        for lane, env in enumerate(self.envs):
            if env.batched:
                raise ValueError(f"Environment {lane} is already batched.")
            if specs[lane] != specs[0]:
                raise ValueError(
                    f"Environment {lane} has the specs {specs[lane]}, but the first has {specs[0]}."
                )
        self._time_step_spec, self._action_spec = specs[0]
        self._is_bandit = all(getattr(env, "_is_bandit", False) for env in self.envs)
        self._pool = ThreadPoolExecutor(len(self.envs)) if multithreading else None

    @property
    def batch_size(self) -> int:
        return len(self.envs)

    def observation_spec(self) -> Any:
        return self._time_step_spec.observation

    def reward_spec(self) -> Any:
        return self._time_step_spec.reward

    def action_spec(self) -> Any:
        return self._action_spec

    def get_info(self) -> list[Any]:
        """A list of each lane's info."""
        return [env.get_info() for env in self.envs]

    def close(self) -> None:
        with contextlib.ExitStack() as stack:
            for env in self.envs:
                stack.callback(env.close)
            if self._pool is not None:
                self._pool.shutdown()

    def _reset(self) -> TimeStep:
        return self._in_each_lane(lambda lane: self.envs[lane].reset())

    def _step(self, action: Any) -> TimeStep:
        spec = self._action_spec
        leaves = list(map(np.array, flatten_like(spec, action)))
        for leaf in leaves:
            if leaf.shape[:1] != (self.batch_size,):
                raise ValueError(
                    f"An action for {self.batch_size} lanes must have shape "
                    f"[{self.batch_size}, ...], got {leaf.shape}."
                )
        return self._in_each_lane(
            lambda lane: self.envs[lane].step(pack(spec, [leaf[lane] for leaf in leaves]))
        )

    def _in_each_lane(self, function: Callable[[int], TimeStep]) -> TimeStep:
        lanes = range(self.batch_size)
        results = map(function, lanes) if self._pool is None else self._pool.map(function, lanes)
        return map_structure(
            lambda spec, *values: np.array(values, spec.dtype), self._time_step_spec, *results
        )
