"""Observations of 17 floats: priorities, the vectorised add, and the effect of capacity."""

from collections.abc import Iterator
from typing import Any

import cpprb
import numpy as np

from benchmarks.harness import dopamine, race, ratio, table
from replay import OutOfGraphPrioritizedReplayBuffer, OutOfGraphReplayBuffer

ROWS, BATCH, ENVIRONMENTS, ALPHA = 1_000_000, 256, 64, 0.6
SMALL = {"observation_dtype": np.float32, "action_shape": (6,), "action_dtype": np.float32}
CPPRB_FIELDS = {"obs": {"shape": 17}, "act": {"shape": 6}, "rew": {}, "done": {}}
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


def prioritized() -> Iterator[list[object]]:
    columns, priorities = steps(ROWS), RANDOM.random(ROWS) + 0.01
    ours = OutOfGraphPrioritizedReplayBuffer((17,), 1, ROWS, BATCH, alpha=ALPHA, **SMALL)
    assign(ours, columns).set_priority(np.arange(ROWS, dtype=np.int32), priorities)
    cls = dopamine("prioritized_replay_buffer").OutOfGraphPrioritizedReplayBuffer
    theirs = assign(cls((17,), 1, ROWS, BATCH, **SMALL), columns)
    for level, values in zip(theirs.sum_tree.nodes, ours.sum_tree.nodes, strict=True):
        level[:] = values
    fields = CPPRB_FIELDS | {"next_obs": {"shape": 17}}
    peer = cpprb.PrioritizedReplayBuffer(ROWS, fields, alpha=ALPHA)
    named = dict(zip(CPPRB_FIELDS, columns, strict=True))
    peer.add(**named, next_obs=columns[0], priorities=priorities)
    new = priorities[:BATCH].astype(np.float32)
    times = race(
        {
            "staged-replay": lambda: ours.update_priorities(ours.sample()["keys"], new),
            "cpprb": lambda: peer.update_priorities(peer.sample(BATCH)["indexes"], new),
            "Dopamine": lambda: theirs.set_priority(theirs.sample_transition_batch()[7], new),
        }
    )
    return ([name, time, ratio(time, times["staged-replay"])] for name, time in times.items())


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


def capacities() -> Iterator[list[object]]:
    columns = steps(10_000)
    buffers = {
        f"{capacity:,}": assign(OutOfGraphReplayBuffer((17,), 1, capacity, BATCH, **SMALL), columns)
        for capacity in (20_000, 2_000_000, 50_000_000)
    }
    times = race({name: buffer.sample for name, buffer in buffers.items()})
    return ([name, time, ratio(time, times["20,000"])] for name, time in times.items())


def main() -> None:
    title = "Prioritized sample and update: batch 256 of 1,000,000"
    table(title, ["buffer", "time", "relative"], prioritized())
    table("A step of 64 environments", ["`add_batch`", "64 `add`s", "speed-up"], vector_add())
    table("Batch 256 from 10,000 rows", ["capacity", "time", "relative"], capacities())


if __name__ == "__main__":
    main()
