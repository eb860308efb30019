"""Scorers and the lambda return, against values worked out by hand."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest

from replay import offline
from replay.offline import Episode, scorers
from tests.offline.samples import Algo, example, numbered


@pytest.mark.parametrize(
    ("scorer", "signed", "plain"),
    [
        (offline.td_error_scorer, -876.75, 876.75),
        (offline.discounted_sum_of_advantage_scorer, 2.75 / 3, -2.75 / 3),
        (offline.average_value_estimation_scorer, -3, 3),
        (offline.value_estimation_std_scorer, -0.3, 0.3),
        (offline.initial_state_value_estimation_scorer, 2, 2),
        (offline.discrete_action_match_scorer, 1 / 3, 1 / 3),
        (offline.compare_discrete_action_match(Algo(1)), 1, 1),
        (offline.compare_discrete_action_match(Algo(0)), 0, 0),
    ],
)
def test_the_worked_example(scorer, signed, plain):
    assert scorer(Algo(), [example()]) == pytest.approx(signed)
    assert scorer.plain(Algo(), [example()]) == pytest.approx(plain)
    with pytest.raises(ValueError, match="nothing to score"):
        scorer(Algo(), [Episode((1,), 2, [[1]], [0], [0])])


def test_means_pool_transitions_and_no_call_spans_two_episodes():
    algo, short = Algo(), Episode((1,), 2, [[10], [0]], [0, 0], [0, 0])
    assert offline.average_value_estimation_scorer(algo, [example(), short]) == -(9 + 11) / 4
    assert algo.calls == [3, 1]


def test_the_td_error_takes_scaled_rewards_and_bootstraps_at_a_time_limit():
    algo = Algo()
    algo.reward_scaler = offline.MultiplyRewardScaler(0.1)
    errors = np.array([1 - 2 - 1.5, 3 - 3 - 2, 3 - 4 - 2.5])
    found = offline.td_error_scorer.plain(algo, [example(terminal=False)])
    assert found == pytest.approx(np.square(errors).mean())


def test_soft_opc_and_its_error_when_no_episode_succeeds():
    episodes = [example(), example(offset=10, rewards=[0] * 4)]
    assert offline.soft_opc_scorer(50)(Algo(), episodes) == pytest.approx(-5)
    assert offline.soft_opc_scorer(90)(Algo(), iter(episodes)) == pytest.approx(-5)
    with pytest.raises(ValueError, match="best is 90"):
        offline.soft_opc_scorer(91)(Algo(), episodes)


@pytest.mark.parametrize("most_bytes", [1024 * 4, 1 << 26])
def test_a_long_episode_is_scored_as_one(most_bytes, monkeypatch):
    monkeypatch.setattr(scorers, "_MOST_BYTES", most_bytes)
    algo, episode = Algo(), Episode((1,), 2, np.arange(2000)[:, None], [0] * 2000, [0] * 2000)
    algo.gamma = 1
    assert offline.initial_state_value_estimation_scorer(algo, [episode]) == 1
    assert offline.discounted_sum_of_advantage_scorer(algo, [episode]) == 1000
    assert max(algo.calls) == min(1999, most_bytes // 4)


def test_distances_between_continuous_actions_are_summed_over_dimensions():
    episode = Episode((1,), 2, [[0], [0], [0]], [[1, 2], [3, 0], [9, 9]], [0, 0, 0])
    assert offline.continuous_action_diff_scorer(Algo([1, 0]), [episode]) == -4
    assert offline.compare_continuous_action_diff(Algo([4, 4]))(Algo([1, 0]), [episode]) == -25


def test_each_compared_policy_sees_its_own_stacks():
    class Deep(Algo):
        def predict(self, x):
            assert x.shape[1:] == (self.n_frames, 2, 2)
            return x[:, 0, 0, 0]

    base, algo = Deep(), Deep()
    base.n_frames = 2
    dataset = numbered((5,), (True,), (1, 2, 2))
    assert offline.compare_discrete_action_match(base)(algo, dataset) == 1 / 4


def test_a_dynamics_model_is_called_with_one_whole_episode():
    class Dynamics:
        n_frames, reward_scaler = 1, offline.MultiplyRewardScaler(0.1)

        def predict(self, x, action, with_variance=False, /):
            values = x + action.sum(), np.ones((len(x), 1))
            return (*values, x / 2) if with_variance else values

    episodes = [example(), example()]
    assert offline.dynamics_observation_prediction_error_scorer(Dynamics(), episodes) == 0
    found = offline.dynamics_reward_prediction_error_scorer(Dynamics(), episodes)
    assert found == pytest.approx(-(1 + 4 + 9) / 3)
    assert offline.dynamics_prediction_variance_scorer(Dynamics(), episodes) == -1


class Counting:
    """Three steps, each paying its action. It reuses its array, and has Gym's old API."""

    action_space = gymnasium.spaces.Discrete(2)

    def reset(self):
        self.frame, self.rendered = np.ones((1, 2, 2), np.uint8), 0
        return self.frame

    def step(self, action):
        self.frame += 1
        return self.frame, action, self.frame.max() == 4, {}

    def render(self):
        self.rendered += 1


def test_evaluation_pads_as_training_does():
    class Watching(Algo):
        n_frames = 3

        def predict(self, x):
            self.calls.append(x[0, :, 0, 0].tolist())
            return [1]

    algo, env = Watching(), Counting()
    assert offline.evaluate_on_environment(env, 2, render=True)(algo) == 3
    assert algo.calls == [[1, 1, 1], [1, 1, 2], [1, 2, 3]] * 2 and env.rendered == 3
    algo.frame_padding = "zero"
    offline.evaluate_on_environment(env, 1)(algo)
    assert algo.calls[6:] == [[0, 0, 1], [0, 1, 2], [1, 2, 3]]


def test_evaluation_in_gymnasium_stops_at_a_time_limit_and_repeats_with_a_seed():
    short = gymnasium.make("CartPole-v1", max_episode_steps=5)
    assert offline.evaluate_on_environment(short, 2)(Algo(), []) == 5
    algo, scorer = Algo(), offline.evaluate_on_environment(short.unwrapped, 3, 1.0, seed=1)
    assert scorer(algo) == scorer(algo) > 5 and algo.calls == []


@pytest.mark.parametrize(
    ("terminal", "expected"), [(True, [21, 30.6875, 45]), (False, [21, 30.8125, 45.5])]
)
def test_the_lambda_return(terminal, expected):
    class Value:
        def predict_value(self, observations):
            return observations[:, 0]

    first = example(terminal)[0]
    found = [offline.compute_lambda_return(first, Value(), 0.5, lam, 1) for lam in (0, 0.5, 1)]
    assert found == expected
    with pytest.raises(ValueError, match="lam"):
        offline.compute_lambda_return(first, Value(), 0.5, 2, 1)


def test_a_scorer_can_be_sent_to_another_process():
    assert pickle.loads(pickle.dumps(offline.td_error_scorer)) is offline.td_error_scorer
    assert copy.deepcopy(offline.compare_continuous_action_diff(None)).sign == -1
