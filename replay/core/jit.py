"""Compiling kernels, and the raw memory access that lets one kernel serve every dtype.

numba invalidates a cached kernel only when the kernel's own file changes, so a kernel calls no
kernel of another file.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core import cgutils, types
from numba.extending import intrinsic


def kernel(function: Callable[..., Any]) -> Any:
    """Compiles `function` on first use, without the GIL, and caches it on disk if it can."""
    compiled = numba.njit(nogil=True, error_model="numpy")(function)
    # numba raises if neither the package's folder nor the user's cache is writable.
    with contextlib.suppress(RuntimeError):
        compiled.enable_caching()
    return compiled


def inlined(function: Callable[..., Any]) -> Any:
    """A helper for the kernels of the same file. Inlining saves counting references to arrays."""
    return numba.njit(inline="always", error_model="numpy")(function)


def address_of(array: np.ndarray) -> int:
    """The address of an array's first byte. It is good only while the array lives."""
    return array.__array_interface__["data"][0]


@intrinsic
def pointer(context: Any, address: Any, dtype: Any) -> Any:
    """In a kernel, an address as a pointer to items of `dtype`."""
    result = types.CPointer(dtype.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, dtype), generate


@intrinsic
def copy_bytes(context: Any, target: Any, source: Any, size: Any) -> Any:
    """In a kernel, `memcpy` between two addresses."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, source = (builder.inttoptr(value, cgutils.voidptr_t) for value in arguments[:2])
        cgutils.raw_memcpy(builder, target, source, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate
