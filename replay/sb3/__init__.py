"""Replay buffers for Stable-Baselines3's off-policy algorithms. They need the `sb3` extra."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from replay.buffer.environments import is_like_stacked_screens
from replay.buffer.hindsight import Hindsight
from replay.core.fields import Field, as_array, make_field
from replay.sb3.history import WHOLE, History, Layout, Parts
from replay.util.checks import from_extra, not_negative, one_of, whole_number
from replay.util.paths import Location

from_extra("stable_baselines3", "sb3")
import torch  # noqa: E402
from stable_baselines3 import her  # noqa: E402
from stable_baselines3.common import buffers, preprocessing, type_aliases, utils  # noqa: E402

__all__ = ["HerReplayBuffer", "ReplayBuffer"]

_ARRAYS = ("observations", "next_observations", "actions", "rewards", "timeouts")
_TIME_LIMIT = "TimeLimit.truncated"
_PICKLE_VERSION = 2
_STRATEGIES = {strategy.name.lower(): strategy for strategy in her.GoalSelectionStrategy}


class ReplayBuffer(buffers.ReplayBuffer):
    """Pass it as `replay_buffer_class`. It stores each frame once, and compresses images.

    Stable-Baselines3 gives the first six arguments, and `replay_buffer_kwargs` the others. With
    the same seed, it gives the same batches as their own buffer.

    Args:
        buffer_size: Transitions of all environments together.
        optimize_memory_usage: Each observation is stored once either way.
        handle_timeout_termination: If False, a time limit counts as a terminal.
        n_steps: The n of n-step returns. The model does not pass on its own.
        gamma: The model's discount, which n-step returns need.
        stack_size: The frames in an observation; for a Dict, one number or a number by key.
        stack_axis: The axis along which they are joined. By default, the steps show it.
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
        self._start(stack_size, stack_axis, storage, storage_dir)
        if stack_axis is not None and not self._axes:
            raise ValueError("stack_axis needs a stack_size above 1. Leave it out.")

    def _start(self, stack_size: Any, stack_axis: Any, storage: Any, storage_dir: Any) -> None:
        layout = self._layout(stack_size, storage, storage_dir)
        # For each stack, the axes along which every step so far slides. The first is in use.
        self._axes = {
            key: _possible_axes(layout.parts[key], size, stack_axis)
            for key, size in layout.stack_sizes.items()
        }
        self._history = History(layout, self.buffer_size, self.n_envs, _firsts(self._axes))

    def _layout(self, stack_size: Any, storage: str | None, storage_dir: Any) -> Layout:
        space: Any = self.observation_space
        is_dict = isinstance(space, spaces.Dict)
        parts = {
            key: make_field(key, preprocessing.get_obs_shape(part), part.dtype)
            for key, part in (space.items() if is_dict else [(WHOLE, space)])
        }
        action_dtype = self._maybe_cast_dtype(self.action_space.dtype)
        action = make_field("action", (self.action_dim,), action_dtype)
        if storage is None:
            storage = "compressed" if any(map(_is_image, parts.values())) else "memory"
        where = {"storage": storage, "storage_dir": storage_dir}
        return Layout(parts, is_dict, action, _stack_sizes(parts, stack_size), {}, where)

    @property
    def pos(self) -> int:
        """Where the next transition goes."""
        return self._history.added % self.buffer_size

    @property
    def full(self) -> bool:
        """Whether each new transition takes the place of the oldest."""
        return self._history.added >= self.buffer_size

    @property
    def nbytes(self) -> int:
        """The bytes that the buffer takes; all of its capacity, unless it is compressed."""
        return self._history.nbytes

    @property
    def dones(self) -> "_EpisodeEnds":
        """Only for `learn`, which marks the newest transition before it resets the environments."""
        return _EpisodeEnds(self._history)

    def __getattr__(self, name: str) -> Any:
        hint = ": it keeps no such array, so use sample()" if name in _ARRAYS else ""
        raise AttributeError(f"replay.sb3.{type(self).__name__} has no attribute {name!r}{hint}.")

    def reset(self) -> None:
        """Forgets every transition, and frees their memory."""
        old = self._history
        self._history = History(old.layout, old.size, old.n_envs, old.axes)
        old.memory.close()

    # Adding.

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Stores one transition of each environment. `infos` is a list, or Gymnasium's dict."""
        self._add(obs, next_obs, action, reward, done, infos, {})

    def _add(
        self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any, extras: Any
    ) -> None:
        ends = self._ends(done, infos)
        now = self._parts(obs)
        after = self._parts(next_obs)
        actions = as_array("action", action).reshape(self.n_envs, self.action_dim)
        rewards = as_array("reward", reward).reshape(self.n_envs)
        if self._axes:
            self._find_axes(now, after)
        self._history.add(now, actions, rewards, after, ends, extras)

    def _ends(self, done: Any, infos: Any) -> tuple[np.ndarray, np.ndarray]:
        """`terminated` and `truncated`."""
        ended = as_array("done", done).astype(bool).ravel()
        if len(ended) != self.n_envs:
            raise ValueError(
                f"This replay buffer was made for {self.n_envs} environments, but the step is of "
                f"{len(ended)}."
            )
        if not np.count_nonzero(ended):
            return ended, ended
        at_limit: Any = False
        if self.handle_timeout_termination and isinstance(infos, Mapping):
            at_limit = infos.get(_TIME_LIMIT, False)
        elif self.handle_timeout_termination:
            at_limit = [info.get(_TIME_LIMIT, False) for info in infos]
        truncated = np.logical_and(ended, at_limit)
        return ended & ~truncated, truncated

    def _parts(self, given: Any) -> Parts:
        """Stable-Baselines3 lets axes of length 1 be left out."""
        history = self._history
        fields = history.layout.parts
        if history.layout.is_dict and not (
            isinstance(given, Mapping) and set(given) == set(fields)
        ):
            raise ValueError(f"An observation must be of {self.observation_space}, got {given!r}.")
        parts = {}
        for key, value in history.parts_of(given).items():
            part = as_array(key, value)
            shape = (self.n_envs, *fields[key].shape)
            if part.shape != shape and part.squeeze().shape != tuple(n for n in shape if n != 1):
                raise ValueError(f"The observation's {key} must be {shape}, got {part.shape}.")
            parts[key] = part.reshape(shape)
        return parts

    def _find_axes(self, now: Parts, after: Parts) -> None:
        """Rules out the axes along which these stacks do not slide, unless that leaves none."""
        history = self._history
        for key, axes in self._axes.items():
            if len(axes) > 1:
                slides = np.array([history.slides(key, axis, now, after) for axis in axes])
                telling = slides[:, slides.any(axis=0)]  # Misfits slide along no axis.
                left = [axis for axis, fits in zip(axes, telling, strict=True) if fits.all()]
                self._axes[key] = left or axes
        if _firsts(self._axes) != history.axes:
            self._history = history.restacked(_firsts(self._axes))
            history.memory.close()

    # Sampling.

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """A batch of tensors on `device`. A `VecNormalize` as `env` normalizes it."""
        if not (held := len(self._history)):
            raise RuntimeError("Cannot sample a batch: the replay buffer is empty.")
        return self._get_samples(np.random.randint(0, held, batch_size), env)

    def _get_samples(self, batch_inds: np.ndarray, env: Any = None) -> Any:
        """The transitions at these positions, each of a random environment."""
        history = self._history
        places = batch_inds
        if self.n_envs > 1:
            places = batch_inds * self.n_envs + np.random.randint(0, self.n_envs, len(batch_inds))
        horizon = min(self.n_steps, self.buffer_size)
        gamma = 1.0 if self.gamma is None else self.gamma
        batch = history.read(places, history.memory, horizon, gamma)
        if env is None:
            return self._samples(batch, batch["reward"], env)
        # `VecNormalize` clips each reward, so it cannot be given their sum.
        rewards = self._normalize_reward(history.rewards(places, horizon), env)  # [B, n]
        return self._samples(batch, rewards @ gamma ** np.arange(horizon, dtype=np.float32), env)

    def _samples(self, batch: dict[str, Any], rewards: np.ndarray, env: Any) -> Any:
        is_dict = self._history.layout.is_dict
        kind = type_aliases.DictReplayBufferSamples if is_dict else type_aliases.ReplayBufferSamples
        return kind(
            self._tensors(self._normalize_obs(batch["state"], env)),
            self._tensors(batch["action"]),
            self._tensors(self._normalize_obs(batch["next_state"], env)),
            self._tensors(batch["terminal"][:, None].astype(np.float32)),
            self._tensors(rewards[:, None]),
            # Without discounts the model uses its own gamma.
            None if self.gamma is None else self._tensors(batch["discount"][:, None]),
        )

    def _tensors(self, arrays: Any) -> Any:
        """A batch's arrays are its own, so on the CPU they need no copy."""
        if isinstance(arrays, dict):
            return {key: self._tensors(array) for key, array in arrays.items()}
        return torch.from_numpy(arrays).to(self.device)

    # Pickling, which is how `save_replay_buffer` works.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_version": _PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        version = state.pop("_version", 1)
        if version > _PICKLE_VERSION:
            raise ValueError("A later release saved this replay buffer. Upgrade staged-replay.")
        self.__dict__.update(state)
        if version == 1:  # It held the rows itself.
            names = "_stack_sizes", "_stack_axis", "_storage", "_storage_dir", "_memory", "_added"
            *settings, memory, added = map(self.__dict__.pop, names)
            with warnings.catch_warnings(action="ignore"):  # All were given once.
                self._start(*settings)
            self._history.take_over(memory, added)


class HerReplayBuffer(ReplayBuffer, her.HerReplayBuffer):
    """Takes the place of Stable-Baselines3's class of this name, with its arguments.

    Like that, it draws from finished episodes, and keeps each transition's `done` for any goal.
    `settings` are `ReplayBuffer`'s for stacks and storage.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space,
        env: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: Any = "future",
        copy_info_dict: bool = False,
        **settings: Any,
    ) -> None:
        if "n_steps" in settings or "gamma" in settings:
            raise TypeError("HerReplayBuffer has no n-step returns, and takes no n_steps or gamma.")
        strategy = goal_selection_strategy
        if not isinstance(strategy, her.GoalSelectionStrategy):
            one_of("goal_selection_strategy", str(strategy).lower(), _STRATEGIES)
            strategy = _STRATEGIES[strategy.lower()]
        self.env = env
        self.goal_selection_strategy = strategy
        self.n_sampled_goal = n_sampled_goal
        self.her_ratio = 1 - 1 / (not_negative("n_sampled_goal", n_sampled_goal) + 1)
        self.copy_info_dict = copy_info_dict
        options = device, n_envs, optimize_memory_usage, handle_timeout_termination
        super().__init__(buffer_size, observation_space, action_space, *options, **settings)
        self._infos: dict[int, Any] = {}  # By place.
        self._unfinished = np.zeros(self.n_envs, np.int64)  # The steps of each open episode.
        self._kept: tuple[Any, Hindsight] | None = None
        self._hindsight()  # Refuses observations without goals.

    def _layout(self, stack_size: Any, storage: str | None, storage_dir: Any) -> Layout:
        layout = super()._layout(stack_size, storage, storage_dir)
        for key in "achieved_goal", "desired_goal":  # `compute_reward` gets their whole stacks.
            layout.stack_sizes.pop(key, None)
        return layout._replace(extras={"place": 0} if self.copy_info_dict else {})

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        """Stores one transition of each environment."""
        extras = {}
        if self.copy_info_dict:
            extras["place"] = self.pos * self.n_envs + np.arange(self.n_envs)
            kept = {place: infos[env] for env, place in enumerate(extras["place"].tolist())}
        self._add(obs, next_obs, action, reward, done, infos, extras)
        if self.copy_info_dict:
            self._infos |= kept
        self._unfinished = np.where(as_array("done", done).ravel(), 0, self._unfinished + 1)

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """A batch in which each transition has a new goal with the chance `her_ratio`."""
        history = self._history
        stops = np.maximum(len(history) - self._unfinished, 0).cumsum()
        if not stops[-1]:
            raise RuntimeError(
                "Unable to sample before the end of the first episode. Set learning_starts to more "
                "than an episode's steps, times the number of environments."
            )
        choices = np.random.randint(0, stops[-1], batch_size)
        envs = stops.searchsorted(choices, "right")
        positions = (history.added - self._unfinished - stops)[envs] + choices
        places = positions % history.size * self.n_envs + envs
        # The model seeds numpy's global state, so the choice of goals follows that.
        history.memory.engine.randomness.jump_to(np.random.random())
        batch = history.read(places, self._hindsight())
        return self._samples(batch, self._normalize_reward(batch["reward"], env), env)

    def _hindsight(self) -> Hindsight:
        """Built anew when the rows have moved, or a setting was assigned."""
        memory = self._history.memory
        settings = memory, self.goal_selection_strategy, self.her_ratio
        if self._kept is None or self._kept[0] != settings:
            strategy = self.goal_selection_strategy.name.lower()
            view = Hindsight(memory, self._compute_reward, strategy, self.her_ratio, "stored")
            self._kept = settings, view
        return self._kept[1]

    def _compute_reward(self, achieved: np.ndarray, desired: np.ndarray, extras: Any) -> Any:
        if self.env is None:
            raise RuntimeError("A loaded HerReplayBuffer needs set_env(env), to compute rewards.")
        infos: Any
        if self.copy_info_dict:
            infos = copy.deepcopy(np.array([self._infos[at] for at in extras["place"].tolist()]))
        else:
            infos = [{} for _ in range(len(achieved))]
        return self.env.env_method("compute_reward", achieved, desired, infos, indices=[0])[0]

    def truncate_last_trajectory(self) -> None:
        """Ends the open episodes as a time limit would. `load_replay_buffer` calls it."""
        self._history.end_episodes()
        self._unfinished[:] = 0

    def reset(self) -> None:
        """Forgets every transition, and frees their memory."""
        super().reset()
        self._infos = {}
        self._unfinished[:] = 0
        self._kept = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"env": None, "_kept": None}


class _EpisodeEnds:
    """Takes the one assignment to `dones` that `learn` makes, with `optimize_memory_usage`."""

    def __init__(self, history: History) -> None:
        self._history = history

    def __setitem__(self, position: Any, done: Any) -> None:
        newest = (self._history.added - 1) % self._history.size
        if done is not True or not np.array_equal(position, newest):
            raise ValueError("Only the newest transition can be changed, and only to done=True.")
        self._history.end_episodes()


def _is_image(part: Field) -> bool:
    """Of any dtype if it has channels, since `VecNormalize` makes floats of them."""
    return len(part.shape) >= (2 if part.dtype == np.uint8 else 3)


def _stack_sizes(parts: dict[str, Field], stack_size: Any) -> dict[str, int]:
    """The frames in each part of an observation that has several."""
    if stack_size is None:
        if any(_is_image(part) and is_like_stacked_screens(part.shape) for part in parts.values()):
            warnings.warn(
                "The observations look like stacks of frames, and each frame would be stored "
                "several times. Give replay_buffer_kwargs their stack_size, or 1 if they are no "
                "stacks.",
                stacklevel=5,
            )
        return {}
    given = stack_size if isinstance(stack_size, Mapping) else dict.fromkeys(parts, stack_size)
    if unknown := set(given) - set(parts):
        raise ValueError(f"stack_size names {unknown}, but an observation has {list(parts)}.")
    sizes = {key: whole_number("stack_size", size) for key, size in given.items()}
    return {key: size for key, size in sizes.items() if size > 1}


def _possible_axes(part: Field, size: int, given: int | None) -> list[int]:
    """The axes along which a part could be so many frames."""
    rank = len(part.shape)
    axes = range(rank) if given is None else [whole_number("stack_axis", given, -rank, rank - 1)]
    possible = [axis % rank for axis in axes if part.shape[axis] % size == 0]
    if not possible:
        raise ValueError(
            f"{part.name} must be {size} frames joined along "
            f"{'an axis' if given is None else f'axis {given}'}, but its shape is {part.shape}."
        )
    return possible


def _firsts(axes: dict[str, list[int]]) -> dict[str, int]:
    return {key: possible[0] for key, possible in axes.items()}
