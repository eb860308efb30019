"""The loop and the counting rule of all four drivers.

A *step* is a row that is not a boundary row, and an *episode* is a boundary row. Both are summed
over the lanes, start at 0 in every run, and are tested before each iteration.

A bandit has no boundary rows: it answers an action at LAST with a reward and LAST again. Such a row
is shown as FIRST to LAST, and is both a step and an episode.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from replay.drivers.bridge import array_module, is_tensor, is_tracing, tensorflow, untraced
from replay.drivers.time_steps import FIRST, LAST, TimeStep
from replay.drivers.trajectories import PolicyStep, Transition, from_transition
from replay.util.checks import whole_number

Observers = Sequence[Callable[[Any], object]] | None
Carry = tuple[TimeStep, Any, Any, Any, Any]  # A time step, the policy's state, and three counts.
UNLIMITED = 2**63 - 1


class Limits(NamedTuple):
    """The counts at which a run stops, whichever comes first."""

    steps: Any = UNLIMITED
    episodes: Any = UNLIMITED
    iterations: Any = UNLIMITED


def limit(name: str, value: Any) -> Any:
    """A checked limit. A tensor is read when the run starts."""
    if is_tensor(value):
        return value
    return UNLIMITED if value is None or value == math.inf else whole_number(name, value, 0)


class Driver:
    """Plays `policy` in `env`, and shows each row to the observers."""

    _resets_policy_state = False

    def __init__(
        self,
        env: Any,
        policy: Any,
        observers: Observers,
        transition_observers: Observers,
        info_observers: Observers,
        end_episode_on_boundary: bool,
    ) -> None:
        if not hasattr(env, "time_step_spec"):
            raise TypeError(
                f"env must follow the time-step protocol, got {env!r}. Wrap a Gymnasium "
                "environment in GymnasiumEnvironment or GymnasiumVectorEnvironment."
            )
        if not callable(getattr(policy, "action", None)):
            raise TypeError(f"policy must have a method action(time_step, state), got {policy!r}.")
        self.env = env
        self.policy = policy
        self.observers = _callables("observers", observers)
        self.transition_observers = _callables("transition_observers", transition_observers)
        self.info_observers = _callables("info_observers", info_observers)
        is_bandit = getattr(env, "_is_bandit", False)
        self._end_episode_on_boundary = end_episode_on_boundary and not is_bandit

    @untraced
    def _run(self, time_step: TimeStep, policy_state: Any, limits: Limits) -> tuple[TimeStep, Any]:
        """Loops in Python or, while TensorFlow traces, in its graph."""
        tracing = is_tracing()
        cast = _as_int64 if tracing else int
        most_steps, most_episodes, most_iterations = map(cast, limits)

        def unfinished(_: TimeStep, __: Any, steps: Any, episodes: Any, iterations: Any) -> Any:
            return (
                (steps < most_steps) & (episodes < most_episodes) & (iterations < most_iterations)
            )

        carry: Carry = time_step, policy_state, cast(0), cast(0), cast(0)
        if tracing:
            lanes = tensorflow().size(time_step.step_type, np.int64)
            carry = _graph_loop(unfinished, self._iteration(_last_in_graph, lanes), carry)
        else:
            shape = np.shape(time_step.step_type)
            iterate = self._iteration(_last_in_batch if shape else _is_last, math.prod(shape))
            while unfinished(*carry):
                carry = iterate(*carry)
        return carry[0], carry[1]

    def _iteration(self, count_last: Callable[[Any], Any], lanes: Any) -> Callable[..., Carry]:
        """The body of the loop. `count_last` says how many step types are LAST."""
        tracing = is_tracing()

        def iterate(now: TimeStep, state: Any, steps: Any, episodes: Any, iterations: Any) -> Carry:
            if self._resets_policy_state and episodes and now.step_type == FIRST:
                state = self.policy.get_initial_state(None)
            chosen = self.policy.action(now, state)
            then = self.env.step(chosen.action)
            at_last = boundaries = count_last(now.step_type)
            if tracing or (at_last and count_last(then.step_type)):
                now = _with_bandit_lanes_at_first(now, then)
                boundaries = count_last(now.step_type)
            self._notify(now, state, chosen, then)
            steps += lanes - boundaries
            if not self._end_episode_on_boundary:
                episodes += count_last(then.step_type)
            elif at_last - boundaries == lanes:
                episodes = steps  # Only now known for a bandit, whose earlier steps count too.
            else:
                episodes += at_last
            return then, chosen.state, steps, episodes, iterations + 1

        return iterate

    def _notify(self, now: TimeStep, state: Any, chosen: PolicyStep, then: TimeStep) -> None:
        for observer in self.transition_observers:
            observer(Transition(now, PolicyStep(chosen.action, state, chosen.info), then))
        row = from_transition(now, chosen, then)
        for observer in self.observers:
            observer(row)
        for observer in self.info_observers:
            observer(self.env.get_info())


@untraced
def _with_bandit_lanes_at_first(now: TimeStep, then: TimeStep) -> TimeStep:
    played = (now.step_type == LAST) & (then.step_type == LAST)
    step_type = array_module(played).where(played, FIRST, now.step_type)
    return TimeStep(step_type, now.reward, now.discount, now.observation)


def _is_last(step_type: Any) -> bool:
    return bool(step_type == LAST)


def _last_in_batch(step_types: Any) -> int:
    return int(np.count_nonzero(np.asarray(step_types) == LAST))


def _last_in_graph(step_types: Any) -> Any:
    return tensorflow().math.count_nonzero(step_types == LAST)


def _as_int64(value: Any) -> Any:
    tf = tensorflow()
    return tf.cast(value, tf.int64) if is_tensor(value) else tf.constant(value, tf.int64)


def _graph_loop(
    unfinished: Callable[..., Any], iterate: Callable[..., Carry], carry: Carry
) -> Carry:
    tf = tensorflow()
    if not tf.compat.v1.executing_eagerly_outside_functions():
        raise RuntimeError("Drivers run eagerly or inside tf.function, not in TensorFlow 1 graphs.")
    # The inner function brings autograph to the policy, the environment and the observers.
    body = tf.function(iterate)
    carry = tf.while_loop(unfinished, body, carry, parallel_iterations=1)
    return tf.nest.map_structure(lambda x: x if x is None else tf.stop_gradient(x), carry)


def _callables(name: str, observers: Observers) -> list[Callable[[Any], object]]:
    given = [] if observers is None else observers
    if not isinstance(given, Sequence) or not all(map(callable, given)):
        raise TypeError(f"{name} must be a list of callables, got {observers!r}.")
    return list(given)
