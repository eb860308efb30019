"""How much of the gather a staged learner still waits for, and what staging costs without one.

The learner's step is a stand-in for an accelerator: a sleep, which frees the GIL.
"""

import functools
import time
from collections.abc import Iterator
from typing import Any

from benchmarks import frames, small
from benchmarks.atari import filled
from benchmarks.harness import race, ratio, summary, table
from replay import OutOfGraphReplayBuffer, WrappedReplayBuffer

STEP_SECONDS, BATCH, STEPS, ROUNDS = 0.004, 256, 30, 15


def mean_wait(wrapper: Any) -> float:
    waited = 0.0
    for _ in range(STEPS):
        start = time.perf_counter()
        batch = wrapper.sample(BATCH)
        waited += time.perf_counter() - start
        time.sleep(STEP_SECONDS)
        del batch
    return waited / STEPS


def wrappers_of(memory: Any) -> list[Any]:
    return [WrappedReplayBuffer(wrapped_memory=memory, use_staging=on) for on in (False, True)]


def hidden(memories: dict[str, Any]) -> Iterator[list[object]]:
    for storage, memory in memories.items():
        wrappers = wrappers_of(memory)
        rounds = [[mean_wait(wrapper) for wrapper in wrappers] for _ in range(1 + ROUNDS)][1:]
        plain, staged = (summary(times) for times in zip(*rounds, strict=True))
        yield [storage, plain, staged, f"{1 - staged.median / plain.median:.0%}"]


def overhead(atari: Any) -> Iterator[list[object]]:
    rows = OutOfGraphReplayBuffer((17,), 1, small.ROWS, BATCH, **small.SMALL)
    small.assign(rows, small.steps(small.ROWS))
    for work, memory, size in ("Atari", atari, 32), ("small", rows, 32), ("small", rows, 256):
        plain, staged = (functools.partial(each.sample, size) for each in wrappers_of(memory))
        times = race({"plain": plain, "staged": staged})
        yield [f"{work}, {size}", *times.values(), ratio(times["staged"], times["plain"])]


def main() -> None:
    steps = frames.classic_mix()
    kinds = "memory", "compressed"
    memories = {kind: filled(OutOfGraphReplayBuffer, steps, storage=kind) for kind in kinds}
    title = "Wait for a batch of 256 as tensors, around a stand-in step (a 4 ms sleep)"
    table(title, ["storage", "without staging", "with staging", "hidden"], hidden(memories))
    header = ["work", "without staging", "with staging", "relative"]
    table("Tensors back to back, so that nothing overlaps", header, overhead(memories["memory"]))


if __name__ == "__main__":
    main()
