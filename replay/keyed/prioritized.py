"""The prioritized keyed buffer."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from replay.core.priorities import Priorities
from replay.core.samplers import PrioritizedSampler, Rule, accept_all
from replay.keyed.buffer import Arrays, ReplayBuffer, largest

_ANY_SLOT = Rule(accept_all)


class PrioritizedReplayBuffer(ReplayBuffer):
    """Draws each row in proportion to `(priority + eps) ** alpha`.

    With `check_for_update`, updates to slots that were filled again since the latest `sample`
    are skipped. The other keywords are `ReplayBuffer`'s.
    """

    def __init__(
        self,
        size: int | float,
        env_dict: Mapping[str, Any] | None = None,
        *,
        alpha: float = 0.6,
        eps: float = 1e-4,
        check_for_update: bool = False,
        **options: Any,
    ) -> None:
        self._eps = Priorities(1, alpha).check(eps)
        super().__init__(size, env_dict, **options)
        if taken := {"priorities", "weights", "indexes"} & {
            *self._layout.fields,
            self._layout.discount_key,
        }:
            raise ValueError(f"A prioritized buffer uses the name {taken.pop()!r} itself.")
        self._check_for_update = check_for_update
        # By users' slot, with eps added. A step that waits for its window has none yet.
        self._priorities = Priorities(self._store.size, alpha)
        self._sampler = PrioritizedSampler(self._priorities, self._store.engine.randomness)
        self._waiting: list[float] = []
        self._largest, self._released_at_sample = 1.0, 0

    def add(self, *, priorities: Any = None, **fields: Any) -> int | None:
        """Stores one step or many. Without `priorities` they get the largest one seen so far."""
        store = self._store
        row = self._intake.one_row(fields)
        rows = self._intake.rows(fields) if row is None else None
        count = 1 if rows is None else rows[1]
        with store.engine.lock:
            values = (
                [self._largest] * count
                if priorities is None
                else self._checked(priorities, count).tolist()
            )
            before = store.released
            if rows is None:
                store.add_row(row or [])
            else:
                store.add_rows(*rows)
            self._waiting += values
            self._largest = max(self._largest, max(values, default=0.0))
            self._release(before)
            return before % store.size if store.released > before else None

    def _checked(self, priorities: Any, count: int) -> np.ndarray:
        values = np.asarray(priorities).reshape(-1)
        if len(values) != count:
            raise ValueError(f"There are {len(values)} priorities for {count} rows.")
        return self._priorities.check_many(values, values.shape)

    def _release(self, before: int) -> None:
        """Gives the rows that have been released since `before` their priorities."""
        count, size = self._store.released - before, self._store.size
        if count == 1:
            self._priorities.set(before % size, self._waiting[0] + self._eps)
        elif count:
            slots = np.arange(before, before + count) % size
            self._priorities.set_many(slots, np.array(self._waiting[:count]) + self._eps)
        del self._waiting[:count]

    def on_episode_end(self) -> None:
        with self._store.engine.lock:
            before = self._store.released
            super().on_episode_end()
            self._release(before)

    def _append_transitions(self, rows: Arrays, count: int, discounts: np.ndarray) -> None:
        super()._append_transitions(rows, count, discounts)
        self._waiting += [self._largest] * count
        self._release(self._store.released - count)

    def sample(self, batch_size: int, beta: float = 0.4) -> Arrays:
        """The fields, `indexes`, and `weights`: `(q_min / q) ** beta` for the buffer's q_min."""
        if type(beta) is not float:
            beta = float(np.asarray(beta).item())  # Such as the tensor that a schedule gives.
        if not 0 <= beta < np.inf:
            raise ValueError(f"beta must be finite and not negative, got {beta}.")
        store = self._store
        with store.engine.lock:
            count = self._sample_size(batch_size)
            indexes = self._sampler.draw(count, _ANY_SLOT)
            if len(indexes) < count:
                raise ValueError("Cannot sample: every priority is zero, and so is eps.")
            self._released_at_sample = store.released
            batch = store.read(store.slots_in_use(indexes))
            batch["weights"] = self._priorities.weights(indexes, beta)
        batch["indexes"] = indexes.view(np.uint64)
        return batch

    def update_priorities(self, indexes: Any, priorities: Any) -> None:
        """Sets raw priorities by slot. If any is negative or not finite, none is applied."""
        if priorities is None:
            raise TypeError("update_priorities needs priorities, got None.")
        slots, store = self._indexes(indexes), self._store
        values = self._checked(priorities, len(slots))
        with store.engine.lock:
            if store.released < store.size and slots.max(initial=-1) >= store.released:
                raise IndexError(
                    f"Only {store.released} slots hold a row; got index {slots.max()}."
                )
            if self._check_for_update:
                unchanged = store.positions(slots) < self._released_at_sample
                slots, values = slots[unchanged], values[unchanged]
            self._priorities.set_many(slots, values + self._eps)
            if len(values):
                self._largest = max(self._largest, largest(values))

    def get_max_priority(self) -> float:
        """The largest raw priority so far, and at least 1."""
        return self._largest

    def clear(self) -> None:
        with self._store.engine.lock:
            super().clear()
            empty = {"priorities": np.empty(0), "waiting": (), "episode_start": 0}
            self._restore(empty | {"largest": 1.0, "released_at_sample": 0})

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._priorities.nbytes

    def _settings(self) -> dict[str, Any]:
        return super()._settings() | {"prioritized": True, "eps": self._eps}

    def _state(self) -> dict[str, Any]:
        return super()._state() | {
            "priorities": self._priorities.raw[: self.get_stored_size()],
            "waiting": self._waiting,
            "largest": self._largest,
            "released_at_sample": self._released_at_sample,
        }

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        self._priorities.raw[:] = 0
        self._priorities.raw[: len(state["priorities"])] = state["priorities"]
        self._priorities.rebuild()
        self._waiting, self._largest = list(state["waiting"]), state["largest"]
        self._released_at_sample = state["released_at_sample"]
