"""Whole episodes by id, in numpy: what the episodic buffer keeps."""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from replay.core.fields import Field

NO_EPISODE = -1
Columns = list[np.ndarray]  # For each field, [T, *shape]


class EpisodeStore:
    """The newest `capacity` episodes. Ids rise from 0, and an episode's slot is id mod capacity.

    Callers hold `lock` across calls that must agree with each other.
    """

    def __init__(self, fields: Sequence[Field], capacity: int) -> None:
        self.capacity = capacity
        self.count = 0
        self.lengths = np.zeros(capacity, np.int64)
        self.completed = np.zeros(capacity, np.bool_)
        self.lock = threading.RLock()
        self._empty = [np.empty((0, *field.shape), field.dtype) for field in fields]
        self._columns: dict[int, Columns] = {}  # By slot, with room to grow.

    def __getstate__(self) -> dict[str, Any]:
        used = {slot: [c[: self.lengths[slot]] for c in cs] for slot, cs in self._columns.items()}
        return vars(self) | {"lock": None, "_columns": used}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, lock=threading.RLock())

    def ids(self) -> np.ndarray:
        """The episodes held, oldest first."""
        return np.arange(max(0, self.count - self.capacity), self.count)

    def holds(self, episode: int) -> bool:
        return max(0, self.count - self.capacity) <= episode < self.count

    def require_issued(self, ids: np.ndarray) -> None:
        if ids.dtype.kind not in "iu" or ((ids < NO_EPISODE) | (ids >= self.count)).any():
            raise ValueError(
                f"Episode ids must be -1, or ones that this buffer gave out (below {self.count}); "
                f"got {ids}."
            )

    def begin(self) -> int:
        """Evicts the oldest episode if need be, and returns a new id."""
        slot = self.count % self.capacity
        self._columns.pop(slot, None)
        self.lengths[slot], self.completed[slot] = 0, False
        self.count += 1
        return self.count - 1

    def append(self, episode: int, rows: Columns) -> None:
        """Adds rows to an episode, unless it has been evicted."""
        if not self.holds(episode):
            return
        slot = episode % self.capacity
        columns, start = self._columns.get(slot, self._empty), self.lengths.item(slot)
        stop = start + len(rows[0])
        if stop > len(columns[0]):
            columns = self._columns[slot] = [_grown(c, start, stop + start // 2) for c in columns]
        for column, values in zip(columns, rows, strict=True):
            column[start:stop] = values
        self.lengths[slot] = stop

    def complete(self, episode: int) -> None:
        if self.holds(episode):
            self.completed[episode % self.capacity] = True

    def rows(self, episode: int) -> Columns:
        """Views of a held episode's rows."""
        slot = episode % self.capacity
        return [column[: self.lengths[slot]] for column in self._columns.get(slot, self._empty)]

    def joined(self, parts: Sequence[Columns]) -> Columns:
        """A copy of some runs of rows, one after another."""
        return [np.concatenate(pieces) for pieces in zip(self._empty, *parts, strict=True)]

    def clear(self) -> None:
        """Drops all rows. Ids stay good, so lanes go on with their episodes."""
        self._columns.clear()
        self.lengths[:], self.completed[:] = 0, False


def _grown(column: np.ndarray, used: int, size: int) -> np.ndarray:
    larger = np.empty((size, *column.shape[1:]), column.dtype)
    larger[:used] = column[:used]
    return larger
