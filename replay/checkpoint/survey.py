"""Checking and describing a checkpoint without building a buffer for it."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from replay.checkpoint import names
from replay.checkpoint.dopamine_flags import derive_flags, end_flags
from replay.checkpoint.errors import PROBLEMS, CheckpointMismatchError, reading
from replay.checkpoint.files import MAX_ITEM_BYTES, Pieces
from replay.checkpoint.saved import MAIN, TRANSITIONS, Dopamines, Layout, Ours, open_checkpoint
from replay.core.episodes import FINAL, OPEN, START, STEP, TERMINAL
from replay.core.priorities import Priorities
from replay.core.ring import overlaps, written_slots
from replay.util.paths import Location

_ROWS_AT_ONCE = 1 << 18
_MOST_ROWS = MAX_ITEM_BYTES // 8  # A summary holds a byte of flags for each.
_ALWAYS_STORED = tuple(map(names.column, ("observation", "action", "reward", "terminal")))


def verify(directory: Location, suffix: int | str) -> list[str]:
    """`checkpoint.verify`, for a checkpoint without shards."""
    try:
        saved = open_checkpoint(directory, suffix)
    except PROBLEMS as error:
        return [str(error)]
    items = saved.items
    if isinstance(saved, Dopamines):
        items = [*_ALWAYS_STORED, names.ADD_COUNT, names.INVALID_RANGE, *items]
    problems = [_problem(_verify_item, saved, item) for item in dict.fromkeys(items)]
    if not any(problems):
        problems.append(_problem(_verify_together, saved))
    return list(dict.fromkeys(filter(None, problems)))


def _problem(check: Callable[..., None], *args: Any) -> str | None:
    try:
        check(*args)
    except PROBLEMS as error:
        return str(error)
    return None


def _verify_item(saved: Ours | Dopamines, item: str) -> None:
    if isinstance(saved, Ours) or item not in (names.EPISODE_ENDS, names.PRIORITIES):
        saved.file(item).verify()
    elif item == names.EPISODE_ENDS:
        saved.cuts(saved.layout().capacity)
    else:
        leaves, _ = saved.priorities(saved.layout().capacity)
        with reading(saved.path(item)):
            Priorities(1).check_many(leaves, leaves.shape)


def _verify_together(saved: Ours | Dopamines) -> None:
    layout = saved.layout()
    for name in saved.columns:
        saved.column(names.column(name), layout)


def describe(directory: Location, suffix: int | str) -> dict[str, Any]:
    """`checkpoint.describe`, for a checkpoint without shards."""
    saved = open_checkpoint(directory, suffix)
    layout = saved.layout()
    columns = {name: saved.column(names.column(name), layout) for name in saved.columns}
    tally = _count(saved, layout)
    stack_size = None if layout.padding is None or saved.kind != MAIN else layout.padding + 1
    if saved.kind == TRANSITIONS:
        stack_size = max(saved.settings["stack_sizes"].values())
    return {
        "suffix": saved.suffix,
        "format": saved.format,
        "fields": {
            name: {"shape": list(file.header.shape[1:]), "dtype": str(saved.field(name).dtype)}
            for name, file in columns.items()
        },
        "capacity": layout.capacity,
        "num_streams": len(layout.counts),
        "stack_size": stack_size,
        "prioritized": names.PRIORITIES in saved.items or saved.settings.get("prioritized", False),
        "rows": int(np.minimum(layout.counts, layout.stream_capacity).sum()),
        "steps": tally.steps,
        "episodes": tally.episodes,
        "returns": tally.returns() if "reward" in columns else None,
        "bytes_on_disk": sum(saved.file(item).size() for item in saved.items),
        "bytes_in_memory": sum(file.header.data_bytes for file in columns.values()),
    }


class _Tally:
    """Counts rows that come a piece at a time, each stream's oldest first."""

    def __init__(self, num_streams: int) -> None:
        self.steps = 0
        self.episodes = 0
        self._whole = 0  # The episodes that are held from start to end.
        self._sum = 0.0
        self._min = math.inf
        self._max = -math.inf
        # For each stream: its latest flags, and the return so far, or None if the start is gone.
        self._latest: list[tuple[int, float | None]] = [(0, None)] * num_streams

    def add(self, stream: int, flags: np.ndarray, rewards: np.ndarray) -> None:
        """Takes a stream's next rows."""
        before, so_far = self._latest[stream]
        numbers = np.cumsum(flags & START != 0)  # 0 for the episode that an earlier piece began.
        totals = np.bincount(numbers, np.where(flags & STEP, rewards, 0))
        totals[0] += so_far or 0
        ended = numbers[_ends(flags, before)]
        returns = totals[ended[ended > 0] if so_far is None else ended]
        self.steps += int(np.count_nonzero(flags & STEP))
        self.episodes += len(ended)
        self._whole += len(returns)
        self._sum += float(returns.sum())
        self._min = float(returns.min(initial=self._min))
        self._max = float(returns.max(initial=self._max))
        has_start = numbers[-1] or so_far is not None
        self._latest[stream] = flags.item(-1), totals.item(-1) if has_start else None

    def returns(self) -> dict[str, float] | None:
        """A summary of the whole episodes, if there are any."""
        if not self._whole:
            return None
        return {"mean": self._sum / self._whole, "min": self._min, "max": self._max}


def _ends(flags: np.ndarray, before: int) -> np.ndarray:
    """One row of each ended episode: a final row that follows a terminal step is not counted."""
    after_terminal = np.append(np.uint8(before), flags[:-1]) & TERMINAL != 0
    ended = (flags & (TERMINAL | FINAL) != 0) & (flags & OPEN == 0)
    return ended & ~(after_terminal & (flags == FINAL))


def _count(saved: Ours | Dopamines, layout: Layout) -> _Tally:
    """Reads the rewards in two passes: from each stream's cursor on, and then up to it."""
    if layout.capacity > _MOST_ROWS:
        path = saved.path(names.FLAGS if isinstance(saved, Ours) else names.column("terminal"))
        raise CheckpointMismatchError(f"{path} has too many rows to be summarised.")
    size = layout.stream_capacity
    flags = _flags(saved, layout)
    used = written_slots(layout.counts, size)
    cursors = [
        slots.start + n % size for slots, n in zip(used, layout.counts.tolist(), strict=True)
    ]
    older = [range(cursor, slots.stop) for slots, cursor in zip(used, cursors, strict=True)]
    newer = [range(slots.start, cursor) for slots, cursor in zip(used, cursors, strict=True)]
    tally = _Tally(len(used))
    for wanted in older, newer:
        for first, rewards in _rewards(saved, layout, wanted):
            for part in overlaps(wanted, range(first, first + len(rewards))):
                own = rewards[part.start - first : part.stop - first]
                tally.add(part.start // size, flags[part.start : part.stop], own)
    return tally


def _rewards(saved: Ours | Dopamines, layout: Layout, wanted: list[range]) -> Pieces:
    """One number for each row. Without a column of rewards they are zeros."""
    if "reward" not in saved.columns:
        for first in range(0, layout.capacity, _ROWS_AT_ONCE):
            yield first, np.zeros(_ROWS_AT_ONCE)
        return
    dtype = saved.field("reward").dtype
    for first, rows in _blocks(saved, names.column("reward"), layout, wanted):
        yield first, rows.view(dtype).real.astype(float).sum(1)


def _blocks(saved: Ours | Dopamines, item: str, layout: Layout, wanted: list[range]) -> Pieces:
    """An item's rows, each of them flat."""
    file = saved.column(item, layout)
    with reading(file.path):
        for first, rows in file.blocks(wanted):
            yield first, rows.reshape(len(rows), -1)


def _flags(saved: Ours | Dopamines, layout: Layout) -> np.ndarray:
    """The engine's flags, by slot."""
    used = written_slots(layout.counts, layout.stream_capacity)
    if isinstance(saved, Ours):
        flags = np.zeros(layout.capacity, np.uint8)
        with reading(saved.path(names.FLAGS)):
            for first, rows in _blocks(saved, names.FLAGS, layout, used):
                flags[first : first + len(rows)] = rows[:, 0]
        return flags

    def nonzero(columns: Iterable[str]) -> np.ndarray:
        result = np.zeros(layout.capacity, bool)
        for name in columns:
            for first, rows in _blocks(saved, names.column(name), layout, used):
                result[first : first + len(rows)] |= rows.view(np.uint8).any(1)
        return result

    cuts = np.zeros(layout.capacity, np.uint8)
    cuts[saved.cuts(layout.capacity)] = FINAL
    wrapped = layout.counts[0] > layout.capacity
    oldest = layout.counts[0] % layout.capacity if wrapped else 0
    flags = np.roll(end_flags(nonzero(["terminal"]), cuts), -oldest)[: len(used[0])]
    blank = np.roll(~nonzero(saved.columns if layout.padding else ()), -oldest)
    has_ended = flags != 0
    start = 0
    while start < len(flags):  # In pieces that stop at an episode's end: each takes much memory.
        later_ends = has_ended[start + _ROWS_AT_ONCE :]
        stop = start + _ROWS_AT_ONCE + later_ends.argmax() + 1 if later_ends.any() else len(flags)
        piece = flags[start:stop]
        piece[:] = derive_flags(
            piece, layout.padding or 0, wrapped and not start, blank[start:].take
        )
        start = stop
    return np.roll(flags, oldest)
