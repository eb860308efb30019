"""Nested plain values as JSON, with their arrays set aside.

A dict becomes `{"dict": pairs}`, and an array `{"array": its label}`. An *exact* tree also has
`{"tuple": items}` and `{"scalar": its label}`. Without those, which replay checkpoints lack, lists
come back as tuples, and numpy's scalars as Python's.
"""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np


def to_json(tree: Any, set_aside: Callable[[np.ndarray], int | str], exact: bool) -> Any:
    """Returns JSON values. `set_aside` stores an array, and returns a label for it."""

    def encode(value: Any) -> Any:
        match value:
            case np.generic() if not exact:
                return encode(value.item())
            case np.ndarray() | np.generic() if not value.dtype.hasobject:
                kind = "array" if isinstance(value, np.ndarray) else "scalar"
                stored = np.asarray(value).view(storable(value.dtype))
                lost = {} if stored.dtype == value.dtype else {"dtype": value.dtype.name}
                return {kind: set_aside(stored), **lost}
            case dict():
                return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
            case tuple() if exact:
                return {"tuple": [encode(item) for item in value]}
            case tuple() | list():
                return [encode(item) for item in value]
            case None | str() | int() | float():
                return value
        raise TypeError(f"A checkpoint holds plain values and arrays, not {type(value).__name__}.")

    return encode(tree)


def from_json(tree: Any, arrays: Any, exact: bool) -> Any:
    """Returns the tree that `to_json` was given. `arrays[label]` is what it set aside."""

    def decode(value: Any) -> Any:
        match value:
            case {"array": label} | {"scalar": label}:
                array = arrays[label]
                if "dtype" in value:
                    array = array.view(dtype_named(value["dtype"]))
                return array if "array" in value else array[()]
            case {"dict": pairs}:
                return {decode(key): decode(item) for key, item in pairs}
            case {"tuple": items}:
                return tuple(map(decode, items))
            case list():
                return (list if exact else tuple)(map(decode, value))
            case dict():
                raise ValueError(f"it holds an unknown kind of value, with keys {list(value)}")
        return value

    return decode(tree)


def storable(dtype: np.dtype) -> np.dtype:
    """Raw bytes for a dtype that another package adds to numpy, since npy cannot name those."""
    return np.dtype(f"V{dtype.itemsize}") if dtype.isbuiltin == 2 else dtype


def dtype_named(name: str) -> np.dtype:
    """Like `np.dtype`, but knows bfloat16 and its kin before anything has imported them."""
    if name.startswith(("bfloat", "float", "int", "uint")) and name not in np.sctypeDict:
        importlib.import_module("ml_dtypes")
    return np.dtype(name)
