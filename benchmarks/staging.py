"""How much of the gather a staged learner still waits for.

The learner's step is a stand-in for an accelerator: a 2 ms sleep, which frees the GIL.
"""

import time
from typing import Any

from benchmarks import frames
from benchmarks.atari import HORIZON, STACK, filled
from benchmarks.harness import Timing, summary, table
from replay import OutOfGraphReplayBuffer, WrappedReplayBuffer

STEP_SECONDS, BATCH, STEPS, ROUNDS = 0.002, 256, 60, 15


def mean_wait(wrapper: Any) -> float:
    waited = 0.0
    for _ in range(STEPS):
        start = time.perf_counter()
        batch = wrapper.sample(BATCH)
        waited += time.perf_counter() - start
        time.sleep(STEP_SECONDS)
        del batch
    return waited / STEPS


def waits(memory: Any) -> list[Timing]:
    wrappers = [
        WrappedReplayBuffer(
            frames.SHAPE, STACK, staged, update_horizon=HORIZON, wrapped_memory=memory
        )
        for staged in (False, True)
    ]
    rounds = [[mean_wait(wrapper) for wrapper in wrappers] for _ in range(1 + ROUNDS)][1:]
    for wrapper in wrappers:
        wrapper.close()
    return [summary(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    steps, rows = frames.classic_mix(), []
    for storage in ("memory", "compressed"):
        plain, staged = waits(filled(OutOfGraphReplayBuffer, steps, storage=storage))
        rows.append([storage, plain, staged, f"{1 - staged.median / plain.median:.0%}"])
    title = "Wait for a batch of 256 as tensors, around a stand-in step (a 2 ms sleep)"
    table(title, ["storage", "without staging", "with staging", "hidden"], rows)


if __name__ == "__main__":
    main()
