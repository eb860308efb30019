"""From start slots to a batch, in two halves: planning it, and moving its bytes."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from replay.core.episodes import EPISODIC, LITERAL, SIFTED, Episodes, arrange, empty_windows
from replay.core.fields import Field
from replay.core.gather import NO_ROW, Gather, Move
from replay.core.helper import Helper
from replay.core.jit import prepared
from replay.core.outputs import Outputs
from replay.core.ring import Ring
from replay.core.samplers import PrioritizedSampler, Sampler

_MOST_KEPT = 16
_MOST_BYTES_KEPT = 256 << 20
_MOST_BYTES_PREFETCHED = 512  # Of one column, for one sample.
_WRITTEN_IN_PLACE = {"discount": "discounts", "keys": "keys", "indices": "indices"}
_BY_PRIORITY = ("sampling_probabilities", "weights")

FIRST, AFTER, LAST = range(3)

Arrays = dict[str, np.ndarray]


class Element(NamedTuple):
    """An array of a batch that is copied from a column."""

    name: str
    column: str
    at: int = FIRST  # The window's FIRST row, the row AFTER it, or its LAST row.
    stack: int | None = None  # Frames on an axis of their own; None for the bare row.


class Recipe(NamedTuple):
    """What a batch holds.

    Besides `elements` and `sums`, there are always `terminal`, `discount`, `indices` and
    `keys`; for `[B, T]` batches a `mask`; and with priorities `weights` and
    `sampling_probabilities`. An element of the same name takes their place.
    """

    elements: tuple[Element, ...]
    sums: tuple[tuple[str, str], ...]  # The name of each discounted sum, and its column.
    terminal_dtype: np.dtype = np.dtype(np.uint8)
    stack_first: bool = False  # The stack's axis comes before a frame's axes.
    # These two are for stacks of the full size.
    repeat_first: bool = False  # An episode's first frame stands in for those before it.
    newest_first: bool = False
    bare: bool = False  # Without `terminal`, `discount`, `indices` and `keys`.

    def fields(self, ring: Ring, leading: tuple[int, ...], prioritized: bool) -> list[Field]:
        """The arrays of a batch: those that are worked out, then the elements."""
        scalars: dict[str, Any] = {
            "terminal": self.terminal_dtype,
            "discount": np.float32,
            "keys": np.int64,
        }
        scalars["indices"] = ring.index_dtype
        if self.bare:
            scalars.clear()
        if len(leading) == 2:
            scalars["mask"] = np.bool_
        summed = ((name, ring.fields[column]) for name, column in self.sums)
        fields = [Field(name, leading + field.shape, field.dtype) for name, field in summed]
        fields += [Field(name, leading, np.dtype(dtype)) for name, dtype in scalars.items()]
        if prioritized:
            fields.append(Field("sampling_probabilities", leading, np.dtype(np.float32)))
            fields.append(Field("weights", leading[:1], np.dtype(np.float32)))
        for name, column, _, stack in self.elements:
            stored = ring.fields[column]
            fields.append(Field(name, leading + self.shape_of(stored, stack), stored.dtype))
        return fields

    def needs_only_slots(self, episodes: Episodes) -> bool:
        """Whether a batch is no more than the rows in its start slots."""
        plain = all(element.at == FIRST for element in self.elements)
        return (
            self.bare and plain and not self.sums and episodes.stack_size == episodes.horizon == 1
        )

    def shape_of(self, field: Field, stack: int | None) -> tuple[int, ...]:
        if stack is None:
            return field.shape
        return (stack, *field.shape) if self.stack_first else (*field.shape, stack)


class Batch:
    """A batch whose rows are chosen. Its stored values arrive when `fill` has run."""

    __slots__ = ("_helper", "_lock", "_space", "arrays", "filled", "windows")

    def __init__(self, arrays: Arrays, space: "_Workspace", helper: Helper | None) -> None:
        self.arrays, self.windows, self.filled = arrays, space.windows, False
        self._space, self._helper, self._lock = space, helper, threading.Lock()

    def fill(self) -> Arrays:
        """Moves the bytes, once. Any thread may call it, and waits while another one is at it."""
        with self._lock:
            if not self.filled:
                gather = self._space.gather
                if gather.halves and self._helper:
                    self._helper.run(self._fill_half)
                else:
                    gather.run()
                self.filled = True
        return self.arrays

    def _fill_half(self, half: int) -> None:
        """A method, so that the helper keeps the batch's memory in use if the caller is gone."""
        self._space.gather.halves[half]()


class Planner:
    """Plans batches of one recipe and leading shape. The caller holds the engine's lock."""

    def __init__(
        self,
        ring: Ring,
        episodes: Episodes,
        sampler: Sampler,
        recipe: Recipe,
        leading: tuple[int, ...],
        helper: Helper | None = None,
    ) -> None:
        self._parts, self._sampler, self._helper = (ring, episodes, recipe), sampler, helper
        self._fields = recipe.fields(ring, leading, sampler.priorities is not None)
        self._names = [field.name for field in self._fields]
        self._shape = (math.prod(leading),)
        self._kept: list[_Workspace] = []

    def plan(self, slots: np.ndarray, literal: bool = False) -> Batch:
        """The batch that starts at `slots`, which are flat and in range, or `NO_ROW`."""
        assert slots.shape == self._shape
        space = self._free_workspace()
        space.starts[...] = slots
        if space.locate:
            space.locate[LITERAL if literal else EPISODIC]()
        if space.mask is not None:
            np.not_equal(slots, NO_ROW, out=space.mask)
        return self._finish(space)

    def draw(self) -> Batch | None:
        """A shortcut to the plan for `[B]` sampleable slots: it checks them as it locates them.

        The batch is the one that drawing and then planning gives. On None, do that instead.
        """
        space = self._free_workspace()
        found = space.guesses.make(self._sampler.generator, space.locate[SIFTED])
        return self._finish(space) if found else None

    def _finish(self, space: "_Workspace") -> Batch:
        for step in space.then:
            step()
        views = map(np.ndarray.view, space.outputs.arrays)
        return Batch(dict(zip(self._names, views)), space, self._helper)  # noqa: B905 (slower)

    def _free_workspace(self) -> "_Workspace":
        for space in self._kept:
            if space.outputs.is_free():
                return space
        space = _Workspace(*self._parts, self._sampler, self._fields, *self._shape)
        space.outputs.seal()
        room = min(_MOST_KEPT, _MOST_BYTES_KEPT // max(1, space.outputs.nbytes))
        self._kept = [space, *self._kept][:room]
        return space


class _Workspace:
    """The outputs of one batch, with the grids and the kernels that fill them."""

    def __init__(
        self,
        ring: Ring,
        episodes: Episodes,
        recipe: Recipe,
        sampler: Sampler,
        fields: Sequence[Field],
        count: int,
    ) -> None:
        self.outputs = Outputs(fields)
        split = len(fields) - len(recipe.elements)
        flat = {
            field.name: a.reshape(-1)
            for field, a in zip(fields[:split], self.outputs.arrays, strict=False)
        }
        self.mask = flat.get("mask")
        planes = 3 if any(element.at == LAST for element in recipe.elements) else 2
        self.windows = empty_windows(planes, count, episodes.stack_size, ring.index_dtype)._replace(
            **{target: flat[name] for name, target in _WRITTEN_IN_PLACE.items() if name in flat}
        )
        self.then: list[Callable[[], Any]] = []  # What follows `locate`.
        if (terminals := flat.get("terminal")) is not None:
            if terminals.dtype.char in "?bB":
                self.windows = self.windows._replace(terminals=terminals.view(np.bool_))
            else:
                self.then.append(functools.partial(np.copyto, terminals, self.windows.terminals))
        for name, column in recipe.sums:
            rewards, out = ring.columns[column].rows, flat[name].reshape(count, -1)
            self.then.append(episodes.reward_summer(rewards, self.windows, out))
        self._stacks = grids = self.windows.grids
        if recipe.repeat_first or recipe.newest_first:
            self._stacks, order = np.empty_like(grids), (recipe.repeat_first, recipe.newest_first)
            self.then.append(prepared(arrange, grids, *order, self._stacks))
        self.starts, self.locate = grids[0, :, 0], {}
        if not recipe.needs_only_slots(episodes):
            self.guesses = sampler.guesses(count)
            self.starts = self.guesses.slots[:count]
            ways = {EPISODIC: self.starts, LITERAL: self.starts, SIFTED: self.guesses.slots}
            wanted = _small_spans(ring, episodes, recipe)
            self.locate = {
                way: episodes.locator(slots, way, self.windows, wanted)
                for way, slots in ways.items()
            }
        if isinstance(sampler, PrioritizedSampler):  # Its guesses suffice only if all of them do.
            self.then.append(sampler.describer(self.starts, *(flat[name] for name in _BY_PRIORITY)))
        self._columns = dict(ring.columns)  # The gather holds only their addresses.
        self.gather = Gather(self._moves(ring, recipe, self.outputs.arrays[split:]))

    def _moves(self, ring: Ring, recipe: Recipe, outs: list[np.ndarray]) -> list[Move]:
        return [
            Move(
                ring.columns[element.column].source(),
                ring.fields[element.column],
                (self._stacks if element.stack else self.windows.grids)[element.at],
                element.stack or 1,
                out,
                interleaved=not recipe.stack_first,
            )
            for element, out in zip(recipe.elements, outs, strict=True)
        ]


def _small_spans(ring: Ring, episodes: Episodes, recipe: Recipe) -> np.ndarray:
    """What `Episodes.locator` should prefetch: small rows cost a cache miss each, and no more."""
    used = {column: [0, episodes.horizon - 1] for _, column in recipe.sums}
    for _, column, at, stack in recipe.elements:
        newest = 0 if at == FIRST else episodes.horizon - (at == LAST)
        used.setdefault(column, []).extend((newest + 1 - (stack or 1), newest))
    spans = []
    for column, rows in used.items():
        source, size = ring.columns[column].source(), ring.fields[column].nbytes
        length = (max(rows) + 1 - min(rows)) * size
        if not source.chunks and length <= _MOST_BYTES_PREFETCHED:
            spans.append((source.rows + min(rows) * size, size, length))
    return np.array(spans, np.int64).reshape(-1, 3)
