"""The client's view of its shards: one round of messages at a time, and restoring the dead."""

import dataclasses
import logging
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from replay.distributed.cluster import import_ray, result_of
from replay.distributed.layout import ShardMap
from replay.distributed.limiter import RateLimiter, share_out
from replay.distributed.shard import Order, SavedPart, Shard, Status
from replay.distributed.streams import Position

PATIENCE = 5.0  # Seconds after which the learner goes on without a shard that is silent.
LONGEST_ABSENCE = 300.0  # Seconds for which a call that needs every shard waits for one.

Call = tuple[Any, ...]  # The name of a shard's method, and its arguments.

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class Link:
    """One shard, as of its last reply."""

    actor: Any
    status: Status
    granted: float = 0.0
    updates: list[tuple[np.ndarray, np.ndarray]] = dataclasses.field(default_factory=list)
    sources: list[SavedPart] = dataclasses.field(default_factory=list)  # Newest first.
    opening: Any = None  # While the shard is away, the call that brings it back.


class Fleet:
    """Starts the shards, and keeps the limiter's books. The caller keeps other threads out."""

    def __init__(
        self, layout: ShardMap, limiter: RateLimiter, actor_options: Mapping[str, Any]
    ) -> None:
        self._layout = layout
        self.limiter = limiter
        self._ray = import_ray()
        self.samples = 0.0
        self.lost_rows = 0
        self.dropped_updates = 0
        self.heard_at = -np.inf
        self.links: list[Link] = []
        actor_class = self._ray.remote(Shard)
        try:
            for shard in range(layout.num_shards):
                streams = layout.streams(shard)
                options = {"num_cpus": 0, "scheduling_strategy": "SPREAD", **actor_options}
                # A thread for each writer, one for its dead predecessor, and some for the client.
                options |= {"max_restarts": -1, "max_concurrency": 2 * streams + 4}
                actor = actor_class.options(**options).remote(layout, shard)
                self.links.append(Link(actor, Status(-1, [Position()] * streams)))
                self._reopen(self.links[-1])
            self.call_each(dict.fromkeys(range(layout.num_shards), ()))
        except BaseException:
            self._kill()
            raise

    @property
    def rows(self) -> int:
        return sum(link.status.rows for link in self.links)

    def masses(self) -> np.ndarray:
        return np.array([0 if link.opening else link.status.mass for link in self.links], float)

    def exchange(
        self, calls: Mapping[int, Call] | None = None, patience: float | None = PATIENCE
    ) -> dict[int, Any]:
        """Sends each shard that is up its updates, its allowance and any call.

        Returns the results of those that answered.
        """
        self._welcome_back()
        started = time.monotonic()
        replies = {}
        largest = max(link.status.largest_priority for link in self.links)
        for shard, (link, allowance) in enumerate(zip(self.links, self._allowances(), strict=True)):
            if link.opening is None:
                method, *args = (calls or {}).get(shard) or (None,)
                order = Order(allowance, largest, link.updates, method, tuple(args))
                replies[shard] = link.actor.serve.remote(order)
                link.granted = allowance
                link.updates = []
        results = {}
        errors = []
        for shard, reply in replies.items():
            left = patience and max(started + patience - time.monotonic(), 0.001)
            try:
                answer = result_of(reply, left)
            except self._ray.exceptions.RayError:
                answer = None
            except Exception as error:
                errors.append(error)
                continue
            if answer is None:
                _log.warning("Shard %d is down. Sampling goes on without it.", shard)
                self._reopen(self.links[shard])
            else:
                self._note(shard, answer[0])
                results[shard] = answer[1]
        self.heard_at = started
        if errors:
            raise errors[0]
        return results

    def call_each(self, calls: Mapping[int, Call]) -> dict[int, Any]:
        """`exchange`, until each of these shards has answered, however long its call takes."""
        results: dict[int, Any] = {}
        deadline = None
        while True:
            left = {shard: call for shard, call in calls.items() if shard not in results}
            answers = self.exchange(left, patience=None)
            results |= {shard: answers[shard] for shard in left.keys() & answers.keys()}
            if not (absent := calls.keys() - results.keys()):
                return results
            deadline = deadline or time.monotonic() + LONGEST_ABSENCE
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"Shard {min(absent)} has not come up in {LONGEST_ABSENCE:g} s. Check that "
                    "the cluster has a node with the resources that it asks for."
                )
            time.sleep(0.02)

    def finish_saves(self, folders: list[str]) -> None:
        """Waits for each shard's save, and then raises the first error. Any thread may call it."""
        pairs = zip(self.links, folders, strict=True)
        replies = [link.actor.finish_save.remote(folder) for link, folder in pairs]
        self._ray.wait(replies, num_returns=len(replies))
        for shard, reply in enumerate(replies):
            try:
                result_of(reply)
            except self._ray.exceptions.RayError as error:
                raise ChildProcessError(f"Shard {shard} died while it was saving.") from error

    def close(self) -> None:
        """Lets the shards delete the files of disk storage, and ends them."""
        up = [link for link in self.links if link.opening is None]
        if up and self._ray.is_initialized():
            replies = [link.actor.serve.remote(Order(0.0, 1.0, [], "close")) for link in up]
            self._ray.wait(replies, num_returns=len(replies), timeout=PATIENCE)
        self._kill()

    def _kill(self) -> None:
        for link in self.links if self._ray.is_initialized() else ():
            self._ray.kill(link.actor)

    def _allowances(self) -> list[float]:
        rows = np.array([link.status.rows for link in self.links], float)
        granted = np.array([link.granted for link in self.links])
        shares = [0 if link.opening else len(link.status.positions) for link in self.links]
        limit = self.limiter._most_rows(self.samples)
        if not self.masses().any() or self.limiter._hindrance(self.rows, self.samples):
            limit = max(limit, rows.sum() + 1)  # Only more rows can get the learner going.
        if not any(shares):
            return [0.0] * len(shares)
        return share_out(limit, rows, granted, np.array(shares)).tolist()

    def _reopen(self, link: Link) -> None:
        link.opening = link.actor.open.remote(link.status, link.sources)
        link.granted = 0.0

    def _welcome_back(self) -> None:
        for shard, link in enumerate(self.links):
            if link.opening is None or not self._ray.wait([link.opening], timeout=0)[0]:
                continue
            try:
                status = result_of(link.opening)
            except self._ray.exceptions.RayActorError as error:
                if link.status.generation < 0:
                    raise ChildProcessError(f"Shard {shard} could not start. {error}") from error
                self._reopen(link)
                continue
            except Exception:
                self._reopen(link)
                raise
            if link.status.generation >= 0:
                self._count_losses(shard, status)
            link.opening = None
            self._note(shard, status)

    def _count_losses(self, shard: int, status: Status) -> None:
        link = self.links[shard]
        if status.generation == link.status.generation:
            _log.warning("Shard %d answers again. It lost no rows.", shard)
            return
        lost = link.status.rows - status.rows
        lead = self.limiter._lead(self.rows, self.samples)
        self.samples = max(self.limiter._lead(self.rows - lost, lead), 0.0)  # The same lead.
        self.lost_rows += lost
        how = f"from checkpoint {status.origin}" if status.origin else "with no checkpoint"
        _log.warning("Shard %d is back %s. It lost %d rows.", shard, how, lost)

    def _note(self, shard: int, status: Status) -> None:
        link = self.links[shard]
        before = link.status
        link.status = status
        for message in status.warnings:
            _log.warning("Shard %d: %s", shard, message)
        if status.generation != before.generation:
            self.dropped_updates += sum(len(keys) for keys, _ in link.updates)
            link.updates = []
            link.granted = 0.0
            return
        self.dropped_updates += status.dropped_updates - before.dropped_updates
        if missed := status.missed - before.missed:
            self.lost_rows += missed
            _log.warning("Shard %d lost %d more rows, written just before it died.", shard, missed)
