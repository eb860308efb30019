"""The kernels that gather rows of the delta codec, decoding them on the way.

They do all moves of a line before the next, with one cursor: a sample's frames then cost one copy
of a base, and after that only patches. The moves must all be out of the same column.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from replay.core.codecs.delta_records import (
    BASE,
    END,
    changes_of,
    end_of,
    is_shortcut,
    route,
    seek,
)
from replay.core.columns import ReadLines
from replay.core.jit import inlined, kernel, long_kernel
from replay.core.memory import LINE, copy_bytes, pointer, prefetch, spread, xor_spread
from replay.core.moves import Move, reader_of, unpack, variant, woven, write_stack
from replay.core.outputs import aligned_empty

_BLOCK = 32  # Lines whose routes are looked up at once, so that their cache misses overlap.
# The rows of scratch memory. After these, there is room for each frame of a stack.
_ZEROS, _CURSOR, _FIRST_ROOM = range(3)


def reader(moves: Sequence[Move]) -> ReadLines:
    """The reader for moves out of one column."""
    rooms = max(move.depth * move.interleaved for move in moves)
    row_bytes = (moves[0].field.nbytes // LINE + 2) * LINE
    scratch = aligned_empty((_FIRST_ROOM + rooms, row_bytes), np.dtype(np.uint8))
    scratch[_ZEROS] = 0
    return reader_of(moves, _copy, _interleaver, scratch)


@inlined
def _row(scratch: np.ndarray, number: int) -> int:
    return np.int64(scratch.ctypes.data) + number * scratch.shape[1]


@kernel
def _find(entries: int, chunks: int, size: int, slot: int, zeros: int, cursor: int) -> int:
    """The address of a row's bytes. A delta's are in the cursor, until that moves on."""
    base, shortcut, end = route(entries, chunks, slot)
    if not shortcut:
        return base or zeros
    seek(cursor, base, shortcut, end, size)
    return cursor + LINE


@kernel
def _needs(table: np.ndarray, line: int) -> tuple[int, int, int]:
    """What to prefetch for a line: the address of its base, and where its deltas start and end."""
    entries, chunks, size, grid_at, stride, _, _ = unpack(table, 0)
    base, shortcut, end = route(entries, chunks, pointer(grid_at, np.int64)[line * stride])
    if not shortcut:  # Prefetching an address that is not mapped is slow.
        return base or entries, base or entries, base or entries
    # The deltas of the line's other frames follow. Their length is guessed, since looking it up
    # would be one more cache miss.
    return base, shortcut, min(end + size // 4, shortcut + size)


@kernel
def _look_ahead(table: np.ndarray, line: int, first: int, stop: int) -> tuple[int, int, int]:
    """What the line after this one `_needs`."""
    if (line - first) % _BLOCK == 0:
        for later in range(line, min(line + _BLOCK + 1, stop)):
            prefetch(_needs(table, later)[0])
    return _needs(table, min(line + 1, stop - 1))


@long_kernel
def _copy(table: np.ndarray, scratch: np.ndarray, first: int, stop: int) -> None:
    """Does lines `first` to `stop` of the moves whose rows follow each other whole."""
    zeros = _row(scratch, _ZEROS)
    cursor = _row(scratch, _CURSOR)
    pointer(cursor, np.int64)[BASE] = 0  # Its chunk may have been freed since the last call.
    frames = 0
    for move in range(len(table)):
        frames += unpack(table, move)[5]
    for line in range(first, stop):
        next_base, next_deltas, next_end = _look_ahead(table, line, first, stop)
        fetched = 0
        for move in range(len(table)):
            entries, chunks, size, grid_at, stride, depth, out = unpack(table, move)
            grid = pointer(grid_at + 8 * line * stride, np.int64)
            for frame in range(depth):
                row = _find(entries, chunks, size, grid[frame], zeros, cursor)
                if next_base != pointer(cursor, np.int64)[BASE]:
                    for _ in range(size // LINE // frames + 1):  # A share before each copy.
                        prefetch(next_base + fetched)
                        prefetch(min(next_deltas + fetched, next_end))
                        fetched += LINE
                copy_bytes(out + (line * depth + frame) * size, row, size)


@kernel
def _is_chained(entries: int, chunks: int, slots: int, ends: np.ndarray) -> bool:
    """Whether a stack's frames are deltas of one chain, in order. If so, fills in their `ends`."""
    chain, _, _ = route(entries, chunks, pointer(slots, np.int64)[0])
    for k in range(len(ends)):
        base, shortcut, ends[k] = route(entries, chunks, pointer(slots, np.int64)[k])
        if not shortcut or base != chain or (k > 0 and ends[k] < ends[k - 1]):
            return False
    return True


@inlined
def _patch_stack(out: int, frame: int, record: int, first: int, depth: int, width: int) -> None:
    """Applies a delta to a frame, and to frames `first` and later of the stack at `out`."""
    count, changes, gaps, word = changes_of(record)
    words = pointer(frame, np.uint32)
    for change in range(count):
        word += gaps[change]
        bits = changes[change]
        words[word] ^= bits
        xor_spread(out + 4 * depth * word, bits, np.uint8(first), depth, width)


@functools.cache
def _interleaver(depth: int, width: int) -> Any:
    """The kernel for stacks of `depth` frames that take turns `width` bytes at a time.

    Most stacks lie in one chain, and only their first frame is decoded. It is spread over all of
    the stack, which costs little more than a constant fill, and the deltas then patch the stack
    itself. The other stacks are decoded frame by frame, and woven.
    """
    woven_depth, woven_width = woven(depth, width)
    can_patch = (woven_depth, woven_width) == (depth, width) and 4 % width == 0
    word_width = width if can_patch else 4  # The code must compile either way.

    def decode_stacks(table: np.ndarray, scratch: np.ndarray, first: int, stop: int) -> None:
        zeros = _row(scratch, _ZEROS)
        cursor = _row(scratch, _CURSOR)
        frame = cursor + LINE
        at = pointer(cursor, np.int64)
        at[BASE] = 0  # Its chunk may have been freed since the last call.
        ends = np.empty(depth, np.int64)
        found = np.empty(depth, np.int64)
        upcoming = np.empty(depth, np.int64)
        for line in range(first, stop):
            next_base, next_deltas, next_end = _look_ahead(table, line, first, stop)
            for move in range(len(table)):
                entries, chunks, size, grid_at, stride, _, out = unpack(table, move)
                slots = grid_at + 8 * line * stride
                out += line * size * depth
                in_words = can_patch and size % 4 == 0 and size >= LINE
                if in_words and _is_chained(entries, chunks, slots, ends):
                    _find(entries, chunks, size, pointer(slots, np.int64)[0], zeros, cursor)
                    for start in range(0, size - LINE, LINE):
                        if move == 0:
                            prefetch(next_base + start)
                        if move == len(table) - 1:
                            prefetch(min(next_deltas + start, next_end))
                        spread(out + start * depth, frame + start, woven_depth, word_width)
                    start = size - LINE  # The last piece may overlap the one before.
                    spread(out + start * depth, frame + start, woven_depth, word_width)
                    for k in range(1, depth):
                        while at[END] < ends[k]:
                            if not is_shortcut(at[END]):
                                _patch_stack(out, frame, at[END], k, woven_depth, word_width)
                            at[END] = end_of(at[END])
                    continue
                for k in range(depth):
                    slot = pointer(slots, np.int64)[k]
                    found[k] = _find(entries, chunks, size, slot, zeros, cursor)
                    if found[k] == frame:
                        found[k] = _row(scratch, _FIRST_ROOM + k)
                        copy_bytes(found[k], frame, size)
                    # Noise and scrolling screens are mostly bases, which no other stack has read.
                    upcoming[k] = _upcoming(table, line, stop, move, k) or found[k]
                write_stack(out, found, upcoming, size, depth, width, woven_depth, woven_width)

    return variant(decode_stacks, depth, width)


@kernel
def _upcoming(table: np.ndarray, line: int, stop: int, move: int, frame: int) -> int:
    """The base of a frame of the stack after this one, or 0."""
    move += 1
    if move == len(table):
        move = 0
        line = min(line + 1, stop - 1)
    entries, chunks, _, grid_at, stride, _, _ = unpack(table, move)
    return route(entries, chunks, pointer(grid_at, np.int64)[line * stride + frame])[0]
