"""Ape-X on a real local Ray."""

import contextlib
import os
import re
import signal
import sys
import time
from types import SimpleNamespace

import gin
import numpy as np
import psutil
import pytest
import tensorflow as tf

import agents
from agents import losses
from agents.commands import trained
from agents.distributed.agent import error_of_huber
from agents.distributed.board import Board, Weights
from agents.distributed.collector import pull
from agents.distributed.crew import Crew
from agents.playing.episodes import Step
from agents.runs.directory import RunDirectory
from replay import WrappedPrioritizedReplayBuffer
from replay.distributed import connect
from tests.agents import tiny
from tests.distributed.helpers import PATIENCE, kill, kill_shard, play, sharded, wait_until

SMALL = """
Runner.seed = 0
Runner.num_iterations = 3
Runner.training_steps = 200
Runner.evaluation_steps = 1
Runner.max_steps_per_episode = 20
ApexRunner.publish_period = 5
ApexRunner.pull_period = 20
ApexRunner.block_size = 8
DQNAgent.update_horizon = 3
DQNAgent.jit_compile = False
DenseNetwork.hidden_sizes = (8,)
WrappedPrioritizedReplayBuffer.batch_size = 16
RateLimiter.min_fill = 50
RateLimiter.samples_per_insert = 4.0
RateLimiter.slack = 64.0
"""
SHARDS = "ShardedReplayBuffer.num_shards = 2\nShardedReplayBuffer.batch_size = 8"


@pytest.fixture(scope="module", autouse=True)
def ray(confined):
    with connect():
        import ray

        yield ray


def runner(directory, *bindings):
    gin.clear_config()
    agents.load_gin_configs(["apex_cartpole"], [SMALL, *bindings])
    return agents.create_runner(directory)


def test_a_run_resumes_outlives_a_collector_and_a_shard_and_stops_at_a_signal(tmp_path, caplog):
    directory = tmp_path / "mon essai é"
    first = runner(directory, "Runner.num_iterations = 1", "Runner.training_steps = 0", SHARDS)
    for step in range(60):  # Collectors take long to start, so the first run does without.
        first._agent.replay.memory.add(
            np.full(4, step / 99), 0, 1.0, step == 59, priority=1.0, stream=1
        )
    assert first._agent.learn()
    first.run_experiment()

    assert first._agent.replay.batch_size == 8 and first._agent.replay.alpha == 0.6
    second = runner(directory, "Runner.num_iterations = 1000")  # It keeps its shards unasked.
    assert (second._agent.training_steps, len(second._agent.replay.memory)) == (1, 60)
    np.testing.assert_equal(second._agent.get_weights(), first._agent.get_weights())
    memory, crew, visit, seen = second._agent.replay.memory, second._crew, second._crew.visit, {}

    def script():
        """Goes on after each of the learner's visits to the board."""
        heard = set()
        while heard != {0, 1} or len(second._progress.finished) < 2:
            heard |= {report.collector for report in (yield)}
        children = psutil.Process().children(recursive=True)
        kill(next(child for child in children if "Collector" in child.name()))
        kill_shard(memory, 1)
        while not ("is restarted" in caplog.text and "Shard 1 is back" in caplog.text):
            yield
        died = re.search(r"Collector (.) died", caplog.text)
        yield  # The dead one's last reports.
        while int(died[1]) not in {report.collector for report in (yield)}:
            time.sleep(0.2)  # Leaves the processor to the new one.
        seen["priorities"] = memory.get_priority(np.arange(40, dtype=np.int32))
        os.kill(os.getpid(), signal.SIGTERM)
        yield

    def visit_and_meddle(agent):
        assert time.monotonic() < deadline
        meddler.send(reports := visit(agent))
        return reports

    meddler, deadline, crew.visit = script(), time.monotonic() + 3 * PATIENCE, visit_and_meddle
    next(meddler)
    with pytest.raises(SystemExit) as stop:
        second.run_experiment()
    assert stop.value.code == 143
    assert re.search(r"Shard 1 is back from checkpoint \d+\. It lost \d+ rows", caplog.text)
    assert "no effect" not in caplog.text
    assert len(set(seen["priorities"])) > 20
    assert crew._weights.version == second._agent.training_steps > 20

    run, lines = RunDirectory(directory), tiny.metrics(directory)
    assert [line["iteration"] for line in lines] == list(range(len(lines)))
    assert min(np.diff([line["training_steps"] for line in lines])) >= 200
    assert all(each.problems() == [] for each in run.checkpoints())
    newest = run.checkpoints()[-1].read_marker()
    assert newest.has_replay and newest.progress == second._progress
    assert len(list(run.checkpoint_root.glob("shards_ckpt.*.json"))) == min(len(lines), 4)

    gin.clear_config()
    with trained.load(run, run.read_weights("latest")[0]) as loaded:
        assert loaded.agent.begin_episode(np.zeros(4)) in (0, 1)


def test_a_collector_plays_several_environments_into_the_learners_own_buffer(tmp_path):
    bindings = "Runner.num_envs = 2", "ApexRunner.num_collectors = 1", "Runner.num_iterations = 1"
    run = runner(tmp_path, *bindings, "Runner.checkpoint_seconds = 0.01")
    run.run_experiment()
    assert tiny.metrics(tmp_path)[0]["training_steps"] >= 200
    with runner(tmp_path, *bindings) as resumed:
        memory = resumed._agent.replay.memory
        assert set(memory.episodes()["stream"]) == {0, 1}
        assert len(set(memory.sample(100)["sampling_probabilities"])) > 20
        lead = 4 * (len(memory) - 50) - 16 * resumed._agent.training_steps
        assert len(memory) > 150 and abs(lead) < 64 + 4 * (8 + len(memory.episodes()["key"]))


def test_the_recurrent_agent_learns_from_the_memories_that_its_collector_stored(tmp_path):
    sizes = {"memory_size": 4, "burn_in": 2, "trajectory_length": 4, "stride": 2}
    bindings = [f"RecurrentAgent.{name} = {size}" for name, size in sizes.items()]
    bindings += "create_agent.agent_name = 'apex_recurrent'", "ApexRunner.num_collectors = 1"
    run = runner(tmp_path, *bindings, "Runner.num_iterations = 1")
    before = run._agent.get_weights()
    run.run_experiment()
    assert run._agent.training_steps > 20
    assert not any(map(np.array_equal, before[:2], run._agent.get_weights()))
    memory = run._agent.replay.memory
    rows = memory.get_episode(memory.episodes()["key"][0])
    assert not rows["memory"][0].any() and rows["memory"][1:-1].any(axis=1).all()
    assert len(set(memory.sample(200)["sampling_probabilities"])) > 10


def test_a_collector_plays_with_its_epsilon_and_with_the_weights_that_it_pulls(ray):
    agents.load_gin_configs(["apex_cartpole"], [SMALL])
    agent = agents.create_agent(agents.create_gym_environment())
    board = ray.remote(Board).options(num_cpus=0).remote()
    first = Step(np.zeros(4), first=True)

    def publish(version, bias):
        weights = [np.zeros_like(each) for each in agent.get_weights()]
        next(each for each in weights if each.shape == (2,))[:] = bias
        ray.get(board.publish.remote(Weights(version, ray.put(weights))))

    def share_of_action_1(epsilon):
        agent.collect_into(None, epsilon, 0)
        return np.mean([agent.choose_actions({0: first}) for _ in range(400)])

    assert pull(board, agent) is None
    publish(0, [1, 0])
    assert pull(board, agent) == 0
    assert share_of_action_1(0) == pytest.approx(0.5, abs=0.1)  # These are not trained yet.
    publish(1, [1, 0])
    assert pull(board, agent, 0) == 1
    publish(2, [0, 1])
    assert pull(board, agent, 2) == 2
    assert share_of_action_1(0) == 0
    assert pull(board, agent, 1) == 2
    assert share_of_action_1(0) == 1
    assert share_of_action_1(0.5) == pytest.approx(0.75, abs=0.1)


def test_the_atari_file_builds_its_run_and_wastes_no_binding(tmp_path, caplog):
    pytest.importorskip("ale_py")
    agents.load_gin_configs(["apex_atari"])
    with agents.create_runner(tmp_path) as built:
        frame = np.zeros((84, 84), np.uint8)
        built._agent.replay.memory.add(frame, 0, 1.0, True, priority=1.0)
        assert len(built._agent.replay.memory) == 1
        assert built._agent.replay.memory.nbytes < 2_000_000 * frame.nbytes / 50
    assert "no effect" not in caplog.text


def test_a_wrapper_stages_the_next_batch_and_sends_priorities_from_a_graph(tmp_path):
    on_disk = {"storage": "disk", "storage_dir": tmp_path}
    memory = sharded(replay_capacity=100, batch_size=8, prioritized=True, **on_disk)
    with WrappedPrioritizedReplayBuffer((2,), 2, True, wrapped_memory=memory) as replay:
        play(replay, 1, range(1, 5), 4, priority=1.0)

        @tf.function(autograph=False)
        def step():
            batch = replay.sample()
            replay.update_priorities(batch["keys"], tf.cast(batch["state"][:, 1, 1], tf.float32))
            return batch

        assert step()["state"].shape == (8, 2, 2)
        assert memory._fleet.samples == 256  # More have arrived, although nobody has asked.
        assert memory.get_priority(np.arange(1, 5)).tolist() == [1, 2, 3, 4]
        assert replay.transition["sampling_probabilities"].shape == (8,)
        assert bytes_in(tmp_path / "shard0") >= 100 * 8
    assert bytes_in(tmp_path) == 0


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_a_collector_that_keeps_failing_stops_the_run_with_its_reason(monkeypatch, caplog):
    class Failing:
        def run(self, *_):
            raise KeyError("no such level")

    monkeypatch.setattr("agents.distributed.crew.Collector", Failing)
    agent = SimpleNamespace(training_steps=0, get_weights=list)
    job = SimpleNamespace(block_size=1, num_envs=1)
    with (
        contextlib.closing(Crew(job, [0.1], lambda *_, **__: None, {}, 0)) as crew,
        pytest.raises(ChildProcessError, match=r"Collector 0 failed 3 times.*no such level"),
    ):
        wait_until(lambda: crew.visit(agent))
    assert caplog.text.count("is restarted") == 2


def test_the_learners_priority_is_the_size_of_the_error():
    errors = np.float32([0, -0.25, 1, -1.5, 30])
    np.testing.assert_allclose(error_of_huber(losses.huber(errors).numpy()), np.abs(errors))


def test_without_ray_the_command_says_what_to_install(tmp_path, monkeypatch, replay):
    monkeypatch.setitem(sys.modules, "ray", None)
    message = "error: Distributed replay needs Ray: pip install 'staged-replay[ray]'\n"
    assert replay("train", "apex_cartpole", f"--base_dir={tmp_path / 'run'}") == (1, message)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("binding", "message"),
    [
        ("ApexRunner.num_collectors = 0", "num_collectors must be positive"),
        ("ApexRunner.epsilon_base = 2.0", r"epsilon_base must be in \[0, 1\]"),
        ("ApexRunner.address = 'nowhere'", "'host:port' or 'auto'"),
        ("ShardedReplayBuffer.num_shards = 3", "3 shards needs a writer, but there are 2"),
        ("RateLimiter.slack = -1.0", "slack must be"),
        ("create_agent.agent_name = 'dqn'", "trains an ApexAgent, got DQNAgent"),
    ],
)
def test_a_mistake_is_named_before_any_shard_starts(binding, message, tmp_path, monkeypatch):
    monkeypatch.setattr("replay.distributed.shards.Fleet", lambda *_: pytest.fail("It started."))
    agents.load_gin_configs(["apex_cartpole"], [binding, "DQNAgent.jit_compile = False"])
    with pytest.raises(ValueError, match=message):
        agents.create_runner(tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_another_runner_is_told_which_schedule_the_agent_needs(tmp_path):
    agents.load_gin_configs(["apex_cartpole"], ["create_runner.schedule = 'continuous_train'"])
    with pytest.raises(ValueError, match="schedule = 'apex'"):
        agents.create_runner(tmp_path).run_experiment()
