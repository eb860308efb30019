"""What a buffer stores and what its batches hold, given the elements that a user declared."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from replay.core.batches import AFTER, FIRST, Arrays, Element, Recipe
from replay.core.fields import Field, make_field
from replay.util import nest
from replay.util.checks import whole_number


class ReplayElement(NamedTuple):
    """The name, shape and dtype of something that is stored or sampled."""

    name: str
    shape: Any
    type: Any


class Leaf(NamedTuple):
    """One array of an observation. A plain observation has one leaf, whose path is empty."""

    path: nest.Path
    field: Field
    stack: int | None  # None: a batch has no stack axis for it.


def dotted(name: str, path: nest.Path) -> str:
    return ".".join((name, *path))


class Schema:
    """Columns and batch elements. Each leaf of a dict observation is a column of its own."""

    def __init__(
        self, elements: Sequence[ReplayElement], stack_size: Any, channels_first: bool
    ) -> None:
        names = [element[0] for element in elements]
        observation = elements[names.index("observation")]
        self.leaves = _leaves(observation[1], observation[2], stack_size)
        self.nested = bool(self.leaves[0].path)
        self.stack_size = max(leaf.stack or 1 for leaf in self.leaves)
        self.fields = [leaf.field for leaf in self.leaves]
        self.fields += [make_field(*element) for element in elements if element is not observation]
        self._check(names + [leaf.field.name for leaf in self.leaves if leaf.path])
        self.extras = [name for name in names if name not in _BUILT_IN]
        self.recipe = Recipe(
            self._elements(),
            (("reward", "reward"),),
            self.field("terminal").dtype,
            bool(channels_first),
        )

    def field(self, name: str) -> Field:
        return next(field for field in self.fields if field.name == name)

    def assemble(self, arrays: Arrays) -> dict[str, Any]:
        """A batch with its observation leaves put back into dicts."""
        if not self.nested:
            return arrays
        rest = dict(arrays)
        states = {
            name: nest.from_paths(
                (leaf.path, rest.pop(dotted(name, leaf.path))) for leaf in self.leaves
            )
            for name in ("state", "next_state")
        }
        return states | rest

    def state_shape(self, *leading: int) -> Any:
        """The shape of a state, or a dict of shapes."""
        shapes = (self.recipe.shape_of(leaf.field, leaf.stack) for leaf in self.leaves)
        return nest.from_paths(
            (leaf.path, leading + shape) for leaf, shape in zip(self.leaves, shapes, strict=True)
        )

    def state_dtype(self) -> Any:
        return nest.from_paths((leaf.path, leaf.field.dtype.type) for leaf in self.leaves)

    def _elements(self) -> tuple[Element, ...]:
        return (
            *(
                Element(dotted(name, leaf.path), leaf.field.name, at, leaf.stack)
                for name, at in (("state", FIRST), ("next_state", AFTER))
                for leaf in self.leaves
            ),
            Element("action", "action"),
            Element("next_action", "action", AFTER),
            Element("next_reward", "reward", AFTER),
            *(Element(name, name) for name in self.extras),
        )

    def _check(self, names: list[str]) -> None:
        for name in names:
            if not isinstance(name, str) or not name:
                raise TypeError(f"The name of a stored element must be a string, got {name!r}.")
            if names.count(name) > 1:
                raise ValueError(f"Two stored elements are named {name!r}. Rename one.")
        for name in ("reward", "terminal"):
            if self.field(name).dtype.kind in "SUMm":
                raise TypeError(f"{name}_dtype must be numeric, got {self.field(name).dtype}.")


_BUILT_IN = ("observation", "action", "reward", "terminal")


def _leaves(shape: Any, dtype: Any, stack_size: Any) -> list[Leaf]:
    shapes = dict(nest.paths(shape))
    if not shapes or not all(isinstance(key, str) for path in shapes for key in path):
        raise ValueError(f"A dict observation needs fields named by strings, got {shape!r}.")
    for setting, tree in (("observation_dtype", dtype), ("stack_size", stack_size)):
        for path, _ in nest.paths(tree):
            if not any(known[: len(path)] == path for known in shapes):
                raise ValueError(f"{setting} names {'.'.join(path)!r}, which is not in {shape}.")
    leaves = []
    for path, leaf_shape in shapes.items():
        name = dotted("observation", path)
        if (leaf_dtype := _setting(dtype, path)) is None and isinstance(dtype, Mapping):
            raise ValueError(f"observation_dtype lacks a dtype for {name}.")
        stack = whole_number("stack_size", _setting(stack_size, path, default=1))
        field = make_field(name, leaf_shape, leaf_dtype)
        leaves.append(Leaf(path, field, None if path and stack == 1 else stack))
    return leaves


def _setting(tree: Any, path: nest.Path, default: Any = None) -> Any:
    """A setting for one leaf: a value given for a whole branch holds for all that is below it."""
    for key in path:
        if isinstance(tree, Mapping):
            tree = tree.get(key, default)
    return tree
