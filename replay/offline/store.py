"""Whole episodes in flat arrays, laid under the engine without a copy.

A row holds the reward received on *arriving* at it, and each episode ends in a final row. The
engine wants the reward that an action earned, which is the same array seen one row later.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from replay.core.batches import Arrays
from replay.core.columns import Column, MemoryColumn
from replay.core.engine import Engine
from replay.core.episodes import flags_of_episodes
from replay.core.fields import Field
from replay.core.randomness import Randomness, make_generator
from replay.core.recipes import AFTER, FIRST, Element, Recipe
from replay.offline.arrays import is_image
from replay.util import forks
from replay.util.checks import whole_number

_MOST_ENGINES = 4


class Rows(NamedTuple):
    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray


class View(NamedTuple):
    """How transitions are seen in a batch."""

    n_frames: int = 1
    n_steps: int = 1
    gamma: float = 1.0
    padding: str = "repeat"
    stack_vectors: bool = False

    def checked(self) -> "View":
        if self.padding not in ("repeat", "zero"):
            raise ValueError(f"padding must be 'repeat' or 'zero', got {self.padding!r}.")
        if not 0 <= self.gamma <= 1:
            raise ValueError(f"gamma must be in [0, 1], got {self.gamma}.")
        sizes = whole_number("n_frames", self.n_frames), whole_number("n_steps", self.n_steps)
        return View(*sizes, float(self.gamma), self.padding, bool(self.stack_vectors))

    def frames(self, shape: tuple[int, ...]) -> int:
        return self.n_frames if self.stack_vectors or is_image(shape) else 1


class Store:
    """`ends` `[E]` is the row after each episode, and `terminals` `[E]` says how it ended.

    `arrivals` are the rows as the previous transition saw them. They differ from `rows` only for
    transitions that were built by hand.
    """

    def __init__(
        self, rows: Rows, ends: np.ndarray, terminals: np.ndarray, arrivals: Rows | None = None
    ) -> None:
        self.rows = rows
        self.arrivals = arrivals or rows
        self.ends = ends
        self.terminals = terminals
        self.starts = np.append(0, ends)[:-1]
        self.masks: np.ndarray | None = None  # [N, mask_size] of 0 and 1
        # The episodes in which a transition no longer says what its row does.
        self.edited: set[int] = set()
        self._engines: dict[tuple[int, int, float], Engine] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_engines": {}}

    @forks.cached_property
    def flags(self) -> np.ndarray:
        """The engine's flags for these rows."""
        return flags_of_episodes(self.ends, self.terminals, len(self.rows.rewards))

    def gather(self, slots: np.ndarray, view: View, reuse: bool = True) -> Arrays:
        """The fields of a mini-batch. Without `reuse`, no arrays are kept for the next one."""
        shape = self.rows.observations.shape[1:]
        frames = view.frames(shape)
        count = len(slots)
        engine = self._engine(frames, view.n_steps, view.gamma)
        recipe = _recipe(frames, view.padding == "repeat")
        with engine.lock:
            batch = engine.planner(recipe, (count,), reuse).plan(slots)
            lengths = batch.located.lengths.astype(np.float32)
        arrays = batch.fill()
        if frames > 1:
            shape = (frames * shape[0], *shape[1:]) if is_image(shape) else (frames, *shape)
        return {
            "observations": arrays["observations"].reshape(count, *shape),
            "actions": arrays["actions"],
            "rewards": arrays["rewards"][:, None],
            "next_observations": arrays["next_observations"].reshape(count, *shape),
            "next_actions": arrays["next_actions"],
            "next_rewards": arrays["next_rewards"][:, None],
            "terminals": arrays["terminal"][:, None],
            "n_steps": lengths[:, None],
        }

    def _engine(self, *window: Any) -> Engine:
        engine = self._engines.get(window)
        if engine is None:
            engine = self._new_engine(*window)
            self._engines = dict([*self._engines.items(), (window, engine)][-_MOST_ENGINES:])
        return engine

    def _new_engine(self, frames: int, n_steps: int, gamma: float) -> Engine:
        arrays = self.rows._asdict() | {
            "next_observations": self.arrivals.observations,
            "next_actions": self.arrivals.actions,
            "next_rewards": self.arrivals.rewards[1:],  # Only steps are read, never the last row.
        }
        fields = [Field(name, array.shape[1:], array.dtype) for name, array in arrays.items()]
        columns: dict[str, Column] = {name: MemoryColumn(a) for name, a in arrays.items()}
        window: dict[str, Any] = {"stack_size": frames, "horizon": n_steps, "gamma": gamma}
        engine = Engine(fields, len(self.rows.rewards), Randomness(0), columns=columns, **window)
        engine.episodes.fill(self.flags)
        return engine


@functools.cache
def _recipe(frames: int, repeat_first: bool) -> Recipe:
    elements = (
        Element("observations", "observations", FIRST, frames),
        Element("next_observations", "next_observations", AFTER, frames),
        Element("actions", "actions"),
        Element("next_actions", "next_actions", AFTER),
        Element("rewards", "rewards"),
    )
    sums = (("next_rewards", "next_rewards"),)
    return Recipe(elements, sums, np.dtype(np.float32), True, repeat_first and frames > 1)


def draw_masks(count: int, mask_size: int) -> np.ndarray:
    """Fair coins `[count, mask_size]`, which `np.random.seed` decides."""
    shape = count, whole_number("mask_size", mask_size)
    return make_generator(None).integers(2, size=shape, dtype=np.uint8)
