"""Moving the bytes of a batch: each column's moves go to the reader that suits it."""

import functools
from collections.abc import Sequence

import numpy as np

from replay.core.columns import Codec, Place, ReadLines
from replay.core.fields import Field
from replay.core.moves import Move, in_turn, plain_reader

_WORTH_A_THREAD = 3 << 19  # Bytes to copy. With fewer, waking it costs more than it saves.


class Gather:
    """Moves of N lines each, prepared once and run whenever their grids have been filled anew.

    `run` does all of it. A large one is worth cutting into up to `most_parts`, for `run_part`.
    The caller keeps the columns alive.
    """

    def __init__(self, moves: Sequence[Move]) -> None:
        self._moves: dict[Codec | None, list[Move]] = {}
        work = 0
        for move in moves:
            codec = move.place.codec
            self._moves.setdefault(codec, []).append(move)
            work += move.out.nbytes * (codec.cost if codec else 1)
        self._lines = len(moves[0].grid) if moves else 0
        self._readers = {0: self._new_reader()}  # One for each part.
        self.most_parts = min(self._lines, work // _WORTH_A_THREAD)
        self.run = functools.partial(self._readers[0], 0, self._lines)

    def run_part(self, part: int, parts: int) -> None:
        """Does one of so many equal parts. Different parts may run side by side."""
        if part not in self._readers:
            self._readers[part] = self._new_reader()
        self._readers[part](self._lines * part // parts, self._lines * (part + 1) // parts)

    def _new_reader(self) -> ReadLines:
        return in_turn(
            [
                codec.reader(moves) if codec else plain_reader(moves)
                for codec, moves in self._moves.items()
            ]
        )


def read_rows(place: Place, field: Field, slots: np.ndarray) -> np.ndarray:
    """The rows at `slots`, as a new array `[*slots.shape, *field.shape]`."""
    grid = np.ascontiguousarray(slots, np.int64).reshape(-1, 1)
    out = np.empty(slots.shape + field.shape, field.dtype)
    Gather([Move(place, field, grid, 1, out)]).run()
    return out
