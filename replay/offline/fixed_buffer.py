"""A read-only buffer over a folder of shards that need not fit in memory together."""

import bisect
import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any, Self

import gin
import numpy as np

from replay.buffer.replay_buffer import engine_for
from replay.buffer.schema import ReplayElement, Schema
from replay.buffer.source import Areas, Request, Source
from replay.checkpoint import names, writer
from replay.checkpoint.dopamine_flags import rebuild_flags
from replay.checkpoint.errors import CheckpointMismatchError, reading
from replay.checkpoint.loader import CheckedLoad
from replay.checkpoint.saved import open_of_kind
from replay.circular_replay_buffer import OutOfGraphReplayBuffer
from replay.compat.sampling import as_tuple
from replay.core.batches import Batch
from replay.core.engine import Engine
from replay.core.episodes import FINAL, STEP, TERMINAL
from replay.core.gather import NO_ROW
from replay.core.randomness import Randomness, make_generator
from replay.core.samplers import Rule, UniformSampler
from replay.offline import shards
from replay.offline.rotation import Rotation
from replay.restore import saved_arguments
from replay.util.checks import whole_number
from replay.util.folders import Location

_KIND = "fixed"
_DRAWS_PER_BATCH = 1 << 48


@gin.configurable
class FixedReplayBuffer(Source):
    """Samples logged steps. A batch is from one shard, and follows from `seed` and `position`.

    Args:
        data_dir: A run, its `replay_logs`, a DQN Replay Dataset folder, or a checkpoint's folder.
        stack_size: By default, the one that the shards were written with.
        suffixes: The shards to use, if not all.
        max_shards: The most that are in memory, including the one that is being loaded.
        swap_period: After this many batches, the next shard replaces the one held longest.
        storage: "compressed" or "memory".
        num_actions: If given, a shard with an action outside `[0, num_actions)` is refused.

    Attributes:
        position: How many batches have been drawn. Assign it to go on from there.
    """

    def __init__(
        self,
        data_dir: Location,
        stack_size: Any = None,
        batch_size: int = 32,
        update_horizon: int = 1,
        gamma: float = 0.99,
        *,
        suffixes: shards.Suffixes = None,
        max_shards: int = 5,
        swap_period: int = 10_000,
        storage: str = "compressed",
        seed: int | None = None,
        num_actions: int | None = None,
    ) -> None:
        if storage not in ("compressed", "memory"):
            raise ValueError(f"storage must be 'compressed' or 'memory', got {storage!r}.")
        room = whole_number("max_shards", max_shards)
        self._swap_period = whole_number("swap_period", swap_period)
        found = [shard for shard in shards.find(data_dir, suffixes) if shard.layout.counts.any()]
        if not found:
            raise ValueError(f"The checkpoints in {data_dir} hold no steps.")
        window = {"update_horizon": update_horizon, "gamma": gamma}
        self._template = _template(found[0], stack_size, batch_size=batch_size, **window)
        self._schema = schema = self._template._schema
        self._stack_size = self._template._stack_size
        self._replay_capacity = max(shard.layout.capacity for shard in found)
        for shard in found:
            _require_fields(shard, schema)
        self.add_count = np.array(sum(map(_rows_held, found)))
        self.position = 0
        self._lock = threading.RLock()
        self._areas = Areas()
        self._batch_size = self._template._batch_size
        load = functools.partial(_load, schema, update_horizon, gamma, storage, num_actions)
        self._loaders, self._room = [functools.partial(load, shard) for shard in found], room
        self._rotation: Rotation | None = None
        drawn = make_generator(None).integers(2**63)
        self._reseed(int(drawn) if seed is None else whole_number("seed", seed, 0))

    def _reseed(self, seed: int) -> None:
        self.close()
        self._seed = seed
        self._randomness = Randomness(seed)
        self._generator = self._randomness.generator()
        order = self._generator.permutation(len(self._loaders))
        self._first_state = self._generator.bit_generator.state
        self._rotation = Rotation([self._loaders[number] for number in order], self._room)

    def sample(self, batch_size: int | None = None) -> dict[str, Any]:
        """A dict of arrays, as the main buffer's `sample` gives."""
        return self._plan_request(Request("sample", (self._count(batch_size),)))()

    def sample_transition_batch(self, batch_size: int | None = None) -> tuple[Any, ...]:
        """Dopamine's tuple. It has no discount, so no window in it is cut by a time limit."""
        return self._plan_request(Request("sample_transition_batch", (self._count(batch_size),)))()

    def get_transition_elements(self, batch_size: int | None = None) -> list[ReplayElement]:
        return self._template.get_transition_elements(batch_size)

    def add(self, *args: Any, **options: Any) -> None:
        """Does nothing, so that an agent that stores its steps can run on fixed data."""

    add_batch = end_episode = add

    def save(self, checkpoint_dir: Location, iteration_number: int) -> None:
        """Writes the seed and the position, and no rows. Staged batches count as not yet drawn."""
        suffix = names.check_suffix(whole_number("iteration_number", iteration_number, 0))
        with self._areas.lock, self._lock:
            staged = sum(len(batches) for area in self._areas.snapshot() for *_, batches in area)
            state = {"seed": self._seed, "position": int(self.position) - staged}
            writer.save(checkpoint_dir, suffix, self._template._engine, {"kind": _KIND}, state)

    def load(self, checkpoint_dir: Location, suffix: int | str, *, strict: bool = False) -> None:
        """Goes on from where `save` was called."""
        saved = open_of_kind(checkpoint_dir, suffix, _KIND)
        state = saved.state
        with reading(saved.manifest_path):
            seed, position = (whole_number(key, state[key], 0) for key in ("seed", "position"))
        with self._areas.lock, self._lock:
            if seed != self._seed:
                self._reseed(seed)
            self.position = position
            self._areas.restore()

    @property
    def nbytes(self) -> int:
        """The bytes of the shards that are in memory."""
        return 0 if self._rotation is None else self._rotation.nbytes

    def close(self) -> None:
        """Frees the shards, after waiting for one that is being loaded."""
        with self._lock:
            if self._rotation is not None:
                self._rotation.close()
            self._rotation, self._period = None, -1
            self._engines: list[Engine] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _plan(self, count: int, whole_windows: bool) -> Batch:
        if self._rotation is None:
            raise RuntimeError("This buffer is closed.")
        position = whole_number("position", self.position, 0)
        if (period := position // self._swap_period) != self._period:
            self._engines, self._period = [], -1  # The old shard goes before the new one comes.
            self._engines, self._period = self._rotation.engines(period), period
        bits: Any = self._generator.bit_generator
        bits.state = self._first_state
        bits.advance(position * _DRAWS_PER_BATCH)
        engines = list(self._engines)
        while engines:
            edges = list(itertools.accumulate(engine.episodes.steps + 1e-9 for engine in engines))
            place = bisect.bisect(edges, self._generator.random() * edges[-1], hi=len(edges) - 1)
            engine = engines.pop(place)
            accepts = _whole_windows(engine) if whole_windows else engine.windows.drawable
            slots = UniformSampler(engine.ring, self._randomness).draw(count, Rule(accepts))
            if len(slots) == count:
                self.position = position + 1
                return engine.planner(self._schema.recipe, (count,)).plan(slots)
        raise ValueError("No step of the shards in memory has its whole stack and window.")

    def _plan_request(self, request: Request) -> Callable[[], Any]:
        if request.method == "sample_sequences":
            raise TypeError("A FixedReplayBuffer gives single steps, not sequences.")
        with self._lock:
            batch = self._plan(request.args[0], request.method != "sample")
        if request.method == "sample":
            return lambda: self._schema.assemble(batch.fill())
        return lambda: as_tuple(self._template, batch)

    def _batch_specs(self, request: Request) -> dict[str, Any]:
        return self._template._batch_specs(request)


def _rows_held(shard: shards.Shard) -> int:
    return int(np.minimum(shard.layout.counts, shard.layout.stream_capacity).sum())


def _template(shard: shards.Shard, stack_size: Any, **given: Any) -> OutOfGraphReplayBuffer:
    """An empty buffer that knows the fields and the batches."""
    arguments = saved_arguments(shard.saved) | given
    arguments.pop("alpha", None)
    arguments["num_streams"] = 1
    if stack_size is not None:
        arguments["stack_size"] = stack_size
    arguments["replay_capacity"] = 1024 + whole_number("update_horizon", given["update_horizon"])
    return OutOfGraphReplayBuffer._without_gin(**arguments, storage="memory", seed=0)


def _require_fields(shard: shards.Shard, schema: Schema) -> None:
    for field in schema.fields:
        file = shard.saved.column(names.column(field.name), shard.layout)
        if (found := (file.header.shape[1:], file.header.dtype)) != (field.shape, field.dtype):
            raise CheckpointMismatchError(
                f"{file.path} holds {found[1]} {found[0]}, and the first shard {field.dtype} "
                f"{field.shape}."
            )


def _load(
    schema: Schema,
    horizon: int,
    gamma: float,
    storage: str,
    num_actions: int | None,
    shard: shards.Shard,
) -> Engine:
    """An engine of its own for a shard, so that no stack or window can leave it."""
    layout, streams = shard.layout, len(shard.layout.counts)
    rows = min(int(layout.counts.max()), layout.stream_capacity)
    capacity = streams * max(rows, schema.stack_size + int(horizon))
    padding = schema.stack_size - 1 if layout.padding is None else layout.padding
    window: dict[str, Any] = {"num_streams": streams, "update_horizon": horizon, "gamma": gamma}
    engine = engine_for(schema, capacity, **window, seed=0, padding=padding, storage=storage)
    ring = engine.ring
    episodes = engine.episodes
    columns = ring.columns
    CheckedLoad(shard.saved, engine, strict=True).apply()
    if shard.is_final_dump:  # Its first row is not the start of an episode.
        ring.key_offsets[:] = layout.capacity
        rebuild_flags(engine, np.flatnonzero(episodes.flags & FINAL), padding)
    if num_actions is not None:
        actions = columns["action"].rows[np.flatnonzero(episodes.flags & STEP)]
        if actions.ndim != 1 or not np.isin(actions, range(num_actions)).all():
            raise ValueError(
                f"{shard.saved.path(names.column('action'))} holds actions other than the "
                f"{num_actions} discrete ones from 0 to {num_actions - 1}."
            )
    return engine


def _whole_windows(engine: Engine) -> Callable[[np.ndarray], np.ndarray]:
    episodes = engine.episodes
    windows = engine.windows

    def accepts(slots: np.ndarray) -> np.ndarray:
        window = windows.following(slots, windows.horizon)  # [N, n]
        ends = ((episodes.flags[window] & TERMINAL != 0) & (window != NO_ROW)).any(axis=1)
        return windows.drawable(slots) & (ends | (window[:, -1] != NO_ROW))

    return accepts
