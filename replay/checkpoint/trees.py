"""Nested state as JSON, with its arrays set aside as a run of npy records."""

from typing import Any

import numpy as np

from replay.checkpoint import npy


def encode(tree: Any, records: list[bytes]) -> Any:
    """Dicts become `{"dict": pairs}`, tuples lists, and arrays `{"array": number in records}`."""
    if isinstance(tree, dict):
        return {"dict": [[key, encode(value, records)] for key, value in tree.items()]}
    if isinstance(tree, tuple | list):
        return [encode(value, records) for value in tree]
    if isinstance(tree, np.ndarray):
        records.append(npy.encode(tree))
        lost = {} if npy.on_disk(tree.dtype) == tree.dtype else {"dtype": tree.dtype.name}
        return {"array": len(records) - 1, **lost}
    return tree


def decode(tree: Any, data: bytes | bytearray) -> Any:
    arrays, offset = [], 0
    while offset < len(data):
        array, offset = npy.decode(data, offset)
        arrays.append(array)
    return _decode(tree, arrays)


def _decode(tree: Any, arrays: list[np.ndarray]) -> Any:
    if isinstance(tree, list):
        return tuple(_decode(value, arrays) for value in tree)
    if not isinstance(tree, dict):
        return tree
    if "dict" in tree:
        return {key: _decode(value, arrays) for key, value in tree["dict"]}
    array = arrays[tree["array"]]
    return array.view(tree["dtype"]) if "dtype" in tree else array
