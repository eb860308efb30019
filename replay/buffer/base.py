"""Adding to and sampling from the engine: the part of the main API that owes Dopamine nothing."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from replay.buffer.intake import Intake
from replay.buffer.schema import ReplayElement, Schema
from replay.core.batches import Batch
from replay.core.engine import Engine
from replay.core.gather import NO_ROW
from replay.core.samplers import Rule
from replay.util.checks import whole_number

NO_LOCK = contextlib.nullcontext()
_REMADE = ("_intake", "_writer", "_own_rule")  # Left out of a pickle.


class Buffer:
    """What the uniform and the prioritized buffer share.

    `_lock` is the caller's to replace, and is taken at most once per call, so it need not be
    reentrant. The engine's own lock is taken inside it.
    """

    _schema: Schema
    _engine: Engine
    _lock: Any
    _batch_size: int
    _num_actions: int | None
    # Set while state that a caller assigned has still to be taken in by `_settle`.
    _unsettled = False
    _settle: Callable[[], None]
    # The methods that a subclass has replaced, and the slower paths that call them.
    _overridden: frozenset[str]
    _rule: Callable[[], Rule]
    _slots_from_override: Callable[[int], np.ndarray]
    _sample_from_override: Callable[[int | None], dict[str, Any]]
    _apply_overrides: Callable[[Batch, np.ndarray], None]
    get_add_args_signature: Callable[[], list[ReplayElement]]

    @functools.cached_property
    def _writer(self) -> Callable[[int, Sequence[Any], int, float], None]:
        return self._engine.add

    @functools.cached_property
    def _intake(self) -> Intake:
        return self._make_intake()

    def _make_intake(self) -> Intake:
        signature, priorities = self.get_add_args_signature(), self._engine.sampler.priorities
        return Intake(self._schema, signature, self._num_actions, priorities)

    def __len__(self) -> int:
        """The steps held, without padding and final rows."""
        if self._unsettled:
            self._settle()
        return self._engine.episodes.steps

    def __bool__(self) -> bool:
        return True

    @property
    def nbytes(self) -> int:
        """The bytes that the buffer takes; all of its capacity, unless it is compressed."""
        return self._engine.nbytes

    @property
    def num_streams(self) -> int:
        return self._engine.ring.num_streams

    def close(self) -> None:
        """Deletes the files of disk storage, and frees the arrays that are kept for reuse."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def add(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        terminal: Any,
        *args: Any,
        priority: Any = None,
        episode_end: bool = False,
        stream: int = 0,
    ) -> None:
        """Stores an observation, the action taken on it, its reward, and any extras.

        With `episode_end` and no `terminal`, the observation is the last before a time limit:
        it can be a next state, but no sample starts from it.
        """
        if priority is not None:
            args = (*args, priority)
        if stream or type(stream) is not int:
            stream = self._stream(stream)
        with self._lock or NO_LOCK:
            if self._unsettled:
                self._settle()
            given = (observation, action, reward, terminal) + args  # noqa: RUF005 (faster)
            values, flags, priority = self._intake.row(given, episode_end)
            self._writer(stream, values, flags, priority)

    def add_batch(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        terminals: Any,
        *args: Any,
        priority: Any = None,
        episode_end: Any = False,
        streams: Any = None,
    ) -> None:
        """Adds one step to each stream, or to each of `streams`. Values are `[N, ...]`."""
        if priority is not None:
            args = (*args, priority)
        values = (observations, actions, rewards, terminals, *args)
        self._add_rows(values, episode_end, self._streams(streams))

    def _add_rows(self, args: Sequence[Any], episode_ends: Any, streams: np.ndarray) -> None:
        with self._lock or NO_LOCK:
            if self._unsettled:
                self._settle()
            self._engine.add_many(streams, *self._intake.rows(args, episode_ends, len(streams)))

    def end_episode(self, final_observation: Any, stream: int = 0) -> None:
        """Closes an episode at a time limit. After a terminal step it does nothing.

        If the final observation is lost, pass None: the last step's observation becomes the final
        one, and that step is dropped.
        """
        if self._unsettled:
            self._settle()
        args, stream = self._intake.final_args(final_observation), self._stream(stream)
        if not self._is_open(stream):
            return
        if final_observation is None:
            self._cut(stream)
        else:
            self._add_final_row(args, stream)

    def _cut(self, stream: int) -> None:
        with self._lock or NO_LOCK:
            self._engine.cut(stream)

    def _is_open(self, stream: int) -> bool:
        return self._engine.episodes.is_open(stream)

    def _add_final_row(self, args: Sequence[Any], stream: int) -> None:
        Buffer.add(self, *args, episode_end=True, stream=stream)

    def _stream(self, stream: Any) -> int:
        number = stream if type(stream) is int else whole_number("stream", stream, 0)
        if not 0 <= number < self._engine.ring.num_streams:
            raise ValueError(f"stream must be in [0, {self.num_streams}), got {stream}.")
        return number

    def _streams(self, streams: Any) -> np.ndarray:
        if streams is None:
            return np.arange(self.num_streams)
        array = np.asarray(streams)
        numbers = set(array.tolist()) if array.ndim == 1 else set()
        whole = array.shape == (len(numbers),) and (array.dtype.kind in "iu" or not numbers)
        if not whole or (numbers and not 0 <= min(numbers) <= max(numbers) < self.num_streams):
            raise ValueError(
                f"streams must list different numbers in [0, {self.num_streams}), got {streams}."
            )
        return array.astype(np.int64)

    def sample(self, batch_size: int | None = None) -> dict[str, Any]:
        """A dict of `[B, ...]` arrays, drawn from every step whose n-step window is known.

        The target is `reward + discount * value(next_state)`. The arrays are the caller's own.
        """
        if "sample_transition_batch" in self._overridden:
            return self._sample_from_override(batch_size)
        count = self._count(batch_size)
        with self._lock or NO_LOCK, self._engine.lock:
            arrays = self._plan_steps(count).fill()
        return self._schema.assemble(arrays) if self._schema.nested else arrays

    def sample_sequences(self, batch_size: int | None, length: int) -> dict[str, Any]:
        """`sample` for `[B, T]` consecutive steps, with a `mask` that is False where they stop.

        A sequence stops at its episode's end or at the newest known window. Zeros follow.
        """
        count, length = self._count(batch_size), whole_number("length", length)
        with self._lock or NO_LOCK, self._engine.lock:
            return self._schema.assemble(self._plan_sequences(count, length).fill())

    def _count(self, batch_size: Any) -> int:
        if batch_size is None:
            return self._batch_size
        usual = type(batch_size) is int and batch_size > 0
        return batch_size if usual else whole_number("batch_size", batch_size)

    @functools.cached_property
    def _own_rule(self) -> Rule:
        return Rule(self._engine.episodes.sampleable)

    def _draw(self, count: int) -> np.ndarray:
        if self._unsettled:
            self._settle()
        if "sample_index_batch" in self._overridden:
            return self._slots_from_override(count)
        slots = self._engine.sampler.draw(
            count, self._rule() if self._overridden else self._own_rule
        )
        if len(slots) < count:
            raise self._nothing_to_sample()
        return slots

    def _nothing_to_sample(self) -> Exception:
        episodes = self._engine.episodes
        if episodes.steps > self.num_streams * episodes.horizon:
            return RuntimeError(
                f"Cannot sample a batch: none of the {episodes.steps} stored steps may be drawn. "
                "A step needs its whole stack and window, and any priority must be above zero."
            )
        return too_few_rows(episodes.stack_size, episodes.horizon)

    def _plan_steps(self, count: int) -> Batch:
        if not (self._overridden or self._unsettled):
            batch = self._engine.planner(self._schema.recipe, (count,)).draw()
            if batch is not None:
                return batch
        return self._plan(self._draw(count))

    def _plan_sequences(self, count: int, length: int) -> Batch:
        slots = self._engine.episodes.following(self._draw(count), length)  # [B, T]
        mask = self._rule().accepts(slots.reshape(-1)).reshape(slots.shape)
        mask[:, 0] = True
        np.logical_and.accumulate(mask, axis=1, out=mask)
        slots[~mask] = NO_ROW
        return self._plan(slots)

    def _plan(self, slots: np.ndarray, literal: bool = False) -> Batch:
        planner = self._engine.planner(self._schema.recipe, slots.shape)
        batch = planner.plan(slots if slots.ndim == 1 else slots.reshape(-1), literal)
        if self._overridden:
            self._apply_overrides(batch, slots)
        return batch

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in _REMADE}
        return state | {"_lock": self._lock is not None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock() if state["_lock"] else None)


def too_few_rows(stack_size: int, horizon: int) -> RuntimeError:
    return RuntimeError(
        f"Cannot sample a batch with fewer than stack size ({stack_size}) + "
        f"update_horizon ({horizon}) transitions."
    )
