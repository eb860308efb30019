"""Storing whole transitions, each observation once.

A step's next observation goes into a final row. While the episode may go on, that row is OPEN, and
the next step turns it into a step by adding its action and reward.

Observations may arrive as stacks. Then a row holds only the newest frame, and an episode's first
stack is spread over context rows. Nothing is taken on trust: each stack must be the one before it,
moved on by one frame.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from replay.core.engine import Engine
from replay.core.episodes import (
    CONTEXT,
    FINAL,
    OPEN,
    START,
    STEP,
    TERMINAL,
    EpisodeArrays,
    claim_slot,
    newest_slot,
    set_flags,
)
from replay.core.fields import Field
from replay.core.inbox import Inbox, first_lines, store_line
from replay.core.jit import inlined, kernel, prepared
from replay.core.memory import address_of, clear_bytes, copy_bytes, memcmp, pointer
from replay.core.priorities import PriorityArrays, set_priority

_BYTES_AT_ONCE = 1 << 24
# A line of the table of parts: the addresses of the observations, of the next ones, of each
# stream's latest, of the frames to store and of the mask; then the part's sizes.
_NOW, _NEXT, _LATEST, _FRAMES, _MASK, _BYTES, _DEPTH, _WIDTH = range(8)


class Part(NamedTuple):
    """One array of an observation, as it arrives. It is named after its column."""

    field: Field
    depth: int  # How many frames it holds. They take turns, `width` bytes at a time.
    width: int


class NotSlidingError(ValueError):
    """A stack is not the one before it, moved on by one frame."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"The stacks of {name} do not slide: each must be the one before it, less its oldest "
            "frame and with a new one last. Check the stack's size and axis, and that the "
            "observation after an episode's last step is not that of a reset."
        )


class TransitionWriter:
    """Adds checked transitions to an engine, whose first columns are those of `parts`.

    A transition is given as a list: the parts of its observation, those of the next one, a value
    for each other column, and then `terminated`, `truncated` and the priority.
    """

    def __init__(self, engine: Engine, parts: Sequence[Part]) -> None:
        self._engine = engine
        self._parts = parts
        streams = engine.ring.num_streams
        # For each part, the next observation of each stream's newest step.
        self.latest = [np.zeros((streams, *p.field.shape), p.field.dtype) for p in parts]
        self._step_bytes = max(1, sum(2 * part.field.nbytes for part in parts))
        self._single = _Steps(engine, parts, self.latest, 1)
        self._block = self._single

    def add(self, stream: int, transition: Sequence[Any]) -> None:
        """Adds one transition."""
        steps = self._single
        with self._engine.lock:
            for place, target, index in steps.first_lines:
                target[index] = transition[place]
            steps.first_stream[0] = stream
            self._store(steps, 1, steps.most_rows)

    def add_batch(self, streams: np.ndarray, transitions: Sequence[np.ndarray]) -> None:
        """Adds one transition to each of some distinct streams."""
        with self._engine.lock:
            steps = self._filled(streams, transitions, slice(None), len(streams))
            self._store(steps, len(streams), steps.most_rows)

    def extend(self, stream: int, transitions: Sequence[np.ndarray]) -> None:
        """Adds consecutive transitions to one stream, some megabytes at a time."""
        total = len(transitions[0])
        size = max(1, _BYTES_AT_ONCE // self._step_bytes)
        blocks = [(slice(at, at + size), min(size, total - at)) for at in range(0, total, size)]
        with self._engine.lock:
            for block, count in blocks[1:]:  # A refusal must come before the first change.
                self._split(self._filled(stream, transitions, block, count), count)
            for block, count in blocks:
                steps = self._filled(stream, transitions, block, count)
                self._store(steps, count, count * steps.most_rows)

    def cut(self, stream: int) -> None:
        """Ends a stream's open episode as a time limit would."""
        self._engine.cut(stream)

    def _filled(
        self, streams: Any, transitions: Sequence[np.ndarray], block: slice, count: int
    ) -> "_Steps":
        if self._block.size < count:
            self._block = _Steps(self._engine, self._parts, self.latest, count)
        self._block.values.streams[:count] = streams
        for array, values in zip(self._block.arrays, transitions, strict=True):
            array[:count] = values[block]
        return self._block

    def _split(self, steps: "_Steps", count: int) -> int:
        frames = steps.split(count)
        if frames < 0:
            raise NotSlidingError(self._parts[~frames].field.name)
        return frames

    def _store(self, steps: "_Steps", count: int, rows: int) -> None:
        self._engine.before_adding(rows)
        if steps.is_plain and steps.split_and_commit(count):  # One call instead of two.
            return
        frames = self._split(steps, count)
        for encode in steps.frames.encoders:
            encode(frames)
        for encode in steps.values.encoders:
            encode(count)
        steps.commit(count)


class SlideCheck:
    """Refuses a part's stacks as a `TransitionWriter` would, for a caller that has no engine."""

    def __init__(self, part: Part) -> None:
        self._field = part.field
        self._mask = _shared_bytes(part)
        line = np.zeros(_WIDTH + 1, np.int64)
        line[_MASK:] = address_of(self._mask), part.field.nbytes, part.depth, part.width
        self._slides = prepared(_slides, line, later=(0, 0))

    def __call__(self, now: Any, after: Any) -> None:
        """Raises unless `after` is `now`, moved on by one frame. Both have the part's shape."""
        now = np.ascontiguousarray(now, self._field.dtype)
        after = np.ascontiguousarray(after, self._field.dtype)
        if not self._slides(address_of(now), address_of(after)):
            raise NotSlidingError(self._field.name)


class _Steps:
    """Room for `size` transitions, with the kernels that store them."""

    def __init__(
        self, engine: Engine, parts: Sequence[Part], latest: list[np.ndarray], size: int
    ) -> None:
        self.size = size
        context = max(part.depth for part in parts) - 1
        self.most_rows = context + 2  # Those of a step that starts an episode.
        names = list(engine.ring.fields)
        self.frames = Inbox(engine.ring, names[: len(parts)], size * self.most_rows)
        self.values = Inbox(engine.ring, names[len(parts) :], size)
        now, after = ([np.zeros((size, *a.shape[1:]), a.dtype) for a in latest] for _ in range(2))
        ends = np.zeros((2, size), np.bool_)  # Terminated, and truncated.
        priorities = np.zeros(size)
        self.arrays = [*now, *after, *self.values.values, *ends, priorities]
        self.first_lines = first_lines(self.arrays)
        self.first_stream = self.values.streams.data

        self._masks = list(map(_shared_bytes, parts))
        arrays = zip(now, after, latest, self.frames.values, self._masks, strict=True)
        table = np.array(
            [
                (*map(address_of, each), part.field.nbytes, part.depth, part.width)
                for each, part in zip(arrays, parts, strict=True)
            ]
        )
        starts = np.zeros(size, np.bool_)
        common = engine.episodes.arrays, table, context, self.values.streams, ends, starts
        self.split = prepared(_split, *common, self.frames.streams, later=(0,))
        stored = engine.priority_arrays, priorities, self.frames.table, self.values.table
        self.commit = prepared(_commit, *common, *stored, later=(0,))
        self.is_plain = not (self.frames.encoders or self.values.encoders)
        both = common, self.frames.streams, stored
        self.split_and_commit = prepared(_split_and_commit, *both, later=(0,))


def _shared_bytes(part: Part) -> np.ndarray:
    """0xFF for each byte of a stack that is not of its newest frame, and 0 for the others."""
    frames = np.arange(part.field.nbytes) // max(1, part.width) % part.depth
    return np.where(frames < part.depth - 1, np.uint8(0xFF), np.uint8(0))


@kernel
def _split(
    episodes: EpisodeArrays,
    parts: np.ndarray,
    context: int,
    streams: np.ndarray,
    ends: np.ndarray,
    starts: np.ndarray,
    frame_streams: np.ndarray,
    count: int,
) -> int:
    """Finds the steps that start an episode, and lists the frames to store. The ring is only read.

    Returns how many frames there are or, if a part's stack does not slide, `~part`.
    """
    line = 0
    for step in range(count):
        stream = streams[step]
        follows = step > 0 and streams[step - 1] == stream
        if follows:
            goes_on = not (ends[0, step - 1] or ends[1, step - 1])
        else:
            goes_on = episodes.flags[newest_slot(episodes, stream)] & OPEN != 0
        for part in range(len(parts)):
            size = parts[part, _BYTES]
            now = parts[part, _NOW] + step * size
            after = parts[part, _NEXT] + step * size
            before = after - size if follows else parts[part, _LATEST] + stream * size
            goes_on = goes_on and memcmp(now, before, size) == 0
            if parts[part, _DEPTH] > 1 and not _slides(parts[part], now, after):
                return ~part
        starts[step] = not goes_on
        for age in range(context if starts[step] else -1, -2, -1):  # -1 is the next observation.
            frame_streams[line] = stream
            for part in range(len(parts)):
                stack = parts[part, _NEXT if age < 0 else _NOW] + step * parts[part, _BYTES]
                _take_frame(parts[part], stack, max(age, 0), line)
            line += 1
    return line


@kernel
def _slides(part: np.ndarray, now_at: int, after_at: int) -> bool:
    """One pass with a mask and no branch, which vectorises however the frames are interleaved."""
    now = pointer(now_at + part[_WIDTH], np.uint8)
    after = pointer(after_at, np.uint8)
    mask = pointer(part[_MASK], np.uint8)
    differences = np.uint8(0)
    for byte in range(part[_BYTES] - part[_WIDTH]):
        differences = np.uint8(differences | (now[byte] ^ after[byte]) & mask[byte])
    return bool(differences == 0)


@kernel
def _take_frame(part: np.ndarray, stack: int, age: int, line: int) -> None:
    """Copies a stack's frame to a line of the inbox. Its newest has age 0; too old are zeros."""
    depth = part[_DEPTH]
    width = part[_WIDTH]
    size = part[_BYTES] // depth
    frame = part[_FRAMES] + line * size
    first = stack + (depth - 1 - age) * width
    if age >= depth:
        clear_bytes(frame, size)
    elif width >= 16 or width == size:
        for start in range(0, size, max(1, width)):
            copy_bytes(frame + start, first + start * depth, width)
    else:  # Too short for a call to memcpy.
        for byte in range(width):
            for start in range(0, size, width):
                copy_bytes(frame + start + byte, first + start * depth + byte, 1)


@inlined
def _append_frame(
    episodes: EpisodeArrays,
    priorities: PriorityArrays,
    frames: np.ndarray,
    values: np.ndarray,
    stream: int,
    line: int,
    flags: int,
) -> None:
    slot = claim_slot(episodes, stream)
    store_line(frames, line, slot)
    store_line(values, -1, slot)
    set_flags(episodes, slot, flags)
    set_priority(priorities, slot, 0.0)


@kernel
def _commit(
    episodes: EpisodeArrays,
    parts: np.ndarray,
    context: int,
    streams: np.ndarray,
    ends: np.ndarray,
    starts: np.ndarray,
    priorities: PriorityArrays,
    new_priorities: np.ndarray,
    frames: np.ndarray,
    values: np.ndarray,
    count: int,
) -> None:
    """Stores the steps, and the frames that `_split` listed."""
    line = 0
    for step in range(count):
        stream = streams[step]
        slot = newest_slot(episodes, stream)
        flags = STEP | TERMINAL if ends[0, step] else STEP
        if starts[step]:
            set_flags(episodes, slot, episodes.flags[slot] & ~OPEN)  # As at a time limit.
            for _ in range(context + 1):
                _append_frame(episodes, priorities, frames, values, stream, line, 0)
                line += 1
            slot = newest_slot(episodes, stream)
            flags |= START | CONTEXT if context else START
        store_line(values, step, slot)
        set_flags(episodes, slot, flags)
        set_priority(priorities, slot, new_priorities[step])
        flags = FINAL if ends[0, step] or ends[1, step] else FINAL | OPEN
        _append_frame(episodes, priorities, frames, values, stream, line, flags)
        line += 1
        for part in range(len(parts)):
            size = parts[part, _BYTES]
            copy_bytes(parts[part, _LATEST] + stream * size, parts[part, _NEXT] + step * size, size)


@kernel
def _split_and_commit(
    common: tuple[Any, ...], frame_streams: np.ndarray, stored: tuple[Any, ...], count: int
) -> bool:
    """Both, for columns that need no encoding in between. False if a stack does not slide."""
    if _split(*common, frame_streams, count) < 0:
        return False
    _commit(*common, *stored, count)
    return True
