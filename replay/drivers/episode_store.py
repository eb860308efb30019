"""Whole episodes by id, in numpy: what the episodic buffer keeps."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from replay.core.fields import Field
from replay.util import forks
from replay.util.interrupts import see_through

NO_EPISODE = -1
Columns = list[np.ndarray]  # For each field, [T, *shape]


class Piece(NamedTuple):
    """Rows for the end of an episode."""

    episode: int
    rows: Columns
    completes: bool


class EpisodeStore:
    """The newest `capacity` episodes. Ids rise from 0, and an episode's slot is id mod capacity.

    Rows are written past an episode's length, where nobody reads. One assignment to the table of
    lengths then commits a whole write. Callers hold `lock` across calls that must agree.
    """

    def __init__(self, fields: Sequence[Field], capacity: int) -> None:
        self.capacity = capacity
        self.lock = forks.new_lock()
        # Each slot's length, and whether it is complete. A last line holds `count`.
        self._table = np.zeros((capacity + 1, 2), np.int64)
        self.lengths = self._table[:-1, 0]
        self.completed = self._table[:-1, 1]
        self.no_rows = [np.empty((0, *field.shape), field.dtype) for field in fields]
        self._columns: dict[int, Columns] = {}  # By id, with room to grow.

    @property
    def count(self) -> int:
        """How many ids have been given out."""
        return self._table.item(-1, 0)

    def ids(self) -> np.ndarray:
        """The episodes held, oldest first."""
        return np.arange(max(0, self.count - self.capacity), self.count)

    def holds(self, episode: int) -> bool:
        """Whether an episode has begun, and has not been evicted."""
        return max(0, self.count - self.capacity) <= episode < self.count

    def require_issued(self, ids: np.ndarray) -> None:
        """Raises for an id that this store cannot have given out."""
        if ids.dtype.kind not in "iu" or ((ids < NO_EPISODE) | (ids >= self.count)).any():
            raise ValueError(
                f"Episode ids must be -1, or ones that this buffer gave out (below {self.count}); "
                f"got {ids}."
            )

    def write(self, pieces: Sequence[Piece], then: Callable[[], object] = lambda: None) -> None:
        """Stores all the pieces and calls `then`, or does neither.

        Ids from `count` on begin new episodes. Pieces of evicted ones are dropped.
        """
        issued = self.count
        count = max([issued, *(piece.episode + 1 for piece in pieces)])
        lines = {episode % self.capacity: [0, 0] for episode in range(issued, count)}
        for episode, rows, completes in pieces:
            if episode >= max(0, count - self.capacity):
                slot = episode % self.capacity
                length, completed = lines.get(slot) or self._table[slot].tolist()
                self._put(episode, length, rows)
                lines[slot] = [length + len(rows[0]), completed or int(completes)]
        lines[self.capacity] = [count, 0]

        def commit() -> None:
            self._table[list(lines)] = list(lines.values())
            for evicted in range(issued - self.capacity, count - self.capacity):
                self._columns.pop(evicted, None)
            then()

        see_through(commit)

    def _put(self, episode: int, start: int, rows: Columns) -> None:
        columns = self._columns.get(episode, self.no_rows)
        stop = start + len(rows[0])
        if stop > len(columns[0]):
            columns = [_grown(column, start, stop + start // 2) for column in columns]
            self._columns[episode] = columns
        for column, values in zip(columns, rows, strict=True):
            column[start:stop] = values

    def rows(self, episode: int) -> Columns:
        """Views of a held episode's rows."""
        length = self.lengths[episode % self.capacity]
        return [column[:length] for column in self._columns.get(episode, self.no_rows)]

    def joined(self, parts: Sequence[Columns]) -> Columns:
        """A copy of some runs of rows, one after another."""
        return [np.concatenate(pieces) for pieces in zip(self.no_rows, *parts, strict=True)]

    def clear(self) -> None:
        """Drops all rows. Ids stay good, so lanes go on with their episodes."""
        self._table[:-1] = 0
        self._columns.clear()

    def snapshot(self) -> list[tuple[int, Columns, bool]]:
        """A copy of each episode, as the plain tuple of a `Piece`."""
        with self.lock:
            return [
                (id_, self.joined([self.rows(id_)]), bool(self.completed[id_ % self.capacity]))
                for id_ in self.ids().tolist()
            ]

    def restore(self, snapshot: Sequence[tuple[int, Columns, bool]]) -> None:
        """Fills a new store."""
        self._table[-1, 0] = snapshot[0][0] if snapshot else 0  # Older ids have been evicted.
        self.write([Piece(*episode) for episode in snapshot])

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only older pickles hold a store, with its episodes by slot."""
        capacity = state["capacity"]
        fields = [Field("", rows.shape[1:], rows.dtype) for rows in state["_empty"]]
        EpisodeStore.__init__(self, fields, capacity)
        slots = {id_: id_ % capacity for id_ in range(state["count"])[-capacity:]}
        self.restore(
            [
                (id_, state["_columns"].get(slot, self.no_rows), state["completed"][slot])
                for id_, slot in slots.items()
            ]
        )


def _grown(column: np.ndarray, used: int, size: int) -> np.ndarray:
    larger = np.empty((size, *column.shape[1:]), column.dtype)
    larger[:used] = column[:used]
    return larger
