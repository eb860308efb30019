"""Checking arguments. Each error names the argument, what was expected and what came."""

import math
import operator
from typing import Any


def whole_number(name: str, value: Any, minimum: float = 1, maximum: float = math.inf) -> int:
    """`value` as an int. Whole floats pass, because gin files say `1e6`."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, got {value!r}.") from None
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}.")
    if number > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {number}.")
    return number


def optional_whole_number(name: str, value: Any, minimum: int = 1) -> int | None:
    """`whole_number`, or None."""
    return None if value is None else whole_number(name, value, minimum)
