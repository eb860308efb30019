"""A replay buffer for Stable-Baselines3's off-policy algorithms. It needs the `sb3` extra."""

import tempfile
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from replay.buffer import replay_buffer
from replay.buffer.schema import Spec
from replay.buffer.spaces import is_like_stacked_screens
from replay.core.transitions import NotSlidingError
from replay.util import nest
from replay.util.checks import from_extra, not_negative, whole_number
from replay.util.paths import Location

from_extra("stable_baselines3", "sb3")
from stable_baselines3.common import buffers, preprocessing, type_aliases, utils  # noqa: E402

__all__ = ["ReplayBuffer"]

_SPARE = 5 / 4  # Rows allotted over rows needed so far: an episode takes more rows than steps.
_LEAST_SPARE = 33 / 32  # When that ratio falls below this, the buffer grows.
_MOST_SKIPS = 2  # In a row: an evaluation spoils the step that it interrupts, and the next.
_ARRAYS = ("observations", "next_observations", "actions", "rewards", "timeouts")


class ReplayBuffer(buffers.ReplayBuffer):
    """Pass it as `replay_buffer_class`. It stores each frame once, and compresses images.

    Stable-Baselines3 gives the first six arguments, and `replay_buffer_kwargs` the others.

    Args:
        buffer_size: Transitions of all environments together.
        optimize_memory_usage: Each observation is stored once either way.
        handle_timeout_termination: If False, a time limit counts as a terminal.
        n_steps: The n of n-step returns. The model does not pass on its own.
        gamma: The model's discount, which n-step returns need.
        stack_size: The frames in an observation; for a Dict, one number or a number by key.
        stack_axis: The axis along which they are joined, 0 or -1. The shape usually tells.
        storage: As for `replay.ReplayBuffer`; by default "compressed" if there are images.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float | None = None,
        stack_size: int | Mapping[str, int] | None = None,
        stack_axis: int | None = None,
        storage: str | None = None,
        storage_dir: Location | None = None,
    ) -> None:
        # The base class's constructor would make the arrays that this class is here to avoid.
        self.n_envs = whole_number("n_envs", n_envs)
        self.buffer_size = max(whole_number("buffer_size", buffer_size) // self.n_envs, 1)
        self.observation_space = observation_space
        self.action_space = action_space
        self.obs_shape = preprocessing.get_obs_shape(observation_space)
        self.action_dim = preprocessing.get_action_dim(action_space)
        self.device = utils.get_device(device)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps = whole_number("n_steps", n_steps)
        self.gamma = None if gamma is None else not_negative("gamma", gamma, maximum=1)
        if self.n_steps > 1 and gamma is None:
            raise ValueError(
                f"n_steps={n_steps} needs the model's gamma too, in replay_buffer_kwargs: "
                "Stable-Baselines3 does not pass it on."
            )
        if storage is None:
            has_images = any(map(_is_image, _parts(observation_space).values()))
            storage = "compressed" if has_images else "memory"
        self._stack_sizes, self._stack_axis = _stacking(observation_space, stack_size, stack_axis)
        self._storage = storage
        self._storage_dir = storage_dir
        self._start()

    def _start(self) -> None:
        stack_size = max(self._stack_sizes.values())
        self._memory = self._new_memory(self.buffer_size + 2 * stack_size)
        self._added = 0
        self._adds_with_room = 0
        self._skips_left = 0  # If the first stacks do not slide, the settings are wrong.

    def _new_memory(self, rows: float) -> replay_buffer.ReplayBuffer:
        """An empty buffer with so many rows for each environment, and some to spare."""
        specs = {key: _spec(part) for key, part in _parts(self.observation_space).items()}
        return replay_buffer.ReplayBuffer(
            self._nested(specs),
            Spec((self.action_dim,), self._maybe_cast_dtype(self.action_space.dtype)),
            int(rows * _SPARE) * self.n_envs,
            stack_size=self._nested(self._stack_sizes),
            stack_axis=self._stack_axis,
            stacked=max(self._stack_sizes.values()) > 1,
            num_streams=self.n_envs,
            storage=self._storage,
            storage_dir=self._storage_dir,
        )

    @property
    def pos(self) -> int:
        """Where Stable-Baselines3's own buffer would put the next transition."""
        return self._added % self.buffer_size

    @property
    def full(self) -> bool:
        """Whether each new transition takes the place of the oldest."""
        return self._added >= self.buffer_size

    @property
    def nbytes(self) -> int:
        """The bytes that the buffer takes; all of its capacity, unless it is compressed."""
        return self._memory.nbytes

    @property
    def dones(self) -> "_EpisodeEnds":
        """Only for `learn`, which marks the newest transition before it resets the environments."""
        return _EpisodeEnds(self._memory, (self.pos - 1) % self.buffer_size)

    def __getattr__(self, name: str) -> Any:
        hint = ": it keeps no such array, so use sample()" if name in _ARRAYS else ""
        raise AttributeError(f"replay.sb3.ReplayBuffer has no attribute {name!r}{hint}.")

    def reset(self) -> None:
        """Forgets every transition, and frees their memory."""
        old = self._memory
        self._start()
        old.close()

    # Adding.

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Stores one transition of each environment."""
        now = self._observations(obs)
        after = self._observations(next_obs)
        terminated = np.asarray(done, bool).ravel().tolist()
        truncated = [False] * self.n_envs
        if len(terminated) != self.n_envs:
            raise ValueError(
                f"This replay buffer was made for {self.n_envs} environments, but the step is of "
                f"{len(terminated)}."
            )
        for env in [env for env, has_ended in enumerate(terminated) if has_ended]:
            if self.handle_timeout_termination and infos[env].get("TimeLimit.truncated"):
                terminated[env] = False
                truncated[env] = True
            after = {key: self._with_exact_frames(key, env, now[key], after[key]) for key in after}
        actions = np.asarray(action).reshape(self.n_envs, self.action_dim)
        rewards = np.asarray(reward).reshape(self.n_envs)
        self._store(self._nested(now), actions, rewards, self._nested(after), terminated, truncated)

    def _store(self, *step: Any) -> None:
        """Takes the arguments of `add_batch`."""
        self._make_room()
        try:
            if self.n_envs == 1 and not isinstance(self.obs_shape, dict):  # The faster call.
                self._memory.add(*[values[0] for values in step])
            else:
                self._memory.add_batch(*step)
        except NotSlidingError:
            if not self._skips_left:
                raise
            self._skips_left -= 1
            warnings.warn(
                "A step is left out, since its next observation does not follow from its "
                "observation. That happens when an environment moves on without the model, as in "
                "an evaluation, or in the step at which a callback stops training.",
                stacklevel=3,
            )
        else:
            self._skips_left = _MOST_SKIPS
            self._added += 1

    def _observations(self, given: Any) -> dict[str, np.ndarray]:
        """`[n_envs, *shape]` by key. Stable-Baselines3 lets axes of length 1 be left out."""
        shapes = _parts(self.obs_shape)
        arrays = {key: np.asarray(part) for key, part in _parts(given).items()}
        if arrays.keys() != shapes.keys():
            raise ValueError(f"An observation must be of {self.observation_space}, got {given!r}.")
        for key, array in arrays.items():
            shape = (self.n_envs, *shapes[key])
            if array.shape != shape and array.squeeze().shape == tuple(n for n in shape if n != 1):
                arrays[key] = array.reshape(shape)
        return arrays

    def _with_exact_frames(
        self, key: str, env: int, now: np.ndarray, after: np.ndarray
    ) -> np.ndarray:
        """`after`, with the older frames of an episode's last stack taken from the one before.

        `VecNormalize` clips and rounds that stack, so that it would not slide.
        """
        size = self._stack_sizes[key]
        if size == 1 or not now.shape == after.shape == (self.n_envs, *_parts(self.obs_shape)[key]):
            return after
        older = np.split(now[env], size, self._stack_axis)[1:]
        newest = np.split(after[env], size, self._stack_axis)[-1]
        after = after.copy()
        after[env] = np.concatenate([*older, newest], self._stack_axis)
        return after

    def _make_room(self) -> None:
        """Sees to it that an add overwrites none of the newest `buffer_size` transitions.

        An episode takes `stack_size` more rows than it has steps, so very short ones need a
        larger buffer. The rows are counted only when the room that was last seen may be gone.
        """
        if self._adds_with_room == 0:
            stack_size = self._memory.stack_size
            in_use = self._memory._rows_of_newest(self.buffer_size * self.n_envs)
            needed = in_use + 2 * stack_size  # With the oldest step's stack, and one more add.
            if needed * _LEAST_SPARE > self._memory.capacity // self.n_envs:
                self._grow(needed * self.buffer_size / self.size())
            spare = self._memory.capacity // self.n_envs - needed
            self._adds_with_room = 1 + spare // (stack_size + 1)
        self._adds_with_room -= 1

    def _grow(self, rows: float) -> None:
        old = self._memory
        larger = self._new_memory(rows)
        with tempfile.TemporaryDirectory() as directory:
            old.save(directory, 0)
            larger.load(directory, 0)
        self._memory = larger
        old.close()

    # Sampling.

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """A batch of tensors on `device`. A `VecNormalize` as `env` normalizes it."""
        if not self._added:
            raise RuntimeError("Cannot sample a batch: the replay buffer is empty.")
        horizon = min(self.n_steps, self.size())  # So that there is a whole window from the start.
        wanted = self.buffer_size * self.n_envs
        self._memory._follow_global_generator()  # That is the one that the model seeds.
        batch = self._memory.sample(
            batch_size,
            update_horizon=horizon,
            gamma=self.gamma,
            newest=wanted if len(self._memory) > wanted else None,
        )
        rewards = batch["reward"][:, None]
        if env is not None and horizon > 1:
            rewards = self._normalized_returns(batch["keys"], horizon, env)
        elif env is not None:
            rewards = self._normalize_reward(rewards, env)
        is_dict = isinstance(self.obs_shape, dict)
        kind = type_aliases.DictReplayBufferSamples if is_dict else type_aliases.ReplayBufferSamples
        return kind(
            observations=self._tensors(self._normalize_obs(batch["state"], env)),
            actions=self._tensors(batch["action"]),
            next_observations=self._tensors(self._normalize_obs(batch["next_state"], env)),
            dones=self._tensors(batch["terminal"][:, None].astype(np.float32)),
            rewards=self._tensors(rewards),
            # Without them the model uses its own gamma.
            discounts=None if self.gamma is None else self._tensors(batch["discount"][:, None]),
        )

    def _normalized_returns(self, keys: np.ndarray, horizon: int, env: Any) -> np.ndarray:
        """`[B, 1]`. `VecNormalize` clips each reward, so it cannot be given their sum."""
        rewards = self._memory._window_rewards(keys, horizon)  # [B, n]
        powers = np.float32(self.gamma) ** np.arange(horizon, dtype=np.float32)
        return self._normalize_reward(rewards, env) @ powers[:, None]

    def _tensors(self, arrays: Any) -> Any:
        """A batch's arrays are its own, so on the CPU they need no copy."""
        return nest.map_leaves(lambda array: self.to_torch(array, copy=False), arrays)

    def _nested(self, parts: dict[str, Any]) -> Any:
        """Undoes `_parts`."""
        return parts if isinstance(self.obs_shape, dict) else parts["observation"]


class _EpisodeEnds:
    """Takes the one assignment to `dones` that `learn` makes, with `optimize_memory_usage`."""

    def __init__(self, memory: replay_buffer.ReplayBuffer, newest: int) -> None:
        self._memory = memory
        self._newest = newest

    def __setitem__(self, position: Any, done: Any) -> None:
        if done is not True or not np.array_equal(position, self._newest):
            raise ValueError("Only the newest transition can be changed, and only to done=True.")
        for stream in range(self._memory.num_streams):
            self._memory.end_episode(stream=stream)


def _parts(value: Any) -> Mapping[str, Any]:
    """The parts of a Dict observation by key, or any other as the only part."""
    return value if isinstance(value, Mapping) else {"observation": value}


def _spec(space: spaces.Space) -> Spec:
    return Spec(preprocessing.get_obs_shape(space), space.dtype)


def _is_image(space: spaces.Space) -> bool:
    """Of any dtype if it has channels, since `VecNormalize` makes floats of them."""
    return len(space.shape or ()) >= (2 if space.dtype == np.uint8 else 3)


def _stacking(space: spaces.Space, stack_size: Any, axis: int | None) -> tuple[dict[str, int], int]:
    """The frames in each part of an observation, and the axis along which they are joined."""
    parts = _parts(space)
    given = stack_size if isinstance(stack_size, Mapping) else dict.fromkeys(parts, stack_size)
    if unknown := set(given) - set(parts):
        raise ValueError(f"stack_size names {unknown}, but an observation has {list(parts)}.")
    sizes = dict.fromkeys(parts, 1)
    if stack_size is not None:
        sizes |= {key: whole_number("stack_size", size) for key, size in given.items()}
    elif any(_is_image(part) and is_like_stacked_screens(_spec(part)) for part in parts.values()):
        warnings.warn(
            "The observations look like stacks of frames, and each frame would be stored several "
            "times. Give replay_buffer_kwargs their stack_size, or 1 if they are no stacks.",
            stacklevel=3,
        )
    stacked = [key for key, size in sizes.items() if size > 1]
    if axis is None:
        axis = 0 if any(_has_frames_first(parts[key], sizes[key]) for key in stacked) else -1
    elif not stacked:
        warnings.warn("stack_axis has no effect without a stack_size.", stacklevel=3)
    return sizes, axis


def _has_frames_first(space: spaces.Space, stack_size: int) -> bool:
    """`VecFrameStack` lengthens the last axis, or an image's channels. Gymnasium adds a first."""
    if preprocessing.is_image_space(space):
        return preprocessing.is_image_space_channels_first(space)
    shape = _spec(space).shape
    return len(shape) > 1 and shape[0] == stack_size
