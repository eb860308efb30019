"""Turning the arguments of Dopamine's `add` into checked rows, before anything is changed."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from replay.compat.elements import RowSchema
from replay.core.episodes import FINAL, STEP, TERMINAL
from replay.core.fields import checker, convert, for_each
from replay.core.priorities import Priorities
from replay.util import nest

Row = tuple[list[Any], int, float]  # Values in column order, flags and priority.
# By terminal + 2 * episode_end.
_FLAGS = np.array([STEP, STEP | TERMINAL, FINAL, STEP | TERMINAL], np.uint8)


class CheckedRows(NamedTuple):
    """One row for each of N streams."""

    values: list[np.ndarray]
    flags: np.ndarray
    priorities: Any


class RowIntake:
    """Checks what `add` was given. `names` are those of its arguments, in order."""

    def __init__(
        self,
        schema: RowSchema,
        names: Sequence[str],
        num_actions: int | None,
        priorities: Priorities | None,
    ) -> None:
        self.names = list(names)
        self.fields = [leaf.given for leaf in schema.leaves] + schema.values
        self.zeros = [np.zeros(field.shape, field.dtype) for field in self.fields]
        self._schema = schema
        self._priorities = priorities
        columns = [field.name for field in self.fields]
        self._in_column_order = self.names[: len(columns)] == columns
        self._terminal = columns.index("terminal")
        self._limits: list[dict[str, Any]] = [{"finite": name == "reward"} for name in columns]
        self._limits[columns.index("action")]["choices"] = num_actions and range(num_actions)
        pairs = zip(self.fields, self._limits, strict=True)
        self._checks = [checker(field, **limits) for field, limits in pairs]

    def with_priority(self, args: tuple[Any, ...], priority: Any) -> tuple[Any, ...]:
        """The arguments, with one that came as `priority=` in its place."""
        if self.names[-1] != "priority":
            error = self._wrong_count((*args, priority))
            raise ValueError(f"{error}, one of them a priority, which this buffer does not take.")
        return (*args, priority)

    def row(self, args: Sequence[Any], episode_end: Any) -> Row:
        """One row."""
        if len(args) != len(self.names):
            raise self._wrong_count(args)
        values = args if self._in_column_order else self._by_column(args, ())
        check = self._checks  # There are at least four, and plain calls are the quickest.
        row = [check[0](values[0]), check[1](values[1]), check[2](values[2]), check[3](values[3])]
        if len(check) > 4:
            row += map(operator.call, check[4:], values[4:])
        flags = STEP | TERMINAL if row[self._terminal] else FINAL if episode_end else STEP
        if self._priorities is None:
            return row, flags, 0.0
        return row, flags, self._priorities.check_or_largest(args[self.names.index("priority")])

    def rows(self, args: Sequence[Any], episode_ends: Any, count: int) -> CheckedRows:
        """`count` rows, from values `[count, ...]`."""
        if len(args) != len(self.names):
            raise self._wrong_count(args)
        values = args if self._in_column_order else self._by_column(args, (count,))
        columns = [
            convert(field, value, (count,), **limits)
            for field, value, limits in zip(self.fields, values, self._limits, strict=False)
        ]
        kinds = columns[self._terminal].astype(np.bool_).view(np.uint8)
        if episode_ends is not False:
            kinds = kinds + 2 * for_each("episode_end", episode_ends, count).astype(np.bool_)
        if self._priorities is None:
            return CheckedRows(columns, _FLAGS.take(kinds), 0.0)
        priorities = self._priorities.check_each(args[self.names.index("priority")], count)
        return CheckedRows(columns, _FLAGS.take(kinds), priorities)

    def final_args(self, observation: Any, leading: tuple[int, ...] = ()) -> list[Any]:
        """The arguments of the `add` that writes a final row: zeros, but for the observation."""
        zeros = {field.name: np.zeros(leading + field.shape, field.dtype) for field in self.fields}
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
            for field, zero in zip(self.fields, self.zeros, strict=True)
        ]

    def _split(self, observation: Any) -> dict[str, Any]:
        given = dict(nest.paths(observation))
        leaves = self._schema.leaves
        if len(given) != len(leaves) or not all(leaf.path in given for leaf in leaves):
            expected = ", ".join(".".join(leaf.path) for leaf in leaves)
            got = ", ".join(".".join(map(str, path)) for path in given)
            if not isinstance(observation, Mapping):
                got = type(observation).__name__
            raise ValueError(f"The observation must be a dict of {expected}; got {got}.")
        return {leaf.given.name: given[leaf.path] for leaf in leaves}


def of_lane(values: Any, lane: int) -> Any:
    """One stream's share of an argument of `add_batch`; a lone priority is everyone's."""
    return nest.from_paths(
        (path, value[lane] if np.ndim(value) else value) for path, value in nest.paths(values)
    )
