"""Adding and sampling real frames, beside Dopamine and a bare copy of the same rows."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks import frames
from benchmarks.harness import dopamine, race, ratio, table
from replay import OutOfGraphReplayBuffer

STACK, HORIZON = 4, 3


def filled(cls: Any, steps: frames.Steps, **options: Any) -> Any:
    """A full buffer with as many rows as there are steps."""
    buffer = cls(frames.SHAPE, STACK, len(steps.frames), 32, HORIZON, **options)
    for row in steps.rows():
        buffer.add(*row)
    return buffer


def adder(buffer: Any, steps: frames.Steps) -> Callable[[], None]:
    rows, add = itertools.cycle(steps.rows()), buffer.add
    return lambda: add(*next(rows))


def bare_copy(buffer: OutOfGraphReplayBuffer, batch_size: int) -> Callable[[], Any]:
    """Copies the rows of both stacks, already chosen, into an array that exists: no stacking."""
    rows = buffer._store["observation"]
    offsets = np.concatenate([np.arange(1 - STACK, 1), np.arange(1 - STACK, 1) + HORIZON])
    starts = np.array(buffer.sample_index_batch(len(rows) // batch_size // 4 * batch_size))
    grids = itertools.cycle((starts.reshape(-1, batch_size, 1) + offsets) % len(rows))
    out = np.empty((batch_size, len(offsets), *frames.SHAPE), np.uint8)
    return lambda: np.take(rows, next(grids), axis=0, out=out, mode="clip")


def sampling(ours: Any, theirs: Any) -> Iterator[list[object]]:
    for size in (32, 256):
        times = race(
            {
                "sample": lambda size=size: ours.sample(size),
                "tuple": lambda size=size: ours.sample_transition_batch(size),
                "copy": bare_copy(ours, size),
                "dopamine": lambda size=size: theirs.sample_transition_batch(size),
            }
        )
        for name, method in (("sample", "sample"), ("tuple", "sample_transition_batch")):
            time, copy, peer = times[name], times["copy"], times["dopamine"]
            yield [f"`{method}({size})`", time, copy, ratio(time, copy), peer, ratio(peer, time)]


def main() -> None:
    steps = frames.classic_mix()
    ours = filled(OutOfGraphReplayBuffer, steps, max_sample_attempts=10_000)
    theirs = filled(dopamine().OutOfGraphReplayBuffer, steps)
    header = ["call", "time", "bare copy", "time / copy", "Dopamine", "speed-up"]
    table("Sampling Atari frames", header, sampling(ours, theirs))
    times = race({"ours": adder(ours, steps), "dopamine": adder(theirs, steps)})
    row = [times["ours"], times["dopamine"], ratio(times["dopamine"], times["ours"])]
    table("Adding Atari frames", ["`add`", "Dopamine", "speed-up"], [row])


if __name__ == "__main__":
    main()
