"""Arrays for batches: aligned for DLPack, and reused once nobody can see them any more."""

import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from replay.core.fields import Field
from replay.core.jit import address_of

ALIGNMENT = 64  # What TensorFlow and JAX need to take an array without a copy.


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An uninitialised array that starts at a multiple of `ALIGNMENT`."""
    block = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, block, -address_of(block) % ALIGNMENT)


def aligned_copy(values: Any) -> np.ndarray:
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
        self.arrays = [aligned_empty(field.shape, field.dtype) for field in fields]
        self.nbytes = sum(field.nbytes for field in fields)
        self._blocks = [array.base for array in self.arrays]
        self._unseen = 0

    def seal(self) -> None:
        """Declares that the views that exist now are the owner's own."""
        self._unseen = self._references()

    def is_free(self) -> bool:
        return self._references() == self._unseen

    def _references(self) -> int:
        return sum(map(sys.getrefcount, self._blocks))
