"""A sum tree in float64 whose parents are recomputed from their children, so nothing drifts."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from replay.core.jit import inlined, kernel, prefetch, prepared

_CACHED_WIDTH = 1 << 13  # Levels of up to this many nodes stay in the cache.


class Tree:
    """Non-negative leaves and their partial sums, as a binary heap with the root at 1."""

    def __init__(self, capacity: int) -> None:
        self._width = 1 << (capacity - 1).bit_length()
        self._heap = np.zeros(2 * self._width)

    @functools.cached_property
    def leaves(self) -> np.ndarray:
        """A view of the leaves. After writing to it, call `rebuild` before using the sums."""
        return self._heap[self._width :]

    def __getstate__(self) -> dict[str, Any]:
        return {"_width": self._width, "_heap": self._heap}  # A pickled view would be a copy.

    @property
    def total(self) -> float:
        return self._heap.item(1)

    @property
    def nbytes(self) -> int:
        return self._heap.nbytes

    def levels(self) -> list[np.ndarray]:
        """Views of the levels, root first."""
        return [self._heap[1 << depth : 2 << depth] for depth in range(self._width.bit_length())]

    def set(self, leaf: int, value: float) -> None:
        _set_one(self._heap, leaf, value)

    def set_many(self, leaves: np.ndarray, values: np.ndarray) -> None:
        """Sets int64 `leaves` to float64 `values`. The last duplicate wins."""
        _set_many(self._heap, leaves, values)

    def rebuild(self) -> None:
        levels = self.levels()
        for parents, children in zip(levels[-2::-1], levels[::-1], strict=False):
            np.add(children[::2], children[1::2], out=parents)

    def find(self, fractions: np.ndarray, stratified: bool = False) -> np.ndarray:
        """The leaf at each fraction of the total, or of its own equal part of it if `stratified`.

        While the total is positive, no leaf of zero is found. `fractions` is overwritten.
        """
        leaves = np.empty(len(fractions), np.int64)
        _find(self._heap, fractions, stratified, leaves)
        return leaves

    def finder(self, fractions: np.ndarray, leaves: np.ndarray) -> Callable[[], bool]:
        """A stratified `find` between these arrays. It returns whether the total is positive."""
        return prepared(_find, self._heap, fractions, True, leaves)


@kernel
def _set_one(heap: np.ndarray, leaf: int, value: float) -> None:
    node = len(heap) // 2 + leaf
    heap[node] = value
    while node > 1:
        node >>= 1
        heap[node] = heap[2 * node] + heap[2 * node + 1]


@kernel
def _set_many(heap: np.ndarray, leaves: np.ndarray, values: np.ndarray) -> None:
    width, height, one = len(heap) // 2, 1, np.uint64(1)
    while width >> height > len(leaves):
        height += 1
    for i in range(len(leaves)):
        node, total = np.uint64(width + leaves[i]), values[i]
        heap[node] = total
        for _ in range(height - 1):
            total += heap[node ^ one]
            node >>= one
            heap[node] = total
    # The levels above have fewer nodes than there are leaves to follow.
    for parent in range((2 * width >> height) - 1, 0, -1):
        heap[np.uint64(parent)] = heap[np.uint64(2 * parent)] + heap[np.uint64(2 * parent + 1)]


@inlined
def _descend(heap: np.ndarray, node: int, target: float) -> tuple[int, float]:
    left, right = heap[np.uint64(2 * node)], heap[np.uint64(2 * node + 1)]
    # Rounding can leave a target beyond the mass below it: an empty side is never taken.
    go_right = (target >= left) & (right > 0)
    return 2 * node + go_right, target - left * go_right


@kernel
def _find(heap: np.ndarray, targets: np.ndarray, stratified: bool, nodes: np.ndarray) -> bool:
    # The whole batch descends a level at a time, without branches, so that cache misses overlap.
    width, start = len(heap) // 2, np.int64(heap.ctypes.data)
    for i, fraction in enumerate(targets):
        nodes[i] = 1
        targets[i] = ((i + fraction) / len(targets) if stratified else fraction) * heap[1]
    level = 1
    while level < width:
        level *= 2
        if _CACHED_WIDTH < level < width:
            for i in range(len(nodes)):
                nodes[i], targets[i] = _descend(heap, nodes[i], targets[i])
                prefetch(start + 16 * nodes[i])
        else:
            for i in range(len(nodes)):
                nodes[i], targets[i] = _descend(heap, nodes[i], targets[i])
    for i in range(len(nodes)):
        nodes[i] -= width
    return heap[1] > 0
