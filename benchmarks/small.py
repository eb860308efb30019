"""Small rows, of 17 and 6 floats: the vectorised add, and the effect of capacity."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks import frames
from benchmarks.atari import HORIZON, STACK
from benchmarks.harness import race, ratio, table
from replay import OutOfGraphReplayBuffer, ReplayBuffer

ROWS, BATCH, ENVIRONMENTS = 1_000_000, 256, 64
SMALL = {"observation_dtype": np.float32, "action_shape": (6,), "action_dtype": np.float32}
RANDOM = np.random.default_rng(0)


def steps(count: int) -> tuple[np.ndarray, ...]:
    """Observations, actions, rewards and terminals, in episodes of 1,000 steps."""
    floats = (RANDOM.random((count, *shape), np.float32) for shape in ((17,), (6,), ()))
    return (*floats, np.arange(count) % 1000 == 999)


def assign(buffer: Any, columns: tuple[np.ndarray, ...]) -> Any:
    """Fills one of our buffers or Dopamine's at once."""
    for name, column in zip(("observation", "action", "reward", "terminal"), columns, strict=True):
        buffer._store[name][: len(column)] = column
    buffer.add_count = np.array(len(columns[0]))
    return buffer


def vector_add() -> Iterator[list[object]]:
    buffer = OutOfGraphReplayBuffer((17,), 1, ROWS, BATCH, num_streams=ENVIRONMENTS, **SMALL)
    observations, actions, rewards, terminals = steps(ENVIRONMENTS)
    columns = observations, actions, rewards.astype(np.float64), terminals  # As Gymnasium's are.
    rows = list(zip(observations, actions, rewards.tolist(), terminals.tolist(), strict=True))
    while not buffer.is_full():
        buffer.add_batch(*columns)

    def one_by_one() -> None:
        for stream, row in enumerate(rows):
            buffer.add(*row, stream=stream)

    times = race({"batch": lambda: buffer.add_batch(*columns), "single": one_by_one})
    yield [times["batch"], times["single"], ratio(times["single"], times["batch"])]


def time_limits() -> Iterator[list[object]]:
    """Every step of one buffer follows on from the last, and every step of the other is cut."""
    observations, actions, rewards, never = steps(1024)
    never[:] = False
    calls = {}
    for name, truncated in ("ordinary", never), ("cut", ~never):
        buffer = ReplayBuffer(observations[0], actions[0], ROWS, num_streams=1024)
        step = observations, actions, rewards, observations, never, truncated
        calls[name] = functools.partial(buffer.add_batch, *step)
        for _ in range(ROWS // 1024):
            calls[name]()
    times = race(calls)
    yield [times["ordinary"], times["cut"], ratio(times["cut"], times["ordinary"])]


def capacities() -> Iterator[list[object]]:
    columns = steps(10_000)
    buffers = {
        f"{capacity:,}": assign(OutOfGraphReplayBuffer((17,), 1, capacity, BATCH, **SMALL), columns)
        for capacity in (20_000, 2_000_000, 50_000_000)
    }
    times = race({name: buffer.sample for name, buffer in buffers.items()})
    return ([name, time, ratio(time, times["20,000"])] for name, time in times.items())


def _full_small(rows: int) -> Any:
    return assign(OutOfGraphReplayBuffer((17,), 1, rows, BATCH, **SMALL), steps(rows))


def _full_atari(rows: int) -> Any:
    buffer = OutOfGraphReplayBuffer(frames.SHAPE, STACK, rows, 32, HORIZON)
    for row in frames.classic_rows(rows):
        buffer.add(*row)
    return buffer


def growth() -> Iterator[list[object]]:
    for work, full, sizes in (
        ("small, 32", _full_small, (100_000, 1_000_000, 10_000_000)),
        ("small, 256", _full_small, (100_000, 1_000_000, 10_000_000)),
        ("Atari, 32", _full_atari, (10_000, 100_000, 1_000_000)),
    ):
        batch = int(work.split()[-1])
        times = race({f"{size:,}": functools.partial(full(size).sample, batch) for size in sizes})
        for (fewer, before), (more, after) in itertools.pairwise(times.items()):
            yield [work, f"{fewer} to {more}", before, after, ratio(after, before)]


def main() -> None:
    table("A step of 64 environments", ["`add_batch`", "64 `add`s", "speed-up"], vector_add())
    header = ["ordinary", "all at their time limit", "relative"]
    table("`ReplayBuffer.add_batch` of 1,024 environments", header, time_limits())
    table("Batch 256 from 10,000 small rows", ["capacity", "time", "relative"], capacities())
    header = ["sample", "rows", "before", "after", "relative"]
    table("Ten times the rows, in full buffers", header, growth())


if __name__ == "__main__":
    main()
