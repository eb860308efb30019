"""An agent of one's own holds layers, reaches features, logs, stores extras and picks batches."""

import ast
import collections
import re
import threading

import gin
import gymnasium
import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import agents
from agents.playing.episodes import Step
from agents.runs import archive
from examples import auxiliary_loss
from tests.agents import tiny
from tests.agents.test_agents import EAGER, play
from tests.helpers import ROOT


class Block(keras.Layer):
    """It has no `build`, so its sublayers get their variables only when it is called."""

    def __init__(self):
        super().__init__()
        self.parts = [keras.layers.Dense(3), keras.layers.Dropout(0.5)]
        self.norm = keras.layers.BatchNormalization()

    def call(self, x, training=False):
        return self.norm(self.parts[1](self.parts[0](x), training=training), training=training)


class Holding(agents.DQNAgent):
    def __init__(self, num_actions, **options):
        self.before = keras.layers.Dense(1)
        self.before.build(tf.TensorShape([None, 1]))
        self.scale = keras.Variable(1.0)
        super().__init__(num_actions, **options)
        self.after = {"heads": [Block(), keras.Sequential([keras.layers.Dense(2)])]}
        self.offset = tf.Variable(1.0)
        self.unreached = tf.Variable(1.0)
        self.updates = tf.Variable(0)
        self.noise = keras.random.SeedGenerator()
        self.only_acts = keras.layers.Dense(1)

    def _extra_spaces(self):
        return {"novelty": 0.0}

    def _extra_values(self, state, action, result):
        return {"novelty": self.only_acts(state[None, :, -1])[0, 0]}

    def _loss(self, roles, batch):
        self.updates.assign_add(1)
        features = self._torso_features(roles.online, batch["state"])
        block, head = self.after["heads"]
        guess = self.before(features) + head(block(features, training=True))
        guess = self.scale * tf.reduce_sum(guess, 1) + self.offset
        target = tf.cast(batch["novelty"], "float32") + keras.random.normal((), seed=self.noise)
        self._log_scalar("guess", guess)
        return super()._loss(roles, batch) + (guess - target) ** 2


def held(agent):
    return {name: each.numpy() for name, each in agent._learner.held.variables().items()}


@pytest.mark.parametrize(
    "options",
    [{"two_estimators": True}, pytest.param({"jit_compile": True}, marks=pytest.mark.slow)],
    ids=str,
)
def test_held_layers_are_trained_and_resume_exactly(options, tmp_path):
    with (
        tiny.agent(Holding, **EAGER, **options) as unbroken,
        tiny.agent(Holding, **EAGER, **options, seed=1) as resumed,
    ):
        play(unbroken, 22)
        before = held(unbroken)
        assert resumed.unbundle(tmp_path, 0, unbroken.bundle_and_checkpoint(tmp_path, 0))
        assert play(resumed, 12, first=22) == play(unbroken, 12, first=22)
        np.testing.assert_equal(resumed.get_weights(), unbroken.get_weights())
        np.testing.assert_equal(held(resumed), held(unbroken))
        still = {name for name, now in held(resumed).items() if np.array_equal(now, before[name])}
        assert still == {"unreached:0", "only_acts:0", "only_acts:1"}
        assert int(resumed.updates) == 29


class Scaled(agents.DQNAgent):
    """Its action values depend on one of its variables, and only its loss on the other."""

    def __init__(self, num_actions, **options):
        super().__init__(num_actions, **options)
        self.scale = keras.Variable(2.0)
        self.pulled = keras.Variable(0.0)

    def _values(self, outputs):
        return super()._values(outputs) * self.scale

    def _loss(self, roles, batch):
        return super()._loss(roles, batch) + 300 * self.scale + 400 * self.pulled


def test_the_weights_include_the_held_variables_that_action_values_depend_on():
    with tiny.agent(Scaled) as trained, tiny.agent(Scaled, seed=1) as other:
        trained.scale.assign(5)
        trained.pulled.assign(5)
        other.set_weights(trained.get_weights())
        assert (float(other.scale), float(other.pulled)) == (5, 0)


def test_held_variables_share_the_learning_rate_and_the_gradients_norm():
    with tiny.agent(Scaled, optimizer=keras.optimizers.SGD(1.0, global_clipnorm=5)) as agent:
        agent.learn_from(tiny.batch())
        agent.optimizer.learning_rate = 0.1
        agent.learn_from(tiny.batch())
        assert [float(agent.scale), float(agent.pulled)] == pytest.approx([-1.3, -4.4], abs=0.01)


def test_a_checkpoint_without_holdings_resumes_an_agent_that_acts_on_some(tmp_path, caplog):
    with tiny.agent() as earlier, tiny.agent(Scaled, seed=1) as agent:
        assert agent.unbundle(tmp_path, 0, earlier.bundle_and_checkpoint(tmp_path, 0))
        np.testing.assert_equal(agent.get_weights(), [*earlier.get_weights(), 2])
    assert caplog.messages == ["The checkpoint lacks pulled:0, scale:0, whose values stay."]


def test_a_checkpoint_with_other_holdings_is_refused_or_reported(tmp_path, caplog):
    with tiny.agent(Scaled) as holding, tiny.agent() as plain, tiny.agent() as extended:
        holding.scale = 2.0
        with pytest.raises(ValueError, match="pulled:0 has shape"):
            plain.unbundle(tmp_path, 0, holding.bundle_and_checkpoint(tmp_path, 0))
        bundle = plain.bundle_and_checkpoint(tmp_path, 1)
        assert "held" not in archive.read(tmp_path / "tf_ckpt-1.npz")
        extended.new = tf.Variable(1.0)
        assert extended.unbundle(tmp_path, 1, bundle)
    assert caplog.messages == ["The checkpoint lacks new:0, whose values stay."]


def test_a_variable_that_the_agent_does_not_hold_gets_a_warning():
    outside = tf.Variable(1.0, name="outside")

    class Reaching(agents.DQNAgent):
        def _loss(self, roles, batch):
            return super()._loss(roles, batch) * outside

    with tiny.agent(Reaching) as agent, pytest.warns(match="outside:0, which is neither trained"):
        agent.learn_from(tiny.batch())


@pytest.mark.parametrize("base", [agents.DQNAgent, agents.ImplicitQuantileAgent])
def test_a_loss_on_the_features_trains_the_torso_alone(base):
    class Shrinking(base):
        def _loss(self, roles, batch):
            self._log_scalar(
                "size", tf.shape(self._torso_features(roles.online, batch["state"]))[1]
            )
            return tf.reduce_sum(self._torso_features(roles.online, batch["state"]), 1)

    gin.bind_parameter("DictNetwork.hidden_size", 6)
    form = {"observation_shape": {"a": (1,)}, "network": agents.DictNetwork}
    states = {"a": tiny.batch()["state"]}
    with tiny.agent(Shrinking, **form) as agent, pytest.warns(match="Gradients do not exist"):
        before = agent.get_weights()
        agent.learn_from(tiny.batch(state=states, next_state=states))
        changed = [not np.array_equal(*p) for p in zip(before, agent.get_weights(), strict=True)]
    assert (sum(changed), agent.logged_scalars) == (2, {"size": 6})


def test_a_loss_can_be_debugged_eagerly_and_makes_the_same_update():
    rewards = []

    class Watched(agents.DQNAgent):
        def _loss(self, roles, batch):
            rewards.append(batch["reward"])
            self._log_scalar("one", 1)
            return super()._loss(roles, batch)

    with tiny.agent(Watched) as traced, tiny.agent(Watched) as eager:
        traced.learn_from(tiny.batch())
        tf.config.run_functions_eagerly(True)
        try:
            eager.learn_from(tiny.batch())
        finally:
            tf.config.run_functions_eagerly(False)
        np.testing.assert_equal(rewards[-1].numpy(), tiny.batch()["reward"])
        assert eager.logged_scalars == {"one": 1}
        for ours, theirs in zip(eager.get_weights(), traced.get_weights(), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-6)


class Normalised(agents.DenseNetwork):
    def encode(self, states):
        return keras.layers.BatchNormalization()(super().encode(states))


def test_batch_statistics_move_only_in_the_online_network_and_only_in_the_loss():
    class Comparing(agents.DQNAgent):
        def _loss(self, roles, batch):
            features = self._torso_features(roles.evaluator, batch["next_state"])
            return super()._loss(roles, batch) + features[:, 0]

    def means(agent):
        return [
            each.get_weights()[2].item() for each in (agent.online_convnet, agent.target_convnet)
        ]

    with tiny.agent(Comparing, network=Normalised, noisy=True) as agent:
        agent.values_of(tiny.batch()["state"])
        assert means(agent) == [0, 0]
        agent.training_steps = 1
        agent.learn_from(tiny.batch())
        assert means(agent) == [pytest.approx(0.015), 0]


def test_a_network_takes_channels_last_whatever_keras_is_set_to():
    keras.config.set_image_data_format("channels_first")
    try:
        images = {"observation_shape": (84, 84), "stack_size": 4, "network": agents.NatureNetwork}
        with tiny.agent(**images) as agent:
            assert agent.get_weights()[0].shape == (8, 8, 4, 32)
        assert keras.config.image_data_format() == "channels_first"
    finally:
        keras.config.set_image_data_format("channels_last")


class Counting(agents.DQNAgent):
    def __init__(self, num_actions, rate=1.0, **options):
        super().__init__(num_actions, **options)
        self.updates = 0
        self._recent = collections.deque(maxlen=3)
        self.visits = collections.Counter()
        self.noise = np.random.default_rng()
        self.projection = self.noise.random(2)
        self.twice_the_rate = 2 * rate

    def _learn(self):
        self.updates += 1
        self.epsilon_train /= 2
        self._recent.append(self.noise.random())
        self.visits[self.action] += 1
        return tf.zeros(4)


def test_plain_attributes_resume_but_for_those_that_follow_from_a_changed_setting(tmp_path):
    names = "updates", "epsilon_train", "_recent", "visits", "projection"
    with tiny.agent(Counting, **EAGER) as unbroken, tiny.agent(Counting, **EAGER) as resumed:
        play(unbroken, 12)
        archive.write(tmp_path / "bundle.npz", unbroken.bundle_and_checkpoint(tmp_path, 0))
        assert resumed.unbundle(tmp_path, 0, archive.read(tmp_path / "bundle.npz"))
        for agent in unbroken, resumed:
            play(agent, 2, first=12)
        assert [repr(vars(resumed)[n]) for n in names] == [repr(vars(unbroken)[n]) for n in names]
    with tiny.agent(Counting, **EAGER, rate=5) as changed:
        assert changed.unbundle(tmp_path, 0, archive.read(tmp_path / "bundle.npz"))
        assert (changed.updates, changed.twice_the_rate) == (7, 10)
        changed.lock = threading.Lock()
        with pytest.warns(match="lock is not plain data"):
            changed.bundle_and_checkpoint(tmp_path, 1)


class Sequential(agents.RainbowAgent):
    def _extra_spaces(self):
        return {"lives": gymnasium.spaces.Discrete(9), "move": np.zeros(1, np.float32)}

    def _extra_values(self, state, action, result):
        return {"move": result.observation - state[..., -1], "lives": result.info["lives"]}

    def _sample_batch(self, replay):
        batch = replay.sample_trajectories(3, length=2, full=True)
        return {**batch, "keys": batch["keys"][:, 0]}

    def _loss(self, roles, batch):
        self._log_scalar(
            "lives", batch["lives"][:, 0] - tf.cast(batch["state"][:, 0, 0, 0], "int64")
        )
        self._log_scalar("move", batch["move"][:, 0])
        return self._values(self._outputs(roles.online, batch["state"][:, 1], True))[:, 0] ** 2


def test_an_agent_stores_its_extras_and_gets_its_kind_of_batch():
    with tiny.agent(Sequential, **EAGER) as agent:
        agent.begin_episode([0])
        for step in range(1, 8):
            agent.step(0, [step], {"lives": step + 1})
        assert agent.logged_scalars == {"lives": 2, "move": 1}
        agent._extra_values = lambda *arguments: {"live": 1}
        with pytest.raises(ValueError, match=r"must return \['lives', 'move'\].*got \['live'\]"):
            agent.step(0, [0])
        agent._sample_batch = lambda replay: replay.sample_trajectories(3, length=2)
        with pytest.raises(ValueError, match="one key for each"):
            agent._learn()


def test_a_loss_sets_priorities_of_its_own_and_each_update_is_followed_by_a_call():
    class Ranking(agents.RainbowAgent):
        calls = 0

        def _loss(self, roles, batch):
            self._set_priorities(batch["reward"] + 5)
            return super()._loss(roles, batch)

        def _after_update(self):
            self.calls += 1

    with tiny.agent(Ranking, **EAGER, updates_per_step=2) as agent:
        play(agent, 8)
        batch = agent.replay.memory.sample(50)
        assert agent.calls == int(agent.optimizer.iterations) == 6
        priorities = agent.replay.memory.get_priority(batch["indices"])
    assert (priorities == batch["reward"] + 5).mean() > 0.5
    assert agent.logged_scalars == {}


def test_the_hooks_that_act_and_store_are_told_their_stream():
    class Knowing(agents.DQNAgent):
        def _extra_spaces(self):
            return {"origin": 0}

        def _extra_values(self, state, action, result):
            return {"origin": result.stream}

        def _select_actions(self, streams):
            return self.act_on(self.state[streams], values=np.eye(2)[streams])

    with tiny.agent(Knowing, epsilon_fn=agents.identity_epsilon, epsilon_train=0) as agent:
        agent.set_num_envs(2)
        for t in range(4):
            assert agent.choose_actions({s: Step([s], first=not t) for s in (1, 0)}) == [1, 0]
        batch = agent.replay.memory.sample(50)
    assert set(zip(batch["origin"], batch["state"][:, 0, 0], strict=True)) == {(0, 0), (1, 1)}


def test_the_auxiliary_example_logs_its_error_and_resumes_on_two_environments(tmp_path):
    def train(directory):
        gin.clear_config()
        bindings = [tiny.RUN, "create_agent.agent_name = @PredictingAgent", "Runner.num_envs = 2"]
        bindings += ["DQNAgent.summary_writing_frequency = 10", "DQNAgent.jit_compile = False"]
        auxiliary_loss.main(directory, [*bindings, "Runner.num_iterations = 2"])

    train(tmp_path / "unbroken")
    train(tiny.rewound(tmp_path / "unbroken", tmp_path / "resumed"))
    tiny.assert_same_outcome(tmp_path / "resumed", tmp_path / "unbroken")
    assert len(tiny.outcome(tmp_path / "resumed")["variables"]["held"]["optimizers"]) == 4
    events = EventAccumulator(str(tmp_path / "unbroken"), {"tensors": 0}).Reload()
    errors = [tf.make_ndarray(each.tensor_proto) for each in events.Tensors("Auxiliary/Error")]
    assert len(errors) > 5
    assert errors[-1] < errors[0]


@pytest.mark.parametrize("path", ["agents/algorithms/spr.py", "examples/auxiliary_loss.py"])
def test_the_model_agents_use_only_documented_names(path):
    nodes = list(ast.walk(ast.parse((ROOT / path).read_text(encoding="utf-8"))))
    ours = "self", "roles", "losses", "agents", "result", "checks"
    attributes = [n for n in nodes if isinstance(n, ast.Attribute) and ast.unparse(n.value) in ours]
    methods = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own = {n.attr for n in attributes if isinstance(n.ctx, ast.Store)} | methods
    used = {node.attr for node in attributes} - own | methods & set(dir(agents.DQNAgent))
    pages = [ROOT / "docs" / name for name in ("agents.md", "extending.md", "training.md")]
    words = re.findall(r"\w+", " ".join(page.read_text(encoding="utf-8") for page in pages))
    assert used - set(words) == set()
