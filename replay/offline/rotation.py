"""Which shards are in memory in each period, and loading the next one in the background."""

import functools
from collections.abc import Callable, Sequence

from replay.buffer.worker import Job, Worker
from replay.core.engine import Engine
from replay.util import forks


def shards_of(period: int, count: int, room: int) -> tuple[list[int], list[int]]:
    """The places, among `count`, that are sampled in a period and that are loaded meanwhile."""
    if count <= room:
        return list(range(count)), []
    places = [(period + ahead) % count for ahead in range(room)]
    return (places[:-1], places[-1:]) if room > 1 else (places, [])


class Rotation:
    """Goes round the shards, one further each period. Never more than `room` are in memory."""

    def __init__(self, loaders: Sequence[Callable[[], Engine]], room: int) -> None:
        self._loaders = loaders
        self._room = room
        self._jobs: dict[int, Job] = {}  # By shard.
        self._wanted: set[int] = set()  # A job that finds its shard gone from here does nothing.
        self._worker: Worker | None = None
        # The arguments and the result of the latest call of `engines`.
        self._latest: tuple[object, list[Engine]] = None, []
        forks.on_fork(self._after_fork)

    def engines(self, period: int, order: Sequence[int]) -> list[Engine]:
        """The shards to sample from, if they come in this order.

        It waits for them, so timing decides nothing.
        """
        if self._latest[0] != (period, order):
            self._latest = None, []  # The old shard goes before the new one comes.
            sampled, upcoming = (
                [order[place] for place in places]
                for places in shards_of(period, len(order), self._room)
            )
            self._keep_only({*sampled, *upcoming})
            for shard in (*sampled, *upcoming):
                self._start(shard)
            self._latest = (period, order), list(map(self._loaded, sampled))
        return list(self._latest[1])

    def _keep_only(self, shards: set[int]) -> None:
        self._wanted &= shards
        # A job that may have been called off is of no use, even if its shard is wanted again.
        for shard in self._jobs.keys() - self._wanted:
            self._jobs[shard].wait()
            del self._jobs[shard]
        self._wanted |= shards

    def _start(self, shard: int) -> None:
        if self._worker is None:
            self._worker = Worker(self)
        if shard not in self._jobs:
            load = functools.partial(_load_if_wanted, self._loaders[shard], shard, self._wanted)
            self._jobs[shard] = self._worker.submit(load)

    def _loaded(self, shard: int) -> Engine:
        job = self._jobs[shard].wait()
        if job.error is not None:
            del self._jobs[shard]  # The next call tries again.
            raise job.error
        return job.value

    def _after_fork(self) -> None:
        """A child has the shards that were loaded, but not the thread that was loading others."""
        self._worker = None
        self._latest = None, []
        self._jobs = {shard: job for shard, job in self._jobs.items() if job.is_done}

    @property
    def nbytes(self) -> int:
        """The bytes of the shards that are loaded."""
        return sum(job.value.nbytes for job in list(self._jobs.values()) if job.value is not None)

    def close(self) -> None:
        """Frees the shards, after waiting for one that is being loaded."""
        self._latest = None, []
        self._keep_only(set())
        worker = self._worker
        self._worker = None
        if worker is not None:
            worker.stop()


def _load_if_wanted(load: Callable[[], Engine], shard: int, wanted: set[int]) -> Engine | None:
    return load() if shard in wanted else None
