"""The policy protocol, random policies, and an agent as a policy."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import stats

from replay import drivers
from replay.drivers import ArraySpec, BoundedArraySpec
from tests.drivers.mocks import (
    ACTION,
    INFO,
    STATE,
    Alternating,
    Counter,
    TFAlternating,
    assert_same,
    counters,
    plain,
)

TIME_STEP = Counter().time_step_spec()
ACTIONS = {
    "whole": BoundedArraySpec((2,), np.int8, [-1, 5], [1, 5]),
    "rest": (
        BoundedArraySpec((), np.float32, -2, 6),
        BoundedArraySpec((3,), np.float32, [0, -np.inf, -np.inf], [np.inf, 0, np.inf]),
        ArraySpec((), np.float64),
        ArraySpec((), np.bool_),
    ),
}


def test_a_policy_describes_what_it_emits():
    policy = Alternating(Counter())
    assert policy.policy_state_spec == STATE
    assert policy.policy_step_spec == (ACTION, STATE, INFO)
    kind, reward, discount, seen = TIME_STEP
    assert policy.trajectory_spec == (kind, seen, ACTION, INFO, kind, reward, discount)
    assert TFAlternating(Counter()).collect_data_spec == drivers.from_spec(policy.trajectory_spec)


def test_random_actions_are_uniform_within_their_bounds():
    policy = drivers.RandomPyPolicy(TIME_STEP, ACTIONS, seed=0)
    action = policy.action(drivers.restart(np.zeros(3000), 3000)).action
    values, counts = np.unique(action["whole"][:, 0], return_counts=True)
    assert values.tolist() == [-1, 0, 1]
    assert stats.chisquare(counts).pvalue > 1e-4
    assert stats.kstest(action["rest"][0], stats.uniform(-2, 8).cdf).pvalue > 1e-4
    for spec, leaf in zip(*map(tf.nest.flatten, (ACTIONS, action)), strict=True):
        assert np.isfinite(leaf).all()
        assert all(map(spec.check_array, leaf[:200]))


def test_an_unbatched_random_action_fits_its_spec():
    action = drivers.RandomPyPolicy(TIME_STEP, ACTIONS).action(drivers.restart(0)).action
    assert all(
        tf.nest.flatten(tf.nest.map_structure(lambda s, x: s.check_array(x), ACTIONS, action))
    )


@pytest.mark.parametrize("trace", [lambda f: f, tf.function], ids=["eager", "traced"])
def test_a_seed_draws_the_same_on_tensors(trace):
    step = drivers.TFPyEnvironment(counters(3, 3)).reset()
    on_tensors = trace(drivers.RandomTFPolicy(TIME_STEP, ACTIONS, seed=4).action)
    on_arrays = drivers.RandomPyPolicy(TIME_STEP, ACTIONS, seed=4).action
    for _ in range(2):
        assert_same(on_tensors(step), on_arrays(step))


def test_a_tensorflow_policy_forgets_its_state_in_lanes_at_first():
    step = drivers.TimeStep(tf.constant([0, 1]), (), (), ())
    assert plain(TFAlternating(Counter(), 4).action(step, tf.constant([9, 9])).state) == [5, 10]


class Agent:
    """Prefers the action whose number is the parity of its stack's sum."""

    observation_shape, observation_dtype, stack_size = (1,), np.float32, 2
    num_actions, epsilon_eval = 2, 0.0

    def __init__(self):
        self.seen = []

    def q_values(self, states):
        self.seen.append(states[:, 0].tolist())
        return np.eye(2)[states.sum(axis=(1, 2)).astype(int) % 2]


def test_an_agent_sees_the_stack_of_its_own_episode():
    env, agent, rows = Counter(4), Agent(), []
    policy = drivers.AgentPolicy(TIME_STEP, ACTION, agent)
    drivers.PyDriver(env, policy, [rows.append], max_steps=4).run(env.reset())
    assert agent.seen == [[[0, 0]], [[0, 1]], [[1, 3]], [[3, 4]], [[0, 0]]]
    assert [row.action for row in rows] == [1, 2, 1, 2, 1]
    assert ACTION.check_array(rows[0].action)


def test_an_agent_plays_several_lanes_inside_a_graph():
    env, agent = drivers.TFPyEnvironment(counters(1, 9)), Agent()
    policy = drivers.TFPyPolicy(drivers.AgentPolicy(TIME_STEP, ACTION, agent))
    drivers.TFDriver(env, policy, [], max_steps=5).run(env.reset())
    assert agent.seen == [[[0, 0], [0, 0]], [[0, 1], [0, 1]], [[0, 0], [1, 3]]]


def test_epsilon_is_the_share_of_random_actions():
    policy = drivers.AgentPolicy(TIME_STEP, ACTION, Agent(), epsilon=0.4, seed=0)
    actions = policy.action(drivers.restart(np.zeros(4000), 4000)).action
    assert stats.binomtest(int((actions == 2).sum()), 4000, 0.2).pvalue > 1e-4


def test_an_agent_must_fit_the_environment():
    with pytest.raises(ValueError, match="chooses among 2 actions"):
        drivers.AgentPolicy(TIME_STEP, BoundedArraySpec((), np.int32, 0, 2), Agent())
    with pytest.raises(ValueError, match=r"observes arrays of shape \(1,\)"):
        drivers.AgentPolicy(drivers.time_step_spec(ArraySpec((2,), np.int32)), ACTION, Agent())
    with pytest.raises(ValueError, match=r"epsilon must be in \[0, 1\]"):
        drivers.AgentPolicy(TIME_STEP, ACTION, Agent(), epsilon=2)
