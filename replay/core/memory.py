"""Raw memory access for kernels. Working on addresses lets one kernel serve every dtype."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from replay.core.jit import inlined, kernel

LINE = 64  # Bytes in a cache line.
VECTOR = 32  # Bytes in a vector register.

_BYTE = ir.IntType(8)
_BYTES = _BYTE.as_pointer()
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


@inlined
def is_zero(address: int, size: int) -> bool:
    """Whether so many bytes, at least one, are zero: the first is, and each equals the next."""
    return pointer(address, np.uint8)[0] == 0 and memcmp(address, address + 1, size - 1) == 0


@intrinsic
def _fence(context: Any) -> Any:
    return types.void(), lambda context, builder, signature, arguments: builder.fence("seq_cst")


@kernel
def fence() -> None:
    """Makes other cores see this thread's earlier reads and writes before its later ones."""
    _fence()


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
        def load(source: int) -> Any:
            start = builder.add(builder.extract_value(arguments[1], source), arguments[2])
            return _load(builder, start, lanes, lane_bytes)

        parts = list(map(load, range(sources.count)))
        while len(parts) > 2:  # Joins them in pairs; a shuffle takes two vectors of one length.
            parts += parts[-1:] * (len(parts) % 2)
            joined = list(range(2 * parts[0].type.count))
            parts = [_shuffle(builder, joined, *parts[i : i + 2]) for i in range(0, len(parts), 2)]
        order = [
            source * lanes + item * lanes_per_item + lane
            for item in range(items)
            for source in range(sources.count)
            for lane in range(lanes_per_item)
        ]
        _store(builder, arguments[0], _shuffle(builder, order, *parts))

    return types.void(types.int64, sources, types.int64, width), generate


@intrinsic(prefer_literal=True)
def spread(context: Any, target: Any, source: Any, depth: Any, width: Any) -> Any:
    """`weave` for `depth` equal sources, with a constant `width` that divides 8."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        offset = arguments[0].type
        for start in range(0, LINE, 8):
            piece = _load(builder, builder.add(arguments[1], offset(start)), 8)
            piece = builder.bitcast(piece, ir.IntType(64))
            items = _repeat(builder, piece, depth.literal_value, width.literal_value)
            _store(builder, builder.add(arguments[0], offset(start * depth.literal_value)), items)

    return types.void(types.int64, types.int64, depth, width), generate


@intrinsic(prefer_literal=True)
def xor_spread(context: Any, target: Any, word: Any, first: Any, depth: Any, width: Any) -> Any:
    """XORs a 4-byte word into frames `first` and later of a woven stack, in one vector step.

    `target` is where the stack has that word of its frames. The constant `width` divides 4.
    """
    size = 4 * depth.literal_value
    frames = [byte // width.literal_value % depth.literal_value for byte in range(size)]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        items = _repeat(builder, arguments[1], depth.literal_value, width.literal_value)
        firsts = _repeat(builder, arguments[2], size, 1)
        chosen = builder.icmp_unsigned(">=", ir.Constant(items.type, frames), firsts)
        change = builder.and_(items, builder.sext(chosen, items.type))
        _store(builder, arguments[0], builder.xor(_load(builder, arguments[0], size), change))

    return types.void(types.int64, types.uint32, types.uint8, depth, width), generate


@intrinsic
def add_bytes(context: Any, target: Any, left: Any, right: Any) -> Any:
    """Adds `VECTOR` bytes to as many others, each modulo 256."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        left, right = (_load(builder, address, VECTOR) for address in arguments[1:])
        _store(builder, arguments[0], builder.add(left, right))

    return types.void(types.int64, types.int64, types.int64), generate


def _load(builder: Any, address: Any, lanes: int, lane_bytes: int = 1) -> Any:
    vector = ir.VectorType(ir.IntType(8 * lane_bytes), lanes)
    return builder.load(builder.inttoptr(address, vector.as_pointer()), align=1)


def _store(builder: Any, address: Any, vector: Any) -> None:
    builder.store(vector, builder.inttoptr(address, vector.type.as_pointer()), align=1)


def _shuffle(builder: Any, order: list[int], *vectors: Any) -> Any:
    """The lanes that `order` names, out of one vector or of two that follow each other."""
    mask = ir.Constant(ir.VectorType(_INT32, len(order)), order)
    return builder.shuffle_vector(vectors[0], vectors[-1], mask)


def _repeat(builder: Any, number: Any, depth: int, width: int) -> Any:
    """The bytes of an integer, with each item of `width` bytes `depth` times over.

    Copying the whole integer first keeps the shuffle within each copy, so it is one instruction.
    """
    size = number.type.width // 8
    copies = _shuffle(builder, [0] * depth, builder.bitcast(number, ir.VectorType(number.type, 1)))
    sources = np.arange(size).reshape(-1, width).repeat(depth, 0).ravel()
    order = sources + np.arange(size * depth) // size * size
    return _shuffle(
        builder, order.tolist(), builder.bitcast(copies, ir.VectorType(_BYTE, len(order)))
    )
