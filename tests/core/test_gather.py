import numpy as np
import pytest

from replay.core.columns import MemoryColumn
from replay.core.encoded import EncodedColumn
from replay.core.fields import make_field
from replay.core.gather import Gather, Move
from tests.helpers import assert_same


@pytest.mark.parametrize(
    ("depth", "dtype"),
    [
        (2, "u1"),
        (3, "u1"),
        (4, "u1"),
        (5, "f4"),
        (7, "f8"),
        (16, "?"),
        (17, "f2"),
        (2, "c16"),
        (3, "S3"),
    ],
)
def test_stacks_equal_numpys_for_any_depth_dtype_size_and_storage(depth, dtype):
    random = np.random.default_rng(0)
    for items in (1, 63, 64, 65, 333):
        field = make_field("x", (items,), dtype)
        rows = random.integers(0, 2, (21, items)).astype(dtype)
        rows[1:6], rows[-1] = rows[0], np.zeros((), dtype)
        rows[3, -1] = rows[4, 0] = 5
        packed = EncodedColumn(field, 20, 1)
        packed[:] = rows[:20]
        grid = random.integers(-1, 20, (9, depth + 1))
        for column in (MemoryColumn(rows), packed):
            first, last = np.empty((9, depth, items), dtype), np.empty((9, items, depth), dtype)
            moves = [
                Move(column.place(), field, grid, depth, out, out.itemsize * (out is last))
                for out in (first, last)
            ]
            Gather(moves).run()
            assert_same(first, rows[grid[:, 1:]])
            assert_same(last, np.moveaxis(first, 1, 2))
