"""How rows get into the ring: all of a write, or none of it.

Python may raise `KeyboardInterrupt` between any two bytecodes. So Python only copies values into
an *inbox*, which nobody reads. One kernel call then moves them to their slots, and updates the
counters, flags and priorities.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from replay.core.codecs.chunks import release
from replay.core.episodes import (
    FINAL,
    START,
    STEP,
    TERMINAL,
    EpisodeArrays,
    claim_slot,
    clear_episodes,
    goes_on,
    newest_slot,
    set_flags,
)
from replay.core.jit import inlined, kernel
from replay.core.memory import address_of, clear_bytes, copy_bytes, pointer
from replay.core.priorities import PriorityArrays, clear_priorities, set_priority
from replay.core.ring import Ring


class Inbox:
    """Room for `size` lines, each with a stream and a value for some of a ring's columns."""

    def __init__(self, ring: Ring, names: Iterable[str], size: int) -> None:
        self.size = size
        self.streams = np.zeros(size, np.int64)
        self.values: list[np.ndarray] = []
        self.encoders = []  # Call each with the number of lines, before they are stored.
        self._in_use: list[Any] = []  # The table has only their addresses.
        table = []
        for name in names:
            field = ring.fields[name]
            column = ring.columns[name]
            self.values.append(np.zeros((size, *field.shape), field.dtype))
            entries, encode = column.encoder(self.values[-1], self.streams)
            if encode is not None:
                self.encoders.append(encode)
            self._in_use += column, entries
            table.append((*column.place(), address_of(entries), entries.nbytes // size))
        self.table = np.array(table, np.int64).reshape(-1, 4)


def first_lines(arrays: Iterable[np.ndarray]) -> list[tuple[int, Any, Any]]:
    """For each array: its place, and a target and an index that assign to its first line quickest.

    A memoryview stores a number in a third of numpy's time, and a view needs no indexing.
    """
    return [
        (place, array.data, 0)
        if array.ndim == 1 and array.dtype.char in "?bhilqBHILQfd"
        else (place, array[0, ...], ...)
        for place, array in enumerate(arrays)
    ]


@kernel
def store_line(table: np.ndarray, line: int, slot: int) -> None:
    """Copies a line of an inbox to a slot. Line -1 is all zeros."""
    for column in range(len(table)):
        chunks = table[column, 1]
        size = table[column, 3]
        entry = table[column, 0] + slot * size
        if chunks:
            release(chunks, np.int64(pointer(entry, np.uint32)[0]))
        if line < 0:
            clear_bytes(entry, size)
        else:
            copy_bytes(entry, table[column, 2] + line * size, size)


@inlined
def _append(
    episodes: EpisodeArrays,
    priorities: PriorityArrays,
    table: np.ndarray,
    stream: int,
    line: int,
    flags: int,
    priority: float,
) -> None:
    slot = claim_slot(episodes, stream)
    store_line(table, line, slot)
    set_flags(episodes, slot, flags)
    set_priority(priorities, slot, priority)


@kernel
def append_rows(
    episodes: EpisodeArrays,
    priorities: PriorityArrays,
    padding: int,
    table: np.ndarray,
    streams: np.ndarray,
    new_flags: np.ndarray,
    new_priorities: np.ndarray,
    count: int,
) -> None:
    """Appends each of the first `count` lines to its stream. `Engine.add` describes the flags."""
    for line in range(count):
        stream = streams[line]
        flags = int(new_flags[line])
        if flags == FINAL | TERMINAL:
            step = newest_slot(episodes, stream)
            set_flags(episodes, step, episodes.flags[step] | TERMINAL)
            flags = FINAL
        elif flags & (STEP | FINAL) and not flags & START and not goes_on(episodes, stream):
            for _ in range(padding):
                _append(episodes, priorities, table, stream, -1, 0, 0.0)
            flags |= START
        _append(episodes, priorities, table, stream, line, flags, new_priorities[line])


@kernel
def rewrite_rows(table: np.ndarray, slots: np.ndarray) -> None:
    """Copies each line of an inbox to a slot, whose flags stay as they are."""
    for line, slot in enumerate(slots):
        store_line(table, line, slot)


@kernel
def clear_rows(episodes: EpisodeArrays, priorities: PriorityArrays) -> None:
    """Forgets every row, without touching the columns."""
    clear_episodes(episodes)
    clear_priorities(priorities)
