"""The few file operations that checkpoints need, on a local folder or through fsspec."""

import contextlib
import errno
import functools
import io
import os
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, Self

from replay.util import atomic
from replay.util.paths import Location, is_url, path_or_url

_ERRNOS = (FileNotFoundError, errno.ENOENT), (PermissionError, errno.EACCES)
_WRITE_BYTES = 1 << 20  # Few writes, since a thread must win the GIL back after each.


class Folder:
    """A local folder."""

    is_lasting = True  # Whether its files are worth coming back to.

    def __init__(self, location: str) -> None:
        self.location = location

    def path(self, name: str) -> str:
        return os.path.join(self.location, name)

    def absolute(self) -> "Folder":
        """The same folder, whatever the working directory becomes."""
        if type(self) is not Folder or os.path.isabs(self.location):
            return self
        return Folder(os.path.join(os.getcwd(), self.location))

    def names(self) -> set[str]:
        try:
            return set(os.listdir(self.location))
        except (FileNotFoundError, NotADirectoryError):
            return set()

    def size(self, name: str) -> int:
        return os.path.getsize(self.path(name))

    def open(self, name: str) -> BinaryIO:
        return open(self.path(name), "rb")

    def uncache(self, file: BinaryIO) -> None:
        """Tells the system that what has been read of an open file will not be needed soon."""
        if hasattr(os, "posix_fadvise") and isinstance(file, io.BufferedReader):
            with contextlib.suppress(OSError):
                os.posix_fadvise(file.fileno(), 0, file.tell(), os.POSIX_FADV_DONTNEED)

    def read(self, name: str, limit: int) -> bytes:
        """A small file's content. Raises ValueError if it has more than `limit` bytes."""
        if (size := self.size(name)) > limit:
            raise ValueError(f"it has {size:,} bytes, and at most {limit:,} are read")
        with self.open(name) as file:
            return file.read(size)

    def make(self) -> None:
        if not os.path.isdir(self.location):
            parent = Folder(os.path.dirname(os.path.abspath(self.location)))
            parent.make()
            os.makedirs(self.location, exist_ok=True)
            parent.sync()

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        """A new file, whose content has reached the disk when the block ends."""
        with open(self.path(name), "wb", _WRITE_BYTES) as file:
            yield file
            file.flush()
            atomic.sync_file(file.fileno())

    def write(self, name: str, content: bytes) -> None:
        """Replaces a file, all or nothing."""
        atomic.write(self.path(name), content)

    def rename(self, old: str, new: str) -> None:
        os.replace(self.path(old), self.path(new))

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path(name))

    def sync(self) -> None:
        """Makes the creations, renames and deletions so far survive a power cut."""
        atomic.sync_folder(self.location)


class RemoteFolder(Folder):
    """A folder behind a URL. An object appears whole, when its upload ends."""

    def __init__(self, url: str) -> None:
        super().__init__(url.rstrip("/"))
        try:
            import fsspec
        except ImportError:
            raise ImportError(
                f"{url} needs fsspec. Install the 'remote' extra, and the package for its "
                "protocol, such as gcsfs or s3fs."
            ) from None
        system, root = fsspec.url_to_fs(url)
        self._system = _Reporting(system, self.location)
        self._root = root.rstrip("/")

    def path(self, name: str) -> str:
        return f"{self.location}/{name}"

    def names(self) -> set[str]:
        self._system.invalidate_cache(self._root)
        try:
            return {path.rpartition("/")[2] for path in self._system.ls(self._root, detail=False)}
        except FileNotFoundError:
            return set()

    def size(self, name: str) -> int:
        return self._system.size(f"{self._root}/{name}")

    def open(self, name: str) -> Any:
        return _Reporting(self._system.open(f"{self._root}/{name}", "rb"), self.path(name))

    def make(self) -> None:
        # A store that splits paths into bucket and key has no folders. There, `makedirs` would
        # create a mistyped bucket, and need rights to all of the right one.
        if not hasattr(self._system, "split_path"):
            self._system.makedirs(self._root, exist_ok=True)

    def create(self, name: str) -> Any:
        return _Reporting(self._system.open(f"{self._root}/{name}", "wb"), self.path(name))

    def write(self, name: str, content: bytes) -> None:
        self._system.pipe_file(f"{self._root}/{name}", content)

    def rename(self, old: str, new: str) -> None:
        # Not `mv`, which would read brackets in a name as a pattern.
        self._system.cp_file(f"{self._root}/{old}", f"{self._root}/{new}")
        self.delete(old)

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._system.rm_file(f"{self._root}/{name}")

    def sync(self) -> None:
        pass


class _Reporting:
    """Passes calls to an fsspec object, and raises their errors as a local disk would.

    Each store's client has exceptions of its own, with no errno and no path. A lost connection
    would otherwise pass for a damaged file.
    """

    def __init__(self, target: Any, url: str) -> None:
        self._target = target
        self._url = url

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._target, name)
        return functools.partial(self._call, value) if callable(value) else value

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._call(self._target.__exit__, *error)

    def _call(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except MemoryError:
            raise
        except Exception as error:
            code = next((code for kind, code in _ERRNOS if isinstance(error, kind)), errno.EIO)
            raise OSError(code, str(error) or type(error).__name__, self._url) from error


def open_folder(location: Location | Folder) -> Folder:
    """Returns the folder at a path or a URL, which need not exist yet."""
    if isinstance(location, Folder):
        return location
    text = path_or_url(location)
    return RemoteFolder(text) if is_url(text) else Folder(text or ".")
