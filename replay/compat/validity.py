"""Dopamine's rule for which slots may be sampled, behind `is_valid_transition` and the tuple.

It is stricter than the engine's, because the tuple has no discount: it leaves out the newest
`update_horizon` rows, the oldest `stack_size`, and every window that a time limit shortens.
"""

from collections.abc import Iterator

import numpy as np

from replay.core.engine import Engine
from replay.core.episodes import FINAL, STEP, TERMINAL
from replay.core.jit import kernel


def modulo_range(start: int, length: int, modulo: int) -> Iterator[int]:
    """`length` consecutive indices from `start`, wrapped at `modulo`."""
    return (index % modulo for index in range(start, start + length))


def invalid_range(
    cursor: int, replay_capacity: int, stack_size: int, update_horizon: int
) -> np.ndarray:
    """The slots too close to the cursor to be sampled: `cursor - n` to `cursor + K - 1`."""
    assert cursor < replay_capacity
    return np.arange(cursor - update_horizon, cursor + stack_size) % replay_capacity


def strictly_valid(engine: Engine, slots: np.ndarray) -> np.ndarray:
    """Which slots the tuple may start from."""
    windows = engine.windows
    result = np.empty(len(slots), np.bool_)
    _strictly_valid(*windows.rows, windows.stack_size, windows.horizon, slots, result)
    return result


@kernel
def _strictly_valid(
    flags: np.ndarray,
    counts: np.ndarray,
    size: int,
    stack: int,
    horizon: int,
    slots: np.ndarray,
    out: np.ndarray,
) -> None:
    for i, slot in enumerate(slots):
        out[i] = False
        if not 0 <= slot < size * len(counts) or not flags[slot] & STEP:
            continue
        first = slot // size * size
        count = counts[slot // size]
        newer = (count - 1 - slot) % size
        # `invalid_range` reaches one row further than a stack does, also before the ring wraps.
        if newer < horizon or newer >= min(count + 1, size) - stack:
            continue
        seen = 0
        for step in range(1, stack):
            seen |= flags[first + (slot - step) % size] & (TERMINAL | FINAL)
        for step in range(1, horizon):
            seen |= flags[first + (slot + step) % size] & FINAL
        out[i] = seen == 0
