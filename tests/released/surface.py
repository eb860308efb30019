"""The public surface as JSON: names, arguments, gin names and flags.

`python -m tests.released.surface > tests/data/released_surface.json` records it for a release,
which needs the `frameworks` extra. Arguments name the only modules to describe.
"""

import argparse
import importlib
import inspect
import json
import re
import sys

import gin

from agents import cli
from agents.config import dopamine  # noqa: F401 (registers Dopamine's gin names)
from tests.helpers import ROOT


def parameters(function):
    """Each parameter as [name, kind, default], with None for no default."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # Inherited from a built-in class.
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else _shown(p.default)]
        for p in signature.parameters.values()
    ]


def _shown(value):
    return getattr(value, "__name__", None) or re.sub(" at 0x[0-9a-f]+", "", repr(value))


def _is_ours(value):
    function = getattr(value, "fget", None) or value
    return str(getattr(function, "__module__", "")).split(".")[0] in ("replay", "agents")


def public_modules():
    """The dotted names of the modules that have an `__all__`."""
    return [
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for path in sorted((*ROOT.glob("replay/**/*.py"), *ROOT.glob("agents/**/*.py")))
        if "\n__all__ = " in path.read_text(encoding="utf-8")
    ]


def names(modules):
    """Each public name by its dotted path, with its parameters if it can be called."""
    found = {}
    for dotted in modules:
        module = importlib.import_module(dotted)
        for name in module.__all__:
            value = getattr(module, name)
            members = inspect.getmembers(value, _is_ours) if inspect.isclass(value) else ()
            members = [(f".{key}", member) for key, member in members if key[0] != "_"]
            for suffix, member in (("", value), *members):
                found[f"{dotted}.{name}{suffix}"] = parameters(member) if callable(member) else None
    return found


def gin_names():
    """Each configurable that the packages register, with the parameters that gin may bind."""
    found = {}
    for selector, entry in gin.config._REGISTRY.items():
        if _is_ours(entry.wrapped):
            bindable = (name for name, *_ in parameters(entry.wrapped))
            found[selector] = [name for name in bindable if name not in (entry.denylist or ())]
    return found | {f"%{name}": [] for name, _ in gin.config._CONSTANTS.items()}


def flags():
    """Each argument of each command, with its default and its choices."""
    found = {}
    for command, module in cli._COMMANDS.items():
        module.add_arguments(parser := argparse.ArgumentParser())
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                found[f"{command} {flag}"] = [repr(action.default), list(action.choices or ())]
    return found


if __name__ == "__main__":
    modules = [name for name in public_modules() if name in sys.argv or not sys.argv[1:]]
    sections = {"names": names(modules), "gin": gin_names(), "flags": flags()}
    lines = (
        f' "{section}": {{\n'
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(entries[key])}" for key in sorted(entries))
        + "\n }"
        for section, entries in sections.items()
    )
    print("{\n" + ",\n".join(lines) + "\n}")
