"""The names in a run's directory, and the one way in which its files are written."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

FORMAT = "staged-replay run"
VERSION = 1

HEADER = "run.json"
CONFIG = "config.gin"
METRICS = "metrics.jsonl"
BEST = "best.npz"
LOCK = "lock"
LOGS = "logs"
CHECKPOINTS = "checkpoints"

MAX_TEXT_BYTES = 256 * 2**20


class DamagedRunError(ValueError):
    """A file of a run is not as it was written. The message names it."""


def weights_name(number: int) -> str:
    """Returns the name of the file that holds an agent's variables."""
    return f"tf_ckpt-{number}.npz"


def weights_numbers(directory: Path) -> list[int]:
    """Returns the numbers for which `directory` has an agent's variables."""
    matches = (re.fullmatch(r"tf_ckpt-(\d+)\.npz", name) for name in os.listdir(directory))
    return [int(match[1]) for match in matches if match]


def read_bounded(path: Path) -> bytes:
    """Returns the bytes of a text file, unless there are more than any such file has."""
    if not path.is_file():
        raise FileNotFoundError(f"Missing file: {path}")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise DamagedRunError(f"{path} is larger than the limit of {MAX_TEXT_BYTES} bytes.")
    return path.read_bytes()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` once it is whole and on the disk."""
    temporary = path.with_name(f".{path.name}.new")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        error.filename = error.filename or os.fspath(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)
    sync_directory(path.parent)


def write(path: Path, content: bytes) -> None:
    """Replaces `path`, all or nothing."""
    with replacing(path) as file:
        file.write(content)


def sync_directory(directory: Path) -> None:
    """Makes the directory's entries survive a power cut. Windows has no call for that."""
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
