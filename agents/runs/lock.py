"""Keeps a second process out of a run's directory."""

import os
import sys
from pathlib import Path
from typing import BinaryIO

from agents.runs import layout


def acquire(directory: Path) -> BinaryIO:
    """Returns a file that holds the lock until it is closed, or until this process dies."""
    file = (directory / layout.LOCK).open("a+b", buffering=0)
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
