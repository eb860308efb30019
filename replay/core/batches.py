"""From start slots to a batch, in two halves: planning it, and moving its bytes.

Small batches take a few microseconds, so all that can be is set up once, in a `Workspace`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from replay.core.gather import NO_ROW, Gather, Move
from replay.core.helper import Helper
from replay.core.jit import prepared
from replay.core.outputs import Outputs
from replay.core.recipes import FIRST, LAST, Recipe
from replay.core.ring import Ring
from replay.core.samplers import PrioritizedSampler, Sampler
from replay.core.windows import LITERALLY, SKIPPING_UNDRAWABLE, WITHIN_EPISODES, Windows, arrange

_MOST_KEPT = 16
_MOST_BYTES_KEPT = 256 << 20
_MOST_BYTES_PREFETCHED = 512  # Of one column, for one sample.

Arrays = dict[str, np.ndarray]


class Batch:
    """A batch whose rows are chosen. Its stored values arrive when `fill` has run."""

    __slots__ = ("_helper", "_space", "arrays", "filled", "located", "lock")

    def __init__(self, space: "Workspace", helper: Helper) -> None:
        self.arrays = space.outputs.views()
        self.located = space.located
        self.filled = False
        self.lock: Any = None  # Only a batch that several threads may fill has one.
        self._space = space
        self._helper = helper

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
        """A method, so that the helper keeps the batch's memory in use if the caller is gone."""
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
        self._new_workspace = functools.partial(Workspace, ring, windows, sampler, recipe, leading)
        self._helper = helper
        self._kept: list[Workspace] = []

    def plan(self, slots: np.ndarray, literal: bool = False) -> Batch:
        """The batch that starts at `slots`, which are flat and in range, or `NO_ROW`."""
        space = self._free_workspace()
        space.locate(slots, literal)
        space.complete()
        return Batch(space, self._helper)

    def draw(self) -> Batch | None:
        """A shortcut to the plan for `[B]` drawable slots: it checks them as it locates them.

        The batch is the one that drawing and then planning gives. On None, do that instead.
        """
        space = self._free_workspace()
        if not space.draw():
            return None
        space.complete()
        return Batch(space, self._helper)

    def _free_workspace(self) -> "Workspace":
        for space in self._kept:
            if space.outputs.is_free():
                return space
        space = self._new_workspace()
        space.outputs.seal()
        room = min(_MOST_KEPT, _MOST_BYTES_KEPT // max(1, space.outputs.nbytes))
        self._kept = [space, *self._kept][:room]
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
        self._prepare_completing(ring, windows, sampler, recipe, flat)
        self._prepare_gathering(ring, recipe, self.outputs.arrays[len(fields) :])

    def draw(self) -> bool:
        """Locates the drawable slots of the sampler's first round. Too few leave no trace."""
        fractions, _, choose = self._first_round
        self._randomness.generator().random(out=fractions)
        if choose() and self._locators[SKIPPING_UNDRAWABLE]():
            return True
        self._randomness.take_back(len(fractions))
        return False

    def locate(self, slots: np.ndarray, literal: bool) -> None:
        """Works out the stacks and windows of the given slots."""
        self._starts[...] = slots
        if self._locators:
            self._locators[LITERALLY if literal else WITHIN_EPISODES]()
        if self._mask is not None:
            np.not_equal(slots, NO_ROW, out=self._mask)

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
        located = windows.empty(3 if any(e.at == LAST for e in recipe.elements) else 2, size)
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
        if _is_only_rows(windows, recipe):  # The slots are the whole grid.
            self._starts = located.grids[0, :, 0]
            return
        self._first_round = sampler.first_round(size)
        self._starts = self._first_round.slots[:size]
        wanted = _small_spans(ring, windows, recipe)
        self._locators = [
            windows.locator(self._starts, WITHIN_EPISODES, self.located, wanted),
            windows.locator(self._starts, LITERALLY, self.located, wanted),
            windows.locator(self._first_round.slots, SKIPPING_UNDRAWABLE, self.located, wanted),
        ]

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
        if isinstance(sampler, PrioritizedSampler):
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


def _is_only_rows(windows: Windows, recipe: Recipe) -> bool:
    """Whether a batch is no more than the rows in its start slots."""
    plain = recipe.bare and not recipe.sums and all(e.at == FIRST for e in recipe.elements)
    return plain and windows.stack_size == windows.horizon == 1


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
