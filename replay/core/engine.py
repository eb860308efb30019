"""The parts of a replay buffer, put together: what every front door adapts."""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from replay.core.batches import Batch, Planner
from replay.core.columns import Column, MemoryColumn
from replay.core.disk import DiskColumn, SharedFiles
from replay.core.encoded import EncodedColumn
from replay.core.episodes import Episodes
from replay.core.fields import Field
from replay.core.helper import Helper
from replay.core.inbox import Inbox, append_rows, clear_rows, first_lines, rewrite_rows
from replay.core.jit import prepared
from replay.core.priorities import Priorities, PriorityArrays
from replay.core.randomness import Randomness
from replay.core.recipes import Recipe
from replay.core.ring import Ring
from replay.core.samplers import PrioritizedSampler, Sampler, UniformSampler
from replay.core.snapshots import Snapshot
from replay.core.storage import make_columns
from replay.core.windows import Windows
from replay.util import forks
from replay.util.paths import Location

_MOST_PLANNERS = 8
_LARGEST_INBOX_KEPT = 32 << 20


class Engine:
    """A ring with its episodes and its sampler. Each write takes effect whole or not at all.

    Locking: hold `lock` from drawing slots until their batch is filled or pinned. Methods that
    write take it themselves. Filling a pinned batch needs no lock, because a write that would
    touch its rows fills it first. Nor does reading a snapshot that the engine follows.

    Args:
        padding: How many context rows of zeros go before each episode.
        overwrite: If False, a stream that is full refuses more rows.
        alpha: The exponent of priorities. With None there are none, and draws are uniform.
        columns: Columns to use, instead of new ones of the kind `storage`.
    """

    def __init__(
        self,
        fields: Sequence[Field],
        capacity: int,
        randomness: Randomness,
        *,
        num_streams: int = 1,
        stack_size: int = 1,
        horizon: int = 1,
        gamma: float = 1.0,
        padding: int = 0,
        overwrite: bool = True,
        alpha: float | None = None,
        storage: str = "memory",
        storage_dir: Location | None = None,
        columns: dict[str, Column] | None = None,
    ) -> None:
        self.priorities = None if alpha is None else Priorities(capacity, alpha)
        self.priority_arrays = self.priorities.arrays if self.priorities else PriorityArrays()
        if columns is None:
            columns = make_columns(fields, capacity, num_streams, storage, storage_dir)
        self.ring = Ring(fields, columns, capacity, num_streams)
        self.episodes = Episodes(self.ring)
        self.windows = Windows(self.ring, self.episodes, stack_size, horizon, gamma)
        self.randomness = randomness
        self.sampler: Sampler = UniformSampler(self.ring, randomness)
        if self.priorities is not None:
            self.sampler = PrioritizedSampler(self.priorities, randomness)
        self.padding = padding
        self.overwrite = overwrite
        self.lock = forks.new_lock()
        self.clock = 0  # Rises with each change, by at least the rows added to any one stream.
        self._pinned: list[tuple[int, Batch]] = []
        self._snapshot: Snapshot | None = None
        self._snapshot_deadline = math.inf  # Up to this `clock`, adds leave the snapshot whole.
        self._deadline = math.inf  # Up to this `clock`, they overwrite no pinned row either.
        self._lent: set[str] = set()  # The columns whose arrays a caller may hold.
        forks.on_fork(self._after_fork)
        self._planners: dict[Hashable, Planner] = {}
        self._helper = Helper()
        self._rows: _Rows | None = None  # Made by the first add, since some engines only read.
        on_disk = any(isinstance(column, DiskColumn) for column in columns.values())
        self._shared_files = SharedFiles() if on_disk else None
        for name, column in columns.items():
            if isinstance(column, EncodedColumn):
                # Weak, so that a dropped buffer frees its frames at once.
                column.run_edit = functools.partial(_edit_rows, weakref.ref(self), name)

    @property
    def nbytes(self) -> int:
        """The bytes of the columns, the flags and the priorities."""
        columns = sum(column.nbytes for column in self.ring.columns.values())
        priorities = self.priorities.nbytes if self.priorities else 0
        return columns + self.episodes.flags.nbytes + priorities

    # Adding.

    def add(self, stream: int, values: Sequence[Any], flags: int, priority: float = 0.0) -> None:
        """Appends a row, whose checked values are in column order.

        `flags` are STEP, STEP | TERMINAL or FINAL; START and padding follow from the row before.
        FINAL | TERMINAL is a final row that makes the step before it terminal. A context row, with
        0, and a row that has START already are stored just as they are.
        """
        with self.lock:
            if not self.overwrite:
                self.require_room(stream, self.rows_needed(stream, 1))
            rows = self._rows or self._room_for(1)
            for column, target, index in rows.first_lines:
                target[index] = values[column]
            rows.first_stream[0] = stream
            rows.first_flags[0] = flags
            rows.first_priority[0] = priority
            self.before_adding(1 + self.padding)
            for encode in rows.encoders:
                encode(1)
            rows.append(1)

    def add_many(
        self, streams: np.ndarray, values: Sequence[Any], flags: np.ndarray, priorities: Any = 0.0
    ) -> None:
        """Appends one row to each of some distinct streams."""
        with self.lock:
            if not self.overwrite:
                for stream in streams.tolist():
                    self.require_room(stream, self.rows_needed(stream, 1))
            self._append(streams, values, flags, priorities, 1 + self.padding)

    def add_run(
        self, stream: int, values: Sequence[Any], flags: np.ndarray, priorities: Any = 0.0
    ) -> None:
        """Appends consecutive rows to one stream. The caller sees to `require_room`."""
        with self.lock:
            self._append(stream, values, flags, priorities, len(flags) * (1 + self.padding))

    def _append(
        self, streams: Any, values: Sequence[Any], flags: np.ndarray, priorities: Any, most: int
    ) -> None:
        count = len(flags)
        rows = self._room_for(count)
        for array, value in zip(rows.values, values, strict=True):
            array[:count] = value
        rows.streams[:count] = streams
        rows.flags[:count] = flags
        rows.priorities[:count] = priorities
        self.before_adding(most)
        for encode in rows.encoders:
            encode(count)
        rows.append(count)

    def _room_for(self, count: int) -> "_Rows":
        if self._rows is not None and self._rows.size >= count:
            return self._rows
        rows = _Rows(self, max(1, count))
        if count <= 1 or sum(array.nbytes for array in rows.values) <= _LARGEST_INBOX_KEPT:
            self._rows = rows
        return rows

    def before_adding(self, rows: int) -> None:
        """Call, with the lock held, before adding up to so many rows to any one stream."""
        if self._shared_files is not None:
            fullest = max(self.ring.counts.data)
            self._shared_files.before_write(fullest + rows > self.ring.stream_capacity)
        self.clock += rows
        if self.clock > self._deadline:
            if self._snapshot is not None and self.clock > self._snapshot_deadline:
                self._snapshot_deadline = self.clock + self._snapshot.before_adding(rows)
            self._fill_pinned(self.clock)

    def cut(self, stream: int) -> None:
        """Ends an open episode at its newest observation, as a time limit would."""
        with self.lock:
            self.before_adding(1)
            self.episodes.cut(stream)

    def rows_needed(self, stream: int, steps: int) -> int:
        """The rows that these next steps of one episode take, with their padding."""
        return steps if self.episodes.is_open(stream) else steps + self.padding

    def require_room(self, stream: int, rows: int) -> None:
        """Raises if so many more rows would overwrite any, and that is not allowed."""
        free = max(0, self.ring.stream_capacity - self.ring.counts.item(stream))
        if not self.overwrite and rows > free:
            raise RuntimeError(
                f"The buffer is full: this add needs {rows} rows, and stream {stream} has {free} "
                "left. It was built not to overwrite old rows (use_cyclic_buffer=False)."
            )

    # Reading.

    def before_reading(self) -> None:
        """Call before copying rows out of the columns."""
        if self._shared_files is not None:
            self._shared_files.before_read()

    def planner(self, recipe: Recipe, leading: tuple[int, ...], reuse: bool = True) -> Planner:
        """The planner for batches of this kind. The latest few keep their arrays for `reuse`."""
        self.before_reading()
        key = id(recipe), leading  # The planner keeps the recipe, and so its id, alive.
        planner = self._planners.get(key)
        if planner is None:
            planner = Planner(self.ring, self.windows, self.sampler, recipe, leading, self._helper)
            if reuse:
                self._planners = dict([*self._planners.items(), (key, planner)][-_MOST_PLANNERS:])
        return planner

    def gave_as_slots(self, array: np.ndarray) -> bool:
        """Whether an array is the `indices` of a recent batch, which look like narrowed keys."""
        recent = [located for planner in self._planners.values() for located in planner.recent()]
        if any(np.may_share_memory(array, located.indices) for located in recent):
            return True
        flat = array.reshape(-1)
        # A copy is known by its values, if they are too many to be the same by chance.
        are_slots = len(flat) >= 4 and any(np.array_equal(flat, each.indices) for each in recent)
        return are_slots and not any(np.array_equal(flat, each.keys) for each in recent)

    def pin(self, batch: Batch) -> None:
        """Lets `batch` be filled later, on any thread, with what its rows hold now."""
        batch.lock = threading.RLock()
        # The first plane has the oldest rows, which are the first to go.
        deadline = self.clock + self.ring.writes_before_loss(batch.located.grids[0])
        self._deadline = min(self._deadline, deadline)  # First, in case of an interrupt.
        self._pinned = [*(pin for pin in self._pinned if not pin[1].filled), (deadline, batch)]

    def snapshot(self) -> Snapshot:
        """All rows as they are now. It holds while the lock does, or else after `follow`."""
        self.before_reading()
        columns: dict[str, Any] = self.ring.columns
        lent = {name for name in self._lent if columns[name].is_shared()}
        priorities = self.priorities.raw if self.priorities else None
        snapshot = Snapshot(self.ring, self.episodes.flags, priorities, lent)
        if self._snapshot is not None:
            snapshot.compare_with(self._snapshot)
        return snapshot

    def follow(self, snapshot: Snapshot) -> None:
        """Tells a new snapshot of each change from now on. The one before must be closed."""
        self._deadline = self._snapshot_deadline = self.clock
        self._snapshot = snapshot
        self._lent = set(snapshot.lent)

    def _after_fork(self) -> None:
        """The threads that were filling a batch or reading a snapshot are gone, with locks held."""
        self._snapshot = None
        self._snapshot_deadline = math.inf
        for _, batch in self._pinned:
            batch.lock = None

    def _fill_pinned(self, now: float) -> None:
        """Fills the batches that a write at `now` would spoil, and forgets the filled ones."""
        for deadline, batch in self._pinned:
            if deadline < now:
                batch.fill()
        self._pinned = [pin for pin in self._pinned if not pin[1].filled]
        self._deadline = min([self._snapshot_deadline, *(pin[0] for pin in self._pinned)])

    # Changing what is stored.

    def prepare_to_edit(self) -> None:
        """Call, with the lock held, before changing the ring in any way but adding to it."""
        if self._shared_files is not None:
            self._shared_files.before_write(overwrites=True)
        self._before_edit(self.ring.columns)
        self.clock += 1

    def _before_edit(self, names: Iterable[str], slots: np.ndarray | None = None) -> None:
        """Lets pinned batches and the snapshot copy these slots first, or all if None."""
        self._fill_pinned(math.inf)
        if self._snapshot is not None:
            for name in names:
                self._snapshot.columns[name].before_edit(slots)

    def lend(self, name: str) -> Any:
        """A column's rows, for a caller who may keep them and write to them at any time."""
        with self.lock:
            column = self.ring.columns[name]
            if isinstance(column, MemoryColumn) and name not in self._lent:
                self._before_edit([name])
                self._lent.add(name)
            return column.rows

    def rewrite(self, slots: np.ndarray, columns: dict[str, np.ndarray]) -> None:
        """Gives stored rows new values in some columns. The last duplicate wins."""
        with self.lock:
            if self._shared_files is not None:
                self._shared_files.before_write(overwrites=True)
            self._before_edit(columns, slots)
            inbox = Inbox(self.ring, columns, max(1, len(slots)))
            for array, values in zip(inbox.values, columns.values(), strict=True):
                array[: len(slots)] = values
            inbox.streams[: len(slots)] = slots // self.ring.stream_capacity
            for encode in inbox.encoders:
                encode(len(slots))
            rewrite_rows(inbox.table, slots)

    def clear(self) -> None:
        """Forgets every row, without touching the columns."""
        with self.lock:
            self.prepare_to_edit()
            prepared(clear_rows, self.episodes.arrays, self.priority_arrays)()

    def replace_rows(self, name: str, rows: np.ndarray) -> None:
        """Gives a column new content. A column in memory becomes that very array if it can."""
        with self.lock:
            self._before_edit([name])
            column = self.ring.columns[name]
            if type(column) is MemoryColumn:
                self._planners = {}  # They and the inbox have the old array's address.
                self._rows = None
                array = np.require(rows, requirements=["C", "A", "W"])
                self._lent.add(name)
                self.ring.columns[name] = MemoryColumn(array, is_borrowed=not array.flags.owndata)
            else:
                column.rows[:] = rows[: self.ring.capacity]

    def close(self) -> None:
        """Deletes the files of disk storage, and frees the arrays that are kept for reuse."""
        with self.lock:
            self._fill_pinned(math.inf)
            self._planners = {}
            self._helper.close()
            for column in self.ring.columns.values():
                column.close()


class _Rows(Inbox):
    """An inbox for whole rows, with the kernel call that appends them."""

    def __init__(self, engine: Engine, size: int) -> None:
        super().__init__(engine.ring, engine.ring.fields, size)
        self.flags = np.zeros(size, np.uint8)
        self.priorities = np.zeros(size)
        self.first_lines = first_lines(self.values)
        self.first_stream = self.streams.data
        self.first_flags = self.flags.data
        self.first_priority: Any = self.priorities.data
        ring = engine.episodes.arrays, engine.priority_arrays, engine.padding
        lines = self.table, self.streams, self.flags, self.priorities
        self.append = prepared(append_rows, *ring, *lines, later=(0,))


def _edit_rows(
    owner: "weakref.ref[Engine]", name: str, slots: np.ndarray, edit: Callable[[], None]
) -> None:
    """Runs an assignment to an encoded column while nothing is reading its records."""
    if (engine := owner()) is None:
        return edit()
    with engine.lock:
        engine._before_edit([name], slots)
        return edit()
