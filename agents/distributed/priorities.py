"""A step's first priority, from the action values that its collector acted on."""

import collections
from typing import Any

import numpy as np

from replay import OutOfGraphReplayBuffer
from replay.core.gather import NO_ROW

SMALLEST_PRIORITY = 1e-6  # A step of priority 0 would never be drawn, and so never corrected.


class PrioritizingWriter:
    """Holds steps back until their windows are known, and writes them with `|n-step TD error|`.

    A small buffer, whose observations are the action values, works out the windows.
    """

    def __init__(
        self, writer: Any, num_actions: int, horizon: int, gamma: float, size: int
    ) -> None:
        self._writer, self._size = writer, size + horizon
        self._values = OutOfGraphReplayBuffer(
            (num_actions,),
            1,
            self._size + 1,
            self._size,
            horizon,
            gamma,
            observation_dtype=np.float32,
            seed=0,
        )
        self._held: collections.deque[tuple[int, tuple[Any, ...]]] = collections.deque()

    def add(
        self, observation: Any, values: np.ndarray, action: int, reward: float, terminal: bool
    ) -> None:
        self._values.add(values, action, reward, terminal)
        slot = self._values._engine.ring.newest(0)
        self._held.append((slot, (observation, action, reward, terminal)))
        if terminal or len(self._held) == self._size:
            self._release()

    def end_episode(self, final_observation: Any, values: np.ndarray) -> None:
        self._values.end_episode(values)
        self._release()
        self._writer.end_episode(final_observation)

    def _release(self) -> None:
        slots = np.full(self._size, NO_ROW)
        slots[: len(self._held)] = [slot for slot, _ in self._held]
        known = self._values._engine.episodes.sampleable(slots)
        batch = self._values._plan(np.where(known, slots, NO_ROW)).fill()
        taken = batch["state"][np.arange(self._size), batch["action"], 0]
        targets = batch["reward"] + batch["discount"] * batch["next_state"][..., 0].max(axis=1)
        for error in np.abs(targets - taken)[known].tolist():
            self._writer.add(*self._held.popleft()[1], priority=error + SMALLEST_PRIORITY)
