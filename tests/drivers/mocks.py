"""A counting environment and a policy that alternates, with one face for all four drivers."""

import numpy as np
import tensorflow as tf

from replay import drivers

ACTION = drivers.BoundedArraySpec((), np.int32, 1, 2, "action")
INFO = drivers.BoundedArraySpec((), np.int32, 1, 2, "policy_info_spec")
STATE = drivers.ArraySpec((), np.int32, "state")
# One lane repeats these, in the order of Trajectory's fields.
CYCLE = [(0, 0, 1, 2, 1, 1, 1), (1, 1, 2, 4, 2, 1, 0), (2, 3, 1, 2, 0, 0, 1)]


class Counter(drivers.PyEnvironment):
    """Adds each action to its observation, and ends at `final_state`."""

    def __init__(self, final_state=3, ending=drivers.termination):
        self.final_state, self.ending, self.resets = final_state, ending, 0

    def observation_spec(self):
        return drivers.ArraySpec((), np.int32, "observation")

    def action_spec(self):
        return ACTION

    def get_info(self):
        return {"state": self.state}

    def _reset(self):
        self.state, self.resets = 0, self.resets + 1
        return drivers.restart(np.int32(0))

    def _step(self, action):
        self.state += int(action)
        build = self.ending if self.state >= self.final_state else drivers.transition
        return build(np.int32(self.state), 1)


class Alternating(drivers.PyPolicy):
    def __init__(self, env, initial=2):
        super().__init__(env.time_step_spec(), ACTION, STATE, INFO)
        self.initial, self.initial_state_calls = np.array(initial, np.int32), 0

    def _get_initial_state(self, batch_size):
        self.initial_state_calls += 1
        return np.full(batch_size or (), self.initial)

    def _action(self, time_step, state):
        state = np.where(time_step.is_first(), self.initial, state)
        action = state % 2 + 1
        return drivers.PolicyStep(action, state + 1, 2 * action)


class TFAlternating(drivers.TFPolicy):
    def __init__(self, env, initial=0):
        super().__init__(env.time_step_spec(), ACTION, STATE, INFO)
        self.initial = initial

    def _get_initial_state(self, batch_size):
        return tf.broadcast_to(self.initial, [batch_size])

    def _action(self, time_step, state, seed):
        action = state % 2 + 1
        return drivers.PolicyStep(action, state + 1, 2 * action)


def counters(*final_states, **options):
    return drivers.BatchedPyEnvironment([Counter(final, **options) for final in final_states])


def play(env, observers, initial=2, **limits):
    """Runs PyDriver from a reset, and returns the last time step."""
    policy = Alternating(env, initial)
    driver = drivers.PyDriver(env, policy, observers, **limits)
    return driver.run(env.reset(), policy.get_initial_state(env.batch_size))[0]


def row_spec():
    return Alternating(Counter()).trajectory_spec


def plain(tree):
    """Arrays and tensors as Python values, in the same form."""
    return tf.nest.map_structure(lambda leaf: np.asarray(leaf).tolist(), tree)


def stacked(rows):
    return tf.nest.map_structure(lambda *leaves: np.stack(leaves), *rows)


def assert_same(got, expected):
    tf.nest.assert_same_structure(got, expected, check_types=False)
    for one, other in zip(tf.nest.flatten(got), tf.nest.flatten(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(one), np.asarray(other), strict=True)
