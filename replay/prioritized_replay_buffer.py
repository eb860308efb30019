"""The prioritized replay buffer and its TensorFlow wrapper, under Dopamine's names."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import gin
import numpy as np

from replay.buffer import arguments
from replay.buffer.base import NO_LOCK
from replay.buffer.schema import ReplayElement
from replay.circular_replay_buffer import (
    CHECKPOINT_DURATION,
    MAX_SAMPLE_ATTEMPTS,
    OutOfGraphReplayBuffer,
    Shape,
    WrappedReplayBuffer,
)
from replay.core.batches import Batch
from replay.core.priorities import Priorities
from replay.core.ring import Ring
from replay.core.samplers import PrioritizedSampler, Sampler
from replay.graph import tensors
from replay.sum_tree import SumTree

__all__ = ["OutOfGraphPrioritizedReplayBuffer", "ReplayElement", "WrappedPrioritizedReplayBuffer"]


@gin.configurable
class OutOfGraphPrioritizedReplayBuffer(OutOfGraphReplayBuffer):
    """A buffer that draws each step in proportion to `priority ** alpha`.

    It takes the uniform buffer's arguments, and these:

    Args:
        alpha: How strongly priorities count. They go in and come out raw.
        beta: The exponent of a batch's `weights`. Assign to `beta` to anneal it.
    """

    def __init__(
        self,
        observation_shape: Shape,
        stack_size: int | Mapping[str, Any],
        replay_capacity: int,
        batch_size: int,
        update_horizon: int = 1,
        gamma: float = 0.99,
        max_sample_attempts: int = MAX_SAMPLE_ATTEMPTS,
        extra_storage_types: Sequence[ReplayElement] | None = None,
        observation_dtype: Any = np.uint8,
        terminal_dtype: Any = np.uint8,
        action_shape: tuple[int, ...] = (),
        action_dtype: Any = np.int32,
        reward_shape: tuple[int, ...] = (),
        reward_dtype: Any = np.float32,
        *,
        alpha: float = 1.0,
        beta: float = 0.5,
        checkpoint_duration: int | None = CHECKPOINT_DURATION,
        keep_every: int | None = None,
        compression_level: int = 1,
        seed: int | None = None,
        num_streams: int = 1,
        storage: str = "memory",
        storage_dir: str | os.PathLike[str] | None = None,
        channels_first: bool = False,
        lock: Any = None,
        use_contiguous_trajectories: bool = False,
        use_cyclic_buffer: bool = True,
        num_actions: int | None = None,
    ) -> None:
        given = dict(locals())
        self._alpha, self._dropped_updates = alpha, 0
        super().__init__(**arguments.passed_on(OutOfGraphReplayBuffer, given))
        self.beta = beta

    def _make_sampler(self, ring: Ring, generator: np.random.Generator) -> Sampler:
        self._priorities = Priorities(ring.capacity, self._alpha)
        self._sampler = PrioritizedSampler(self._priorities, generator)
        return self._sampler

    @property
    def alpha(self) -> float:
        return self._priorities.alpha

    @property
    def beta(self) -> float:
        return self._sampler.beta

    @beta.setter
    def beta(self, beta: float) -> None:
        if not 0 <= beta < np.inf:
            raise ValueError(f"beta must be finite and not negative, got {beta}.")
        self._sampler.beta = float(beta)

    @property
    def dropped_updates(self) -> int:
        """How many updates came too late, for a row that had been overwritten."""
        return self._dropped_updates

    @property
    def sum_tree(self) -> SumTree:
        """The raw priorities by slot, also of rows that cannot be sampled."""
        return SumTree._showing(self._priorities)

    @sum_tree.setter
    def sum_tree(self, tree: SumTree) -> None:
        with self._engine.lock:
            self.sum_tree.nodes = tree.nodes
            self.sum_tree.max_recorded_priority = tree.max_recorded_priority

    def get_add_args_signature(self) -> list[ReplayElement]:
        return [*super().get_add_args_signature(), ReplayElement("priority", (), np.float32)]

    def get_transition_elements(self, batch_size: int | None = None) -> list[ReplayElement]:
        priorities = ReplayElement("sampling_probabilities", (self._count(batch_size),), np.float32)
        return [*super().get_transition_elements(batch_size), priorities]

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """Gives sampled rows new raw priorities; rows that are gone by now are skipped.

        If any priority is negative or not finite, none is applied. Masked steps of a sequence
        have key -1 and are ignored.
        """
        keys = np.asarray(keys)
        if keys.dtype != np.int64 and keys.size:
            raise TypeError(f"keys must be the int64 'keys' of a batch, got dtype {keys.dtype}.")
        values = self._priorities.check_many(priorities, keys.shape)
        keys = keys.astype(np.int64).reshape(-1)
        with self._lock or NO_LOCK, self._engine.lock:
            slots, gone = self._engine.ring.slots_of(keys)
            if gone:
                self._dropped_updates += int(np.count_nonzero((slots < 0) & (keys >= 0)))
                slots, values = slots[slots >= 0], values[slots >= 0]
            if "set_priority" in self._overridden:
                self.set_priority(slots.astype(np.int32), values)
            else:
                self._priorities.set_many(slots, values)

    def set_priority(self, indices: np.ndarray, priorities: Any) -> None:
        """Sets raw priorities by slot, whichever rows are there now. The last duplicate wins."""
        assert isinstance(indices, np.ndarray), "Indices must be an array."
        assert indices.dtype == np.int32, f"Indices must be integers, given: {indices.dtype}"
        values = self._priorities.check_many(priorities, indices.shape)
        with self._engine.lock:
            self._priorities.set_many(self._in_range(indices).reshape(-1), values)

    def get_priority(self, indices: np.ndarray) -> np.ndarray:
        """The raw priorities of slots, as float32."""
        assert isinstance(indices, np.ndarray) and indices.shape, "Indices must be an array."
        assert indices.dtype == np.int32, f"Indices must be int32s, given: {indices.dtype}"
        with self._engine.lock:
            return self._priorities.raw[self._in_range(indices)].astype(np.float32)

    def _in_range(self, indices: np.ndarray) -> np.ndarray:
        if indices.size and not 0 <= indices.min() <= indices.max() < self._replay_capacity:
            raise IndexError(f"Indices must be in [0, {self._replay_capacity}), got {indices}.")
        return indices.astype(np.int64)

    def _strict_draw_failed(self, found: int, count: int) -> Exception:
        if self._priorities.masses.total == 0:
            return ValueError("Cannot sample from an empty sum tree.")
        return self._attempts_spent(found, count)

    def _apply_overrides(self, batch: Batch, slots: np.ndarray) -> None:
        super()._apply_overrides(batch, slots)
        if "get_priority" in self._overridden:
            steps = slots >= 0
            raw = self.get_priority(slots[steps].astype(np.int32))
            batch.arrays["sampling_probabilities"][steps] = raw

    def _small_state(self) -> dict[str, Any]:
        return {"beta": self._sampler.beta, "dropped_updates": self._dropped_updates}

    def _restore_small_state(self, state: dict[str, Any]) -> None:
        self.beta = state.get("beta", self._sampler.beta)
        self._dropped_updates = state.get("dropped_updates", 0)


@gin.configurable(denylist=arguments.SET_BY_THE_AGENT)
class WrappedPrioritizedReplayBuffer(WrappedReplayBuffer):
    """`WrappedReplayBuffer` around an `OutOfGraphPrioritizedReplayBuffer`."""

    def __init__(
        self,
        observation_shape: Shape,
        stack_size: int | Mapping[str, Any],
        use_staging: bool = False,
        replay_capacity: int = 1_000_000,
        batch_size: int = 32,
        update_horizon: int = 1,
        gamma: float = 0.99,
        wrapped_memory: Any = None,
        max_sample_attempts: int = MAX_SAMPLE_ATTEMPTS,
        extra_storage_types: Sequence[ReplayElement] | None = None,
        observation_dtype: Any = np.uint8,
        terminal_dtype: Any = np.uint8,
        action_shape: tuple[int, ...] = (),
        action_dtype: Any = np.int32,
        reward_shape: tuple[int, ...] = (),
        reward_dtype: Any = np.float32,
        *,
        alpha: float = 1.0,
        beta: float = 0.5,
        staging_depth: int = 1,
        device: str | None = None,
        checkpoint_duration: int | None = CHECKPOINT_DURATION,
        keep_every: int | None = None,
        compression_level: int = 1,
        seed: int | None = None,
        num_streams: int = 1,
        storage: str = "memory",
        storage_dir: str | os.PathLike[str] | None = None,
        channels_first: bool = False,
        lock: Any = None,
        use_contiguous_trajectories: bool = False,
        use_cyclic_buffer: bool = True,
        num_actions: int | None = None,
    ) -> None:
        # The parent's constructor is skipped, so that its gin bindings do not reach this class.
        given = dict(locals())
        self._wrap(arguments.memory_for_wrapper(OutOfGraphPrioritizedReplayBuffer, given), given)

    @property
    def alpha(self) -> float:
        return self.memory.alpha

    @property
    def beta(self) -> float:
        """The exponent of `weights`, for batches that are drawn from now on."""
        return self.memory.beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self._before_change()
        self.memory.beta = beta

    @property
    def dropped_updates(self) -> int:
        return self.memory.dropped_updates

    def update_priorities(self, keys: Any, priorities: Any) -> Any:
        """`memory.update_priorities`: at once for arrays, and as an op for a graph's tensors."""
        if any(map(tensors.tensorflow().is_symbolic_tensor, (keys, priorities))):
            inputs = [keys, priorities]
            return tensors.python_op(self._update, inputs, [], "prioritized_replay_update_py_func")
        return self._update(keys, priorities)

    def _update(self, keys: Any, priorities: Any) -> None:
        self._before_change()
        self.memory.update_priorities(keys, priorities)

    def tf_set_priority(self, indices: Any, priorities: Any) -> Any:
        """An op that calls `memory.set_priority`."""

        def call(indices: Any, priorities: Any) -> None:
            self._before_change()
            self.memory.set_priority(indices.numpy(), priorities.numpy())

        name = "prioritized_replay_set_priority_py_func"
        return tensors.python_op(call, [indices, priorities], [], name)

    def tf_get_priority(self, indices: Any) -> Any:
        """A tensor of `memory.get_priority`."""
        tf = tensors.tensorflow()
        indices = tf.convert_to_tensor(indices)
        name = "prioritized_replay_get_priority_py_func"
        result = tensors.python_op(
            lambda slots: self.memory.get_priority(slots.numpy()), [indices], tf.float32, name
        )
        result.set_shape(indices.shape)
        return result
