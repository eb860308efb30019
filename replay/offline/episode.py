"""An episode: T rows, which make T - 1 transitions."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from replay.offline import arrays
from replay.offline.store import Rows, Store, draw_masks
from replay.offline.transition import Transition, view_of
from replay.util import forks
from replay.util.checks import whole_number


class Episode:
    """Row t holds an observation, the action taken on it, and the reward that came with it.

    Length, indexing and iteration are over `transitions`. Arrays that already have the right
    dtype and are contiguous are used as they are, not copied.
    """

    def __init__(
        self,
        observation_shape: Sequence[int],
        action_size: int,
        observations: Any,
        actions: Any,
        rewards: Any,
        terminal: bool = True,
        create_mask: bool = False,
        mask_size: int = 1,
    ) -> None:
        size = whole_number("action_size", action_size)
        rows = Rows(
            arrays.as_observations(observations, tuple(observation_shape)),
            arrays.as_sized_actions(actions, size),
            arrays.as_rewards(rewards),
        )
        arrays.require_same_length(**rows._asdict())
        if not len(rows.rewards):
            raise ValueError("An episode needs at least one row.")
        rows = Rows(*map(arrays.pinned, rows))
        store = Store(rows, np.array([len(rows.rewards)]), arrays.as_flags("terminal", [terminal]))
        if create_mask:
            store.masks = draw_masks(len(rows.rewards), mask_size)
        self._attach(store, 0, size)

    @classmethod
    def _of(cls, store: Store, number: int, action_size: int) -> Self:
        episode = cls.__new__(cls)
        episode._attach(store, number, action_size)
        return episode

    def _attach(self, store: Store, number: int, action_size: int) -> None:
        self._store = store
        self._number = number
        self.action_size = action_size
        self._start = store.starts.item(number)
        self._stop = store.ends.item(number)

    @property
    def observation_shape(self) -> tuple[int, ...]:
        return self._store.rows.observations.shape[1:]

    @property
    def observations(self) -> np.ndarray:
        return self._store.rows.observations[self._start : self._stop]

    @property
    def actions(self) -> np.ndarray:
        return self._store.rows.actions[self._start : self._stop]

    @property
    def rewards(self) -> np.ndarray:
        return self._store.rows.rewards[self._start : self._stop]

    @property
    def terminal(self) -> bool:
        """False if a time limit, or the end of the data, cut the episode."""
        return self._store.terminals.item(self._number)

    @forks.cached_property
    def transitions(self) -> list[Transition]:
        """Views of the rows, made on first use. They hold no data of their own."""
        return [view_of(self, slot) for slot in range(self._start, self._stop - 1)]

    def build_transitions(self) -> None:
        """Makes `transitions` anew, without what was assigned to the old ones."""
        vars(self).pop("transitions", None)

    def compute_return(self) -> np.float32:
        """The plain sum of what the actions earned."""
        return self.rewards[1:].sum()

    def size(self) -> int:
        """The number of transitions."""
        return len(self)

    def get_observation_shape(self) -> tuple[int, ...]:
        return self.observation_shape

    def get_action_size(self) -> int:
        return self.action_size

    def __len__(self) -> int:
        return self._stop - self._start - 1

    def __getitem__(self, index: Any) -> Any:
        return self.transitions[index]

    def __iter__(self) -> Iterator[Transition]:
        return iter(self.transitions)
