"""Checks of settings, with errors that name the setting and say what would do."""

import difflib
import importlib
import math
from collections.abc import Collection, Iterable
from types import ModuleType


def suggestion(name: str, candidates: Iterable[str]) -> str:
    """Returns " Did you mean 'x'?" for the candidate nearest to `name`, or "" if none is near."""
    by_lower_case = {candidate.lower(): candidate for candidate in sorted(candidates)}
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


def one_of(name: str, value: object, choices: Collection[str]) -> None:
    """Raises ValueError unless `value` is among `choices`."""
    if value not in choices:
        listed = ", ".join(map(repr, choices))
        hint = suggestion(str(value), choices)
        raise ValueError(f"{name} must be one of {listed}, got {value!r}.{hint}")


def at_least(minimum: float, **values: float | None) -> None:
    """Raises ValueError for a value below `minimum`. None passes."""
    for name, value in values.items():
        if value is not None and not minimum <= value < math.inf:
            raise ValueError(f"{name} must be at least {minimum}, got {value!r}.")


def positive(**values: float | None) -> None:
    """Raises ValueError for a value that is not above zero. None passes."""
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive, got {value!r}.")


def fraction(**values: float | None) -> None:
    """Raises ValueError for a value outside [0, 1]. None passes."""
    for name, value in values.items():
        if value is not None and not 0 <= value <= 1:
            raise ValueError(f"{name} must be in [0, 1], got {value!r}.")


def from_extra(module: str, extra: str) -> ModuleType:
    """Imports a module, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"This needs {module}: pip install 'staged-replay[{extra}]'") from error
