"""Arrays for batches: aligned for DLPack, and reused once nobody can see them any more."""

import math
import mmap
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from replay.core.fields import Field
from replay.core.memory import address_of
from replay.util import nest

ALIGNMENT = 64  # What TensorFlow and JAX need to take an array without a copy.
_HUGE_PAGE = 2 << 20


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An uninitialised array that starts at a multiple of `ALIGNMENT`."""
    size = math.prod(shape) * dtype.itemsize
    block = np.empty(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, block, -address_of(block) % ALIGNMENT)


def _on_huge_pages(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """`aligned_empty`, with all of a large array on huge pages: writing it is a sixth faster."""
    size = math.prod(shape) * dtype.itemsize
    if sys.platform != "linux" or size < _HUGE_PAGE:
        return aligned_empty(shape, dtype)
    try:
        mapping = mmap.mmap(-1, size + 2 * _HUGE_PAGE, mmap.MAP_PRIVATE)
        mapping.madvise(mmap.MADV_HUGEPAGE)
    except OSError:
        return aligned_empty(shape, dtype)
    block = np.frombuffer(mapping, np.uint8)
    return np.ndarray(shape, dtype, block, -address_of(block) % _HUGE_PAGE)


def aligned_copies(batch: Any) -> Any:
    """A batch of aligned arrays that share no memory with the given ones."""
    return nest.map_leaves(aligned_copy, tuple(batch) if isinstance(batch, list) else batch)


def aligned_copy(values: Any) -> np.ndarray:
    """A copy of one array that starts at a multiple of `ALIGNMENT`."""
    array = np.asarray(values)
    if array.dtype.hasobject:
        return array.copy()
    result = aligned_empty(array.shape, array.dtype)
    result[...] = array
    return result


class Outputs:
    """One array for each element of a batch. Fresh pages cost more than filling them does.

    Every view of an array, and so every tensor made from one, refers to the array's block. The
    blocks' reference counts therefore tell whether a caller can still see the batch. Each element
    has its own block, so that keeping a batch's keys does not keep its frames.
    """

    def __init__(self, fields: Sequence[Field]) -> None:
        self.arrays = [_on_huge_pages(field.shape, field.dtype) for field in fields]
        self.nbytes = sum(field.nbytes for field in fields)
        self._names = [field.name for field in fields]
        self._blocks = [array.base for array in self.arrays]
        self._unseen = 0

    def views(self) -> dict[str, np.ndarray]:
        """The arrays by name, for a caller. While any of them lives, the outputs are not free."""
        return dict(zip(self._names, map(np.ndarray.view, self.arrays)))  # noqa: B905 (slower)

    def seal(self) -> None:
        """Declares that the views that exist now are the owner's own."""
        self._unseen = sum(map(sys.getrefcount, self._blocks))

    def is_free(self) -> bool:
        """Whether every view that was made since `seal` is gone."""
        return sum(map(sys.getrefcount, self._blocks)) == self._unseen
