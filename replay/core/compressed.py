"""A column that keeps some frames whole, and of the others only the words that differ.

Each stream appends records to a chunk. A record is a whole frame or a delta against the chunk's
latest whole frame, its *base*, so decoding is one copy and one patch. A chunk is freed when its
last row is overwritten. Everything is counted in 4-byte words:

    whole frame   the frame, padded to a word
    delta         base's offset, N, N words, N one-byte gaps between their places (padded to a word)

`index[slot]` is (chunk, 2 * offset + is a delta). Chunk 0 stands for a frame of zeros.
The decoder is in `gather`, inside the kernels.
"""

from typing import Any

import numpy as np

from replay.core import gather
from replay.core.columns import Source
from replay.core.fields import Field
from replay.core.jit import address_of, copy_bytes, inlined, kernel, pointer

MIN_ROW_BYTES = 256  # Below this, the index would cost noise more than a tenth of its size.
_CHUNK_WORDS = 1 << 18
_MAX_GAP = 0xFF
_BLOCK = 16
# The columns of a stream's writer: its chunk, and the frames that share its base.
_CHUNK, _USED, _SIZE, _BASE, _SHARERS, _SPENT = range(6)


class CompressedColumn:
    """Lossless storage for rows that resemble their neighbours. It indexes like an array."""

    def __init__(self, field: Field, capacity: int, num_streams: int) -> None:
        self.shape, self.dtype, self.ndim = (
            (capacity, *field.shape),
            field.dtype,
            1 + len(field.shape),
        )
        self._field = field
        self._stream_capacity = capacity // num_streams
        self._words = -(-field.nbytes // 4)
        self._index = np.zeros((capacity, 2), np.uint32)
        self._writers = np.zeros((num_streams, 6), np.int64)
        # By chunk: its address, and how many rows and writers use it. Numbers are reused from
        # the bottom, so the rest of these arrays is never touched.
        self._addresses = np.zeros(capacity + num_streams + 2, np.int64)
        self._users = np.zeros(len(self._addresses), np.int32)
        self._chunks: dict[int, tuple[int, np.ndarray]] = {}
        self._free_numbers: list[int] = []
        self._stream_words = [0] * num_streams
        self._scratch = np.zeros((3, self._words + _BLOCK), np.uint32)
        self._one_slot, self._one_row = (
            np.zeros(1, np.int64),
            np.zeros((1, *field.shape), self.dtype),
        )

    @property
    def rows(self) -> "CompressedColumn":
        return self

    @property
    def nbytes(self) -> int:
        return self._index.nbytes + 4 * sum(self._stream_words)

    def source(self) -> Source:
        return Source(address_of(self._index), address_of(self._addresses))

    def close(self) -> None:
        pass

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, where: Any) -> np.ndarray:
        where, *within = where if isinstance(where, tuple) else (where,)
        slots = self._slots(where)
        rows = gather.read_rows(self.source(), self._field, slots)
        return rows[(*[slice(None)] * slots.ndim, *within)] if within else rows

    def __setitem__(self, where: Any, value: Any) -> None:
        if type(where) is int and 0 <= where < self.shape[0]:
            self._one_slot[0], self._one_row[0] = where, value
            self._write(self._one_slot, self._one_row)
            return
        slots = self._slots(where)
        value = np.broadcast_to(np.asarray(value, self.dtype), slots.shape + self._field.shape)
        slots, value = slots.reshape(-1), value.reshape(-1, *self._field.shape)
        step = max(1, _CHUNK_WORDS // self._words)  # Keeps a broadcast value from being expanded.
        for start in range(0, len(slots), step):
            block = slice(start, start + step)
            self._write(slots[block], np.require(value[block], requirements=["C", "W"]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        for number, (_, chunk) in self._chunks.items():
            self._addresses[number] = address_of(chunk)

    def _slots(self, where: Any) -> np.ndarray:
        if where is Ellipsis:
            return np.arange(len(self))
        if isinstance(where, slice):
            return np.arange(*where.indices(len(self)))
        slots = np.asarray(where)
        if isinstance(where, tuple) or (slots.size and slots.dtype.kind not in "iu"):
            raise IndexError("Compressed rows are addressed by slot, slice or array of slots.")
        if slots.size and not -len(self) <= slots.min() <= slots.max() < len(self):
            raise IndexError(f"Slots {where} are out of range for {len(self)} rows.")
        return np.asarray(slots.astype(np.int64) % len(self))

    def _write(self, slots: np.ndarray, rows: np.ndarray) -> None:
        data = rows.reshape(len(rows), -1).view(np.uint8)
        done = 0
        while done < len(slots):
            done, unused, full_stream = _encode(
                data, slots, done, self._stream_capacity, self._index,
                self._writers, self._addresses, self._users, self._scratch,
            )  # fmt: skip
            if unused:
                self._free(unused)
            if full_stream >= 0:
                self._start_chunk(full_stream)

    def _start_chunk(self, stream: int) -> None:
        # A chunk is a small share of its stream, since the first and the last are partly empty.
        least = min(8, max(2, self._stream_capacity // 32))
        most = max(16, _CHUNK_WORDS // self._words)
        frames = min(most, max(least, self._stream_words[stream] // self._words // 64))
        chunk = np.empty(frames * self._words, np.uint32)
        number = self._free_numbers.pop() if self._free_numbers else len(self._chunks) + 1
        self._chunks[number] = stream, chunk
        self._stream_words[stream] += len(chunk)
        self._addresses[number], self._users[number] = address_of(chunk), 1
        previous = int(self._writers[stream, _CHUNK])
        self._writers[stream] = number, 0, len(chunk), 0, 0, 0
        if previous:
            self._users[previous] -= 1
            if not self._users[previous]:
                self._free(previous)

    def _free(self, number: int) -> None:
        stream, chunk = self._chunks.pop(number)
        self._stream_words[stream] -= len(chunk)
        self._free_numbers.append(number)


@kernel
def _encode(
    data: np.ndarray,
    slots: np.ndarray,
    start: int,
    stream_capacity: int,
    index: np.ndarray,
    writers: np.ndarray,
    addresses: np.ndarray,
    users: np.ndarray,
    scratch: np.ndarray,
) -> tuple[int, int, int]:
    """Writes rows until a chunk must be freed or started.

    Returns the next row, the chunk to free or 0, and the stream that needs a chunk or -1.
    """
    words = (data.shape[1] + 3) // 4
    frame = scratch[0].ctypes.data
    for row in range(start, len(slots)):
        slot = slots[row]
        copy_bytes(frame, data[row].ctypes.data, data.shape[1])
        chunk = place = 0
        if not _is_zero(frame, words):
            writer = writers[slot // stream_capacity]
            chunk = writer[_CHUNK]
            place = _append(frame, words, writer, addresses[chunk], scratch)
            if place < 0:
                return row, 0, slot // stream_capacity
            users[chunk] += 1
        old: Any = np.int64(index[slot, 0])
        index[slot, 0], index[slot, 1] = chunk, place
        if old:
            users[old] -= 1
            if users[old] == 0:
                return row + 1, old, -1
    return len(slots), 0, -1


@inlined
def _is_zero(frame: int, words: int) -> bool:
    values = pointer(frame, np.uint32)
    for word in range(words):  # noqa: SIM110 (numba compiles no generators)
        if values[word]:
            return False
    return True


@inlined
def _append(frame: int, words: int, writer: np.ndarray, chunk: int, scratch: np.ndarray) -> int:
    """Adds a record to the writer's chunk. Returns its index entry, or -1 if it has no room."""
    used, size, count = writer[_USED], words, 0
    patch, gaps = scratch[1].ctypes.data, scratch[2].ctypes.data
    if writer[_SHARERS]:
        count = _differences(frame, chunk + 4 * writer[_BASE], words, patch, gaps)
        delta = 2 + count + (count + 3) // 4
        # A new base pays once a delta costs clearly more than its sharers have on average.
        if delta < words and 4 * delta * writer[_SHARERS] <= 5 * writer[_SPENT]:
            size = delta
    if used + size > writer[_SIZE]:
        return -1
    record = chunk + 4 * used
    if size == words:
        copy_bytes(record, frame, 4 * words)
        writer[_BASE], writer[_SHARERS], writer[_SPENT] = used, 0, 0
    else:
        header = pointer(record, np.uint32)
        header[0], header[1] = writer[_BASE], count
        copy_bytes(record + 8, patch, 4 * count)
        copy_bytes(record + 8 + 4 * count, gaps, count)
    writer[_USED] += size
    writer[_SHARERS] += 1
    writer[_SPENT] += size
    return 2 * used + (size != words)


@kernel
def _differences(frame: int, base: int, words: int, patch_at: int, gaps_at: int) -> int:
    """Lists the words of `frame` that differ from `base`, and returns their number."""
    new, old = pointer(frame, np.uint32), pointer(base, np.uint32)
    patch, gaps = pointer(patch_at, np.uint32), pointer(gaps_at, np.uint8)
    count = last = 0
    for start in range(0, words, _BLOCK):
        if start + _BLOCK - last > _MAX_GAP:  # An unchanged word bridges a gap that is too long.
            patch[count], gaps[count] = new[start - 1], start - 1 - last
            count, last = count + 1, start - 1
        if start + _BLOCK <= words:
            changed = np.uint32(0)
            for word in range(_BLOCK):
                changed |= new[start + word] ^ old[start + word]
            if not changed:
                continue
        for word in range(start, min(start + _BLOCK, words)):
            patch[count], gaps[count] = new[word], word - last
            differs = new[word] != old[word]
            count += differs
            last = word if differs else last
    return count
