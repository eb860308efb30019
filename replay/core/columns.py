"""Where a field's rows are kept: what every column offers, and the plain one in memory."""

import dataclasses
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from replay.core.memory import address_of

# `encode(count)` fills the entries of the first `count` rows.
Encode = Callable[[int], object]
# A column's *reader*. `read(first, stop)` copies those lines of some moves' grids into a batch. It
# has scratch memory, so only one thread may run it at a time.
ReadLines = Callable[[int, int], None]


class Codec(Protocol):
    """How the rows of one encoded column become records in its chunks, and rows again."""

    cost: int  # About how many times as long as a copy decoding takes.

    @property
    def nbytes(self) -> int:
        """The bytes that it keeps, beside the chunks."""

    def encoder(
        self, rows: np.ndarray, streams: np.ndarray, entries: np.ndarray
    ) -> Callable[[int], bool]:
        """A function that makes records of the first so many `rows`, and fills their `entries`.

        `rows` are `[N, bytes]`. The function returns False if memory is out.
        """

    def reader(self, moves: Sequence[Any]) -> ReadLines:
        """The reader for some `Move`s out of this column."""


@dataclasses.dataclass(frozen=True)
class Place:
    """Where kernels find a column. The addresses hold for as long as it lives."""

    entries: int  # One for each slot: the row itself or, if it is encoded, where its record is.
    chunks: int = 0  # The table of an encoded column's chunks, or else 0.
    codec: Codec | None = None

    def __iter__(self) -> Iterator[int]:
        """The two addresses, as the kernels' tables list them."""
        return iter((self.entries, self.chunks))


class Column(Protocol):
    """`[capacity, *shape]` values, all zero at first."""

    @property
    def rows(self) -> Any:
        """Reads and writes like an array, by slot, slice or array of slots."""

    @property
    def nbytes(self) -> int:
        """The bytes that the rows take."""

    def place(self) -> Place:
        """Where kernels find it."""

    def encoder(self, rows: np.ndarray, streams: np.ndarray) -> tuple[np.ndarray, Encode | None]:
        """An array of entries for `rows`, and the function that fills it, if one must.

        Encoding changes no slot: a row is stored only when its entry is copied to one.
        """

    def close(self) -> None:
        """Frees what the garbage collector cannot."""


class MemoryColumn:
    """Rows in an array. Pages that are never written take no memory."""

    def __init__(self, rows: np.ndarray, is_borrowed: bool = False) -> None:
        self.rows = rows
        self._is_borrowed = is_borrowed  # Its memory is another object's.

    def is_shared(self) -> bool:
        """Whether anyone else may reach the rows. Each view of an array holds a reference to it."""
        return self._is_borrowed or sys.getrefcount(self.rows) > 2  # Ours, and the argument.

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes

    def place(self) -> Place:
        return Place(address_of(self.rows))

    def encoder(self, rows: np.ndarray, streams: np.ndarray) -> tuple[np.ndarray, Encode | None]:
        return rows, None

    def close(self) -> None:
        pass
