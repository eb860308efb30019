"""Checkpoints at any step: in the background, and with games under way."""

import functools
import itertools
import json
import logging
import shutil
import signal
import threading
from concurrent.futures import Future

import gin
import gymnasium
import numpy as np
import pytest

import agents
from agents.runs import archive
from agents.runs.directory import RunDirectory
from replay import offline
from replay.circular_replay_buffer import WrappedReplayBuffer
from tests.agents import tiny
from tests.agents.test_loop import FOUR, Counter, finished, runner
from tests.offline.samples import steps

ALWAYS = "Runner.checkpoint_seconds = 1e-9"
RAINBOW = FOUR, *tiny.as_prioritized("rainbow"), "DQNAgent.noisy = True"
LOGGED = "Runner.log_shard_size = 40", "Runner.num_iterations = 2"


def stop_after(run, rounds, eval_modes=(False,)):
    """Runs until a SIGTERM in the nth step in those modes. Returns False if the run ended."""
    calls = itertools.count(1)

    def signalled(step, *arguments):
        if run._agent.eval_mode in eval_modes and next(calls) == rounds:
            run._signals.stop = signal.SIGTERM
        return step(*arguments)

    for loop in {run._train_loop, run._eval_loop}:
        loop.step = functools.partial(signalled, loop.step)
    try:
        run.run_experiment()
    except SystemExit:
        return True
    return False


def newest(directory):
    return RunDirectory(directory).checkpoints()[-1]


def assert_same_run(directory, expected):
    tiny.assert_same_outcome(directory, expected)
    assert steps(offline.load_dataset(directory)) == steps(offline.load_dataset(expected))


@pytest.mark.parametrize(("bindings", "rounds"), [([], 37), (RAINBOW, 7)], ids=["one", "four"])
@pytest.mark.slow
def test_neither_stopping_nor_saving_in_mid_episode_changes_the_result(bindings, rounds, tmp_path):
    run = tmp_path / "stopped"
    bindings = *LOGGED, *bindings
    # It stops in the first evaluation. Then it saves at every chance, and stops in training.
    for eval_mode, steps_in_mode, saving in (True, 3, []), (False, rounds, [ALWAYS]):
        assert stop_after(tiny.runner(run, *bindings, *saving), steps_in_mode, [eval_mode])
        saved = archive.read(newest(run).directory / newest(run).read_marker().bundle)
        assert saved["play"]["eval_mode"] == eval_mode
    assert_same_run(tiny.train(run, *bindings), tiny.train(tmp_path / "unbroken", *bindings))


@pytest.mark.slow
@pytest.mark.parametrize(("bindings", "rounds"), [([], 37), (RAINBOW, 17)], ids=["one", "four"])
def test_nor_does_stopping_or_saving_all_through_a_run(bindings, rounds, tmp_path):
    bindings = *LOGGED, *bindings
    unbroken = tiny.train(tmp_path / "unbroken", *bindings)
    stops = 0
    while stop_after(tiny.runner(tmp_path / "stopped", *bindings), rounds, [False, True]):
        stops += 1
    assert stops >= 2
    assert_same_run(tmp_path / "stopped", unbroken)
    assert_same_run(tiny.train(tmp_path / "saved", *bindings, ALWAYS), unbroken)


@pytest.mark.slow
def test_an_atari_game_resumes_between_lives_and_with_sticky_actions(tmp_path):
    def breakout(name):
        gin.clear_config()
        bindings = """
create_atari_environment.game_name = 'Breakout'
AtariPreprocessing.terminal_on_life_loss = True
AtariPreprocessing.max_random_noops = 5
Runner.seed = 0
Runner.num_iterations = 1
Runner.training_steps = 1
Runner.evaluation_episodes = 1
Runner.max_steps_per_episode = 120
DQNAgent.network = @DenseNetwork
DenseNetwork.hidden_sizes = (2,)
DQNAgent.min_replay_history = 100
WrappedReplayBuffer.replay_capacity = 1000"""
        agents.load_gin_configs(["dqn_atari"], [bindings])
        return agents.create_runner(tmp_path / name)

    breakout("unbroken").run_experiment()
    assert stop_after(breakout("stopped"), 90)
    resumed = breakout("stopped")
    memory = resumed._agent._replay.memory
    assert memory.get(memory.valid_keys())["terminal"].any()
    resumed.run_experiment()
    tiny.assert_same_outcome(tmp_path / "stopped", tmp_path / "unbroken")


@pytest.fixture
def slow_buffer(monkeypatch):
    """Makes saves within an iteration seem to last until the test ends their futures."""
    futures, save = [], WrappedReplayBuffer.save

    def held(self, directory, number, wait=True):
        save(self, directory, number)
        if not wait and "interrupted" in directory:
            futures.append(Future())
            return futures[-1]
        return None

    monkeypatch.setattr(WrappedReplayBuffer, "save", held)
    return futures


def test_play_goes_on_during_a_save_whose_marker_waits_for_the_buffer(slow_buffer, tmp_path):
    run, seen = runner(tmp_path, ALWAYS), []

    def evaluate():
        seen.append((len(slow_buffer), newest(tmp_path).is_complete, run._agent.training_steps))
        slow_buffer[0].set_result(None)
        run._checkpointer.wait()
        seen.append((newest(tmp_path).steps, newest(tmp_path).problems()))

    run._run_eval_phase = evaluate
    run.run_experiment()
    assert seen == [(1, False, finished(tmp_path)[0].train.steps), (1, [])]
    assert not [each for each in threading.enumerate() if each.name.startswith("checkpoint_")]


def test_a_save_that_fails_in_the_background_stops_the_run_and_has_no_marker(slow_buffer, tmp_path):
    class Failing(Counter):
        def step(self, action):
            if slow_buffer and not slow_buffer[0].done():
                slow_buffer[0].set_exception(OSError("The disk is full."))
            return super().step(action)

    with pytest.raises(OSError, match="disk is full"):
        runner(tmp_path, ALWAYS, environment=Failing).run_experiment()
    assert [each.is_complete for each in RunDirectory(tmp_path).checkpoints()] == [False]
    runner(tmp_path).run_experiment()


def test_a_game_that_cannot_be_rebuilt_ends_as_at_a_time_limit(tmp_path, caplog):
    names = itertools.count(1)

    class Unseeded(Counter):
        def reset(self, seed=None, options=None):
            self.left, self.shown = 12, np.float32([100 * next(names)])
            return self.shown, {}

    bindings = "Runner.num_envs = 2", "DQNAgent.update_horizon = 1", LOGGED[0]
    assert stop_after(runner(tmp_path, *bindings, environment=Unseeded), 5)
    resumed = runner(tmp_path, *bindings, environment=Unseeded)
    resumed.run_experiment()
    assert caplog.text.count("now lead elsewhere") == 2
    train = finished(tmp_path)[0].train
    assert train.lengths[:3] == [5, 5, 12]
    memory = resumed._agent._replay.memory
    batch = memory.get(memory.valid_keys())
    (last,) = np.flatnonzero(batch["state"][:, 0, -1] == 104)
    assert (batch["next_state"][last, 0, -1], batch["terminal"][last]) == (105, 0)
    assert len(memory) == train.steps == len(steps(offline.load_dataset(tmp_path))) + 10


class Curriculum(Counter):
    """Pays more with each episode from the 30th on, so a short run's play does not show that."""

    def __init__(self):
        self.episodes = 0

    def reset(self, **options):
        self.episodes += 1
        return super().reset(**options)

    def step(self, action):
        shown, reward, *rest = super().step(action)
        return shown, reward + max(self.episodes - 30, 0), *rest


class SavedCurriculum(Curriculum):
    def __init__(self):
        self.episodes = 28

    def get_state(self):
        return {"episodes": self.episodes, "left": self.left}  # `left` needs a first reset.

    def set_state(self, state):
        self.episodes = state["episodes"]


def normalised():
    wrappers = gymnasium.wrappers
    environment = wrappers.RecordEpisodeStatistics(wrappers.NormalizeReward(Counter()))
    return wrappers.NormalizeObservation(wrappers.NormalizeObservation(environment))


@pytest.mark.parametrize("environment", [SavedCurriculum, normalised])
@pytest.mark.parametrize("processes", [0, 2])
def test_what_an_environment_carries_between_games_survives_a_resume(
    environment, processes, tmp_path, caplog
):
    def start(name, iterations):
        bindings = "Runner.num_envs = 3", f"Runner.env_processes = {processes}"
        length = f"Runner.num_iterations = {iterations}"
        return runner(tmp_path / name, *bindings, length, environment=environment)

    start("unbroken", 2).run_experiment()
    assert stop_after(start("stopped", 1), 15)
    start("stopped", 1).run_experiment()
    start("stopped", 2).run_experiment()
    assert "not as it was" not in caplog.text
    for name in "metrics", "returns":
        assert tiny.outcome(tmp_path / "stopped")[name] == tiny.outcome(tmp_path / "unbroken")[name]
    games = [tiny.outcome(tmp_path / name)["state"]["play"] for name in ("stopped", "unbroken")]
    np.testing.assert_equal(*([game["start"] for game in play["games"].values()] for play in games))


def test_state_that_is_lost_between_games_is_named_by_the_run_and_the_report(
    replay, tmp_path, caplog
):
    for count in 1, 2:
        runner(
            tmp_path, f"Runner.num_iterations = {count}", environment=Curriculum
        ).run_experiment()
    first = finished(tmp_path)[0]
    played = len(first.train.lengths + first.eval.lengths)
    cause = f"Environment 0 is not as it was: Curriculum.episodes was {played}, and is 1."
    assert cause in caplog.text
    assert f"in iteration 1. {cause}" in replay("report", tmp_path)[1]
    assert replay("verify", tmp_path)[0] == 0


def test_a_state_that_no_checkpoint_can_hold_is_refused(tmp_path):
    opaque = type("Opaque", (SavedCurriculum,), {"get_state": lambda self: object()})
    with pytest.raises(ValueError, match=r"get_state\(\) cannot be saved"):
        runner(tmp_path, environment=opaque).run_experiment()


def test_evaluate_plays_the_environment_in_the_state_that_the_run_left(replay, tmp_path):
    gin.external_configurable(SavedCurriculum, "SavedCurriculum")
    bindings = "Runner.create_environment_fn = @SavedCurriculum", "Runner.num_iterations = 1"
    tiny.train(tmp_path, *bindings, tiny.NO_LEARNING)
    result = json.loads(replay("evaluate", tmp_path, "--episodes=1", "--json")[1])
    first = finished(tmp_path)[0]
    bonus = len(first.train.lengths + first.eval.lengths) - 2
    assert bonus <= result["mean"] / result["lengths"][0] <= bonus + 1


def test_an_agent_with_its_own_episode_hooks_is_saved_between_episodes(tmp_path):
    class Agent(agents.DQNAgent):
        def begin_episode(self, observation):
            self.only_in_memory = observation
            return super().begin_episode(observation)

    assert stop_after(runner(tmp_path, agent=Agent), 1)
    assert newest(tmp_path).read_marker().progress.current.train.lengths == [newest(tmp_path).steps]


def test_weights_from_within_an_iteration_do_not_become_the_best(tmp_path):
    runner(tmp_path, learns=True).run_experiment()
    best = RunDirectory(tmp_path).read_best()
    for _ in range(2):
        assert stop_after(runner(tmp_path, "Runner.num_iterations = 2", learns=True), 1)
    np.testing.assert_equal(RunDirectory(tmp_path).read_best(), best)


@pytest.mark.parametrize(
    ("name", "place", "steps_before", "limit"),
    [
        ("format1_stopped", "1 (part 2)", None, 27_000),
        ("format2", "0 (part 26)", 26, 15),
        ("format2_atari", "1 (part 26)", 106, 20),
    ],
)
def test_a_stored_run_resumes_where_it_stopped_with_its_own_defaults(
    name, place, steps_before, limit, tmp_path, caplog
):
    run = shutil.copytree(tiny.DATA / "runs" / name, tmp_path / "run")
    is_logged = (run / "replay_logs").exists()
    logged = steps(offline.load_dataset(run)) if is_logged else []
    config = (run / "config.gin").read_text()
    # A user's own file left these to the defaults of that time.
    config = config.replace("Runner.clip_rewards = True", "")
    (run / "config.gin").write_text(config.replace("Runner.max_steps_per_episode = 27000", ""))
    agents.load_gin_configs([run / "config.gin"])
    caplog.set_level(logging.INFO, "agents")
    resumed = agents.create_runner(run)
    assert resumed._agent.training_steps == (steps_before or len(logged))
    np.testing.assert_equal(
        resumed._agent.get_weights(), RunDirectory(run).read_weights("latest")[0]
    )
    resumed.run_experiment()
    assert f"from checkpoint {place}" in caplog.text
    assert not [record for record in caplog.records if record.levelno > logging.INFO]
    assert tiny.metrics(run)[-1]["training_steps"] == resumed._agent.training_steps
    settings = newest(run).read_marker().settings
    assert settings["Runner.clip_rewards"] == "True"
    assert settings["Runner.max_steps_per_episode"] == str(limit)
    if is_logged:
        now = steps(offline.load_dataset(run))
        assert (now[: len(logged)], len(now)) == (logged, resumed._agent.training_steps)


def test_a_stored_run_of_format_3_resumes_with_its_environments_as_they_were(tmp_path, caplog):
    run = shutil.copytree(tiny.DATA / "runs" / "format3", tmp_path / "run")
    agents.load_gin_configs([run / "config.gin"])
    agents.create_runner(run).run_experiment()
    assert not [record for record in caplog.records if record.levelno > logging.INFO]
    assert [row["training_steps"] for row in tiny.metrics(run)] == [60, 120]
    lengths = [length for each in finished(run) for length in each.train.lengths]
    assert [len(episode) for episode in offline.load_dataset(run)] == lengths
