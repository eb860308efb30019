"""Drawing start slots, uniformly or by priority. Each sampler owns its generator.

A sampler knows nothing of episodes. It is handed a rule that says which slots are acceptable,
and returns fewer slots than were asked for if it cannot find them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from replay.core.jit import brief, prefetch, prepared
from replay.core.priorities import Priorities
from replay.core.ring import Ring, slots_in_order


def accept_all(slots: np.ndarray) -> np.ndarray:
    return np.ones(len(slots), np.bool_)


class Rule(NamedTuple):
    """Which slots may be drawn."""

    accepts: Callable[[np.ndarray], np.ndarray]
    # The oldest and the newest rows of each stream that are never acceptable.
    margins: tuple[int, int] = (0, 0)
    # After this many rejections a uniform sampler gives up. None means only if no slot will do.
    max_rejections: int | None = None


class Guesses(NamedTuple):
    """The first round of a sampler's `draw`, for a caller who sifts the slots."""

    fractions: np.ndarray
    slots: np.ndarray
    choose: Callable[[], object]  # Turns the fractions into slots. False if there are none.

    def make(self, generator: np.random.Generator, suffice: Callable[[], bool]) -> bool:
        """Fills `slots`, and says whether they will do. Failing leaves no trace."""
        generator.random(out=self.fractions)
        if self.choose() and suffice():
            return True
        _take_back(generator, len(self.fractions))
        return False


def _take_back(generator: np.random.Generator, draws: int) -> None:
    generator.bit_generator.advance(-draws)  # type: ignore[attr-defined]


def _with_spares(count: int) -> int:
    return count + count // 4 + 4


class UniformSampler:
    """Every acceptable slot is equally likely, whichever stream holds it."""

    priorities = None

    def __init__(self, ring: Ring, generator: np.random.Generator) -> None:
        self._ring = ring
        self.generator = generator
        self._ends = np.empty_like(ring.counts)

    def guesses(self, count: int) -> Guesses:
        """Room for `count` slots, and some to spare."""
        ring, size = self._ring, _with_spares(count)
        room = np.empty(size), np.empty(size, np.int64)
        rows = ring.counts, ring.stream_capacity, 0, 0, self._ends
        return Guesses(*room, prepared(_spread, *rows, *room))

    def draw(self, count: int, rule: Rule) -> np.ndarray:
        ring, (accepts, (oldest, newest), limit) = self._ring, rule
        found, tried = _NONE, 0
        size = count if accepts is accept_all else _with_spares(count)
        while True:
            slots = np.empty(size, np.int64)
            fractions = self.generator.random(size)
            choices = _spread(
                ring.counts, ring.stream_capacity, oldest, newest, self._ends, fractions, slots
            )
            if not choices:  # Asking too early leaves later draws as they would have been.
                _take_back(self.generator, size)
                return found
            if accepts is accept_all:
                return slots
            accepted = accepts(slots)
            if limit is not None and tried - len(found) + size >= limit:
                accepted &= np.cumsum(~accepted) + tried - len(found) < limit
            found = np.concatenate((found, slots[accepted])) if tried else slots[accepted]
            tried += size
            if len(found) >= count:
                return found[:count]
            if limit is not None and tried - len(found) >= limit:
                return found
            if limit is None and tried >= choices:
                return self._draw_from_list(count, rule)
            size *= 2

    def _draw_from_list(self, count: int, rule: Rule) -> np.ndarray:
        """For when acceptable slots are so rare that listing them costs less than guessing."""
        ring, (oldest, newest) = self._ring, rule.margins
        counts, size = ring.counts.tolist(), ring.stream_capacity
        streams = (slots_in_order(added, size, stream) for stream, added in enumerate(counts))
        slots = np.concatenate([held[oldest : max(0, len(held) - newest)] for held in streams])
        slots = slots[rule.accepts(slots)]
        return self.generator.choice(slots, count) if len(slots) else slots


class PrioritizedSampler:
    """Acceptable slots are drawn in proportion to their mass, one from each equal stratum."""

    def __init__(self, priorities: Priorities, generator: np.random.Generator) -> None:
        self.priorities = priorities
        self.beta = 0.5
        self.generator = generator

    def guesses(self, count: int) -> Guesses:
        """Room for one slot of each stratum."""
        room = np.empty(count), np.empty(count, np.int64)
        return Guesses(*room, self.priorities.masses.finder(*room))

    def draw(self, count: int, rule: Rule) -> np.ndarray:
        tree = self.priorities.masses
        if tree.total == 0:
            return _NONE
        slots = tree.find(self.generator.random(count), stratified=True)
        if rule.accepts is accept_all:
            return slots
        accepted = rule.accepts(slots)
        if np.count_nonzero(accepted) == count:
            return slots
        return self._redraw(slots, np.flatnonzero(~accepted), rule)

    def _redraw(self, slots: np.ndarray, rejected: np.ndarray, rule: Rule) -> np.ndarray:
        """Hides each rejected slot until the batch is whole, so its mass cannot stall the draw."""
        tree = self.priorities.masses
        hidden = []
        try:
            while len(rejected):
                hidden.append((slots[rejected], tree.leaves[slots[rejected]]))
                tree.set_many(slots[rejected], np.zeros(len(rejected)))
                if tree.total == 0:
                    return _NONE
                slots[rejected] = tree.find(self.generator.random(len(rejected)))
                rejected = rejected[~rule.accepts(slots[rejected])]
            return slots
        finally:
            for leaves, masses in hidden:
                tree.set_many(leaves, masses)

    def describer(
        self, slots: np.ndarray, raw: np.ndarray, weights: np.ndarray
    ) -> Callable[[], None]:
        """A function that fills in the slots' raw priorities, and a weight for each run of them.

        A weight is `(q_min / q) ** beta`: q is the mass of the run's first slot, and q_min the
        smallest such mass in the batch.
        """
        ratios = np.empty(len(weights))
        known = self.priorities.raw, self.priorities.masses.leaves
        look_up = prepared(_describe, *known, slots, raw, ratios)

        def describe() -> None:
            look_up()
            weights[:] = ratios**self.beta

        return describe


Sampler = UniformSampler | PrioritizedSampler
_NONE = np.empty(0, np.int64)


def make_generator(seed: int | None) -> np.random.Generator:
    """Without a seed, one comes from numpy's global state, so that `np.random.seed` works."""
    return np.random.default_rng(np.random.randint(2**31, size=4) if seed is None else seed)


@brief
def _spread(
    counts: np.ndarray,
    size: int,
    oldest: int,
    newest: int,
    ends: np.ndarray,
    fractions: np.ndarray,
    out: np.ndarray,
) -> int:
    """Maps fractions of 1 evenly to the held slots inside the margins, and returns their number."""
    total = 0
    for stream, count in enumerate(counts):
        total += max(0, min(count, size) - oldest - newest)
        ends[stream] = total
    if total:
        for i, fraction in enumerate(fractions):
            choice = min(np.int64(fraction * total), total - 1)
            low, high = 0, len(ends) - 1
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if ends[middle] <= choice else (low, middle)
            position = np.uint64(counts[low] - newest - (ends[low] - choice))
            out[i] = low * size + np.int64(position % np.uint64(size))
    return total


@brief
def _describe(
    priorities: np.ndarray,
    masses: np.ndarray,
    slots: np.ndarray,
    raw: np.ndarray,
    ratios: np.ndarray,
) -> None:
    for slot in slots:
        prefetch(np.int64(priorities.ctypes.data) + 8 * slot)
    run, smallest = len(slots) // len(ratios), np.inf
    for i in range(len(ratios)):
        ratios[i] = masses[slots[i * run]]
        smallest = min(smallest, ratios[i])
    for i, mass in enumerate(ratios):  # Only a caller's own choice of slots can have no mass.
        ratios[i] = smallest / mass if mass else 1
    for i, slot in enumerate(slots):
        raw[i] = priorities[slot] if slot >= 0 else 0
