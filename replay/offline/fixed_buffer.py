"""A read-only buffer over a folder of shards that need not fit in memory together."""

import bisect
import functools
import itertools
import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import gin
import numpy as np

from replay.buffer.reading import shaped, specs_for
from replay.buffer.requests import Request
from replay.buffer.schema import ReplayElement
from replay.buffer.source import Areas, Plan, Source
from replay.checkpoint import writer
from replay.checkpoint.background import Saves
from replay.checkpoint.errors import reading
from replay.checkpoint.picklable import Picklable
from replay.checkpoint.saved import open_of_kind
from replay.compat import arguments
from replay.compat.elements import RowSchema
from replay.core.batches import Batch
from replay.core.engine import Engine
from replay.core.episodes import TERMINAL
from replay.core.moves import NO_ROW
from replay.core.randomness import Randomness, make_generator
from replay.core.samplers import Rule, UniformSampler
from replay.offline import shard_engines, shards
from replay.offline.rotation import Rotation
from replay.util import forks
from replay.util.checks import optional_whole_number, whole_number
from replay.util.closing import Closing
from replay.util.folders import Folder
from replay.util.interrupts import see_through
from replay.util.paths import Location, is_url

_KIND = "fixed"
_DRAWS_PER_BATCH = 1 << 48
_TUPLE = "sample_transition_batch"


class _Draws(NamedTuple):
    """All that decides the batch at each position."""

    seed: int
    order: list[int]  # Of the shards.
    start: Any  # The generator's state at position 0.


@gin.configurable
class FixedReplayBuffer(Source, Picklable, Closing):
    """Samples logged steps. A batch is from one shard, and follows from `seed` and `position`.

    Args:
        data_dir: A run, its `replay_logs`, a DQN Replay Dataset folder, or a checkpoint's folder.
        stack_size: By default, the one that the shards were written with.
        suffixes: The shards to use, if not all.
        max_shards: The most that are in memory, including the one that is being loaded. With 1,
            sampling waits for each load.
        swap_period: After this many batches, the next shard replaces the one held longest.
        storage: "compressed", "zstd" or "memory".
        num_actions: If given, a shard with an action outside `[0, num_actions)` is refused.

    Attributes:
        position: How many batches have been drawn. Assign it to go on from there.
    """

    _OWN = frozenset(
        {"_schema", "_has_tuple", "_stack_size", "_replay_capacity", "_batch_size", "_draws"}
        | {"_lock", "_areas", "_rotation", "_closed", "_gamma", "add_count", "position"}
    )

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
        given = {name: value for name, value in locals().items() if name != "self"}
        drawn = _new_seed()  # Even if it is not needed: seeded programs count on numpy's next draw.
        self._build(given | {"seed": drawn if seed is None else whole_number("seed", seed, 0)})
        self._randomness.is_seeded = seed is not None

    def _build(self, given: dict[str, Any]) -> None:
        """The work of the constructor, which gin does not reach."""
        if (storage := given["storage"]) not in ("compressed", "zstd", "memory"):
            raise ValueError(f"storage must be 'compressed', 'zstd' or 'memory', got {storage!r}.")
        arguments.check_window(given["update_horizon"], given["gamma"])
        for name in "batch_size", "update_horizon", "max_shards", "swap_period":
            given[name] = whole_number(name, given[name])
        found = shards.find(given["data_dir"], given["suffixes"])
        found = [shard for shard in found if shard.layout.counts.any()]
        if not found:
            raise ValueError(f"The checkpoints in {given['data_dir']} hold no steps.")
        self._schema = schema = shard_engines.schema_of(found[0], given["stack_size"])
        for shard in found:
            shard_engines.require_fit(shard, schema)
        self._has_tuple = isinstance(schema, RowSchema)
        self._stack_size = schema.stacking.size
        self._replay_capacity = max(shard.layout.capacity for shard in found)
        self._batch_size = given["batch_size"]
        self._gamma = given["gamma"]
        self.add_count = np.array(sum(shard.rows_held for shard in found))
        self.position = 0
        self._lock = forks.new_lock()
        self._areas = Areas()
        self._saves = Saves()
        self._closed = False
        options = (given[name] for name in ("update_horizon", "gamma", "storage", "num_actions"))
        load = functools.partial(shard_engines.load, schema, *options)
        loaders = [functools.partial(load, shard) for shard in found]
        self._rotation = Rotation(loaders, given["max_shards"])
        self._randomness = Randomness(given["seed"])
        self._draws = _draws_for(given["seed"], len(found))
        # A copy opens these very shards, wherever it runs and whatever has been saved since.
        folder = found[0].saved.folder.location
        self._arguments = given | {
            "data_dir": folder if is_url(folder) else os.path.abspath(folder),
            "suffixes": [shard.saved.suffix for shard in found],
            "stack_size": self._stack_size,
        }
        forks.on_fork(self._after_fork)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        setting = name.removeprefix("_")
        if setting in ("gamma", "update_horizon", "stack_size") and "_arguments" in vars(self):
            arguments.warn_if_changed(name, value, self._arguments[setting])

    def reseed(self, seed: int | None) -> None:
        """Starts again at position 0, with this seed. Staged batches are dropped."""
        seed = optional_whole_number("seed", seed, 0)
        draws = _draws_for(_new_seed() if seed is None else seed, len(self._draws.order))
        with self._areas.lock, self._lock:
            self._randomness.reseed(draws.seed)
            self._randomness.is_seeded = seed is not None
            self._go_to(draws, 0)

    def _go_to(self, draws: _Draws, position: int) -> None:
        def change() -> None:
            self._draws = draws
            self.position = position
            self._areas.restore()

        see_through(change)

    def _after_fork(self) -> None:
        """The order of the shards stays, so that a child shares those that are in memory."""
        if not self._randomness.is_seeded:
            self._draws = self._draws._replace(start=np.random.default_rng().bit_generator.state)

    def sample(self, batch_size: int | None = None, *, count: int | None = None) -> dict[str, Any]:
        """A dict of arrays, as the main buffer's `sample` gives. `count` batches share a shard."""
        request = Request("sample", (batch_size,), () if count is None else (("count", count),))
        return self._plan_request(request.checked(self._batch_size)).finish()

    def sample_transition_batch(self, batch_size: int | None = None) -> tuple[Any, ...]:
        """Dopamine's tuple. It has no discount, so no window in it is cut by a time limit."""
        return self._plan_request(Request(_TUPLE, (self._count(batch_size),))).finish()

    def get_transition_elements(self, batch_size: int | None = None) -> list[ReplayElement]:
        """What `sample_transition_batch` returns, in order."""
        if not isinstance(self._schema, RowSchema):
            raise TypeError(
                "These shards are checkpoints of a replay.ReplayBuffer, which has no "
                "sample_transition_batch. Call sample."
            )
        return self._schema.tuple_elements(self._count(batch_size), self._schema.extras, False)

    def add(self, *args: Any, **options: Any) -> None:
        """Does nothing, so that an agent that stores its steps can run on fixed data."""

    add_batch = end_episode = add

    def save(
        self, checkpoint_dir: Location, iteration_number: int, *, wait: bool = True
    ) -> Future[None] | None:
        """Writes the seed and the position, and no rows. Staged batches count as not yet drawn.

        With `wait=False` it returns a future, as `replay.ReplayBuffer.save` does.
        """
        return self._save(
            checkpoint_dir, whole_number("iteration_number", iteration_number, 0), wait
        )

    def load(self, checkpoint_dir: Location, suffix: int | str, *, strict: bool = False) -> None:
        """Goes on from where `save` was called."""
        self._load(checkpoint_dir, suffix)

    def _save(
        self, directory: Location | Folder, number: int, wait: bool = True
    ) -> Future[None] | None:
        with self._areas.lock, self._lock:
            staged = sum(len(queue[2]) for area in self._areas.snapshot() for queue in area)
            state = {
                "seed": self._draws.seed,
                "position": int(self.position) - staged,
                "start": self._draws.start,
            }
            no_rows = Engine([], 1, self._randomness)
            return writer.save(
                self._saves, directory, number, no_rows, {"kind": _KIND}, state, wait=wait
            )

    def _load(self, directory: Location | Folder, suffix: int | str) -> None:
        self._saves.settle()
        saved = open_of_kind(directory, suffix, _KIND)
        state = saved.state
        with reading(saved.manifest_path):
            seed, position = (whole_number(key, state[key], 0) for key in ("seed", "position"))
            draws = _draws_for(seed, len(self._draws.order))
            # It follows from the seed, unless a child process saved it. Older files lack it.
            draws = draws._replace(start=state.get("start", draws.start))
            make_generator(0).bit_generator.state = draws.start  # A trial.
        with self._areas.lock, self._lock:
            self._go_to(draws, position)

    def _freeze(self, folder: Folder) -> None:
        self._save(folder, 0)

    def _thaw(self, arguments: dict[str, Any], folder: Folder) -> None:
        self._build(arguments)
        self._load(folder, 0)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if state["for_child"]:
            self._after_fork()

    @property
    def nbytes(self) -> int:
        """The bytes of the shards that are in memory."""
        return self._rotation.nbytes

    def close(self) -> None:
        """Frees the shards, after waiting for one that is being loaded, and for any save."""
        with self._saves.closing(), self._lock:
            self._closed = True
            self._rotation.close()

    def _plan(self, count: int, whole_windows: bool) -> Batch:
        if self._closed:
            raise RuntimeError("This buffer is closed.")
        position = whole_number("position", self.position, 0)
        period = position // self._arguments["swap_period"]
        engines = self._rotation.engines(period, self._draws.order)
        # Each position has a stretch of the generator's numbers to itself.
        generator = self._randomness.generator()
        bits: Any = generator.bit_generator
        bits.state = self._draws.start
        bits.advance(position * _DRAWS_PER_BATCH)
        while engines:
            edges = list(itertools.accumulate(engine.episodes.steps + 1e-9 for engine in engines))
            place = bisect.bisect(edges, generator.random() * edges[-1], hi=len(edges) - 1)
            engine = engines.pop(place)
            accepts = _whole_windows(engine) if whole_windows else engine.windows.drawable
            slots = UniformSampler(engine.ring, self._randomness).draw(count, Rule(accepts))
            if len(slots) == count:
                batch = engine.planner(self._schema.recipe, (count,)).plan(slots)
                self.position = position + 1
                return batch
        raise ValueError("No step of the shards in memory has its whole stack and window.")

    def _plan_request(self, request: Request) -> Plan:
        options = dict(request.options)
        size = options.pop("count", 1) * request.args[0]
        if request.method not in ("sample", _TUPLE):
            raise TypeError(
                "A FixedReplayBuffer gives single steps, not sequences or trajectories."
            )
        if options:
            raise TypeError(f"A FixedReplayBuffer's sample takes no {min(options)}.")
        elements = self.get_transition_elements(1) if request.method == _TUPLE else None
        with self._lock:
            batch = self._plan(size, whole_windows=elements is not None)

        def fill() -> Any:
            arrays = self._schema.assemble(shaped(batch.fill(), request))
            return arrays if elements is None else tuple(arrays[name] for name, *_ in elements)

        return Plan(fill)

    def _batch_specs(self, request: Request) -> dict[str, Any]:
        return specs_for(request, self._schema, False, np.dtype(np.int32))


def _new_seed() -> int:
    return int(make_generator(None).integers(2**63))


def _draws_for(seed: int, num_shards: int) -> _Draws:
    generator = make_generator(seed)
    order = generator.permutation(num_shards).tolist()
    return _Draws(seed, order, generator.bit_generator.state)


def _whole_windows(engine: Engine) -> Callable[[np.ndarray], np.ndarray]:
    """The rule for the tuple: a window ends at a terminal, or has all of its steps."""
    episodes = engine.episodes
    windows = engine.windows

    def accepts(slots: np.ndarray) -> np.ndarray:
        window = windows.following(slots, windows.horizon)  # [N, n]
        ends = ((episodes.flags[window] & TERMINAL != 0) & (window != NO_ROW)).any(axis=1)
        return windows.drawable(slots) & (ends | (window[:, -1] != NO_ROW))

    return accepts
