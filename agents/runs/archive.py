"""Nested plain values and arrays in one `.npz` file, which is read without pickle."""

import json
import math
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from agents.runs import layout

_TREE = "tree"


def write(path: Path, tree: Any) -> None:
    """Saves dicts, lists, tuples, strings, numbers, None and arrays, nested in any way."""
    arrays: dict[str, Any] = {}
    text = json.dumps(_encode(tree, arrays))
    arrays[_TREE] = np.frombuffer(text.encode(), np.uint8)
    with layout.replacing(path) as file:
        np.savez(file, **arrays)


def read(path: Path) -> Any:
    """Returns what `write` saved. No array can be larger than the file."""
    if not path.is_file():
        raise FileNotFoundError(f"Missing file: {path}")
    size = path.stat().st_size
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                if sum(member.file_size for member in archive.infolist()) > size:
                    raise ValueError("it declares more bytes than it has")
                arrays = {
                    Path(name).stem: _read_array(archive, name) for name in archive.namelist()
                }
            return _decode(json.loads(arrays[_TREE].tobytes()), arrays)
        except Exception as error:  # zipfile and numpy raise a dozen kinds for bad bytes.
            raise layout.DamagedRunError(f"{path} is damaged: {error}") from error


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        np.lib.format.read_magic(member)
        shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(member)
        data = member.read()
    if dtype.hasobject or math.prod(shape) * dtype.itemsize != len(data):
        raise ValueError(f"{name} does not hold the array that it declares")
    return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran_order else "C").copy()


def _encode(value: Any, arrays: dict[str, Any]) -> Any:
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        name = str(len(arrays))
        arrays[name] = value
        return {"array" if isinstance(value, np.ndarray) else "scalar": name}
    if isinstance(value, dict):
        return {"dict": [[_encode(k, arrays), _encode(v, arrays)] for k, v in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": [_encode(item, arrays) for item in value]}
    if isinstance(value, list):
        return [_encode(item, arrays) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"A checkpoint holds plain values and arrays, not {type(value).__name__}.")


def _decode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    match value:
        case {"array": name}:
            return arrays[name]
        case {"scalar": name}:
            return arrays[name][()]
        case {"dict": pairs}:
            return {_decode(k, arrays): _decode(v, arrays) for k, v in pairs}
        case {"tuple": items}:
            return tuple(_decode(item, arrays) for item in items)
        case list():
            return [_decode(item, arrays) for item in value]
    return value
