"""The four drivers. They differ in where a run starts, and in how its limits are given."""

from typing import Any

from replay.drivers.bridge import tensorflow, untraced
from replay.drivers.environments import PyEnvironment
from replay.drivers.loop import UNLIMITED, Driver, Limits, Observers, limit
from replay.drivers.policies import PyPolicy
from replay.drivers.time_steps import TimeStep
from replay.util.nest import flatten


class PyDriver(Driver):
    """Collects from a Python environment until either limit is reached. None or 0 is no limit.

    Unless the environment is batched, the policy's state is reset between episodes.

    Args:
        observers: Each is called with every row.
        transition_observers: Each is called with every `Transition`.
        info_observers: Each is called with `env.get_info()` after every step.
        end_episode_on_boundary: If False, an episode counts at its last action, and its boundary
            row is left for the next run.
    """

    def __init__(
        self,
        env: Any,
        policy: Any,
        observers: Observers,
        transition_observers: Observers = None,
        info_observers: Observers = None,
        max_steps: int | None = None,
        max_episodes: int | None = None,
        end_episode_on_boundary: bool = True,
    ) -> None:
        super().__init__(
            env, policy, observers, transition_observers, info_observers, end_episode_on_boundary
        )
        self._limits = _either(max_steps, max_episodes)
        self._resets_policy_state = not getattr(env, "batched", False)

    def run(self, time_step: TimeStep, policy_state: Any = ()) -> tuple[TimeStep, Any]:
        """Collects from `time_step` on, and returns the arguments for the next run."""
        return self._run(_checked(time_step), policy_state, self._limits)


class _TensorDriver(Driver):
    def __init__(
        self,
        env: Any,
        policy: Any,
        observers: Observers,
        transition_observers: Observers,
        end_episode_on_boundary: bool,
    ) -> None:
        name = type(self).__name__
        if isinstance(env, PyEnvironment):
            raise TypeError(f"{name} needs a TensorFlow environment: use TFPyEnvironment(env).")
        if isinstance(policy, PyPolicy):
            raise TypeError(f"{name} needs a TensorFlow policy: use TFPyPolicy(policy).")
        super().__init__(
            env, policy, observers, transition_observers, None, end_episode_on_boundary
        )

    def _or_initial(self, policy_state: Any) -> Any:
        """A graph's loop cannot start without a state and go on with one."""
        spec = getattr(self.policy, "policy_state_spec", ())
        if policy_state is None or (flatten(spec) and not flatten(policy_state)):
            return self.policy.get_initial_state(self.env.batch_size)
        return policy_state


class TFDriver(_TensorDriver):
    """`PyDriver` for a TensorFlow environment. It runs as a `tf.function`, unless told not to."""

    def __init__(
        self,
        env: Any,
        policy: Any,
        observers: Observers,
        transition_observers: Observers = None,
        max_steps: int | None = None,
        max_episodes: int | None = None,
        disable_tf_function: bool = False,
        end_episode_on_boundary: bool = True,
    ) -> None:
        super().__init__(env, policy, observers, transition_observers, end_episode_on_boundary)
        self._limits = _either(max_steps, max_episodes)
        self._collect = self._run if disable_tf_function else tensorflow().function(self._run)

    @untraced
    def run(self, time_step: TimeStep, policy_state: Any = ()) -> tuple[TimeStep, Any]:
        """Collects from `time_step` on, and returns the arguments for the next run."""
        return self._collect(_checked(time_step), self._or_initial(policy_state), self._limits)


class DynamicStepDriver(_TensorDriver):
    """Collects `num_steps` steps from a TensorFlow environment, eagerly or in a `tf.function`."""

    def __init__(
        self,
        env: Any,
        policy: Any,
        observers: Observers = None,
        transition_observers: Observers = None,
        num_steps: Any = 1,
        end_episode_on_boundary: bool = True,
    ) -> None:
        super().__init__(env, policy, observers, transition_observers, end_episode_on_boundary)
        self._num_steps = limit("num_steps", num_steps)

    @untraced
    def run(
        self,
        time_step: TimeStep | None = None,
        policy_state: Any = None,
        maximum_iterations: Any = None,
    ) -> tuple[TimeStep, Any]:
        """Collects from `time_step` on, or from where the environment stands."""
        iterations = limit("maximum_iterations", maximum_iterations)
        limits = _bounded(Limits(steps=self._num_steps, iterations=iterations), "num_steps")
        start = self.env.current_time_step() if time_step is None else _checked(time_step)
        return self._run(start, self._or_initial(policy_state), limits)


class DynamicEpisodeDriver(_TensorDriver):
    """Collects `num_episodes` from a TensorFlow environment, eagerly or in a `tf.function`."""

    def __init__(
        self,
        env: Any,
        policy: Any,
        observers: Observers = None,
        transition_observers: Observers = None,
        num_episodes: Any = 1,
        end_episode_on_boundary: bool = True,
    ) -> None:
        super().__init__(env, policy, observers, transition_observers, end_episode_on_boundary)
        self._num_episodes = limit("num_episodes", num_episodes)

    @untraced
    def run(
        self,
        time_step: TimeStep | None = None,
        policy_state: Any = None,
        num_episodes: Any = None,
        maximum_iterations: Any = None,
    ) -> tuple[TimeStep, Any]:
        """Collects from `time_step` on, or else after resetting the environment."""
        wanted = self._num_episodes if num_episodes is None else limit("num_episodes", num_episodes)
        iterations = limit("maximum_iterations", maximum_iterations)
        limits = _bounded(Limits(episodes=wanted, iterations=iterations), "num_episodes")
        start = self.env.reset() if time_step is None else _checked(time_step)
        return self._run(start, self._or_initial(policy_state), limits)


def _either(max_steps: int | None, max_episodes: int | None) -> Limits:
    steps = limit("max_steps", max_steps) or UNLIMITED
    episodes = limit("max_episodes", max_episodes) or UNLIMITED
    return _bounded(Limits(int(steps), int(episodes)), "max_steps or max_episodes")


def _bounded(limits: Limits, names: str) -> Limits:
    if all(isinstance(count, int) and count == UNLIMITED for count in limits):
        raise ValueError(f"A run would never end: set {names} to a number greater than 0.")
    return limits


def _checked(time_step: Any) -> TimeStep:
    if not hasattr(time_step, "step_type"):
        raise TypeError(f"run needs a TimeStep, such as env.reset() gives; got {time_step!r}.")
    return time_step
