"""The Ray actor that holds one ordinary buffer."""

import collections
import contextlib
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from replay.checkpoint import CheckpointMismatchError, DamagedCheckpointError
from replay.checkpoint.saved import open_checkpoint
from replay.core.episodes import STEP, TERMINAL
from replay.distributed.layout import ShardMap
from replay.distributed.streams import Block, Position, Streams


class SavedPart(NamedTuple):
    """A shard's part of a checkpoint, and how many rows had been written by then."""

    folder: str
    suffix: str
    rows: int


class Status(NamedTuple):
    """What every reply to the client says about the shard."""

    generation: int
    positions: list[Position]
    rows: int = 0
    missed: int = 0
    mass: float = 0.0
    steps: int = 0
    add_count: int = 0
    nbytes: int = 0
    dropped_updates: int = 0
    largest_priority: float = 1.0
    origin: str | None = None  # The checkpoint that the shard was opened with.
    warnings: tuple[str, ...] = ()


class Order(NamedTuple):
    """All that the client has for a shard, in one message."""

    allowance: float  # The number of rows from which writers must wait.
    largest_priority: float
    updates: list[tuple[np.ndarray, np.ndarray]]
    method: str | None = None  # One of the shard's own, to be called last.
    args: tuple[Any, ...] = ()


class Shard:
    """Runs its calls on several threads, so that a writer who waits holds nobody else up.

    Ray restarts a dead shard with nothing in it. It then serves nobody until the client opens it.
    """

    def __init__(self, layout: ShardMap, number: int) -> None:
        self._layout = layout
        self._number = number
        self._changed = threading.Condition()  # Its lock guards all that follows.
        self._buffer: Any = None
        self._generation: int | None = None
        self._origin: str | None = None
        self._allowance = 0.0
        self._queue: collections.deque[object] = collections.deque()  # Writers take turns.
        self._warnings: list[str] = []
        self._saving: dict[str, Future[None]] = {}  # The latest, by its folder.

    def open(self, last: Status, sources: list[SavedPart]) -> Status:
        """Follows on from `last` with the first source that loads. An open shard stays as it is."""
        with self._changed:
            if self._generation is None:
                self._compile_kernels()
                with self._passing_on_warnings():
                    self._buffer = self._layout.buffer(self._number)
                    rows = self._restore(sources)
                self._streams = Streams(self._buffer._engine, list(last.positions), rows)
                self._generation = last.generation + 1
            return self._status()

    def write(self, block: Block, patience: float, limited: bool) -> bool:
        """Stores a block, unless it is here already. False if its turn did not come in time."""
        ticket = object()

        def ready() -> bool:
            if self._generation is None:
                return False
            has_turn = self._queue[0] is ticket and self._streams.rows < self._allowance
            return not self._streams.is_new(block) or has_turn or not limited

        with self._changed:
            self._queue.append(ticket)
            self._changed.notify_all()  # A writer that this one replaces may be waiting.
            try:
                if not self._changed.wait_for(ready, patience):
                    return False
                if self._streams.is_new(block):
                    self._streams.append(block)
                return True
            finally:
                self._queue.remove(ticket)
                self._changed.notify_all()

    def serve(self, order: Order) -> tuple[Status, Any] | None:
        """Carries out an order. None if the shard has yet to be opened."""
        with self._changed:
            if self._generation is None:
                return None
            self._allowance = order.allowance
            if (priorities := self._buffer._engine.priorities) is not None:
                priorities.largest_seen = max(priorities.largest_seen, order.largest_priority)
            for keys, values in order.updates:
                self._buffer.update_priorities(keys, values)
            result = order.method and getattr(self, f"_{order.method}")(*order.args)
            if self._streams.rows < self._allowance:
                self._changed.notify_all()
            return self._status(), result

    def finish_save(self, folder: str) -> None:
        """Waits for a save that an order has started. Other calls go on meanwhile."""
        with self._changed:
            save = self._saving.pop(folder, None)
        if save is None:
            raise ChildProcessError(f"Shard {self._number} died while it was saving to {folder}.")
        save.result()

    # What an order may ask for.

    def _draw(self, method: str, count: int, *length: int) -> dict[str, Any] | None:
        """A batch by name, with its rows' masses for `weights`. None if nothing can be drawn."""
        buffer = self._buffer
        try:
            batch = getattr(buffer, method)(count, *length)
        except (RuntimeError, ValueError):
            strict = method == "sample_transition_batch"
            if self._streams.mass() and (not strict or self._has_strictly_valid_mass()):
                raise
            return None
        if isinstance(batch, tuple):
            return dict(zip(buffer._tuple_names, batch, strict=True))
        if self._layout.prioritized:
            starts = batch["indices"].reshape(count, -1)[:, 0]
            batch["weights"] = buffer._engine.priorities.masses.leaves[starts]
        return batch

    def _by_slot(self, method: str, *args: np.ndarray) -> Any:
        return getattr(self._buffer, method)(*args)

    def _save(self, folder: str, suffix: str, wait: bool) -> SavedPart:
        if (save := self._buffer.save(folder, int(suffix), wait=wait)) is not None:
            self._saving = {folder: save}
        return SavedPart(folder, suffix, self._streams.rows)

    def _check(self, source: SavedPart) -> None:
        saved = open_checkpoint(source.folder, source.suffix)
        for item in saved.items:
            saved.file(item).verify()

    def _load(self, source: SavedPart, strict: bool, generation: int) -> None:
        with self._passing_on_warnings():
            self._buffer.load(source.folder, source.suffix, strict=strict)
        self._streams = Streams(self._buffer._engine, self._streams.positions, source.rows)
        self._generation = generation
        self._allowance = 0.0

    def _close(self) -> None:
        self._buffer.close()

    def _compile_kernels(self) -> None:
        """Works a tiny buffer: a shard that compiled in mid-call would pass for a dead one."""
        with self._layout.smallest_buffer() as buffer:
            buffer._engine.add(0, buffer._row_intake().zeros, STEP | TERMINAL, 1.0)
            Streams(buffer._engine, [Position()], 1).mass()
            keys = buffer.sample()["keys"]
            if self._layout.prioritized:
                buffer.update_priorities(keys, np.ones(len(keys)))

    def _has_strictly_valid_mass(self) -> bool:
        engine = self._buffer._engine
        valid = self._buffer._assignable.are_valid(np.arange(engine.ring.capacity))
        priorities = engine.priorities
        return bool((valid if priorities is None else priorities.raw[valid]).any())

    def _restore(self, sources: list[SavedPart]) -> int:
        for source in sources:
            try:
                self._buffer.load(source.folder, source.suffix)
                self._origin = source.suffix
                return source.rows
            except (OSError, DamagedCheckpointError, CheckpointMismatchError) as error:
                self._warnings.append(f"Skipping checkpoint {source.suffix}. {error}")
        return 0

    @contextlib.contextmanager
    def _passing_on_warnings(self) -> Iterator[None]:
        with warnings.catch_warnings(record=True) as caught:
            yield
        self._warnings += [str(warning.message) for warning in caught]

    def _status(self) -> Status:
        assert self._generation is not None
        engine = self._buffer._engine
        streams = self._streams
        told = tuple(self._warnings)
        priorities = engine.priorities
        self._warnings.clear()
        return Status(
            self._generation,
            list(streams.positions),
            streams.rows,
            streams.missed,
            streams.mass(),
            engine.episodes.steps,
            int(engine.ring.counts.sum()),
            engine.nbytes,
            self._buffer.dropped_updates if priorities else 0,
            priorities.largest_seen if priorities else 1.0,
            self._origin,
            told,
        )
