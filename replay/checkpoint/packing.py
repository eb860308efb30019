"""The gzip members of a save's files: made anew, or taken from the checkpoint before."""

import functools
import itertools
from collections.abc import Generator, Iterable, Iterator

import numpy as np

from replay.checkpoint import members, npy
from replay.checkpoint.manifest import Member
from replay.checkpoint.reuse import Earlier, Run
from replay.core.snapshots import Blocks


class Packer:
    """Makes the members of one save, on a `share` of the cores."""

    def __init__(self, save_id: str, level: int, share: float, earlier: Earlier | None) -> None:
        self._save_id = save_id
        self._level = level
        self._share = share
        self._earlier = earlier if earlier is not None and earlier.level == level else None

    def blob(self, pieces: Iterable[bytes]) -> Generator[Run, None, None]:
        """The members of a file that is not a column."""
        yield _alone(members.marked(b"", self._save_id))
        for piece in pieces:
            for start in range(0, len(piece), members.RAW_BYTES):
                yield _alone(members.deflate(piece[start : start + members.RAW_BYTES], self._level))

    def column(self, item: str, blocks: Blocks) -> Generator[Run, None, None]:
        """The npy header, and then a member for each block."""
        yield _alone(members.marked(npy.encode_header(blocks.shape, blocks.dtype), self._save_id))
        sizes = [len(blocks.slots(block)) * blocks.row_bytes for block in range(len(blocks))]
        listed = self._earlier.items.get(item, []) if self._earlier else []
        is_alike = sizes == [member.raw_size for member in listed[1:]]
        kinds = zip(blocks.used.tolist(), (blocks.unchanged & is_alike).tolist(), strict=True)
        start = 0
        for (is_used, is_unchanged), alike in itertools.groupby(kinds):
            run = range(start, min(start + len(list(alike)), len(blocks)))
            start = run.stop
            if not is_used:
                yield from (_alone(members.zeros(sizes[block])) for block in run)
            elif is_unchanged:
                yield from self._reused(item, blocks, run)
            else:
                yield from self._deflated(blocks, run)

    def _reused(self, item: str, blocks: Blocks, run: range) -> Iterator[Run]:
        """A block is let go only once its old member is found whole. If not, it is made anew."""
        assert self._earlier is not None
        for data, listed in self._earlier.runs(item, run):
            for block in run[: len(listed)]:
                blocks.skip(block)
            run = run[len(listed) :]
            yield data, listed
        yield from self._deflated(blocks, run)

    def _deflated(self, blocks: Blocks, run: range) -> Iterator[Run]:
        jobs = (functools.partial(blocks.read, block, self._deflate) for block in run)
        yield from members.in_order(jobs, blocks.rows_each * blocks.row_bytes, self._share)

    def _deflate(self, rows: np.ndarray) -> Run:
        return _alone(members.deflate(rows.reshape(-1).view(np.uint8), self._level))


def _alone(made: tuple[bytes, Member]) -> Run:
    data, member = made
    return data, [member]
