"""What a policy returns and what observers get, and their builders."""

from typing import Any, NamedTuple

import numpy as np

from replay.drivers.bridge import array_module, untraced
from replay.drivers.time_steps import FIRST, LAST, MID, TimeStep, as_float32


class PolicyStep(NamedTuple):
    """An action, the policy's state and any further information. `()` is an unused part."""

    action: Any = ()
    state: Any = ()
    info: Any = ()

    def replace(self, **fields: Any) -> "PolicyStep":
        return self._replace(**fields)


class Transition(NamedTuple):
    """A time step, the action taken on it, and the time step that followed."""

    time_step: TimeStep
    action_step: PolicyStep
    next_time_step: TimeStep

    def replace(self, **fields: Any) -> "Transition":
        return self._replace(**fields)


class Trajectory(NamedTuple):
    """A row, or rows: an observation, the action taken on it, and what that action earned."""

    step_type: Any
    observation: Any
    action: Any
    policy_info: Any
    next_step_type: Any
    reward: Any
    discount: Any

    def is_first(self) -> Any:
        return self.step_type == FIRST

    def is_mid(self) -> Any:
        """Whether the action is neither its episode's first nor its last."""
        return (self.step_type == MID) & (self.next_step_type == MID)

    def is_last(self) -> Any:
        """Whether the action ended the episode."""
        return self.next_step_type == LAST

    def is_boundary(self) -> Any:
        """Whether the row holds a final observation, and an action that was ignored."""
        return self.step_type == LAST

    def replace(self, **fields: Any) -> "Trajectory":
        return self._replace(**fields)


@untraced
def from_transition(
    time_step: TimeStep, action_step: PolicyStep, next_time_step: TimeStep
) -> Trajectory:
    """The row of a transition, or the spec of rows from those of its parts."""
    return Trajectory(
        time_step.step_type,
        time_step.observation,
        action_step.action,
        action_step.info,
        next_time_step.step_type,
        next_time_step.reward,
        next_time_step.discount,
    )


def first(
    observation: Any, action: Any, policy_info: Any, reward: Any, discount: Any
) -> Trajectory:
    """Rows from FIRST to MID. In all five builders, step types take the shape of `discount`."""
    return _rows(FIRST, MID, (observation, action, policy_info), reward, discount)


def mid(observation: Any, action: Any, policy_info: Any, reward: Any, discount: Any) -> Trajectory:
    """Rows from MID to MID."""
    return _rows(MID, MID, (observation, action, policy_info), reward, discount)


def last(observation: Any, action: Any, policy_info: Any, reward: Any, discount: Any) -> Trajectory:
    """Rows from MID to LAST."""
    return _rows(MID, LAST, (observation, action, policy_info), reward, discount)


def single_step(
    observation: Any, action: Any, policy_info: Any, reward: Any, discount: Any
) -> Trajectory:
    """Rows from FIRST to LAST."""
    return _rows(FIRST, LAST, (observation, action, policy_info), reward, discount)


def boundary(
    observation: Any, action: Any, policy_info: Any, reward: Any, discount: Any
) -> Trajectory:
    """Rows from LAST to FIRST."""
    return _rows(LAST, FIRST, (observation, action, policy_info), reward, discount)


@untraced
def _rows(
    now: np.int32, then: np.int32, given: tuple[Any, Any, Any], reward: Any, discount: Any
) -> Trajectory:
    xp = array_module(given, reward, discount)
    discount = xp.asarray(discount, np.float32)
    step_type, next_step_type = (xp.full_like(discount, kind, np.int32) for kind in (now, then))
    return Trajectory(step_type, *given, next_step_type, as_float32(xp, reward), discount)
