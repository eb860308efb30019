"""The client's calls about priorities, each of which must find the shards of its rows."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from replay.buffer.replay_buffer import NoPrioritiesError
from replay.core.keys import as_keys
from replay.core.priorities import PriorityChecks
from replay.distributed.fleet import Fleet
from replay.distributed.layout import ShardMap
from replay.util.checks import not_negative

_MOST_UPDATES_HELD = 8


class Prioritizing:
    """A part of `ShardedReplayBuffer`, which sets the attributes below."""

    _layout: ShardMap
    _priority_checks: PriorityChecks | None
    _beta: float
    _lock: Any
    _widen: Callable[[np.ndarray, int], np.ndarray]
    _open_fleet: Callable[[], Fleet]
    _flushed: Callable[[], contextlib.AbstractContextManager[Fleet]]

    @property
    def alpha(self) -> float:
        """How strongly priorities count."""
        return self._priorities().alpha

    @property
    def beta(self) -> float:
        """The exponent of `weights`. Assign to it to anneal it."""
        return self._beta

    @beta.setter
    def beta(self, beta: float) -> None:
        beta = not_negative("beta", beta)
        if self._priority_checks is None and beta != self._beta:
            warnings.warn("beta has no effect without prioritized=True.", stacklevel=2)
        self._beta = beta

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        """A local buffer's `update_priorities`. They travel with the next message to each shard."""
        keys = as_keys(keys)
        if keys.dtype.itemsize == 4:
            keys = self._widen(keys, 32)
        values = self._priorities().check_many(priorities, keys.shape)
        keys = keys.astype(np.int64).reshape(-1)
        values = values[keys >= 0]
        own, shards, generations = self._layout.local_keys(keys[keys >= 0])
        with self._lock:
            fleet = self._open_fleet()
            dropped = len(own)
            for shard, link in enumerate(fleet.links):
                wanted = (shards == shard) & (generations == link.status.generation)
                if link.opening is None and wanted.any():
                    link.updates.append((own[wanted], values[wanted]))
                    dropped -= len(link.updates[-1][0])
            fleet.dropped_updates += dropped
            if any(len(link.updates) >= _MOST_UPDATES_HELD for link in fleet.links):
                fleet.exchange()

    def set_priority(self, indices: np.ndarray, priorities: Any) -> None:
        """Sets raw priorities by slot, whichever rows are there now."""
        values = self._priorities().check_many(priorities, np.shape(indices))
        self._by_slot("set_priority", indices, values)

    def get_priority(self, indices: np.ndarray) -> np.ndarray:
        """The raw priorities of slots, as float32."""
        self._priorities()
        result = np.empty(np.size(indices), np.float32)
        for places, values in self._by_slot("get_priority", indices):
            result[places] = values
        return result.reshape(np.shape(indices))

    def _priorities(self) -> PriorityChecks:
        if self._priority_checks is None:
            raise NoPrioritiesError(
                "This buffer has no priorities. Build it with prioritized=True."
            )
        return self._priority_checks

    def _by_slot(self, method: str, indices: Any, *values: np.ndarray) -> list[tuple[Any, Any]]:
        """Calls a method on each shard. Returns which of `indices` were its, and its result."""
        slots = np.ravel(indices)
        firsts = self._layout.first_slots()
        if slots.dtype.kind not in "iu" or np.any((slots < 0) | (slots >= firsts[-1])):
            raise IndexError(f"Indices must be whole numbers in [0, {firsts[-1]}), got {indices}.")
        shards = np.searchsorted(firsts, slots, "right") - 1
        calls = {}
        for shard in np.unique(shards).tolist():
            own = (slots[shards == shard] - firsts[shard]).astype(np.int32)
            calls[shard] = ("by_slot", method, own, *(each[shards == shard] for each in values))
        with self._flushed() as fleet:
            return [(shards == shard, result) for shard, result in fleet.call_each(calls).items()]
