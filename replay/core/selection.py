"""Drawing under conditions that most slots may fail: only the newest, none twice, room to fit.

It guesses in ever larger rounds while that is cheap, and then lists the slots that will do.
"""

import numpy as np

from replay.core.engine import Engine
from replay.core.episodes import STEP
from replay.core.jit import kernel
from replay.core.samplers import Accepts, Rule, with_spares
from replay.core.windows import shift

_BLOCK = 256


def select(
    engine: Engine, count: int, accepts: Accepts, newest: int | None = None, replace: bool = True
) -> np.ndarray:
    """`count` acceptable slots, drawn as the engine's sampler weighs them.

    If there are none, or too few to draw without replacement, it returns those that there are.
    `newest` steps are shared out evenly among the streams that have rows.
    """
    if replace and newest is None and engine.priorities is None:  # The sampler is quicker at it.
        return engine.sampler.draw(count, Rule(accepts))
    ring = engine.ring
    pool = _Pool(engine, ring.held() if newest is None else rows_of_newest(engine, newest))
    found = np.empty(0, np.int64)
    size = count if engine.priorities else with_spares(count)
    tried = 0
    while pool.size and tried <= pool.size // 4:
        slots = pool.guess(size, stratified=not tried)
        found = np.concatenate((found, slots[accepts(slots)]))
        if not replace:
            found = found[np.sort(np.unique(found, return_index=True)[1])]
        if len(found) >= count:
            return found[:count]
        tried += size
        size *= 2
    slots = pool.slots(np.arange(pool.size))
    slots = slots[accepts(slots)]
    chances = None
    if engine.priorities is not None:
        chances = engine.priorities.masses.leaves[slots]
        chances = chances / (chances.sum() or 1)
        slots = slots[chances > 0]
        chances = chances[chances > 0]
    if len(slots) < (1 if replace else count):
        return slots
    return engine.randomness.generator().choice(slots, count, replace, chances)


class _Pool:
    """The newest `rows` of each stream, numbered stream by stream and oldest first."""

    def __init__(self, engine: Engine, rows: np.ndarray) -> None:
        self._engine = engine
        self._rows = rows
        self._ends = np.cumsum(rows)
        self.size = int(self._ends[-1])

    def slots(self, numbers: np.ndarray) -> np.ndarray:
        ring = self._engine.ring
        streams = self._ends.searchsorted(numbers, "right")
        positions = (ring.counts - self._ends)[streams] + numbers
        return streams * ring.stream_capacity + positions % ring.stream_capacity

    def guess(self, count: int, stratified: bool) -> np.ndarray:
        """Up to `count` slots of the pool, each as likely as its mass."""
        fractions = self._engine.randomness.generator().random(count)
        if (priorities := self._engine.priorities) is None:
            return self.slots((fractions * self.size).astype(np.int64))
        if priorities.masses.total == 0:
            return np.empty(0, np.int64)
        ring = self._engine.ring
        slots = priorities.masses.find(fractions, stratified)
        slots = slots[slots < ring.num_streams * ring.stream_capacity]
        streams = slots // ring.stream_capacity
        newer = (ring.counts[streams] - 1 - slots) % ring.stream_capacity
        return slots[newer < self._rows[streams]]


def rows_of_newest(engine: Engine, steps: int) -> np.ndarray:
    """How many of each stream's newest rows hold its share of so many steps."""
    ring = engine.ring
    streams = max(1, int(np.count_nonzero(ring.counts)))
    if steps < streams:
        raise ValueError(f"newest must be at least the number of streams, {streams}; got {steps}.")
    rows = np.empty_like(ring.counts)
    _count_back(*engine.windows.rows, steps // streams, rows)
    return rows


@kernel
def _count_back(
    flags: np.ndarray, counts: np.ndarray, size: int, steps: int, out: np.ndarray
) -> None:
    for stream, count in enumerate(counts):
        first = stream * size
        newest = first + (count - 1) % size
        held = min(count, size)
        rows = 0
        left = steps
        while left and rows < held:
            slot = shift(newest, -rows, first, size)
            # Every row of a block is needed if there are as many steps to go. Its sum vectorises.
            block = _BLOCK if min(left, held - rows, slot + 1 - first) >= _BLOCK else 1
            for row in flags[slot + 1 - block : slot + 1]:
                left -= row & STEP
            rows += block
        out[stream] = rows
