"""Drawing start slots, uniformly or by priority.

A sampler knows nothing of episodes. It is handed a rule that says which slots are acceptable,
and returns fewer slots than were asked for if it cannot find them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from replay.core.jit import kernel, prepared
from replay.core.memory import prefetch
from replay.core.priorities import Priorities
from replay.core.randomness import Randomness
from replay.core.ring import Ring

Accepts = Callable[[np.ndarray], np.ndarray]  # Says which of some slots may be drawn.
_NO_SLOTS = np.empty(0, np.int64)


def accept_all(slots: np.ndarray) -> np.ndarray:
    """The rule that rejects nothing. Samplers know it, and draw no spare slots for it."""
    return np.ones(len(slots), np.bool_)


class Rule(NamedTuple):
    """Which slots may be drawn."""

    accepts: Accepts
    # How many of the oldest and of the newest rows of each stream are never acceptable.
    margins: tuple[int, int] = (0, 0)
    # After this many rejections a uniform sampler gives up. None means only if no slot will do.
    max_rejections: int | None = None


class FirstRound(NamedTuple):
    """The slots that a sampler's `draw` would try first, for a caller that checks them itself."""

    fractions: np.ndarray  # The caller fills these with random numbers below 1.
    slots: np.ndarray
    choose: Callable[[], object]  # Turns the fractions into slots. False if there are none.


def with_spares(count: int) -> int:
    """How many slots to try, so that `count` of them are almost always acceptable."""
    return count + count // 4 + 4


class UniformSampler:
    """Every acceptable slot is equally likely, whichever stream holds it."""

    priorities = None

    def __init__(self, ring: Ring, randomness: Randomness) -> None:
        self.randomness = randomness
        self._ring = ring
        self._ends = np.empty_like(ring.counts)  # Scratch memory for `_spread`.

    def first_round(self, count: int) -> FirstRound:
        """Room for `count` slots, and some to spare."""
        ring = self._ring
        fractions = np.empty(with_spares(count))
        slots = np.empty(len(fractions), np.int64)
        rows = ring.counts, ring.stream_capacity, 0, 0, self._ends
        return FirstRound(fractions, slots, prepared(_spread, *rows, fractions, slots))

    def draw(self, count: int, rule: Rule) -> np.ndarray:
        """Guesses slots in ever larger rounds, until `count` of them were acceptable."""
        ring = self._ring
        accepts, (oldest, newest), limit = rule
        found = _NO_SLOTS
        tried = 0
        size = count if accepts is accept_all else with_spares(count)
        while True:
            slots = np.empty(size, np.int64)
            fractions = self.randomness.generator().random(size)
            choices = _spread(
                ring.counts, ring.stream_capacity, oldest, newest, self._ends, fractions, slots
            )
            if not choices:  # Asking too early leaves later draws as they would have been.
                self.randomness.take_back(size)
                return found
            if accepts is accept_all:
                return slots
            accepted = accepts(slots)
            rejected = tried - len(found)
            if limit is not None and rejected + size >= limit:  # Slots past the limit don't count.
                accepted &= np.cumsum(~accepted) + rejected < limit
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
        oldest, newest = rule.margins
        streams = self._ring.in_order()
        slots = np.concatenate([held[oldest : max(0, len(held) - newest)] for held in streams])
        slots = slots[rule.accepts(slots)]
        return self.randomness.generator().choice(slots, count) if len(slots) else slots


class PrioritizedSampler:
    """Acceptable slots are drawn in proportion to their mass, one from each equal stratum."""

    def __init__(self, priorities: Priorities, randomness: Randomness) -> None:
        self.randomness = randomness
        self.priorities = priorities
        self.beta = 0.5

    def first_round(self, count: int) -> FirstRound:
        """Room for one slot of each stratum. There are no spares, so all must be acceptable."""
        fractions = np.empty(count)
        slots = np.empty(count, np.int64)
        return FirstRound(fractions, slots, self.priorities.masses.finder(fractions, slots))

    def draw(self, count: int, rule: Rule) -> np.ndarray:
        """Draws once from each stratum, and then again from the whole for each rejected slot."""
        tree = self.priorities.masses
        if tree.total == 0:
            return _NO_SLOTS
        slots = tree.find(self.randomness.generator().random(count), stratified=True)
        if rule.accepts is accept_all:
            return slots
        places = np.flatnonzero(~rule.accepts(slots))
        rejected = _NO_SLOTS  # Left out of later rounds, so that their mass cannot stall the draw.
        while len(places):
            rejected = np.union1d(rejected, slots[places])
            fractions = self.randomness.generator().random(len(places))
            slots[places], total = tree.find_without(rejected, fractions)
            if total == 0:
                self.randomness.take_back(len(places))
                return _NO_SLOTS
            places = places[~rule.accepts(slots[places])]
        return slots

    def weigher(
        self, slots: np.ndarray, raw: np.ndarray, weights: np.ndarray
    ) -> Callable[[], None]:
        """A function that fills in the slots' raw priorities, and a weight for each run of them.

        A weight is `(q_min / q) ** beta`: q is the mass of the run's first slot, and q_min the
        smallest such mass in the batch.
        """
        ratios = np.empty(len(weights))
        known = self.priorities.raw, self.priorities.masses.leaves
        look_up = prepared(_mass_ratios, *known, slots, raw, ratios)

        def weigh() -> None:
            look_up()
            weights[:] = ratios**self.beta  # numpy's power is vectorised, and numba's is not.

        return weigh


Sampler = UniformSampler | PrioritizedSampler


@kernel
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
            stream = _first_above(ends, choice)
            position = np.uint64(counts[stream] - newest - (ends[stream] - choice))
            out[i] = stream * size + np.int64(position % np.uint64(size))
    return total


@kernel
def _first_above(ends: np.ndarray, value: int) -> int:
    """The first place in sorted `ends` that holds more than `value`. There must be one."""
    low = 0
    high = len(ends) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ends[middle] <= value else (low, middle)
    return low


@kernel
def _mass_ratios(
    priorities: np.ndarray,
    masses: np.ndarray,
    slots: np.ndarray,
    raw: np.ndarray,
    ratios: np.ndarray,
) -> None:
    for slot in slots:
        prefetch(np.int64(priorities.ctypes.data) + 8 * slot)
    run = len(slots) // len(ratios)
    smallest = np.inf
    for i in range(len(ratios)):
        ratios[i] = masses[slots[i * run]]
        smallest = min(smallest, ratios[i])
    for i, mass in enumerate(ratios):  # Only a caller's own choice of slots can have no mass.
        ratios[i] = smallest / mass if mass else 1
    for i, slot in enumerate(slots):
        raw[i] = priorities[slot] if slot >= 0 else 0
