"""Checking arguments. Each error names the argument, what was expected and what came."""

import difflib
import importlib
import importlib.metadata
import inspect
import math
import numbers
import operator
from collections.abc import Callable, Collection, Iterable
from types import ModuleType
from typing import Any

import numpy as np


def whole_number(name: str, value: Any, minimum: float = 1, maximum: float = math.inf) -> int:
    """`value` as an int. Whole floats pass, because gin files say `1e6`."""
    value = plain(value)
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


def not_negative(name: str, value: Any, maximum: float = math.inf) -> float:
    """`value` as a finite float from 0 to `maximum`."""
    number = plain(value)
    if not isinstance(number, numbers.Real) or not 0 <= float(number) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, got {value!r}.")
    if float(number) > maximum:
        raise ValueError(f"{name} must be at most {maximum}, got {value!r}.")
    return float(number)


def optional_seconds(name: str, value: Any) -> float | None:
    """A time to wait, or None for no limit."""
    return None if value is None else not_negative(name, value)


def plain(value: Any) -> Any:
    """The Python value in a numpy scalar, or in an array or tensor of one element; else `value`."""
    if isinstance(value, type) or not hasattr(value, "__array__"):
        return value
    array = np.asarray(value)
    return array.item() if array.size == 1 else value


def at_least(minimum: float, **values: Any) -> None:
    """Raises ValueError for a value below `minimum`. None passes."""
    _require(values, f"at least {minimum}", lambda number: minimum <= number < math.inf)


def positive(**values: Any) -> None:
    """Raises ValueError for a value that is not above zero. None passes."""
    _require(values, "positive", lambda number: 0 < number < math.inf)


def fraction(**values: Any) -> None:
    """Raises ValueError for a value outside [0, 1]. None passes."""
    _require(values, "in [0, 1]", lambda number: 0 <= number <= 1)


def _require(values: dict[str, Any], expected: str, holds: Callable[[Any], bool]) -> None:
    for name, value in values.items():
        if value is None:
            continue
        number = plain(value)
        if not isinstance(number, numbers.Number):
            raise TypeError(f"{name} must be a number, got {value!r}.")
        if not holds(number):
            raise ValueError(f"{name} must be {expected}, got {number!r}.")


def finite(name: str, value: Any) -> None:
    """Raises ValueError if a number, or any number in an array, is NaN or infinite."""
    if type(value) is float and math.isfinite(value):  # numpy takes far longer.
        return
    array = np.asarray(value)
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        place = np.argwhere(~np.isfinite(array))[0].tolist()
        where = f" at {place}" if place else ""
        raise ValueError(f"{name} must be finite, got {array[tuple(place)]}{where}.")


def one_of(name: str, value: object, choices: Collection[str]) -> None:
    """Raises ValueError unless `value` is among `choices`."""
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        hint = suggestion(str(value), choices)
        raise ValueError(f"{name} must be one of {listed}, got {value!r}.{hint}")


def suggestion(name: str, candidates: Iterable[str]) -> str:
    """Returns " Did you mean 'x'?" for the candidate nearest to `name`, or "" if none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in sorted(candidates)}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def from_extra(module: str, extra: str) -> ModuleType:
    """Imports a module, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"This needs {module}: {install_command(extra)}") from error


def install_command(extra: str) -> str:
    """How to add an extra. Naming the full distribution to a lite one would bring TensorFlow."""
    is_lite = any(importlib.metadata.distributions(name="staged-replay-lite"))
    return f"pip install 'staged-replay{'-lite' if is_lite else ''}[{extra}]'"


def accepts(method: Callable[..., Any], keyword: str) -> bool:
    """Whether an override takes a keyword that is newer than it may be."""
    parameters = inspect.signature(method).parameters
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())
