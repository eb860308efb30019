"""Taking the gzip members of unchanged rows from the checkpoint before, instead of making them."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from isal import isal_zlib

from replay.checkpoint import names
from replay.checkpoint.manifest import Member
from replay.util.folders import Folder

# Members are read, checked and written in runs. Each of those calls must then win the GIL back,
# which takes milliseconds beside a busy thread.
_BYTES_AT_ONCE = 4 << 20

Run = tuple[bytes, list[Member]]


class Earlier(NamedTuple):
    """A checkpoint that a buffer wrote or loaded. Anything may have happened to it since."""

    folder: Folder
    suffix: str
    items: dict[str, list[Member]]
    level: int | None

    def runs(self, item: str, blocks: range) -> Iterator[Run]:
        """The members of these blocks of a column, for as long as they are found as they were."""
        listed = self.items[item]
        offset = sum(member.size for member in listed[: 1 + blocks.start])  # One is the header.
        with (
            contextlib.suppress(OSError),
            self.folder.open(names.file_of(item, self.suffix)) as file,
        ):
            file.seek(offset)
            for run in _in_runs(listed[1 + blocks.start : 1 + blocks.stop]):
                data = file.read(size := sum(member.size for member in run))
                if len(data) != size or isal_zlib.crc32(data) != _crc_of(run):
                    return
                # The copy can then be cached in the same memory. In a virtual machine, writing to
                # memory that has not been used lately can take ten times as long.
                self.folder.uncache(file)
                yield data, run


def _in_runs(members: list[Member]) -> Iterator[list[Member]]:
    start = size = 0
    for stop, member in enumerate(members, 1):
        size += member.size
        if size >= _BYTES_AT_ONCE or stop == len(members):
            yield members[start:stop]
            start = stop
            size = 0


def _crc_of(run: list[Member]) -> int:
    """The checksum of members that follow each other, from those of each."""
    crc = 0
    for member in run:
        crc = isal_zlib.crc32_combine(crc, member.crc, member.size)
    return crc
