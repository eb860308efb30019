"""Raw priorities, and the masses `priority ** alpha` that draws are proportional to."""

from typing import Any

import numpy as np

from replay.core.jit import kernel
from replay.core.sum_tree import MinTree, Tree

_LARGEST_MASS = 1e290  # Leaves room to sum any number of them.


class Priorities:
    """A priority for each slot."""

    def __init__(self, capacity: int, alpha: float = 1.0, with_minimum: bool = False) -> None:
        if not 0 <= alpha < np.inf:
            raise ValueError(f"alpha must be finite and not negative, got {alpha}.")
        self.capacity = capacity
        self.alpha = float(alpha)
        self.largest_seen = 1.0
        self.masses = Tree(capacity)
        # Sampling needs no sums of raw priorities, so they are brought up to date on demand.
        self._raw = self.masses if alpha == 1 else Tree(capacity)
        self._raw_sums_stale = False
        self._minima = MinTree(self.masses.leaves) if with_minimum else None
        self._limit = min(float(np.finfo(np.float32).max), _LARGEST_MASS ** (1 / max(alpha, 1)))

    @property
    def raw(self) -> np.ndarray:
        """A view of the priorities by slot. After writing to it, call `rebuild`."""
        return self._raw.leaves[: self.capacity]

    @property
    def nbytes(self) -> int:
        return self.masses.nbytes * (
            1 + (self._raw is not self.masses) + (self._minima is not None)
        )

    @property
    def smallest_mass(self) -> float:
        """The smallest mass above zero. It is kept only `with_minimum`."""
        assert self._minima is not None
        return self._minima.smallest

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
        self.masses.set(slot, _mass(value, self.alpha))
        if self._raw is not self.masses:
            self._raw.leaves[slot] = value
            self._raw_sums_stale = True
        if self._minima is not None:
            self._minima.update(np.array([slot]), self.masses.leaves)
        if value > self.largest_seen:
            self.largest_seen = value

    def set_many(self, slots: np.ndarray, values: np.ndarray) -> None:
        """Sets checked priorities. The last duplicate wins."""
        masses = np.empty(len(values))
        largest = _assign(self._raw.leaves, slots, values, self.alpha, masses)
        self.masses.set_many(slots, masses)
        if self._minima is not None:
            self._minima.update(slots, self.masses.leaves)
        self._raw_sums_stale = self._raw is not self.masses
        self.largest_seen = max(self.largest_seen, largest)

    def rebuild(self) -> None:
        if self._raw is not self.masses:
            _masses(self._raw.leaves, self.alpha, self.masses.leaves)
            self._raw_sums_stale = True
        self.masses.rebuild()
        if self._minima is not None:
            self._minima = MinTree(self.masses.leaves)


@kernel
def _mass(priority: float, alpha: float) -> float:
    """Every mass comes from here, so one that a load works out again has the very same bits."""
    return priority if priority == 0 or alpha == 1 else priority**alpha


@kernel
def _masses(priorities: np.ndarray, alpha: float, out: np.ndarray) -> None:
    for i, priority in enumerate(priorities):
        out[i] = _mass(priority, alpha)


@kernel
def _assign(
    raw: np.ndarray, slots: np.ndarray, values: np.ndarray, alpha: float, masses: np.ndarray
) -> float:
    largest = 0.0
    for i, value in enumerate(values):
        raw[slots[i]], masses[i], largest = value, _mass(value, alpha), max(largest, value)
    return largest


@kernel
def _first_bad(values: np.ndarray, limit: float) -> int:
    for i, value in enumerate(values):
        if not 0 <= value <= limit:
            return i
    return -1
