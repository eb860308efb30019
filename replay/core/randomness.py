"""A buffer's own generator, and what becomes of it in a child process."""

import warnings
from typing import Any

import numpy as np

from replay.util import forks
from replay.util.checks import optional_whole_number

_FIRST_STATE = np.random.default_rng(0).bit_generator.state


def make_generator(seed: int | None) -> np.random.Generator:
    """Without a seed, one comes from numpy's global state, so that `np.random.seed` works."""
    return np.random.default_rng(np.random.randint(2**31, size=4) if seed is None else seed)


class Randomness:
    """A generator that does not silently give every child process the same batches.

    Without a seed, each child gets new entropy. With one, a child's first draw warns.
    """

    def __init__(self, seed: int | None) -> None:
        seed = optional_whole_number("seed", seed, 0)
        self.is_seeded = seed is not None
        self._generator = make_generator(seed)
        self._must_warn = False
        self.bits: Any = self._generator.bit_generator  # Its `state` is what a checkpoint holds.
        forks.free_in_children(self.bits.lock)
        forks.on_fork(self.after_fork)

    def generator(self) -> np.random.Generator:
        """The generator, for a draw."""
        if self._must_warn:
            self._must_warn = False
            warnings.warn(
                "This seeded buffer was copied into a child process, so it draws the same batches "
                "as the parent and every other child. Call reseed in each, with its own seed.",
                stacklevel=2,
            )
        return self._generator

    def reseed(self, seed: int | None) -> None:
        """Draws from now on as one that was built with this seed would."""
        seed = optional_whole_number("seed", seed, 0)
        self.bits.state = make_generator(seed).bit_generator.state
        self.is_seeded = seed is not None
        self._must_warn = False

    def jump_to(self, fraction: float) -> None:
        """Goes to a place in one fixed sequence of numbers, which is much quicker than `reseed`."""
        self.bits.state = _FIRST_STATE
        self.bits.advance(int(fraction * 2**53))

    def take_back(self, count: int) -> None:
        """Undoes the drawing of so many fractions."""
        self.bits.advance(-count)

    def after_fork(self) -> None:
        """Runs in a child process."""
        self._must_warn = self.is_seeded
        if not self.is_seeded:  # Not from numpy's global state, which every child has inherited.
            self.bits.state = np.random.default_rng().bit_generator.state
