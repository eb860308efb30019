"""Gin files: ours, Dopamine's, and mistaken ones."""

import importlib.util
import shutil

import gin
import gymnasium
import keras
import pytest
import tensorflow as tf

import agents
from agents.config import external, files, registry
from tests.agents import tiny

DIALECT = sorted((tiny.DATA / "gin").glob("*.gin"))
# The others need data, or Ray, and are tested with those.
STANDALONE = [n for n in files.shipped_names() if not n.startswith(("offline", "apex"))]


@pytest.mark.parametrize("name", STANDALONE)
@pytest.mark.slow
def test_each_shipped_file_builds_its_run_and_wastes_no_binding(name, tmp_path):
    agents.load_gin_configs([], [files.read(files.locate(name))])  # As a user's, it is checked.
    if name == "dqn_taxi" and "Taxi-v4" not in gymnasium.registry:
        gin.bind_parameter("create_gym_environment.environment_name", "Taxi-v3")
    agents.create_runner(tmp_path / "first").close()
    operative = registry.operative_settings()
    gin.clear_config()
    agents.load_gin_configs([shutil.copy(tmp_path / "first" / "config.gin", tmp_path)])
    agents.create_runner(tmp_path / "copied").close()
    assert registry.operative_settings() == operative


@pytest.mark.parametrize("kind", ["", "Prioritized"])
def test_a_runs_config_keeps_what_is_bound_on_the_buffer_inside_the_wrapper(kind, tmp_path, caplog):
    agent = tiny.as_prioritized("rainbow") if kind else []
    tiny.runner(tmp_path, *agent, "OutOfGraphReplayBuffer.compression_level = 5").close()
    caplog.clear()
    for _ in range(2):  # Each start writes the file anew.
        gin.clear_config()
        agents.load_gin_configs([tmp_path / "config.gin"])
        with agents.create_runner(tmp_path) as runner:
            assert runner._agent._replay.memory._built_with["compression_level"] == 5
    assert caplog.messages == []


def test_atari_frames_are_stored_compressed():
    agents.load_gin_configs(["dqn_atari"])
    assert gin.query_parameter("WrappedReplayBuffer.storage") == "compressed"


@pytest.mark.parametrize("path", DIALECT, ids=lambda path: path.stem)
@pytest.mark.slow
def test_dopamines_dialect_trains_unchanged(path, tmp_path, caplog):
    agents.load_gin_configs([path])
    if "lunar" in path.stem and not importlib.util.find_spec("Box2D"):
        with pytest.raises(ValueError, match="LunarLander: Box2D is not installed"):
            agents.create_runner(tmp_path)
        return
    runner = agents.create_runner(tmp_path)
    runner.run_experiment()
    assert (runner._agent.gamma, runner._agent.update_period) == (0.98, 8)
    assert int(runner._agent._learner.optimizers[0].iterations) >= 2
    assert runner._agent.tf_device == "/gpu:0" or "has no /gpu:0" in caplog.text


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("DQNAgnet.gamma = 0.9", "gin knows no 'DQNAgnet'. Did you mean 'DQNAgent'?"),
        ("DQNAgent.gama = 0.9", "no parameter 'gama'. Did you mean 'gamma'?"),
        ("QuantileAgent.gama = 0.9", "Did you mean 'gamma'?"),
        ("WrappedReplayBuffer.capacity = 9", "Did you mean 'replay_capacity'?"),
        ("Runner.base_dir = 'run'", "set by its caller"),
        ("WrappedReplayBuffer.batch_size = '9'", "must be an integer"),
        ("DQNAgent.network = @DenseNetwrok", "Did you mean 'DenseNetwork'?"),
        ("DQNAgent.network = @DenseNetwork()", "without parentheses"),
        ("DQNAgent.stack_size = %gym_lib.CARTPOLE_STAK_SIZE", "'gym_lib.CARTPOLE_STACK_SIZE'?"),
        ("RainbowAgent.gamma = '0.9'", "RainbowAgent.gamma must be a number, got '0.9'."),
        ("Runner.training_steps = 1e3", "must be an integer, got 1000.0."),
        ("Runner.seed = %SEED\nSEED = True", "must be an integer or None, got True."),
        ("Runner.seed = %SEED\nSEED = %SEED", "%SEED is defined by itself."),
        ("DQNAgent.dueling = 'False'", "must be True or False"),
        ("DenseNetwork.hidden_sizes = (64)", "must be a tuple"),
        ("DenseNetwork.hidden_sizes = (6, '4')", "hidden_sizes must be an integer, got '4'"),
        ("DQNAgent.gamma = @DenseNetwork", "must be a number"),
        ("create_agent.agent_name = dqn", "with strings in quotes"),
        ("Runner.seed = (1", "Cannot parse"),
        (
            "import no_such_module",
            "Cannot import no_such_module: No module named 'no_such_module'.",
        ),
        ("import dopamine.jax.agents.dqn.dqn_agent", "not those for its JAX agents"),
        ("DQNAgent.optimizer = @keras.optimizers.AdamV()", "Did you mean 'keras.optimizers.Adam"),
        ("DQNAgent.optimizer = @keras.optimizers.deserialize()", "gin knows no"),
    ],
)
def test_a_mistake_gets_one_line_that_names_it(binding, message):
    with pytest.raises(ValueError) as caught:
        agents.load_gin_configs([], [binding])
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


def test_a_mistake_in_a_file_gives_the_file_and_the_line(tmp_path):
    (tmp_path / "outer.gin").write_text("include 'inner.gin'\n")
    for mistake in "Runner.sed = 1", "DQNAgent.network = @Nope", "Runner.seed = = 1":
        (tmp_path / "inner.gin").write_text(f"include 'dqn_cartpole.gin'\n\n{mistake}\n\n")
        with pytest.raises(ValueError, match=r"inner\.gin, line 3: "):
            agents.load_gin_configs([tmp_path / "outer.gin"])
    (tmp_path / "inner.gin").write_text("include 'outer.gin'\n")
    with pytest.raises(ValueError, match="includes itself"):
        agents.load_gin_configs([tmp_path / "outer.gin"])


def test_a_mistyped_file_gets_the_nearest_name():
    with pytest.raises(FileNotFoundError, match="Did you mean 'dqn_cartpole'"):
        agents.load_gin_configs(["dqn_cartpol"])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_loads_as_windows_saves_it(encoding, tmp_path):
    path = tmp_path / "mes réglages.gin"
    path.write_bytes(
        "Runner.seed = \\\r\n  3\r\n# café\r\nDQNAgent:\r\n  gamma = 0.5".encode(encoding)
    )
    agents.load_gin_configs([path])
    assert (gin.query_parameter("Runner.seed"), gin.query_parameter("DQNAgent.gamma")) == (3, 0.5)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_file_in_another_encoding_is_refused(encoding, tmp_path):
    (tmp_path / "a.gin").write_text("Runner.seed = 3  # café", encoding=encoding)
    with pytest.raises(ValueError, match=r"a\.gin is not UTF-8"):
        agents.load_gin_configs([tmp_path / "a.gin"])


def test_a_shipped_or_dopamine_file_may_have_idle_bindings_until_the_user_repeats_them(tmp_path):
    other_agent = "create_agent.agent_name = 'rainbow'"
    small = "WrappedPrioritizedReplayBuffer.replay_capacity = 99"
    for number, file in enumerate(["dqn_cartpole", tiny.DATA / "gin" / "dqn_cartpole.gin"]):
        gin.clear_config()
        agents.load_gin_configs([file], [other_agent, small])
        agents.create_runner(tmp_path / str(number)).close()
    size = gin.query_parameter("WrappedReplayBuffer.batch_size")
    agents.load_gin_configs([], [f"WrappedReplayBuffer.batch_size = {size}"])
    with pytest.raises(ValueError, match=r"^WrappedReplayBuffer\.batch_size can have no effect"):
        agents.create_runner(tmp_path / "repeated")


def test_a_file_for_dopamine_keeps_dopamines_defaults_unless_they_are_bound():
    bindings = ["Runner.max_steps_per_episode = 9", "import dopamine.discrete_domains.gym_lib"]
    agents.load_gin_configs([], bindings)
    assert gin.get_bindings("Runner") == {"clip_rewards": True, "max_steps_per_episode": 9}


def test_files_or_macros_that_each_use_the_next_twice_are_refused_at_a_stated_limit(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for number in range(30):
        (tmp_path / f"{number}.gin").write_text(f"include '{number + 1}.gin'\n" * 2)
    (tmp_path / "30.gin").touch()
    with pytest.raises(ValueError, match="may read 1,000 files"):
        agents.load_gin_configs([tmp_path / "0.gin"])
    macros = [f"M{number} = (%M{number + 1}, %M{number + 1})" for number in range(30)]
    with pytest.raises(ValueError, match="may use 10,000"):
        agents.load_gin_configs([], [*macros, "M30 = 1"])


def test_keras_optimizers_and_schedules_train_and_resume_from_the_runs_own_config(tmp_path, caplog):
    bindings = """
DQNAgent.optimizer = @keras.optimizers.AdamW()
tf.keras.optimizers.AdamW.learning_rate = @keras.optimizers.schedules.PolynomialDecay()
PolynomialDecay.initial_learning_rate = 0.01
PolynomialDecay.decay_steps = 1000
PolynomialDecay.end_learning_rate = 0.0
Runner.num_iterations = 1"""
    tiny.train(tmp_path, bindings)
    gin.clear_config()
    agents.load_gin_configs([tmp_path / "config.gin"])
    with agents.create_runner(tmp_path) as runner:
        optimizer = runner._agent.optimizer
        updates = int(optimizer.iterations)
        assert isinstance(optimizer, keras.optimizers.AdamW)
        assert updates > 10
        assert float(optimizer.learning_rate) == pytest.approx(0.01 * (1 - updates / 1000))
    assert caplog.messages == []


def test_the_name_that_gin_writes_for_a_tensorflow_function_is_unique():
    agents.load_gin_configs([], ["ACTIVATION = @tf.nn.relu"])
    assert gin.query_parameter("%ACTIVATION").configurable.wrapped is tf.nn.relu
    written = registry.short_name("tf.nn.relu")
    assert [name for name in external.names() if name.endswith(f".{written}")] == ["tf.nn.relu"]
