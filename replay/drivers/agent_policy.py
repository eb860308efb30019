"""A trained agent as a policy."""

import math
from typing import Any

import numpy as np

from replay.core.randomness import make_generator
from replay.drivers.policies import PyPolicy
from replay.drivers.specs import ArraySpec, BoundedArraySpec
from replay.drivers.time_steps import TimeStep
from replay.drivers.trajectories import PolicyStep
from replay.util.checks import fraction
from replay.util.nest import flatten


class AgentPolicy(PyPolicy):
    """Acts epsilon-greedily on `agent.q_values`, in any number of lanes. It never trains the agent.

    The policy state is the agent's stack of frames, `[*obs, K]`, which is emptied at FIRST.
    `epsilon` defaults to the agent's `epsilon_eval`.
    """

    def __init__(
        self,
        time_step_spec: TimeStep,
        action_spec: Any,
        agent: Any,
        *,
        epsilon: float | None = None,
        seed: int | None = None,
    ) -> None:
        stack = ArraySpec((*agent.observation_shape, agent.stack_size), agent.observation_dtype)
        super().__init__(time_step_spec, action_spec, stack)
        _require_fit(agent, self.time_step_spec.observation, self.action_spec)
        self._epsilon = agent.epsilon_eval if epsilon is None else epsilon
        fraction(epsilon=self._epsilon)
        self._agent = agent
        self._generator = make_generator(seed)

    def _action(self, time_step: TimeStep, policy_state: Any) -> PolicyStep:
        leading = np.shape(time_step.step_type)
        spec = self.policy_state_spec
        state = np.zeros(leading + spec.shape, spec.dtype)
        if flatten(policy_state):
            state[..., :-1] = policy_state[..., 1:]
            state[np.asarray(time_step.is_first())] = 0
        state[..., -1] = np.reshape(time_step.observation, state.shape[:-1])
        actions = self._choose(state.reshape(-1, *spec.shape)) + self.action_spec.minimum
        return PolicyStep(actions.astype(self.action_spec.dtype).reshape(leading)[()], state)

    def _choose(self, states: np.ndarray) -> np.ndarray:
        explores = self._generator.random(len(states)) < self._epsilon
        guesses = self._generator.integers(self._agent.num_actions, size=len(states))
        if explores.all():
            return guesses
        return np.where(explores, guesses, np.argmax(self._agent.q_values(states), axis=1))


def _require_fit(agent: Any, observation: Any, action: Any) -> None:
    size = math.prod(agent.observation_shape)
    if not isinstance(observation, ArraySpec) or math.prod(observation.shape) != size:
        raise ValueError(
            f"The agent observes arrays of shape {agent.observation_shape}, but the observation "
            f"spec is {observation}."
        )
    discrete = isinstance(action, BoundedArraySpec) and action.dtype.kind in "iu"
    count = discrete and not action.shape and int(action.maximum) - int(action.minimum) + 1
    if count != agent.num_actions:
        raise ValueError(
            f"The agent chooses among {agent.num_actions} actions, but the action spec is {action}."
        )
