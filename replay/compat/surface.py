"""Dopamine's tuple and signatures, and the slower paths that honour a subclass's overrides."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from replay import nest
from replay.buffer.base import NO_LOCK, too_few_rows
from replay.buffer.intake import Intake
from replay.buffer.schema import ReplayElement
from replay.compat import overrides
from replay.compat.held_episodes import HeldEpisodes
from replay.compat.state import DopamineState
from replay.compat.validity import strictly_valid
from replay.core.batches import Batch
from replay.core.samplers import Rule


class DopamineSurface(DopamineState, overrides.WatchesOverrides):
    """`sample_transition_batch` and all that it calls."""

    _observation_shape: Any
    _observation_dtype: Any
    _action_shape: tuple[int, ...]
    _action_dtype: Any
    _reward_shape: tuple[int, ...]
    _reward_dtype: Any
    _terminal_dtype: Any
    _extra_storage_types: list[ReplayElement]
    _max_sample_attempts: int
    _held: HeldEpisodes | None

    def get_storage_signature(self) -> list[ReplayElement]:
        """What each row holds."""
        return [
            ReplayElement("observation", self._observation_shape, self._observation_dtype),
            ReplayElement("action", self._action_shape, self._action_dtype),
            ReplayElement("reward", self._reward_shape, self._reward_dtype),
            ReplayElement("terminal", (), self._terminal_dtype),
            *self._extra_storage_types,
        ]

    def get_add_args_signature(self) -> list[ReplayElement]:
        """What `add` takes, in order."""
        return self.get_storage_signature()

    def get_transition_elements(self, batch_size: int | None = None) -> list[ReplayElement]:
        """What `sample_transition_batch` returns, in order."""
        count, schema = self._count(batch_size), self._schema
        dtype = schema.state_dtype() if schema.nested else self._observation_dtype
        state = schema.state_shape(count), dtype
        action = (count, *self._action_shape), self._action_dtype
        reward = (count, *self._reward_shape), self._reward_dtype
        extras = {name: ((count, *shape), kind) for name, shape, kind in self._extra_storage_types}
        built_in = {
            **{"state": state, "action": action, "reward": reward},
            **{"next_state": state, "next_action": action, "next_reward": reward},
            **{"terminal": ((count,), self._terminal_dtype), "indices": ((count,), np.int32)},
        }
        return [ReplayElement(name, *(built_in | extras)[name]) for name in (*built_in, *extras)]

    @functools.cached_property
    def _tuple_names(self) -> list[str]:
        return [element.name for element in self.get_transition_elements()]

    def _check_add_types(self, *args: Any) -> None:
        """Raises what `add` would raise for these values."""
        self._intake.values(args)

    # Adding.

    @functools.cached_property
    def _writer(self) -> Callable[[int, Sequence[Any], int, float], None]:
        if self._held is None:
            return self._engine.add
        return functools.partial(self._held.add, self._engine)

    @functools.cached_property
    def _intake(self) -> Intake:
        intake = self._make_intake()
        if "_check_add_types" in self._overridden:
            intake.before = self._check_add_types
        return intake

    def _add_rows(self, args: Sequence[Any], episode_ends: Any, streams: np.ndarray) -> None:
        if self._held is None and self._overridden.isdisjoint(
            ("add", "_check_add_types")
        ):
            super()._add_rows(args, episode_ends, streams)
            return
        if "add" not in self._overridden:  # An override may take other values than ours.
            self._intake.rows(args, episode_ends, len(streams))
        ends = np.broadcast_to(episode_ends, streams.shape)
        for lane, stream in enumerate(streams.tolist()):
            self._call_add([_lane(arg, lane) for arg in args], bool(ends[lane]), stream)

    def _is_open(self, stream: int) -> bool:
        return super()._is_open(stream) or (self._held is not None and stream in self._held.rows)

    def _cut(self, stream: int) -> None:
        if self._held is not None and stream in self._held.rows:
            with self._lock or NO_LOCK:
                self._held.cut(self._engine, stream)
        else:
            super()._cut(stream)

    def _add_final_row(self, args: Sequence[Any], stream: int) -> None:
        if "add" in self._overridden and overrides.accepts(self.add, "episode_end"):
            self._call_add(args, True, stream)
        else:
            super()._add_final_row(args, stream)

    def _call_add(self, args: Sequence[Any], episode_end: bool, stream: int) -> None:
        keywords: dict[str, Any] = {"episode_end": episode_end, "stream": stream}
        self.add(*args, **{name: value for name, value in keywords.items() if value})

    # Choosing slots.

    def is_valid_transition(self, index: int) -> bool:
        """Whether `sample_index_batch` may draw this slot."""
        index = int(index)
        with self._engine.lock:
            if self._unsettled:
                self._settle()
            if not self._strictly_valid(np.array([index]))[0]:
                return False
            replaced = self._overridden
            filling = not replaced.isdisjoint(("cursor", "is_full")) and not self.is_full()
            if filling and index >= self.cursor() - self._engine.episodes.horizon:
                return False
            return (
                "get_terminal_stack" not in replaced
                or not self.get_terminal_stack(index)[:-1].any()
            )

    def _strictly_valid(self, slots: np.ndarray) -> np.ndarray:
        valid = strictly_valid(self._engine, slots)
        clock, assigned = self._assigned_invalid_range
        return valid & ~np.isin(slots, assigned) if clock == self._engine.clock else valid

    def _ask_override(self, slots: np.ndarray) -> np.ndarray:
        return np.array(
            [s >= 0 and bool(self.is_valid_transition(s)) for s in slots.tolist()], bool
        )

    def _rule(self) -> Rule:
        rule = super()._rule()
        if self._overridden.isdisjoint(overrides.VALIDITY):
            return rule

        def accepts(slots: np.ndarray) -> np.ndarray:
            return self._ask_override(np.where(rule.accepts(slots), slots, -1))

        return rule._replace(accepts=accepts)

    def sample_index_batch(self, batch_size: int) -> list[int]:
        """Slots drawn with replacement from those that `is_valid_transition` accepts."""
        with self._engine.lock:
            return self._draw_strictly(self._count(batch_size)).tolist()

    def _draw_strictly(self, count: int) -> np.ndarray:
        if self._unsettled:
            self._settle()
        episodes, ours = (
            self._engine.episodes,
            self._overridden.isdisjoint(overrides.VALIDITY),
        )
        margins = episodes.stack_size - 1, episodes.horizon
        rule = Rule(
            self._strictly_valid if ours else self._ask_override, margins, self._max_sample_attempts
        )
        slots = self._engine.sampler.draw(count, rule)
        if len(slots) < count:
            raise self._strict_draw_failed(len(slots), count)
        return slots

    def _strict_draw_failed(self, found: int, count: int) -> Exception:
        episodes = self._engine.episodes
        if self._engine.ring.held().max() < episodes.stack_size + episodes.horizon:
            return too_few_rows(episodes.stack_size, episodes.horizon)
        return self._attempts_spent(found, count)

    def _attempts_spent(self, found: int, count: int) -> RuntimeError:
        return RuntimeError(
            f"Max sample attempts: Tried {self._max_sample_attempts} times but only sampled "
            f"{found} valid indices. Batch size is {count}"
        )

    def _draw(self, count: int) -> np.ndarray:
        if "sample_index_batch" in self._overridden:
            return self._given_slots(self.sample_index_batch(count), count)
        return super()._draw(count)

    def _given_slots(self, indices: Any, count: int) -> np.ndarray:
        if self._unsettled:
            self._settle()
        slots, ring = np.asarray(indices), self._engine.ring
        assert slots.shape == (count,), f"Expected {count} indices, got shape {slots.shape}."
        size = ring.num_streams * ring.stream_capacity
        if slots.dtype.kind not in "iu" or slots.min() < 0 or slots.max() >= size:
            raise IndexError(f"indices must be whole numbers in [0, {size}), got {indices}.")
        return slots.astype(np.int64)

    # Building batches.

    def sample_transition_batch(
        self, batch_size: int | None = None, indices: Any = None
    ) -> tuple[Any, ...]:
        """The arrays that `get_transition_elements` lists, for drawn or given `indices`."""
        count = self._count(batch_size)
        with self._lock or NO_LOCK, self._engine.lock:
            return self._as_tuple(self._plan_tuple(count, indices))

    def _plan_tuple(self, count: int, indices: Any = None) -> Batch:
        if indices is None and "sample_index_batch" in self._overridden:
            indices = self.sample_index_batch(count)
        slots = self._draw_strictly(count) if indices is None else self._given_slots(indices, count)
        return self._plan(slots, literal=True)

    def _as_tuple(self, batch: Batch) -> tuple[Any, ...]:
        arrays = self._schema.assemble(batch.fill())
        if "get_transition_elements" not in self._overridden:
            return tuple([arrays[name] for name in self._tuple_names])
        slots, elements = batch.windows.indices, []
        for name, shape, dtype in self.get_transition_elements(len(slots)):
            if name not in arrays and name in self._store:
                arrays[name] = self._store[name][slots]
            element = arrays[name] if name in arrays else np.zeros(shape, dtype)
            elements.append(element if isinstance(element, dict) else np.asarray(element, dtype))
        return tuple(elements)

    def _plan(self, slots: np.ndarray, literal: bool = False, **additions: np.ndarray) -> Batch:
        batch = super()._plan(slots, literal, **additions)
        if not self._overridden.isdisjoint(("get_observation_stack", "get_range")):
            self._read_through_overrides(batch, slots)
        return batch

    def _read_through_overrides(self, batch: Batch, slots: np.ndarray) -> None:
        arrays, size = batch.fill(), self._engine.ring.stream_capacity
        starts, lengths = slots.reshape(-1), batch.windows.lengths
        nexts = starts // size * size + (starts + lengths) % size
        known = batch.windows.grids[:, :, -1] >= 0  # [2, N]
        for name, places, wanted in zip(
            ("state", "next_state"), (starts, nexts), known, strict=True
        ):
            if name not in self._schema.extras:
                self._restack(arrays, name, np.where(wanted, places, -1).reshape(slots.shape))
        if "get_range" in self._overridden:
            rewards = arrays["reward"].reshape(len(starts), *self._reward_shape)
            for line in np.flatnonzero(known[0]):
                start, length = int(starts[line]), int(lengths[line])
                window = self.get_range(self._store["reward"], start, start + length)
                rewards[line] = np.tensordot(self._engine.episodes.powers[:length], window, 1)

    def _restack(self, arrays: dict[str, np.ndarray], name: str, slots: np.ndarray) -> None:
        """An override may give stacks of another shape, so the first one decides it."""
        places = list(zip(*np.nonzero(slots >= 0), strict=True))
        for number, place in enumerate(places):
            for path, stack in nest.paths(self.get_observation_stack(int(slots[place]))):
                key = ".".join((name, *path))
                if number == 0 and arrays[key].shape != slots.shape + np.shape(stack):
                    arrays[key] = np.zeros(slots.shape + np.shape(stack), arrays[key].dtype)
                arrays[key][place] = stack

    def sample(self, batch_size: int | None = None) -> dict[str, Any]:
        if "sample_transition_batch" not in self._overridden:
            return super().sample(batch_size)
        # The override's arrays, with what the tuple lacks worked out from its indices. It takes
        # `_lock` itself, and that comes before the engine's lock, so neither is held across it.
        values = self.sample_transition_batch(batch_size)
        names = [element.name for element in self.get_transition_elements(batch_size)]
        given = dict(zip(names, values, strict=True))
        with self._engine.lock:
            slots = self._given_slots(given["indices"], len(given["indices"]))
            return self._schema.assemble(self._plan(slots, literal=True).fill()) | given


def _lane(values: Any, lane: int) -> Any:
    """One stream's share of an argument of `add_batch`; a lone priority is everyone's."""
    return nest.from_paths(
        (path, value[lane] if np.ndim(value) else value) for path, value in nest.paths(values)
    )
