"""What can be wrong with a checkpoint."""

import contextlib
import errno
import functools
import gzip
import sys
from collections.abc import Iterator
from typing import Any


class DamagedCheckpointError(ValueError):
    """A file is truncated, corrupt, or not what its name says. The message names it."""


class CheckpointMismatchError(ValueError):
    """A checkpoint is whole, but does not fit the buffer that was to load it."""


def damaged(path: str, reason: object) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"Damaged file: {path} ({reason})")


@contextlib.contextmanager
def reading(path: str) -> Iterator[None]:
    """Turns whatever a parser makes of bad bytes into an error that names the file."""
    try:
        yield
    except FileNotFoundError:
        raise missing(path) from None
    except (DamagedCheckpointError, CheckpointMismatchError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno and not isinstance(error, gzip.BadGzipFile):
            raise  # The system's own complaint, such as a lack of permission.
        raise damaged(path, str(error) or type(error).__name__) from error


class MissingFileError(FileNotFoundError):
    def __init__(self, path: str) -> None:
        super().__init__(errno.ENOENT, "Missing file", path)

    def __str__(self) -> str:
        return f"Missing file: {self.filename}"

    def __reduce__(self) -> tuple[Any, ...]:
        return missing, (self.filename,)


def missing(path: str) -> FileNotFoundError:
    """Also a `tf.errors.NotFoundError` if TensorFlow is loaded: Dopamine's callers catch that."""
    errors = getattr(sys.modules.get("tensorflow"), "errors", None)
    return MissingFileError(path) if errors is None else _also(errors.NotFoundError)(path)


@functools.cache
def _also(not_found: Any) -> Any:
    class NotFoundError(MissingFileError, not_found):
        def __init__(self, path: str) -> None:
            super().__init__(path)
            self.__dict__.update(vars(not_found(None, None, str(self))))

    return NotFoundError
