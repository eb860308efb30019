"""Writing priorities, rewards and extras back to the rows that keys name."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replay.buffer.reading import Reader
from replay.core.fields import convert
from replay.util import nest

_FIXED = ("observation", "action", "terminal")


class Updates:
    """Skips the rows that are gone, and counts them. The caller holds the engine's lock."""

    def __init__(self, reader: Reader) -> None:
        self.dropped = 0
        self._reader = reader
        self._engine = reader.engine

    def of_priorities(self, keys: Any, priorities: Any) -> tuple[np.ndarray, np.ndarray]:
        """The slots of those keys whose rows are there, with their checked priorities."""
        assert self._engine.priorities is not None
        keys = self._reader.keys(keys)
        values = self._engine.priorities.check_many(priorities, keys.shape)
        slots, (values,) = self._held(keys, [values])
        return slots, values

    def write(self, keys: Any, values: Mapping[str, Any]) -> None:
        """Rewrites rewards or extras."""
        keys = self._reader.keys(keys)
        columns = self._checked(keys.shape, values)
        slots, rows = self._held(keys, list(columns.values()))
        self._engine.rewrite(slots, dict(zip(columns, rows, strict=True)))

    def _checked(self, shape: tuple[int, ...], values: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The values for keys of this shape, by column, each as `[N, ...]`."""
        schema = self._reader.schema
        known = [name for name in schema.specs if name not in _FIXED]
        if not values or not set(values) <= set(known):
            raise ValueError(
                f"update can rewrite the fields {known}, but was given {list(values)}."
            )
        columns = {}
        for name, value in values.items():
            leaves = nest.flatten_like(schema.specs[name], value, (name,))
            for column, leaf in zip(schema.columns_of(name), leaves, strict=True):
                field = schema.stored[column]
                array = convert(field, leaf, shape, finite=name == "reward")
                columns[column] = array.reshape(int(np.prod(shape)), *field.shape)
        return columns

    def _held(self, keys: np.ndarray, values: list[np.ndarray]) -> tuple[np.ndarray, list[Any]]:
        keys = keys.reshape(-1)
        slots, gone = self._engine.ring.slots_of(keys)
        if not gone:
            return slots, values
        held = slots >= 0
        self.dropped += int(np.count_nonzero(~held & (keys >= 0)))  # Padding has key -1.
        return slots[held], [value[held] for value in values]
