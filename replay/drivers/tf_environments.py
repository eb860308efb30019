"""The time-step protocol on tensors, and that face for a Python environment."""

import abc
from collections.abc import Callable
from typing import Any

from replay.drivers.bridge import on_host, untraced
from replay.drivers.environments import BatchedPyEnvironment, PyEnvironment
from replay.drivers.specs import from_spec, with_leading
from replay.drivers.time_steps import TimeStep
from replay.util.checks import whole_number
from replay.util.closing import Closing


class TFEnvironment(Closing, abc.ABC):
    """An environment whose values are tensors `[batch_size, ...]`. Its specs have no batch axis.

    A subclass gives `_current_time_step`, `_reset` and `_step`, which restarts a lane at LAST.
    """

    batched = True

    def __init__(self, time_step_spec: TimeStep, action_spec: Any, batch_size: int = 1) -> None:
        self._time_step_spec, self._action_spec = from_spec((time_step_spec, action_spec))
        self.batch_size = whole_number("batch_size", batch_size)

    @abc.abstractmethod
    def _current_time_step(self) -> TimeStep: ...

    @abc.abstractmethod
    def _reset(self) -> TimeStep: ...

    @abc.abstractmethod
    def _step(self, action: Any) -> TimeStep: ...

    def time_step_spec(self) -> TimeStep:
        """The spec of one lane's time step."""
        return self._time_step_spec

    def observation_spec(self) -> Any:
        """The spec of one lane's observation."""
        return self._time_step_spec.observation

    def reward_spec(self) -> Any:
        """The spec of one lane's reward; by default a float32 scalar."""
        return self._time_step_spec.reward

    def action_spec(self) -> Any:
        """The spec of one lane's action."""
        return self._action_spec

    def current_time_step(self) -> TimeStep:
        """The latest time step, after a first reset if need be."""
        return self._current_time_step()

    def reset(self) -> TimeStep:
        """Starts an episode in every lane."""
        return self._reset()

    def step(self, action: Any) -> TimeStep:
        """Takes an action in each lane. A lane at LAST ignores its action and resets."""
        return self._step(action)

    def close(self) -> None:
        """Frees the environment."""


class TFPyEnvironment(TFEnvironment):
    """A Python environment as a TensorFlow one. An unbatched one becomes a batch of 1."""

    def __init__(self, environment: PyEnvironment) -> None:
        if not isinstance(environment, PyEnvironment):
            raise TypeError(
                f"Expected a PyEnvironment, got {environment!r}. Wrap a Gymnasium environment in "
                "GymnasiumEnvironment first."
            )
        self.pyenv = environment if environment.batched else BatchedPyEnvironment([environment])
        self._is_bandit = self.pyenv._is_bandit
        lanes = self.pyenv.batch_size or 1
        super().__init__(environment.time_step_spec(), environment.action_spec(), lanes)
        self._batch_spec = with_leading(self._time_step_spec, (lanes,))

    def close(self) -> None:
        self.pyenv.close()

    @untraced
    def _current_time_step(self) -> TimeStep:
        return self._call(lambda: self.pyenv.current_time_step() or self.pyenv.reset())

    @untraced
    def _reset(self) -> TimeStep:
        return self._call(self.pyenv.reset)

    @untraced
    def _step(self, action: Any) -> TimeStep:
        return self._call(self.pyenv.step, action)

    def _call(self, function: Callable[..., TimeStep], *inputs: Any) -> TimeStep:
        return on_host(function, inputs, self._batch_spec)
