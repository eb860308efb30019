"""Dopamine's rows and its tuple, described by `ReplayElement`s."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from replay.buffer.schema import ReplayElement, Schema, Spec, Stacking, require_distinct, specs_of
from replay.core.recipes import AFTER, Element, Recipe
from replay.util import nest

_NEWER_NAMES = ("discount", "mask", "weights", "keys")  # In `sample()`, and not in the tuple.


class RowSchema(Schema):
    """A schema whose rows have a `terminal` column, and whose batches hold Dopamine's tuple too."""

    def __init__(self, elements: Sequence[ReplayElement], stacking: Stacking) -> None:
        require_distinct([element[0] for element in elements])
        values = {name: Spec(shape, dtype) for name, shape, dtype in elements}
        given = values.pop("observation")
        plain = not isinstance(given.shape, Mapping)
        observation = specs_of(given.shape, given.dtype)
        super().__init__(observation, values, stacking._replace(keeps_unit_axis=plain))
        self.has_zero_padding = not stacking.stacked and stacking.padding == "zero"
        for name in ("reward", "terminal"):
            if (dtype := self.stored[name].dtype).kind in "SUMm":
                raise TypeError(f"{name}_dtype must be numeric, got {dtype}.")

    def _recipe(self) -> Recipe:
        elements = (
            *self.states(),
            Element("action", "action"),
            Element("next_action", "action", AFTER),
            Element("next_reward", "reward", AFTER),
            *(Element(name, name) for name in self.extras),
        )
        # Repeated frames need no arranging here, since the padding rows hold them.
        sums = (("reward", "reward"),)
        terminal = self.stored["terminal"].dtype
        return Recipe(elements, sums, terminal, self.stacking.first, with_slots=True)

    def warn_of_hidden_names(self) -> None:
        """Warns of extras that take the place of something that Dopamine's batches never had."""
        if hiding := [name for name in self.extras if name in _NEWER_NAMES]:
            warnings.warn(
                f"The extra {hiding[0]!r} takes the place of the batch's own {hiding[0]!r} in "
                "sample(). Rename it to get both.",
                stacklevel=2,
            )

    def state_shape(self, *leading: int) -> Any:
        """The shape of a state, or a dict of shapes."""
        shapes = (self.recipe.shape_of(leaf.element("", 0), leaf.frame) for leaf in self.leaves)
        return nest.pack(self.specs["observation"], (leading + shape for shape in shapes))

    def tuple_elements(
        self, count: int, extras: Sequence[str], prioritized: bool
    ) -> list[ReplayElement]:
        """What the tuple holds, with these extras. Dtypes are as they were declared."""

        def declared(name: str) -> tuple[Any, Any]:
            return (count, *self.specs[name].shape), self.specs[name].dtype

        observation = self.specs["observation"]
        dtypes = nest.pack(observation, (leaf.frame.dtype.type for leaf in self.leaves))
        state = self.state_shape(count), dtypes if self.nested else observation.dtype
        built_in = {"state": state, "action": declared("action"), "reward": declared("reward")}
        built_in |= {f"next_{name}": element for name, element in built_in.items()}
        built_in |= {"terminal": declared("terminal"), "indices": ((count,), np.int32)}
        elements = built_in | {name: declared(name) for name in extras}
        listed = [ReplayElement(name, *elements[name]) for name in (*built_in, *extras)]
        if prioritized:
            listed.append(ReplayElement("sampling_probabilities", (count,), np.float32))
        return listed
