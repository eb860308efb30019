"""Blocks of rows, and how a shard appends each once to its writer's stream."""

import collections
from typing import NamedTuple

import numpy as np

from replay.core.engine import Engine
from replay.core.episodes import STEP

CUT = 0  # In place of a row's flags: the episode ends here, and its final observation is lost.
_RETIRED_KEPT = 1024


class Block(NamedTuple):
    """Consecutive rows of one writer."""

    stream: int
    writer: int  # A random number, which tells a writer from the one that it replaces.
    start: int  # How many rows this writer sent before.
    continues: bool  # Whether its first row is in mid-episode.
    columns: list[np.ndarray]
    flags: np.ndarray
    priorities: np.ndarray


class Position(NamedTuple):
    """A stream's writer, and how many of its rows have come."""

    writer: int = 0
    rows: int = 0


class Streams:
    """The writing end of a shard's engine. The caller keeps other threads out."""

    def __init__(self, engine: Engine, positions: list[Position], rows: int) -> None:
        self._engine = engine
        self.positions = positions
        self.rows = rows  # All that were appended, less those that a restart lost.
        self.missed = 0  # Rows that a writer delivered to this shard's predecessor, unreported.
        self._retired: collections.deque[int] = collections.deque(maxlen=_RETIRED_KEPT)
        self._headless: dict[int, list[int]] = {}
        for stream in range(len(positions)):
            self._cut(stream)

    def is_new(self, block: Block) -> bool:
        """Whether the block has yet to be stored. A new writer takes the stream over here."""
        if block.writer in self._retired:
            raise RuntimeError("Another writer has taken over this stream. Use only the newest.")
        position = self.positions[block.stream]
        if block.writer != position.writer:
            self._retired.append(position.writer)
            position = self.positions[block.stream] = Position(block.writer)
            self._cut(block.stream)
        return block.start >= position.rows

    def append(self, block: Block) -> None:
        engine = self._engine
        stream = block.stream
        count = len(block.flags)
        if not engine.overwrite:
            engine.require_room(stream, self._rows_needed(block))
        if gap := block.start - self.positions[stream].rows:
            self.missed += gap
            self._cut(stream)
        if block.continues and engine.padding and not engine.episodes.is_open(stream):
            self._headless[stream] = []
        priorities = block.priorities
        if engine.priorities is not None:
            priorities = engine.priorities.resolve(priorities)
        columns = [_as_rows(column) for column in block.columns]
        for flags, priority, *values in zip(
            block.flags.tolist(), priorities.tolist(), *columns, strict=True
        ):
            if flags == CUT:
                self._cut(stream)
                continue
            engine.add(stream, values, flags, priority)
            if stream in self._headless:
                self._hide_headless_steps(stream)
        self.positions[stream] = Position(block.writer, block.start + count)
        self.rows += count

    def mass(self) -> float:
        """The mass of the steps that may be drawn; without priorities, their number."""
        episodes = self._engine.episodes
        priorities = self._engine.priorities
        edges = self._edges()
        edges = edges[~self._engine.windows.drawable(edges)]
        if priorities is None:
            return episodes.steps - int(np.count_nonzero(episodes.flags[edges] & STEP))
        # Subtracting instead would lose a small mass beside a large one.
        return priorities.masses.find_without(edges, np.empty(0))[1]

    def _edges(self) -> np.ndarray:
        """The slots on either side of each stream's cursor: only there can a step be undrawable."""
        ring = self._engine.ring
        windows = self._engine.windows
        size = ring.stream_capacity
        around = np.arange(-windows.horizon, windows.stack_size - 1)
        firsts = np.arange(ring.num_streams) * size
        return (firsts[:, None] + (ring.counts[:, None] + around) % size).reshape(-1)

    def _rows_needed(self, block: Block) -> int:
        is_open = self._engine.episodes.is_open(block.stream)
        starts = np.append(not is_open, block.flags[:-1] != STEP)
        return int(np.sum((block.flags != CUT) * (1 + self._engine.padding * starts)))

    def _cut(self, stream: int) -> None:
        if self._engine.episodes.is_open(stream):
            self._engine.cut(stream)
            self._clear_priority(self._engine.ring.newest(stream))
        self._headless.pop(stream, None)

    def _hide_headless_steps(self, stream: int) -> None:
        """Makes the first rows after a loss serve only as the history of later ones.

        As steps they would have zeros in their stacks, where the environment showed frames. The
        newest row keeps its flags while the episode goes on, since they are what says so.
        """
        engine = self._engine
        slots = self._headless[stream]
        slots.append(engine.ring.newest(stream))
        is_open = engine.episodes.is_open(stream)
        for slot in slots[:-1] if is_open else slots[: engine.padding]:
            engine.episodes.assign(np.array([slot]), 0)
            self._clear_priority(slot)
        if not is_open or len(slots) > engine.padding:
            del self._headless[stream]

    def _clear_priority(self, slot: int) -> None:
        if self._engine.priorities is not None:
            self._engine.priorities.set(slot, 0.0)


def _as_rows(column: np.ndarray) -> list | np.ndarray:
    """Python's own numbers are the quickest to store."""
    return column.tolist() if column.ndim == 1 and column.dtype.char in "?bhilqBHILQfd" else column
