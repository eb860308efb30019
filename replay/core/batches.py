"""From start slots to a batch, in two halves: planning it, and moving its bytes."""

import math
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from replay.core.episodes import Episodes, Windows
from replay.core.fields import Field
from replay.core.gather import Gather, Move
from replay.core.outputs import Outputs
from replay.core.ring import Ring

_MOST_KEPT = 16
_MOST_BYTES_KEPT = 256 << 20
_KERNEL_DTYPES = frozenset(map(np.dtype, "?bhiqBHIQfdFD"))

Arrays = dict[str, np.ndarray]


class Element(NamedTuple):
    """An array of a batch that is copied from a column."""

    name: str
    column: str
    next: bool = False  # Read at the row after the window, instead of at its first.
    stack: int | None = None  # Frames on an axis of their own; None for the bare row.


class Recipe(NamedTuple):
    """What a batch holds.

    Besides `elements`, there are always `reward` (summed over the window), `terminal`, `discount`,
    `indices` and `keys`. An element of the same name takes their place.
    """

    elements: tuple[Element, ...]
    reward_column: str
    terminal_dtype: np.dtype
    stack_first: bool = False

    def fields(self, ring: Ring) -> list[Field]:
        """The arrays of a batch, without their leading axes."""
        index = np.dtype(np.int32 if ring.capacity < 2**31 else np.int64)
        return [
            ring.fields[self.reward_column]._replace(name="reward"),
            Field("terminal", (), self.terminal_dtype),
            Field("discount", (), np.dtype(np.float32)),
            Field("keys", (), np.dtype(np.int64)),
            Field("indices", (), index),
            *(
                Field(name, self.shape_of(ring.fields[column], stack), ring.fields[column].dtype)
                for name, column, _, stack in self.elements
            ),
        ]

    def shape_of(self, field: Field, stack: int | None) -> tuple[int, ...]:
        if stack is None:
            return field.shape
        return (stack, *field.shape) if self.stack_first else (*field.shape, stack)


class Batch:
    """A batch whose rows are chosen. Its stored values arrive when `fill` has run."""

    def __init__(self, arrays: Arrays, windows: Windows, gather: Callable[[], None]) -> None:
        self.arrays = arrays
        self.windows = windows
        self._gather: Callable[[], None] | None = gather
        self._lock = threading.Lock()

    @property
    def filled(self) -> bool:
        return self._gather is None

    def fill(self) -> Arrays:
        """Moves the bytes, once. Any thread may call it, and waits while another one is at it."""
        with self._lock:
            if self._gather is not None:
                self._gather()
                self._gather = None
        return self.arrays


class Planner:
    """Plans batches of one recipe and leading shape. The caller holds the engine's lock."""

    def __init__(
        self,
        ring: Ring,
        episodes: Episodes,
        recipe: Recipe,
        leading: tuple[int, ...],
        blanks: Sequence[Field] = (),
    ) -> None:
        """`blanks` are further arrays, with their whole shapes, that the caller will fill."""
        self._ring, self._episodes, self._recipe = ring, episodes, recipe
        self._count = math.prod(leading)
        fields = [field._replace(shape=leading + field.shape) for field in recipe.fields(ring)]
        self._fields = [*fields, *blanks]
        self._names = [field.name for field in self._fields]
        self._kept: list[_Workspace] = []
        rewards = ring.columns[recipe.reward_column].rows
        in_place = isinstance(rewards, np.ndarray) and rewards.dtype in _KERNEL_DTYPES
        self._rewards = rewards.reshape(len(rewards), -1) if in_place else None

    def plan(self, slots: np.ndarray, literal: bool = False) -> Batch:
        space = self._workspace()
        self._episodes.locate(slots, space.windows, literal)
        if space.terminals is not space.windows.terminals:
            space.terminals[:] = space.windows.terminals
        if self._rewards is not None:
            self._episodes.sum_rewards(self._rewards, space.windows, space.rewards)
        else:
            rewards = self._ring.columns[self._recipe.reward_column].rows
            self._episodes.sum_copied_rewards(rewards, space.windows, space.rewards)
        views = dict(zip(self._names, map(np.ndarray.view, space.outputs.arrays), strict=True))
        return Batch(views, space.windows, space.fill)

    def _workspace(self) -> "_Workspace":
        for space in self._kept:
            if space.outputs.is_free():
                return space
        space = _Workspace(self._ring, self._recipe, self._fields, self._count, self._episodes)
        room = min(_MOST_KEPT, _MOST_BYTES_KEPT // max(1, space.outputs.nbytes))
        self._kept = [space, *self._kept][:room]
        return space


class _Workspace:
    """The outputs of one batch, with the grids and the moves that fill them."""

    def __init__(
        self, ring: Ring, recipe: Recipe, fields: Sequence[Field], count: int, episodes: Episodes
    ) -> None:
        self.outputs = Outputs(fields)
        rewards, terminals, discounts, keys, indices, *copied = self.outputs.arrays
        self.rewards = rewards.reshape(count, -1)
        self.terminals = flags = terminals.reshape(-1)
        if terminals.dtype.char in "?bB":
            self.terminals = flags = flags.view(np.bool_)
        else:
            flags = np.empty(count, np.bool_)
        grids = np.empty((2, count, episodes.stack_size), np.int64)
        flat = (array.reshape(-1) for array in (discounts, keys, indices))
        self.windows = Windows(grids, np.empty(count, np.int64), flags, *flat)
        self._columns = dict(ring.columns)  # The gather holds only their addresses.
        self._gather = Gather(
            [
                Move(
                    ring.columns[element.column].source(),
                    ring.fields[element.column],
                    grids[int(element.next)],
                    element.stack or 1,
                    out,
                    interleaved=not recipe.stack_first,
                )
                for element, out in zip(recipe.elements, copied, strict=False)
            ]
        )
        self.outputs.seal()

    def fill(self) -> None:
        self._gather.run()
