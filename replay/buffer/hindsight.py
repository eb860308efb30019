"""Hindsight experience replay: batches in which goals that were achieved count as the desired."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from replay.buffer.reading import Reader
from replay.buffer.requests import Readable, Request
from replay.buffer.source import Plan, Source
from replay.core.batches import Arrays, Batch
from replay.core.fields import as_array
from replay.core.goals import STRATEGIES, choose_goals
from replay.core.recipes import Element, Recipe
from replay.util.checks import not_negative, one_of

_ACHIEVED = "observation.achieved_goal"
_DESIRED = "observation.desired_goal"
_GOALS = Recipe((Element("goal", _ACHIEVED),), (), bare=True, only_rows=True)
# What is left to the buffer. Its other ways of reading would not be relabelled.
_PASSED_ON = frozenset(
    {"add", "add_batch", "extend", "end_episode", "update", "update_priorities", "reseed"}
    | {"save", "load", "close", "num_streams", "nbytes", "dropped_updates", "alpha"}
)


class Hindsight(Source, Readable):
    """Samples `buffer`, with a new `desired_goal` and reward for a share of the steps.

    Observations are dicts with `achieved_goal` and `desired_goal`. Adding, updating and saving are
    passed on to the buffer, whose generator makes the choices, so its checkpoint resumes this too.

    Args:
        compute_reward: Takes `achieved_goal` and `desired_goal` `[N, ...]`, and a dict of those
            steps' extras as `info`. Returns their rewards `[N]`.
        strategy: Which goal of the episode to take: one from the step's "future", the "final" one
            so far, or any of the "episode".
        share: The chance that a step is relabelled.
    """

    def __init__(
        self,
        buffer: Any,
        compute_reward: Callable[[Any, Any, Any], Any],
        strategy: str = "future",
        share: float = 0.8,
    ) -> None:
        one_of("strategy", strategy, STRATEGIES)
        if not isinstance(buffer, Source) or buffer._reader is None:
            raise TypeError(f"Hindsight needs a buffer that holds its own rows, got {buffer!r}.")
        if not buffer._can_plan():
            raise TypeError(f"Hindsight would bypass the sampling that {type(buffer)} overrides.")
        if not callable(compute_reward):
            raise TypeError(f"compute_reward must be a function, got {compute_reward!r}.")
        self._schema = schema = buffer._reader.schema
        goals = [schema.stored.get(name) for name in (_ACHIEVED, _DESIRED)]
        if goals[0] is None or goals[1] is None or goals[0][1:] != goals[1][1:]:
            raise ValueError(
                "Hindsight needs dict observations with an achieved_goal and a desired_goal of the "
                f"same shape and dtype, but they hold {[leaf.frame for leaf in schema.leaves]}."
            )
        self.buffer: Any = buffer
        self._compute_reward = compute_reward
        self._choice = STRATEGIES.index(strategy), not_negative("share", share, maximum=1)
        self._desired = next(leaf for leaf in schema.leaves if leaf.frame.name == _DESIRED)
        extras = (Element(c, c) for name in schema.extras for c in schema.columns_of(name))
        self._extras = Recipe(tuple(extras), (), bare=True, only_rows=True)
        self._batch_size = buffer._batch_size
        self._gamma = buffer._gamma
        self._areas = buffer._areas
        self._saves_staged = True
        self._staged_as = f"Hindsight {strategy} {self._choice[1]}"

    def __getattr__(self, name: str) -> Any:
        if name not in _PASSED_ON:
            raise AttributeError(f"'Hindsight' object has no attribute {name!r}")
        return getattr(self.buffer, name)

    def __len__(self) -> int:
        return len(self.buffer)

    def __reduce__(self) -> tuple[Any, ...]:
        strategy, share = self._choice
        return Hindsight, (self.buffer, self._compute_reward, STRATEGIES[strategy], share)

    @property
    def beta(self) -> float:
        """The buffer's."""
        return self.buffer.beta

    @beta.setter
    def beta(self, beta: float) -> None:
        self.buffer.beta = beta

    def _serve(self, request: Request) -> Any:
        if request.method == "valid_keys":
            return self.buffer.valid_keys()
        return self._plan_request(request.checked(self._batch_size)).finish()

    def _epoch_keys(self, batch_size: int | None) -> Iterator[np.ndarray]:
        return self.buffer._epoch_keys(batch_size)

    def _widen(self, keys: np.ndarray, bits: int) -> np.ndarray:
        return self.buffer._widen(keys, bits)

    def _fraction(self) -> float:
        return self.buffer._fraction()

    def _batch_specs(self, request: Request) -> dict[str, Any]:
        specs = self.buffer._batch_specs(_of_single_steps(request))
        specs.pop("next_reward", None)
        return specs

    def _plan_request(self, request: Request) -> Plan:
        return self.buffer._plan_with(_of_single_steps(request), self._plan_goals)

    def _plan_goals(self, reader: Reader, batch: Batch, request: Request) -> Plan:
        engine = reader.engine
        located = batch.located
        slots = np.empty((2, len(located.keys), 1 + batch.window[0]), np.int64)
        fractions = engine.randomness.generator().random((len(located.keys), 2))
        rows = engine.windows.rows
        choose_goals(*rows, *self._choice, fractions, located.indices, located.lengths, slots)
        recipes = [_GOALS, self._extras] if self._extras.elements else [_GOALS]
        others = [
            engine.planner(recipe, (plane.size,)).plan(plane.reshape(-1))
            for recipe, plane in zip(recipes, slots, strict=False)
        ]
        finish = functools.partial(self._relabel, reader, request, slots[1], batch, *others)
        return reader.later(finish, batch, *others)

    def _relabel(
        self,
        reader: Reader,
        request: Request,
        steps: np.ndarray,
        batch: Batch,
        reached: Batch,
        extras: Batch | None = None,
    ) -> dict[str, Any]:
        """`steps` `[B, 1 + n]` has the slots of each relabelled window, from column 1 on."""
        arrays = batch.fill()
        arrays.pop("next_reward", None)  # It was earned for the old goal.
        places = np.flatnonzero(steps >= 0)
        if len(places):
            achieved = reached.fill()["goal"]  # [B * (1 + n), *goal], each window's new goal first.
            lines, columns = np.divmod(places, steps.shape[1])
            goals = achieved.take(places - columns, axis=0)
            info = self._info({} if extras is None else extras.fill(), places)
            rewards = self._compute_reward(achieved.take(places, axis=0), goals, info)
            rewards = self._checked(rewards, len(places))
            if steps.shape[1] > 2:  # Sums each window's rewards, and keeps one line for it.
                firsts = np.flatnonzero(columns == 1)
                rewards = np.add.reduceat((rewards.T * batch.window[1] ** (columns - 1)).T, firsts)
                lines = lines[firsts]
                goals = goals[firsts]
            arrays["reward"][lines] = rewards
            self._put_goals(arrays, batch.frames, lines, goals)
        return reader.result(batch, request)

    def _info(self, extras: Arrays, places: np.ndarray) -> dict[str, Any]:
        taken = {column: rows.take(places, axis=0) for column, rows in extras.items()}
        return {name: self._schema.nest_of(name, taken) for name in self._schema.extras}

    def _checked(self, rewards: Any, count: int) -> np.ndarray:
        shape = (count, *self._schema.stored["reward"].shape)
        rewards = as_array("what compute_reward returns", rewards, shape)
        if not np.isfinite(rewards).all():
            raise ValueError("compute_reward must return finite rewards.")
        return rewards

    def _put_goals(
        self, arrays: Arrays, frames: np.ndarray, lines: np.ndarray, goals: np.ndarray
    ) -> None:
        for plane, name in enumerate(("state.desired_goal", "next_state.desired_goal")):
            if not (stack := self._desired.stack):
                arrays[name][lines] = goals
                continue
            stacks = np.repeat(goals[:, None], stack, axis=1)  # [N, K, *goal]
            stacks[frames[plane, lines, -stack:] < 0] = 0  # Before the episode's start.
            arrays[name][lines] = self._schema.join(self._desired, stacks)


def innermost(buffer: Any) -> Any:
    """The buffer that a TensorFlow wrapper, a `Hindsight` or both pass their adds on to."""
    memory = getattr(buffer, "memory", buffer)
    return memory.buffer if isinstance(memory, Hindsight) else memory


def _of_single_steps(request: Request) -> Request:
    if request.method not in ("sample", "get"):
        raise TypeError(f"Hindsight relabels single steps, and has no {request.method}.")
    return request
