"""A million frames: the whole process's resident memory while filling, saving and loading.

Each row is measured in a new process that does not import TensorFlow. Plain storage needs 7.5 GB.
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from benchmarks import frames
from benchmarks.atari import HORIZON, STACK
from benchmarks.checkpoints import megabytes
from benchmarks.harness import peak_memory, table
from replay import OutOfGraphReplayBuffer

CAPACITY = 1_000_000


def _buffer(storage: str) -> OutOfGraphReplayBuffer:
    return OutOfGraphReplayBuffer(frames.SHAPE, STACK, CAPACITY, 32, HORIZON, storage=storage)


def _row(storage: str, what: str, buffer: Any, run: Any) -> list[str]:
    seconds, peak = peak_memory(run)
    return [
        storage,
        what,
        f"{seconds:.1f} s",
        f"{buffer.nbytes / 1e6:,.0f} MB",
        f"{peak / 1e6:,.0f} MB",
    ]


def _fill_and_save(storage: str, laps: int, directory: str) -> list[list[str]]:
    buffer = _buffer(storage)

    def fill() -> None:
        for row in frames.classic_rows(laps * CAPACITY):
            buffer.add(*row)
        buffer.sample()

    rows = [_row(storage, f"add {laps * CAPACITY:,} frames", buffer, fill)]
    rows.append(_row(storage, "save", buffer, lambda: buffer.save(directory, 0)))
    rows[-1][1] += f" ({megabytes(directory)} of files)"
    rows.append(_row(storage, "load over itself", buffer, lambda: buffer.load(directory, 0)))
    return rows


def _load(storage: str, directory: str) -> list[list[str]]:
    buffer = _buffer(storage)
    return [_row(storage, "load in a new process", buffer, lambda: buffer.load(directory, 0))]


def main() -> None:
    rows, context = [], multiprocessing.get_context("spawn")
    for storage, laps in (("memory", 1), ("compressed", 2)):
        pool = ProcessPoolExecutor(1, context, max_tasks_per_child=1)
        with tempfile.TemporaryDirectory() as directory, pool:
            rows += pool.submit(_fill_and_save, storage, laps, directory).result()
            rows += pool.submit(_load, storage, directory).result()
    table("A million frames", ["storage", "work", "time", "`nbytes`", "peak resident"], rows)


if __name__ == "__main__":
    main()
