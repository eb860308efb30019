"""Files as a series of gzip members, which compress and inflate in parallel.

Concatenated members are one valid gzip file, so any gzip reader sees just the data.
"""

import collections
import errno
import functools
import itertools
import os
import struct
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO, TypeVar

from isal import igzip_lib, isal_zlib

from replay.checkpoint.manifest import Member

RAW_BYTES = 1 << 20  # What a member holds, unless one row is larger.
MAX_RATIO = 1032  # No deflate stream inflates by more.
_MARK = b"\x1f\x8b\x08\x10\0\0\0\0\0\xffstaged-replay "  # A gzip header, and its comment's start.
_BYTES_IN_FLIGHT = 32 << 20

T = TypeVar("T")


def in_order(jobs: Iterable[Callable[[], T]], job_bytes: int, share: float = 1) -> Iterator[T]:
    """The results of `jobs`, which run on a `share` of the cores, only a few ahead of their use."""
    workers = min(16, int(share * (os.cpu_count() or 1)))
    jobs = iter(jobs)
    first_two = list(itertools.islice(jobs, 2))
    jobs = itertools.chain(first_two, jobs)
    # One job is not worth starting a pool, and at exit a pool takes no work.
    if min(workers, len(first_two)) <= 1 or not threading.main_thread().is_alive():
        yield from (job() for job in jobs)
        return
    ahead = max(1, min(32, _BYTES_IN_FLIGHT // max(1, job_bytes)))
    pending: collections.deque[Future[T]] = collections.deque()
    with ThreadPoolExecutor(workers, "replay-gzip") as pool:
        for job in jobs:
            try:
                pending.append(pool.submit(job))
            except RuntimeError as error:  # No thread can start, which is no fault of a file.
                raise OSError(errno.EAGAIN, f"Out of memory or of threads: {error}") from error
            if len(pending) >= min(ahead, 4 * workers):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def deflate(raw: Any, level: int) -> tuple[bytes, Member]:
    """Levels up to 3 are ISA-L's, which is many times faster than zlib's 4 to 9."""
    if level <= isal_zlib.ISAL_BEST_COMPRESSION:
        return _listed(igzip_lib.compress(raw, level, igzip_lib.COMP_GZIP), len(raw))
    return _listed(zlib.compress(raw, level, wbits=31), len(raw))


@functools.lru_cache(maxsize=16)
def zeros(raw_size: int) -> tuple[bytes, Member]:
    """The member for rows that were never written."""
    return deflate(bytes(raw_size), 6)


def marked(raw: bytes, save_id: str) -> tuple[bytes, Member]:
    """A file's first member. Its header tells readers that the file has a manifest."""
    trailer = struct.pack("<II", zlib.crc32(raw), len(raw))
    body = zlib.compress(raw, wbits=-15)
    return _listed(_MARK + save_id.encode() + b"\0" + body + trailer, len(raw))


def is_marked(file: BinaryIO) -> bool:
    return file.read(len(_MARK)) == _MARK


def _listed(data: bytes, raw_size: int) -> tuple[bytes, Member]:
    return data, Member(len(data), raw_size, isal_zlib.crc32(data))


def check(data: bytes, member: Member) -> None:
    """Raises ValueError unless `data` is the member that a manifest lists."""
    if len(data) != member.size or isal_zlib.crc32(data) != member.crc:
        raise ValueError("its checksum is not the one in the manifest")
    if int.from_bytes(data[-4:], "little") != member.raw_size % 2**32:
        raise ValueError("a member's size is not the one in the manifest")


def inflate(data: bytes, member: Member) -> bytes:
    """A member's content. It takes no more memory than the manifest says."""
    check(data, member)
    inflater = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)
    raw = inflater.decompress(data, member.raw_size + 1)
    if len(raw) != member.raw_size or not inflater.eof:
        raise ValueError("a member does not hold what the manifest says")
    return raw
