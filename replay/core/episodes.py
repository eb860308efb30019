"""Where episodes start and end, what may be sampled, and which slots a sample is made of.

One byte of flags describes each row. A step that is not terminal is always followed, in its
stream, by a step or the final row of the same episode; a terminal one may have a final row.
Padding rows have no flags, and nothing here needs them to exist.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from replay.core.gather import NO_ROW
from replay.core.jit import LINE, brief, inlined, kernel, prefetch, prepared
from replay.core.ring import Ring

STEP = 1  # An action was taken on this row's observation.
FINAL = 2  # An episode's last observation; no action was taken on it.
TERMINAL = 4  # With STEP: the action ended the episode for good.
START = 8  # The episode's first row.
_GOING = STEP | TERMINAL  # Of these, a row whose episode goes on has only STEP.

# How start slots are located: within their episodes, literally, or leaving out the unsampleable.
EPISODIC, LITERAL, SIFTED = range(3)

_KERNEL_DTYPES = frozenset(map(np.dtype, "?bhiqBHIQfdFD"))


class Windows(NamedTuple):
    """What `Episodes.locate` works out for N start slots."""

    # [2 or 3, N, K], oldest first: the stack at the window's first row, at the row after the
    # window and, if there is a third plane, at the window's last row.
    grids: np.ndarray
    lengths: np.ndarray  # [N]: the steps that each window covers
    terminals: np.ndarray  # [N] bool
    discounts: np.ndarray  # [N] float32
    keys: np.ndarray  # [N] int64
    indices: np.ndarray  # [N] int32 or int64


def empty_windows(planes: int, count: int, stack_size: int, index: np.dtype) -> Windows:
    """Lengths start at 1, which is all that they can be if only slots are located."""
    rest = (np.empty(count, dtype) for dtype in (np.bool_, np.float32, np.int64, index))
    return Windows(np.empty((planes, count, stack_size), np.int64), np.ones(count, np.int64), *rest)


class Episodes:
    """The flags of a ring's rows, and the stacks, windows and sequences that they allow."""

    def __init__(self, ring: Ring, stack_size: int, horizon: int, gamma: float) -> None:
        self._ring = ring
        self.stack_size = stack_size
        self.horizon = horizon
        self.powers = np.array([gamma**step for step in range(horizon + 1)], np.float32)
        self.flags = np.zeros(ring.capacity, np.uint8)
        self.steps = 0
        self._view()

    def _view(self) -> None:
        # Single items are read and written several times faster through these.
        self._flags, self._counts = self.flags.data, self._ring.counts.data

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if not isinstance(v, memoryview)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._view()

    def recount(self) -> None:
        """Call after changing `flags` directly."""
        self.steps = sum(
            int(np.count_nonzero(self.flags[slots.start : slots.stop] & STEP))
            for slots in self._ring.written()
        )

    def is_open(self, stream: int) -> bool:
        """Whether the stream's next row continues an episode."""
        size = self._ring.stream_capacity
        newest = stream * size + (self._counts[stream] - 1) % size
        return self._flags[newest] & _GOING == STEP

    def cut(self, stream: int) -> None:
        """Closes an open episode by making its last step the final row."""
        if self.is_open(stream):
            slot = self._ring.newest(stream)
            self._flags[slot] = FINAL | self._flags[slot] & START
            self.steps -= 1

    def terminate(self, stream: int, back: int = 0) -> None:
        """Makes a step terminal after the fact: the newest, or the one before a final row."""
        size = self._ring.stream_capacity
        slot = stream * size + (self._counts[stream] - 1 - back) % size
        if self._flags[slot] & STEP:
            self._flags[slot] |= TERMINAL

    def extend(self, stream: int, flags: int) -> int:
        """`append` for one row of an open episode. If none is open it returns -1 instead."""
        size, count, known = self._ring.stream_capacity, self._counts[stream], self._flags
        first = stream * size
        if known[first + (count - 1) % size] & _GOING != STEP:
            return -1
        slot = first + count % size
        self.steps += (flags & STEP) - (known[slot] & STEP)
        known[slot] = flags
        self._counts[stream] = count + 1
        return slot

    def append(
        self, streams: np.ndarray, flags: np.ndarray, padding: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Claims a row in each stream. Returns their slots, and those of the padding before."""
        ring = self._ring
        slots = np.empty(len(streams) * (1 + padding), np.int64)
        used, gained = _append(
            self.flags, ring.counts, ring.stream_capacity, streams, flags, padding, slots
        )
        self.steps += gained
        return slots[: len(streams)], slots[len(streams) : used]

    def sampleable(self, slots: np.ndarray) -> np.ndarray:
        """Which slots hold a step whose stack is still there and whose window is known."""
        ring = self._ring
        result = np.empty(len(slots), np.bool_)
        _sampleable(
            self.flags, ring.counts, ring.stream_capacity, self.stack_size, self.horizon,
            slots, result,
        )  # fmt: skip
        return result

    def locator(
        self, starts: np.ndarray, way: int, out: Windows, wanted: np.ndarray
    ) -> Callable[[], bool]:
        """A function that fills `out` for the slots then in `starts`. `NO_ROW` gives zeros.

        It returns whether there were enough slots. Only sifting needs more than `out` holds.

        A literal stack or window is simply the neighbouring slots, whatever they hold, and so is
        that of a slot that is no step or has lost its history. Otherwise a frame that is not
        stored, before an episode's start or after its newest row, is `NO_ROW`.

        Meanwhile it prefetches, for each (address, row size, length) in `wanted`, that many bytes
        from `address + slot * row size` on.
        """
        ring = self._ring
        state = self.flags, ring.counts, ring.key_offsets, ring.stream_capacity, self.powers
        return prepared(_locate, *state, *out, starts, way, wanted)

    def reward_summer(self, rewards: Any, windows: Windows, out: np.ndarray) -> Callable[[], None]:
        """A function that fills `out` `[N, R]` with each window's discounted sum of `rewards`."""
        if not isinstance(rewards, np.ndarray) or rewards.dtype not in _KERNEL_DTYPES:
            return functools.partial(self._sum_copied_rewards, rewards, windows, out)
        column = rewards.reshape(len(rewards), -1), self._ring.stream_capacity, self.powers
        return prepared(_sum_rewards, *column, windows.indices, windows.lengths, out)

    def _sum_copied_rewards(self, rewards: Any, windows: Windows, out: np.ndarray) -> None:
        """For a column that a kernel cannot read: compressed, or of float16."""
        size, starts = self._ring.stream_capacity, windows.indices.clip(0)[:, None]
        slots = starts // size * size + (starts + np.arange(self.horizon)) % size  # [N, n]
        copy = rewards[slots].reshape(slots.size, out.shape[1])
        copy = copy.astype(np.result_type(copy, np.float32))
        sums = np.empty(out.shape, copy.dtype)
        firsts = np.arange(len(slots)) * self.horizon
        _sum_rewards(copy, self.horizon, self.powers, firsts, windows.lengths, sums)
        out[...] = sums

    def following(self, starts: np.ndarray, length: int) -> np.ndarray:
        """`[B, T]`: the steps from each start on, and `NO_ROW` past the last one of its episode."""
        ring = self._ring
        slots = np.full((len(starts), length), NO_ROW, np.int64)
        _following(self.flags, ring.counts, ring.stream_capacity, starts, slots)
        return slots


@inlined
def _place(counts: np.ndarray, size: int, slot: int) -> tuple[int, int, int, int]:
    """A slot's stream, the stream's first slot, and the older and the newer rows that it holds."""
    stream = slot // size if slot >= size else 0
    count = counts[stream]
    # Unsigned, the remainder needs no correction for its sign.
    newer = int(np.int64(np.uint64(count - 1 - slot + (stream + 1) * size) % np.uint64(size)))
    return stream, stream * size, min(count, size) - 1 - newer, newer


@inlined
def _shift(slot: int, by: int, first: int, size: int) -> int:
    """The slot `by` rows on in the same stream, for |by| <= size."""
    slot += by
    if slot >= first + size:
        return slot - size
    return slot + size if slot < first else slot


@inlined
def _history(flags: np.ndarray, slot: int, first: int, size: int, older: int, stack: int) -> int:
    """How many earlier rows are in a slot's stack, or -1 if one of them has been overwritten."""
    count = 0
    while count < stack - 1 and not flags[_shift(slot, -count, first, size)] & START:
        count += 1
    return count if count <= older else -1


@inlined
def _window(flags: np.ndarray, slot: int, first: int, size: int, newer: int, horizon: int) -> int:
    """The steps in a slot's window: 0 if it is no step, and negated if more are still to come."""
    length, row = 0, flags[slot]
    while length < horizon and row & STEP:
        length += 1
        if row & TERMINAL:
            break
        if length > newer:
            return -length
        row = flags[_shift(slot, length, first, size)]
    return length


@brief
def _sampleable(
    flags: np.ndarray,
    counts: np.ndarray,
    size: int,
    stack: int,
    horizon: int,
    slots: np.ndarray,
    out: np.ndarray,
) -> None:
    for slot in slots:
        prefetch(np.int64(flags.ctypes.data) + slot)
    for i, slot in enumerate(slots):
        out[i] = False
        if 0 <= slot < size * len(counts):
            _, first, older, newer = _place(counts, size, slot)
            if _window(flags, slot, first, size, newer, horizon) > 0:
                out[i] = _history(flags, slot, first, size, older, stack) >= 0


@brief
def _locate(
    flags: np.ndarray,
    counts: np.ndarray,
    key_offsets: np.ndarray,
    size: int,
    powers: np.ndarray,
    grids: np.ndarray,
    lengths: np.ndarray,
    terminals: np.ndarray,
    discounts: np.ndarray,
    keys: np.ndarray,
    indices: np.ndarray,
    slots: np.ndarray,
    way: int,
    wanted: np.ndarray,
) -> bool:
    stack, horizon, found = grids.shape[2], len(powers) - 1, 0
    for slot in slots[: len(indices)]:
        prefetch(np.int64(flags.ctypes.data) + slot)
    for slot in slots:
        if found == len(indices):
            break
        i = np.uint64(found)
        indices[i] = slot
        found += 1
        if slot == NO_ROW:
            for plane in range(len(grids)):
                for k in range(stack):
                    grids[plane, i, k] = NO_ROW
            lengths[i], terminals[i], discounts[i], keys[i] = 0, False, 0, -1
            continue
        for column in range(len(wanted)):
            at = wanted[column, 0] + slot * wanted[column, 1]
            for line in range(at & -LINE, at + wanted[column, 2], LINE):
                prefetch(line)
        stream, first, older, newer = _place(counts, size, slot)
        history = length = 0
        if way != LITERAL:
            history = _history(flags, slot, first, size, older, stack)
            length = _window(flags, slot, first, size, newer, horizon)
        if way == SIFTED and (history < 0 or length <= 0):
            found -= 1
            continue
        length = abs(length)
        as_stored = history < 0 or length == 0
        if as_stored:
            history, length = stack, 1
            while length < horizon and not flags[_shift(slot, length - 1, first, size)] & TERMINAL:
                length += 1
        terminal = flags[_shift(slot, length - 1, first, size)] & TERMINAL != 0
        for k in range(stack):
            back = stack - 1 - k
            grids[0, i, k] = _shift(slot, -back, first, size) if back <= history else NO_ROW
            back -= length
            grids[1, i, k] = _shift(slot, -back, first, size) if back <= history else NO_ROW
            if len(grids) == 3:
                grids[2, i, k] = _shift(slot, -back - 1, first, size) if back < history else NO_ROW
        if not as_stored:
            after = flags[_shift(slot, length, first, size)]
            if length > newer or (terminal and after != FINAL):
                grids[1, i, stack - 1] = NO_ROW
        lengths[i], terminals[i], discounts[i] = length, terminal, 0 if terminal else powers[length]
        keys[i] = (counts[stream] - 1 - newer + key_offsets[stream]) * len(counts) + stream
    return found == len(indices)


@brief
def _sum_rewards(
    rewards: np.ndarray,
    size: int,
    powers: np.ndarray,
    slots: np.ndarray,
    lengths: np.ndarray,
    out: np.ndarray,
) -> None:
    if len(powers) == 2 and out.shape[1] == 1:  # The usual case is worth a loop of its own.
        for i in range(len(slots)):
            out[i, 0] = powers[0] * rewards[np.uint64(slots[i]), 0] if lengths[i] else 0
        return
    for i in range(len(slots)):
        slot = np.int64(slots[i])
        first = slot // size * size if lengths[i] > 1 else 0
        for item in range(out.shape[1]):
            if lengths[i] == 0:
                out[i, item] = 0
                continue
            total = powers[0] * rewards[slot, item]
            for step in range(1, lengths[i]):
                total += powers[step] * rewards[_shift(slot, step, first, size), item]
            out[i, item] = total


@kernel
def _following(
    flags: np.ndarray, counts: np.ndarray, size: int, starts: np.ndarray, out: np.ndarray
) -> None:
    for i, start in enumerate(starts):
        _, first, _, newer = _place(counts, size, start)
        for step in range(min(out.shape[1], newer + 1)):
            slot = _shift(start, step, first, size)
            if not flags[slot] & STEP:
                break
            out[i, step] = slot
            if flags[slot] & TERMINAL:
                break


@brief
def _append(
    flags: np.ndarray,
    counts: np.ndarray,
    size: int,
    streams: np.ndarray,
    new_flags: np.ndarray,
    padding: int,
    slots: np.ndarray,
) -> tuple[int, int]:
    used, gained = len(streams), 0
    for i, stream in enumerate(streams):
        first, row = stream * size, new_flags[i]
        if flags[first + (counts[stream] - 1) % size] & _GOING != STEP:
            row |= START
            for _ in range(padding):
                slot = slots[used] = first + counts[stream] % size
                gained -= flags[slot] & STEP
                flags[slot] = 0
                counts[stream] += 1
                used += 1
        slot = slots[i] = first + counts[stream] % size
        gained += (row & STEP) - (flags[slot] & STEP)
        flags[slot] = row
        counts[stream] += 1
    return used, gained


@kernel
def arrange(grids: np.ndarray, repeat_first: bool, newest_first: bool, out: np.ndarray) -> None:
    """Copies stacks, with an episode's first frame in place of the zeros before it, or reversed."""
    stack = grids.shape[2]
    for plane in range(len(grids)):
        for i in range(grids.shape[1]):
            later = NO_ROW
            for back in range(stack):
                slot = grids[plane, i, stack - 1 - back]
                later = later if slot == NO_ROW and repeat_first else slot
                out[plane, i, back if newest_first else stack - 1 - back] = later
