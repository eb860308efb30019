"""Keeps a second process out of a run's directory."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from agents.runs import layout
from replay.util import forks


class _LockFile(io.FileIO):
    def leave_to_parent(self) -> None:
        """A forked child shares the lock, and would hold it after the run's process has died."""
        self.close()


@contextlib.contextmanager
def claimed(directory: Path) -> Iterator[None]:
    """Holds a directory's lock. A directory that it had to make is removed if it stays empty."""
    is_new = not directory.exists()
    if not is_new and not directory.is_dir():
        raise NotADirectoryError(f"base_dir must be a directory, but {directory} is a file.")
    directory.mkdir(parents=True, exist_ok=True)
    with _acquire(directory):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                if is_new and os.listdir(directory) == [layout.LOCK]:
                    (directory / layout.LOCK).unlink()
                    directory.rmdir()


def _acquire(directory: Path) -> io.FileIO:
    """Returns a file that holds the lock until it is closed, or until this process dies."""
    file = _LockFile(directory / layout.LOCK, "a+")
    forks.on_fork(file.leave_to_parent)
    file.seek(0)
    try:
        _lock(file.fileno())
    except (BlockingIOError, PermissionError):
        with file:
            owner = file.read(20).decode(errors="replace") if os.name == "posix" else ""
        process = f"process {owner}" if owner.isdecimal() else "another process"
        raise BlockingIOError(
            f"{directory} is in use by {process}. Stop that one, or use another base_dir."
        ) from None
    file.truncate(0)
    file.write(str(os.getpid()).encode())
    return file


if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
