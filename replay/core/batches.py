"""From start slots to a batch, in two halves: planning it, and moving its bytes.

Small batches take a few microseconds, so all that can be is set up once, in a `Workspace`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from replay.core import trajectories
from replay.core.gather import Gather
from replay.core.helper import Helper
from replay.core.jit import prepared
from replay.core.moves import NO_ROW, Move
from replay.core.outputs import Outputs
from replay.core.recipes import FIRST, LAST, Recipe
from replay.core.ring import Ring
from replay.core.samplers import PrioritizedSampler, Sampler
from replay.core.windows import (
    LITERALLY,
    SKIPPING_UNDRAWABLE,
    WITHIN_EPISODES,
    Located,
    Window,
    Windows,
    arrange,
    window_setter,
)

_MOST_KEPT = 16
_MOST_BYTES_KEPT = 256 << 20
_MOST_BYTES_PREFETCHED = 512  # Of one column, for one sample.

_NO_WINDOW = 0, 0.0
_WAYS = WITHIN_EPISODES, LITERALLY, SKIPPING_UNDRAWABLE

Arrays = dict[str, np.ndarray]


class Batch:
    """A batch whose rows are chosen. Its stored values arrive when `fill` has run."""

    __slots__ = ("_helper", "_space", "arrays", "filled", "located", "lock", "window")

    def __init__(self, space: "Workspace", helper: Helper) -> None:
        self.arrays = space.outputs.views()
        self.located = space.located
        self.window = space.window
        self.filled = False
        self.lock: Any = None  # Only a batch that several threads may fill has one.
        self._space = space
        self._helper = helper

    @property
    def nbytes(self) -> int:
        """The bytes of its arrays."""
        return self._space.outputs.nbytes

    @property
    def frames(self) -> np.ndarray:
        """`[2, N, K]`: the slots that its states and next states are gathered from."""
        return self._space._stacks

    def fill(self) -> Arrays:
        """Moves the bytes, once, or waits while another thread does."""
        if self.lock is None or self.filled:
            return self._fill()
        with self.lock:
            return self._fill()

    def _fill(self) -> Arrays:
        if not self.filled:
            gather = self._space.gather
            if gather.most_parts > 1:
                self._helper.run(self._fill_part, gather.most_parts)
            else:
                gather.run()
            self.filled = True
        return self.arrays

    def _fill_part(self, part: int, parts: int) -> None:
        """A thread that holds this method holds the batch, so its arrays are not reused yet."""
        self._space.gather.run_part(part, parts)


class Planner:
    """Plans batches of one recipe and leading shape. The caller holds the engine's lock."""

    def __init__(
        self,
        ring: Ring,
        windows: Windows,
        sampler: Sampler,
        recipe: Recipe,
        leading: tuple[int, ...],
        helper: Helper,
    ) -> None:
        self._usual = windows.usual
        kind = _TrajectorySpace if recipe.trajectories else Workspace
        self._new_workspace = functools.partial(kind, ring, windows, sampler, recipe, leading)
        self._helper = helper
        self._kept: list[Workspace] = []

    def plan(self, slots: np.ndarray, literal: bool = False, window: Window | None = None) -> Batch:
        """The batch that starts at `slots`, which are flat and in range, or `NO_ROW`."""
        space = self._free_workspace(window or self._usual)
        space.locate(slots, LITERALLY if literal else WITHIN_EPISODES)
        return self._completed(space)

    def plan_drawable(self, slots: np.ndarray) -> Batch | None:
        """`plan`, or None if any of the slots cannot be drawn."""
        space = self._free_workspace(self._usual)
        return self._completed(space) if space.locate(slots, SKIPPING_UNDRAWABLE) else None

    def plan_trajectories(self, anchors: np.ndarray, burn_in: int, crosses: bool) -> Batch:
        """The batch of trajectories around these slots, if the recipe is for those."""
        space = self._free_workspace(self._usual)
        assert isinstance(space, _TrajectorySpace)
        space.walk(anchors, burn_in, crosses)
        return self._completed(space)

    def draw(self, window: Window) -> Batch | None:
        """A shortcut to the plan for `[B]` drawable slots: it checks them as it locates them.

        The batch is the one that drawing and then planning gives. On None, do that instead.
        """
        space = self._free_workspace(window)
        if not space.draw():
            return None
        space.complete()
        return Batch(space, self._helper)

    def recent(self) -> list[Located]:
        """What was worked out for the latest batches."""
        return [space.located for space in self._kept]

    def _completed(self, space: "Workspace") -> Batch:
        space.complete()
        return Batch(space, self._helper)

    def _free_workspace(self, window: Window) -> "Workspace":
        for space in self._kept:
            if space.outputs.is_free():
                break
        else:
            space = self._new_workspace()
            space.outputs.seal()
            room = min(_MOST_KEPT, _MOST_BYTES_KEPT // max(1, space.outputs.nbytes))
            self._kept = [space, *self._kept][:room]
        if space.window != window:
            space.window = _NO_WINDOW  # In case of an interrupt.
            space.set_window(*window)
            space.window = window
        return space


class Workspace:
    """The outputs of one batch, and a prepared kernel call for each step of filling them.

    The steps are `draw` or `locate`, then `complete`, and at any time after that `gather`.
    """

    def __init__(
        self,
        ring: Ring,
        windows: Windows,
        sampler: Sampler,
        recipe: Recipe,
        leading: tuple[int, ...],
    ) -> None:
        prioritized = sampler.priorities is not None
        fields = recipe.worked_out(ring.fields, leading, prioritized, ring.index_dtype)
        self.outputs = Outputs(fields + recipe.copied(ring.fields, leading))
        flat = {f.name: self.outputs.arrays[place].reshape(-1) for place, f in enumerate(fields)}
        self._prepare_locating(ring, windows, sampler, recipe, flat, math.prod(leading))
        self.window: Window = _NO_WINDOW
        self.set_window = window_setter(self.located)
        self._prepare_completing(ring, windows, sampler, recipe, flat)
        self._prepare_gathering(ring, recipe, self.outputs.arrays[len(fields) :])

    def draw(self) -> bool:
        """Locates the drawable slots of the sampler's first round. If too few, undoes the draw."""
        fractions, _, choose = self._first_round
        self._randomness.generator().random(out=fractions)
        if choose() and self._locate_first_round():
            return True
        self._randomness.take_back(len(fractions))
        return False

    def locate(self, slots: np.ndarray, way: int) -> bool:
        """Works out the stacks and windows of the given slots. False if it skipped any."""
        self._starts[...] = slots
        if self._mask is not None:
            np.not_equal(slots, NO_ROW, out=self._mask)
        return not self._locators or self._locators[way]()

    def complete(self) -> None:
        """Works out all else that is not copied from a column."""
        for name, sum_up in self._summers:
            if not sum_up():
                raise OverflowError(
                    f"An n-step sum of {name} does not fit its dtype. Store it in a wider one."
                )
        if self._wide_terminals is not None:
            self._wide_terminals[...] = self.located.terminals
        if self._arrange is not None:
            self._arrange()
        if self._weigh is not None:
            self._weigh()

    def _prepare_locating(
        self,
        ring: Ring,
        windows: Windows,
        sampler: Sampler,
        recipe: Recipe,
        flat: Arrays,
        size: int,
    ) -> None:
        only_rows = _is_only_rows(windows, recipe)
        planes = 3 if any(element.at == LAST for element in recipe.elements) else 2
        located = (
            windows.empty(1, size, 1)
            if only_rows
            else windows.empty(planes, size, windows.stack_size)
        )
        terminals = flat.get("terminal", located.terminals)
        is_narrow = terminals.dtype.char in "?bB"
        self._wide_terminals = None if is_narrow else terminals
        self.located = located._replace(  # The kernel writes straight into the batch.
            terminals=terminals.view(np.bool_) if is_narrow else located.terminals,
            discounts=flat.get("discount", located.discounts),
            keys=flat.get("keys", located.keys),
            indices=flat.get("indices", located.indices),
        )
        self._mask = flat.get("mask")
        self._randomness = sampler.randomness
        self._locators: list[Callable[[], bool]] = []
        if only_rows:  # The slots are the whole grid.
            self._starts = located.grids[0, :, 0]
            return
        self._first_round = sampler.first_round(size)
        self._starts = self._first_round.slots[:size]
        wanted = _small_spans(ring, windows, recipe)
        locator = functools.partial(windows.locator, out=self.located, wanted=wanted)
        self._locators = [locator(self._starts, way) for way in _WAYS]
        self._locate_first_round = locator(self._first_round.slots, SKIPPING_UNDRAWABLE)

    def _prepare_completing(
        self, ring: Ring, windows: Windows, sampler: Sampler, recipe: Recipe, flat: Arrays
    ) -> None:
        size = len(self._starts)
        self._summers = []
        for name, column in recipe.sums:
            sums = flat[name].reshape(size, -1)
            summer = windows.summer(ring.columns[column].rows, self.located, sums)
            self._summers.append((column, summer))
        self._stacks = self.located.grids
        self._arrange: Callable[[], Any] | None = None
        if recipe.repeat_first or recipe.newest_first:
            self._stacks = np.empty_like(self.located.grids)
            order = recipe.repeat_first, recipe.newest_first
            self._arrange = prepared(arrange, self.located.grids, *order, self._stacks)
        self._weigh: Callable[[], Any] | None = None
        if isinstance(sampler, PrioritizedSampler) and "weights" in flat:
            raw = flat.get("sampling_probabilities", np.empty(size, np.float32))
            self._weigh = sampler.weigher(self._starts, raw, flat["weights"])

    def _prepare_gathering(self, ring: Ring, recipe: Recipe, outs: list[np.ndarray]) -> None:
        self._columns = dict(ring.columns)  # The gather holds only their addresses.
        moves = []
        for element, out in zip(recipe.elements, outs, strict=True):
            field = ring.fields[element.column]
            grid = (self._stacks if element.stack else self.located.grids)[element.at]
            place = ring.columns[element.column].place()
            width = recipe.width_of(element, field)
            moves.append(Move(place, field, grid, element.stack or 1, out, width))
        self.gather = Gather(moves)


class _TrajectorySpace(Workspace):
    """A workspace whose first step is `walk`."""

    def walk(self, anchors: np.ndarray, burn_in: int, crosses: bool) -> None:
        """Works out the rows around each anchor."""
        self._starts[...] = anchors
        self._walk(burn_in, crosses)

    def _prepare_locating(
        self,
        ring: Ring,
        windows: Windows,
        sampler: Sampler,
        recipe: Recipe,
        flat: Arrays,
        size: int,
    ) -> None:
        self.located = windows.empty(2, size, windows.stack_size)
        self._wide_terminals = None
        self._starts = np.empty(len(self.outputs.arrays[0]), np.int64)
        marks = trajectories.Marks(
            self.located.grids, *(flat[name] for name in trajectories.Marks._fields[1:])
        )
        known = *windows.rows, ring.key_offsets
        self._walk = prepared(trajectories.locate, *known, self._starts, marks, later=(0, False))


def _is_only_rows(windows: Windows, recipe: Recipe) -> bool:
    """Whether a batch is no more than the rows in its start slots."""
    plain = recipe.bare and not recipe.sums and all(e.at == FIRST for e in recipe.elements)
    return plain and (recipe.only_rows or windows.stack_size == windows.horizon == 1)


def _small_spans(ring: Ring, windows: Windows, recipe: Recipe) -> np.ndarray:
    """What to prefetch while locating: small rows cost a cache miss each, and little more."""
    used = {column: [0, windows.horizon - 1] for _, column in recipe.sums}
    for element in recipe.elements:
        newest = 0 if element.at == FIRST else windows.horizon - (element.at == LAST)
        used.setdefault(element.column, []).extend((newest + 1 - (element.stack or 1), newest))
    spans = []
    for column, rows in used.items():
        place = ring.columns[column].place()
        size = ring.fields[column].nbytes
        length = (max(rows) + 1 - min(rows)) * size
        if not place.chunks and length <= _MOST_BYTES_PREFETCHED:
            spans.append((place.entries + min(rows) * size, size, length))
    return np.array(spans, np.int64).reshape(-1, 3)
