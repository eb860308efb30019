"""The examples that learn from trajectories and goals run, and get the batches that they assume."""

import re

import numpy as np
import pytest

import replay
from examples import hindsight_bit_flipping as flipping
from examples import recurrent_dqn as recurrent


def counting_buffer():
    """Random episodes by an agent whose memory counts its steps, and the episodes' lengths."""
    env = recurrent.make_env()
    buffer = recurrent.make_buffer(env, seed=0)
    random = np.random.default_rng(0)

    def count(observation, memory):
        return 0, memory + 1

    return buffer, [sum(recurrent.play(env, count, 1, random, buffer)) for _ in range(5)]


def test_a_trajectory_has_the_memory_before_each_step_and_ends_in_its_outcome():
    buffer, lengths = counting_buffer()
    batch = buffer.sample_trajectories(500, recurrent.LENGTH, burn_in=recurrent.BURN_IN)
    first = batch["memory"][:, recurrent.BURN_IN, :1]
    numbers = first + np.arange(-recurrent.BURN_IN, recurrent.LENGTH)
    steps = batch["mask"] & ~batch["is_last"]
    np.testing.assert_array_equal(batch["memory"][steps][:, 0], numbers[steps])
    np.testing.assert_array_equal(batch["reward"], steps)
    assert not batch["mask"][numbers < 0].any()
    assert set(numbers[batch["is_terminal"]]) == set(lengths)
    assert (abs(batch["state"][batch["is_terminal"]][:, 1]) > 20 * np.radians(12)).all()


def test_unrolling_resumes_the_stored_memory_and_writes_back_to_the_same_rows():
    buffer, _ = counting_buffer()
    before = buffer.get(buffer.valid_keys())["memory"]
    batch = buffer.sample_trajectories(500, recurrent.LENGTH, burn_in=recurrent.BURN_IN)
    _, memories = recurrent.unroll(lambda inputs: (inputs[0], inputs[1] + 1), batch)
    buffer.update(batch["keys"][:, recurrent.BURN_IN :], memory=-memories)
    np.testing.assert_array_equal(buffer.get(buffer.valid_keys())["memory"], -before)


@pytest.mark.slow
def test_the_recurrent_example_trains(capsys, monkeypatch):
    monkeypatch.setattr(recurrent, "WARM_UP", 30)
    monkeypatch.setattr(recurrent, "BURN_IN", 1)  # Fewer rows compile sooner.
    monkeypatch.setattr(recurrent, "LENGTH", 2)
    recurrent.train(seed=0, steps=60)
    assert re.fullmatch(r" *60 steps: .* average \d+\n", capsys.readouterr().out)


def test_only_hindsight_finds_rewards_in_random_flips():
    buffer = flipping.make_buffer(seed=0)
    flipping.play(lambda state: 0, flipping.PLAYERS, 1, np.random.default_rng(0), buffer)
    assert (buffer.get(buffer.valid_keys())["reward"] == -1).all()

    batch = replay.Hindsight(buffer, flipping.compute_reward).sample()
    state = batch["state"]
    after = batch["next_state"]
    flipped = state["achieved_goal"] != after["achieved_goal"]
    np.testing.assert_array_equal(flipped, np.eye(flipping.ACTIONS)[batch["action"], :-1])
    np.testing.assert_array_equal(state["desired_goal"], after["desired_goal"])
    reached = (after["achieved_goal"] == after["desired_goal"]).all(axis=1)
    assert reached.any()
    np.testing.assert_array_equal(batch["reward"], reached - 1.0)
    np.testing.assert_allclose(batch["discount"], flipping.GAMMA)


def test_the_hindsight_example_trains(capsys):
    flipping.train(seed=0, rounds=1, hindsight=True)
    assert re.fullmatch(r" *16 episodes: .* are reached\n", capsys.readouterr().out)
