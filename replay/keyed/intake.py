"""Turning the keywords of `add` into checked rows, before anything is changed."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from replay.core.fields import Check, Field, checker, convert, number_checker


class KeyedIntake:
    """Each value is reshaped to `(-1, *shape)`, so a call holds one step or many."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self._fields = fields
        self._checks = [(name, _one_row_check(field)) for name, field in fields.items()]

    def one_row(self, given: Mapping[str, Any]) -> list[Any] | None:
        """The values in field order, if they are plainly a single step; or else None."""
        if len(given) != len(self._checks):
            return None
        try:
            return [check(given[name]) for name, check in self._checks]
        except (KeyError, ValueError):
            return None

    def rows(self, given: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], int]:
        """Each field as `[N, *shape]`, and N."""
        if missing := [name for name in self._fields if name not in given]:
            raise KeyError(f"add needs {', '.join(missing)}, and was given {', '.join(given)}")
        rows = {name: _rows(field, given[name]) for name, field in self._fields.items()}
        counts = {name: len(values) for name, values in rows.items()}
        if len(set(counts.values())) > 1:
            raise ValueError(f"Every field must hold the same number of steps, got {counts}.")
        if unknown := [name for name in given if name not in self._fields]:
            warnings.warn(
                f"{', '.join(unknown)}: not a field of this buffer; ignored.", stacklevel=4
            )
        return rows, max(counts.values(), default=0)


def _one_row_check(field: Field) -> Check:
    if field.shape != (1,):
        return checker(field)
    whole = checker(field)
    return number_checker(field.dtype, lambda value: whole(np.asarray(value).reshape(-1)))


def _rows(field: Field, value: Any) -> np.ndarray:
    array = np.asarray(value)
    size = math.prod(field.shape)
    if not size or array.size % size:
        raise ValueError(
            f"{field.name} has shape {array.shape}, which is no number of {field.shape}."
        )
    if array.dtype.kind in "iu" and field.dtype.kind == "f":
        array = array.astype(np.float64)  # Callers rely on large ints rounding as floats do.
    return convert(field, array.reshape(-1, *field.shape), (array.size // size,))
