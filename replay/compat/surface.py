"""Dopamine's tuple, its signatures and its rule for drawing slots."""

import functools
from typing import Any

import numpy as np

from replay.buffer.base import NO_LOCK, too_few_rows
from replay.buffer.schema import ReplayElement
from replay.compat import overrides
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
        self._intake.row(args, False, hooked=False)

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
