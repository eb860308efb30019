"""The spaces to write a dataset to Minari with, and its rows as values of those spaces."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from replay.offline.formats import common
from replay.offline.table import Table


class Declared(NamedTuple):
    """The spaces that a Minari dataset was read with. Joined parts of an observation have none."""

    observation: Any = None
    action: Any = None
    moved_channels: bool = False  # Whether reading turned `[H, W, C]` into `[C, H, W]`.


def spaces_for(dataset: Table) -> Declared:
    """The declared spaces where they still hold the rows, or else spaces that the rows suggest."""
    declared = dataset._declared_spaces or Declared()
    observations = with_declared_axes(dataset.observations, declared)
    if not _keeps("observations", declared.observation, observations):
        declared = Declared(_observation_space(dataset.observations), declared.action)
    if not _keeps("actions", declared.action, dataset.actions[_acted_rows(dataset)]):
        declared = declared._replace(action=_action_space(dataset))
    return declared


def with_declared_axes(observations: np.ndarray, declared: Declared) -> np.ndarray:
    """Images with their channels back where the file had them."""
    return np.moveaxis(observations, 1, -1) if declared.moved_channels else observations


def as_values(rows: np.ndarray, space: Any) -> np.ndarray:
    """Rows in the shape and dtype of a space."""
    rows = rows.reshape(len(rows), *space.shape)
    if space.dtype != np.float64:
        return rows.astype(space.dtype, copy=False)
    # Rounding to float32 may have taken a value that lay on a bound just beyond it.
    values = rows.astype(np.float64)
    with np.errstate(over="ignore"):
        for bound in _bounds(space):
            values = np.where(rows == bound.astype(np.float32), bound, values)
    return values


def _acted_rows(dataset: Table) -> np.ndarray:
    """All rows but each episode's last, whose action is a filler."""
    return np.flatnonzero(dataset.episode_terminals[:-1] == 0)


def _keeps(name: str, space: Any, rows: np.ndarray) -> bool:
    """Whether a space is to be written. Rows may have been added or edited since it was read."""
    if space is None:
        return False
    if space.dtype.kind == "f" or not len(rows):  # Many files overstep their own float bounds.
        return True
    rows = rows.reshape(len(rows), *space.shape)
    low, high = _bounds(space)
    whole = rows.dtype.kind != "f" or not (rows % 1).any()
    if whole and np.all(low <= rows.min(0)) and np.all(rows.max(0) <= high):
        return True
    warnings.warn(f"The {name} do not fit their declared {space}, so it is replaced.", stacklevel=5)
    return False


def _bounds(space: Any) -> tuple[Any, Any]:
    if isinstance(space, spaces.Box):
        return space.low, space.high
    if isinstance(space, spaces.MultiBinary):
        return 0, 1
    count = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return space.start, space.start + (count - 1)


def _observation_space(observations: np.ndarray) -> Any:
    shape = common.without_grey_axis(observations).shape[1:]
    low, high = (0, 255) if observations.dtype == np.uint8 else (-np.inf, np.inf)
    return spaces.Box(low, high, shape, observations.dtype)


def _action_space(dataset: Table) -> Any:
    if dataset.is_action_discrete():
        return spaces.Discrete(dataset.get_action_size())
    return spaces.Box(dataset.actions.min(0), dataset.actions.max(0))
