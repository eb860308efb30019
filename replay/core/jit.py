"""Compiling kernels, and the raw memory access that lets one kernel serve every dtype.

numba invalidates a cached kernel only when the kernel's own file changes, so a kernel calls no
kernel of another file.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

LINE = 64  # Bytes in a cache line.

_entry_points: dict[Any, Callable[..., Any]] = {}


def kernel(function: Callable[..., Any]) -> Any:
    """Compiles `function` on first use, without the GIL, and caches it on disk if it can."""
    return _compiled(function, nogil=True)


def brief(function: Callable[..., Any]) -> Any:
    """A kernel that takes microseconds and allocates nothing.

    It keeps the GIL, since getting that back from a busy thread takes milliseconds, and it counts
    no references to its arrays.
    """
    return _compiled(function, _nrt=False)


def _compiled(function: Callable[..., Any], **options: bool) -> Any:
    compiled = numba.njit(error_model="numpy", **options)(function)
    # numba raises if neither the package's folder nor the user's cache is writable.
    with contextlib.suppress(RuntimeError):
        compiled.enable_caching()
    return compiled


def prepared(compiled: Any, *arguments: Any) -> Callable[[], Any]:
    """A kernel's call with these very arguments. Their types are looked up once, not per call."""
    key = compiled, *map(_type_key, arguments)
    if key not in _entry_points:
        _entry_points[key] = compiled.compile(tuple(map(numba.typeof, arguments)))
    return functools.partial(_entry_points[key], *arguments)


def _type_key(value: Any) -> Any:
    is_array = isinstance(value, np.ndarray)
    return (value.dtype, value.ndim, value.flags.num) if is_array else type(value)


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


@intrinsic
def prefetch(context: Any, address: Any) -> Any:
    """In a kernel, starts to bring a line into the second-level cache. Any address will do."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        flag = ir.IntType(32)
        prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, prototype, "llvm.prefetch.p0")
        line = builder.inttoptr(arguments[0], cgutils.voidptr_t)
        builder.call(function, [line, flag(0), flag(2), flag(1)])

    return types.void(types.int64), generate


@intrinsic
def weave(context: Any, target: Any, sources: Any, offset: Any, dtype: Any) -> Any:
    """In a kernel, interleaves the `LINE` bytes at `offset` of each of a tuple of addresses.

    Item i of source k goes to item `i * len(sources) + k` of `target`, by vector shuffles.
    """
    depth, lanes = sources.count, 8 * LINE // dtype.dtype.bitwidth

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def shuffle(left: Any, right: Any, order: list[int]) -> Any:
            mask = ir.Constant(ir.VectorType(ir.IntType(32), len(order)), order)
            return builder.shuffle_vector(left, right, mask)

        line = ir.VectorType(context.get_value_type(dtype.dtype), lanes).as_pointer()
        starts = (
            builder.add(at, arguments[2]) for at in cgutils.unpack_tuple(builder, arguments[1])
        )
        parts = [builder.load(builder.inttoptr(start, line), align=1) for start in starts]
        while len(parts) > 2:  # Joins them in pairs; a shuffle takes two vectors of one length.
            parts += parts[-1:] * (len(parts) % 2)
            joined = list(range(2 * parts[0].type.count))
            parts = [shuffle(parts[i], parts[i + 1], joined) for i in range(0, len(parts), 2)]
        order = [k * lanes + i for i in range(lanes) for k in range(depth)]
        woven = shuffle(parts[0], parts[1], order)
        builder.store(woven, builder.inttoptr(arguments[0], woven.type.as_pointer()), align=1)

    return types.void(types.int64, sources, types.int64, dtype), generate
