"""Reading one file of a checkpoint: ours by its members, Dopamine's as a single stream."""

import abc
import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np
from isal import igzip

from replay.checkpoint import members, npy
from replay.checkpoint.errors import reading
from replay.checkpoint.manifest import Member
from replay.core.ring import overlaps
from replay.util import forks
from replay.util.folders import Folder

# Columns stream into the buffer whatever their length. These bound what is held whole.
MAX_ITEM_BYTES = 1 << 30
MAX_PICKLE_BYTES = 64 << 20

Pieces = Iterator[tuple[int, np.ndarray]]  # Runs of rows, each after the number of its first.


class File(abc.ABC):
    """Every method raises an error that names the file if it is missing or damaged."""

    def __init__(self, folder: Folder, name: str, shown_as: str) -> None:
        self._folder = folder
        self._name = name
        self.path = folder.path(shown_as)

    def size(self) -> int:
        """Its bytes on disk."""
        with reading(self.path):
            return self._folder.size(self._name)

    @abc.abstractmethod
    def start(self) -> bytes:
        """The first bytes of the content: enough for an npy header."""

    @abc.abstractmethod
    def read(self, limit: int) -> bytearray:
        """The whole content, if it is at most `limit` bytes."""

    @abc.abstractmethod
    def verify(self) -> None:
        """Checks all of the file, in little memory."""

    @abc.abstractmethod
    def blocks(self, wanted: list[range] | None = None) -> Pieces:
        """A column in pieces, each with its first row's number. `wanted` rows are sorted."""

    @forks.cached_property
    def header(self) -> npy.Header:
        """The npy header, if the file is large enough for the array that it declares."""
        with reading(self.path):
            header = npy.read_header(self.start())
            if header.data_bytes > members.MAX_RATIO * self.size():
                raise ValueError(f"it declares shape {header.shape}, which it is too small to hold")
            return header

    def column_header(self) -> npy.Header:
        """`header`, for a file that must hold a column of rows."""
        header = self.header
        with reading(self.path):
            if not header.shape or (header.fortran_order and len(header.shape) > 1):
                raise ValueError("it is not an array of rows in C order")
            if header.row_bytes > MAX_ITEM_BYTES:
                raise ValueError(f"its rows are larger than {MAX_ITEM_BYTES:,} bytes")
        return header

    def array(self) -> np.ndarray:
        """The whole content as an array."""
        size = self.header.file_bytes
        with reading(self.path):
            if size > MAX_ITEM_BYTES:
                raise _too_large(MAX_ITEM_BYTES)
            return npy.decode(self.read(size))[0]

    def _rows(self, raw: bytes) -> np.ndarray:
        return np.frombuffer(raw, self.header.dtype).reshape(-1, *self.header.shape[1:])


class ListedFile(File):
    """A file whose members a manifest lists."""

    def __init__(self, folder: Folder, name: str, shown_as: str, listed: list[Member]) -> None:
        super().__init__(folder, name, shown_as)
        self._members = listed

    def _compressed(
        self, wanted: Callable[[int], bool] = lambda _: True
    ) -> Iterator[tuple[int, bytes, Member]]:
        """The number, the bytes and the listing of each member that is `wanted` by number."""
        size = self.size()
        if size != (expected := sum(member.size for member in self._members)):
            raise ValueError(f"it has {size:,} bytes, and the manifest says {expected:,}")
        for member in self._members:
            most = min(members.MAX_RATIO * member.size, MAX_ITEM_BYTES)
            if max(member.size, member.raw_size) > most:
                raise ValueError(f"the manifest says that a member holds {member.raw_size:,} bytes")
        with self._folder.open(self._name) as file:
            offset = 0
            for number, member in enumerate(self._members):
                if wanted(number):
                    file.seek(offset)
                    yield number, file.read(member.size), member
                offset += member.size

    def _inflated(self) -> Iterator[bytes]:
        return (members.inflate(data, member) for _, data, member in self._compressed())

    def start(self) -> bytes:
        with reading(self.path):
            return next(filter(None, self._inflated()), b"")

    def read(self, limit: int) -> bytearray:
        with reading(self.path):
            if sum(member.raw_size for member in self._members) > limit:
                raise _too_large(limit)
            content = bytearray()
            for raw in self._inflated():
                content += raw
            return content

    def verify(self) -> None:
        with reading(self.path):
            for _, data, member in self._compressed():
                members.check(data, member)

    def column_header(self) -> npy.Header:
        header = super().column_header()
        sizes = [member.raw_size for member in self._members]
        whole_rows = all(size and size % max(1, header.row_bytes) == 0 for size in sizes[1:])
        with reading(self.path):
            if sizes[0] != header.size or sum(sizes[1:]) != header.data_bytes or not whole_rows:
                raise ValueError(f"its members do not add up to shape {header.shape}")
        return header

    def blocks(self, wanted: list[range] | None = None) -> Pieces:
        row_bytes = self.column_header().row_bytes
        sizes = [member.raw_size for member in self._members[1:]]
        edges = [0, *itertools.accumulate(size // row_bytes for size in sizes)]

        def is_wanted(number: int) -> bool:
            rows = range(edges[number - 1], edges[number])
            return number > 0 and (wanted is None or bool(overlaps(wanted, rows)))

        def block(number: int, data: bytes, member: Member) -> tuple[int, np.ndarray]:
            return edges[number - 1], self._rows(members.inflate(data, member))

        with reading(self.path):
            jobs = (functools.partial(block, *part) for part in self._compressed(is_wanted))
            yield from members.in_order(jobs, max(sizes, default=0))


class PlainFile(File):
    """A gzip file of which nothing is known but what it says itself."""

    def _pieces(self, first: int, rest: int, limit: int) -> Iterator[bytes]:
        """The content: `first` bytes, and then `rest` at a time. It raises beyond `limit`."""
        with (
            self._folder.open(self._name) as file,
            igzip.GzipFile(fileobj=file, mode="rb") as stream,
        ):
            total = 0
            size = first
            while piece := stream.read(size):
                total = total + len(piece)
                size = rest
                if total > limit:
                    raise _too_large(limit)
                yield piece

    def start(self) -> bytes:
        with reading(self.path):
            size = npy.MAX_HEADER_BYTES
            return next(self._pieces(size, size, size), b"")

    def read(self, limit: int) -> bytearray:
        with reading(self.path):
            content = bytearray()
            for piece in self._pieces(members.RAW_BYTES, members.RAW_BYTES, limit):
                content += piece
            return content

    def verify(self) -> None:
        size = self.header.file_bytes
        with reading(self.path):
            if sum(map(len, self._pieces(members.RAW_BYTES, members.RAW_BYTES, size))) < size:
                raise ValueError(f"it declares shape {self.header.shape}, but holds less")

    def blocks(self, wanted: list[range] | None = None) -> Pieces:
        header = self.column_header()
        step = max(1, members.RAW_BYTES // max(1, header.row_bytes))
        end = header.shape[0] if wanted is None else max((rows.stop for rows in wanted), default=0)
        with reading(self.path):
            pieces = self._pieces(header.size, step * header.row_bytes, header.file_bytes)
            next(pieces)  # The header.
            yield from zip(range(0, end, step), map(self._rows, pieces), strict=False)


def _too_large(limit: int) -> ValueError:
    return ValueError(f"it holds more than the {limit:,} bytes that it may")
