"""A million steps as a prioritized learner takes them: what the process holds along the way."""

import gc
import os
import tempfile
from collections.abc import Iterator

import psutil

from benchmarks import frames
from benchmarks.atari import HORIZON, STACK
from benchmarks.harness import table
from benchmarks.small import RANDOM
from replay import WrappedPrioritizedReplayBuffer

# The frames repeat every 100,000 steps, so the buffer holds the same ones at each report.
STEPS, CAPACITY, SAMPLE_PERIOD, SAVE_PERIOD, REPORT_PERIOD = 1_000_000, 50_000, 4, 25_000, 200_000


def soak(directory: str) -> Iterator[list[object]]:
    process = psutil.Process()
    with WrappedPrioritizedReplayBuffer(
        frames.SHAPE, STACK, True, CAPACITY, update_horizon=HORIZON, storage="compressed"
    ) as buffer:
        for step, row in enumerate(frames.classic_rows(STEPS), 1):
            buffer.add(*row, priority="max")
            if step > 100 and step % SAMPLE_PERIOD == 0:
                buffer.update_priorities(buffer.sample()["keys"], RANDOM.random(32))
            if step % SAVE_PERIOD == 0:
                buffer.save(directory, step // SAVE_PERIOD)
            if step % REPORT_PERIOD == 0:
                gc.collect()
                memory = f"{process.memory_info().rss / 1e6:,.0f} MB"
                held = process.num_threads(), process.num_fds(), len(os.listdir(directory))
                yield [f"{step:,}", memory, *held]


def main() -> None:
    header = ["steps", "resident", "threads", "open files", "checkpoint files"]
    with tempfile.TemporaryDirectory() as directory:
        table("Along a million steps", header, soak(directory))


if __name__ == "__main__":
    main()
