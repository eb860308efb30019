"""The parts of Ape-X that need no running Ray."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import agents
from agents import cli, losses
from agents.distributed.agent import error_of_huber
from agents.distributed.crew import epsilon_ladder
from agents.distributed.priorities import PrioritizingWriter


def test_the_ladder_runs_from_the_base_to_its_power():
    assert epsilon_ladder(3, 0.5, 2) == [0.5, 0.25, 0.125]
    assert epsilon_ladder(1, 0.4, 7) == [0.4]


def test_the_learners_priority_is_the_size_of_the_error():
    errors = np.float32([0, -0.25, 1, -1.5, 30])
    np.testing.assert_allclose(error_of_huber(losses.huber(errors).numpy()), np.abs(errors))


@pytest.mark.parametrize("size", [1, 3, 50])
def test_first_priorities_are_n_step_errors_that_respect_both_endings(size):
    written = []
    writer = SimpleNamespace(
        add=lambda observation, *_, priority: written.append((observation, round(priority, 4))),
        end_episode=written.append,
    )
    rows = PrioritizingWriter(writer, num_actions=2, horizon=2, gamma=0.5, size=size)
    for _ in range(20):  # Until its own ring has wrapped.
        for terminal in True, False:
            for step in range(1, 5):  # The action taken is worth `step`, and the other 8 * step.
                rows.add(step, np.array([step, 8 * step]), 0, 1.0, terminal and step == 4)
        rows.end_episode("final", np.array([100, -1]))
    whole = [(1, 1.5 + 24 / 4 - 1), (2, 1.5 + 32 / 4 - 2)]
    ended = [(3, 3 - 1.5), (4, 4 - 1)]
    timed_out = [(3, 1.5 + 100 / 4 - 3), (4, 1 + 100 / 2 - 4), "final"]
    assert written == (whole + ended + whole + timed_out) * 20


def test_without_ray_the_command_says_what_to_install(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr("agents.console._show_plain_messages", lambda: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert cli.main(["train", "apex_cartpole", f"--base_dir={tmp_path / 'run'}"]) == 1
    message = "error: Sharded replay needs Ray: pip install 'staged-replay[ray]'\n"
    assert capsys.readouterr().err == message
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
def test_a_mistake_is_named_before_ray_starts(binding, message, tmp_path, monkeypatch):
    ray = pytest.importorskip("ray")
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started."))
    agents.load_gin_configs(["apex_cartpole"], [binding, "DQNAgent.jit_compile = False"])
    with pytest.raises(ValueError, match=message):
        agents.create_runner(tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_another_runner_is_told_which_schedule_the_agent_needs(tmp_path):
    agents.load_gin_configs(["apex_cartpole"], ["create_runner.schedule = 'continuous_train'"])
    with pytest.raises(ValueError, match="schedule = 'apex'"):
        agents.create_runner(tmp_path).run_experiment()
