"""Where a field's rows are kept: the protocol, and the columns in memory and on disk."""

import contextlib
import errno
import mmap
import os
import shutil
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import numpy as np

from replay.core.fields import Field
from replay.core.jit import address_of

if sys.platform != "win32":
    import fcntl

_FILE_PREFIX, _FILE_SUFFIX = "replay-", ".column"


class Source(NamedTuple):
    """Where the gather kernels find a column. The addresses hold for as long as it lives."""

    rows: int  # The rows themselves, or the index of a compressed column.
    chunks: int = 0  # The chunk table of a compressed column.


class Column(Protocol):
    """`[capacity, *shape]` values, all zero at first."""

    @property
    def rows(self) -> Any:
        """Reads and writes like an array, by slot, slice or array of slots."""

    @property
    def nbytes(self) -> int:
        """The bytes that the rows take."""

    def source(self) -> Source: ...

    def close(self) -> None:
        """Frees what the garbage collector cannot."""


class MemoryColumn:
    """Rows in an array. Pages that are never written take no memory."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes

    def source(self) -> Source:
        return Source(address_of(self.rows))

    def close(self) -> None:
        pass


class DiskColumn(MemoryColumn):
    """Rows in a memory-mapped file. Unless it is given a name, it is deleted with the column."""

    def __init__(
        self, field: Field, capacity: int, directory: Path, name: str | None = None
    ) -> None:
        self._recipe = field, capacity, directory
        handle, path = tempfile.mkstemp(_FILE_SUFFIX, _FILE_PREFIX, directory)
        file = os.fdopen(handle, "r+b")
        self._finalizer = weakref.finalize(self, _delete, file, path, os.getpid())
        if name is not None:  # A new file: a buffer that still maps the old one keeps its rows.
            os.replace(path, directory / name)
        try:
            mapping = _map(file, max(1, capacity * field.nbytes))
        except OSError as error:
            self.close()
            raise OSError(error.errno, f"Cannot keep {field.name} on disk: {error}", path) from None
        super().__init__(np.ndarray((capacity, *field.shape), field.dtype, mapping))

    def close(self) -> None:
        self._finalizer()

    def __reduce__(self) -> tuple[Any, ...]:
        return DiskColumn, self._recipe, {"rows": self.rows}

    def __setstate__(self, state: dict[str, np.ndarray]) -> None:
        self.rows[...] = state["rows"]


def prepare_directory(directory: Path, needed: int) -> None:
    """Makes sure that `directory` has room, after deleting the files of killed processes."""
    directory.mkdir(parents=True, exist_ok=True)
    for path in directory.glob(f"{_FILE_PREFIX}*{_FILE_SUFFIX}"):
        with contextlib.suppress(OSError):
            _delete_if_abandoned(path)
    free = shutil.disk_usage(directory).free
    if needed > free:
        raise OSError(
            errno.ENOSPC,
            f"The buffer needs {needed / 1e9:,.2f} GB of disk space, but storage_dir has "
            f"{free / 1e9:,.2f} GB free. Lower replay_capacity or use another disk",
            str(directory),
        )


def _map(file: BinaryIO, size: int) -> mmap.mmap:
    if sys.platform != "win32":
        fcntl.flock(file, fcntl.LOCK_EX)
    # Blocks are reserved now: writing to a sparse mapping on a full disk kills the process.
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
    else:
        for start in range(0, size, 1 << 24):
            file.write(bytes(min(1 << 24, size - start)))
        file.flush()
    return mmap.mmap(file.fileno(), size)


def _delete_if_abandoned(path: Path) -> None:
    """Raises OSError for a file in use: its owner locks it, and Windows refuses by itself."""
    if path.stat().st_size == 0:  # Just created, and about to be locked.
        return
    if sys.platform != "win32":
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    path.unlink()


def _delete(file: BinaryIO, path: str, owner: int) -> None:
    file.close()
    if os.getpid() == owner:  # A forked child leaves its parent's file alone.
        with contextlib.suppress(OSError):
            os.unlink(path)
