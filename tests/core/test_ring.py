import numpy as np

from replay.core.ring import Ring, Span, overlaps, resize, slots_in_order, written_slots


def ring_of(capacity, *counts):
    ring = Ring([], {}, capacity, len(counts))
    ring.counts[:] = counts
    return ring


def test_written_slots_and_their_order():
    assert written_slots(np.array([2, 9]), 4) == [range(2), range(4, 8)]
    assert slots_in_order(9, 4, stream=1).tolist() == [5, 6, 7, 4]


def test_overlaps():
    assert overlaps([range(3), range(5, 5), range(6, 9)], range(2, 7)) == [range(2, 3), range(6, 7)]


def test_a_key_names_a_row_until_it_is_overwritten():
    slots, gone = ring_of(8, 6, 1).slots_of(np.array([2, 4, 10, 12, 1, 3, -1]))
    assert (slots.tolist(), gone) == ([-1, 2, 1, -1, 4, -1, -1], 4)


def test_writes_before_loss():
    ring = ring_of(8, 6, 1)
    assert [ring.writes_before_loss(np.array([slot, -1])) for slot in (2, 1, 4)] == [0, 3, 3]


def test_a_smaller_ring_keeps_positions_and_a_larger_one_starts_them_again():
    assert resize(np.array([11]), 8, 4) == ([11], [0], [Span(7, 3, 1), Span(0, 0, 3)])
    assert resize(np.array([11]), 8, 20) == ([8], [3], [Span(3, 0, 5), Span(0, 5, 3)])


def test_the_oldest_rows_keep_their_positions():
    assert resize(np.array([11]), 8, 4, True) == ([7], [0], [Span(3, 3, 1), Span(4, 0, 3)])
