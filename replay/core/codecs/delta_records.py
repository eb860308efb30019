"""The records of the delta codec, and how a frame is rebuilt from them.

A chunk holds *chains*. A chain starts with a whole frame, its *base*. Each frame after that is a
*delta*: the 4-byte words in which it differs from the frame before. So that nobody has to walk a
long chain, there is a *shortcut* now and then, which leads from the base straight to the frame
before it. Every delta names the latest shortcut. In words:

    base       the frame, padded to a word
    delta      its shortcut's offset, 2N,     N words, their places
    shortcut   its base's offset,     2N + 1, N words, their places

The places are N + 1 bytes, padded to a word: the `BLOCK` to start from, and the gap before each
word. The words are XORed into a frame, so the deltas that lead from one frame to another also lead
back. An entry's second number is twice its record's offset in words, plus 1 for a delta.
"""

from typing import Any

import numpy as np

from replay.core.codecs.chunks import ADDRESS, line_of
from replay.core.jit import inlined, kernel
from replay.core.memory import LINE, copy_bytes, pointer

HEADER_WORDS = 2
BLOCK = 16  # Words.
# A *cursor* is memory with a decoded frame, `LINE` bytes in. Before that are two addresses: the
# base of the frame's chain (0 if there is no frame), and where the frame's record ends.
BASE, END = range(2)


@inlined
def record_words(count: int) -> int:
    """The length of a delta or shortcut that changes so many words."""
    return HEADER_WORDS + count + count // 4 + 1


@inlined
def count_of(record: int) -> int:
    """The number of words that the delta or shortcut at this address changes."""
    return pointer(record, np.uint32)[1] // 2


@inlined
def is_shortcut(record: int) -> bool:
    """Whether the record at this address, which is no base, is a shortcut."""
    return np.int64(pointer(record, np.uint32)[1]) & 1 == 1


@inlined
def end_of(record: int) -> int:
    """The address after the delta or shortcut at this one."""
    return record + 4 * record_words(count_of(record))


@kernel
def route(entries: int, table: int, slot: int) -> tuple[int, int, int]:
    """The addresses of a slot's base and shortcut, and of the end of its delta.

    A base has only the first, and a row of zeros none. Those that are missing are 0.
    """
    entry = pointer(entries + 8 * slot, np.uint32)
    if slot < 0 or entry[0] == 0:
        return 0, 0, 0
    chunk = line_of(table, np.int64(entry[0]))[ADDRESS]
    place = np.int64(entry[1])
    record = chunk + 4 * (place >> 1)
    if not place & 1:
        return record, 0, 0
    shortcut = chunk + 4 * np.int64(pointer(record, np.uint32)[0])
    return chunk + 4 * np.int64(pointer(shortcut, np.uint32)[0]), shortcut, end_of(record)


@inlined
def changes_of(record: int) -> tuple[int, Any, Any, int]:
    """A delta's or shortcut's N, pointers to its words and their gaps, and where those start."""
    count = count_of(record)
    changes = record + 4 * HEADER_WORDS
    places = changes + 4 * count
    start = BLOCK * pointer(places, np.uint8)[0]
    return count, pointer(changes, np.uint32), pointer(places + 1, np.uint8), start


@inlined
def _patch(frame: int, record: int) -> None:
    count, changes, gaps, word = changes_of(record)
    words = pointer(frame, np.uint32)
    for change in range(count):
        word += gaps[change]
        words[word] ^= changes[change]


@kernel
def seek(cursor: int, base: int, shortcut: int, end: int, size: int) -> None:
    """Makes the cursor's frame the one with this `route`, which must be a delta's.

    The frames of a sample are neighbours in their chain, so most take one small patch.
    """
    at = pointer(cursor, np.int64)
    frame = cursor + LINE
    if at[BASE] != base or abs(end - at[END]) > end - shortcut + size // 4:
        copy_bytes(frame, base, size)
        _patch(frame, shortcut)
        at[BASE] = base
        at[END] = shortcut
    record = min(at[END], end)
    stop = max(at[END], end)
    while record < stop:
        if not is_shortcut(record):
            _patch(frame, record)
        record = end_of(record)
    at[END] = end
