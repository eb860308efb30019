"""What the formats share: options, limits, and moving rewards between the two alignments.

Most files give a row the reward that its action earned. A dataset gives it to the next row.
"""

import itertools
import math
import warnings
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from replay.checkpoint.errors import CheckpointMismatchError
from replay.offline import arrays
from replay.offline.episode import Episode
from replay.offline.shards import Suffixes
from replay.offline.table import Table
from replay.util import checks, forks

_BYTES_AT_ONCE = 1 << 20  # So that a block is still in the cache when it is moved.
_ROWS_WORTH_A_SLICE = 100


class UnfitError(CheckpointMismatchError):
    """A file is whole, but cannot become a dataset as it is, or without an argument."""


class Options(NamedTuple):
    """The arguments of `load_dataset`, and the class that it returns."""

    dataset_class: type[Table]
    max_bytes: int
    suffixes: Suffixes = None
    max_rows: int | None = None
    fields: Mapping[str, str | Sequence[str]] = {}
    episode_ends: Any = None
    discrete_action: bool | None = None
    channels_last: bool = False
    compress_image: bool = False

    def require_room(self, path: str, size: int) -> None:
        if size > self.max_bytes:
            raise UnfitError(
                f"{path} declares {size:,} bytes of data, and the limit is {self.max_bytes:,}. "
                "Raise max_bytes, or sample shards through FixedReplayBuffer."
            )

    def observation_names(self, path: str, present: Sequence[str]) -> list[str]:
        """Which parts of a dict or tuple observation to read."""
        chosen = self.fields.get("observation", present if len(present) == 1 else ())
        chosen = [chosen] if isinstance(chosen, str) else list(chosen)
        if not chosen or not set(chosen) <= set(present):
            raise UnfitError(
                f"The observations of {path} have the parts {list(present)}. Name one, or several "
                "to join into a vector: fields={'observation': ...}, or --field observation=..."
            )
        return chosen


def from_extra(module: str) -> ModuleType:
    return checks.from_extra(module, "offline")


def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
    """One array as it is, or several side by side as `[N, D]`."""
    if len(parts) == 1:
        return parts[0]
    return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)


def make_dataset(path: str, options: Options, *columns: Any, discrete: bool | None = None) -> Table:
    """A dataset of these columns, with grey frames `[H, W]` as `[1, H, W]`."""
    observations, actions, *rest = columns
    if options.channels_last and observations.ndim < 3:
        warnings.warn(f"channels_last: ignored. {path} holds no images.", stacklevel=2)
    if observations.ndim == 4 and observations.dtype == np.bool_:
        observations = observations.view(np.uint8)
    if observations.ndim == 3 and observations.dtype == np.uint8:
        observations = observations[:, None]
    elif observations.ndim == 4 and options.channels_last:
        observations = np.moveaxis(observations, -1, 1)
    if options.discrete_action is not None:
        discrete = options.discrete_action
    elif discrete is None:
        discrete = actions.dtype.kind != "f" and math.prod(actions.shape[1:]) == 1
    flat = actions.reshape(len(actions), -1) if actions.ndim > 2 else actions
    try:
        return options.dataset_class(observations, flat, *rest, discrete_action=discrete)  # type: ignore[misc]
    except ValueError as error:
        raise UnfitError(f"{path} cannot be a dataset: {error}") from None


class Placement:
    """Where a file's rows go in a dataset, if their rewards follow their actions.

    `ends` marks each episode's last row. One that is terminal, or any if `next_known`, is a step
    and is followed by a new final row. Otherwise it is the final row itself.
    """

    def __init__(self, terminals: np.ndarray, ends: np.ndarray, next_known: bool = False) -> None:
        self.lasts = lasts = np.flatnonzero(np.append(ends[:-1], True)[: len(ends)])
        self._extended = terminals[lasts] | next_known
        self._terminals = terminals[lasts] | (terminals[lasts - 1] & ~ends[lasts - 1] & (lasts > 0))
        self.finals = lasts + np.cumsum(self._extended)
        self.size = len(ends) + int(self._extended.sum())
        self.starts = np.append(0, self.finals + 1)[:-1]  # Of each episode, in the dataset.

    @forks.cached_property
    def targets(self) -> np.ndarray:
        """The place of each of the file's rows."""
        kept = np.ones(self.size, bool)
        kept[self.finals[self._extended]] = False
        return np.flatnonzero(kept)

    def column(self, rows: Any) -> np.ndarray:
        """The rows of an array, or of an HDF5 dataset, in their places. New rows are zeros."""
        out = np.zeros((self.size, *rows.shape[1:]), rows.dtype)
        step = max(1, _BYTES_AT_ONCE // max(1, out[:1].nbytes))
        gaps = self.lasts[self._extended] + 1  # A new row goes before each of these.
        for start in range(0, len(rows), step):
            block = rows[start : start + step]
            shift, later = np.searchsorted(gaps, [start + 1, start + len(block)]).tolist()
            if (later - shift) * _ROWS_WORTH_A_SLICE > len(block):
                put(out, self.targets[start : start + step], block)
                continue
            edges = [0, *(gaps[shift:later] - start).tolist(), len(block)]
            for offset, (low, high) in enumerate(itertools.pairwise(edges), start + shift):
                out[offset + low : offset + high] = block[low:high]
        return out

    def dataset(
        self,
        path: str,
        options: Options,
        observations: np.ndarray,
        actions: np.ndarray,
        rewards: np.ndarray,
        discrete: bool | None = None,
    ) -> Table:
        """From columns that are in their places already. It moves the rewards one row on."""
        if rewards.size != len(rewards):
            raise UnfitError(f"{path} has rewards of shape {rewards.shape[1:]}, not scalars.")
        earned = rewards.reshape(-1)
        trailing = earned[self.finals]
        arrivals = np.roll(earned, 1)
        arrivals[self.starts] = 0
        terminals, ends = np.zeros((2, self.size), bool)
        terminals[self.finals] = self._terminals
        ends[self.finals] = True
        columns = observations, actions, arrivals, terminals, ends
        dataset = make_dataset(path, options, *columns, discrete=discrete)
        dataset.trailing_rewards[:] = np.where(self._terminals, 0, trailing)
        return dataset


def put(out: np.ndarray, targets: np.ndarray, rows: np.ndarray) -> None:
    """`out[targets] = rows`, with each row as one item: for short rows that is much faster."""
    if rows.size:
        row = np.dtype((np.void, out[:1].nbytes))
        source = np.ascontiguousarray(rows, out.dtype).reshape(-1).view(row)
        out.reshape(-1).view(row)[targets] = source


class Steps(NamedTuple):
    """An episode's rows with the rewards that their actions earned."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminal: bool


def as_steps(dataset: Table) -> list[Steps]:
    """The inverse of `Placement`: the row after a terminal step is left out."""

    def steps(episode: Episode, trailing: np.float32) -> Steps:
        terminal = episode.terminal and len(episode) > 0
        rows = slice(-1 if terminal else None)
        rewards = np.append(episode.rewards[1:], trailing)
        return Steps(episode.observations[rows], episode.actions[rows], rewards[rows], terminal)

    return list(map(steps, dataset.episodes, dataset.trailing_rewards))


def without_grey_axis(observations: np.ndarray) -> np.ndarray:
    """Frames `[N, 1, H, W]` as the `[N, H, W]` that buffers and environments have."""
    grey = arrays.is_image(observations.shape[1:]) and observations.shape[1] == 1
    return observations[:, 0] if grey else observations
