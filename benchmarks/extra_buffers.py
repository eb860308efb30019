"""sb3-extra-buffers beside one of our buffers. It compresses each whole stack by itself."""

import functools
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
from sb3_extra_buffers.compressed import CompressedReplayBuffer

from benchmarks import frames
from benchmarks.atari import adder
from benchmarks.harness import race, ratio

HEADER = ["its method", "its bytes a step", "ours", "`sample(32)`, its / ours", "`add`, its / ours"]
METHODS = "rle-jit", "zstd3"
_STACKS = 1000  # It is slow to fill, and the size of a stack does not depend on the others.


def _steps(steps: frames.Steps, stack: int) -> list[tuple[Any, ...]]:
    """Arguments for its `add`, with stacks from all over the steps, channels first."""
    starts = np.linspace(0, len(steps.frames) - stack - 1, _STACKS, dtype=int)
    windows = steps.frames[starts[:, None] + np.arange(stack + 1)]
    if windows.ndim == 5:
        windows = np.moveaxis(windows, -1, 2).copy()
    zero = np.zeros(1)
    shape = 1, -1, *frames.SHAPE
    return [(w[:-1].reshape(shape), w[1:].reshape(shape), zero, zero, zero, [{}]) for w in windows]


def compare(steps: frames.Steps, stack: int, ours: Any) -> Iterator[list[object]]:
    """A row for each of its methods. `ours` is full of these steps."""
    added = _steps(steps, stack)
    our_bytes = f"{ours.nbytes / len(steps.frames):,.0f}"
    for method in METHODS:
        theirs = CompressedReplayBuffer(
            _STACKS,
            gymnasium.spaces.Box(0, 255, added[0][0].shape[1:], np.uint8),
            gymnasium.spaces.Discrete(18),
            "cpu",
            optimize_memory_usage=True,
            handle_timeout_termination=False,
            compression_method=method,
        )
        for step in added:
            theirs.add(*step)
        size = np.mean([sys.getsizeof(record) for record in theirs.observations.flat])
        source = itertools.cycle(added)
        calls = {
            "its sample": functools.partial(theirs.sample, 32),
            "our sample": functools.partial(ours.sample, 32),
            "its add": lambda add=theirs.add, source=source: add(*next(source)),
            "our add": adder(ours, steps),
        }
        times = race(calls, rounds=7, seconds=0.025)
        slower = (ratio(times[f"its {call}"], times[f"our {call}"]) for call in ("sample", "add"))
        yield [method, f"{size:,.0f}", our_bytes, *slower]
