"""Checks a binding against the signature of what it configures."""

import collections.abc
import inspect
import types
import typing
from typing import Any

import gin

from replay.util import checks

_NOUNS: dict[Any, str] = {
    bool: "True or False",
    int: "an integer",
    float: "a number",
    str: "a string",
    dict: "a dict",
    type(None): "None",
}
_SEQUENCES = (tuple, list, collections.abc.Sequence)


def annotations(configurable: Any) -> dict[str, Any] | None:
    """Returns each parameter's type, or None if any name is accepted.

    A constructor with `**options` also has the parameters of the classes that it extends.
    """
    functions = [configurable]
    if inspect.isclass(configurable):
        owners = inspect.getmro(configurable)[:-1]
        functions = [vars(owner)["__init__"] for owner in owners if "__init__" in vars(owner)]
    found: dict[str, Any] = {}
    for function in map(inspect.unwrap, functions):
        parameters = inspect.signature(function).parameters.values()
        for each in parameters:
            if each.name != "self" and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                found.setdefault(each.name, _resolve(each.annotation, function))
        if all(each.kind is not each.VAR_KEYWORD for each in parameters):
            return found
    return None


def is_ours(configurable: Any, parameter: str) -> bool:
    """Tells whether this project declares the parameter, there or in a class that it extends."""
    owners = inspect.getmro(configurable) if inspect.isclass(configurable) else [configurable]
    return any(
        parameter in (annotations(owner) or ())
        for owner in owners
        if str(owner.__module__).split(".")[0] in ("agents", "replay")
    )


def check_name(owner: str, configurable: Any, parameter: str) -> None:
    """Raises ValueError, with the nearest name, if there is no such parameter."""
    known = annotations(configurable)
    if known is not None and parameter not in known:
        hint = checks.suggestion(parameter, known)
        raise ValueError(f"{owner} has no parameter {parameter!r}.{hint}")


def check_value(name: str, configurable: Any, parameter: str, value: Any) -> None:
    """Raises ValueError if `value` is not of the parameter's type."""
    annotation = (annotations(configurable) or {}).get(parameter, Any)
    if not _fits(value, annotation):
        raise ValueError(f"{name} must be {_describe(annotation)}, got {value!r}.")


def _resolve(annotation: Any, function: Any) -> Any:
    if not isinstance(annotation, str):
        return annotation
    holder = types.SimpleNamespace(__annotations__={"value": annotation})
    try:
        return typing.get_type_hints(holder, getattr(function, "__globals__", {}))["value"]
    except (NameError, AttributeError, TypeError):
        return Any  # It names something that is imported only for type checkers.


def _fits(value: Any, annotation: Any) -> bool:
    origin = typing.get_origin(annotation) or annotation
    arguments = typing.get_args(annotation)
    if isinstance(value, gin.config.ConfigurableReference) and value.evaluate:
        # What a call returns is known only for a class.
        return origin is not collections.abc.Callable or not _makes_plain_object(value)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, argument) for argument in arguments)
    if origin is typing.Literal:
        return value in arguments
    if origin in _SEQUENCES:
        alike = len(arguments) == 1 or arguments[1:] == (...,)
        item = arguments[0] if alike else Any
        return isinstance(value, tuple | list) and all(_fits(each, item) for each in value)
    if origin is collections.abc.Callable:
        return callable(value) or isinstance(value, gin.config.ConfigurableReference)
    if origin in (int, float):
        return isinstance(value, int | origin) and not isinstance(value, bool)
    return isinstance(value, origin) if origin in _NOUNS else True


def _makes_plain_object(reference: Any) -> bool:
    made = reference.configurable.wrapped
    return inspect.isclass(made) and all("__call__" not in vars(base) for base in made.__mro__)


def _describe(annotation: Any) -> str:
    origin = typing.get_origin(annotation) or annotation
    arguments = typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return " or ".join(map(_describe, arguments))
    if origin is typing.Literal:
        return " or ".join(map(repr, arguments))
    if origin in _SEQUENCES:
        return f"a tuple in which each is {_describe(arguments[0])}" if arguments else "a tuple"
    if origin is collections.abc.Callable:
        return "a reference such as @name, without parentheses"
    return _NOUNS.get(origin, f"a {getattr(origin, '__name__', origin)}")
