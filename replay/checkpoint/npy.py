"""The npy format, read without trusting the sizes that it declares."""

import io
import math
import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from replay.util.trees import storable

MAGIC = npy_format.MAGIC_PREFIX
MAX_HEADER_BYTES = 10_100


class Header(NamedTuple):
    """What an npy file says of its array."""

    shape: tuple[int, ...]
    dtype: np.dtype
    fortran_order: bool
    size: int  # Of the header itself.

    @property
    def data_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def file_bytes(self) -> int:
        return self.size + self.data_bytes

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


def on_disk(dtype: np.dtype) -> np.dtype:
    """What a dtype reads back as: npy keeps only the width of one like bfloat16."""
    return npy_format.descr_to_dtype(npy_format.dtype_to_descr(storable(dtype)))


def encode_header(shape: tuple[int, ...], dtype: np.dtype) -> bytes:
    descr = npy_format.dtype_to_descr(storable(dtype))
    fields = {"descr": descr, "fortran_order": False, "shape": shape}
    npy_format.write_array_header_1_0(file := io.BytesIO(), fields)
    return file.getvalue()


def encode(array: np.ndarray) -> bytes:
    if array.dtype.hasobject:
        raise TypeError("an array of objects cannot be stored")
    return encode_header(array.shape, array.dtype) + array.tobytes()


def read_header(start: bytes, objects: bool = False) -> Header:
    """Parses the first bytes of a file. An array of objects is refused, unless `objects`."""
    file = io.BytesIO(start)
    readers = {(1, 0): npy_format.read_array_header_1_0, (2, 0): npy_format.read_array_header_2_0}
    if (version := npy_format.read_magic(file)) not in readers:
        raise ValueError(f"npy version {version} is not supported")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # numpy remarks on headers that Python 2 wrote.
        shape, fortran_order, dtype = readers[version](file)
    if (dtype.hasobject and not objects) or dtype.subdtype or any(size < 0 for size in shape):
        raise ValueError(f"it declares shape {shape} and dtype {dtype}")
    return Header(shape, dtype, fortran_order, file.tell())


def decode(data: bytes | bytearray, offset: int = 0) -> tuple[np.ndarray, int]:
    """The array at `offset`, as a view of `data`, and the offset of what follows it."""
    header = read_header(bytes(data[offset : offset + MAX_HEADER_BYTES]))
    start = offset + header.size
    if start + header.data_bytes > len(data):
        raise ValueError(f"it declares shape {header.shape}, but holds less")
    order: Any = "F" if header.fortran_order else "C"
    array = np.ndarray(header.shape, header.dtype, data, start, order=order)
    return array, start + header.data_bytes
