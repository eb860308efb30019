"""Dopamine's interface, on a `ReplayBuffer`. The public classes add their constructors."""

import contextlib
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, Self

import numpy as np

from replay.buffer.assembly import engine_for
from replay.buffer.reading import Reader
from replay.buffer.replay_buffer import ReplayBuffer
from replay.buffer.requests import Readable, Request
from replay.buffer.schema import ReplayElement, Stacking, specs_of
from replay.buffer.source import Plan, Source
from replay.buffer.stacked_rows import StackedRows
from replay.checkpoint import frozen, names
from replay.compat import adding, arguments, overrides, persistence, sampling
from replay.compat.elements import RowSchema
from replay.compat.held_episodes import HeldEpisodes
from replay.compat.intake import RowIntake
from replay.compat.sampling import Sampling
from replay.compat.state import AssignableState
from replay.compat.views import StoreView, get_range
from replay.core.batches import Batch
from replay.util import forks, nest
from replay.util.checks import accepts, whole_number
from replay.util.closing import Closing
from replay.util.paths import Location

NO_LOCK = contextlib.nullcontext()
# Arguments that are kept as `_<name>`. These are read on each use, so assigning them takes effect.
_LIVE = {"batch_size", "max_sample_attempts", "checkpoint_duration", "keep_every"}
_LIVE |= {"compression_level"}
# These are kept too, but are fixed once the buffer is built.
_FIXED = {"observation_shape", "observation_dtype", "action_shape", "action_dtype", "reward_shape"}
_FIXED |= {"reward_dtype", "terminal_dtype", "extra_storage_types", "num_actions"}
_FIXED |= {"stack_size", "replay_capacity", "update_horizon", "gamma"}
# Assigning one of these attributes warns that it has no effect.
_NO_EFFECT = {f"_{name}" for name in _FIXED - {"num_actions"}}
_NO_EFFECT |= {"gamma", "update_horizon", "stack_size", "replay_capacity", *_LIVE}


class DopamineBuffer(Source, Readable, Closing):
    """What the uniform and the prioritized buffer share.

    `_lock` is the caller's to replace, and is taken at most once per call, so it need not be
    reentrant. The engine's own lock is taken inside it.
    """

    _saves_staged = True
    _checkpoint_duration: int | None
    _keep_every: int | None
    _stack_size: Any
    _extra_storage_types: list[ReplayElement]

    def _build_buffer(self, given: dict[str, Any]) -> None:
        """The work of the constructor, which gin does not reach."""
        assert isinstance(given["observation_shape"], tuple | Mapping)
        overrides.warn_of_dead_hooks(self)
        self._built_with = given = arguments.checked(given)
        vars(self).update({f"_{name}": given[name] for name in (*_LIVE, *_FIXED)})
        stacking = (given[name] for name in ("stack_size", "channels_first", "padding", "stacked"))
        self._schema = schema = RowSchema(self.get_storage_signature(), Stacking(*stacking))
        schema.warn_of_hidden_names()
        self._engine = engine = engine_for(
            schema,
            given["replay_capacity"],
            padding=schema.stack_size - 1,
            overwrite=given["use_cyclic_buffer"],
            alpha=given.get("alpha"),
            **{name: given[name] for name in ("update_horizon", "gamma", "num_streams", "seed")},
            **{name: given[name] for name in ("storage", "storage_dir")},
        )
        beta = given.get("beta", 0)
        self._plain_buffer = ReplayBuffer._around(schema, engine, self._batch_size, beta)
        self._areas = self._plain_buffer._areas
        self._reader = self._plain_buffer._reader
        self._sample_defaults = given["sample_defaults"]
        self._assignable = AssignableState(engine, schema.has_zero_padding)
        self._lock = forks.new_lock() if given["lock"] is None else given["lock"]
        self._held = HeldEpisodes(engine) if given["use_contiguous_trajectories"] else None
        self._stacked_rows = None if schema.has_zero_padding else StackedRows(engine, schema)
        self._write_row = (self._held or self._stacked_rows or engine).add
        self._intake: RowIntake | None = None  # A subclass's signature may not be ready yet.
        self._sampling_methods = overrides.Watch(type(self))
        self._is_patched = not overrides.HONOURED.isdisjoint(vars(self))
        self._extra_names = [extra.name for extra in given["extra_storage_types"]]
        self._tuple_names = [element.name for element in self._tuple_elements(1)]
        # Only subclasses that were written for Dopamine read these two.
        self._state_shape = schema.state_shape()
        self._cumulative_discount_vector = engine.windows.powers[:-1].copy()
        self._publish_attributes()

    @classmethod
    def from_env(cls, env: Any, **options: Any) -> Self:
        """A buffer for the spaces of a Gymnasium `Env`, or of a `VectorEnv` with a stream each.

        `options` are the constructor's. `stack_size` defaults to 1.
        """
        return cls(**arguments.settings_for(env, options))

    @classmethod
    def _without_gin(cls, **given: Any) -> Self:
        """A buffer for this package's own use, which no binding reaches."""
        buffer = cls.__new__(cls)
        buffer._build_buffer(arguments.with_defaults(cls, given))
        return buffer

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_lock":
            forks.free_in_children(value)
        if "_sampling_methods" not in vars(self):  # It is still being built.
            return
        if name in overrides.HONOURED:
            self._is_patched = True
            self._sampling_methods.forget()
        elif name == "_batch_size":
            self._plain_buffer._batch_size = value
        elif name in _NO_EFFECT:
            setting = name.removeprefix("_")
            in_force = getattr(self, f"_{name}") if name in _LIVE else self._built_with[setting]
            arguments.warn_if_changed(name, value, in_force)

    # Sizes.

    def __len__(self) -> int:
        """The steps held, without padding and final rows."""
        self._assignable.settle()
        return len(self._plain_buffer)

    @property
    def nbytes(self) -> int:
        """The bytes that the buffer takes; all of its capacity, unless it is compressed."""
        return self._plain_buffer.nbytes

    @property
    def num_streams(self) -> int:
        """How many environments add to the buffer."""
        return self._plain_buffer.num_streams

    def is_empty(self) -> bool:
        """Whether nothing has been added."""
        return not self._engine.ring.counts.any()

    def is_full(self) -> bool:
        """Whether every slot of every stream has been written."""
        return bool(self._engine.ring.counts.min() >= self._engine.ring.stream_capacity)

    def cursor(self) -> int:
        """The slot that the next row goes to."""
        self._assignable.require_one_stream("cursor()")
        return self._engine.ring.counts.item(0) % self._engine.ring.capacity

    # Signatures.

    def get_storage_signature(self) -> list[ReplayElement]:
        """What each row holds."""
        return arguments.storage_signature(lambda name: getattr(self, f"_{name}"))

    def get_add_args_signature(self) -> list[ReplayElement]:
        """What `add` takes, in order."""
        return self.get_storage_signature()

    def get_transition_elements(self, batch_size: int | None = None) -> list[ReplayElement]:
        """What `sample_transition_batch` returns, in order."""
        return self._tuple_elements(self._count(batch_size))

    def _tuple_elements(self, count: int) -> list[ReplayElement]:
        prioritized = self._engine.priorities is not None
        return self._schema.tuple_elements(count, self._extra_names, prioritized)

    # Adding.

    def add(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        terminal: Any,
        *args: Any,
        priority: Any = None,
        episode_end: bool = False,
        stream: int = 0,
    ) -> None:
        """Stores an observation, the action taken on it, its reward, and any extras.

        With `episode_end` and no `terminal`, the observation is the last before a time limit:
        it can be a next state, but no sample starts from it.
        """
        intake = self._intake or self._row_intake()
        given = (observation, action, reward, terminal) + args  # noqa: RUF005 (faster)
        if priority is not None:
            given = intake.with_priority(given, priority)
        if stream or type(stream) is not int:
            stream = self._engine.ring.check_stream(stream)
        with self._lock or NO_LOCK:
            if self._assignable.unsettled:  # Spares most adds a call.
                self._assignable.settle()
            if self._is_patched or type(self)._check_add_types is not _CHECK_ADD_TYPES:
                self._check_add_types(*given)
            values, flags, priority = intake.row(given, episode_end)
            self._write_row(stream, values, flags, priority)

    def add_batch(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        terminals: Any,
        *args: Any,
        priority: Any = None,
        episode_end: Any = False,
        streams: Any = None,
    ) -> None:
        """Adds one step to each stream, or to each of `streams`. Values are `[N, ...]`."""
        intake = self._row_intake()
        given = (observations, actions, rewards, terminals, *args)
        if priority is not None:
            given = intake.with_priority(given, priority)
        streams = self._engine.ring.check_streams(streams)
        if adding.goes_row_by_row(self):
            adding.add_each(self, given, episode_end, streams)
            return
        with self._lock or NO_LOCK:
            self._assignable.settle()
            self._engine.add_many(streams, *intake.rows(given, episode_end, len(streams)))

    def end_episode(self, final_observation: Any, stream: int = 0) -> None:
        """Closes an episode at a time limit. After a terminal step it does nothing.

        If the final observation is lost, pass None: the last step's observation becomes the final
        one, and that step is dropped.
        """
        self._assignable.settle()
        stream = self._engine.ring.check_stream(stream)
        is_held = self._held is not None and self._held.is_open(stream)
        if not (is_held or self._engine.episodes.is_open(stream)):
            return
        if final_observation is None:
            with self._lock or NO_LOCK:
                (self._held if self._held and is_held else self._engine).cut(stream)
            return
        args = self._row_intake().final_args(final_observation)
        if overrides.is_replaced(self, "add") and accepts(self.add, "episode_end"):
            adding.call_add(self, args, True, stream)
        else:
            DopamineBuffer.add(self, *args, episode_end=True, stream=stream)

    def _check_add_types(self, *args: Any) -> None:
        """Raises what `add` would raise for these values."""
        self._row_intake().row(args, False)

    def _row_intake(self) -> RowIntake:
        if self._intake is None:
            names = [element[0] for element in self.get_add_args_signature()]
            num_actions = self._built_with["num_actions"]
            self._intake = RowIntake(self._schema, names, num_actions, self._engine.priorities)
        return self._intake

    # Sampling.

    def sample(self, batch_size: int | None = None, **options: Any) -> dict[str, Any]:
        """A dict of `[B, ...]` arrays, as `ReplayBuffer.sample` gives it, with the same options.

        The target is `reward + discount * value(next_state)`. The arrays are the caller's own.
        """
        replaced = self._sampling_methods.replaced(self)
        if self._sample_defaults:
            options = self._sample_defaults | options
        if replaced or self._assignable.unsettled:
            if "sample_transition_batch" in replaced and not options:
                return sampling.sample_from_override(self, batch_size)
            return super().sample(batch_size, **options)
        with self._lock or NO_LOCK:
            if not options:  # Passing on even an empty dict makes a slower kind of call.
                return self._plain_buffer.sample(batch_size)
            return self._plain_buffer.sample(batch_size, **options)

    def sample_transition_batch(
        self, batch_size: int | None = None, indices: Any = None
    ) -> tuple[Any, ...]:
        """The arrays that `get_transition_elements` lists, for drawn or given `indices`."""
        count = self._count(batch_size)
        with self._lock or NO_LOCK, self._engine.lock:
            return sampling.as_tuple(self, Sampling(self).plan_tuple(count, indices))

    def sample_index_batch(self, batch_size: int) -> list[int]:
        """Slots drawn with replacement from those that `is_valid_transition` accepts."""
        with self._engine.lock:
            return Sampling(self).draw_strictly(self._count(batch_size)).tolist()

    def is_valid_transition(self, index: int) -> bool:
        """Whether `sample_index_batch` may draw this slot."""
        with self._engine.lock:
            return Sampling(self).is_valid(int(index))

    def reseed(self, seed: int | None) -> None:
        """Draws from now on as a buffer built with this seed would. Staged batches are dropped."""
        self._plain_buffer.reseed(seed)

    def _can_plan(self) -> bool:
        return self._sampling_methods.replaced(self).isdisjoint(overrides.WHOLE_BATCH)

    def _serve(self, request: Request) -> Any:
        with self._lock or NO_LOCK, self._engine.lock:
            return Sampling(self).serve(request.checked(self._batch_size))

    def _epoch_keys(self, batch_size: int | None) -> Iterator[np.ndarray]:
        with self._engine.lock:
            return Sampling(self).reader.epoch_keys(self._count(batch_size))

    def _plan_request(self, request: Request) -> Plan:
        if request.method != "sample_transition_batch":
            return self._plan_with(request, Reader.result_later)
        return self._plan_with(
            request,
            lambda reader, batch, _: reader.later(lambda: sampling.as_tuple(self, batch), batch),
        )

    def _plan_with(self, request: Request, then: Callable[[Reader, Batch, Request], Plan]) -> Plan:
        """Draws a request's rows, and calls `then` before they can change."""
        if self._sample_defaults and request.method == "sample":
            options = self._sample_defaults | dict(request.options)
            request = request._replace(options=tuple(options.items()))
        with self._lock or NO_LOCK, self._engine.lock:
            return then(self._reader, Sampling(self).plan_request(request), request)

    def _batch_specs(self, request: Request) -> dict[str, Any]:
        specs = self._reader.specs(request)
        if request.method == "sample" and overrides.is_replaced(self, "sample_transition_batch"):
            elements = self.get_transition_elements(*request.args)
            specs |= {name: specs_of(shape, dtype) for name, shape, dtype in elements}
        return specs

    # Writing back.

    def update(self, keys: Any, **values: Any) -> None:
        """Rewrites the rewards or extras of sampled rows, as `ReplayBuffer.update` does."""
        with self._lock or NO_LOCK:
            self._plain_buffer.update(keys, **values)

    @property
    def dropped_updates(self) -> int:
        """How many updates came too late, for a row that had been overwritten."""
        return self._plain_buffer.dropped_updates

    @dropped_updates.setter
    def dropped_updates(self, count: int) -> None:
        self._plain_buffer._updates.dropped = count

    # Rows by slot, and the state that callers may assign.

    def get_range(self, array: Any, start_index: int, end_index: int) -> np.ndarray:
        """Rows `start_index` to `end_index - 1` of any array, wrapping as the ring does."""
        return get_range(self._engine.ring, array, start_index, end_index)

    def get_observation_stack(self, index: int) -> Any:
        """The stack of frames that ends at a slot, oldest first, as a batch would hold it."""
        stacks = []
        for leaf in self._schema.leaves:
            frames = self._rows_up_to(leaf.frame.name, index, leaf.stack or 1)
            stacks.append(self._schema.join(leaf, frames[None])[0])
        return nest.pack(self._schema.specs["observation"], stacks)

    def get_terminal_stack(self, index: int) -> np.ndarray:
        """The terminal flags of the stack that ends at a slot."""
        return self._rows_up_to("terminal", index, self._schema.stack_size)

    def _rows_up_to(self, name: str, index: int, count: int) -> np.ndarray:
        rows = self._assignable.store().for_reading(name)
        return self.get_range(rows, int(index) - count + 1, int(index) + 1)

    @property
    def _store(self) -> StoreView:
        return self._assignable.store()

    @_store.setter
    def _store(self, columns: Any) -> None:
        self._store.update(columns)

    @property
    def add_count(self) -> np.ndarray:
        """The rows ever written, padding included, as a 0-d array."""
        return np.array(sum(self._engine.ring.counts.tolist()), np.int64)

    @add_count.setter
    def add_count(self, count: Any) -> None:
        self._assignable.assign_count(count)

    @property
    def invalid_range(self) -> np.ndarray:
        """The slots around the cursor that cannot be sampled."""
        return self._assignable.invalid_range()

    @invalid_range.setter
    def invalid_range(self, slots: Any) -> None:
        self._assignable.assign_invalid_range(slots)

    @property
    def episode_end_indices(self) -> set[int]:
        """The slots at which an episode ended, by a terminal or a time limit."""
        return self._assignable.episode_ends()

    @episode_end_indices.setter
    def episode_end_indices(self, slots: Iterable[int]) -> None:
        self._assignable.assign_ends(slots)

    _episode_end_indices = episode_end_indices

    # Checkpoints and closing.

    def save(
        self, checkpoint_dir: Location, iteration_number: int, *, wait: bool = True
    ) -> Future[None] | None:
        """Writes a checkpoint, which replaces any of that number only once it is whole.

        Then the one that is `checkpoint_duration` numbers older is deleted. With `wait=False` it
        returns a future, as `ReplayBuffer.save` does.
        """
        number = whole_number("iteration_number", iteration_number, -math.inf)
        stale = persistence.stale_suffix(number, self._checkpoint_duration, self._keep_every)
        attributes = persistence.public_attributes(self)
        return self._exclusively(persistence.save, checkpoint_dir, number, attributes, stale, wait)

    def load(
        self,
        checkpoint_dir: Location,
        suffix: int | str,
        *,
        strict: bool = False,
        keep: str = "newest",
    ) -> None:
        """Replaces the buffer's content with a checkpoint's, or raises and changes nothing.

        With `strict`, a checkpoint must match the buffer's shapes, dtypes and stack size. `keep`
        says which rows to take if not all fit: "newest" or "oldest".
        """
        attributes = persistence.public_attributes(self)
        self._exclusively(persistence.load, checkpoint_dir, suffix, attributes, strict, keep)

    def _exclusively(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls `function(self, *args)` with every lock taken, in order."""
        self._plain_buffer._saves.wait()  # Other threads go on meanwhile.
        with self._areas.lock:
            self._areas.wait()  # A worker may need the other locks to finish its batch.
            with self._lock or NO_LOCK, self._engine.lock:
                return function(self, *args)

    def close(self) -> None:
        """Waits for any save, deletes the files of disk storage, and frees spare arrays."""
        self._plain_buffer.close()

    def __getstate__(self) -> dict[str, Any]:
        def save(folder: Any) -> None:
            self._exclusively(persistence.save, folder, 0, {}, None)

        given = self._built_with | {name: getattr(self, f"_{name}") for name in _LIVE}
        given |= {"lock": None, "extra_storage_types": list(map(tuple, self._extra_storage_types))}
        attributes = {name: value for name, value in vars(self).items() if name not in _OWN}
        if self._lock is None:
            attributes["_lock"] = None
        state = frozen.freeze(save, self._engine.randomness)
        return state | {"arguments": given, "attributes": attributes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state["attributes"])  # A subclass's signature may depend on them.
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # All were given once.
            self._build_buffer(state["arguments"] | {"seed": 0})
        self._exclusively(persistence.load, frozen.folder_of(state), 0, {}, True, "newest")
        frozen.resume(self._engine.randomness, state)
        vars(self).update(state["attributes"])

    # batch_rl's loggers write their own files through these, and through `__dict__`.

    def _publish_attributes(self) -> None:
        shown = names.DOPAMINE_ITEMS if self.num_streams == 1 else ()
        vars(self).update(
            {name: getattr(self, name) for name in shown if hasattr(type(self), name)}
        )

    def _return_checkpointable_elements(self) -> dict[str, Any]:
        self._publish_attributes()
        columns = {names.column(name): rows for name, rows in self._store.items()}
        return columns | {name: value for name, value in vars(self).items() if name[0] != "_"}

    def _generate_filename(self, checkpoint_dir: Location, name: str, suffix: int | str) -> str:
        return os.path.join(checkpoint_dir, names.file_of(name, str(suffix)))


_CHECK_ADD_TYPES = DopamineBuffer._check_add_types
# What `_build_buffer` sets, and so is left out of a pickle.
_OWN = frozenset(
    {*(f"_{name}" for name in (*_LIVE, *_FIXED)), *names.DOPAMINE_ITEMS}
    | {"_built_with", "_given_names", "_priority_settings", "_schema", "_engine", "_plain_buffer"}
    | {"_areas", "_assignable", "_lock", "_held", "_stacked_rows", "_write_row", "_intake"}
    | {"_sampling_methods", "_is_patched", "_extra_names", "_tuple_names", "_state_shape"}
    | {"_cumulative_discount_vector", "_reader", "_sample_defaults"}
)
