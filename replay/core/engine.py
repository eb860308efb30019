"""The parts of a replay buffer, put together: what every front door adapts."""

import threading
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from replay.core.batches import Batch, Planner, Recipe
from replay.core.columns import MemoryColumn
from replay.core.episodes import FINAL, Episodes
from replay.core.helper import Helper
from replay.core.ring import Ring
from replay.core.samplers import Sampler

_MOST_PLANNERS = 8
_NEVER = float("inf")


class Engine:
    """A ring with its episodes and its sampler.

    Locking: hold `lock` from drawing slots until their batch is filled or pinned. Methods that
    write take it themselves. Filling a pinned batch needs no lock, because a write that would
    touch its rows fills it first.
    """

    def __init__(
        self,
        ring: Ring,
        episodes: Episodes,
        sampler: Sampler,
        padding: int = 0,
        overwrite: bool = True,
    ) -> None:
        """`padding` rows of zeros go before each episode. Without `overwrite`, a ring fills up."""
        self.ring, self.episodes, self.sampler = ring, episodes, sampler
        self.padding, self.overwrite = padding, overwrite
        self.clock = 0  # Rises with each change, by at least the rows added to any one stream.
        self._start()

    def _start(self) -> None:
        self.lock = threading.RLock()
        self._find_rows()
        self._zeros = [np.zeros((), field.dtype) for field in self.ring.fields.values()]
        self._planners: dict[Hashable, Planner] = {}
        self._helper = Helper()
        self._pinned: list[tuple[int, Batch]] = []
        self._deadline = _NEVER  # Up to this time on the clock, no pinned row is overwritten.

    def _find_rows(self) -> None:
        self._rows = [column.rows for column in self.ring.columns.values()]
        self._items = list(enumerate(map(_for_single_items, self._rows)))

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k != "lock" and not k.startswith("_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    @property
    def nbytes(self) -> int:
        columns = sum(column.nbytes for column in self.ring.columns.values())
        priorities = self.sampler.priorities
        return columns + self.episodes.flags.nbytes + (priorities.nbytes if priorities else 0)

    def add(self, stream: int, values: Sequence[Any], flags: int, priority: float = 0.0) -> None:
        """Appends a row: checked values in column order, and STEP, STEP | TERMINAL or FINAL."""
        with self.lock:
            if not self.overwrite:
                self.require_room(stream, self.rows_needed(stream, 1))
            self.clock += 1
            if self.clock > self._deadline:
                self._fill_pinned(self.clock)
            slot = self.episodes.extend(stream, flags)
            if slot < 0:
                slot = self._claim(np.array([stream]), np.array([flags], np.uint8)).item()
            for column, items in self._items:
                items[slot] = values[column]
            if self.sampler.priorities is not None:
                self.sampler.priorities.set(slot, priority)

    def add_many(
        self,
        streams: np.ndarray,
        values: Sequence[np.ndarray],
        flags: np.ndarray,
        priorities: np.ndarray | None = None,
    ) -> None:
        """Appends one row to each of some distinct streams."""
        with self.lock:
            if not self.overwrite:
                for stream in streams.tolist():
                    self.require_room(stream, self.rows_needed(stream, 1))
            self._write_many(self._claim(streams, flags), values, priorities)

    def add_run(self, stream: int, values: Sequence[np.ndarray], flags: np.ndarray) -> np.ndarray:
        """Appends consecutive rows, at most a stream's worth, and returns their slots."""
        with self.lock:
            self.prepare_to_edit()
            slots = self._claim(np.full(len(flags), stream), flags)
            self._write_many(slots, values, None)
            return slots

    def finish(self, stream: int, values: Sequence[Any], terminal: bool) -> None:
        """Closes an open episode with its final row, which may follow a terminal step."""
        with self.lock:
            if self.episodes.is_open(stream):
                self.add(stream, values, FINAL)
                if terminal:
                    self.episodes.terminate(stream, back=1)

    def _claim(self, streams: np.ndarray, flags: np.ndarray) -> np.ndarray:
        """The next slot of each stream, after padding for those that start an episode."""
        self.clock += self.padding + 1
        if self.clock > self._deadline:
            self._fill_pinned(self.clock)
        slots, padding = self.episodes.append(streams, flags, self.padding)
        if len(padding):
            self._write_many(padding, self._zeros, np.zeros(len(padding)))
        return slots

    def _write_many(
        self, slots: np.ndarray, values: Sequence[np.ndarray], priorities: np.ndarray | None
    ) -> None:
        for rows, value in zip(self._rows, values, strict=True):
            rows[slots] = value
        if self.sampler.priorities is not None and priorities is not None:
            self.sampler.priorities.set_many(slots, priorities)

    def cut(self, stream: int) -> None:
        """Closes an open episode whose final observation is lost."""
        with self.lock:
            self.clock += 1
            self.episodes.cut(stream)

    def rows_needed(self, stream: int, steps: int) -> int:
        """The rows that these next steps of one episode take, with their padding."""
        return steps if self.episodes.is_open(stream) else steps + self.padding

    def require_room(self, stream: int, rows: int) -> None:
        free = max(0, self.ring.stream_capacity - self.ring.counts.item(stream))
        if not self.overwrite and rows > free:
            raise RuntimeError(
                f"The buffer is full: this add needs {rows} rows, and stream {stream} has {free} "
                "left. It was built not to overwrite old rows (use_cyclic_buffer=False)."
            )

    def planner(self, recipe: Recipe, leading: tuple[int, ...]) -> Planner:
        """The planner for batches of this kind. The latest few keep their arrays for reuse."""
        key = id(recipe), leading  # The planner keeps the recipe, and so its id, alive.
        planner = self._planners.get(key)
        if planner is None:
            if len(self._planners) >= _MOST_PLANNERS:
                del self._planners[next(iter(self._planners))]
            planner = Planner(self.ring, self.episodes, self.sampler, recipe, leading, self._helper)
            self._planners[key] = planner
        return planner

    def pin(self, batch: Batch) -> None:
        """Lets `batch` be filled later, on any thread, with what its rows hold now."""
        self._pinned.append((self.clock + self.ring.writes_before_loss(batch.windows.grids), batch))
        self._fill_pinned(self.clock)

    def _fill_pinned(self, now: float) -> None:
        """Fills the batches that a write at `now` would spoil, and forgets the filled ones."""
        for deadline, batch in self._pinned:
            if deadline < now:
                batch.fill()
        self._pinned = [pin for pin in self._pinned if not pin[1].filled]
        self._deadline = min((deadline for deadline, _ in self._pinned), default=_NEVER)

    def prepare_to_edit(self) -> None:
        """Call, with the lock held, before changing the ring in any way but adding to it."""
        self._fill_pinned(_NEVER)
        self.clock += 1

    def forget(self) -> None:
        """Empties the buffer without touching the columns. Call `prepare_to_edit` first."""
        self.episodes.flags[:] = 0
        self.ring.counts[:] = self.episodes.steps = 0
        if (priorities := self.sampler.priorities) is not None:
            priorities.raw[:] = 0
            priorities.rebuild()

    def replace_rows(self, name: str, rows: np.ndarray) -> None:
        """Gives a column new content. A column in memory becomes that very array if it can."""
        with self.lock:
            self._fill_pinned(_NEVER)
            column = self.ring.columns[name]
            if type(column) is MemoryColumn:
                self.ring.columns[name] = MemoryColumn(
                    np.require(rows, requirements=["C", "A", "W"])
                )
                self._find_rows()
                self._planners.clear()
            else:
                column.rows[:] = rows[: self.ring.capacity]

    def close(self) -> None:
        with self.lock:
            self.prepare_to_edit()
            self._planners.clear()
            self._helper.close()
            for column in self.ring.columns.values():
                column.close()


def _for_single_items(rows: Any) -> Any:
    """A memoryview, where there can be one: it stores a number in a third of numpy's time."""
    plain = isinstance(rows, np.ndarray) and rows.ndim == 1 and rows.dtype.char in "?bhilqBHILQfd"
    return rows.data if plain else rows
