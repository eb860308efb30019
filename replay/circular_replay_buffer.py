"""The uniform replay buffer and its TensorFlow wrapper, under Dopamine's names."""

import os
import threading
from collections.abc import Mapping, Sequence
from typing import Any

import gin
import numpy as np

from replay.buffer import arguments
from replay.buffer.persistence import Persistent
from replay.buffer.schema import ReplayElement, Schema
from replay.buffer.spaces import FromEnv
from replay.checkpoint.names import STORE_FILENAME_PREFIX
from replay.compat import overrides
from replay.compat.held_episodes import HeldEpisodes
from replay.compat.validity import invalid_range, modulo_range
from replay.core.engine import Engine
from replay.core.episodes import Episodes
from replay.core.ring import Ring
from replay.core.samplers import Sampler, UniformSampler, make_generator
from replay.core.storage import make_columns
from replay.graph.wrapper import Wrapper
from replay.util.checks import optional_whole_number, whole_number

__all__ = [
    "STORE_FILENAME_PREFIX",
    "OutOfGraphReplayBuffer",
    "ReplayElement",
    "WrappedReplayBuffer",
    "invalid_range",
    "modulo_range",
]

# Defaults that older Dopamine releases exported.
CHECKPOINT_DURATION = 4
MAX_SAMPLE_ATTEMPTS = 1000

Shape = tuple[int, ...] | Mapping[str, Any]


@gin.configurable
class OutOfGraphReplayBuffer(Persistent, FromEnv):
    """A ring that stores each step once, and builds stacks and n-step returns when sampled.

    Args:
        observation_shape: The shape of one frame, or nested dicts of shapes.
        stack_size: Frames in a state. For dict observations it may be a dict, by field.
        replay_capacity: Rows in all streams together, padding included.
        batch_size: The default size of a batch.
        update_horizon: The n of n-step returns.
        gamma: The discount.
        max_sample_attempts: Invalid draws after which `sample_index_batch` gives up.
        extra_storage_types: `ReplayElement`s for further values of each step.
        checkpoint_duration: Saving number n deletes checkpoint n minus this. None keeps all.
        keep_every: Checkpoints whose number is a multiple of this are not deleted.
        compression_level: Of checkpoints: 0 to 3 are fast, and 4 to 9 smaller but slow.
        seed: For the buffer's own generator. None takes one from numpy's global state.
        num_streams: How many environments add to the buffer.
        storage: "memory", "compressed", or "disk" with `storage_dir`.
        channels_first: Put the stack axis before a frame's axes instead of after them.
        lock: Guards adding, sampling, saving and loading. By default the buffer makes one.
        use_contiguous_trajectories: Each thread's episode is written whole, when it ends.
        use_cyclic_buffer: If False, adding to a full buffer raises instead of overwriting.
        num_actions: If given, discrete actions outside `[0, num_actions)` are refused.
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
        checkpoint_duration: int | None = CHECKPOINT_DURATION,
        keep_every: int | None = None,
        *,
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
        assert isinstance(observation_shape, tuple | Mapping)
        overrides.warn_of_dead_hooks(type(self))
        arguments.check_window(update_horizon, gamma)
        self._observation_shape, self._observation_dtype = observation_shape, observation_dtype
        self._action_shape, self._action_dtype = action_shape, action_dtype
        self._reward_shape, self._reward_dtype = reward_shape, reward_dtype
        self._terminal_dtype = terminal_dtype
        self._extra_storage_types = [ReplayElement(*extra) for extra in extra_storage_types or ()]
        self._stack_size, self._gamma = stack_size, gamma
        self._replay_capacity = whole_number("replay_capacity", replay_capacity, 0)
        self._batch_size = whole_number("batch_size", batch_size)
        self._update_horizon = whole_number("update_horizon", update_horizon)
        self._max_sample_attempts = whole_number("max_sample_attempts", max_sample_attempts, 0)
        self._checkpoint_duration = optional_whole_number(
            "checkpoint_duration", checkpoint_duration
        )
        self._keep_every = optional_whole_number("keep_every", keep_every)
        self._compression_level = whole_number("compression_level", compression_level, 0, 9)
        self._lock = threading.RLock() if lock is None else lock
        self._held = HeldEpisodes() if use_contiguous_trajectories else None
        self._misfits = {}

        self._schema = Schema(self.get_storage_signature(), stack_size, channels_first)
        discrete = self._schema.field("action").dtype.kind in "iu"
        self._num_actions = optional_whole_number("num_actions", num_actions if discrete else None)
        generator = make_generator(optional_whole_number("seed", seed, 0))
        ring = self._make_ring(whole_number("num_streams", num_streams), storage, storage_dir)
        episodes = Episodes(ring, self._schema.stack_size, self._update_horizon, gamma)
        sampler = self._make_sampler(ring, generator)
        self._engine = Engine(ring, episodes, sampler, episodes.stack_size - 1, use_cyclic_buffer)
        self._state_shape = self._schema.state_shape()
        self._cumulative_discount_vector = episodes.powers[:-1].copy()
        self._publish_attributes()

    def _make_ring(self, num_streams: int, storage: str, storage_dir: Any) -> Ring:
        capacity, fields = self._replay_capacity, self._schema.fields
        if capacity // num_streams < self._update_horizon + self._schema.stack_size:
            error = ValueError(
                "There is not enough capacity to cover update_horizon and stack_size."
            )
            error.add_note(f"Each of the {num_streams} streams has {capacity // num_streams} rows.")
            raise error
        columns = make_columns(fields, capacity, num_streams, storage, storage_dir)
        return Ring(fields, columns, capacity, num_streams)

    def _make_sampler(self, ring: Ring, generator: np.random.Generator) -> Sampler:
        return UniformSampler(ring, generator)


@gin.configurable(denylist=arguments.SET_BY_THE_AGENT)
class WrappedReplayBuffer(Wrapper, FromEnv):
    """An `OutOfGraphReplayBuffer`, kept as `memory`, that gives its batches as tensors.

    It takes that buffer's arguments, and these:

    Args:
        use_staging: Gather the next batch on a worker thread while this one is in use.
        wrapped_memory: A buffer to wrap instead of building one.
        staging_depth: How many batches are kept ready.
        device: Where to copy batches, such as "/gpu:0". With staging, the worker does it.
    """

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
        given = dict(locals())
        self._wrap(arguments.memory_for_wrapper(OutOfGraphReplayBuffer, given), given)
