"""A dataset: the rows of many episodes, in flat arrays."""

import functools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from replay.offline import arrays
from replay.offline.episode import Episode
from replay.offline.store import Rows, Store, draw_masks
from replay.util import forks

_BINS = 20
_BYTES_AT_ONCE = 1 << 22
_FEW_ROWS = 1000  # A float32 sum of this many is still good to about six digits.


class Table:
    """All of `MDPDataset` but `dump` and `load`, which need the formats that need this."""

    # What the file that it came from declared: the number of discrete actions, and Minari's spaces.
    _declared_actions = 0
    _declared_spaces: Any = None

    def __init__(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        terminals: Any,
        episode_terminals: Any = None,
        discrete_action: bool | None = None,
        create_mask: bool = False,
        mask_size: int = 1,
    ) -> None:
        self._take(observations, actions, rewards, terminals, episode_terminals, discrete_action)
        count = len(self.rewards)
        if create_mask:
            self._store.masks = draw_masks(count, mask_size)
        if len(self) == count:
            warnings.warn(
                f"The dataset has no transitions: each of its {count} episodes is a single row. A "
                "row's reward comes with its observation, so an episode of T steps needs T + 1.",
                stacklevel=2,
            )

    def _take(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        terminals: Any,
        episode_terminals: Any,
        discrete_action: bool | None,
    ) -> None:
        rows = Rows(
            arrays.as_observations(observations),
            arrays.as_actions(actions, discrete_action),
            arrays.as_rewards(rewards),
        )
        terminal = end = arrays.as_flags("terminals", terminals)
        if episode_terminals is not None:
            end = arrays.as_flags("episode_terminals", episode_terminals)
        arrays.require_same_length(**rows._asdict(), terminals=terminal, episode_terminals=end)
        if not len(end):
            raise ValueError("A dataset needs at least one row.")
        ends = np.flatnonzero(end | terminal) + 1
        self._open = not len(ends) or ends[-1] < len(end)
        ends = np.append(ends, len(end)) if self._open else ends
        self._store = Store(Rows(*map(arrays.pinned, rows)), ends, terminal[ends - 1])
        self.trailing_rewards = np.zeros(len(ends), np.float32)

    # These give views, so that a caller who reshapes one in place does not reshape the store's.

    @property
    def observations(self) -> np.ndarray:
        return self._store.rows.observations.view()

    @property
    def actions(self) -> np.ndarray:
        return self._store.rows.actions.view()

    @property
    def rewards(self) -> np.ndarray:
        return self._store.rows.rewards.view()

    @property
    def terminals(self) -> np.ndarray:
        return self._marks(self._store.ends[self._store.terminals])

    @property
    def episode_terminals(self) -> np.ndarray:
        return self._marks(self._store.ends[: -1 if self._open else None])

    def _marks(self, ends: np.ndarray) -> np.ndarray:
        marks = np.zeros(len(self.rewards), np.float32)
        marks[ends - 1] = 1
        return marks

    @forks.cached_property
    def episodes(self) -> list[Episode]:
        """Views of the rows, made on first use."""
        size = self.get_action_size()
        return [Episode._of(self._store, number, size) for number in range(len(self))]

    def build_episodes(self) -> None:
        """Makes `episodes` anew, without what was assigned to the old ones' transitions."""
        vars(self).pop("episodes", None)

    def size(self) -> int:
        """The number of episodes."""
        return len(self)

    def get_observation_shape(self) -> tuple[int, ...]:
        return self.observations.shape[1:]

    def get_action_size(self) -> int:
        """The dimensions of a continuous action, or the number of discrete ones.

        That is the largest action plus one, unless the dataset's file declared more.
        """
        if not self.is_action_discrete():
            return self.actions.shape[1]
        return max(int(self.actions.max()) + 1, self._declared_actions)

    @property
    def discrete_action(self) -> bool:
        """Another name for `is_action_discrete()`."""
        return self.is_action_discrete()

    def is_action_discrete(self) -> bool:
        return self.actions.ndim == 1

    def append(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        terminals: Any,
        episode_terminals: Any = None,
    ) -> None:
        """Adds rows. It copies the arrays, and episodes taken earlier keep the old ones."""
        given = observations, actions, rewards, terminals, episode_terminals
        # Without the constructor's warning: rows that continue an episode may come one by one.
        added = Table.__new__(Table)
        added._take(*given, self.is_action_discrete())
        self._join(added, self._open)

    def extend(self, dataset: "Table") -> None:
        """Adds another dataset's episodes."""
        self._join(dataset, False)

    def _join(self, other: "Table", continues: bool) -> None:
        old = self._store
        new = other._store
        for name, ours, theirs in zip(Rows._fields, old.rows, new.rows, strict=True):
            if ours.shape[1:] != theirs.shape[1:]:
                raise ValueError(
                    f"The dataset's {name} have shape {ours.shape[1:]}, and the new ones "
                    f"{theirs.shape[1:]}."
                )
        kept = slice(-1 if continues else None)
        joined = map(np.concatenate, zip(old.rows, new.rows, strict=True))
        store = Store(
            Rows(*map(arrays.pinned, joined)),
            np.append(old.ends[kept], new.ends + len(self.rewards)),
            np.append(old.terminals[kept], new.terminals),
        )
        if old.masks is not None:
            fresh = draw_masks(len(other.rewards), old.masks.shape[1])
            store.masks = np.concatenate([old.masks, fresh])
        self.trailing_rewards = np.append(self.trailing_rewards[kept], other.trailing_rewards)
        self._store = store
        self._open = other._open
        self._declared_actions = max(self._declared_actions, other._declared_actions)
        self._declared_spaces = self._declared_spaces or other._declared_spaces
        self.build_episodes()

    def compute_stats(self) -> dict[str, dict[str, Any]]:
        """`mean`, `std`, `min` and `max` of "return", "reward", "observation" and "action".

        All but the observations have a `histogram`. Discrete actions have nothing else.
        """
        action: dict[str, Any]
        if self.is_action_discrete():
            counts = np.bincount(self.actions, minlength=self.get_action_size())
            action = {"histogram": (counts, np.arange(len(counts)))}
        else:
            histograms = [_histogram(column) for column in self.actions.T]
            action = _statistics(self.actions) | {"histogram": histograms}
        scalars = {"return": self._returns().astype(np.float32), "reward": self.rewards}
        return {
            **{k: _statistics(v) | {"histogram": _histogram(v)} for k, v in scalars.items()},
            "observation": _statistics(self.observations),
            "action": action,
        }

    def _returns(self) -> np.ndarray:
        earned = self.rewards.astype(np.float64)
        earned[self._store.starts] = 0
        return np.add.reduceat(earned, self._store.starts)

    def __len__(self) -> int:
        return len(self._store.ends)

    def __getitem__(self, index: Any) -> Any:
        return self.episodes[index]

    def __iter__(self) -> Iterator[Episode]:
        return iter(self.episodes)


def _histogram(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # In float32, numpy refuses a range that is too narrow for so many distinct edges.
    edges = np.histogram_bin_edges([float(values.min()), float(values.max())], _BINS)
    return np.histogram(values, edges.astype(values.dtype))


def _statistics(rows: np.ndarray) -> dict[str, Any]:
    """`moments` in d3rlpy's dtypes: float32, except for the mean and std of images."""
    if len(rows) <= _FEW_ROWS and rows.nbytes <= _BYTES_AT_ONCE:  # Equal to d3rlpy's, to the bit.
        return {"mean": rows.mean(0), "std": rows.std(0), "min": rows.min(0), "max": rows.max(0)}
    found = moments([rows])
    if rows.dtype.kind != "f":
        return found
    return {name: value.astype(rows.dtype) for name, value in found.items()}


def moments(parts: list[np.ndarray]) -> dict[str, Any]:
    """Statistics over the rows of some arrays, element by element, in little memory."""
    blocks = [
        part[start : start + step]
        for part in parts
        for step in [max(1, _BYTES_AT_ONCE // max(1, part[:1].nbytes))]
        for start in range(0, len(part), step)
    ]
    if not blocks:
        raise ValueError("There are no rows to take statistics from.")
    count = sum(map(len, blocks))
    mean = sum(block.sum(0, np.float64) for block in blocks) / count
    return {
        "mean": mean,
        "std": np.sqrt(sum(np.square(block - mean).sum(0) for block in blocks) / count),
        "min": functools.reduce(np.minimum, (block.min(0) for block in blocks)),
        "max": functools.reduce(np.maximum, (block.max(0) for block in blocks)),
    }
