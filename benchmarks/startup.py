"""A new process that imports the package and takes one sample, with the kernels cached."""

import compileall
import subprocess
import sys

import replay
from benchmarks.harness import once, ratio, summary, table

ROUNDS = 9
PROGRAMS = {
    "`import replay`, an add and a sample": """
import numpy, replay
buffer = replay.OutOfGraphReplayBuffer((84, 84), 4, 1000, 32)
buffer.add(numpy.zeros((84, 84), numpy.uint8), 0, 0.0, True)
buffer.sample()
""",
    "`import numba` alone": "import numba",
    "importing Dopamine's buffer alone": "import dopamine.tf.replay_memory.circular_replay_buffer",
}


def seconds(program: str) -> float:
    command = [sys.executable, "-c", program]
    return once(lambda: subprocess.run(command, check=True, capture_output=True))


def main() -> None:
    compileall.compile_dir(replay.__path__[0], quiet=1)  # As pip does, except for a checkout.
    rounds = [[seconds(program) for program in PROGRAMS.values()] for _ in range(1 + ROUNDS)][1:]
    times = [summary(column) for column in zip(*rounds, strict=True)]
    rows = ([name, time, ratio(time, times[0])] for name, time in zip(PROGRAMS, times, strict=True))
    table("From a process's start to its exit", ["program", "time", "relative"], rows)


if __name__ == "__main__":
    main()
