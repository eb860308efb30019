"""Two actor processes add real frames as fast as they can, while the learner samples as fast."""

import functools
import itertools
import multiprocessing
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import cpprb
import numpy as np

from benchmarks import frames
from benchmarks.frames import STACK
from benchmarks.harness import rate, table
from replay import ReplayBuffer

GAMES, CAPACITY, STEPS, BATCH = ("Breakout", "Seaquest"), 20_000, 2_000, 32
ROUNDS, SECONDS, TIME_TO_START = 5, 1.0, 0.25
FORK = multiprocessing.get_context("fork")


class Rates(NamedTuple):
    """A round's rows and batches a second."""

    rows: float
    batches: float


@functools.cache
def transitions(game: str, stacked: bool) -> list[tuple[Any, ...]]:
    """The arguments of `ReplayBuffer.add`, for some steps that end with a terminal."""
    steps = frames.recording(game, 25_000)
    seen = steps.frames[: STEPS + STACK].copy()
    states = [seen[at : at + STACK] if stacked else seen[at] for at in range(STEPS + 1)]
    ends = [*steps.terminals[: STEPS - 1].tolist(), True]
    columns = states, steps.actions.tolist(), steps.rewards.tolist(), states[1:], ends
    return [(*step, False) for step in zip(*columns, strict=False)]


def act(add: Callable[..., Any], flush: Callable[[], Any], steps: list[Any], start: float) -> int:
    """Adds for `SECONDS` from `start` on, and returns how many steps, once they are all stored."""
    source = itertools.cycle(steps)
    count = 0
    time.sleep(max(0, start - time.monotonic()))
    while time.monotonic() < start + SECONDS:
        for step in itertools.islice(source, 50):
            add(*step)
        count += 50
    flush()
    return count


def learn(buffer: Any, start: float, results: Callable[[], list[int]]) -> Rates:
    """Samples while the actors add. Their rate counts the time until the last step is stored."""
    batches = 0
    time.sleep(max(0, start - time.monotonic()))
    while time.monotonic() < start + SECONDS:
        buffer.sample(BATCH)
        batches += 1
    rows = sum(results())
    return Rates(rows / (time.monotonic() - start), batches / SECONDS)


def forked_round(buffer: Any, actors: list[tuple[Any, ...]]) -> Rates:
    counts = FORK.SimpleQueue()
    start = time.monotonic() + TIME_TO_START
    processes = [
        FORK.Process(target=lambda actor=actor: counts.put(act(*actor, start))) for actor in actors
    ]
    for process in processes:
        process.start()
    rates = learn(buffer, start, lambda: [counts.get() for _ in processes])
    for process in processes:
        process.join()
    return rates


def ours(stacked: bool, storage: str = "memory") -> Callable[[], Rates]:
    games = [transitions(game, stacked) for game in GAMES]
    stacking = {"stack_size": STACK, "stack_axis": 0, "stacked": stacked}
    buffer = ReplayBuffer(games[0][0][0], 0, CAPACITY, num_streams=2, storage=storage, **stacking)
    writers = [buffer.writer(stream) for stream in range(2)]
    buffer.add(*games[0][-1])
    actors = [(each.add, each.flush, steps) for each, steps in zip(writers, games, strict=True)]
    return functools.partial(forked_round, buffer, actors)


def cpprbs(stacked: bool) -> Callable[[], Rates]:
    games = [transitions(game, stacked) for game in GAMES]
    state = {"shape": games[0][0][0].shape, "dtype": np.uint8}
    fields = {"obs": state, "act": {"dtype": np.int64}, "rew": {}, "next_obs": state, "done": {}}
    buffer = cpprb.MPReplayBuffer(CAPACITY, fields, ctx=FORK)

    def add(now: Any, action: int, reward: float, after: Any, done: bool, _: bool) -> None:
        buffer.add(obs=now, act=action, rew=reward, next_obs=after, done=done)

    add(*games[0][-1])
    return functools.partial(forked_round, buffer, [(add, lambda: None, steps) for steps in games])


def main() -> None:
    rivals = {
        ("frames", "`writer`"): ours(False),
        ("frames", "`writer`, compressed"): ours(False, "compressed"),
        ("frames", "cpprb"): cpprbs(False),
        ("stacks", "`writer`"): ours(True),
        ("stacks", "cpprb"): cpprbs(True),
    }
    turns = [{name: run() for name, run in rivals.items()} for _ in range(1 + ROUNDS)]
    rounds = {name: [turn[name] for turn in turns] for name in rivals}
    # The first round compiles kernels and touches the pages.
    rows = {name: [each.rows for each in rates[1:]] for name, rates in rounds.items()}
    batches = {name: [each.batches for each in rates[1:]] for name, rates in rounds.items()}

    def lead(name: tuple[str, str]) -> str:
        return (
            f"{statistics.median(rows[name[0], '`writer`']) / statistics.median(rows[name]):.1f}x"
        )

    table(
        "Two actors and a learner",
        ["actors add", "through", "rows a second", "`writer` / this", "batches a second"],
        (
            [*name, rate(rows[name]), lead(name), rate(batches[name])]
            for name in sorted(rounds, key=lambda name: name[0])
        ),
    )


if __name__ == "__main__":
    main()
