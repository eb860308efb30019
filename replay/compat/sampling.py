"""Dopamine's tuple, and the slower ways of sampling that call a subclass's overrides.

tensor2tensor overrides `is_valid_transition`, and others `sample_index_batch`.
"""

import functools
from typing import Any

import numpy as np

from replay.buffer.reading import Reader, too_few_rows
from replay.buffer.requests import Request
from replay.buffer.schema import dotted
from replay.compat import overrides
from replay.core.batches import Arrays, Batch
from replay.core.samplers import Rule
from replay.util import nest


class Sampling:
    """One call's worth of sampling from `owner`, one of Dopamine's classes.

    Hold the engine's lock while using it. `replaced` names the methods that must be called.
    """

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self._engine = owner._engine
        self._replaced = owner._sampling_methods.replaced(owner)
        self.reader = owner._reader
        if not self._replaced.isdisjoint(overrides.VALIDITY):
            self.reader = Reader(self._engine, owner._schema, self._ask_override)
        owner._assignable.settle()

    # The calls that `ReplayBuffer` has too.

    def serve(self, request: Request) -> Any:
        """`Reader.serve`, as the overrides would have it."""
        if request.method == "valid_keys" or self._replaced <= overrides.VALIDITY:
            return self.reader.serve(request)
        return self.reader.result(self.plan_request(request), request)

    def plan_request(self, request: Request) -> Batch:
        """`Reader.plan`, as the overrides would have it."""
        if request.method == "sample_transition_batch":
            return self.plan_tuple(*request.args)
        self._require_compatible(request)
        if "sample_index_batch" in self._replaced and request.method != "get":
            count = request.args[0]
            slots = self.given_slots(self._owner.sample_index_batch(count), count)
            if request.method == "sample_sequences":
                slots = self.reader.following(slots, request.args[1])
            return self.plan(slots)
        batch = self.reader.plan(request)
        if self._replaced.isdisjoint(overrides.CONTENT) or request.method == "sample_trajectories":
            return batch
        slots = batch.located.indices.astype(np.int64)
        is_flat = request.method != "sample_sequences"
        return self._through_overrides(batch, slots if is_flat else slots.reshape(request.args))

    def _require_compatible(self, request: Request) -> None:
        """Refuses what an override would have to answer, and cannot be asked."""
        hindering = {"sample_transition_batch"} if request.method != "sample_sequences" else set()
        if request.options:
            hindering.add("sample_index_batch")
        if request.method == "sample_trajectories":
            hindering |= {"get_observation_stack", "get_range"}
        if names := sorted(hindering & self._replaced):
            raise TypeError(
                f"{type(self._owner).__name__} overrides {', '.join(names)}, which "
                f"{request.method} cannot honour{' with these options' if request.options else ''}."
            )

    def _ask_override(self, slots: np.ndarray) -> np.ndarray:
        is_valid = self._owner.is_valid_transition
        return np.array([slot >= 0 and bool(is_valid(slot)) for slot in slots.tolist()], bool)

    # The tuple.

    def is_valid(self, slot: int) -> bool:
        """Dopamine's `is_valid_transition`, with the methods that it called there."""
        owner = self._owner
        if not owner._assignable.are_valid(np.array([slot]))[0]:
            return False
        filling = not self._replaced.isdisjoint(("cursor", "is_full")) and not owner.is_full()
        if filling and slot >= owner.cursor() - self._engine.windows.horizon:
            return False
        asks = "get_terminal_stack" in self._replaced
        return not (asks and owner.get_terminal_stack(slot)[:-1].any())

    def draw_strictly(self, count: int) -> np.ndarray:
        """Slots that Dopamine's rule allows."""
        ours = self._replaced.isdisjoint(overrides.VALIDITY)
        accepts = self._owner._assignable.are_valid if ours else self._ask_override
        stack_size = self._engine.windows.stack_size
        horizon = self._engine.windows.horizon
        attempts = self._owner._max_sample_attempts
        slots = self._engine.sampler.draw(count, Rule(accepts, (stack_size - 1, horizon), attempts))
        if len(slots) == count:
            return slots
        priorities = self._engine.priorities
        if priorities is not None and priorities.masses.total == 0:
            raise ValueError("Cannot sample from an empty sum tree.")
        if priorities is None and self._engine.ring.held().max() < stack_size + horizon:
            raise too_few_rows(stack_size, horizon)
        raise RuntimeError(
            f"Max sample attempts: Tried {attempts} times but only sampled {len(slots)} valid "
            f"indices. Batch size is {count}"
        )

    def given_slots(self, indices: Any, count: int) -> np.ndarray:
        """A caller's `indices`, checked."""
        slots = np.asarray(indices)
        assert slots.shape == (count,), f"Expected {count} indices, got shape {slots.shape}."
        size = self._engine.ring.num_streams * self._engine.ring.stream_capacity
        if slots.dtype.kind not in "iu" or slots.min() < 0 or slots.max() >= size:
            raise IndexError(f"indices must be whole numbers in [0, {size}), got {indices}.")
        return slots.astype(np.int64)

    def plan_tuple(self, count: int, indices: Any = None) -> Batch:
        """The batch that the tuple is taken from."""
        if indices is None and "sample_index_batch" in self._replaced:
            indices = self._owner.sample_index_batch(count)
        slots = self.draw_strictly(count) if indices is None else self.given_slots(indices, count)
        return self.plan(slots, literal=True)

    # What a batch holds.

    def plan(self, slots: np.ndarray, literal: bool = False) -> Batch:
        """The batch at these slots. It is filled at once if an override must be asked."""
        return self._through_overrides(self.reader.at(slots, literal), slots)

    def _through_overrides(self, batch: Batch, slots: np.ndarray) -> Batch:
        if not self._replaced.isdisjoint(("get_observation_stack", "get_range")):
            self._read_through_overrides(batch, slots)
        if "get_priority" in self._replaced and self._engine.priorities is not None:
            raw = self._owner.get_priority(slots[slots >= 0].astype(np.int32))
            batch.arrays["sampling_probabilities"][slots >= 0] = raw
        return batch

    def _read_through_overrides(self, batch: Batch, slots: np.ndarray) -> None:
        arrays = batch.fill()
        size = self._engine.ring.stream_capacity
        starts = slots.reshape(-1)
        lengths = batch.located.lengths
        nexts = starts // size * size + (starts + lengths) % size
        known = batch.located.grids[:, :, -1] >= 0  # [2, N]
        for name, places, wanted in (("state", starts, known[0]), ("next_state", nexts, known[1])):
            if name not in self._owner._schema.extras:
                self._restack(arrays, name, np.where(wanted, places, -1).reshape(slots.shape))
        if "get_range" in self._replaced:
            rewards = arrays["reward"].reshape(len(starts), *self._owner._reward_shape)
            stored = self._owner._assignable.store().for_reading("reward")
            get_rewards = functools.partial(self._owner.get_range, stored)
            for line in np.flatnonzero(known[0]):
                window = get_rewards(int(starts[line]), int(starts[line] + lengths[line]))
                rewards[line] = np.tensordot(batch.located.powers[: len(window)], window, 1)

    def _restack(self, arrays: Arrays, name: str, slots: np.ndarray) -> None:
        """An override may give stacks of another shape, so the first one decides it."""
        for number, place in enumerate(zip(*np.nonzero(slots >= 0), strict=True)):
            for path, stack in nest.paths(self._owner.get_observation_stack(int(slots[place]))):
                key = dotted(name, path)
                if number == 0 and arrays[key].shape != slots.shape + np.shape(stack):
                    arrays[key] = np.zeros(slots.shape + np.shape(stack), arrays[key].dtype)
                arrays[key][place] = stack


def as_tuple(owner: Any, batch: Batch) -> tuple[Any, ...]:
    """Fills a batch, and returns what `get_transition_elements` lists."""
    arrays = owner._schema.assemble(batch.fill())
    if "get_transition_elements" not in owner._sampling_methods.replaced(owner):
        return tuple([arrays[name] for name in owner._tuple_names])
    slots = batch.located.indices
    elements = []
    for name, shape, dtype in owner.get_transition_elements(len(slots)):
        if name not in arrays and name in owner._store:
            arrays[name] = owner._assignable.store().for_reading(name)[slots]
        element = arrays[name] if name in arrays else np.zeros(shape, dtype)
        elements.append(element if isinstance(element, dict) else np.asarray(element, dtype))
    return tuple(elements)


def sample_from_override(owner: Any, batch_size: int | None) -> dict[str, Any]:
    """An overridden tuple's arrays by name, with what it lacks worked out from its indices."""
    # The override takes `_lock` itself, which comes before the engine's, so neither is held yet.
    values = owner.sample_transition_batch(batch_size)
    names = [element.name for element in owner.get_transition_elements(batch_size)]
    given = dict(zip(names, values, strict=True))
    with owner._engine.lock:
        sampling = Sampling(owner)
        slots = sampling.given_slots(given["indices"], len(given["indices"]))
        return owner._schema.assemble(sampling.plan(slots, literal=True).fill()) | given
