"""TF-Agents' uniform trajectory buffer, on the engine."""

import math
import os
from typing import Any

import numpy as np

from replay.checkpoint import writer
from replay.checkpoint.background import Saves
from replay.checkpoint.loader import CheckedLoad
from replay.checkpoint.picklable import Picklable
from replay.checkpoint.saved import open_of_kind
from replay.core.engine import Engine
from replay.core.episodes import STEP
from replay.core.gather import Gather
from replay.core.moves import Move
from replay.core.outputs import aligned_empty
from replay.core.randomness import Randomness
from replay.core.samplers import Rule
from replay.drivers.bridge import on_host, untraced
from replay.drivers.specs import with_leading
from replay.drivers.trajectory_buffer import BufferInfo, Shape, TrajectoryBuffer
from replay.util.checks import whole_number
from replay.util.closing import Closing
from replay.util.folders import Folder

_KIND = "trajectory"


class TFUniformReplayBuffer(TrajectoryBuffer, Picklable, Closing):
    """The newest `max_length` rows of each of `batch_size` lanes.

    Windows are uniform. They stay in one lane and never span the write position, but may cross
    episodes. A row's id is the number of rows that its lane added before it. `seed`, `storage` and
    `storage_dir` are those of `ReplayBuffer`.
    """

    _OWN = frozenset({"_layout", "_drop_remainder", "_window_shift", "_engine", "_lanes", "_flags"})

    def __init__(
        self,
        data_spec: Any,
        batch_size: int,
        max_length: int = 1000,
        scope: str = "TFUniformReplayBuffer",
        device: str = "cpu:*",
        *,
        dataset_drop_remainder: bool = False,
        dataset_window_shift: int | None = None,
        seed: int | None = None,
        storage: str = "memory",
        storage_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(data_spec, scope, device, dataset_drop_remainder, dataset_window_shift)
        self.batch_size = lanes = whole_number("batch_size", batch_size)
        self.capacity = lanes * whole_number("max_length", max_length)
        options: dict[str, Any] = {"storage": storage, "storage_dir": storage_dir}
        self._randomness = Randomness(seed)
        # To the engine a lane is one endless episode, since windows may cross the real ones.
        self._engine = Engine(
            self._layout.fields, self.capacity, self._randomness, num_streams=lanes, **options
        )
        self._lanes = np.arange(lanes)
        self._flags = np.full(lanes, STEP, np.uint8)
        self._arguments = options | {
            "data_spec": data_spec,
            "batch_size": lanes,
            "max_length": self.capacity // lanes,
            "dataset_drop_remainder": dataset_drop_remainder,
            "dataset_window_shift": self._window_shift,
        }

    @untraced
    def add_batch(self, items: Any) -> None:
        """Adds a row to each lane: `[batch_size, ...]`. A single lane also takes a bare row."""
        on_host(self._add, (items,))

    @untraced
    def gather_all(self) -> Any:
        """Every row, as `[batch_size, T, ...]`, oldest first."""
        specs = with_leading(self._layout.spec, (self.batch_size, None))
        return on_host(self._everything, (), specs, fresh=True)

    def close(self) -> None:
        """Deletes the files of disk storage."""
        self._engine.close()

    def _freeze(self, folder: Folder) -> None:
        with self._engine.lock:
            writer.save(Saves(), folder, 0, self._engine, {"kind": _KIND})

    def _thaw(self, arguments: dict[str, Any], folder: Folder) -> None:
        TFUniformReplayBuffer.__init__(self, **arguments)
        CheckedLoad(open_of_kind(folder, 0, _KIND), self._engine, strict=True).apply()

    def _add(self, items: Any) -> None:
        if self.batch_size == 1 and not self._layout.leading_shape(items):
            self._engine.add(0, self._layout.columns(items, ()), STEP)
        else:
            columns = self._layout.columns(items, (self.batch_size,))
            self._engine.add_many(self._lanes, columns, self._flags)

    def _sample_shapes(self, batch: tuple[int, ...], steps: tuple[int, ...]) -> tuple[Shape, Shape]:
        if math.prod(steps) > (most := self._engine.ring.stream_capacity):
            raise ValueError(f"num_steps must be at most max_length ({most}), got {steps[0]}.")
        return batch + steps, batch + steps

    def _sample(self, batch: tuple[int, ...], steps: tuple[int, ...]) -> tuple[Any, BufferInfo]:
        engine = self._engine
        ring = engine.ring
        length = math.prod(steps)
        with engine.lock:
            count = ring.counts.item(0)  # All lanes add together.
            held = ring.held().item(0)
            if held < length:
                raise RuntimeError(
                    f"Cannot sample windows of {length} rows: each lane holds {held}. Add more."
                )
            starts = engine.sampler.draw(math.prod(batch), Rule(_any_slot, (0, length - 1)))
            slots = engine.windows.following(starts, length).reshape(batch + steps)
            rows = self._read(slots)
        ids = count - 1 - (count - 1 - slots) % ring.stream_capacity
        return rows, BufferInfo(ids, np.full(batch, 1 / (self.batch_size * (held - length + 1))))

    def _everything(self) -> Any:
        with self._engine.lock:
            return self._read(np.stack(self._engine.ring.in_order()))

    def _read(self, slots: np.ndarray) -> Any:
        self._engine.before_reading()
        ring = self._engine.ring
        grid = slots.reshape(-1, 1)
        moves = []
        for field in self._layout.fields:
            out = aligned_empty(slots.shape + field.shape, field.dtype)
            moves.append(Move(ring.columns[field.name].place(), field, grid, 1, out))
        Gather(moves).run()
        return self._layout.record(move.out for move in moves)

    def _num_frames(self) -> int:
        return self._engine.episodes.steps

    def _clear(self) -> None:
        self._engine.clear()


def _any_slot(slots: np.ndarray) -> np.ndarray:
    """Samplers draw no spares for their own `accept_all`, so with it a seed would draw others."""
    return np.ones(len(slots), np.bool_)
