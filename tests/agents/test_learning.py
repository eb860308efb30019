"""One short proof that the whole path learns. benchmarks/learning.py has the long ones."""

import pytest

import agents
from tests.agents import tiny


@pytest.mark.slow
def test_dqn_learns_cartpole_with_the_shipped_settings(tmp_path):
    agents.load_gin_configs(["dqn_cartpole"], ["Runner.seed = 0", "Runner.num_iterations = 5"])
    agents.create_runner(tmp_path).run_experiment()
    assert max(row["eval_average_return"] for row in tiny.metrics(tmp_path)) >= 195
