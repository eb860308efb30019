"""Working out the engine's flags from what Dopamine keeps: terminals, cuts and padding rows.

Needed for Dopamine's checkpoints, and for callers that assign `_store` or `add_count`.
"""

import functools
from collections.abc import Callable

import numpy as np

from replay.core.engine import Engine
from replay.core.episodes import FINAL, START, STEP, TERMINAL, UNKNOWN
from replay.core.ring import Ring

_BYTES_AT_ONCE = 1 << 24


def rebuild_flags(engine: Engine, cuts: np.ndarray, padding: int) -> None:
    """Sets every flag. `cuts` are slots at which an episode ended, terminal or not."""
    ring = engine.ring
    flags = np.zeros(ring.capacity, np.uint8)
    is_cut = np.zeros(ring.capacity, np.uint8)
    is_cut[cuts[(cuts >= 0) & (cuts < ring.capacity)]] = FINAL
    for stream, used in enumerate(ring.written()):
        rows = slice(used.start, used.stop)
        count = ring.counts.item(stream)
        oldest = count % ring.stream_capacity if count > len(used) else 0
        are_blank = functools.partial(_are_blank, ring, used, oldest)
        ends = end_flags(ring.columns["terminal"].rows[rows], is_cut[rows])
        wrapped = count + ring.key_offsets[stream] > len(used)  # Perhaps in a smaller ring.
        ordered = derive_flags(np.roll(ends, -oldest), padding, wrapped, are_blank)
        flags[rows] = np.roll(ordered, oldest)
    changed = np.flatnonzero(flags != engine.episodes.flags)
    engine.episodes.assign(changed, flags[changed])
    engine.episodes.lost_starts[:] = UNKNOWN


def end_flags(terminals: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """`STEP | TERMINAL` where a row is terminal, and elsewhere `cuts`, which is `FINAL` or 0."""
    return np.where(terminals.astype(bool), np.uint8(STEP | TERMINAL), cuts)


def derive_flags(
    ends: np.ndarray, padding: int, wrapped: bool, are_blank: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """The flags of one stream, oldest row first.

    `ends` comes from `end_flags`. The rows after an end are padding only if they are all blank:
    data that a caller filled in may have none.
    """
    flags = np.where(ends, ends, np.uint8(STEP))
    starts = np.flatnonzero(ends) + 1
    if not wrapped:
        starts = np.append(0, starts)
    places = np.minimum(starts[:, None] + np.arange(padding), len(flags) - 1)  # [E, padding]
    places = places[starts < len(flags)]
    starts = starts[starts < len(flags)]
    padded = ((ends[places] == 0) & are_blank(places)).all(axis=1)
    flags[places[padded]] = 0
    starts = starts + padding * padded
    flags[starts[starts < len(flags)]] |= START
    if wrapped:  # The ring may have overwritten an episode's end but not all the padding after it.
        oldest = np.arange(min(padding, len(flags)))
        flags[oldest[np.logical_and.accumulate((ends[oldest] == 0) & are_blank(oldest))]] = 0
    return flags


def _are_blank(ring: Ring, used: range, oldest: int, places: np.ndarray) -> np.ndarray:
    """Which of a stream's rows, counted from its `oldest`, are zero in every column."""
    slots = used.start + (places + oldest) % max(1, len(used))
    flat = slots.reshape(-1)
    blank = np.ones(len(flat), bool)
    for name, field in ring.fields.items():
        step = max(1, _BYTES_AT_ONCE // max(1, field.nbytes))
        for start in range(0, len(flat), step):
            rows = ring.columns[name].rows[flat[start : start + step]]
            blank[start : start + step] &= ~rows.reshape(len(rows), -1).view(np.uint8).any(axis=1)
    return blank.reshape(slots.shape)
