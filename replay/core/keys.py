"""Taking in the keys that a caller hands back."""

from typing import Any

import numpy as np

from replay.core.fields import as_array


def as_keys(keys: Any) -> np.ndarray:
    """Keys as an array of 64-bit or, if JAX has narrowed them, of 32-bit integers."""
    array = as_array("keys", keys)
    if not array.size:
        return array.astype(np.int64)
    if array.dtype.kind not in "iu" or array.dtype.itemsize < 4:
        raise TypeError(f"keys must be the int64 'keys' of a batch, got dtype {array.dtype}.")
    return array


def widen(keys: np.ndarray, newest: int, bits: int = 32) -> np.ndarray:
    """The latest keys, up to `newest`, whose lowest `bits` are these. All ones stays -1: no key."""
    ones = (1 << bits) - 1
    low = keys.astype(np.int64) & ones
    wide = newest - ((newest - low) & ones)
    # One that would be negative was never given out. Left as it is, it is found to be missing.
    return np.where(low == ones, -1, np.where(wide < 0, low, wide))
