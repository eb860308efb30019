"""Choosing the rows whose achieved goals stand in for the desired ones, in hindsight."""

import numpy as np

from replay.core.episodes import FINAL, STEP
from replay.core.jit import kernel
from replay.core.moves import NO_ROW
from replay.core.scans import rows_after, rows_before
from replay.core.windows import place_of, shift

STRATEGIES = ("future", "final", "episode")
_FINAL, _EPISODE = map(STRATEGIES.index, ("final", "episode"))


@kernel
def choose_goals(
    flags: np.ndarray,
    counts: np.ndarray,
    size: int,
    strategy: int,
    share: float,
    fractions: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    slots: np.ndarray,
) -> None:
    """Fills `slots` `[2, B, 1 + n]` for the windows that are relabelled; the rest is `NO_ROW`.

    The first plane has the goal's row, and then the row that each step of the window led to. The
    second has those steps themselves, from column 1 on. `fractions` `[B, 2]` are random.
    """
    for i in range(len(starts)):
        for column in range(slots.shape[2]):
            slots[0, i, column] = slots[1, i, column] = NO_ROW
        if fractions[i, 0] >= share:
            continue
        slot = np.int64(starts[i])
        _, first, older, newer = place_of(counts, size, slot)
        last = rows_after(flags, slot, first, size, newer)
        if last < lengths[i]:  # Where its terminal step led is not stored, so no reward follows.
            continue
        earliest = last if strategy == _FINAL else 1
        if strategy == _EPISODE:  # Any row that a step led to, and that is still held.
            before = rows_before(flags, slot, first, size, older)
            earliest = -older if before < 0 else 1 - before
        on = earliest + np.int64(fractions[i, 1] * (last - earliest + 1))
        if not flags[shift(slot, on, first, size)] & (STEP | FINAL):  # Padding, with no start.
            on = last
        slots[0, i, 0] = shift(slot, on, first, size)
        for step in range(lengths[i]):
            slots[0, i, 1 + step] = shift(slot, step + 1, first, size)
            slots[1, i, 1 + step] = shift(slot, step, first, size)
