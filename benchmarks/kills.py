"""Kills runs at random moments, and checks that each ends as an unbroken one does.

The runs have 4 environments, and checkpoint in the background as often as they can. A moment is
drawn in the process's own CPU time, so that the machine's load does not matter.
"""

import collections
import contextlib
import io
import logging
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import agents.factories
from agents.runs import archive, layout
from agents.runs.directory import RunDirectory
from benchmarks.harness import table
from replay import OutOfGraphPrioritizedReplayBuffer, OutOfGraphReplayBuffer

KILLS = 200
LONGEST_PLAY = 0.6  # CPU seconds from a process's first episode to its death.
EARLY_SHARE = 0.1  # Of the kills, which come while the process starts and resumes.

SHARED = """
Runner.num_envs = 4
Runner.num_iterations = 4
Runner.training_steps = 1200
Runner.evaluation_steps = 300
DQNAgent.jit_compile = False
DQNAgent.min_replay_history = 100
DQNAgent.stack_size = 2
DenseNetwork.scale = None
DenseNetwork.hidden_sizes = (16,)
{buffer}.replay_capacity = 2000
{buffer}.batch_size = 16
"""
KINDS = {
    "DQN, with a log of every step": (
        "dqn_cartpole",
        SHARED.format(buffer="WrappedReplayBuffer") + "Runner.log_shard_size = 1000",
    ),
    "noisy Rainbow, compressed, in 2 worker processes": (
        "rainbow_cartpole",
        SHARED.format(buffer="WrappedPrioritizedReplayBuffer")
        + "WrappedPrioritizedReplayBuffer.storage = 'compressed'\n"
        + "DQNAgent.noisy = True\nRunner.env_processes = 2",
    ),
}

# Forking from a process that has done the imports saves seconds at each start.
_CONTEXT = multiprocessing.get_context("fork")


class _Announcer:
    def __init__(self, playing: Any) -> None:
        self._playing = playing

    def on_episode(self, metrics: dict[str, Any]) -> None:
        self._playing.value = True


def _train(directory: Path, kind: str, bindings: list[str], playing: Any) -> None:
    logging.disable(logging.WARNING)
    config, shared = KINDS[kind]
    agents.load_gin_configs([config], [shared, *bindings])
    with contextlib.redirect_stdout(io.StringIO()):
        callbacks = [_Announcer(playing)]
        agents.Runner(directory, agents.create_agent, callbacks=callbacks).run_experiment()


def attempt(directory: Path, kind: str, bindings: list[str], rng: random.Random | None) -> bool:
    """Runs the command once, and returns whether it was killed. Without `rng` it is not."""
    playing = _CONTEXT.RawValue("b", False)
    process = _CONTEXT.Process(target=_train, args=(directory, kind, bindings, playing))
    process.start()
    if rng is not None:
        watched = psutil.Process(process.pid)
        is_early = rng.random() < EARLY_SHARE
        while process.is_alive() and not (is_early or playing.value):
            time.sleep(0.01)
        deadline = None
        while process.is_alive():
            used = sum(watched.cpu_times()[:2])
            deadline = deadline or used + rng.uniform(0, LONGEST_PLAY)
            if used >= deadline:
                process.kill()
            time.sleep(rng.uniform(0, 0.01))
    process.join()
    if process.exitcode not in (0, -9):
        sys.exit(f"The run in {directory} failed with status {process.exitcode}.")
    return process.exitcode != 0


def outcome(directory: Path) -> Any:
    """Returns the last weights and optimizer state, and every episode's return."""
    last = RunDirectory(directory).checkpoints()[-1]
    returns = [(i.train.returns, i.eval.returns) for i in last.read_marker().progress.finished]
    return archive.read(last.directory / layout.weights_name(last.number)), returns


def check(root: Path, kind: str, seed: int) -> collections.Counter[str]:
    """Kills one run until it ends, and compares it with one that saved only after iterations."""
    rng, counts = random.Random(seed), collections.Counter(runs=1)
    unbroken, killed = root / f"unbroken{seed}", root / f"killed{seed}"
    seeded = [f"Runner.seed = {seed}"]
    attempt(unbroken, kind, seeded, None)
    while attempt(killed, kind, [*seeded, "Runner.checkpoint_seconds = 0.05"], rng):
        counts["kills"] += 1
        counts["in a save"] += not all(c.is_complete for c in RunDirectory(killed).checkpoints())
    np.testing.assert_equal(outcome(killed), outcome(unbroken), err_msg=f"{kind}, seed {seed}")
    print(f"Seed {seed} ended the same after {counts['kills']} kills.", file=sys.stderr)
    return counts


def _load_kernels(directory: str) -> None:
    """Has numba load most of its code here, once, and not in every child."""
    for cls, extra in (OutOfGraphReplayBuffer, ()), (OutOfGraphPrioritizedReplayBuffer, (1.0,)):
        buffer = cls((4,), 2, 100, 2, observation_dtype=np.float32)
        for _ in range(20):
            buffer.add(np.zeros(4, np.float32), 0, 0.0, False, *extra)
        buffer.sample()
        buffer.save(directory, 0)
        buffer.load(directory, 0)


def main() -> None:
    os.environ.update(TF_NUM_INTRAOP_THREADS="1", TF_NUM_INTEROP_THREADS="1")
    totals: dict[str, collections.Counter[str]] = {kind: collections.Counter() for kind in KINDS}
    with tempfile.TemporaryDirectory() as root:
        _load_kernels(root)
        seed = 0
        for kind, counts in totals.items():
            while counts["kills"] < KILLS / len(KINDS):
                counts += check(Path(root), kind, seed)
                seed += 1
    rows = [[kind, n["kills"], n["in a save"], n["runs"]] for kind, n in totals.items()]
    header = ["run", "kills", "that left an unfinished checkpoint", "runs, all ending the same"]
    table("SIGKILL at random moments", header, rows)


if __name__ == "__main__":
    main()
