"""Turning the arguments of `add` into checked rows, before anything is changed."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from replay.buffer.schema import ReplayElement, Schema
from replay.core.episodes import FINAL, STEP, TERMINAL
from replay.core.fields import Check, checker, convert
from replay.core.priorities import Priorities
from replay.util import nest

Row = tuple[list[Any], int, float]  # Values in column order, flags and priority.
_FLAGS = np.array([STEP, STEP | TERMINAL, FINAL, STEP | TERMINAL], np.uint8)


class Rows(NamedTuple):
    """One row for each of N streams."""

    values: list[np.ndarray]
    flags: np.ndarray
    priorities: np.ndarray | None


class Intake:
    """Checks what `add` was given against the signature that it was promised."""

    def __init__(
        self,
        schema: Schema,
        signature: Sequence[ReplayElement],
        num_actions: int | None,
        priorities: Priorities | None,
    ) -> None:
        self._schema, self._num_actions, self._priorities = schema, num_actions, priorities
        self.before: Callable[..., None] | None = None  # A subclass's own check of one row.
        self.names = [element[0] for element in signature]
        columns = [field.name for field in schema.fields]
        self._in_column_order = self.names[: len(columns)] == columns
        self._action, self._terminal = columns.index("action"), columns.index("terminal")
        self._checks: list[Check] = [checker(f, finite=f.name == "reward") for f in schema.fields]
        self._zeros = [np.zeros(field.shape, field.dtype) for field in schema.fields]

    def row(self, args: Sequence[Any], episode_end: bool, hooked: bool = True) -> Row:
        if self.before is not None and hooked:
            self.before(*args)
        if len(args) != len(self.names):
            raise self._wrong_count(args)
        values = args if self._in_column_order else self._by_column(args, ())
        check = self._checks  # There are at least four, and plain calls are the quickest.
        row = [check[0](values[0]), check[1](values[1]), check[2](values[2]), check[3](values[3])]
        if len(check) > 4:
            row += map(operator.call, check[4:], values[4:])
        if self._num_actions is not None:
            self._check_actions(row[self._action])
        flags = STEP | TERMINAL if row[self._terminal] else FINAL if episode_end else STEP
        if self._priorities is None:
            return row, flags, 0.0
        return row, flags, self._priorities.check(self._priority(args, self._priorities))

    def rows(self, args: Sequence[Any], episode_ends: Any, count: int) -> Rows:
        if len(args) != len(self.names):
            raise self._wrong_count(args)
        leading = (count,)
        values = args if self._in_column_order else self._by_column(args, leading)
        columns = [
            convert(field, value, leading, field.name == "reward")
            for field, value in zip(self._schema.fields, values, strict=False)
        ]
        if self._num_actions is not None:
            self._check_actions(columns[self._action])
        kinds = columns[self._terminal].astype(np.bool_).view(np.uint8)
        if episode_ends is not False:
            kinds = kinds + 2 * _for_each("episode_end", episode_ends, count).astype(np.bool_)
        if self._priorities is None:
            return Rows(columns, _FLAGS.take(kinds), None)
        priorities = _for_each("priority", self._priority(args, self._priorities), count)
        return Rows(columns, _FLAGS.take(kinds), self._priorities.check_many(priorities, leading))

    def final_args(self, observation: Any) -> list[Any]:
        """The arguments of the `add` that writes a final row: zeros, but for the observation."""
        zeros = dict(zip((field.name for field in self._schema.fields), self._zeros, strict=True))
        return [
            observation if name == "observation" else zeros.get(name, 0.0) for name in self.names
        ]

    def _wrong_count(self, args: Sequence[Any]) -> ValueError:
        error = ValueError(f"Add expects {len(self.names)} elements, received {len(args)}")
        error.add_note(f"The elements are: {', '.join(self.names)}.")
        return error

    def _by_column(self, args: Sequence[Any], leading: tuple[int, ...]) -> list[Any]:
        values = dict(zip(self.names, args, strict=True))
        if self._schema.nested:
            values |= self._split(values["observation"])
        return [
            values[field.name]
            if field.name in values
            else np.broadcast_to(zero, leading + field.shape)
            for field, zero in zip(self._schema.fields, self._zeros, strict=True)
        ]

    def _split(self, observation: Any) -> dict[str, Any]:
        given, leaves = dict(nest.paths(observation)), self._schema.leaves
        if len(given) != len(leaves) or not all(leaf.path in given for leaf in leaves):
            expected = ", ".join(".".join(leaf.path) for leaf in leaves)
            got = ", ".join(".".join(map(str, path)) for path in given)
            if not isinstance(observation, Mapping):
                got = type(observation).__name__
            raise ValueError(f"The observation must be a dict of {expected}; got {got}.")
        return {leaf.field.name: given[leaf.path] for leaf in leaves}

    def _priority(self, args: Sequence[Any], priorities: Priorities) -> Any:
        value = args[self.names.index("priority")]
        return priorities.largest_seen if isinstance(value, str) and value == "max" else value

    def _check_actions(self, actions: Any) -> None:
        low = high = actions
        if type(actions) is not int:
            low, high = np.min(actions, initial=0), np.max(actions, initial=0)
        if low < 0 or high >= self._num_actions:
            raise ValueError(
                f"action must be in [0, {self._num_actions}), since num_actions is "
                f"{self._num_actions}; got {low if low < 0 else high}."
            )


def _for_each(name: str, value: Any, count: int) -> np.ndarray:
    array = np.asarray(value)
    if array.shape not in ((), (count,)):
        raise ValueError(f"{name} must be one value or {count}, got shape {array.shape}.")
    return array if array.shape else np.full(count, array)
