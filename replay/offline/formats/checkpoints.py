"""Replay checkpoints, ours and Dopamine's, and folders of them."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from replay.checkpoint import names
from replay.checkpoint.dopamine_flags import derive_flags, end_flags
from replay.checkpoint.errors import damaged, reading
from replay.checkpoint.files import File
from replay.checkpoint.saved import Dopamines, Ours
from replay.circular_replay_buffer import OutOfGraphReplayBuffer
from replay.core.episodes import FINAL, START, STEP, TERMINAL
from replay.core.ring import slots_in_order
from replay.core.storage import QUIETLY_COMPRESSED
from replay.offline import arrays, shards
from replay.offline.formats import common
from replay.offline.formats.common import Options, Placement, UnfitError
from replay.offline.table import Table

_BOOKKEEPING_BYTES = 64  # For each row, while its place is worked out.
_ROWS_AT_ONCE = 4096


class _Part(NamedTuple):
    """The slots of one shard that are read, stream by stream and oldest first."""

    shard: shards.StoredShard
    slots: np.ndarray
    breaks: np.ndarray  # The places in `slots` that do not follow on from the row before.

    def file(self, item: str) -> File:
        return self.shard.saved.column(item, self.shard.layout)

    def blocks(self, item: str, places: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """An item's rows, with what `places` gives each. Those it gives -1 are left out."""
        if not len(self.slots):
            return
        file = self.file(item)
        wanted = range(self.slots.min(), self.slots.max() + 1)
        by_slot = np.full(wanted.stop, -1)
        seen = 0
        by_slot[self.slots] = places
        for first, rows in file.blocks([wanted]):
            targets = by_slot[first : first + len(rows)]
            seen = first + len(rows)
            rows = rows[: len(targets)]
            kept = targets >= 0
            yield (targets, rows) if kept.all() else (targets[kept], rows[kept])
        if seen < wanted.stop:
            raise damaged(file.path, f"it ends after {seen:,} of its {file.header.shape[0]:,} rows")

    def nonzero(self, item: str) -> np.ndarray:
        result = np.zeros(len(self.slots), bool)
        for places, rows in self.blocks(item, np.arange(len(self.slots))):
            result[places] = rows.any(axis=tuple(range(1, rows.ndim)))
        return result


def read(path: str, options: Options) -> Table:
    found = shards.find(path, options.suffixes)
    split = (name.partition(".") for name in found[0].saved.columns)
    leaves = [leaf for root, _, leaf in split if root == "observation" and leaf]
    chosen = [f"observation.{n}" for n in options.observation_names(path, leaves)] if leaves else []
    wanted = [*(chosen or ["observation"]), "action", "reward"]
    parts = _parts(path, found, list(map(names.column, wanted)), options)
    flags = np.concatenate([_flags(list(run)) for run in _runs(parts)])
    real = np.flatnonzero(flags & (STEP | FINAL))
    if not len(real):
        raise UnfitError(f"The checkpoint in {path} holds no steps.")
    episodes = np.cumsum(flags & START != 0)[real]
    placement = Placement(flags[real] & TERMINAL != 0, np.diff(episodes, append=-1) != 0)
    targets = np.full(len(flags), -1)
    targets[real] = placement.targets
    *observed, actions, rewards = (
        _widened(_column(parts, names.column(name), targets, placement.size), found[0], name)
        for name in wanted
    )
    return placement.dataset(path, options, common.joined(observed), actions, rewards)


def _parts(
    path: str, found: list[shards.StoredShard], items: list[str], options: Options
) -> list[_Part]:
    headers = [found[0].saved.column(item, found[0].layout).header for item in items]
    row_bytes = _BOOKKEEPING_BYTES + sum(header.row_bytes for header in headers)
    held = sum(shard.rows_held for shard in found)
    options.require_room(path, min(held, options.max_rows or held) * row_bytes)
    parts = []
    left = options.max_rows or held + len(found)
    for shard in found:
        options.require_room(path, 16 * shard.layout.capacity)
        size = shard.layout.stream_capacity
        counts = enumerate(shard.layout.counts)
        orders = [slots_in_order(count, size, stream) for stream, count in counts]
        if shard.is_final_dump:  # The last slot was written just after the dump before.
            orders = [np.append(size - 1, orders[0])]
        slots = np.concatenate(orders)[:left]
        breaks = np.cumsum([0, *map(len, orders[:-1])])
        parts.append(_Part(shard, slots, breaks[breaks < len(slots)]))
        if not (left := left - len(slots)):
            break
    return parts


def _runs(parts: list[_Part]) -> Iterator[list[_Part]]:
    """Groups the parts that continue each other."""
    starts = [place for place, part in enumerate(parts) if not part.shard.continues]
    return (parts[start:stop] for start, stop in itertools.pairwise([*starts, len(parts)]))


def _flags(run: list[_Part]) -> np.ndarray:
    """The engine's flags, with START also wherever a row has no known predecessor."""
    first = run[0]
    if isinstance(first.shard.saved, Ours):
        flags = _column(run, names.FLAGS, np.arange(len(first.slots)), len(first.slots))
        if flags.shape[1:] or flags.dtype != np.uint8:
            raise damaged(first.file(names.FLAGS).path, "it is not one byte for each row")
    else:
        layout = first.shard.layout
        ends = np.concatenate(list(map(_dopamine_ends, run)))
        blank = np.concatenate(list(map(_blank, run))) if layout.padding else ends[:0] > 0
        wrapped = layout.counts[0] > layout.capacity or first.shard.is_final_dump
        flags = derive_flags(ends, layout.padding or 0, wrapped, blank.take)
    flags[first.breaks] |= START
    flags[1:][flags[:-1] & FINAL != 0] |= START
    flags[1:][(flags[:-1] & TERMINAL != 0) & (flags[1:] != FINAL)] |= START
    return flags


def _dopamine_ends(part: _Part) -> np.ndarray:
    saved = part.shard.saved
    capacity = part.shard.layout.capacity
    assert isinstance(saved, Dopamines)
    cuts = np.where(np.isin(part.slots, saved.cuts(capacity)), np.uint8(FINAL), np.uint8(0))
    return end_flags(part.nonzero(names.column("terminal")), cuts)


def _blank(part: _Part) -> np.ndarray:
    return ~np.any([part.nonzero(names.column(name)) for name in part.shard.saved.columns], axis=0)


def _column(parts: list[_Part], item: str, targets: np.ndarray, size: int) -> np.ndarray:
    header = parts[0].file(item).header
    out = np.zeros((size, *header.shape[1:]), header.dtype)
    edges = np.cumsum([len(part.slots) for part in parts[:-1]], dtype=np.int64)
    for part, places in zip(parts, np.split(targets, edges), strict=True):
        file = part.file(item)
        if (file.header.shape[1:], file.header.dtype) != (out.shape[1:], out.dtype):
            raise UnfitError(f"{file.path} differs in shape or dtype from the first shard's.")
        with reading(file.path):
            for where, rows in part.blocks(item, places):
                common.put(out, where, rows)
    return out


def _widened(column: np.ndarray, shard: shards.StoredShard, name: str) -> np.ndarray:
    """A dtype that npy cannot name, such as bfloat16, becomes float32 without loss."""
    dtype = shard.saved.field(name).dtype
    return column if dtype == column.dtype else column.view(dtype).astype(np.float32)


def write(dataset: Table, path: str, stack_size: int | None) -> None:
    """Writes checkpoint 0, with the padding rows that Dopamine expects for `stack_size`."""
    episodes = common.as_steps(dataset)
    stack = stack_size or (4 if arrays.is_image(dataset.get_observation_shape()) else 1)
    observations = common.without_grey_axis(dataset.observations)
    actions = dataset.actions
    rows = sum(len(episode.rewards) + stack - 1 for episode in episodes)
    buffer = OutOfGraphReplayBuffer._without_gin(
        observation_shape=observations.shape[1:],
        stack_size=stack,
        replay_capacity=rows + 1,
        batch_size=32,
        observation_dtype=observations.dtype,
        action_shape=actions.shape[1:],
        action_dtype=actions.dtype,
        checkpoint_duration=None,
        storage=QUIETLY_COMPRESSED,
        seed=0,
    )
    with buffer:
        for observed, taken, rewards, terminal in episodes:
            flags = np.full(len(rewards), STEP, np.uint8)
            flags[-1] = STEP | TERMINAL if terminal else FINAL
            columns = common.without_grey_axis(observed), taken, rewards, flags & TERMINAL != 0
            for start in range(0, len(flags), _ROWS_AT_ONCE):
                block = slice(start, start + _ROWS_AT_ONCE)
                buffer._engine.add_run(0, [column[block] for column in columns], flags[block])
        buffer.save(path, 0)
