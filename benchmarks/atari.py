"""Buffers of real frames, as the benchmarks set them up."""

import itertools
from collections.abc import Callable
from typing import Any

from benchmarks import frames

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
