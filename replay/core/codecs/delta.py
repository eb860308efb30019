"""A codec that keeps some frames whole, and of the others only the 4-byte words that differ.

A record is a whole frame, or a delta against its chunk's latest whole frame, the *base*. So
decoding is one copy and one patch. In words:

    whole frame   the frame, padded to a word
    delta         base's offset, N, N words, N one-byte gaps between their places (padded to a word)

An entry's second number is twice its record's offset in words, plus 1 for a delta.
"""

import numpy as np

from replay.core.codecs.chunks import (
    ADDRESS,
    CHUNK,
    FIRST_OWN,
    SIZE,
    USED,
    USERS,
    Chunks,
    line_of,
    start_chunk,
)
from replay.core.columns import Encode
from replay.core.jit import inlined, kernel, prepared
from replay.core.memory import copy_bytes, pointer

_MAX_GAP = 0xFF
_BLOCK = 16  # Words that are compared at once.
# In a writer: the base's offset in words, the frames that share it, and the words that they take.
_BASE, _SHARERS, _SPENT = range(FIRST_OWN, FIRST_OWN + 3)


def encoder(
    chunks: Chunks, stream_capacity: int, rows: np.ndarray, streams: np.ndarray, entries: np.ndarray
) -> Encode:
    """A function that makes records of the first so many `rows`, which are `[N, bytes]`."""
    scratch = np.zeros((3, -(-rows.shape[1] // 4) + _BLOCK), np.uint32)
    arguments = chunks.table, chunks.writers, stream_capacity, rows, streams, entries, scratch
    return prepared(_encode, *arguments, later=(0,))


@kernel
def decode(table: int, number: int, place: int, size: int, room: int) -> int:
    """The address of the `size` bytes of an entry's frame. A delta is decoded into `room`."""
    chunk = line_of(table, number)[ADDRESS]
    record_at = chunk + 4 * (place >> 1)
    if not place & 1:
        return record_at
    record = pointer(record_at, np.uint32)
    count = np.int64(record[1])
    copy_bytes(room, chunk + 4 * np.int64(record[0]), size)
    frame = pointer(room, np.uint32)
    gaps = pointer(record_at + 8 + 4 * count, np.uint8)
    word = 0
    for change in range(count):
        word += gaps[change]
        frame[word] = record[2 + change]
    return room


@kernel
def _encode(
    table: np.ndarray,
    writers: np.ndarray,
    stream_capacity: int,
    rows: np.ndarray,
    streams: np.ndarray,
    entries: np.ndarray,
    scratch: np.ndarray,
    count: int,
) -> bool:
    """Returns False if memory is out."""
    words = (rows.shape[1] + 3) // 4
    frame = np.int64(scratch[0].ctypes.data)  # A copy, whose last word is padded with zeros.
    for row in range(count):
        copy_bytes(frame, rows[row].ctypes.data, rows.shape[1])
        entries[row, 0] = entries[row, 1] = 0
        if _is_zero(frame, words):
            continue
        writer = writers[streams[row]]
        place = _append(frame, words, writer, table[writer[CHUNK], ADDRESS], scratch)
        if place < 0:
            if not start_chunk(table, writer, 4 * words, stream_capacity):
                return False
            place = _append(frame, words, writer, table[writer[CHUNK], ADDRESS], scratch)
        table[writer[CHUNK], USERS] += 1
        entries[row, 0] = writer[CHUNK]
        entries[row, 1] = place
    return True


@inlined
def _is_zero(frame: int, words: int) -> bool:
    values = pointer(frame, np.uint32)
    for word in range(words):  # noqa: SIM110 (numba compiles no generators)
        if values[word]:
            return False
    return True


@kernel
def _append(frame: int, words: int, writer: np.ndarray, chunk: int, scratch: np.ndarray) -> int:
    """Adds a record to the writer's chunk. Returns its place, or -1 if there is no room."""
    changes = np.int64(scratch[1].ctypes.data)
    gaps = np.int64(scratch[2].ctypes.data)
    size = words
    count = 0
    if writer[_SHARERS]:
        count = _differences(frame, chunk + 4 * writer[_BASE], words, changes, gaps)
        delta = 2 + count + (count + 3) // 4
        # A new base pays once a delta costs clearly more than its sharers have on average.
        if delta < words and 4 * delta * writer[_SHARERS] <= 5 * writer[_SPENT]:
            size = delta
    if writer[USED] + 4 * size > writer[SIZE]:
        return -1
    offset = writer[USED] // 4
    record = chunk + writer[USED]
    if size == words:
        copy_bytes(record, frame, 4 * words)
        writer[_BASE] = offset
        writer[_SHARERS] = writer[_SPENT] = 0
    else:
        pointer(record, np.uint32)[0] = writer[_BASE]
        pointer(record, np.uint32)[1] = count
        copy_bytes(record + 8, changes, 4 * count)
        copy_bytes(record + 8 + 4 * count, gaps, count)
    writer[USED] += 4 * size
    writer[_SHARERS] += 1
    writer[_SPENT] += size
    return 2 * offset + (size != words)


@kernel
def _differences(frame: int, base: int, words: int, changes_at: int, gaps_at: int) -> int:
    """Lists the words of `frame` that differ from `base`, and returns their number."""
    new = pointer(frame, np.uint32)
    old = pointer(base, np.uint32)
    changes = pointer(changes_at, np.uint32)
    gaps = pointer(gaps_at, np.uint8)
    count = last = 0
    for start in range(0, words, _BLOCK):
        if start + _BLOCK - last > _MAX_GAP:  # An unchanged word bridges a gap that is too long.
            changes[count] = new[start - 1]
            gaps[count] = start - 1 - last
            count += 1
            last = start - 1
        if start + _BLOCK <= words:  # Most blocks are unchanged, which one vector test shows.
            changed = np.uint32(0)
            for word in range(_BLOCK):
                changed |= new[start + word] ^ old[start + word]
            if not changed:
                continue
        # Every word is listed, and only one that differs is counted: that needs no branch.
        for word in range(start, min(start + _BLOCK, words)):
            changes[count] = new[word]
            gaps[count] = word - last
            differs = new[word] != old[word]
            count += differs
            last = word if differs else last
    return count
