"""The frame memory: one uint8 frame a step, sampled as stacks with the newest frame first."""

import contextlib
import math
import os
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from replay.checkpoint import names, writer
from replay.checkpoint.background import Saves
from replay.checkpoint.loader import CheckedLoad
from replay.checkpoint.picklable import Picklable
from replay.checkpoint.saved import open_of_kind
from replay.core.engine import Engine
from replay.core.episodes import FINAL, START, STEP, TERMINAL
from replay.core.fields import Field, checker, convert
from replay.core.randomness import Randomness
from replay.core.recipes import AFTER, FIRST, Element, Recipe
from replay.core.ring import Ring
from replay.core.samplers import Rule
from replay.core.storage import make_columns
from replay.util import forks
from replay.util.checks import whole_number
from replay.util.folders import Folder
from replay.util.interrupts import see_through
from replay.util.paths import Location

__all__ = ["ActionReplayMemory", "ActionReplayMemoryEff"]

_KIND = "frame_memory"
_ACTION = Field("action", (), np.dtype(np.int32))
_REWARD = Field("reward", (), np.dtype(np.float32))
_check_action = checker(_ACTION)
_check_reward = checker(_REWARD, finite=True)
_check_terminal = checker(Field("is_terminal", (), np.dtype(np.bool_)))


class ActionReplayMemory(Picklable):
    """The latest `max_size` frames, with the action and the reward of each.

    States are `[H, W, window_length]`. Storage is allocated by the first `append`, which also
    fixes the frame's shape. Any thread may call any method.
    """

    _OWN = frozenset(
        {"_max_size", "_window", "_capacity", "_storage", "_recipe", "_engine", "_lock"}
    )

    def __init__(
        self,
        max_size: int,
        window_length: int,
        *,
        seed: int | None = None,
        storage: str = "memory",
        storage_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._max_size = whole_number("max_size", max_size)
        self._window = window = whole_number("window_length", window_length)
        # Beyond the caller's slots lie the history of the oldest and, since that one may be a
        # final frame, one row for the step that answers for it.
        self._capacity = self._max_size + window
        make_columns([], self._capacity, 1, storage, storage_dir)  # Refuses bad options now.
        # A folder that has no effect has now been warned of, which is enough.
        self._storage = {
            "storage": storage,
            "storage_dir": storage_dir if storage == "disk" else None,
        }
        self._arguments = {"max_size": self._max_size, "window_length": window, **self._storage}
        self._randomness = Randomness(seed)
        self._recipe = Recipe(
            (
                Element("state", "observation", FIRST, window),
                Element("next_state", "observation", AFTER, window),
                Element("reward", "reward"),
                Element("action", "action"),
            ),
            sums=(),
            newest_first=True,
        )
        self._engine: Engine | None = None
        self._saves = Saves()
        self._lock = forks.new_lock()  # Guards `_engine`, and is taken before the engine's own.

    @property
    def max_size(self) -> int:
        """The number of slots."""
        return self._max_size

    @property
    def window_length(self) -> int:
        """The number of frames in a state."""
        return self._window

    def __len__(self) -> int:
        """The slots in use, final frames included."""
        engine = self._engine
        return min(engine.ring.counts.item(0), self._max_size) if engine else 0

    def __bool__(self) -> bool:
        return True

    @property
    def _filled_size(self) -> int:
        return len(self)

    def size(self) -> int:
        """The bytes allocated, frames included. It is 0 until the first `append`."""
        with self._lock:
            return self._engine.nbytes if self._engine else 0

    def append(self, state: ArrayLike, action: int, reward: float) -> None:
        """Stores channel 0 of `state`, the action taken on it, and the reward that this earned."""
        with self._lock:
            row = self._frame("state", state), _check_action(action), _check_reward(reward)
            engine = self._engine or self._new_engine(row[0].shape, **self._storage)
            engine.add(0, row, STEP)
            self._engine = engine  # Last, so that only a stored frame fixes the shape.

    def end_episode(self, final_state: ArrayLike | None, is_terminal: bool) -> None:
        """Closes the open episode, if there is one. At a time limit, `is_terminal` is False.

        If the final state is lost, pass None: the last step's frame becomes the final one.
        """
        terminal = _check_terminal(is_terminal)
        if final_state is None and terminal:
            raise ValueError("A terminal needs its final_state, got None.")
        with self._lock:
            frame = None if final_state is None else self._frame("final_state", final_state)
            if self._engine is None:
                return
            if frame is None:
                self._engine.cut(0)
            elif self._engine.episodes.is_open(0):
                self._engine.add(0, (frame, 0, 0.0), FINAL | TERMINAL if terminal else FINAL)

    def insert(
        self,
        cur_state: ArrayLike,
        next_state: ArrayLike,
        action: int,
        reward: float,
        is_terminal: bool,
    ) -> None:
        """Appends a step. Only a terminal one keeps `next_state`, which ends its episode."""
        terminal = _check_terminal(is_terminal)
        with self._lock:
            if not terminal:
                self.append(cur_state, action, reward)
                return
            self._frame("next_state", next_state, self._frame("cur_state", cur_state).shape)
            _check_action(action)
            _check_reward(reward)
            before = self._written()

            def change() -> None:
                if self._written() == before:
                    self.append(cur_state, action, reward)
                self.end_episode(next_state, True)

            see_through(change)  # Or the next episode would seem to go on from this step.

    def _written(self) -> int:
        return self._engine.ring.counts.item(0) if self._engine else 0

    def sample(
        self, batch_size: int | None, indexes: Sequence[int] | np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """(states, next_states, rewards, actions, terminals), of uniform draws or of `indexes`.

        The newest step of an open episode is never drawn. Named in `indexes`, it has zeros for
        the frame that is still to come.
        """
        with self._lock:
            engine = self._filled_engine("sample")
            with engine.lock:
                if indexes is None:
                    slots = self._draw(engine, whole_number("batch_size", batch_size))
                else:
                    slots = self._steps_at(engine, indexes)
                got = engine.planner(self._recipe, slots.shape).plan(slots).fill()
        return got["state"], got["next_state"], got["reward"], got["action"], got["terminal"]

    def survey(self, i: int) -> np.ndarray:
        """A copy of the `[H, W]` frame in slot `i` modulo `len(self)`."""
        with self._lock:
            engine = self._filled_engine("survey")
            engine.before_reading()
            ring = engine.ring
            slot = self._ring_slots(ring, whole_number("i", i, -math.inf) % len(self))
            return np.array(ring.columns["observation"].rows[slot])

    def reseed(self, seed: int | None) -> None:
        """Draws from now on as a memory built with this seed would."""
        with self._lock:
            self._randomness.reseed(seed)

    def clear(self) -> None:
        """Empties the memory and frees its storage. The next frame may have any shape."""
        with self._saves.closing(), self._lock:
            engine = self._engine
            self._engine = None
            if engine:
                engine.close()

    def save(
        self, directory: Location | Folder, number: int, *, wait: bool = True
    ) -> Future[None] | None:
        """Writes a checkpoint, which replaces any of that number only once it is whole.

        With `wait=False` it returns a future, as `replay.ReplayBuffer.save` does.
        """
        suffix = whole_number("number", number, 0)
        self._saves.wait()  # Other threads go on meanwhile.
        with self._lock:
            engine = self._engine or self._new_engine(())
            with engine.lock:
                return writer.save(
                    self._saves, directory, suffix, engine, self._settings(), wait=wait
                )

    def load(self, directory: Location | Folder, suffix: int | str) -> None:
        """Replaces the content and the generator's state, or raises and changes nothing."""
        self._saves.settle()
        saved = open_of_kind(directory, suffix, _KIND)
        saved.require_settings(self._settings())
        shape = saved.file(names.column("observation")).column_header().shape[1:]
        with self._lock, contextlib.ExitStack() as on_failure:
            # A checkpoint from before the first `append` has no frame shape.
            engine = self._engine if shape else None
            if engine is None:
                engine = self._new_engine(shape, **self._storage)
                on_failure.callback(engine.close)
            with engine.lock:
                CheckedLoad(saved, engine, strict=True).apply()
            if shape:
                on_failure.pop_all()
                self._engine = engine
            else:
                ActionReplayMemory.clear(self)

    def _freeze(self, folder: Folder) -> None:
        ActionReplayMemory.save(self, folder, 0)

    def _thaw(self, arguments: dict[str, Any], folder: Folder) -> None:
        ActionReplayMemory.__init__(self, **arguments)
        ActionReplayMemory.load(self, folder, 0)

    def _new_engine(self, shape: tuple[int, ...], **storage: Any) -> Engine:
        fields = [Field("observation", shape, np.dtype(np.uint8)), _ACTION, _REWARD]
        return Engine(fields, self._capacity, self._randomness, stack_size=self._window, **storage)

    def _filled_engine(self, purpose: str) -> Engine:
        if self._engine is None or not len(self):
            raise RuntimeError(f"Cannot {purpose} an empty memory. Append some steps first.")
        return self._engine

    def _frame(self, name: str, state: Any, shape: tuple[int, ...] | None = None) -> np.ndarray:
        """Channel 0 as uint8. Its shape must be the stored frames', or else `shape`."""
        state = np.asarray(state)
        if self._engine is not None:
            shape = self._engine.ring.fields["observation"].shape
        fits = state.shape == (*(shape or state.shape[:-1]), self._window)
        if not fits or state.ndim < 2 or not state.size:
            expected = ", ".join(map(str, shape or "HW"))
            raise ValueError(
                f"{name} has shape {state.shape}, expected ({expected}, {self._window})."
            )
        frame = state[..., 0]
        if frame.dtype == np.uint8:
            return frame
        return convert(Field(name, frame.shape, np.dtype(np.uint8)), np.ascontiguousarray(frame))

    def _ring_slots(self, ring: Ring, slots: Any) -> Any:
        """Where the ring holds the rows that a ring of just `max_size` would hold in `slots`."""
        newest = ring.counts.item(0) - 1
        return (newest - (newest - slots) % self._max_size) % self._capacity

    def _draw(self, engine: Engine, count: int) -> np.ndarray:
        written = engine.ring.counts.item(0)
        hidden = min(written, self._capacity) - len(self)

        slots = engine.sampler.draw(count, Rule(engine.windows.drawable, margins=(hidden, 1)))
        if len(slots) < count:
            raise RuntimeError(
                "Cannot sample: no stored step has its next frame yet. Append another step, or "
                "end the episode."
            )
        return slots

    def _steps_at(self, engine: Engine, indexes: Any) -> np.ndarray:
        """The ring's slots for the caller's, with the step before it in place of a final frame."""
        given = np.asarray(indexes)
        if given.ndim != 1 or given.dtype.kind not in "iu" or not len(given):
            raise ValueError(f"indexes must list one or more whole numbers, got {indexes!r}.")
        if (outside := (given < 0) | (given >= len(self))).any():
            raise IndexError(f"indexes must be in [0, {len(self)}), got {given[outside][0]}.")
        slots = self._ring_slots(engine.ring, given.astype(np.int64))
        flags = engine.episodes.flags[slots]
        if (alone := flags == FINAL | START).any():
            raise IndexError(f"Slot {given[alone][0]} is all of an episode that has no step left.")
        return (slots - (flags == FINAL)) % self._capacity

    def _settings(self) -> dict[str, Any]:
        return {"kind": _KIND, "max_size": self._max_size, "window_length": self._window}


ActionReplayMemoryEff = ActionReplayMemory
