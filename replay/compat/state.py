"""The state that Dopamine shows and lets callers assign, as views of the engine.

batch_rl assigns `_store[name]` and `add_count`; tensor2tensor reads `_store`. Assignments come in
any order, so the flags are rebuilt only when the buffer is next used.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from replay.checkpoint.dopamine_flags import rebuild_flags
from replay.compat.validity import invalid_range, strictly_valid
from replay.compat.views import StoreView, WatchedSet
from replay.core.engine import Engine
from replay.core.episodes import FINAL
from replay.util.checks import whole_number

_SLOTS_AT_ONCE = 1 << 18


class AssignableState:
    """Counters, columns and episode ends. Call `settle` before using the engine.

    `has_zero_padding` says whether padding rows can be told by their zeros, as rebuilding needs.
    """

    def __init__(self, engine: Engine, has_zero_padding: bool) -> None:
        self.unsettled = False
        self.wrong_columns: dict[str, np.ndarray] = {}  # Of another shape, from a lenient `load`.
        self._engine = engine
        self._has_zero_padding = has_zero_padding
        self._cuts = np.empty(0, np.int64)  # While unsettled: the slots at which episodes end.
        # Each with the engine's clock at the time; they hold until it moves.
        self._assigned_range: tuple[int, Any] = -1, None
        self._known_ends: tuple[int, Any] = -1, None

    def store(self) -> StoreView:
        """The columns by name."""
        return StoreView(self._engine, self.wrong_columns, self._unsettle)

    def assign_count(self, count: Any) -> None:
        """Sets the number of rows ever written."""
        self.require_one_stream("Assigning add_count")
        count = whole_number("add_count", count, 0)
        with self._engine.lock:
            self._unsettle()
            self._engine.ring.counts[0] = count

    def invalid_range(self) -> np.ndarray:
        """The slots around the cursor that cannot be sampled."""
        self.require_one_stream("invalid_range")
        ring = self._engine.ring
        windows = self._engine.windows
        clock, assigned = self._assigned_range
        if clock == self._engine.clock:
            return assigned
        if not ring.counts[0]:
            return np.zeros(windows.stack_size)
        cursor = ring.counts.item(0) % ring.capacity
        return invalid_range(cursor, ring.capacity, windows.stack_size, windows.horizon)

    def assign_invalid_range(self, slots: Any) -> None:
        """Rules out these slots, until the buffer changes."""
        self.require_one_stream("invalid_range")
        self._assigned_range = self._engine.clock, np.asarray(slots)

    def are_valid(self, slots: np.ndarray) -> np.ndarray:
        """Which slots Dopamine's rule lets the tuple start from."""
        valid = strictly_valid(self._engine, slots)
        clock, assigned = self._assigned_range
        return valid & ~np.isin(slots, assigned) if clock == self._engine.clock else valid

    def episode_ends(self) -> set[int]:
        """The slots at which an episode ended, as a set whose changes take effect."""
        with self._engine.lock:
            if self._known_ends[0] != self._engine.clock:
                slots = (slot for block in self.end_slots() for slot in block.tolist())
                self._known_ends = self._engine.clock, WatchedSet(slots, self.assign_ends)
            return self._known_ends[1]

    def assign_ends(self, slots: Iterable[int]) -> None:
        """Sets the slots at which episodes end."""
        cuts = np.array([whole_number("An episode end", slot, 0) for slot in slots], np.int64)
        with self._engine.lock:
            self._unsettle()
            self._cuts = cuts

    def end_slots(self) -> Iterator[np.ndarray]:
        """The slots of terminals and time limits as they are at this call, in blocks.

        While unsettled, some may repeat.
        """
        ring = self._engine.ring
        marks = []  # A bit for each row, since a save keeps them for a while.
        for written in ring.written():
            for start in written[::_SLOTS_AT_ONCE]:
                block = slice(start, min(start + _SLOTS_AT_ONCE, written.stop))
                ends = ring.columns["terminal"].rows[block] != 0
                if not self.unsettled:
                    ends |= self._engine.episodes.flags[block] & FINAL != 0
                marks.append((start, np.packbits(ends)))
        blocks = (start + np.flatnonzero(np.unpackbits(bits)) for start, bits in marks)
        return itertools.chain([self._cuts] if self.unsettled else [], blocks)

    def settle(self) -> None:
        """Works out the episodes from what was assigned, if anything was."""
        if not self.unsettled:
            return
        with self._engine.lock:
            for name, rows in self.wrong_columns.items():
                shape = self._engine.ring.fields[name].shape
                raise ValueError(
                    f"The loaded checkpoint does not fit this buffer: its {name} has shape "
                    f"{rows.shape}, but rows here have shape {shape}."
                )
            if self.unsettled:  # Another thread may have come first.
                rebuild_flags(self._engine, self._cuts, self._engine.padding)
            self.unsettled = False

    def forget_assignments(self) -> None:
        """Call when a checkpoint has been loaded."""
        self.wrong_columns.clear()
        self.unsettled = False

    def require_one_stream(self, what: str) -> None:
        """Raises for something that has no meaning with several streams."""
        if (streams := self._engine.ring.num_streams) != 1:
            raise ValueError(f"{what} needs a single stream; this buffer has {streams}.")

    def _unsettle(self) -> None:
        if not self._has_zero_padding:
            raise ValueError(
                "With stacked=True or padding='repeat', episodes cannot be worked out from "
                "assigned columns and counters. Add the steps instead."
            )
        with self._engine.lock:
            clock, assigned = self._assigned_range
            in_force = clock == self._engine.clock
            self._engine.prepare_to_edit()
            if in_force:
                self._assigned_range = self._engine.clock, assigned
            if not self.unsettled:
                self._cuts = np.flatnonzero(self._engine.episodes.flags & FINAL)
            self.unsettled = True
