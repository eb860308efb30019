"""Which shards are in memory in each period, and loading the next one in the background."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from replay.core.engine import Engine


def shards_of(period: int, count: int, room: int) -> tuple[list[int], list[int]]:
    """The places, among `count`, that are sampled in a period and that are loaded meanwhile."""
    if count <= room:
        return list(range(count)), []
    places = [(period + ahead) % count for ahead in range(room)]
    return (places[:-1], places[-1:]) if room > 1 else (places, [])


class Rotation:
    """Goes round the shards, one further each period. Never more than `room` are in memory."""

    def __init__(self, loaders: Sequence[Callable[[], Engine]], room: int) -> None:
        self._loaders, self._room = loaders, room
        self._jobs: dict[int, Future[Engine]] = {}
        self._worker = ThreadPoolExecutor(1, "replay-shards")

    def engines(self, period: int) -> list[Engine]:
        """The shards to sample from. It waits for them, so timing decides nothing."""
        sampled, upcoming = shards_of(period, len(self._loaders), self._room)
        for place in self._jobs.keys() - {*sampled, *upcoming}:
            self._drop(place)
        for place in (*sampled, *upcoming):
            if place not in self._jobs:
                self._jobs[place] = self._worker.submit(self._loaders[place])
        for place in sampled:
            if self._jobs[place].exception() is not None:
                self._jobs.pop(place).result()  # The next call tries again.
        return [self._jobs[place].result() for place in sampled]

    def _drop(self, place: int) -> None:
        job = self._jobs.pop(place)
        if not job.cancel():
            wait([job])

    @property
    def nbytes(self) -> int:
        done = (job for job in list(self._jobs.values()) if job.done() and not job.cancelled())
        return sum(job.result().nbytes for job in done if job.exception() is None)

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)
        self._jobs.clear()
