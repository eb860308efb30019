"""The order in which one pass reads a trajectory buffer, as indexes into a table of its rows."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np


class Pass(NamedTuple):
    """How rows are grouped. An axis whose size is None is left out."""

    batch: int | None
    steps: int | None
    shift: int | None
    drop_remainder: bool

    def over_lanes(self, lanes: np.ndarray) -> Iterator[np.ndarray]:
        """Goes through `[lanes, T]` in time, with one lane or `batch` of them at once."""
        groups = lanes if self.batch is None else self._batches(lanes, self.batch)
        for group in groups:
            yield from group.T if self.steps is None else self._windows(group, self.steps)

    def over_episodes(self, episodes: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
        """Each episode whole, or windows that run on from one episode into another."""
        if self.steps is None or not episodes:
            yield from episodes
        elif self.batch is None:
            yield from self._windows(np.concatenate(episodes), self.steps)
        else:
            # The episodes are dealt to the places of a batch, which take turns to give a window.
            hands = [episodes[place :: self.batch] for place in range(self.batch)]
            runs = [self._windows(np.concatenate(hand), self.steps) for hand in hands if hand]
            turns = itertools.chain.from_iterable(itertools.zip_longest(*runs))
            windows = np.array([window for window in turns if window is not None])
            yield from self._batches(windows, self.batch)

    def shape(self) -> tuple[int | None, ...]:
        """The shape of each index, with None for a size that the last one may fall short of."""
        sizes = [size for size in (self.batch, self.steps) if size is not None]
        return tuple(sizes) if self.drop_remainder or not sizes else (None, *sizes[1:])

    def _batches(self, items: np.ndarray, size: int) -> Iterable[np.ndarray]:
        batches = (items[start : start + size] for start in range(0, len(items), size))
        return (batch for batch in batches if len(batch) == size or not self.drop_remainder)

    def _windows(self, rows: np.ndarray, size: int) -> Iterator[np.ndarray]:
        # A short window could not share a batch with whole ones.
        shortest = size if self.drop_remainder or self.batch is not None else 1
        for start in range(0, rows.shape[-1] - shortest + 1, self.shift or size):
            yield rows[..., start : start + size]
