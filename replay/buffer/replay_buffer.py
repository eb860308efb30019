"""The plain buffer, on which the others are built."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Self

import numpy as np

from replay.buffer import description, persistence, spaces
from replay.buffer.adding import Adding
from replay.buffer.assembly import engine_for
from replay.buffer.drain import Drain
from replay.buffer.intake import Intake
from replay.buffer.process_writer import ProcessWriter
from replay.buffer.reading import Reader
from replay.buffer.requests import Readable, Request
from replay.buffer.schema import Schema, Spec, Stacking
from replay.buffer.source import Areas, Plan, Source
from replay.buffer.updates import Updates
from replay.checkpoint.background import Saves
from replay.checkpoint.picklable import Picklable
from replay.checkpoint.saved import TRANSITIONS, open_of_kind
from replay.core.batches import Batch
from replay.core.engine import Engine
from replay.core.moves import NO_ROW
from replay.core.priorities import Priorities
from replay.core.samplers import PrioritizedSampler
from replay.core.selection import rows_of_newest
from replay.core.transitions import TransitionWriter
from replay.util import checks
from replay.util.checks import whole_number
from replay.util.closing import Closing
from replay.util.folders import Folder
from replay.util.paths import Location

# An extra cannot have the name of something in a batch, or of an argument of `add`.
_TAKEN_NAMES = frozenset(
    {"state", "action", "reward", "next_state", "discount", "terminal", "keys", "weights", "mask"}
    | {"indices", "sampling_probabilities", "is_first", "is_last", "is_terminal"}
    | {"observation", "next_observation", "terminated", "truncated"}
    | {"priority", "stream", "streams", "self"}
)


class ReplayBuffer(Adding, Source, Readable, Picklable, Closing):
    """Stores each observation once, and builds stacks and n-step returns when sampled.

    Args:
        observation_space: A Gymnasium space of fixed size, or an example value (not a shape).
        action_space: The same. A `Discrete` action that is out of range is refused.
        capacity: Rows in all streams together. An episode takes one more than it has steps.
        batch_size: The default size of a batch.
        update_horizon: The n of n-step returns.
        gamma: The discount.
        stack_size: Frames in a state. For a nested observation it may be a nest, by field.
        stack_axis: Where the stack's axis goes, 0 or -1. A stack of 1 has no axis.
        padding: What stands before an episode's first frame: "zero", or "repeat" for that frame.
        stacked: Observations arrive as stacks, joined along `stack_axis`.
        extras: A space or an example for each further value of a step, by name.
        reward_shape: For rewards that are vectors.
        prioritized: Draw each step in proportion to `priority ** alpha`.
        beta: The exponent of a batch's `weights`. Assign to `beta` to anneal it.
        num_streams: How many environments add to the buffer.
        storage: "memory", "compressed", "zstd", or "disk" with `storage_dir`.
        seed: For the buffer's own generator. None takes one from numpy's global state.
    """

    _reader: Reader
    _writer: TransitionWriter
    _saves_staged = True
    _OWN = frozenset(
        {"_schema", "_engine", "_areas", "_reader", "_updates", "_batch_size", "_intake", "_writer"}
        | {"_streams", "_drain", "_gamma"}
    )

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        capacity: int,
        batch_size: int = 32,
        *,
        update_horizon: int = 1,
        gamma: float = 0.99,
        stack_size: Any = 1,
        stack_axis: int = -1,
        padding: str = "zero",
        stacked: bool = False,
        extras: Mapping[str, Any] | None = None,
        reward_shape: tuple[int, ...] = (),
        prioritized: bool = False,
        alpha: float = 1.0,
        beta: float = 0.5,
        num_streams: int = 1,
        storage: str = "memory",
        storage_dir: Location | None = None,
        seed: int | None = None,
    ) -> None:
        if taken := _TAKEN_NAMES.intersection(extras or ()):
            raise ValueError(f"An extra cannot be named {min(taken)!r}: the buffer uses that name.")
        if not prioritized and (alpha, beta) != (1.0, 0.5):
            warnings.warn("alpha and beta have no effect without prioritized=True.", stacklevel=2)
        first = whole_number("stack_axis", stack_axis, -1, 0) == 0
        stacking = Stacking(stack_size, first, padding, bool(stacked))
        values = {
            "action": action_space,
            "reward": Spec(reward_shape, np.float32),
            **(extras or {}),
        }
        specs = {name: spaces.specs_for(name, space) for name, space in values.items()}
        schema = Schema(spaces.specs_for("observation", observation_space), specs, stacking)
        engine = engine_for(
            schema,
            whole_number("capacity", capacity),
            num_streams=num_streams,
            update_horizon=update_horizon,
            gamma=gamma,
            seed=seed,
            alpha=alpha if prioritized else None,
            storage=storage,
            storage_dir=storage_dir,
        )
        self._hold(schema, engine, batch_size, beta)
        self._arguments = {"storage": storage, "storage_dir": storage_dir}
        self._intake = Intake(schema, engine.priorities)
        self._writer = TransitionWriter(engine, schema.parts())

    @classmethod
    def from_env(cls, env: Any, capacity: int, **settings: Any) -> Self:
        """A buffer for the spaces of a Gymnasium `Env`, or of a `VectorEnv` with a stream each."""
        observation, action, num_streams = spaces.spaces_of(env)
        if "stacked" not in settings:
            remedy = "stacked=True, with its stack_size and stack_axis"
            spaces.warn_if_stacked(env, spaces.specs_for("observation", observation), remedy)
        settings.setdefault("num_streams", num_streams)
        return cls(observation, action, capacity, **settings)

    @classmethod
    def _around(cls, schema: Schema, engine: Engine, batch_size: int, beta: float = 0.5) -> Self:
        """A buffer for an adapter that writes rows to the engine itself, in place of `add`."""
        buffer = cls.__new__(cls)
        buffer._hold(schema, engine, batch_size, beta)
        return buffer

    def _hold(self, schema: Schema, engine: Engine, batch_size: int, beta: float) -> None:
        self._schema = schema
        self._engine = engine
        self._streams = engine.ring
        self._gamma = engine.windows.gamma
        self._drain: Drain | None = None  # Made with the first writer.
        self._randomness = engine.randomness
        self._areas = Areas()
        self._saves = Saves()
        self._reader = Reader(engine, schema)
        self._updates = Updates(self._reader)
        self._batch_size = whole_number("batch_size", batch_size)
        if engine.priorities is not None:
            self._sampler().beta = checks.not_negative("beta", beta)

    # Sizes and settings. Those that cannot change have no setter, so assigning one raises.

    def __len__(self) -> int:
        """The steps held, without context and final rows."""
        return self._engine.episodes.steps

    @property
    def nbytes(self) -> int:
        """The bytes that the buffer takes; all of its capacity, unless it is compressed."""
        return self._engine.nbytes

    @property
    def capacity(self) -> int:
        """Rows in all streams together."""
        return self._engine.ring.capacity

    @property
    def num_streams(self) -> int:
        """How many environments add to the buffer."""
        return self._engine.ring.num_streams

    @property
    def stack_size(self) -> int:
        """The frames in a state's deepest stack."""
        return self._engine.windows.stack_size

    @property
    def update_horizon(self) -> int:
        """The n of n-step returns."""
        return self._engine.windows.horizon

    @property
    def gamma(self) -> float:
        """The discount."""
        return self._gamma

    @property
    def batch_size(self) -> int:
        """The default size of a batch."""
        return self._batch_size

    # Adding from other processes. `Adding` has the ways to add from this one.

    def writer(
        self, stream: Any = 0, *, queue_size: int | None = None, timeout: float | None = 60.0
    ) -> ProcessWriter:
        """A handle with which a `multiprocessing` child adds to a stream, or to a list of them.

        It replaces any earlier writer of those streams.

        Args:
            queue_size: The steps that may wait to be stored. By default, those that fit in 16 MB.
            timeout: Seconds that an add waits for room before it raises. None is for ever.
        """
        if type(self).add is not Adding.add:
            warnings.warn("A writer's steps do not go through an overridden add.", stacklevel=2)
        streams = self._streams.check_streams(
            stream if np.ndim(stream) else [self._streams.check_stream(stream)]
        )
        with self._engine.lock:
            if self._drain is None or not self._drain.is_open:
                self._drain = Drain(self, self._engine, self._schema, self._writer)
        return self._drain.new_writer(streams.tolist(), queue_size, timeout)

    # Sampling.

    def sample(
        self,
        batch_size: int | None = None,
        *,
        update_horizon: int | None = None,
        gamma: float | None = None,
        newest: int | None = None,
        replace: bool | None = None,
        count: int | None = None,
    ) -> dict[str, Any]:
        # See `Readable.sample`. The usual calls are quicker without building a `Request`.
        has_plain_horizon = update_horizon is None or (
            type(update_horizon) is int and update_horizon > 0
        )
        has_plain_gamma = gamma is None or (isinstance(gamma, float) and 0 <= gamma <= 1)
        if not (newest is replace is count is None and has_plain_horizon and has_plain_gamma):
            window: dict[str, Any] = {"update_horizon": update_horizon, "gamma": gamma}
            return super().sample(batch_size, newest=newest, replace=replace, count=count, **window)
        size = self._count(batch_size)
        with self._engine.lock:
            arrays = self._reader.steps(size, update_horizon, gamma).fill()
        return self._schema.assemble(arrays) if self._schema.nested else arrays

    def reseed(self, seed: int | None) -> None:
        """Draws from now on as a buffer built with this seed would. Staged batches are dropped."""
        with self._areas.lock:
            self._areas.wait()
            with self._engine.lock:
                self._engine.randomness.reseed(seed)
            self._areas.restore()

    def _serve(self, request: Request) -> Any:
        with self._engine.lock:
            return self._reader.serve(request.checked(self._batch_size))

    def _epoch_keys(self, batch_size: int | None) -> Iterator[np.ndarray]:
        with self._engine.lock:
            return self._reader.epoch_keys(self._count(batch_size))

    def _plan_request(self, request: Request) -> Plan:
        return self._plan_with(request, Reader.result_later)

    def _plan_with(self, request: Request, then: Callable[[Reader, Batch, Request], Plan]) -> Plan:
        """Draws a request's rows, and calls `then` before they can change."""
        with self._engine.lock:
            return then(self._reader, self._reader.plan(request), request)

    def _batch_specs(self, request: Request) -> dict[str, Any]:
        return self._reader.specs(request)

    # Writing back.

    def update(self, keys: Any, **values: Any) -> None:
        """Rewrites the rewards or extras of sampled rows; rows that are gone by now are skipped.

        Each value starts with the shape of `keys`. Batches that were drawn already do not change.
        """
        with self._engine.lock:
            self._updates.write(keys, values)

    @property
    def alpha(self) -> float:
        """How strongly priorities count. They go in and come out raw."""
        return self._priorities().alpha

    @property
    def beta(self) -> float:
        """The exponent of `weights`, for batches that are drawn from now on."""
        return self._sampler().beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self._sampler().beta = checks.not_negative("beta", beta)

    @property
    def dropped_updates(self) -> int:
        """How many updates came too late, for a row that had been overwritten."""
        return self._updates.dropped

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Gives sampled rows new raw priorities; rows that are gone by now are skipped.

        If any priority is negative or not finite, none is applied. Masked steps of a sequence
        have key -1 and are ignored.
        """
        target = self._priorities()
        with self._engine.lock:
            target.set_many(*self._updates.of_priorities(keys, priorities))

    def _sampler(self) -> PrioritizedSampler:
        if not isinstance(self._engine.sampler, PrioritizedSampler):
            raise NoPrioritiesError("This buffer has no priorities. Pass prioritized=True.")
        return self._engine.sampler

    def _priorities(self) -> Priorities:
        return self._sampler().priorities

    # For `replay.sb3`.

    def _follow_global_generator(self) -> None:
        """Makes the next draws depend only on numpy's global state."""
        self._randomness.jump_to(np.random.random())

    def _rows_of_newest(self, steps: int) -> int:
        """The most rows that any stream needs for its share of so many of the newest steps."""
        return int(rows_of_newest(self._engine, steps).max())

    def _window_rewards(self, keys: np.ndarray, horizon: int) -> np.ndarray:
        """`[B, horizon]`: the single rewards that a batch sums, and zeros past an episode's end."""
        ring = self._engine.ring
        slots = self._engine.windows.following(ring.slots_of(keys)[0], horizon)
        return np.where(slots == NO_ROW, 0, ring.columns["reward"].rows[slots])

    # Checkpoints and closing.

    def save(
        self, directory: Location | Folder, number: int, *, wait: bool = True
    ) -> Future[None] | None:
        """Writes a checkpoint, which replaces any of that number only once it is whole.

        With `wait=False` it returns a future, and a thread writes the buffer as it is at this call.
        An error that nobody reads there is raised by the next `save`, `load` or `close`.
        """
        return persistence.save(self, directory, number, self._settings(), version=2, wait=wait)

    def load(
        self,
        directory: Location | Folder,
        number: int | str,
        *,
        strict: bool = False,
        keep: str = "newest",
    ) -> None:
        """Replaces the buffer's content with a checkpoint's, or raises and changes nothing.

        `keep` says which rows to take if not all fit: "newest" or "oldest". With `strict`, the
        checkpoint must have the buffer's stack size.
        """
        self._saves.settle()
        saved = open_of_kind(directory, number, TRANSITIONS)
        description.require_fit(saved, self._schema, strict)
        persistence.load(self, saved, self._settings(), True, keep, self._recall_latest)

    def close(self) -> None:
        """Shuts out the writers, waits for any save, and frees disk storage and spare arrays."""
        if self._drain is not None:
            self._drain.close()
        with self._saves.closing():
            self._engine.close()

    def _freeze(self, folder: Folder) -> None:
        ReplayBuffer.save(self, folder, 0)

    def _thaw(self, arguments: dict[str, Any], folder: Folder) -> None:
        saved = description.arguments_of(open_of_kind(folder, 0, TRANSITIONS))
        ReplayBuffer.__init__(self, **saved, **arguments)
        ReplayBuffer.load(self, folder, 0)

    def _settings(self) -> dict[str, Any]:
        """All that decides what a batch holds, in the form that JSON gives back."""
        priorities = self._engine.priorities
        return {
            "kind": TRANSITIONS,
            **description.describe(self._schema),
            **{name: getattr(self, name) for name in ("capacity", "update_horizon", "gamma")},
            "batch_size": self._batch_size,
            "prioritized": priorities is not None,
            "alpha": priorities.alpha if priorities else None,
        }

    def _recall_latest(self) -> None:
        """Tells the writer each stream's newest observation, which the next step may follow."""
        arrays = self._reader.at(self._engine.ring.newest_slots(), literal=True).fill()
        states = self._schema.newest_states(arrays)
        for latest, state in zip(self._writer.latest, states, strict=True):
            latest[...] = state


class NoPrioritiesError(TypeError, AttributeError):
    """Also an AttributeError, so that `hasattr(buffer, "beta")` says whether there are any."""
