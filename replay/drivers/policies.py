"""The policy protocol, on arrays and on tensors."""

import abc
from typing import Any

import numpy as np

from replay.drivers.bridge import on_host, tensorflow, untraced
from replay.drivers.specs import from_spec, to_array_spec, with_leading
from replay.drivers.time_steps import TimeStep
from replay.drivers.trajectories import PolicyStep, Trajectory, from_transition
from replay.util.nest import flatten, map_structure


class _Specs:
    def __init__(self, time_step: TimeStep, action: Any, state: Any, info: Any) -> None:
        self.time_step_spec = time_step
        self.action_spec = action
        self.policy_state_spec = state
        self.info_spec = info

    @property
    def policy_step_spec(self) -> PolicyStep:
        return PolicyStep(self.action_spec, self.policy_state_spec, self.info_spec)

    @property
    def trajectory_spec(self) -> Trajectory:
        return from_transition(self.time_step_spec, self.policy_step_spec, self.time_step_spec)

    @property
    def collect_data_spec(self) -> Trajectory:
        """Another name for `trajectory_spec`."""
        return self.trajectory_spec


class PyPolicy(_Specs, abc.ABC):
    """A policy on arrays, batched or not. A subclass gives `_action`."""

    def __init__(
        self,
        time_step_spec: TimeStep,
        action_spec: Any,
        policy_state_spec: Any = (),
        info_spec: Any = (),
    ) -> None:
        specs = time_step_spec, action_spec, policy_state_spec, info_spec
        super().__init__(*to_array_spec(specs))

    @abc.abstractmethod
    def _action(self, time_step: TimeStep, policy_state: Any) -> PolicyStep: ...

    def action(self, time_step: TimeStep, policy_state: Any = ()) -> PolicyStep:
        """The action to take, and the state to pass in with the next time step."""
        return self._action(time_step, policy_state)

    def get_initial_state(self, batch_size: int | None = None) -> Any:
        """The state at an episode's start: zeros, unless `_get_initial_state` is overridden."""
        return self._get_initial_state(batch_size)

    def _get_initial_state(self, batch_size: int | None) -> Any:
        leading = () if batch_size is None else (batch_size,)
        return map_structure(lambda s: np.zeros(leading + s.shape, s.dtype), self.policy_state_spec)


class TFPolicy(_Specs, abc.ABC):
    """A policy on batches of tensors. A subclass gives `_action`.

    With `automatic_state_reset`, a lane at FIRST gets its initial state before `_action` runs.
    """

    def __init__(
        self,
        time_step_spec: TimeStep,
        action_spec: Any,
        policy_state_spec: Any = (),
        info_spec: Any = (),
        automatic_state_reset: bool = True,
    ) -> None:
        super().__init__(*from_spec((time_step_spec, action_spec, policy_state_spec, info_spec)))
        self._resets_state = automatic_state_reset and bool(flatten(policy_state_spec))

    @abc.abstractmethod
    def _action(self, time_step: TimeStep, policy_state: Any, seed: Any) -> PolicyStep: ...

    def action(self, time_step: TimeStep, policy_state: Any = (), seed: Any = None) -> PolicyStep:
        """The action to take, and the state to pass in with the next time step."""
        if self._resets_state:
            policy_state = self._reset_at_first(time_step, policy_state)
        return self._action(time_step, policy_state, seed)

    def get_initial_state(self, batch_size: Any) -> Any:
        """The state at an episode's start: zeros, unless `_get_initial_state` is overridden."""
        return self._get_initial_state(batch_size)

    @untraced
    def _get_initial_state(self, batch_size: Any) -> Any:
        tf = tensorflow()
        leading = () if batch_size is None else (batch_size,)
        spec = self.policy_state_spec
        return map_structure(lambda leaf: tf.zeros((*leading, *leaf.shape), leaf.dtype), spec)

    @untraced
    def _reset_at_first(self, time_step: TimeStep, state: Any) -> Any:
        tf = tensorflow()
        first = tf.convert_to_tensor(time_step.is_first())
        lanes = (first.shape[0] or tf.shape(first)[0]) if first.shape.rank else None
        initial = self.get_initial_state(lanes)
        if not flatten(state):
            return initial

        def choose(spec: Any, fresh: Any, old: Any) -> Any:
            return tf.where(first[(..., *[None] * spec.shape.rank)], fresh, old)

        return map_structure(choose, self.policy_state_spec, initial, state)


class TFPyPolicy(TFPolicy):
    """A Python policy that takes batches, as a TensorFlow one."""

    def __init__(self, policy: PyPolicy) -> None:
        specs = policy.time_step_spec, policy.action_spec, policy.policy_state_spec
        super().__init__(*specs, policy.info_spec)
        self._policy = policy

    @untraced
    def _get_initial_state(self, batch_size: Any) -> Any:
        leading = () if batch_size is None else (tensorflow().get_static_value(batch_size),)
        specs = with_leading(self.policy_state_spec, leading)
        if not flatten(specs):
            return specs
        return on_host(self._policy.get_initial_state, (batch_size,), specs)

    @untraced
    def _action(self, time_step: TimeStep, policy_state: Any, seed: Any) -> PolicyStep:
        specs = with_leading(self.policy_step_spec, tuple(time_step.step_type.shape))
        return on_host(self._policy.action, (time_step, policy_state), specs)
