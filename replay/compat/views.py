"""`_store` and `episode_end_indices`: containers that callers change, and that report it."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import numpy as np

from replay.core.engine import Engine
from replay.core.fields import convert
from replay.core.ring import Ring


def get_range(ring: Ring, array: Any, start: int, end: int) -> np.ndarray:
    """Rows `start` to `end - 1` of any array, wrapping within the stream that the last is in."""
    assert end > start, "end_index must be larger than start_index"
    assert end >= 0
    assert start < ring.capacity
    size = ring.stream_capacity
    stream = min(max(end - 1, 0) // size, ring.num_streams - 1)
    first = stream * size
    count = ring.counts.item(stream)
    assert count >= size or end - first <= count, f"Index {start} has not been added."
    if first <= start and end <= first + size:
        return array[start:end]
    return array[first + np.arange(start, end) % size]


class StoreView(MutableMapping[str, Any]):
    """The columns by name, as arrays."""

    def __init__(
        self,
        engine: Engine,
        wrong_columns: dict[str, np.ndarray],
        before_change: Callable[[], None],
    ) -> None:
        self._engine = engine
        self._wrong_columns = wrong_columns
        self._before_change = before_change

    def __getitem__(self, name: str) -> Any:
        return self._wrong_columns[name] if name in self._wrong_columns else self._engine.lend(name)

    def __contains__(self, name: object) -> bool:
        return name in self._engine.ring.fields

    def for_reading(self, name: str) -> Any:
        """A column that will not be written to, which costs a save nothing."""
        return self._wrong_columns.get(name, self._engine.ring.columns[name].rows)

    def __setitem__(self, name: str, rows: Any) -> None:
        """Rows beyond the capacity are allowed and unused: batch_rl assigns four of them."""
        ring = self._engine.ring
        if name not in ring.fields:
            raise KeyError(f"{name!r} is not stored. Declare it in extra_storage_types.")
        rows = np.asarray(rows)
        count = max(len(rows) if rows.ndim else 0, ring.capacity)
        rows = convert(ring.fields[name], rows, (count,))
        self._before_change()
        self._engine.replace_rows(name, rows)
        self._wrong_columns.pop(name, None)

    def __delitem__(self, name: str) -> None:
        raise TypeError("Columns cannot be removed from a buffer.")

    def __iter__(self) -> Iterator[str]:
        return iter(self._engine.ring.fields)

    def __len__(self) -> int:
        return len(self._engine.ring.fields)


class WatchedSet(set[int]):
    """A set that hands itself to `on_change` after each change. Copies are plain sets."""

    def __init__(self, items: Iterable[int], on_change: Callable[[set[int]], None]) -> None:
        super().__init__(items)
        # Weak, so that a dropped buffer frees its frames at once and not at the next collection.
        self.on_change = weakref.WeakMethod(on_change)

    def __reduce__(self) -> tuple[Any, ...]:
        return set, (list(self),)

    def __repr__(self) -> str:
        return repr(set(self))


def _watched(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(self: WatchedSet, *args: Any) -> Any:
        result = method(self, *args)
        if (report := self.on_change()) is not None:
            report(self)
        return result

    return call


for _name in (
    *("add", "clear", "discard", "pop", "remove", "update"),
    *("difference_update", "intersection_update", "symmetric_difference_update"),
):
    setattr(WatchedSet, _name, _watched(getattr(set, _name)))
