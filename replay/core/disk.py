"""Columns in memory-mapped files, and what a forked child may do with them."""

import contextlib
import errno
import mmap
import os
import shutil
import sys
import tempfile
import weakref
from pathlib import Path
from typing import BinaryIO

import numpy as np

from replay.core.columns import MemoryColumn
from replay.core.fields import Field
from replay.util import forks

if sys.platform != "win32":
    import fcntl

_FILE_PREFIX = "replay-"
_FILE_SUFFIX = ".column"


class DiskColumn(MemoryColumn):
    """Rows in a memory-mapped file. Unless it is given a name, it is deleted with the column."""

    def __init__(
        self, field: Field, capacity: int, directory: Path, name: str | None = None
    ) -> None:
        handle, path = tempfile.mkstemp(_FILE_SUFFIX, _FILE_PREFIX, directory)
        os.close(handle)  # Windows cannot rename a file that is open.
        if name is not None:  # A new file: a buffer that still maps the old one keeps its rows.
            os.replace(path, directory / name)
        file = _open(path if name is None else directory / name, temporary=name is None)
        self._finalizer = weakref.finalize(self, _delete, file, path, os.getpid())
        try:
            mapping = _map(file, max(1, capacity * field.nbytes))
        except OSError as error:
            self.close()
            raise OSError(error.errno, f"Cannot keep {field.name} on disk: {error}", path) from None
        super().__init__(np.ndarray((capacity, *field.shape), field.dtype, mapping))
        forks.on_fork(self._after_fork)

    def close(self) -> None:
        self._finalizer()

    def _after_fork(self) -> None:
        self.rows.flags.writeable = False


class SharedFiles:
    """Guards a ring on disk, whose rows a fork shares while it copies all that describes them.

    The child may not write. It may read until the parent overwrites a row.
    """

    def __init__(self) -> None:
        self._overwrites = memoryview(mmap.mmap(-1, 8)).cast("q")  # Shared with every child.
        self._overwrites_so_far = 0  # A child keeps the value that this had at the fork.
        self._is_child = False
        forks.on_fork(self._after_fork)

    def _after_fork(self) -> None:
        self._is_child = True

    def before_write(self, overwrites: bool) -> None:
        """Raises in a child. `overwrites` says whether a stored row may change."""
        if self._is_child:
            raise RuntimeError(
                "This buffer is on disk, and this process is a fork of the one that built it, so "
                "a write would change the parent's rows. Add in the parent, or use copy.deepcopy."
            )
        if overwrites:
            self._overwrites_so_far += 1
            self._overwrites[0] = self._overwrites_so_far

    def before_read(self) -> None:
        """Raises in a child whose rows are no longer what they were at the fork."""
        if self._is_child and self._overwrites[0] != self._overwrites_so_far:
            raise RuntimeError(
                "This buffer is on disk, and the parent process has overwritten rows since the "
                "fork. Sample in the parent, or fork again."
            )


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
            f"{free / 1e9:,.2f} GB free. Lower the capacity or use another disk",
            str(directory),
        )


def _open(path: str | Path, temporary: bool) -> BinaryIO:
    # Windows cannot delete a mapped file, but with this flag it does so when the last view goes.
    flag = getattr(os, "O_TEMPORARY", 0) if temporary else 0
    return open(path, "r+b", opener=lambda name, flags: os.open(name, flags | flag))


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
    """Raises OSError for a file in use, which its owner has locked."""
    if sys.platform == "win32":  # There a killed process leaves no file behind.
        return
    if path.stat().st_size == 0:  # Just created, and about to be locked.
        return
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    path.unlink()


def _delete(file: BinaryIO, path: str, owner: int) -> None:
    file.close()
    if os.getpid() == owner:  # A forked child leaves its parent's file alone.
        with contextlib.suppress(OSError):
            os.unlink(path)
