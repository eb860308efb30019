"""What a buffer stores and what its batches hold.

An observation, an action or an extra may be nested dicts and tuples of arrays. Each array has a
column of its own, named by its path, as in `observation.car.speed`.
"""

import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from replay.core.batches import Arrays
from replay.core.fields import Field, make_field
from replay.core.recipes import AFTER, FIRST, Element, Recipe
from replay.core.transitions import Part
from replay.util import nest
from replay.util.checks import one_of, whole_number


class ReplayElement(NamedTuple):
    """The name, shape and dtype of something that is stored or sampled."""

    name: str
    shape: Any
    type: Any


@dataclasses.dataclass(frozen=True)
class Spec:
    """The shape and dtype of one array. Unlike a named tuple, it is a leaf of a nest."""

    shape: Any
    dtype: Any
    choices: range | None = None  # The values that a discrete action may have.

    def with_shape(self, shape: tuple[Any, ...]) -> "Spec":
        """An array of the same dtype."""
        return Spec(shape, self.dtype)


class Stacking(NamedTuple):
    """How frames make a state."""

    size: Any = 1  # A number, or a nest of them that follows the observation's.
    first: bool = False  # The frames are joined along the first axis, or else the last.
    padding: str = "zero"
    stacked: bool = False  # Observations arrive as whole stacks.
    keeps_unit_axis: bool = False  # A stack of one frame has an axis too.


class Leaf(NamedTuple):
    """One array of an observation."""

    path: nest.Path
    given: Field  # As it is added.
    frame: Field  # As it is stored.
    stack: int | None  # None: a batch has no stack axis for it.
    joined: bool = False  # Frames lengthen an axis of theirs, and get none of their own.

    def element(self, name: str, at: int) -> Element:
        """This leaf of the state that a batch has under `name`."""
        return Element(dotted(name, self.path), self.frame.name, at, self.stack, self.joined)


def dotted(name: str, path: nest.Path) -> str:
    """The name of one array of a nest."""
    return ".".join((name, *map(str, path)))


class Schema:
    """Columns and batch elements.

    Args:
        observation: A nest of `Spec`s.
        values: A nest of `Spec`s for "action", "reward", and each further value of a step.
    """

    def __init__(self, observation: Any, values: Mapping[str, Any], stacking: Stacking) -> None:
        one_of("padding", stacking.padding, ("zero", "repeat"))
        if stacking.stacked and stacking.padding == "repeat":
            warnings.warn("padding has no effect: stacks arrive with their own.", stacklevel=3)
        self.stacking = stacking
        self.specs = {"observation": observation, **values}
        self.extras = [name for name in values if name not in ("action", "reward", "terminal")]
        self.leaves = _leaves(observation, stacking)
        self.stack_size = max(leaf.stack or 1 for leaf in self.leaves)
        if stacking.stacked and self.stack_size == 1:
            warnings.warn("stacked=True has no effect without a stack_size.", stacklevel=3)
        self.values = [field for name in values for _, field in _fields(name, values[name])]
        self.fields = [leaf.frame for leaf in self.leaves] + self.values
        require_distinct([field.name for field in self.fields])
        self.stored = {field.name: field for field in self.fields}
        self.recipe = self._recipe()
        self.trajectory_recipe = self._trajectory_recipe()
        in_batch = {"state": observation, "next_state": observation, **values}
        nested = {name: tree for name, tree in in_batch.items() if not isinstance(tree, Spec)}
        self._nests = {name: names_of(name, tree) for name, tree in nested.items()}
        self._first_leaves = {name: nest.flatten(names)[0] for name, names in self._nests.items()}
        self.nested = bool(nested)

    def _recipe(self) -> Recipe:
        copied = (
            Element(field.name, field.name) for field in self.values if field.name != "reward"
        )
        return Recipe(
            (*self.states(), *copied),
            sums=(("reward", "reward"),),
            terminal_dtype=np.dtype(np.bool_),
            stack_first=self.stacking.first,
            repeat_first=self.stacking.padding == "repeat" and self.stack_size > 1,
        )

    def _trajectory_recipe(self) -> Recipe:
        states = (leaf.element("state", FIRST) for leaf in self.leaves)
        # Nothing was done or earned on a final row, but an extra may have been written there.
        of_steps = (Element(c, c, AFTER) for n in ("action", "reward") for c in self.columns_of(n))
        extras = (Element(c, c) for name in self.extras for c in self.columns_of(name))
        elements = (*states, *of_steps, *extras)
        return self.recipe._replace(elements=elements, sums=(), with_slots=False, trajectories=True)

    def columns_of(self, name: str) -> list[str]:
        """The columns of one value of a step."""
        return nest.flatten(names_of(name, self.specs[name]))

    def nest_of(self, name: str, arrays: Mapping[str, Any]) -> Any:
        """One value of a step, from arrays that are named by their columns."""
        return nest.pack(self.specs[name], map(arrays.get, self.columns_of(name)))

    def join(self, leaf: Leaf, frames: np.ndarray) -> np.ndarray:
        """Frames `[N, K, *frame]` as a batch would hold their stacks."""
        shape = self.recipe.shape_of(leaf.element("", FIRST), leaf.frame)
        if leaf.stack and not self.stacking.first:
            frames = np.moveaxis(frames, 1, -2 if leaf.joined else -1)
        return frames.reshape(len(frames), *shape)

    def states(self) -> list[Element]:
        """The elements of `state` and `next_state`."""
        both = (("state", FIRST), ("next_state", AFTER))
        return [leaf.element(name, at) for name, at in both for leaf in self.leaves]

    def parts(self) -> list[Part]:
        """The observation's arrays as they arrive, for a `TransitionWriter`."""
        return [
            Part(leaf.given, leaf.stack, self.recipe.width_of(leaf.element("", FIRST), leaf.frame))
            if self.stacking.stacked and leaf.stack
            else Part(leaf.given, 1, leaf.given.nbytes)
            for leaf in self.leaves
        ]

    def assemble(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """A batch, with the arrays of each nest put back together."""
        if not self.nested:
            return arrays
        rest = dict(arrays)
        nests = {
            name: nest.map_structure(rest.pop, names)
            for name, names in self._nests.items()
            if self._first_leaves[name] in rest
        }
        return nests | rest

    def batch_specs(
        self, leading: tuple[int, ...], prioritized: bool, index: Any, recipe: Recipe | None = None
    ) -> dict[str, Any]:
        """A batch with a `Spec` in the place of each array. `index` is the dtype of a slot."""
        recipe = recipe or self.recipe
        fields = recipe.worked_out(self.stored, leading, prioritized, index)
        fields += recipe.copied(self.stored, leading)
        return self.assemble({name: Spec(shape, dtype) for name, shape, dtype in fields})

    def newest_states(self, arrays: Arrays) -> list[np.ndarray]:
        """A batch's states as the observations that were added: stacks, or else newest frames."""
        states = [arrays[dotted("state", leaf.path)] for leaf in self.leaves]
        if self.stacking.stacked:
            return states
        axis = 1 if self.stacking.first else -1
        pairs = zip(self.leaves, states, strict=True)
        return [state.take(-1, axis) if leaf.stack else state for leaf, state in pairs]


def specs_of(shape: Any, dtype: Any) -> Any:
    """A nest of `Spec`s, from a shape and a dtype, or from dicts of them."""
    shapes = dict(nest.paths(shape))
    if not shapes or not all(isinstance(key, str) for path in shapes for key in path):
        raise ValueError(f"A dict observation needs fields named by strings, got {shape!r}.")
    dtypes = _for_each_leaf("observation_dtype", dict(nest.paths(dtype)), list(shapes), None)
    specs = []
    for (path, leaf_shape), leaf_dtype in zip(shapes.items(), dtypes, strict=True):
        if leaf_dtype is None and isinstance(dtype, Mapping):
            raise ValueError(f"observation_dtype lacks a dtype for {dotted('observation', path)}.")
        specs.append((path, Spec(leaf_shape, leaf_dtype)))
    return nest.from_paths(specs)


def names_of(name: str, specs: Any) -> Any:
    """A nest with the name of each array in the place of its `Spec`."""
    return nest.pack(specs, (dotted(name, path) for path, _ in nest.with_paths(specs)))


def require_distinct(names: list[str]) -> None:
    """Raises if two stored elements have the same name."""
    if len(set(names)) < len(names):
        twice = max(names, key=names.count)
        raise ValueError(f"Two stored elements are named {twice!r}. Rename one.")


def _fields(name: str, specs: Any) -> list[tuple[nest.Path, Field]]:
    if not isinstance(name, str) or not name:
        raise TypeError(f"The name of a stored element must be a string, got {name!r}.")
    leaves = nest.with_paths(specs)
    if not leaves:
        raise ValueError(f"{name} must hold at least one array, got {specs!r}.")
    return [(path, make_field(dotted(name, path), s.shape, s.dtype)) for path, s in leaves]


def _leaves(observation: Any, stacking: Stacking) -> list[Leaf]:
    fields = _fields("observation", observation)
    sizes = _for_each_leaf(
        "stack_size", dict(nest.with_paths(stacking.size)), list(dict(fields)), 1
    )
    leaves = []
    for (path, field), size in zip(fields, sizes, strict=True):
        stack = whole_number("stack_size", size)
        if stack == 1 and (stacking.stacked or not stacking.keeps_unit_axis):
            leaves.append(Leaf(path, field, field, None))
        elif stacking.stacked:
            leaves.append(_leaf_of_stacks(path, field, stack, stacking.first))
        else:
            leaves.append(Leaf(path, field, field, stack))
    return leaves


def _leaf_of_stacks(path: nest.Path, given: Field, stack: int, first: bool) -> Leaf:
    """For example, `[4, 84, 84]` is 4 frames `[84, 84]`, and `[12, 84, 84]` 4 of `[3, 84, 84]`."""
    axis = 0 if first else -1
    shape = list(given.shape)
    if not shape or shape[axis] % stack:
        raise ValueError(
            f"With stacked=True, {given.name} must be {stack} frames joined along its "
            f"{'first' if first else 'last'} axis, but its shape is {given.shape}."
        )
    shape[axis] //= stack
    joined = shape[axis] != 1
    if not joined:
        del shape[axis]
    return Leaf(path, given, given._replace(shape=tuple(shape)), stack, joined)


def _for_each_leaf(
    name: str, given: dict[nest.Path, Any], paths: list[nest.Path], default: Any
) -> list[Any]:
    """A setting for each of an observation's paths. One for a branch holds for all below it."""
    for prefix in given:
        if not any(path[: len(prefix)] == prefix for path in paths):
            known = ", ".join(dotted("observation", path) for path in paths)
            raise ValueError(
                f"{name} names {'.'.join(map(str, prefix))!r}, which is not in {known}."
            )
    return [
        next((given[prefix] for prefix in given if path[: len(prefix)] == prefix), default)
        for path in paths
    ]
