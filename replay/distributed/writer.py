"""One stream's rows, checked where they are made and sent to their shard in blocks."""

import math
import os
import secrets
import time
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from replay.core.episodes import FINAL, STEP
from replay.distributed.cluster import import_ray, require_process, result_of
from replay.distributed.layout import ShardMap
from replay.distributed.streams import CUT, Block
from replay.util.interrupts import see_through

_LONGEST_WAIT = 60.0  # In the shard, so that the call of a dead writer does not stay for ever.
_CHECK_SECONDS = 0.5
_RETRY_SECONDS = 0.1


class Writer:
    """Adds to one stream of a `ShardedReplayBuffer`, whose `writer` method makes it.

    It holds at most two blocks: the one that it fills, and one that is on its way. Pass it to any
    Ray task or actor. A copy starts empty, and takes over the stream with its first block. It is
    for one thread at a time.
    """

    def __init__(
        self,
        shard: Any,
        layout: ShardMap,
        number: int,
        block_size: int,
        timeout: float | None,
        limited: bool = True,
    ) -> None:
        self._arguments = shard, layout, number, block_size, timeout, limited
        self._shard = shard
        self._block_size = block_size
        self._limited = limited
        self._place = layout.place_of(number)
        self._timeout = timeout
        self._intake = layout.intake()
        self._name = secrets.randbits(62) + 1
        self._process = os.getpid()
        # The block that is being filled, and how many rows it has. Counting a row commits it.
        self._block = self._new_block(0, False)
        self._count = 0
        # The block that is on its way, and the shard's reply: None until it has been posted.
        self._in_flight: tuple[Block, Any] | None = None
        # The client's own writers must let it restore their shard.
        self._while_waiting: Callable[[], object] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return Writer, self._arguments

    def add(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        terminal: Any,
        *args: Any,
        priority: Any = None,
        episode_end: bool = False,
    ) -> None:
        """A buffer's `add`. After a TimeoutError the row is not added, and none is lost."""
        given = (observation, action, reward, terminal, *args)
        if priority is not None:
            given = self._intake.with_priority(given, priority)
        values, flags, priority = self._intake.row(given, episode_end)
        self._append(values, flags, 0.0 if flags == FINAL else priority)

    def end_episode(self, final_observation: Any) -> None:
        """A buffer's `end_episode`."""
        args = self._intake.final_args(final_observation)
        if not self._is_open():
            return
        if final_observation is None:
            self._append(self._intake.zeros, CUT, 0.0)
        else:
            self.add(*args, episode_end=True)

    def flush(self) -> None:
        """Returns once the shard has stored every row that was added."""
        deadline = self._deadline()
        self._send(deadline)
        self._settle(deadline)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self.flush()

    def _append(self, values: list[Any], flags: int, priority: float) -> None:
        if self._count == self._block_size:
            self._send(self._deadline())
        block = self._block
        row = self._count
        for column, value in zip(block.columns, values, strict=True):
            column[row] = value
        block.flags[row] = flags
        block.priorities[row] = priority
        self._count = row + 1

    def _is_open(self) -> bool:
        """Whether the newest row is a step whose episode goes on."""
        block = self._block
        return block.flags.item(self._count - 1) == STEP if self._count else block.continues

    def _new_block(self, start: int, continues: bool) -> Block:
        size = self._block_size
        columns = [np.empty((size, *field.shape), field.dtype) for field in self._intake.fields]
        stream = self._place[1]
        flags = np.empty(size, np.uint8)
        return Block(stream, self._name, start, continues, columns, flags, np.empty(size))

    def _send(self, deadline: float) -> None:
        require_process(self._process)
        if not (count := self._count):
            return
        self._settle(deadline)
        full = self._block._replace(
            columns=[column[:count] for column in self._block.columns],
            flags=self._block.flags[:count],
            priorities=self._block.priorities[:count],
        )
        following = self._new_block(full.start + count, self._is_open())

        def hand_over() -> None:
            self._in_flight = full, None
            self._block = following
            self._count = 0

        see_through(hand_over)
        self._post(full)

    def _post(self, block: Block) -> None:
        self._in_flight = block, self._shard.write.remote(block, _LONGEST_WAIT, self._limited)

    def _has_rows(self) -> bool:
        return bool(self._count or self._in_flight)

    def _settle(self, deadline: float) -> None:
        """Waits until the block that is on its way is stored, and sends it again if need be."""
        errors = import_ray().exceptions
        while self._in_flight is not None:
            block, reply = self._in_flight
            if reply is None:  # An interrupt came first. A block that comes twice is stored once.
                self._post(block)
                continue
            try:
                if result_of(reply, min(max(deadline - time.monotonic(), 0), _CHECK_SECONDS)):
                    self._in_flight = None
                    return
                self._post(block)
            except errors.GetTimeoutError:
                pass
            except errors.RayActorError:
                time.sleep(_RETRY_SECONDS)
                self._post(block)
            self._while_waiting()
            if time.monotonic() >= deadline:
                raise TimeoutError(
                    f"Shard {self._place[0]} took no block in {self._timeout:g} s: the rate "
                    "limiter holds writers back, or the shard is down. No row is lost; try again."
                )

    def _deadline(self) -> float:
        return math.inf if self._timeout is None else time.monotonic() + self._timeout
