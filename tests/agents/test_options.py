"""The options that recent agents are made of, and SPR."""

import math

import gin
import keras
import numpy as np
import pytest
import tensorflow as tf

import agents
from agents.learning import networks
from agents.learning.learner import Roles
from agents.playing.episodes import Step
from tests.agents import tiny
from tests.agents.test_agents import EAGER, play
from tests.agents.test_losses import batch, constant
from tests.agents.test_networks import encoder

GRID = {"observation_shape": (5, 5), "network": agents.GridNetwork}


def play_grids(agent, first, last):
    """Feeds 5x5 pictures that follow from the step, in episodes of 9 steps."""
    for t in range(first, last):
        picture = np.random.default_rng(t % 9).random((5, 5))
        if t % 9:
            agent.step(t % 3 - 1, picture)
            continue
        if t:
            agent.end_episode(1)
        agent.begin_episode(picture)


def test_munchausen_softens_each_quantile_of_the_target():
    # The means give the policy (1/4, 3/4). Each soft quantile is its mean plus 2 * the entropy.
    gap = 2 * math.log(3)
    frozen = constant([[-1, 1], [gap - 3, gap + 3]])
    settings = {"munchausen": True, "temperature": 2, "bonus_scale": 0.5, "bonus_floor": -9}
    with tiny.agent(agents.QuantileAgent, num_atoms=2, **settings) as agent:
        targets = agent._targets(Roles(None, frozen, frozen), batch(reward=1, discount=0.5))
    soft = 2 * math.log(4) + np.array([[-2.5, 2.5]])
    np.testing.assert_allclose(targets, 1 - math.log(4) + 0.5 * soft, rtol=1e-5)


def test_munchausen_gives_iqn_its_bonus():
    steps = {
        name: tf.constant(value) for name, value in tiny.batch(discount=np.zeros(4, "f")).items()
    }
    with tiny.agent(agents.ImplicitQuantileAgent, munchausen=True) as agent:
        agent._learner.target[0].set_weights([0 * each for each in agent.get_weights()])
        targets = agent._targets(agent._learner.roles[0], steps)
    np.testing.assert_allclose(targets, np.full((4, 32), 1 + 0.9 * 0.03 * math.log(0.5)))


def test_munchausen_is_refused_by_a_loss_that_passes_it_over():
    class Own(agents.MunchausenAgent):
        def _loss(self, roles, batch):
            return self._chosen_outputs(roles, batch)[:, 0]

    with tiny.agent(Own) as agent, pytest.raises(ValueError, match="does not call _targets"):
        agent.learn_from(tiny.batch())


def test_a_soft_target_moves_its_share_of_the_way():
    with tiny.agent(target_update_period=1, target_update_rate=0.25) as agent:
        before = agent.get_weights()
        agent.learn_from(tiny.batch())
        weights = zip(agent.target_convnet.get_weights(), before, agent.get_weights(), strict=True)
        for target, old, new in weights:
            np.testing.assert_allclose(target, 0.75 * old + 0.25 * new, atol=1e-8)
        assert not np.array_equal(before[-1], agent.get_weights()[-1])
        agent.set_weights(before)
        np.testing.assert_equal(agent.target_convnet.get_weights(), before)


def test_each_sample_is_shifted_by_itself_with_its_edges_repeated():
    picture = np.arange(50, dtype=np.uint8).reshape(5, 5, 2)
    padded = np.pad(picture, ((1, 1), (1, 1), (0, 0)), "edge")
    crops = {padded[y : y + 5, x : x + 5].tobytes() for y in range(3) for x in range(3)}
    with tiny.agent(**GRID, stack_size=2, random_shift=1) as agent:
        shifted = agent._shifted(tf.constant(np.stack([picture] * 200))).numpy()
        sequences = agent._shifted(tf.constant([[picture] * 2] * 20)).numpy()
    assert {each.tobytes() for each in shifted} == crops
    np.testing.assert_equal(sequences[:, 0], sequences[:, 1])


def test_a_loss_gets_both_states_shifted_and_acting_gets_none():
    class Looking(agents.DQNAgent):
        def _loss(self, roles, batch):
            for name in "state", "next_state":
                self._log_scalar(name, batch[name][:, 2, 2])
            return super()._loss(roles, batch)

    dots = np.zeros((4, 5, 5, 1), np.float32)
    dots[:, 2, 2] = 1
    with tiny.agent(Looking, **GRID, random_shift=2) as agent:
        np.testing.assert_equal(agent.q_values(dots), agent.q_values(dots))
        agent.learn_from(tiny.batch(state=dots, next_state=dots))
        assert max(agent.logged_scalars.values()) < 1


def test_n_and_gamma_are_annealed_from_the_warm_up_and_again_from_each_reset():
    schedule = {"update_horizon": 9, "final_update_horizon": 1, "annealing_period": 10}
    schedule |= {"gamma": 0.6, "final_gamma": 0.9, "reset_period": 40, "min_replay_history": 20}
    with tiny.agent(**schedule) as agent:
        play(agent, 15)
        for steps, horizon, gamma in (0, 9, 0.6), (25, 3, 0.8), (40, 1, 0.9), (46, 3, 0.8):
            agent.training_steps = steps
            expected = {"update_horizon": horizon, "gamma": pytest.approx(gamma)}
            assert agent._annealed_window() == expected
        discounts = np.concatenate([agent._sample_batch(agent.replay)["discount"] for _ in "ab"])
    assert sorted(set(discounts) - {0}) == [pytest.approx(0.8**3)]


def test_annealing_is_refused_by_a_sampler_that_passes_it_over():
    class Own(agents.DQNAgent):
        def _sample_batch(self, replay):
            return replay.sample(newest=5)

    with tiny.agent(Own, **EAGER, final_gamma=0.5) as agent, pytest.raises(ValueError) as caught:
        play(agent, 9)
    assert "ignores _annealed_window" in str(caught.value)


@pytest.mark.parametrize(
    ("layers", "shares"),
    [
        (None, [0, 1, 1]),
        ({"torso": 0.5, "head": 1.0}, [0.5, 1, 1]),
        ({"head": 0.5, -1: 1.0, 1: 0}, [0, 0, 1]),
    ],
    ids=str,
)
def test_a_reset_renews_the_chosen_layers_with_their_targets_and_optimizer_state(layers, shares):
    chosen = {"reset_layers": layers} if layers else {}
    with tiny.agent(**GRID, reset_period=2, **chosen) as agent:
        agent.set_weights([np.ones_like(each) for each in agent.get_weights()])
        for part in agent.optimizer.variables[2:]:
            part.assign(tf.fill(part.shape, 7.0))
        agent._update = lambda batch: None
        for _ in range(3):
            assert all((each == 1).all() for each in agent.get_weights())
            agent.learn_from({})
        biases = agent.get_weights()[1::2]  # New ones are zero.
        assert [set(bias) for bias in biases] == [{1 - share} for share in shares]
        np.testing.assert_equal(agent.target_convnet.get_weights(), agent.get_weights())
        squares = [part.numpy().mean() for part in agent.optimizer._velocities[::2]]
        assert squares == [1 if share else 7 for share in shares]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agent_class": agents.RainbowAgent, "munchausen": True}, "not a categorical"),
        ({"temperature": 0.1}, "temperature can have no effect"),
        ({"annealing_period": 5}, "annealing_period can have no effect"),
        ({"reset_layers": {"head": 1}}, "reset_layers can have no effect"),
        ({"reset_period": 5, "reset_layers": {"tors": 1}}, "no 'tors'"),
        ({"reset_period": 5, "reset_layers": {2: 1}}, r"no 2\. .*-2, -1, 0, 1, 'torso', 'head'"),
        ({"random_shift": 4}, "random_shift needs images of more than 8x8"),
        ({"target_update_rate": 0}, "target_update_rate must be positive"),
    ],
)
def test_an_option_that_an_agent_cannot_honour_is_refused_when_it_is_built(options, message):
    with pytest.raises(ValueError, match=message):
        tiny.agent(**options)


def test_the_impala_torso_has_its_published_size():
    assert encoder(agents.ImpalaNetwork(), (84, 84, 4)).output_shape == (None, 11 * 11 * 32)
    model = encoder(agents.ImpalaNetwork(2, pooled_size=6), (84, 84, 4))
    assert model.output_shape == (None, 6 * 6 * 64)
    assert model.count_params() == 1184 + 4 * 9248 + 18496 + 9 * 36928


@pytest.mark.parametrize("shape", [(3, 3), (10, 7), (21, 42)])
def test_impalas_pooling_is_the_usual_one(shape):
    images = np.random.default_rng(0).normal(size=(2, *shape, 3)).astype(np.float32)
    expected = keras.layers.MaxPooling2D(3, 2, "same")(images)
    np.testing.assert_array_equal(networks._halved(tf.constant(images)), expected)


def test_impalas_pooling_has_a_repeatable_gradient_under_xla():
    @tf.function(jit_compile=True)
    def gradient(images):
        return tf.gradients(networks._halved(images), images)[0]

    tf.random.set_seed(0)  # As a run does both.
    tf.config.experimental.enable_op_determinism()
    found = gradient(tf.reshape(tf.range(9.0), (1, 3, 3, 1)))
    assert found[0, :, :, 0].numpy().tolist() == [[0, 0, 0], [0, 1, 1], [0, 1, 1]]


def test_adaptive_pooling_takes_overlapping_windows():
    pooled = networks._pooled(tf.reshape(tf.range(20.0), (1, 5, 4, 1)), 3)
    assert pooled[0, :, :, 0].numpy().tolist() == [[5, 6, 7], [13, 14, 15], [17, 18, 19]]


@pytest.mark.parametrize("scale", [1e-4, 1, 1e4])
def test_a_spectral_kernel_has_a_largest_singular_value_of_one(scale):
    kernel = tf.constant(scale * np.random.default_rng(0).normal(size=(3, 3, 64, 64)), tf.float32)
    matrix = networks._spectrally_normalised(kernel).numpy().reshape(-1, 64)
    assert np.linalg.norm(matrix, 2) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("agent_class", [agents.DQNAgent, agents.SPRAgent])
@pytest.mark.slow
def test_an_impala_agent_is_exported_with_stock_layers(agent_class, tmp_path):
    gin.parse_config(["ImpalaNetwork.spectral_norm = True", "ImpalaNetwork.pooled_size = 2"])
    states = np.random.default_rng(0).integers(256, size=(2, 20, 20, 1)).astype(np.float32)
    form = {"observation_shape": (20, 20), "network": agents.ImpalaNetwork, "noisy": True}
    with tiny.agent(agent_class, **form) as agent:
        agent.export(tmp_path / "a.keras")
        exported = keras.saving.load_model(tmp_path / "a.keras")  # It knows no layer of ours.
        np.testing.assert_allclose(exported(states), agent.q_values(states), atol=1e-5)


def test_sprs_parts_are_trained_by_the_one_optimizer_and_have_a_target():
    with tiny.agent(agents.SPRAgent, **GRID, **EAGER, dueling=True, jumps=2) as agent:
        online, target = (each.parts for each in (agent.online_convnet, agent.target_convnet))
        before = online["transition"].get_weights()
        play_grids(agent, 0, 7)
        assert not np.array_equal(online["transition"].get_weights()[0], before[0])
        np.testing.assert_equal(target["transition"].get_weights(), before)
        play_grids(agent, 7, 8)
        np.testing.assert_equal(*(each["transition"].get_weights() for each in (online, target)))
        assert (agent._learner.held.variables(), len(online["projection"])) == ({}, 2)
        errors = []
        for t in range(8, 150):
            play_grids(agent, t, t + 1)
            errors.append(agent.logged_scalars["SPR/Error"])
    assert np.mean(errors[-20:]) < np.mean(errors[:20]) / 2


def test_spr_predicts_only_within_an_episode_and_keeps_its_error_out_of_the_priorities():
    with tiny.agent(agents.SPRAgent, **GRID, spr_weight=100.0, use_staging=False) as agent:
        for _ in range(5):
            agent.begin_episode(np.ones((5, 5)))
            agent.end_episode(1)
        agent._learn()
        assert agent.logged_scalars == {"SPR/Error": 0}
        play_grids(agent, 0, 50)
        assert np.mean(agent._learn()) > 20
        assert agent._learner.priorities() == pytest.approx([math.log(51) ** 0.5] * 4, abs=0.3)


@pytest.mark.parametrize(
    ("agent_class", "options"),
    [
        (agents.SPRAgent, {"jumps": 2, "noisy": True}),
        (agents.ImplicitQuantileAgent, {"munchausen": True, "update_priorities": True}),
    ],
)
@pytest.mark.slow
def test_all_options_together_resume_exactly(agent_class, options, tmp_path):
    options = {**options, **GRID, **EAGER, "random_shift": 1, "target_update_rate": 0.5}
    options |= {"update_horizon": 3, "final_update_horizon": 1, "final_gamma": 0.9}
    options |= {"annealing_period": 8, "reset_period": 12}
    with (
        tiny.agent(agent_class, **options) as unbroken,
        tiny.agent(agent_class, **options, seed=1) as resumed,
    ):
        play_grids(unbroken, 0, 22)
        assert resumed.unbundle(tmp_path, 0, unbroken.bundle_and_checkpoint(tmp_path, 0))
        for agent in unbroken, resumed:
            play_grids(agent, 22, 40)
        np.testing.assert_equal(resumed.get_weights(), unbroken.get_weights())


def test_updates_that_share_a_call_give_the_weights_of_single_ones():
    class Watching(agents.DQNAgent):
        def _after_update(self):
            assert self._learner.losses is not None

    weights, calls = [], []
    for agent_class in agents.DQNAgent, Watching:
        with tiny.agent(agent_class, **EAGER, jit_compile=True) as agent:
            agent.set_num_envs(6)
            sizes, update = [], agent._learner._updates[0]
            agent._learner._updates[0] = lambda *b, s=sizes, u=update: s.append(len(b)) or u(*b)
            for t in range(9):
                agent.choose_actions({s: Step([np.sin(t * s)], 1.0, first=not t) for s in range(6)})
            weights.append(agent.get_weights() + agent.target_convnet.get_weights())
            calls.append(sizes)
    assert (set(calls[0]), set(calls[1]), sum(calls[0])) == ({1, 4}, {1}, len(calls[1]))
    for joined, single in zip(*weights, strict=True):
        np.testing.assert_allclose(joined, single, atol=1e-7)
