"""Real processes, really killed, against a run that was left in peace."""

import contextlib
import itertools
import logging
import multiprocessing
import os
import select
import signal
import subprocess
import sys

import psutil
import pytest

import agents
from agents import console
from agents.environments.gym import GymPreprocessing
from agents.runs.checkpoints import Checkpoint
from agents.runs.directory import RunDirectory
from replay.circular_replay_buffer import WrappedReplayBuffer
from tests.agents import tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and sends POSIX signals")

# Noise, priorities, staging and a ring that wraps: every kind of state that a run has.
RAINBOW = (
    *tiny.as_prioritized("rainbow"),
    "DQNAgent.noisy = True",
    "RainbowAgent.final_beta = 1.0",
    "RainbowAgent.beta_period = 500",
    "Runner.num_iterations = 8",
)
TRIGGERS = {
    "step": [(GymPreprocessing, "step")],
    "rename": [(os, "replace"), (os, "rename")],
    "unlink": [(os, "unlink")],
    "marker": [(Checkpoint, "commit")],
    "step or buffer": [(GymPreprocessing, "step"), (WrappedReplayBuffer, "save")],
}


def _train(directory, bindings, trigger, plan):
    """Trains as `replay train` does, with the signal `plan[n]` before the trigger's nth call."""
    calls = itertools.count(1)

    def interrupting(function):
        def wrapper(*arguments, **keywords):
            if number := plan.get(next(calls)):
                os.kill(os.getpid(), number)
            return function(*arguments, **keywords)

        return wrapper

    for owner, name in TRIGGERS[trigger]:
        setattr(owner, name, interrupting(getattr(owner, name)))
    sys.exit(console.run(lambda: tiny.runner(directory, *bindings).run_experiment()))


def start(directory, bindings, trigger, plan):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["agents.factories"])  # TensorFlow is imported only once.
    process = context.Process(target=_train, args=(directory, bindings, trigger, plan))
    process.start()
    return process


def exit_status(*arguments):
    process = start(*arguments)
    process.join(300)
    process.kill()
    return process.exitcode


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return tiny.train(tmp_path_factory.mktemp("unbroken"), *RAINBOW)


@pytest.mark.slow
def test_a_run_killed_before_each_rename_in_turn_ends_the_same(unbroken, tmp_path):
    kills = 0
    while status := exit_status(tmp_path, RAINBOW, "rename", {kills + 1: signal.SIGKILL}):
        assert status == -signal.SIGKILL
        kills += 1
    assert kills > 10
    tiny.assert_same_outcome(tmp_path, unbroken)
    assert not list(tmp_path.rglob(".*"))


@pytest.mark.slow
def test_a_run_killed_while_playing_and_while_deleting_ends_the_same(unbroken, tmp_path):
    for trigger, call in ("step", 30), ("step", 170), ("step", 275), ("unlink", 14), ("step", 1):
        assert exit_status(tmp_path, RAINBOW, trigger, {call: signal.SIGKILL}) == -signal.SIGKILL
    tiny.assert_same_outcome(tiny.train(tmp_path, *RAINBOW), unbroken)


@pytest.mark.slow
def test_after_a_death_in_checkpoint_4_the_restart_says_so_and_takes_3(tmp_path, caplog):
    longer = ["Runner.num_iterations = 6", tiny.NO_LEARNING]
    assert exit_status(tmp_path, longer, "marker", {5: signal.SIGKILL}) == -signal.SIGKILL
    caplog.set_level(logging.INFO, "agents")
    tiny.runner(tmp_path, *longer).close()
    assert "checkpoint 4. It is incomplete" in caplog.messages[0]
    assert caplog.messages[1].endswith("from checkpoint 3.")


@pytest.mark.slow
def test_sigint_and_sigterm_checkpoint_at_once_and_resume_exactly(unbroken, tmp_path):
    sparse = (*RAINBOW, "Runner.replay_save_period = 4")  # A signal saves the buffer all the same.
    stops = []
    for trigger, call, number in [
        ("step", 30, signal.SIGINT),
        ("step", 20, signal.SIGTERM),
        ("rename", 4, signal.SIGTERM),  # In the save at the end of the iteration.
        ("step", 87, signal.SIGINT),
    ]:
        assert exit_status(tmp_path, sparse, trigger, {call: number}) == 128 + number
        newest = RunDirectory(tmp_path).checkpoints()[-1]
        assert newest.problems() == []
        stops.append((newest.number, newest.steps, newest.read_marker().progress.current))
    repeated = 30 - sum(stops[0][2].train.lengths)  # They rebuilt the first stop's open episode.
    assert repeated > 0
    checked = tiny.finished(unbroken)[0].eval.lengths[-1]  # Iteration 0's last game.
    assert [stop[:2] for stop in stops] == [(0, 30), (0, 50 - repeated), (1, 0), (1, 87 - checked)]
    assert stops[3][2].train.steps >= 60  # It was evaluating.
    tiny.assert_same_outcome(tiny.train(tmp_path, *sparse), unbroken)
    assert not list(tmp_path.glob("checkpoints/interrupted*"))


def test_sigusr1_saves_a_checkpoint_and_the_run_goes_on(tmp_path):
    class Scheduler:
        saved = ()

        def on_episode(self, metrics):
            if not self.saved:
                self.saved = [metrics["training_steps"]]
                signal.raise_signal(signal.SIGUSR1)
            elif metrics["phase"] == "eval":
                runner._checkpointer.wait()
                self.saved[1:] = [each.steps for each, _ in RunDirectory(tmp_path).markers()]

    tiny.configure(tiny.NO_LEARNING, "Runner.num_iterations = 1")
    runner = agents.Runner(tmp_path, agents.create_agent, callbacks=[scheduler := Scheduler()])
    runner.run_experiment()
    assert scheduler.saved == scheduler.saved[:1] * 2
    assert len(tiny.metrics(tmp_path)) == 1
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


def test_a_hung_worker_ends_with_a_killed_run_and_frees_the_lock(tmp_path):
    script = f"""
import contextlib, os, time
from agents.environments import vector
from agents.runs.directory import RunDirectory
vector._SECONDS_TO_END = 0.5

def hang(environment, argument):
    print(os.getpid(), flush=True)
    time.sleep(1000)

with RunDirectory({str(tmp_path)!r}).locked():
    vector.InWorkers(id, range(1), 1, contextlib.ExitStack()).call(hang, {{0: None}})
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as run:
        worker = psutil.Process(int(run.stdout.readline()))
        run.kill()
        run.wait()
        try:
            with RunDirectory(tmp_path).locked():
                assert select.select([run.stdout], [], [], 60)[0]  # The worker's end has closed.
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.kill()


@pytest.mark.slow
def test_a_second_signal_stops_at_once(tmp_path):
    plan = {1: signal.SIGTERM, 2: signal.SIGINT}
    assert exit_status(tmp_path, [tiny.NO_LEARNING], "step or buffer", plan) == -signal.SIGINT
    assert not any(each.is_complete for each in RunDirectory(tmp_path).checkpoints())


def test_a_live_process_keeps_others_out_and_a_dead_one_does_not(tmp_path):
    with tiny.runner(tmp_path):
        assert exit_status(tmp_path, [], "step", {}) == 1
        with pytest.raises(BlockingIOError, match="in use by another run"):
            tiny.runner(tmp_path)
    assert exit_status(tmp_path, [], "step", {1: signal.SIGKILL}) == -signal.SIGKILL
    assert len(tiny.metrics(tiny.train(tmp_path, tiny.NO_LEARNING))) == 3
