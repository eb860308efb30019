"""A keyed buffer's rows on the engine, and the slots that its users see.

The ring is longer than the buffer: it also holds the steps that wait for their n-step window,
and the slices that the oldest stacks begin with. Users' slot i is the newest *released* row whose
position is i modulo the buffer's size.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replay.core.batches import Batch
from replay.core.columns import Column
from replay.core.engine import Engine
from replay.core.episodes import STEP, TERMINAL
from replay.core.gather import NO_ROW
from replay.core.overlap import Overlap, PrivateValues
from replay.core.randomness import Randomness
from replay.core.recipes import FIRST, Recipe
from replay.core.samplers import Rule, accept_all
from replay.keyed.layout import GIVEN_DISCOUNT, Layout, key_of

_BYTES_AT_ONCE = 1 << 24
_STOP = STEP | TERMINAL


def ring_capacity(layout: Layout, size: int) -> int:
    return size + layout.horizon - 1 + layout.depth - 1


class Store:
    """Callers hold `engine.lock`. The TERMINAL flag means only that windows stop at a row."""

    def __init__(
        self, layout: Layout, size: int, columns: dict[str, Column], randomness: Randomness
    ) -> None:
        self._layout, self.size, self._most_waiting = layout, size, layout.horizon - 1
        self.added = self.released = 0
        window: dict[str, Any] = {
            "stack_size": layout.depth,
            "horizon": layout.horizon,
            "gamma": float(layout.gamma),
        }
        capacity = ring_capacity(layout, size)
        self.engine = Engine(layout.columns, capacity, randomness, columns=columns, **window)
        self._keys = [(name, key_of(name)) for name in layout.fields]
        self._done = list(layout.fields).index("done") if layout.has_done else None
        gathered = {element.name for element in layout.recipe.elements}
        self._own_nexts = [name for name in layout.next_of if key_of(name) not in gathered]
        self._one_step_on = Recipe(
            tuple(layout.element(name, FIRST) for name in self._own_nexts), ()
        )
        self.overlaps = self.empty_overlaps()
        self._as_given = not (self.overlaps or layout.discount_key)

    def empty_overlaps(self) -> dict[str, Overlap]:
        layout, with_next = self._layout, self._layout.next_of.values()
        return {
            name: Overlap(
                self.engine, layout.fields[name], name in layout.sliding, name in with_next
            )
            for name in layout.stored
            if name in layout.sliding or name in with_next
        }

    def add_row(self, values: list[Any]) -> None:
        done = self._done is not None and np.count_nonzero(values[self._done])
        if self._as_given:
            self.engine.add(0, values, _STOP if done else STEP)
        else:
            self._add_derived_row(values, _STOP if done else STEP)
        self.added += 1
        if self.added - self._most_waiting > self.released:
            self.released += 1

    def _add_derived_row(self, values: list[Any], flags: int) -> None:
        fields = self._layout.fields
        row = dict(zip(fields, values, strict=True))
        for name in self.overlaps:
            row[name] = np.asarray(row[name], fields[name].dtype).reshape(fields[name].shape)
        self.engine.add(0, self._columns(row, -1.0), flags)
        for name, overlap in self.overlaps.items():
            overlap.note_row(self.added, row[name], row.get(f"next_{name}"))

    def add_rows(
        self, rows: Mapping[str, np.ndarray], count: int, discounts: np.ndarray | None = None
    ) -> None:
        """With `discounts`, the rows are finished transitions: each is a window of its own."""
        layout = self._layout
        flags = np.full(count, STEP if discounts is None else _STOP, np.uint8)
        if layout.has_done and count:
            flags[rows["done"].reshape(count, -1).any(axis=1)] = _STOP
        row_bytes = sum(field.nbytes for field in layout.fields.values())
        step = max(1, min(self.size, _BYTES_AT_ONCE // max(1, row_bytes)))
        for start in range(0, count, step):
            part, position = slice(start, start + step), self.added
            block = {name: values[part] for name, values in rows.items()}
            self.engine.add_run(
                0, self._columns(block, -1.0 if discounts is None else discounts[part]), flags[part]
            )
            for name, overlap in self.overlaps.items():
                overlap.note_rows(position, block[name], block.get(f"next_{name}"))
            self.added += len(flags[part])
        waiting = self._most_waiting if discounts is None else 0
        self.released = max(self.released, self.added - waiting)

    def _columns(self, values: Mapping[str, Any], discount: Any) -> list[Any]:
        layout = self._layout
        columns = [values[n][..., -1] if n in layout.sliding else values[n] for n in layout.stored]
        return [*columns, discount] if layout.discount_key else columns

    def end_episode(self) -> None:
        self.engine.episodes.terminate(0)
        self.released = self.added

    def clear(self) -> None:
        self.engine.clear()
        self.added, self.released, self.overlaps = 0, 0, self.empty_overlaps()

    def positions(self, indexes: np.ndarray) -> np.ndarray:
        """The position of the row in each of the users' slots; negative if there is none."""
        return self.released - 1 - (self.released - 1 - indexes) % self.size

    def ring_slots(self, indexes: np.ndarray) -> np.ndarray:
        positions = self.positions(indexes)
        return np.where(positions < 0, NO_ROW, positions % self.engine.ring.capacity)

    def slots_in_use(self, indexes: np.ndarray) -> np.ndarray:
        """`ring_slots`, for slots that are known to hold a row."""
        return indexes if self.engine.ring.capacity == self.size else self.ring_slots(indexes)

    def draw(self, count: int) -> np.ndarray:
        """Ring slots, uniformly from the rows that users can see."""
        added = self.added
        waiting = added - self.released
        expired = min(added, self.engine.ring.capacity) - waiting - min(self.released, self.size)
        return self.engine.sampler.draw(count, Rule(accept_all, (expired, waiting)))

    def read(self, slots: np.ndarray) -> dict[str, np.ndarray]:
        layout = self._layout
        if not len(slots):
            return {name: array[:0].copy() for name, array in self.read(np.array([NO_ROW])).items()}
        batch = self.engine.planner(layout.recipe, slots.shape).plan(slots, literal=True)
        arrays = batch.fill()
        if self.overlaps:
            self._complete(batch, slots)
        result = {name: arrays[key] for name, key in self._keys}
        if layout.discount_key:
            computed = self.engine.windows.powers[batch.located.lengths][:, None]
            given = arrays[GIVEN_DISCOUNT]
            result[layout.discount_key] = np.where(given < 0, computed, given)
        return result

    def _complete(self, batch: Batch, slots: np.ndarray) -> None:
        layout, arrays, capacity = self._layout, batch.arrays, self.engine.ring.capacity

        def shifted(by: Any) -> np.ndarray:
            return np.where(slots < 0, NO_ROW, (slots + by) % capacity)

        last = slots if layout.horizon == 1 else shifted(batch.located.lengths - 1)
        if self._own_nexts:
            planner = self.engine.planner(self._one_step_on, slots.shape)
            arrays |= planner.plan(shifted(1), literal=True).fill()
        for name, overlap in self.overlaps.items():
            overlap.patch(arrays[key_of(name)], last if layout.is_from_last_step(name) else slots)
        for name, source in layout.next_of.items():
            own = name in self._own_nexts
            before, after = (slots, shifted(1)) if own else (last, batch.located.grids[1, :, -1])
            self.overlaps[source].patch_next(arrays[key_of(name)], before, after)


def private_values(overlaps: Mapping[str, Overlap]) -> dict[str, PrivateValues]:
    """Each pool, under the name of the field that it serves."""
    pools = {name: overlap.own for name, overlap in overlaps.items()}
    pools |= {f"next_{name}": overlap.next for name, overlap in overlaps.items() if overlap.next}
    return {name: pool for name, pool in pools.items() if pool is not None}
