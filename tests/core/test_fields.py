import numpy as np
import pytest

from replay.core.fields import checker, convert, make_field

EXACT = [
    (np.uint8, [0, 255, 7.0, True, np.int64(3), np.float32(2)]),
    (np.int64, [-(2**63), np.uint64(2**63 - 1), 2.0**40]),
    (np.uint64, [2**64 - 1]),
    (bool, [0, 1, 1.0, np.True_]),
    (np.float32, [2**24, 2**40, -np.inf, np.float16(0.5), 1 + 0j]),
    (np.complex64, [1, 0.5, 2j]),
    ("U3", ["abc", b"ab"]),
]
LOSSY = [
    (np.uint8, [256, -1, np.int8(-1), 0.25, np.nan, np.inf, 1j, "1", None]),
    (np.int64, [2**63, np.uint64(2**63), 1e19, 2**70]),
    (bool, [2, 0.5]),
    (np.float32, [1e39, 1j, "1.5"]),
    (np.float16, [70_000.0, 70_000]),
    ("U3", ["abcd", 1]),
]


def each(table):
    return [
        (dtype, value, shape) for dtype, values in table for value in values for shape in ((), (2,))
    ]


@pytest.mark.parametrize(("dtype", "value", "shape"), each(EXACT))
def test_a_value_that_converts_without_loss_is_accepted(dtype, value, shape):
    rows = np.zeros((1, *shape), dtype)
    rows[0] = checker(make_field("x", shape, dtype))(np.array([value] * 2) if shape else value)
    assert rows.flat[0] == (value.decode() if isinstance(value, bytes) else value)


@pytest.mark.parametrize("value", [2**24 + 1, 2.0**24 + 1, np.int32([2**24 + 1])])
def test_a_number_rounds_to_a_float_whether_it_is_an_int_or_not(value):
    assert np.float32(checker(make_field("x", (), np.float32))(value)) == 2**24


@pytest.mark.parametrize(("dtype", "value", "shape"), each(LOSSY))
def test_a_value_that_would_change_is_refused(dtype, value, shape):
    with pytest.raises(ValueError, match="x is stored as"):
        checker(make_field("x", shape, dtype))(np.array([value] * 2) if shape else value)


def test_floats_round_and_nan_is_kept():
    field = make_field("x", (2,), np.float32)
    np.testing.assert_array_equal(convert(field, [0.1, np.nan]), np.float32([0.1, np.nan]))


def test_a_ragged_value_is_named():
    with pytest.raises(ValueError, match="x is not a regular array"):
        convert(make_field("x", (2, 1), int), [[1], [1, 2]])
