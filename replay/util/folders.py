"""The few file operations that checkpoints need, on a local folder or through fsspec."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator
from typing import Any, BinaryIO

if sys.platform == "darwin":
    import fcntl

Location = str | os.PathLike[str]


class Folder:
    """A local folder."""

    def __init__(self, location: str) -> None:
        self.location = location

    def path(self, name: str) -> str:
        return os.path.join(self.location, name)

    def names(self) -> set[str]:
        try:
            return set(os.listdir(self.location))
        except (FileNotFoundError, NotADirectoryError):
            return set()

    def size(self, name: str) -> int:
        return os.path.getsize(self.path(name))

    def open(self, name: str) -> BinaryIO:
        return open(self.path(name), "rb")

    def make(self) -> None:
        if not os.path.isdir(self.location):
            parent = Folder(os.path.dirname(os.path.abspath(self.location)))
            parent.make()
            os.makedirs(self.location, exist_ok=True)
            parent.sync()

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        """A new file, whose content has reached the disk when the block ends."""
        with open(self.path(name), "wb") as file:
            yield file
            file.flush()
            _sync(file.fileno())

    def rename(self, old: str, new: str) -> None:
        os.replace(self.path(old), self.path(new))

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path(name))

    def sync(self) -> None:
        """Makes the creations, renames and deletions so far survive a power cut."""
        if sys.platform == "win32":  # It cannot open a folder.
            return
        handle = os.open(self.location, os.O_RDONLY)
        try:
            _sync(handle)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts cannot do it.
                raise
        finally:
            os.close(handle)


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
        self._system, root = fsspec.url_to_fs(url)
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
        return self._system.open(f"{self._root}/{name}", "rb")

    def make(self) -> None:
        self._system.makedirs(self._root, exist_ok=True)

    @contextlib.contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        with self._system.open(f"{self._root}/{name}", "wb") as file:
            yield file

    def rename(self, old: str, new: str) -> None:
        # Not `mv`, which would read brackets in a name as a pattern.
        self._system.cp_file(f"{self._root}/{old}", f"{self._root}/{new}")
        self.delete(old)

    def delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._system.rm_file(f"{self._root}/{name}")

    def sync(self) -> None:
        pass


def open_folder(location: Location) -> Folder:
    text = os.fsdecode(location).removeprefix("file://")
    return RemoteFolder(text) if "://" in text else Folder(text or ".")


def _sync(handle: int) -> None:
    os.fsync(handle)
    if sys.platform == "darwin":  # There, fsync leaves the data in the drive's cache.
        with contextlib.suppress(OSError):
            fcntl.fcntl(handle, fcntl.F_FULLFSYNC)
