"""The kernels that move bytes: a grid of slots in, batch arrays out.

They take addresses rather than arrays, so one call serves all columns whatever their dtypes.
The caller keeps those arrays alive, and makes sure that every slot is in range or `NO_ROW`.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from replay.core.columns import Source
from replay.core.fields import Field
from replay.core.jit import LINE, address_of, copy_bytes, inlined, kernel, pointer, prefetch, weave

NO_ROW = -1  # In a grid: a row of zeros.
_DEEPEST_WEAVE = 16  # Deeper shuffles take too long to compile.
_TILE = 64
_AHEAD = 32  # Small rows are each a cache miss; this many are fetched at once.


class Move(NamedTuple):
    """Fills `out` with the rows that the last `depth` slots of each line of `grid` name."""

    source: Source
    field: Field
    grid: np.ndarray  # [N, K] int64, contiguous
    depth: int
    out: np.ndarray  # [N, *shape, depth] if `interleaved`, or else [N, depth, *shape]
    interleaved: bool = False


class Gather:
    """Moves of N lines each, prepared once and run whenever their grids have been filled anew.

    It holds only addresses: no grid, output or column is kept alive by it.
    """

    def __init__(self, moves: Sequence[Move]) -> None:
        tables: dict[Any, list[tuple[int, ...]]] = {}
        for move in moves:
            tables.setdefault(_kernel_for(move), []).append(_describe(move))
        self._calls = [(run, np.array(table, np.int64)) for run, table in tables.items()]
        # A line of zeros, then room to decode each frame of a stack.
        depth = max((move.depth for move in moves if move.source.chunks), default=0)
        width = max((move.field.nbytes for move in moves), default=0)
        self._scratch = np.zeros((1 + depth, width // 64 * 64 + 64), np.uint8)

    def run(self) -> None:
        for run, table in self._calls:
            run(table, self._scratch)


def read_rows(source: Source, field: Field, slots: np.ndarray) -> np.ndarray:
    """The rows at `slots`, as a new array `[*slots.shape, *field.shape]`."""
    grid = np.ascontiguousarray(slots, np.int64).reshape(-1, 1)
    out = np.empty(slots.shape + field.shape, field.dtype)
    Gather([Move(source, field, grid, 1, out)]).run()
    return out


def _describe(move: Move) -> tuple[int, ...]:
    """A move as a line of the table that the kernels read."""
    count, stride = move.grid.shape
    first = address_of(move.grid) + 8 * (stride - move.depth)
    return (*move.source, move.field.nbytes, first, count, stride, move.depth, address_of(move.out))


def _kernel_for(move: Move) -> Any:
    if move.interleaved and move.depth > 1:
        return _interleaver(move.depth, move.field.dtype.itemsize)
    return _copy


@inlined
def _unpack(table: np.ndarray, move: int) -> tuple[int, ...]:
    at = pointer(np.int64(table.ctypes.data) + 64 * move, np.int64)
    return at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7]


@inlined
def _find(rows: int, chunks: int, size: int, slot: int, zeros: int, room: int) -> int:
    """The address of a row's bytes, after decoding them into `room` if need be."""
    if slot < 0:
        return zeros
    if chunks == 0:
        return rows + slot * size
    return _decode(rows, chunks, size, slot, zeros, room)


@kernel
def _decode(index_at: int, chunks: int, size: int, slot: int, zeros: int, room: int) -> int:
    """Reads the format that `compressed` describes."""
    index = pointer(index_at, np.uint32)
    number, place = np.int64(index[2 * slot]), np.int64(index[2 * slot + 1])
    if number == 0:
        return zeros
    chunk = pointer(chunks, np.int64)[number]
    record_at = chunk + 4 * (place >> 1)
    if not place & 1:
        return record_at
    record, frame = pointer(record_at, np.uint32), pointer(room, np.uint32)
    count = np.int64(record[1])
    copy_bytes(room, chunk + 4 * np.int64(record[0]), size)
    gaps = pointer(record_at + 8 + 4 * count, np.uint8)
    word = 0
    for entry in range(count):
        word += gaps[entry]
        frame[word] = record[2 + entry]
    return room


@inlined
def _prefetch_row(table: np.ndarray, move: int, line: int) -> None:
    rows, chunks, size, grid_at, _, stride, _, _ = _unpack(table, move)
    if chunks == 0:
        row = rows + max(0, pointer(grid_at, np.int64)[line * stride]) * size
        prefetch(row)
        prefetch(row + size - 1)


@kernel
def _copy(table: np.ndarray, scratch: np.ndarray) -> None:
    zeros = np.int64(scratch.ctypes.data)
    room = zeros + scratch.shape[1]
    for move in range(len(table)):
        for line in range(min(_AHEAD, table[move, 4])):
            _prefetch_row(table, move, line)
    for move in range(len(table)):
        rows, chunks, size, grid_at, count, stride, depth, out = _unpack(table, move)
        grid = pointer(grid_at, np.int64)
        for line in range(count):
            if line + _AHEAD < count:
                _prefetch_row(table, move, line + _AHEAD)
            for frame in range(depth):
                row = _find(rows, chunks, size, grid[line * stride + frame], zeros, room)
                if size == 4:  # The usual scalar is not worth a call to memcpy.
                    copy_bytes(out, row, 4)
                else:
                    copy_bytes(out, row, size)
                out += size


@inlined
def _upcoming(table: np.ndarray, line: int, move: int, frame: int, otherwise: int) -> int:
    """The address of a frame of the stack after this one, if it is known without decoding."""
    line, move = (line, move + 1) if move + 1 < len(table) else (line + 1, 0)
    rows, chunks, size, grid_at, count, stride, _, _ = _unpack(table, move)
    if chunks or line >= count:
        return otherwise
    return rows + max(0, pointer(grid_at, np.int64)[line * stride + frame]) * size


@functools.cache
def _interleaver(depth: int, width: int) -> Any:
    """The kernel for stacks of `depth` frames, last axis, whose items are `width` bytes wide.

    With both known at compile time, interleaving costs little more than a copy. A state and its
    next state are done in turn, because they share frames.
    """
    item = np.dtype(f"u{width if width in (1, 2, 4, 8) else 1}")
    woven = depth if depth <= _DEEPEST_WEAVE and item.itemsize == width else 0
    arity = max(2, woven)

    def interleave(table: np.ndarray, scratch: np.ndarray) -> None:
        zeros = np.int64(scratch.ctypes.data)
        found, upcoming = np.empty(depth, np.int64), np.empty(depth, np.int64)
        for line in range(table[0, 4]):
            for move in range(len(table)):
                rows, chunks, size, grid_at, _, stride, _, out = _unpack(table, move)
                grid, out = pointer(grid_at, np.int64), out + line * size * depth
                for k in range(depth):
                    room = zeros + (1 + k) * scratch.shape[1]
                    found[k] = _find(rows, chunks, size, grid[line * stride + k], zeros, room)
                    upcoming[k] = _upcoming(table, line, move, k, found[k])
                if woven and size >= LINE:
                    frames, ahead = to_fixed_tuple(found, arity), to_fixed_tuple(upcoming, arity)
                    for start in range(0, size - LINE, LINE):
                        for k in range(arity):
                            prefetch(ahead[k] + start)
                        weave(out + start * depth, frames, start, item)
                    weave(out + (size - LINE) * depth, frames, size - LINE, item)
                    continue
                for start in range(0, size // width, _TILE):  # A tile stays in the cache.
                    for k in range(depth):
                        frame = found[k]
                        for i in range(start, min(start + _TILE, size // width)):
                            copy_bytes(out + (i * depth + k) * width, frame + i * width, width)

    # The name picks the cache file and the machine code's symbol, so each variant has its own.
    interleave.__qualname__ = interleave.__name__ = f"interleave_{depth}x{width}"
    return kernel(interleave)
