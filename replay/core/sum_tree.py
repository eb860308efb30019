"""A sum tree in float64 whose parents are recomputed from their children, so nothing drifts."""

from collections.abc import Callable

import numpy as np

from replay.core.jit import inlined, kernel, prepared
from replay.core.memory import prefetch

_CACHED_WIDTH = 1 << 13  # Levels of up to this many nodes stay in the cache.


class Tree:
    """Non-negative leaves and their partial sums, as a binary heap with the root at 1."""

    def __init__(self, capacity: int) -> None:
        self._width = 1 << (capacity - 1).bit_length()
        self.heap = np.zeros(2 * self._width)
        self.leaves = self.heap[self._width :]  # After writing to them, call `rebuild`.

    @property
    def total(self) -> float:
        """The sum of all leaves."""
        return self.heap.item(1)

    def levels(self) -> list[np.ndarray]:
        """Views of the levels, root first."""
        return [self.heap[1 << depth : 2 << depth] for depth in range(self._width.bit_length())]

    def set_many(self, leaves: np.ndarray, values: np.ndarray) -> None:
        """Sets int64 `leaves` to float64 `values`. The last duplicate wins."""
        set_leaves(self.heap, leaves, values)

    def rebuild(self) -> None:
        """Works out every sum from the leaves."""
        sum_below(self.heap, self._width)

    def find(self, fractions: np.ndarray, stratified: bool = False) -> np.ndarray:
        """The leaf at each fraction of the total, or of its own equal part of it if `stratified`.

        While the total is positive, no leaf of zero is found. `fractions` is overwritten.
        """
        leaves = np.empty(len(fractions), np.int64)
        _find(self.heap, fractions, stratified, leaves)
        return leaves

    def find_without(self, hidden: np.ndarray, fractions: np.ndarray) -> tuple[np.ndarray, float]:
        """`find`, and the total, as they would be if the `hidden` leaves were zero."""
        leaves = np.empty(len(fractions), np.int64)
        masses = self.leaves[hidden]
        total = _find_without(self.heap, hidden, np.zeros(len(hidden)), masses, fractions, leaves)
        return leaves, total

    def finder(self, fractions: np.ndarray, leaves: np.ndarray) -> Callable[[], bool]:
        """A stratified `find` between these arrays. It returns whether the total is positive."""
        return prepared(_find, self.heap, fractions, True, leaves)


@kernel
def set_leaf(heap: np.ndarray, leaf: int, value: float, levels: int) -> None:
    """Sets a leaf, and the sums on up to so many levels above it."""
    one = np.uint64(1)  # Unsigned indices spare the test for a negative one.
    node = np.uint64(len(heap) // 2 + leaf)
    heap[node] = value
    while levels and node > one:
        value += heap[node ^ one]  # Its sibling.
        node >>= one
        heap[node] = value
        levels -= 1


@kernel
def set_leaves(heap: np.ndarray, leaves: np.ndarray, values: np.ndarray) -> None:
    """Sets leaves, and all the sums above them."""
    # Near the root there are fewer nodes than leaves to follow, so those levels are done whole.
    levels = 0
    while len(heap) >> (levels + 2) > len(leaves):
        levels += 1
    for i in range(len(leaves)):
        set_leaf(heap, leaves[i], values[i], levels)
    sum_below(heap, len(heap) >> (levels + 1))


@kernel
def sum_below(heap: np.ndarray, stop: int) -> None:
    """Works out the nodes whose numbers are below `stop`, from their children."""
    for parent in range(stop - 1, 0, -1):
        heap[np.uint64(parent)] = heap[np.uint64(2 * parent)] + heap[np.uint64(2 * parent + 1)]


@inlined
def _descend(heap: np.ndarray, node: int, target: float) -> tuple[int, float]:
    left = heap[np.uint64(2 * node)]
    right = heap[np.uint64(2 * node + 1)]
    # Rounding can leave a target beyond the mass below it: an empty side is never taken.
    go_right = (target >= left) & (right > 0)
    return 2 * node + go_right, target - left * go_right


@kernel
def _find(heap: np.ndarray, targets: np.ndarray, stratified: bool, nodes: np.ndarray) -> bool:
    """The whole batch descends a level at a time, with no branch, so that cache misses overlap."""
    width = len(heap) // 2
    start = np.int64(heap.ctypes.data)
    for i, fraction in enumerate(targets):
        nodes[i] = 1
        targets[i] = ((i + fraction) / len(targets) if stratified else fraction) * heap[1]
    level = 1
    while level < width:
        level *= 2
        if _CACHED_WIDTH < level < width:
            for i in range(len(nodes)):
                nodes[i], targets[i] = _descend(heap, nodes[i], targets[i])
                prefetch(start + 16 * nodes[i])  # Its two children.
        else:
            for i in range(len(nodes)):
                nodes[i], targets[i] = _descend(heap, nodes[i], targets[i])
    for i in range(len(nodes)):
        nodes[i] -= width
    return heap[1] > 0


@kernel
def _find_without(
    heap: np.ndarray,
    hidden: np.ndarray,
    zeros: np.ndarray,
    masses: np.ndarray,
    targets: np.ndarray,
    nodes: np.ndarray,
) -> float:
    """Hides and restores within one kernel, so that nothing ever sees the leaves at zero."""
    set_leaves(heap, hidden, zeros)
    total = heap[1]
    _find(heap, targets, False, nodes)
    set_leaves(heap, hidden, masses)
    return total
