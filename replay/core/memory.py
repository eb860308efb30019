"""Raw memory access for kernels. Working on addresses lets one kernel serve every dtype."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

LINE = 64  # Bytes in a cache line.

_BYTES = ir.IntType(8).as_pointer()
_INT32 = ir.IntType(32)

# The C library's, for use in kernels.
malloc = types.ExternalFunction("malloc", types.int64(types.int64))
free = types.ExternalFunction("free", types.void(types.int64))
memcmp = types.ExternalFunction("memcmp", types.int32(types.int64, types.int64, types.int64))


def address_of(array: np.ndarray) -> int:
    """The address of an array's first byte. It is good only while the array lives."""
    return array.__array_interface__["data"][0]


@intrinsic
def pointer(context: Any, address: Any, dtype: Any) -> Any:
    """An address as a pointer to items of `dtype`."""
    result = types.CPointer(dtype.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(types.int64, dtype), generate


@intrinsic
def copy_bytes(context: Any, target: Any, source: Any, size: Any) -> Any:
    """`memcpy`. With a constant size, it compiles to a few plain moves."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target, source = (builder.inttoptr(value, _BYTES) for value in arguments[:2])
        memcpy = builder.module.declare_intrinsic("llvm.memcpy", [_BYTES, _BYTES, ir.IntType(64)])
        builder.call(memcpy, [target, source, arguments[2], ir.IntType(1)(0)])

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def clear_bytes(context: Any, target: Any, size: Any) -> Any:
    """`memset` to zero."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        memset = builder.module.declare_intrinsic("llvm.memset", [_BYTES, ir.IntType(64)])
        target = builder.inttoptr(arguments[0], _BYTES)
        builder.call(memset, [target, ir.IntType(8)(0), arguments[1], ir.IntType(1)(0)])

    return types.void(types.int64, types.int64), generate


@intrinsic
def prefetch(context: Any, address: Any) -> Any:
    """Starts to bring a line into the second-level cache. Any address will do."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        prototype = ir.FunctionType(ir.VoidType(), [_BYTES, _INT32, _INT32, _INT32])
        function = builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=prototype)
        line = builder.inttoptr(arguments[0], _BYTES)
        builder.call(function, [line, _INT32(0), _INT32(2), _INT32(1)])  # Read, level 2, data.

    return types.void(types.int64), generate


@intrinsic(prefer_literal=True)
def weave(context: Any, target: Any, sources: Any, offset: Any, width: Any) -> Any:
    """Interleaves items of a constant `width` from a tuple of addresses, by vector shuffles.

    It takes the items that fit in the `LINE` bytes at `offset` of each source. Item i of source k
    becomes item `i * len(sources) + k` of `target`.
    """
    items = LINE // width.literal_value
    lane_bytes = min(8, width.literal_value & -width.literal_value)  # The widest that divides it.
    lanes_per_item = width.literal_value // lane_bytes
    lanes = items * lanes_per_item

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def shuffle(left: Any, right: Any, order: list[int]) -> Any:
            mask = ir.Constant(ir.VectorType(_INT32, len(order)), order)
            return builder.shuffle_vector(left, right, mask)

        def load(source: int) -> Any:
            start = builder.add(builder.extract_value(arguments[1], source), arguments[2])
            vector = ir.VectorType(ir.IntType(8 * lane_bytes), lanes)
            return builder.load(builder.inttoptr(start, vector.as_pointer()), align=1)

        parts = list(map(load, range(sources.count)))
        while len(parts) > 2:  # Joins them in pairs; a shuffle takes two vectors of one length.
            parts += parts[-1:] * (len(parts) % 2)
            joined = list(range(2 * parts[0].type.count))
            parts = [shuffle(parts[i], parts[i + 1], joined) for i in range(0, len(parts), 2)]
        order = [
            source * lanes + item * lanes_per_item + lane
            for item in range(items)
            for source in range(sources.count)
            for lane in range(lanes_per_item)
        ]
        woven = shuffle(parts[0], parts[1], order)
        builder.store(woven, builder.inttoptr(arguments[0], woven.type.as_pointer()), align=1)

    return types.void(types.int64, sources, types.int64, width), generate
