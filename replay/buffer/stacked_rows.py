"""`stacked` and `padding` for a front door that adds single rows, and not whole transitions.

Its episodes begin with padding rows. Here they hold the frames that come before the first.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from replay.buffer.schema import Leaf, Schema, dotted
from replay.core.engine import Engine
from replay.core.episodes import CONTEXT, START
from replay.core.transitions import NotSlidingError


class StackedRows:
    """Adds rows whose first values are observations as they were given."""

    def __init__(self, engine: Engine, schema: Schema) -> None:
        self._engine = engine
        self._schema = schema

    def check_many(self, streams: np.ndarray, columns: Sequence[np.ndarray]) -> None:
        """Raises if `add` would for any of these rows, one for each stream."""
        with self._engine.lock:
            for lane, stream in enumerate(streams.tolist()):
                self._check(stream, [column[lane] for column in columns])

    def _check(self, stream: int, values: Sequence[Any]) -> None:
        """Raises if a row's stacks do not follow on from those of the stream's open episode."""
        engine = self._engine
        if not (self._schema.stacking.stacked and engine.episodes.is_open(stream)):
            return
        planner = engine.planner(self._schema.recipe, (1,))
        held = planner.plan(np.array([engine.ring.newest(stream)]), literal=True).fill()
        for leaf, value in zip(self._schema.leaves, values, strict=False):
            before = self._frames(leaf, held[dotted("state", leaf.path)][0])
            if before[1:].tobytes() != self._frames(leaf, value)[:-1].tobytes():
                raise NotSlidingError(leaf.given.name)

    def add(self, stream: int, values: Sequence[Any], flags: int, priority: float) -> None:
        """`Engine.add`."""
        engine = self._engine
        leaves = self._schema.leaves
        with engine.lock:
            self._check(stream, values)
            count = engine.rows_needed(stream, 1)
            engine.require_room(stream, count)
            rows = [np.zeros((count, *field.shape), field.dtype) for field in self._schema.fields]
            for place, (column, value) in enumerate(zip(rows, values, strict=True)):
                newest = self._frames(leaves[place], value) if place < len(leaves) else [value]
                column[-len(newest) :] = newest[-count:]
            is_last = np.arange(count) == count - 1
            flags |= START | CONTEXT if count > 1 else 0
            engine.add_run(stream, rows, is_last * flags, is_last * priority)

    def _frames(self, leaf: Leaf, value: Any) -> np.ndarray:
        """`[K, *frame]`: a stack's frames, or a single frame as often as it would be repeated."""
        value = np.asarray(value, leaf.frame.dtype)
        if not (self._schema.stacking.stacked and leaf.stack):
            return np.broadcast_to(value, (leaf.stack or 1, *leaf.frame.shape))
        frames = np.split(value, leaf.stack, 0 if self._schema.stacking.first else -1)
        return np.reshape(frames, (leaf.stack, *leaf.frame.shape))
