"""Checking and describing a checkpoint without building a buffer for it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from replay.checkpoint import names
from replay.checkpoint.dopamine_flags import derive_flags, end_flags
from replay.checkpoint.errors import CheckpointMismatchError, DamagedCheckpointError, reading
from replay.checkpoint.files import MAX_ITEM_BYTES, File
from replay.checkpoint.saved import MAIN, TRANSITIONS, Dopamines, Layout, Ours, open_checkpoint
from replay.core.episodes import FINAL, OPEN, START, STEP, TERMINAL
from replay.core.priorities import Priorities
from replay.core.ring import slots_in_order, written_slots
from replay.util.folders import Location

_PROBLEMS = (FileNotFoundError, DamagedCheckpointError, CheckpointMismatchError)
_ALWAYS_STORED = tuple(map(names.column, ("observation", "action", "reward", "terminal")))


def verify(directory: Location, suffix: int | str) -> list[str]:
    """Reads every file of a checkpoint, and returns a message for each that is missing or bad."""
    try:
        saved = open_checkpoint(directory, suffix)
    except _PROBLEMS as error:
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
    except _PROBLEMS as error:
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
    """A checkpoint's fields, fill, episodes, returns and sizes, as JSON values.

    `episodes` counts those that have ended. `returns` is over those that are held from start to
    end, with the components of a vector reward added up.
    """
    saved = open_checkpoint(directory, suffix)
    layout = saved.layout()
    columns = {name: saved.column(names.column(name), layout) for name in saved.columns}
    streams, returns = _streams(saved, layout), np.empty(0)
    if "reward" in columns:
        item = names.column("reward")
        rewards = _per_row(saved, item, layout, lambda rows: rows.real.sum(1, float))
        returns = np.concatenate([_returns(flags, rewards[slots]) for slots, flags in streams])
    stack_size = None if layout.padding is None or saved.kind != MAIN else layout.padding + 1
    if saved.kind == TRANSITIONS:
        stack_size = max(saved.settings["stack_sizes"].values())
    summary = {f.__name__: float(f(returns)) for f in (np.mean, np.min, np.max) if len(returns)}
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
        "rows": sum(len(slots) for slots, _ in streams),
        "steps": sum(int(np.count_nonzero(flags & STEP)) for _, flags in streams),
        "episodes": sum(int(np.count_nonzero(_ends(flags))) for _, flags in streams),
        "returns": summary or None,
        "bytes_on_disk": sum(saved.file(item).size() for item in saved.items),
        "bytes_in_memory": sum(file.header.data_bytes for file in columns.values()),
    }


def _per_row(
    saved: Ours | Dopamines, item: str, layout: Layout, reduce: Callable[[Any], Any]
) -> np.ndarray:
    """One number for each slot, from its row `[R]`."""
    file: File = saved.column(item, layout)
    if 8 * layout.capacity > MAX_ITEM_BYTES:
        raise CheckpointMismatchError(f"{file.path} has too many rows to be summarised.")
    result = np.zeros(layout.capacity)
    with reading(file.path):
        for first, rows in file.blocks(written_slots(layout.counts, layout.stream_capacity)):
            result[first : first + len(rows)] = reduce(rows.reshape(len(rows), -1))
    return result


def _streams(saved: Ours | Dopamines, layout: Layout) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each stream's slots, oldest first, with their flags."""
    size = layout.stream_capacity
    orders = [slots_in_order(count, size, stream) for stream, count in enumerate(layout.counts)]
    if isinstance(saved, Ours):
        flags = _per_row(saved, names.FLAGS, layout, lambda rows: rows[:, 0]).astype(np.uint8)
        return [(slots, flags[slots]) for slots in orders]

    def nonzero(name: str) -> np.ndarray:
        return _per_row(saved, names.column(name), layout, lambda r: r.view(np.uint8).any(1)) > 0

    slots, cuts = orders[0], np.zeros(size, np.uint8)
    cuts[saved.cuts(size)] = FINAL
    filled = np.zeros(size, bool)
    for name in saved.columns if layout.padding else ():
        filled |= nonzero(name)
    ends, blank = end_flags(nonzero("terminal"), cuts)[slots], ~filled[slots]
    return [(slots, derive_flags(ends, layout.padding or 0, layout.counts[0] > size, blank.take))]


def _ends(flags: np.ndarray) -> np.ndarray:
    """One row of each ended episode: a final row that follows a terminal step is not counted."""
    after_terminal = np.append(False, flags[:-1] & TERMINAL != 0)[: len(flags)]
    ended = (flags & (TERMINAL | FINAL) != 0) & (flags & OPEN == 0)
    return ended & ~(after_terminal & (flags == FINAL))


def _returns(flags: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    episodes = np.cumsum(flags & START != 0)  # 0 for the rows of an episode whose start is gone.
    totals = np.bincount(episodes, np.where(flags & STEP, rewards, 0))
    ended = episodes[_ends(flags)]
    return totals[ended[ended > 0]]
