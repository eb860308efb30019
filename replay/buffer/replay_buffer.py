"""The plain buffer, on which the others are built."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from replay.buffer import description, spaces
from replay.buffer.intake import Intake
from replay.buffer.schema import Schema, Spec, Stacking
from replay.buffer.source import Areas, Request, Source
from replay.checkpoint import frozen, writer
from replay.checkpoint.loader import CheckedLoad
from replay.checkpoint.saved import TRANSITIONS, Dopamines, Ours, open_of_kind
from replay.core.batches import Batch
from replay.core.engine import Engine
from replay.core.gather import NO_ROW
from replay.core.priorities import Priorities
from replay.core.randomness import Randomness
from replay.core.samplers import PrioritizedSampler, Rule
from replay.core.transitions import TransitionWriter
from replay.util import checks
from replay.util.checks import whole_number
from replay.util.folders import Folder
from replay.util.paths import Location

_FORMAT_VERSION = 2
# An extra cannot have the name of something in a batch, or of an argument of `add`.
_TAKEN_NAMES = frozenset(
    {"state", "action", "reward", "next_state", "discount", "terminal", "keys", "weights", "mask"}
    | {"indices", "sampling_probabilities", "is_first", "is_last", "is_terminal"}
    | {"observation", "next_observation", "terminated", "truncated"}
    | {"priority", "stream", "streams", "self"}
)


class ReplayBuffer(Source):
    """Stores each observation once, and builds stacks and n-step returns when sampled.

    Args:
        observation_space: A Gymnasium space of fixed size, or an example value.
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
        self._storage = {"storage": storage, "storage_dir": storage_dir}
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
        self._areas = Areas()
        self._drawable = Rule(engine.windows.drawable)
        self._dropped_updates = 0
        self._batch_size = whole_number("batch_size", batch_size)
        if engine.priorities is not None:
            self._sampler().beta = checks.not_negative("beta", beta)

    # Sizes and settings. Those that cannot change have no setter, so assigning one raises.

    def __len__(self) -> int:
        """The steps held, without context and final rows."""
        return self._engine.episodes.steps

    def __bool__(self) -> bool:
        return True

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
        return self._engine.windows.gamma

    @property
    def batch_size(self) -> int:
        """The default size of a batch."""
        return self._batch_size

    # Adding.

    def add(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        next_observation: Any,
        terminated: Any,
        truncated: Any,
        *,
        stream: int = 0,
        priority: Any = None,
        **extras: Any,
    ) -> None:
        """Stores one step. Without a `priority`, a prioritized buffer gives it the largest so far.

        If `observation` is not the stream's last `next_observation`, the open episode ends there
        as at a time limit, and this step starts a new one.
        """
        if stream or type(stream) is not int:
            stream = self._engine.ring.check_stream(stream)
        given = observation, next_observation, action, reward, terminated, truncated
        self._writer.add(stream, self._intake.one(given, extras, priority))

    def add_batch(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        next_observation: Any,
        terminated: Any,
        truncated: Any,
        *,
        streams: Any = None,
        priority: Any = None,
        **extras: Any,
    ) -> None:
        """Stores one step for each stream, or for each of `streams`. Values are `[N, ...]`."""
        streams = self._engine.ring.check_streams(streams)
        given = observation, next_observation, action, reward, terminated, truncated
        self._writer.add_batch(streams, self._intake.many(given, extras, priority, len(streams)))

    def extend(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        next_observation: Any,
        terminated: Any,
        truncated: Any,
        *,
        stream: int = 0,
        priority: Any = None,
        **extras: Any,
    ) -> None:
        """Stores consecutive steps of one stream, as `add` would. Values are `[T, ...]`."""
        stream = self._engine.ring.check_stream(stream)
        given = observation, next_observation, action, reward, terminated, truncated
        self._writer.extend(stream, self._intake.many(given, extras, priority, None))

    def end_episode(self, *, stream: int = 0) -> None:
        """Ends a stream's open episode as a time limit would, such as before a reset."""
        self._engine.cut(self._engine.ring.check_stream(stream))

    # Sampling.

    def sample(self, batch_size: int | None = None) -> dict[str, Any]:
        """A dict of `[B, ...]` arrays, drawn from every step whose n-step window is known.

        The target is `reward + discount * value(next_state)`. The arrays are the caller's own.
        """
        count = self._count(batch_size)
        with self._engine.lock:
            arrays = self._plan_steps(count).fill()
        return self._schema.assemble(arrays) if self._schema.nested else arrays

    def sample_sequences(self, batch_size: int | None, length: int) -> dict[str, Any]:
        """`sample` for `[B, T]` consecutive steps, with a `mask` that is False where they stop.

        A sequence stops at its episode's end or at the newest known window. Zeros follow.
        """
        count = self._count(batch_size)
        length = whole_number("length", length)
        with self._engine.lock:
            return self._schema.assemble(self._plan_sequences(count, length).fill())

    def reseed(self, seed: int | None) -> None:
        """Draws from now on as a buffer built with this seed would. Staged batches are dropped."""
        with self._areas.lock:
            self._areas.wait()
            with self._engine.lock:
                self._engine.randomness.reseed(seed)
            self._areas.restore()

    def _plan_request(self, request: Request) -> Callable[[], Any]:
        plans: dict[str, Any] = {
            "sample": self._plan_steps,
            "sample_sequences": self._plan_sequences,
        }
        if request.method not in plans:
            raise TypeError(f"A ReplayBuffer has no {request.method}. Call sample.")
        with self._engine.lock:
            batch = plans[request.method](*request.args)
            self._engine.pin(batch)
        return lambda: self._schema.assemble(batch.fill())

    def _batch_specs(self, request: Request) -> dict[str, Any]:
        prioritized = self._engine.priorities is not None
        return self._schema.batch_specs(request.args, prioritized, self._engine.ring.index_dtype)

    # The caller of these holds the engine's lock.

    def _plan_steps(self, count: int) -> Batch:
        batch = self._engine.planner(self._schema.recipe, (count,)).draw()
        return batch or self._plan(self._draw(count, self._drawable))

    def _plan_sequences(self, count: int, length: int) -> Batch:
        starts = self._draw(count, self._drawable)
        return self._plan(self._sequences(starts, length, self._drawable))

    def _draw(self, count: int, rule: Rule) -> np.ndarray:
        slots = self._engine.sampler.draw(count, rule)
        if len(slots) == count:
            return slots
        if len(self) <= self.num_streams * self.update_horizon:
            raise too_few_rows(self.stack_size, self.update_horizon)
        raise RuntimeError(
            f"Cannot sample a batch: none of the {len(self)} stored steps may be drawn. "
            "A step needs its whole stack and window, and any priority must be above zero."
        )

    def _sequences(self, starts: np.ndarray, length: int, rule: Rule) -> np.ndarray:
        """`[B, T]`: each start and the steps after it, up to the first that `rule` rejects."""
        slots = self._engine.windows.following(starts, length)
        mask = rule.accepts(slots.reshape(-1)).reshape(slots.shape)
        mask[:, 0] = True
        slots[~np.logical_and.accumulate(mask, axis=1)] = NO_ROW
        return slots

    def _plan(self, slots: np.ndarray, literal: bool = False) -> Batch:
        planner = self._engine.planner(self._schema.recipe, slots.shape)
        return planner.plan(slots.reshape(-1), literal)

    # Priorities.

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
        return self._dropped_updates

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Gives sampled rows new raw priorities; rows that are gone by now are skipped.

        If any priority is negative or not finite, none is applied. Masked steps of a sequence
        have key -1 and are ignored.
        """
        with self._engine.lock:
            self._priorities().set_many(*self._still_held(keys, priorities))

    def _still_held(self, keys: Any, priorities: Any) -> tuple[np.ndarray, np.ndarray]:
        """The slots of those keys whose rows are there, with their checked priorities."""
        keys = np.asarray(keys)
        if keys.dtype != np.int64 and keys.size:
            raise TypeError(f"keys must be the int64 'keys' of a batch, got dtype {keys.dtype}.")
        values = self._priorities().check_many(priorities, keys.shape)
        keys = keys.astype(np.int64).reshape(-1)
        slots, gone = self._engine.ring.slots_of(keys)
        if not gone:
            return slots, values
        self._dropped_updates += int(np.count_nonzero((slots < 0) & (keys >= 0)))
        return slots[slots >= 0], values[slots >= 0]

    def _sampler(self) -> PrioritizedSampler:
        if not isinstance(self._engine.sampler, PrioritizedSampler):
            raise NoPrioritiesError("This buffer has no priorities. Pass prioritized=True.")
        return self._engine.sampler

    def _priorities(self) -> Priorities:
        return self._sampler().priorities

    # Checkpoints and closing.

    def save(self, directory: Location | Folder, number: int) -> None:
        """Writes a checkpoint, which replaces any of that number only once it is whole."""
        self._save(directory, number, self._settings(), version=_FORMAT_VERSION)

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
        saved = open_of_kind(directory, number, TRANSITIONS)
        description.require_fit(saved, self._schema, strict)
        self._load(saved, self._settings(), True, keep, self._recall_latest)

    def close(self) -> None:
        """Deletes the files of disk storage, and frees the arrays that are kept for reuse."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        state = frozen.freeze(lambda folder: self.save(folder, 0), self._engine.randomness)
        attributes = {name: value for name, value in vars(self).items() if name not in _OWN}
        return state | {"storage": self._storage, "attributes": attributes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        folder = frozen.folder_of(state)
        arguments = description.arguments_of(open_of_kind(folder, 0, TRANSITIONS))
        ReplayBuffer.__init__(self, **arguments, **state["storage"], seed=0)
        ReplayBuffer.load(self, folder, 0)
        frozen.resume(self._engine.randomness, state)
        vars(self).update(state["attributes"])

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

    def _save(
        self, directory: Location | Folder, number: int, settings: dict[str, Any], **options: Any
    ) -> None:
        """Saves the engine with the staged batches. `options` are those of `writer.save`."""
        suffix = whole_number("The checkpoint's number", number, -math.inf)
        with self._areas.lock:
            state = options.pop("state", {}) | {"staged": self._areas.snapshot()}
            with self._engine.lock:
                if self._engine.priorities is not None:
                    state |= {"beta": self.beta, "dropped_updates": self._dropped_updates}
                writer.save(directory, suffix, self._engine, settings, state, **options)

    def _load(
        self,
        saved: Ours | Dopamines,
        settings: dict[str, Any],
        strict: bool,
        keep: str,
        then: Callable[[], None],
    ) -> None:
        """Loads the engine and the staged batches. `then` is the last step of the change."""
        state = saved.state if isinstance(saved, Ours) else {}
        # Staged batches are good only for a buffer that would have drawn the same ones.
        staged = state.get("staged", ()) if settings.items() <= saved.settings.items() else ()

        def finish() -> None:
            if self._engine.priorities is not None:
                self.beta = state.get("beta", self.beta)
                self._dropped_updates = state.get("dropped_updates", 0)
            then()
            self._areas.restore(staged)

        with self._areas.lock:
            self._areas.wait()
            with self._engine.lock:
                checked = CheckedLoad(saved, self._engine, strict, keep)
                self._areas.restore()
                checked.apply(finish)

    def _recall_latest(self) -> None:
        """Tells the writer each stream's newest observation, which the next step may follow."""
        arrays = self._plan(self._engine.ring.newest_slots(), literal=True).fill()
        for latest, held in zip(
            self._writer.latest, self._schema.newest_states(arrays), strict=True
        ):
            latest[...] = held


_OWN = frozenset(
    {"_schema", "_engine", "_areas", "_drawable", "_dropped_updates", "_batch_size"}
    | {"_storage", "_intake", "_writer"}
)


class NoPrioritiesError(TypeError, AttributeError):
    """Also an AttributeError, so that `hasattr(buffer, "beta")` says whether there are any."""


def engine_for(
    schema: Schema,
    capacity: int,
    *,
    num_streams: int,
    update_horizon: int,
    gamma: float,
    seed: int | None,
    **options: Any,
) -> Engine:
    """The engine for a schema, once the settings are checked. `options` are the engine's own."""
    horizon = whole_number("update_horizon", update_horizon)
    streams = whole_number("num_streams", num_streams)
    gamma = checks.not_negative("gamma", gamma, maximum=1)
    if capacity // streams < horizon + schema.stack_size:
        error = ValueError("There is not enough capacity to cover update_horizon and stack_size.")
        error.add_note(f"Each of the {streams} streams has {capacity // streams} rows.")
        raise error
    window: dict[str, Any] = {"stack_size": schema.stack_size, "horizon": horizon, "gamma": gamma}
    return Engine(
        schema.fields, capacity, Randomness(seed), num_streams=streams, **window, **options
    )


def too_few_rows(stack_size: int, horizon: int) -> RuntimeError:
    """The error for sampling before any window is known."""
    return RuntimeError(
        f"Cannot sample a batch with fewer than stack size ({stack_size}) + "
        f"update_horizon ({horizon}) transitions."
    )
