"""The state that Dopamine shows and lets callers assign, as views of the engine.

batch_rl assigns `_store[name]` and `add_count`; tensor2tensor reads `_store`. Assignments come in
any order, so the flags are rebuilt only when the buffer is next used.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from replay.buffer.base import Buffer
from replay.compat.padding import rebuild_flags
from replay.compat.validity import invalid_range
from replay.compat.views import Store, WatchedSet
from replay.core.episodes import FINAL
from replay.util import nest
from replay.util.checks import whole_number


class DopamineState(Buffer):
    """Counters, columns and episode ends under Dopamine's names."""

    _misfits: dict[str, np.ndarray]  # Columns of the wrong shape, from a lenient `load`.
    _cuts: np.ndarray | None = None  # While unsettled: the slots at which episodes end.
    # Each with the engine's clock at the time; they hold until it moves.
    _assigned_invalid_range: tuple[int, Any] = (-1, None)
    _known_ends: tuple[int, Any] = (-1, None)

    @property
    def _store(self) -> Store:
        return Store(self._engine, self._misfits, self._unsettle)

    @_store.setter
    def _store(self, columns: Any) -> None:
        self._store.update(columns)

    @property
    def add_count(self) -> np.ndarray:
        """The rows ever written, padding included, as a 0-d array."""
        return np.array(sum(self._engine.ring.counts.tolist()), np.int64)

    @add_count.setter
    def add_count(self, count: Any) -> None:
        self._require_one_stream("Assigning add_count")
        count = whole_number("add_count", np.asarray(count).item(), 0)
        with self._engine.lock:
            self._unsettle()
            self._engine.ring.counts[0] = count

    @property
    def invalid_range(self) -> np.ndarray:
        """The slots around the cursor that cannot be sampled."""
        self._require_one_stream("invalid_range")
        clock, assigned = self._assigned_invalid_range
        episodes = self._engine.episodes
        if clock == self._engine.clock:
            return assigned
        if self.is_empty():
            return np.zeros(episodes.stack_size)
        capacity = self._engine.ring.capacity
        return invalid_range(self.cursor(), capacity, episodes.stack_size, episodes.horizon)

    @invalid_range.setter
    def invalid_range(self, slots: Any) -> None:
        self._require_one_stream("invalid_range")
        self._assigned_invalid_range = self._engine.clock, np.asarray(slots)

    @property
    def episode_end_indices(self) -> set[int]:
        """The slots at which an episode ended, by a terminal or a time limit."""
        with self._engine.lock:
            if self._known_ends[0] != self._engine.clock:
                ends = WatchedSet(self._end_slots().tolist(), self._assign_ends)
                self._known_ends = self._engine.clock, ends
            return self._known_ends[1]

    @episode_end_indices.setter
    def episode_end_indices(self, slots: Iterable[int]) -> None:
        self._assign_ends(slots)

    @property
    def _episode_end_indices(self) -> set[int]:
        return self.episode_end_indices

    def _assign_ends(self, slots: Iterable[int]) -> None:
        cuts = np.array([whole_number("An episode end", slot, 0) for slot in slots], np.int64)
        with self._engine.lock:
            self._unsettle()
            self._cuts = cuts

    def _end_slots(self) -> np.ndarray:
        ring = self._engine.ring
        terminals = ring.columns["terminal"].rows
        ends = [np.flatnonzero(terminals[s.start : s.stop]) + s.start for s in ring.written()]
        return np.unique(np.concatenate([self._cut_slots(), *ends]))

    def _cut_slots(self) -> np.ndarray:
        if self._cuts is not None:
            return self._cuts
        return np.flatnonzero(self._engine.episodes.flags & FINAL)

    def _unsettle(self) -> None:
        with self._engine.lock:
            clock, assigned = self._assigned_invalid_range
            in_force = clock == self._engine.clock
            self._engine.prepare_to_edit()
            if in_force:
                self._assigned_invalid_range = self._engine.clock, assigned
            self._cuts, self._unsettled = self._cut_slots(), True

    def _settle(self) -> None:
        with self._engine.lock:
            for name, rows in self._misfits.items():
                if rows.shape[1:] != (shape := self._engine.ring.fields[name].shape):
                    raise ValueError(
                        f"The loaded checkpoint does not fit this buffer: its {name} has shape "
                        f"{rows.shape}, but rows here have shape {shape}."
                    )
            if self._misfits:
                raise ValueError(f"The loaded {', '.join(self._misfits)} does not fit this buffer.")
            if self._cuts is not None:
                rebuild_flags(self._engine, self._cuts, self._engine.padding)
            self._cuts, self._unsettled = None, False

    def _require_one_stream(self, what: str) -> None:
        if self.num_streams != 1:
            raise ValueError(f"{what} needs a single stream; this buffer has {self.num_streams}.")

    def is_empty(self) -> bool:
        """Whether nothing has been added."""
        return not self._engine.ring.counts.any()

    def is_full(self) -> bool:
        """Whether every slot of every stream has been written."""
        ring = self._engine.ring
        return bool(ring.counts.min() >= ring.stream_capacity)

    def cursor(self) -> int:
        """The slot that the next row goes to."""
        self._require_one_stream("cursor()")
        return self._engine.ring.counts.item(0) % self._engine.ring.capacity

    def get_range(self, array: Any, start_index: int, end_index: int) -> np.ndarray:
        """Rows `start_index` to `end_index - 1` of any array, wrapping as the ring does."""
        ring = self._engine.ring
        assert end_index > start_index, "end_index must be larger than start_index"
        assert end_index >= 0
        assert start_index < ring.capacity
        size = ring.stream_capacity
        stream = min(max(end_index - 1, 0) // size, ring.num_streams - 1)
        first, count = stream * size, ring.counts.item(stream)
        assert count >= size or end_index - first <= count, (
            f"Index {start_index} has not been added."
        )
        if first <= start_index and end_index <= first + size:
            return array[start_index:end_index]
        return array[first + np.arange(start_index, end_index) % size]

    def get_observation_stack(self, index: int) -> Any:
        """The stack of frames that ends at a slot, oldest first, as a batch would hold it."""
        axis = 0 if self._schema.recipe.stack_first else -1
        stacks = []
        for leaf in self._schema.leaves:
            frames = self._rows_up_to(leaf.field.name, index, leaf.stack or 1)
            stacks.append((leaf.path, np.moveaxis(frames, 0, axis) if leaf.stack else frames[0]))
        return nest.from_paths(stacks)

    def get_terminal_stack(self, index: int) -> np.ndarray:
        """The terminal flags of the stack that ends at a slot."""
        return self._rows_up_to("terminal", index, self._schema.stack_size)

    def _rows_up_to(self, name: str, index: int, count: int) -> np.ndarray:
        return self.get_range(self._store[name], int(index) - count + 1, int(index) + 1)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_known_ends": (-1, None)}
