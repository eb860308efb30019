"""`use_contiguous_trajectories`, from the fork whose actor threads share one stream."""

import threading
from typing import Any

import numpy as np

from replay.buffer.intake import Row
from replay.core.engine import Engine
from replay.core.episodes import FINAL, STEP


class HeldEpisodes(threading.local):
    """Each thread's unfinished episodes, by stream."""

    def __init__(self) -> None:
        self.rows: dict[int, list[Row]] = {}

    def add(self, engine: Engine, stream: int, values: Any, flags: int, priority: float) -> None:
        """Holds a row back, and writes the whole episode once a row ends it."""
        fields = engine.ring.fields.values()
        copies = [np.array(value, field.dtype) for field, value in zip(fields, values, strict=True)]
        if flags == STEP:
            self.rows.setdefault(stream, []).append((copies, flags, priority))
            return
        with engine.lock:
            engine.require_room(
                stream, engine.rows_needed(stream, len(self.rows.get(stream, ())) + 1)
            )
            for held in (*self.rows.pop(stream, ()), (copies, flags, priority)):
                engine.add(stream, *held)

    def cut(self, engine: Engine, stream: int) -> None:
        """Writes the episode with its last row as the final one."""
        values, _, priority = self.rows[stream].pop()
        self.add(engine, stream, values, FINAL, priority)

    def snapshot(self) -> tuple[Any, ...]:
        """The calling thread's rows, as columns."""
        return tuple(
            (
                stream,
                tuple(map(np.stack, zip(*(values for values, _, _ in rows), strict=True))),
                np.array([priority for _, _, priority in rows]),
            )
            for stream, rows in self.rows.items()
        )

    def restore(self, snapshot: tuple[Any, ...]) -> None:
        self.rows = {
            stream: [
                ([column[step] for column in columns], STEP, priority)
                for step, priority in enumerate(priorities.tolist())
            ]
            for stream, columns, priorities in snapshot
        }

    def __reduce__(self) -> tuple[Any, ...]:
        return HeldEpisodes, (), {"rows": self.rows}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.rows = state["rows"]
