"""The kernels that move bytes: a grid of slots in, batch arrays out.

They take addresses rather than arrays, so one call serves all columns whatever their dtypes.
The caller keeps those arrays alive, and makes sure that every slot is in range or `NO_ROW`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from replay.core.codecs import delta
from replay.core.columns import Place
from replay.core.fields import Field
from replay.core.jit import inlined, long_kernel, prepared, to_fixed_tuple
from replay.core.memory import LINE, address_of, copy_bytes, pointer, prefetch, weave

NO_ROW = -1  # In a grid: a row of zeros.
_DEEPEST_WEAVE = 16  # Deeper shuffles take too long to compile.
_WIDEST_WEAVE = 12  # Wider items are copied as fast one by one.
_TILE = 64
_WORTH_TWO_THREADS = 3 << 20  # Bytes. With fewer, waking a thread costs more than it saves.
_AHEAD = 32  # Small rows are each a cache miss; this many are fetched at once.


class Move(NamedTuple):
    """Fills `out` with the rows that the last `depth` slots of each line of `grid` name."""

    place: Place
    field: Field
    grid: np.ndarray  # [N, K] int64, contiguous
    depth: int
    out: np.ndarray
    # A line's rows take turns in `out`, this many bytes at a time. With 0 they follow each other.
    width: int = 0


class Gather:
    """Moves of N lines each, prepared once and run whenever their grids have been filled anew.

    `run` does all of it. Large moves also have two `halves`, which may run side by side.

    It holds only addresses: no grid, output or column is kept alive by it.
    """

    def __init__(self, moves: Sequence[Move]) -> None:
        tables: dict[Any, list[tuple[int, ...]]] = {}
        for move in moves:
            tables.setdefault(_kernel_for(move), []).append(_describe(move))
        self._tables = [(run, np.array(table, np.int64)) for run, table in tables.items()]
        # Scratch memory has a row of zeros, and then room to decode each frame of a stack.
        depth = max((move.depth for move in moves if move.place.chunks), default=0)
        widest = max((move.field.nbytes for move in moves), default=0)
        self._scratch_shape = 1 + depth, widest // LINE * LINE + LINE
        count = len(moves[0].grid) if moves else 0
        self.run = self._part(0, count)
        self.halves: Sequence[Callable[[], None]] = ()
        if sum(move.out.nbytes for move in moves) >= _WORTH_TWO_THREADS:
            self.halves = self._part(0, count // 2), self._part(count // 2, count)

    def _part(self, first: int, stop: int) -> Callable[[], None]:
        scratch = np.zeros(self._scratch_shape, np.uint8)
        calls = [prepared(run, table, scratch, first, stop) for run, table in self._tables]
        return calls[0] if len(calls) == 1 else functools.partial(_call_all, calls)


def _call_all(calls: Sequence[Callable[[], None]]) -> None:
    for call in calls:
        call()


def read_rows(place: Place, field: Field, slots: np.ndarray) -> np.ndarray:
    """The rows at `slots`, as a new array `[*slots.shape, *field.shape]`."""
    grid = np.ascontiguousarray(slots, np.int64).reshape(-1, 1)
    out = np.empty(slots.shape + field.shape, field.dtype)
    Gather([Move(place, field, grid, 1, out)]).run()
    return out


def _describe(move: Move) -> tuple[int, ...]:
    """A move as a line of the table that the kernels read."""
    stride = move.grid.shape[1]
    first = address_of(move.grid) + 8 * (stride - move.depth)
    return (*move.place, move.field.nbytes, first, stride, move.depth, address_of(move.out))


def _kernel_for(move: Move) -> Any:
    if move.depth > 1 and 0 < move.width < move.field.nbytes:
        return _interleaver(move.depth, move.width)
    return _copy


@inlined
def _unpack(table: np.ndarray, move: int) -> tuple[int, ...]:
    """The inverse of `_describe`. A pointer spares the counting of references to a view."""
    at = pointer(np.int64(table.ctypes.data) + 56 * move, np.int64)
    return at[0], at[1], at[2], at[3], at[4], at[5], at[6]


@inlined
def _find(entries: int, chunks: int, size: int, slot: int, zeros: int, room: int) -> int:
    """The address of a row's bytes, after decoding them into `room` if need be."""
    if slot < 0:
        return zeros
    if chunks == 0:
        return entries + slot * size
    entry = pointer(entries + 8 * slot, np.uint32)
    if entry[0] == 0:
        return zeros
    return delta.decode(chunks, np.int64(entry[0]), np.int64(entry[1]), size, room)


@inlined
def _prefetch_row(rows: int, size: int, slot: int) -> None:
    prefetch(rows + slot * size)
    prefetch(rows + slot * size + size - 1)


@inlined
def _copy_row(out: int, row: int, size: int) -> None:
    """Short rows are not worth a call to memcpy: they go in fixed pieces, which may overlap."""
    if size == 4:
        copy_bytes(out, row, 4)
    elif 16 <= size <= 128:
        for start in range(0, size - 16, 16):
            copy_bytes(out + start, row + start, 16)
        copy_bytes(out + size - 16, row + size - 16, 16)
    else:
        copy_bytes(out, row, size)


@long_kernel
def _copy(table: np.ndarray, scratch: np.ndarray, first: int, stop: int) -> None:
    """Does lines `first` to `stop` of the moves whose rows follow each other whole."""
    zeros = np.int64(scratch.ctypes.data)
    room = zeros + scratch.shape[1]
    for move in range(len(table)):  # The first cache misses of all columns overlap.
        rows, chunks, size, grid_at, stride, _, _ = _unpack(table, move)
        for line in range(first, first if chunks else min(first + _AHEAD, stop)):
            _prefetch_row(rows, size, pointer(grid_at, np.int64)[line * stride])
    for move in range(len(table)):
        rows, chunks, size, grid_at, stride, depth, out = _unpack(table, move)
        grid = pointer(grid_at, np.int64)
        out += first * depth * size
        for line in range(first, stop):
            if line + _AHEAD < stop and not chunks:
                _prefetch_row(rows, size, grid[(line + _AHEAD) * stride])
            if depth == 1:
                _copy_row(out, _find(rows, chunks, size, grid[line * stride], zeros, room), size)
                out += size
                continue
            for frame in range(depth):
                row = _find(rows, chunks, size, grid[line * stride + frame], zeros, room)
                copy_bytes(out, row, size)
                out += size


@inlined
def _upcoming(
    table: np.ndarray, line: int, stop: int, move: int, frame: int, otherwise: int
) -> int:
    """The address of a frame of the stack after this one, if it is known without decoding."""
    move += 1
    if move == len(table):
        move = 0
        line += 1
    rows, chunks, size, grid_at, stride, _, _ = _unpack(table, move)
    if chunks or line >= stop:
        return otherwise
    return rows + max(0, pointer(grid_at, np.int64)[line * stride + frame]) * size


@functools.cache
def _interleaver(depth: int, width: int) -> Any:
    """The kernel for stacks of `depth` frames that take turns `width` bytes at a time.

    With both known at compile time, interleaving costs little more than a copy. A state and its
    next state are done in turn, because they share frames.
    """
    can_weave = depth <= _DEEPEST_WEAVE and width <= _WIDEST_WEAVE
    # Where there is no weaving, its code must still compile, so it gets the smallest case.
    woven_depth = depth if can_weave else 2
    woven_width = width if can_weave else 8
    piece = LINE // woven_width * woven_width

    def interleave(table: np.ndarray, scratch: np.ndarray, first: int, stop: int) -> None:
        zeros = np.int64(scratch.ctypes.data)
        found = np.empty(depth, np.int64)
        upcoming = np.empty(depth, np.int64)
        for line in range(first, stop):
            for move in range(len(table)):
                rows, chunks, size, grid_at, stride, _, out = _unpack(table, move)
                grid = pointer(grid_at, np.int64)
                out += line * size * depth
                for k in range(depth):
                    room = zeros + (1 + k) * scratch.shape[1]
                    found[k] = _find(rows, chunks, size, grid[line * stride + k], zeros, room)
                    upcoming[k] = _upcoming(table, line, stop, move, k, found[k])
                if can_weave and size >= piece:
                    frames = to_fixed_tuple(found, woven_depth)  # Tuples stay in registers.
                    ahead = to_fixed_tuple(upcoming, woven_depth)
                    for start in range(0, size - piece, piece):
                        for k in range(woven_depth):
                            prefetch(ahead[k] + start)
                        weave(out + start * depth, frames, start, woven_width)
                    # The last piece ends with the frame, and may overlap the one before.
                    weave(out + (size - piece) * depth, frames, size - piece, woven_width)
                    continue
                for start in range(0, size // width, _TILE):  # A tile stays in the cache.
                    for k in range(depth):
                        frame = found[k]
                        for i in range(start, min(start + _TILE, size // width)):
                            copy_bytes(out + (i * depth + k) * width, frame + i * width, width)

    # The name picks the cache file and the machine code's symbol, so each variant has its own.
    interleave.__qualname__ = interleave.__name__ = f"interleave_{depth}x{width}"
    return long_kernel(interleave)
