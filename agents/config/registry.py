"""Questions about gin's state that its public API does not answer.

Only this module reads gin's private tables.
"""

import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any

import gin
from gin import config

MAX_MACRO_USES = 10_000
MAX_MACRO_DEPTH = 100
_BUFFERS = re.compile(r"\.(Wrapped|OutOfGraph)\w*ReplayBuffer$")


def find(selector: str) -> Any:
    """Returns gin's record of a configurable, or None. Raises ValueError if several match."""
    matches = config._REGISTRY.matching_selectors(selector)
    if len(matches) > 1:
        raise ValueError(f"{selector!r} is ambiguous: it may mean {' or '.join(sorted(matches))}.")
    return config._REGISTRY[matches[0]] if matches else None


def short_name(selector: str) -> str:
    """Returns the shortest name by which gin knows a configurable."""
    return config._REGISTRY.minimal_selector(selector)


def configurable_names() -> list[str]:
    return [short_name(selector) for selector, _ in config._REGISTRY.items()]


def own_modules() -> list[str]:
    """Returns the modules of the `agents` package that have given gin a name."""
    modules = {getattr(each.wrapped, "__module__", "") for _, each in config._REGISTRY.items()}
    return sorted(name for name in modules if str(name).startswith("agents."))


def macro_names() -> list[str]:
    """Returns every name that may follow a %."""
    macros = [scope for scope, selector in config._CONFIG if selector == "gin.macro"]
    return macros + [name for name, _ in config._CONSTANTS.items()]


def bindings() -> Iterator[tuple[str, str, str, Any]]:
    """Yields the scope, selector, parameter and value of each binding."""
    for (scope, selector), values in config._CONFIG.items():
        for parameter, value in values.items():
            yield scope, selector, parameter, value


def binding_name(scope: str, selector: str, parameter: str) -> str:
    if selector == "gin.macro":
        return scope
    return f"{scope}{'/' if scope else ''}{short_name(selector)}.{parameter}"


def expand_macros(value: Any) -> Any:
    """Returns `value` with each %name replaced by what it stands for. Calls nothing."""
    return _expand(value, (), itertools.count(1))


def _expand(value: Any, within: tuple[str, ...], uses: Iterator[int]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_expand(item, within, uses) for item in value)
    if not isinstance(value, config.ConfigurableReference):
        return value
    name = "/".join(value.scopes)
    if value.selector == "gin.constant":
        return config._CONSTANTS[name]
    if value.selector != "gin.macro":
        return value
    if name in within:
        raise ValueError(f"%{name} is defined by itself.")
    if next(uses) > MAX_MACRO_USES or len(within) >= MAX_MACRO_DEPTH:
        raise ValueError(
            f"Too many macros at %{name}: a value may use {MAX_MACRO_USES:,}, repeats counted, "
            f"and nest {MAX_MACRO_DEPTH} deep."
        )
    if (name, "gin.macro") not in config._CONFIG:
        raise KeyError(name)
    return _expand(config._CONFIG[name, "gin.macro"]["value"], (*within, name), uses)


def is_bound(configurable: Any, parameter: str) -> bool:
    """Tells whether gin sets `parameter` on a configurable, or on a class that it extends."""
    for owner in inspect.getmro(configurable) if inspect.isclass(configurable) else [configurable]:
        try:
            if parameter in gin.get_bindings(owner, resolve_references=False):
                return True
        except ValueError:
            continue  # gin does not know this class.
    return False


def is_set_anywhere(parameter: str) -> bool:
    """Tells whether gin gives any configurable's parameter of this name a true value."""
    return any(name == parameter and expand_macros(value) for _, _, name, value in bindings())


def operative_settings() -> dict[str, str]:
    """Returns the value, as text, of each parameter of each configurable that has been called."""
    return {
        binding_name(scope, selector, parameter): _as_text(expand_macros(value))
        for (scope, selector), values in config._OPERATIVE_CONFIG.items()
        for parameter, value in values.items()
        if selector not in ("gin.macro", "gin.constant")
    }


def operative_config() -> str:
    """Returns gin's operative configuration, as a file that sets up the same run again."""
    # A wrapper passes on the arguments that it is given. Spelled out, a default of the wrapper's
    # would be one of those, and replace what is bound on the buffer inside.
    bound = {(selector, parameter) for _, selector, parameter, _ in bindings()}
    bound_inside = {
        parameter
        for scope, selector, parameter, _ in bindings()
        if ".OutOfGraph" in selector and _was_passed(scope, selector, parameter)
    }
    table = {key: dict(values) for key, values in config._OPERATIVE_CONFIG.items()}
    for (_, selector), values in table.items():
        for parameter in bound_inside:
            if _BUFFERS.search(selector) and (selector, parameter) not in bound:
                values.pop(parameter, None)
    return config._config_str(table, max_line_length=80, continuation_indent=4)


def _as_text(value: Any) -> str:
    """Gives one text for the several ways of writing a value."""
    if isinstance(value, config.ConfigurableReference):
        return f"@{value.configurable.name}{'()' if value.evaluate else ''}"
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_as_text, value))})"
    if isinstance(value, float) and value.is_integer():
        return repr(int(value))
    return f"@{value.__name__}" if hasattr(value, "__name__") else repr(value)


def unused_bindings(*built: Any) -> list[str]:
    """Returns the bindings that reached no call, or that an object in `built` says it ignores."""
    return [
        binding_name(scope, selector, parameter)
        for scope, selector, parameter, value in bindings()
        if not (_was_passed(scope, selector, parameter) or _is_idle(selector, parameter, value))
        or any(_ignores(each, find(selector).wrapped, parameter, value) for each in built)
    ]


def _is_idle(selector: str, parameter: str, value: Any) -> bool:
    """Tells whether a binding only spells out a default of something that was called."""
    was_called = any(called == selector for _, called in config._OPERATIVE_CONFIG)
    return was_called and _is_default(find(selector).wrapped, parameter, value)


def _was_passed(scope: str, selector: str, parameter: str) -> bool:
    prefix = f"{scope}/" if scope else ""
    return any(
        called == selector and parameter in values and f"{where}/".startswith(prefix)
        for (where, called), values in config._OPERATIVE_CONFIG.items()
    )


def _ignores(built: Any, configurable: Any, parameter: str, value: Any) -> bool:
    if not (inspect.isclass(configurable) and isinstance(built, configurable)):
        return False
    ignored: set[str] = getattr(built, "_ignored_parameters", set)()
    return parameter in ignored and not _is_default(configurable, parameter, value)


def _is_default(configurable: Any, parameter: str, value: Any) -> bool:
    """An operative configuration spells out every default, and should load without warnings."""
    declared = inspect.signature(configurable).parameters.get(parameter)
    return declared is not None and _as_text(declared.default) == _as_text(value)
