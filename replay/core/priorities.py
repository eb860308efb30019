"""Raw priorities, and the masses `priority ** alpha` that draws are proportional to."""

from typing import Any

import numpy as np

from replay.core.jit import brief, inlined, kernel, prefetch
from replay.core.sum_tree import Tree

_LARGEST_MASS = 1e290  # Leaves room to sum any number of them.


class Priorities:
    """A priority for each slot."""

    def __init__(self, capacity: int, alpha: float = 1.0) -> None:
        if not 0 <= alpha < np.inf:
            raise ValueError(f"alpha must be finite and not negative, got {alpha}.")
        self.capacity = capacity
        self.alpha = float(alpha)
        self.largest_seen = 1.0
        self.masses = Tree(capacity)
        # Sampling needs no sums of raw priorities, so they are brought up to date on demand.
        self._raw = self.masses if alpha == 1 else Tree(capacity)
        self._raw_sums_stale = False
        # A mass that no positive one is below, and how many equal it. With none, it is sought
        # again when asked for; that is rare, as the smallest is the least likely to be drawn.
        self._smallest = np.zeros(2)
        self._limit = min(float(np.finfo(np.float32).max), _LARGEST_MASS ** (1 / max(alpha, 1)))

    @property
    def raw(self) -> np.ndarray:
        """A view of the priorities by slot. After writing to it, call `rebuild`."""
        return self._raw.leaves[: self.capacity]

    @property
    def nbytes(self) -> int:
        return self.masses.nbytes * (1 if self._raw is self.masses else 2)

    def _smallest_mass(self) -> float:
        """The smallest mass above zero; infinite if there is none."""
        if not self._smallest.item(1):
            _find_smallest(self.masses.leaves, self._smallest)
        return self._smallest.item(0)

    def weights(self, slots: np.ndarray, beta: float) -> np.ndarray:
        """`(q_min / q) ** beta` as float32, for drawn slots of mass q, and the least mass."""
        out = np.empty(len(slots), np.float32)
        _weights(self.masses.leaves, self._smallest_mass(), float(beta), slots, out)
        return out

    def raw_tree(self) -> Tree:
        if self._raw_sums_stale:
            self._raw.rebuild()
            self._raw_sums_stale = False
        return self._raw

    def check(self, value: Any) -> float:
        """One priority as a float, or a ValueError."""
        if type(value) is float and 0 <= value <= self._limit:
            return value
        return self.check_many(value, ()).item()

    def check_many(self, values: Any, shape: tuple[int, ...]) -> np.ndarray:
        """Priorities of the given shape as a flat float64 array, or a ValueError."""
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"Priorities must be numbers, got {values!r}.")
        if array.shape != shape:
            raise ValueError(f"arg has shape {array.shape}, expected {shape}")
        array = array.astype(np.float64).reshape(-1)
        if (entry := _first_bad(array, self._limit)) >= 0:
            rule = "nonnegative" if array[entry] < 0 else f"finite, and at most {self._limit:.3g}"
            where = f" at entry {entry}" if shape else ""
            raise ValueError(f"Sum tree values should be {rule}. Got {array[entry]}{where}")
        return array

    def set(self, slot: int, value: float) -> None:
        """Sets one checked priority."""
        mass = _assign(
            self._raw.leaves, self.masses.leaves, self._smallest, self.alpha, slot, value
        )
        self.masses.set(slot, mass)
        self._raw_sums_stale = self._raw is not self.masses
        if value > self.largest_seen:
            self.largest_seen = value

    def set_many(self, slots: np.ndarray, values: np.ndarray) -> None:
        """Sets checked priorities. The last duplicate wins."""
        masses = np.empty(len(values))
        state = self._raw.leaves, self.masses.leaves, self._smallest
        largest = _assign_many(*state, self.alpha, slots, values, masses)
        self.masses.set_many(slots, masses)
        self._raw_sums_stale = self._raw is not self.masses
        self.largest_seen = max(self.largest_seen, largest)

    def rebuild(self) -> None:
        if self._raw is not self.masses:
            _masses(self._raw.leaves, self.alpha, self.masses.leaves)
            self._raw_sums_stale = True
        self.masses.rebuild()
        self._smallest[:] = 0


@kernel
def _mass(priority: float, alpha: float) -> float:
    """Every mass comes from here, so one that a load works out again has the very same bits."""
    return priority if priority == 0 or alpha == 1 else priority**alpha


@kernel
def _masses(priorities: np.ndarray, alpha: float, out: np.ndarray) -> None:
    for i, priority in enumerate(priorities):
        out[i] = _mass(priority, alpha)


@inlined
def _replaced(least: float, count: float, old: float, new: float) -> tuple[float, float]:
    """The smallest mass and its count, once one mass has changed."""
    count -= old == least > 0
    if 0 < new <= least:
        return new, count + 1 if new == least else 1.0
    return least, count


@kernel
def _assign(
    raw: np.ndarray, masses: np.ndarray, smallest: np.ndarray, alpha: float, slot: int, value: float
) -> float:
    mass = _mass(value, alpha)
    smallest[0], smallest[1] = _replaced(smallest[0], smallest[1], masses[slot], mass)
    raw[slot], masses[slot] = value, mass
    return mass


@kernel
def _assign_many(
    raw: np.ndarray,
    masses: np.ndarray,
    smallest: np.ndarray,
    alpha: float,
    slots: np.ndarray,
    values: np.ndarray,
    out: np.ndarray,
) -> float:
    largest = 0.0
    for i, value in enumerate(values):  # The powers take long enough to hide the cache misses.
        prefetch(np.int64(raw.ctypes.data) + 8 * slots[i])
        out[i], largest = _mass(value, alpha), max(largest, value)
    for i, slot in enumerate(slots):
        smallest[0], smallest[1] = _replaced(smallest[0], smallest[1], masses[slot], out[i])
        raw[slot], masses[slot] = values[i], out[i]
    return largest


@kernel
def _find_smallest(masses: np.ndarray, smallest: np.ndarray) -> None:
    least, count = np.inf, 0
    for mass in masses:
        if 0 < mass <= least:
            least, count = mass, count + 1 if mass == least else 1
    smallest[0], smallest[1] = least, count


@brief
def _weights(
    masses: np.ndarray, smallest: float, beta: float, slots: np.ndarray, out: np.ndarray
) -> None:
    for slot in slots:
        prefetch(np.int64(masses.ctypes.data) + 8 * slot)
    for i, slot in enumerate(slots):
        out[i] = (smallest / masses[slot]) ** beta


@brief
def _first_bad(values: np.ndarray, limit: float) -> int:
    for i, value in enumerate(values):
        if not 0 <= value <= limit:
            return i
    return -1
