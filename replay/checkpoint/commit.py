"""Replacing and deleting checkpoints so that a crash at any point leaves whole ones.

A save writes its files under temporary names, and then its manifest under the journal's name.
That rename is the commit: before it nothing has changed, and after it readers follow the journal
to wherever each file is. The rest, which the next save finishes if need be, is to rename the
files, delete the stale checkpoint, and rename the journal to the manifest.
"""

import contextlib
import secrets
from collections.abc import Iterable
from typing import BinaryIO, Self

from replay.checkpoint import background, manifest, names
from replay.checkpoint.errors import PROBLEMS
from replay.checkpoint.manifest import Manifest
from replay.util.folders import Folder, open_folder
from replay.util.paths import Location


class Transaction:
    """One save. A folder has one writer at a time."""

    def __init__(self, folder: Folder, suffix: str) -> None:
        self._folder = folder
        self._suffix = suffix
        self.save_id = secrets.token_hex(8)

    def __enter__(self) -> Self:
        self._folder.make()
        _recover(self._folder)
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None:
            with contextlib.suppress(OSError):  # The first error is the one to report.
                _recover(self._folder)

    def create(self, item: str) -> contextlib.AbstractContextManager[BinaryIO]:
        """A new file for an item, which counts only after `commit`."""
        return self._folder.create(names.temporary(self.save_id, names.file_of(item, self._suffix)))

    def commit(self, content: Manifest) -> None:
        """Makes the files that `content` lists the checkpoint."""
        journal = names.journal(self._suffix)
        data = content.encode()
        if len(data) > manifest.MAX_BYTES:
            raise ValueError(
                f"The manifest would exceed its limit of {manifest.MAX_BYTES:,} bytes."
            )
        with self._folder.create(names.temporary(self.save_id, journal)) as file:
            file.write(data)
        self._folder.sync()
        self._folder.rename(names.temporary(self.save_id, journal), journal)
        _finish(self._folder, self._suffix, content)


def _recover(folder: Folder) -> None:
    """Finishes the saves that were committed, and clears away those that were not."""
    for name in sorted(folder.names()):
        suffix = names.split(name)[1]
        if name == names.journal(suffix) and (content := _read(folder, name)):
            _finish(folder, suffix, content)
    for name in filter(names.is_temporary, sorted(folder.names())):
        folder.delete(name)


def _finish(folder: Folder, suffix: str, content: Manifest) -> None:
    """The steps after the commit. Repeating any of them does no harm."""
    folder.sync()
    present = folder.names()
    files = [names.file_of(item, suffix) for item in content.items]
    keep = {*files, names.journal(suffix), names.manifest(suffix)}
    for name in _files_of(folder, suffix):
        if name not in keep:  # Left by an earlier save of the same number.
            folder.delete(name)
    for name in files:
        if names.temporary(content.save_id, name) in present:
            folder.rename(names.temporary(content.save_id, name), name)
    folder.sync()
    if content.retires is not None and content.retires != suffix:
        _remove(folder, content.retires, content.items)
    folder.rename(names.journal(suffix), names.manifest(suffix))
    folder.sync()


def _read(folder: Folder, name: str) -> Manifest | None:
    try:
        return manifest.read(folder, name)
    except PROBLEMS:
        return None


def _files_of(folder: Folder, suffix: str, items: Iterable[str] = ()) -> list[str]:
    """A checkpoint's files, the manifest last. Other files with the same suffix are not ours."""
    listed = _read(folder, names.manifest(suffix))
    known = {names.file_of(item, suffix) for item in (*items, *(listed.items if listed else ()))}
    files = (
        name
        for name in folder.names()
        if names.split(name)[1] == suffix and (name in known or names.is_standard(name))
    )
    return sorted(files, key=lambda name: (name == names.manifest(suffix), name))


def _remove(folder: Folder, suffix: str, items: Iterable[str] = ()) -> None:
    for name in _files_of(folder, suffix, items):
        folder.delete(name)


def remove(directory: Location, suffix: int | str) -> None:
    """`checkpoint.remove`, for a checkpoint without shards."""
    folder = open_folder(directory)
    background.wait_for(folder)
    _recover(folder)
    _remove(folder, names.check_suffix(suffix))
