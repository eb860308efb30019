"""A sum tree in float64 whose parents are recomputed from their children, so nothing drifts."""

import functools
from typing import Any

import numpy as np

from replay.core.jit import kernel, prefetch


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


@kernel
def _set_one(heap: np.ndarray, leaf: int, value: float) -> None:
    node = len(heap) // 2 + leaf
    heap[node] = value
    while node > 1:
        node >>= 1
        heap[node] = heap[2 * node] + heap[2 * node + 1]


@kernel
def _set_many(heap: np.ndarray, leaves: np.ndarray, values: np.ndarray) -> None:
    width = len(heap) // 2
    for i, leaf in enumerate(leaves):
        heap[width + leaf] = values[i]
    height = 1
    while width >> height > len(leaves):
        for leaf in leaves:
            node = np.uint64((width + leaf) >> height)
            heap[node] = heap[node + node] + heap[node + node + np.uint64(1)]
        height += 1
    # The levels above have fewer nodes than there are leaves to follow.
    for parent in range((2 * width >> height) - 1, 0, -1):
        heap[parent] = heap[2 * parent] + heap[2 * parent + 1]


@kernel
def _find(heap: np.ndarray, targets: np.ndarray, stratified: bool, nodes: np.ndarray) -> None:
    # The whole batch descends a level at a time, without branches, so that cache misses overlap.
    width, start = len(heap) // 2, np.int64(heap.ctypes.data)
    for i, fraction in enumerate(targets):
        nodes[i] = 1
        targets[i] = ((i + fraction) / len(targets) if stratified else fraction) * heap[1]
    level = 1
    while level < width:
        for i in range(len(nodes)):
            child = np.uint64(2 * nodes[i])
            left, right = heap[child], heap[child + np.uint64(1)]
            # Rounding can leave a target beyond the mass below it: an empty side is never taken.
            go_right = (targets[i] >= left) & (right > 0)
            targets[i] -= left * go_right
            nodes[i] = node = 2 * nodes[i] + go_right
            prefetch(start + 16 * node if node < width else start)
        level *= 2
    for i in range(len(nodes)):
        nodes[i] -= width
