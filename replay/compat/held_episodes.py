"""`use_contiguous_trajectories`, from the fork whose actor threads share one stream."""

import threading
from typing import Any

import numpy as np

from replay.compat.intake import Row
from replay.core.engine import Engine
from replay.core.episodes import FINAL, STEP
from replay.util.interrupts import see_through


class HeldEpisodes(threading.local):
    """Each thread's unfinished episodes, by stream."""

    def __init__(self, engine: Engine) -> None:
        self.rows: dict[int, list[Row]] = {}
        self._engine = engine

    def is_open(self, stream: int) -> bool:
        """Whether the calling thread holds rows for this stream."""
        return bool(self.rows.get(stream))

    def add(self, stream: int, values: Any, flags: int, priority: float) -> None:
        """Holds a row back, and writes the whole episode once a row ends it."""
        fields = self._engine.ring.fields.values()
        copies = [np.array(value, field.dtype) for field, value in zip(fields, values, strict=True)]
        held = self.rows.setdefault(stream, [])
        if flags == STEP:
            held.append((copies, flags, priority))
        else:
            self._write(stream, [*held, (copies, flags, priority)])

    def cut(self, stream: int) -> None:
        """Writes the episode with its last row as the final one."""
        *earlier, (values, _, priority) = self.rows[stream]
        self._write(stream, [*earlier, (values, FINAL, priority)])

    def _write(self, stream: int, rows: list[Row]) -> None:
        engine = self._engine
        values, flags, priorities = zip(*rows, strict=True)
        columns = list(zip(*values, strict=True))

        def move() -> None:
            if engine.ring.counts[stream] == count_before:
                engine.add_run(stream, columns, np.array(flags), priorities)
            self.rows.pop(stream, None)

        with engine.lock:
            engine.require_room(stream, engine.rows_needed(stream, len(rows)))
            count_before = engine.ring.counts[stream]
            see_through(move)

    def snapshot(self) -> tuple[Any, ...]:
        """The calling thread's rows, as columns."""
        return tuple(
            (
                stream,
                tuple(map(np.stack, zip(*(values for values, _, _ in rows), strict=True))),
                np.array([priority for _, _, priority in rows]),
            )
            for stream, rows in self.rows.items()
            if rows
        )

    def restore(self, snapshot: tuple[Any, ...]) -> None:
        """Gives the calling thread the rows of a snapshot."""
        self.rows = {
            stream: [
                ([column[step] for column in columns], STEP, priority)
                for step, priority in enumerate(priorities.tolist())
            ]
            for stream, columns, priorities in snapshot
        }
