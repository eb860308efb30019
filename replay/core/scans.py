"""Finding where a row's episode starts and ends, and how far into it the row is."""

import numpy as np

from replay.core.episodes import FINAL, START, TERMINAL, UNKNOWN
from replay.core.jit import kernel
from replay.core.memory import pointer
from replay.core.windows import place_of, shift

_EACH_BYTE = 0x0101010101010101


@kernel
def _distance(
    flags: np.ndarray, slot: int, first: int, size: int, way: int, limit: int, wanted: int
) -> int:
    """How many rows on (`way` 1) or back (-1) the nearest with a `wanted` flag is, or else -1.

    The slot itself counts, and so do `limit` more. Episodes are long, so it tests 8 rows at a time
    where they lie side by side.
    """
    distance = 0
    while distance <= limit:
        at = shift(slot, way * distance, first, size)
        low = at if way > 0 else at - 7
        eight = pointer(np.int64(flags.ctypes.data) + low, np.int64)
        if first <= low <= first + size - 8 and not eight[0] & (wanted * _EACH_BYTE):
            distance += 8
        elif flags[at] & wanted:
            return distance
        else:
            distance += 1
    return -1


@kernel
def rows_before(flags: np.ndarray, slot: int, first: int, size: int, limit: int) -> int:
    """How many rows back a row's episode starts, or -1 if not within `limit`."""
    return _distance(flags, slot, first, size, -1, limit, START)


@kernel
def rows_after(flags: np.ndarray, slot: int, first: int, size: int, newer: int) -> int:
    """How many rows on a step's episode has its last observation so far."""
    distance = _distance(flags, slot, first, size, 1, newer, FINAL | TERMINAL)
    if distance < 0:
        return newer
    if distance == newer or not flags[shift(slot, distance, first, size)] & TERMINAL:
        return distance
    return distance + int(flags[shift(slot, distance + 1, first, size)] == FINAL)


@kernel
def plain_steps(flags: np.ndarray, slot: int, first: int, size: int, limit: int) -> int:
    """How many of `limit` rows from a step on come before one that starts or ends an episode."""
    distance = _distance(flags, slot, first, size, 1, limit - 1, START | FINAL | TERMINAL)
    return limit if distance < 0 else min(distance, limit)


@kernel
def number_steps(
    flags: np.ndarray,
    counts: np.ndarray,
    size: int,
    lost_starts: np.ndarray,
    slots: np.ndarray,
    out: np.ndarray,
) -> None:
    """How many rows of its episode came before each of some sorted slots; -1 if that is unknown.

    Each search stops at the slot before, so that all of them together read no row twice.
    """
    for i, slot in enumerate(slots):
        stream, first, older, newer = place_of(counts, size, slot)
        gap = slot - slots[i - 1] if i and slots[i - 1] >= first else size
        out[i] = rows_before(flags, slot, first, size, min(gap, older))
        if out[i] >= 0:
            continue
        if gap <= older:
            out[i] = out[i - 1] + gap if out[i - 1] >= 0 else -1
        elif lost_starts[stream] != UNKNOWN:
            out[i] = counts[stream] - 1 - newer - lost_starts[stream]
