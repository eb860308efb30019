"""A checkpoint's state: JSON for the manifest, and its arrays as a run of npy records."""

from typing import Any

import numpy as np

from replay.checkpoint import npy
from replay.util import trees


def encode(tree: Any, records: list[bytes]) -> Any:
    """Returns the JSON, and appends a record for each array."""

    def set_aside(array: np.ndarray) -> int:
        records.append(npy.encode(array))
        return len(records) - 1

    return trees.to_json(tree, set_aside, exact=False)


def decode(tree: Any, data: bytes | bytearray) -> Any:
    """Returns the state, whose lists are now tuples and whose arrays are views of `data`."""
    arrays = []
    offset = 0
    while offset < len(data):
        array, offset = npy.decode(data, offset)
        arrays.append(array)
    return trees.from_json(tree, arrays, exact=False)
