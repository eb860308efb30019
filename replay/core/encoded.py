"""A column whose rows are compressed, behind the indexing of an array."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from replay.core import gather
from replay.core.codecs.chunks import Chunks, release
from replay.core.codecs.delta import DeltaCodec
from replay.core.columns import Codec, Encode, Place
from replay.core.fields import Field
from replay.core.jit import kernel
from replay.core.memory import address_of

MIN_ROW_BYTES = 256  # Smaller rows stay plain: one of noise would grow by more than a tenth.
_BYTES_AT_ONCE = 1 << 20


class EncodedColumn:
    """Lossless storage, in the records that a codec makes. Each slot has an entry."""

    def __init__(
        self,
        field: Field,
        capacity: int,
        num_streams: int,
        codec: Callable[[Field, Chunks], Codec] = DeltaCodec,
    ) -> None:
        self.shape = (capacity, *field.shape)
        self.ndim = len(self.shape)
        self.dtype = field.dtype
        # An assignment may free records that another thread is reading, so an engine runs it.
        self.run_edit: Callable[[np.ndarray, Callable[[], None]], None] = lambda _, edit: edit()
        self._field = field
        self._num_streams = num_streams
        self._stream_capacity = capacity // num_streams
        self._entries = np.zeros((capacity, 2), np.uint32)
        self._chunks = Chunks(capacity, num_streams)
        self._codec = codec(field, self._chunks)
        self._room: _Room | None = None  # Kept, since making it takes as long as using it.

    @property
    def rows(self) -> "EncodedColumn":
        return self

    @property
    def nbytes(self) -> int:
        return self._entries.nbytes + self._chunks.nbytes + self._codec.nbytes

    def place(self) -> Place:
        return Place(address_of(self._entries), address_of(self._chunks.table), self._codec)

    def encoder(self, rows: np.ndarray, streams: np.ndarray) -> tuple[np.ndarray, Encode]:
        entries = np.zeros((len(rows), 2), np.uint32)
        data = rows.reshape(len(rows), -1).view(np.uint8)
        succeeds = self._codec.encoder(data, streams, entries)
        name = self._field.name

        def encode(count: int) -> None:
            if not succeeds(count):
                raise MemoryError(f"No memory is left for more rows of {name}.")

        return entries, encode

    def close(self) -> None:
        self._room = None

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, where: Any) -> np.ndarray:
        where, *within = where if isinstance(where, tuple) else (where,)
        slots = self._slots(where)
        rows = gather.read_rows(self.place(), self._field, slots)
        return rows[(*[slice(None)] * slots.ndim, *within)] if within else rows

    def __setitem__(self, where: Any, value: Any) -> None:
        slots = self._slots(where)
        rows = np.broadcast_to(np.asarray(value, self.dtype), slots.shape + self._field.shape)
        rows = rows.reshape(-1, *self._field.shape)
        slots = slots.reshape(-1)
        self.run_edit(slots, functools.partial(self._write, slots, rows))

    def _write(self, slots: np.ndarray, rows: np.ndarray) -> None:
        # The few slots that are left over after the last stream go with that one.
        streams = np.minimum(slots // self._stream_capacity, self._num_streams - 1)
        step = max(1, _BYTES_AT_ONCE // self._field.nbytes)  # A broadcast value stays small.
        for start in range(0, len(slots), step):
            block = slice(start, start + step)
            count = len(slots[block])
            room = self._room_for(count)
            room.rows[:count] = rows[block]
            room.streams[:count] = streams[block]
            room.encode(count)
            _replace(self._entries, address_of(self._chunks.table), slots[block], room.entries)

    def _room_for(self, count: int) -> "_Room":
        if self._room is None or len(self._room.rows) < count:
            rows = np.empty((count, *self._field.shape), self.dtype)
            streams = np.zeros(count, np.int64)
            self._room = _Room(rows, streams, *self.encoder(rows, streams))
        return self._room

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a plain array: the entries mean nothing without this column's chunks."""
        return np.asarray, (self[:],)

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


class _Room(NamedTuple):
    """Where assigned rows are encoded."""

    rows: np.ndarray
    streams: np.ndarray
    entries: np.ndarray
    encode: Encode


@kernel
def _replace(entries: np.ndarray, table: int, slots: np.ndarray, new: np.ndarray) -> None:
    for row, slot in enumerate(slots):
        release(table, np.int64(entries[slot, 0]))
        entries[slot, 0] = new[row, 0]
        entries[slot, 1] = new[row, 1]
