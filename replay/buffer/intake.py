"""Turning the arguments of `ReplayBuffer.add` into a checked transition, before any change."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from replay.buffer.schema import Schema, dotted
from replay.core.fields import Field, checker, convert, for_each
from replay.core.priorities import Priorities
from replay.util import nest

_TERMINATED = Field("terminated", (), np.dtype(np.bool_))
_TRUNCATED = Field("truncated", (), np.dtype(np.bool_))


class Intake:
    """Gives a transition as the list that a `TransitionWriter` takes.

    `given` is always (observation, next observation, action, reward, terminated, truncated).
    """

    def __init__(self, schema: Schema, priorities: Priorities | None) -> None:
        self._priorities = priorities
        self.extras = schema.extras
        self._nested = schema.nested
        observation = schema.specs["observation"]
        self._nests = {"observation": observation, "next_observation": observation} | schema.specs
        now = [leaf.given for leaf in schema.leaves]
        after = [field._replace(name=f"next_{field.name}") for field in now]
        self.fields = [*now, *after, *schema.values, _TERMINATED, _TRUNCATED]
        actions = nest.with_paths(schema.specs["action"])
        self._choices = {dotted("action", path): spec.choices for path, spec in actions}
        self._checks = [checker(field, **self._limits(field)) for field in self.fields]

    def one(self, given: tuple[Any, ...], extras: Mapping[str, Any], priority: Any) -> list[Any]:
        """One transition."""
        if extras or self.extras or self._nested:
            transition = list(map(operator.call, self._checks, self._flattened(given, extras)))
        else:  # Plain calls take half the time.
            now, after, action, reward, terminated, truncated = self._checks
            transition = [now(given[0]), after(given[1]), action(given[2]), reward(given[3])]
            transition.append(given[4] is not False and terminated(given[4]))
            transition.append(given[5] is not False and truncated(given[5]))
        if self._priorities is None and priority is None:
            transition.append(0.0)
        else:
            transition.append(self._required_priorities().check_or_largest(priority))
        return transition

    def many(
        self, given: tuple[Any, ...], extras: Mapping[str, Any], priority: Any, count: int | None
    ) -> list[np.ndarray]:
        """`count` transitions, or as many as there are rewards. Each value is `[N, ...]`."""
        if count is None:
            if not np.shape(given[3]):
                raise ValueError(f"reward must have one value for each step, got {given[3]!r}.")
            count = len(given[3])
            if count > 1 and any(np.size(flag) == 1 and np.any(flag) for flag in given[4:]):
                raise ValueError(
                    "One True for terminated or truncated would end every step. Give each its own."
                )
        *values, terminated, truncated = self._flattened(given, extras)
        values.append(for_each("terminated", terminated, count))
        values.append(for_each("truncated", truncated, count))
        transitions = [
            convert(field, value, (count,), **self._limits(field))
            for field, value in zip(self.fields, values, strict=True)
        ]
        if self._priorities is None and priority is None:
            return [*transitions, np.zeros(count)]
        return [*transitions, self._required_priorities().check_each(priority, count)]

    def _limits(self, field: Field) -> dict[str, Any]:
        return {"finite": field.name == "reward", "choices": self._choices.get(field.name)}

    def _flattened(self, given: tuple[Any, ...], extras: Mapping[str, Any]) -> tuple[Any, ...]:
        if len(extras) != len(self.extras) or not all(name in extras for name in self.extras):
            raise TypeError(
                f"This buffer's extras are {self.extras}, but the keywords are {list(extras)}."
            )
        values = [*given[:4], *(extras[name] for name in self.extras)]
        if self._nested:
            pairs = zip(self._nests.items(), values, strict=True)
            nests = (nest.flatten_like(specs, value, (name,)) for (name, specs), value in pairs)
            values = [leaf for leaves in nests for leaf in leaves]
        return (*values, *given[4:])

    def _required_priorities(self) -> Priorities:
        if self._priorities is None:
            raise TypeError("This buffer takes no priority. Build it with prioritized=True.")
        return self._priorities
