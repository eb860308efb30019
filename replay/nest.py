"""Nested dicts and tuples of arrays, without importing a framework for them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from replay.core.outputs import aligned_copy

Path = tuple[str, ...]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """A tree of the same form, with `function` applied to all that is not a dict or a tuple."""
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, tuple):
        return tuple(map_leaves(function, value) for value in tree)
    return function(tree)


def paths(tree: Any, prefix: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each value of nested dicts, with the keys that lead to it. Tuples count as values."""
    if isinstance(tree, Mapping):
        for key, value in tree.items():
            yield from paths(value, (*prefix, key))
    else:
        yield prefix, tree


def from_paths(items: Iterable[tuple[Path, Any]]) -> Any:
    """The inverse of `paths`."""
    tree: dict[str, Any] = {}
    for path, value in items:
        if not path:
            return value
        branch = tree
        for key in path[:-1]:
            branch = branch.setdefault(key, {})
        branch[path[-1]] = value
    return tree


def copy(tree: Any) -> Any:
    """A tree of aligned arrays that share no memory with the given ones."""
    return map_leaves(aligned_copy, tuple(tree) if isinstance(tree, list) else tree)
