"""Ape-X on a real local Ray."""

import logging
import os
import signal
import time

import gin
import numpy as np
import psutil
import pytest
import tensorflow as tf

import agents
from agents import trained
from agents.runs.directory import RunDirectory
from replay import WrappedPrioritizedReplayBuffer
from replay.distributed import connect
from tests.agents import tiny
from tests.distributed.helpers import PATIENCE, kill, kill_shard, play, sharded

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
ShardedReplayBuffer.batch_size = 16
RateLimiter.min_fill = 50
RateLimiter.samples_per_insert = 4.0
RateLimiter.slack = 64.0
"""


@pytest.fixture(scope="module", autouse=True)
def ray(confined):
    with connect():
        yield


def runner(directory, *bindings):
    gin.clear_config()
    agents.load_gin_configs(["apex_cartpole"], [SMALL, *bindings])
    return agents.create_runner(directory)


def test_a_run_outlives_a_collector_and_a_shard_and_resumes_after_a_signal(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    directory = tmp_path / "mon essai é"
    first = runner(directory, "Runner.num_iterations = 1000")
    memory, crew, visit = first._memory, first._crew, first._crew.visit
    seen = {}

    def script():
        """Goes on after each of the learner's visits to the board."""
        yield from episodes_from_both_collectors()
        while not first._progress.finished:
            yield
        children = psutil.Process().children(recursive=True)
        kill(next(child for child in children if "Collector" in child.name()))
        kill_shard(memory, 1)
        while not ("is restarted" in caplog.text and "Shard 1 is back" in caplog.text):
            yield
        yield from episodes_from_both_collectors()
        seen["priorities"] = memory.get_priority(np.arange(40, dtype=np.int32))
        seen["published"] = crew._weights.version
        os.kill(os.getpid(), signal.SIGTERM)
        yield

    def episodes_from_both_collectors():
        heard = set()
        while heard != {0, 1}:
            heard |= {report.collector for report in (yield)}

    def visit_and_meddle(agent):
        assert time.monotonic() < deadline
        meddler.send(reports := visit(agent))
        return reports

    meddler, deadline = script(), time.monotonic() + 3 * PATIENCE
    next(meddler)
    crew.visit = visit_and_meddle
    with pytest.raises(SystemExit) as stop:
        first.run_experiment()
    assert stop.value.code == 143
    assert "Shard 1 is back from checkpoint" in caplog.text
    assert "no effect" not in caplog.text
    updates, steps = first._agent.training_steps, first._progress.training_steps
    assert seen["published"] == updates > 0
    assert len(set(seen["priorities"])) > 20
    run = RunDirectory(directory)
    assert all(each.problems() == [] for each in run.checkpoints())

    done = len(tiny.metrics(directory))
    second = runner(directory, f"Runner.num_iterations = {done + 2}")
    assert (second._agent.training_steps, second._progress.training_steps) == (updates, steps)
    np.testing.assert_equal(second._agent.get_weights(), first._agent.get_weights())
    assert len(second._memory) > 100
    second.run_experiment()
    lines = tiny.metrics(directory)
    assert [line["iteration"] for line in lines] == list(range(done + 2))
    assert min(np.diff([0, *(line["training_steps"] for line in lines)])) >= 200
    assert second._agent.training_steps > updates
    assert len(list(run.checkpoint_root.glob("shards_ckpt.*.json"))) == min(done + 2, 4)

    gin.clear_config()
    loaded = trained.load(run, run.read_weights("latest")[0], [], allow_imports=False)
    assert loaded.agent.begin_episode(loaded.environment.reset()) in (0, 1)


def test_the_atari_file_builds_its_run_and_wastes_no_binding(tmp_path, caplog):
    pytest.importorskip("ale_py")
    agents.load_gin_configs(["apex_atari"])
    with agents.create_runner(tmp_path) as built:
        frame = np.zeros((84, 84), np.uint8)
        built._memory.add(frame, 0, 1.0, True, priority=1.0)
        assert len(built._memory) == 1
        assert built._memory.nbytes < 2_000_000 * frame.nbytes / 50
    assert "no effect" not in caplog.text


def test_a_wrapper_stages_the_next_batch_and_sends_priorities_from_a_graph():
    memory = sharded(replay_capacity=100, batch_size=8, prioritized=True, max_staleness=0)
    with WrappedPrioritizedReplayBuffer((2,), 2, True, wrapped_memory=memory) as replay:
        play(replay, 1, range(1, 5), 4, priority=1.0)

        @tf.function(autograph=False)
        def step():
            batch = replay.sample()
            replay.update_priorities(batch["keys"], tf.cast(batch["state"][:, 1, 1], tf.float32))
            return batch

        assert step()["state"].shape == (8, 2, 2)
        assert memory._fleet.samples == 16  # The second has arrived, although nobody has asked.
        assert memory.get_priority(np.arange(1, 5)).tolist() == [1, 2, 3, 4]
        assert replay.transition["sampling_probabilities"].shape == (8,)
