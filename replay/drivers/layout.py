"""A nested spec as flat fields, and checking records against it."""

from typing import Any

import numpy as np

from replay.core.fields import Field, convert
from replay.drivers.specs import to_array_spec
from replay.util.nest import flatten, flatten_like, keys_of, pack


class RecordLayout:
    """One field for each leaf of `spec`, named by its key."""

    def __init__(self, spec: Any) -> None:
        self.spec = to_array_spec(spec)
        keys = keys_of(self.spec)
        leaves = flatten(self.spec)
        if not leaves:
            raise ValueError(f"The spec must hold at least one array, got {spec!r}.")
        if len(set(keys)) < len(keys):
            raise ValueError(f"Two leaves of the spec are named {max(keys, key=keys.count)!r}.")
        self.fields = [Field(k, s.shape, s.dtype) for k, s in zip(keys, leaves, strict=True)]

    def leading_shape(self, record: Any) -> tuple[int, ...]:
        """The axes that a record has in front of the spec's, going by its first leaf."""
        shape = np.shape(flatten_like(self.spec, record)[0])
        return shape[: max(0, len(shape) - len(self.fields[0].shape))]

    def columns(self, record: Any, leading: tuple[int, ...]) -> list[np.ndarray]:
        """Each leaf as `[*leading, *shape]` of its dtype. Bounds are not enforced."""
        columns = []
        for field, value in zip(self.fields, flatten_like(self.spec, record), strict=True):
            if np.shape(value) != leading + field.shape:
                raise ValueError(
                    f"{field.name or 'The record'} must have shape {leading + field.shape}, "
                    f"got {np.shape(value)}."
                )
            columns.append(convert(field, value, leading))
        return columns

    def record(self, columns: Any) -> Any:
        return pack(self.spec, columns)


Layout = RecordLayout  # The name that older pickles use.
